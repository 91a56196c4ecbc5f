"""The benchmark's workloads in plain PyTorch: the peers that are timed, and the float64 check."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

if TYPE_CHECKING:
    from .._cli.workloads import Workload

Tensors = dict[str, torch.Tensor]


def usable() -> bool:
    return torch.cuda.is_available()


def versions() -> dict[str, str]:
    return {"PyTorch": torch.__version__, "cuDNN": str(torch.backends.cudnn.version())}


def tensors(arrays: dict[str, Any]) -> Tensors:
    torch.cuda.empty_cache()
    return {name: torch.from_dlpack(array) for name, array in arrays.items()}


def large_product() -> tuple[Callable[[], object], int]:
    """A TF32 matrix product that fills the card, and its operations."""
    _allow_tf32(True)
    left, right = torch.randn(2, 8192, 8192, device="cuda")
    return partial(torch.mm, left, right.T), 2 * 8192**3


def unfused(workload: "Workload", arrays: Tensors) -> torch.Tensor:
    x, weight, bias = arrays["x"], arrays["weight"], arrays.get("bias")
    if not workload.kernel:
        return F.layer_norm(x, weight.shape, weight, bias)
    for step in workload.pre:
        x = _step(step, x, arrays)
    x = getattr(F, workload.op)(
        x, weight, bias, padding=workload.padding, dilation=workload.dilation
    )
    for step in workload.post:
        x = _step(step, x, arrays)
    return x


def error_of(result: torch.Tensor, workload: "Workload", arrays: Tensors) -> float:
    torch.backends.cudnn.benchmark = False
    expected = unfused(workload, {name: array.double() for name, array in arrays.items()})
    size = expected.norm()
    return float(expected.sub_(result).norm() / size)


def calls(
    workload: "Workload", arrays: Tensors, mode: str | None
) -> dict[str, Callable[[], object]]:
    """Eager, or compiled in a mode, by layout. Turning the input channels-last is not timed."""
    torch.backends.cudnn.benchmark = True
    _allow_tf32(workload.precision == "tf32")
    function: Callable[..., object] = unfused
    if mode is not None:
        torch.compiler.reset()
        function = torch.compile(unfused, mode=mode, dynamic=False)
    layouts = {"": arrays}
    if workload.kernel:
        turned = {
            name: arrays[name].movedim(1, -1).contiguous().movedim(-1, 1)
            for name in ("x", "weight")
        }
        layouts[" CL"] = arrays | turned
    return {name: partial(function, workload, given) for name, given in layouts.items()}


def peak_bytes(call: Callable[[], object]) -> int:
    """The most memory that a call holds beyond its arguments, its result included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _step(text: str, x: torch.Tensor, arrays: Tensors) -> torch.Tensor:
    name, _, option = text.partition(":")
    if name == "add":
        return x + arrays[option]
    if name == "group_norm":
        return F.group_norm(x, int(option), arrays["gamma"], arrays["beta"])
    if name == "batch_norm":
        mean, variance = arrays["mean"], arrays["variance"]
        return F.batch_norm(x, mean, variance, arrays["gamma"], arrays["beta"], option == "train")
    return getattr(F, name)(x)


def _allow_tf32(allowed: bool) -> None:
    # torch.compile reads these older switches, which raise once the newer ones have been set.
    torch.backends.cudnn.allow_tf32 = allowed
    torch.backends.cuda.matmul.allow_tf32 = allowed
