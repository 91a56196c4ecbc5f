"""What `fuse` made of a model, as text."""

from collections.abc import Iterator

from torch import nn

from .forwards import LayerForward, TracedForward, walk
from .kinds import BLOCKS, Forward, holds_layers, why_closed
from .program import Program


def fusion_report(model: nn.Module) -> str:
    """For a result of `fuse`, in its present mode: what is fused, what is left, and why.

    A line that starts with `fused` is one call. One that starts with `left` gives a reason.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    lines: list[str] = []
    reasons: dict[str, str | None] = {}
    for path, module, program in walk(model):
        if program is not None:
            reasons |= {_join(path, name): why for name, why in program.summary.others}
        lines += _describe(path, module, program, reasons.get(path))
    fused = any(isinstance(vars(module).get("forward"), Forward) for module in model.modules())
    if not fused and not lines and holds_layers(model):
        raise ValueError("model is not fused; pass the result of fuse(model)")
    return "\n".join(lines)


def _describe(
    path: str, module: nn.Module, program: Program | None, reason: str | None
) -> Iterator[str]:
    name = path or type(module).__name__
    forward = vars(module).get("forward")
    if isinstance(forward, LayerForward) or type(module) in BLOCKS:
        yield f"fused  {name}"
    if program is not None and program.function is None:
        reason = program.summary.refusal
    elif program is None and isinstance(forward, TracedForward):
        reason = "it has changed too often"
    elif reason is None and path:
        reason = why_closed(module)
    if reason is not None and type(module) not in BLOCKS:
        apart = isinstance(forward, LayerForward) or (program and program.function)
        yield f"left   {name}{' apart from its neighbours' if apart else ''}: {reason}"
    if program is not None:
        for call in program.summary.calls:
            labels = (_join(path, label) if is_path else label for label, is_path in call)
            yield f"fused  {' + '.join(labels)}"
        for layer, neighbour, why in program.summary.left:
            yield f"left   {neighbour} beside {_join(path, layer)}: {why}"


def _join(path: str, name: str) -> str:
    return f"{path}.{name}".lstrip(".")
