"""What has become of a model in its calls so far, as text."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from .._backend import graphs_of
from .._layers import LAYERS
from .._record import OWN_CALL, Layer, Part, Summary
from .forwards import Forward

_UNSEEN = "it is unused, or another module or an operator of PyTorch computes with its tensors"


def fusion_report(model: nn.Module) -> str:
    """For a result of `fuse`, or of `torch.compile` with our backend: what is fused, and what not.

    It opens with totals. Then a line that starts with `fused` is one call, and one that starts
    with `left` gives a reason. Each layer is shown as in its latest call.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    compiled = "_orig_mod" in dict(model.named_children())
    root = model.get_submodule("_orig_mod") if compiled else model
    forwards = {path: vars(module).get("forward") for path, module in root.named_modules()}
    records = {path: each.record for path, each in forwards.items() if isinstance(each, Forward)}
    found = [(path, each) for path, record in records.items() for each in record.summaries]
    found += _compiled(root) if compiled or not records else ()
    if not found and (compiled or records):
        return "No call has been captured yet: call the model, and ask again."
    if not found:
        raise ValueError(
            "model is not fused; pass the result of fuse(model), or of "
            'torch.compile(model, backend="cupy_fused") after a call'
        )

    latest: dict[object, tuple[str, Part]] = {}
    for prefix, summary in found:
        for part in summary.parts:
            keys: list[object] = [
                each._replace(path=_join(prefix, each.path)) for each in part.layers
            ]
            path = _join(prefix, part.path)
            latest |= dict.fromkeys(keys or [(part.fused and path, part.text)], (path, part))
    counts = Counter((a.kind, part.fused) for a, (_, part) in latest.items() if type(a) is Layer)
    lines = [
        f"{kind}s: {counts[kind, True]} fused, {counts[kind, False]} left"
        for kind in ("convolution", "norm")
    ]
    for path, part in dict.fromkeys(latest.values()):
        lines.append(f"{'fused' if part.fused else 'left '}  {path or _name(root)}: {part.text}")
    lines += (f"not seen  {path}: {_UNSEEN}" for path in _unseen(root, latest))
    for path, record in records.items():
        lines += (f"not replayed  {path or _name(root)}: {each}" for each in record.unreplayed)
    return "\n".join(lines)


def _compiled(root: nn.Module) -> Iterator[tuple[str, Summary]]:
    tensors = [a for a in (*root.parameters(), *root.buffers()) if not nn.parameter.is_lazy(a)]
    for owner in (*root.modules(), *(each.untyped_storage() for each in tensors)):
        yield from (("", summary) for summary in graphs_of.get(owner, ()))


def _unseen(root: nn.Module, latest: dict[object, tuple[str, Part]]) -> Iterator[str]:
    """One of our blocks computes its own layers."""
    seen = {each.path for each in latest if type(each) is Layer}
    parents = {path for path, part in latest.values() if part.text == OWN_CALL}
    for path, module in root.named_modules():
        known = path in seen or path.rpartition(".")[0] in parents
        if isinstance(module, LAYERS) and not known:
            yield path


def _name(module: nn.Module) -> str:
    return type(module).__name__


def _join(path: str, name: str) -> str:
    return f"{path}.{name}".strip(".")
