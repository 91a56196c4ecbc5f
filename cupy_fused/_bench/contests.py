"""What the benchmark times on tensors: our call and its error, beside the same work in PyTorch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .peers import Tensors, allow_tf32, relative_error, unfused

if TYPE_CHECKING:
    from .workloads import Workload

Call = Callable[[], Any]

# Rounding to TF32 moves no standard normal sum this far.
_NEAR_A_KINK = 0.01


class Contest(NamedTuple):
    ours: Call
    error: float
    error_bound: float
    peer: Callable[[str | None, bool], Call]
    """Eager for None, else compiled in that mode; and whether input is turned channels-last."""


def contest(workload: "Workload", arrays: Tensors) -> Contest:
    torch.backends.cudnn.benchmark = False
    kind = _training if workload.backward else _forward
    return kind(workload, arrays)


def _forward(workload: "Workload", arrays: Tensors) -> Contest:
    def peer(mode: str | None, turn: bool) -> Call:
        return partial(_compiled(unfused, workload, mode), workload, _turned(arrays, turn))

    ours = partial(workload.call, arrays)
    error = relative_error(ours(), unfused(workload, _doubled(arrays)))
    return Contest(ours, error, workload.error_bound, peer)


def _training(workload: "Workload", arrays: Tensors) -> Contest:
    """The error is that of the worst gradient."""
    upstream = arrays["x"].new_empty(workload.result_shape).normal_()
    if "relu" in workload.post:  # Either slope is right there, so none is asked for.
        sums = unfused(replace(workload, post=()), arrays)
        upstream *= (sums.abs() > _NEAR_A_KINK) & ((sums - 3).abs() > _NEAR_A_KINK)
        del sums

    def step(function: Callable[[Tensors], Any], given: Tensors, upstream: torch.Tensor) -> Call:
        given = {name: array.detach() for name, array in given.items()}
        leaves = [
            given[name].requires_grad_() for name in given if name not in ("mean", "variance")
        ]
        return lambda: torch.autograd.grad(function(given), leaves, upstream)

    def peer(mode: str | None, turn: bool) -> Call:
        function = partial(_compiled(unfused, workload, mode), workload)
        return step(function, _turned(arrays, turn), _channels_last(upstream) if turn else upstream)

    ours = step(workload.call, arrays, upstream)
    expected = step(partial(unfused, workload), _doubled(arrays), upstream.double())()
    return Contest(ours, max(map(relative_error, ours(), expected)), 2 * workload.error_bound, peer)


def _compiled(function: Any, workload: "Workload", mode: str | None) -> Any:
    torch.backends.cudnn.benchmark = True
    allow_tf32(workload.precision == "tf32")
    if mode is None:
        return function
    torch.compiler.reset()
    return torch.compile(function, mode=mode, dynamic=False)


def _doubled(arrays: Tensors) -> Tensors:
    return {name: array.double() for name, array in arrays.items()}


def _turned(arrays: Tensors, turn: bool) -> Tensors:
    return arrays | {name: _channels_last(arrays[name]) for name in ("x", "weight") if turn}


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
