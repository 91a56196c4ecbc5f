"""The gradient of a filter's weights: sums over all positions of the extended value."""

from itertools import product
from math import gcd, prod

import torch
from torch import Tensor

from ... import grad
from ..._problem.filters import Correlation, Resampling, Sweep
from ..._problem.layout import Shape, resized
from .inputs import reach_of
from .running import Fill, Runner

_BY_RANK = (grad.conv1d_weight, grad.conv2d_weight, grad.conv3d_weight)

# Beyond this many, transforms take less time than a sum over all positions for each tap.
_MOST_SUMMED_TAPS = 256


def is_one_filter(op: object, taps: Shape, fill: Fill) -> bool:
    """Whether the gradient is just a correlation of the value with that of the result."""
    if not isinstance(op, Correlation) or op.method == "direct" or any(fill):
        return False
    is_plain = all(each == Sweep(axis, each.before) for axis, each in enumerate(op.sweeps))
    return is_plain and prod(taps) > _MOST_SUMMED_TAPS and min(taps) > 1


def of_correlation(
    runner: Runner, op: Correlation, value: Tensor, weights: Tensor, fill: Fill, upstream: Tensor
) -> Tensor:
    if is_one_filter(op, tuple(weights.shape), fill):
        return _by_one_filter(runner, op, value, tuple(weights.shape), upstream)
    own = [sweep.weight_axis for sweep in op.sweeps]
    sizes = [1 if axis is None else weights.shape[axis] for axis in own]
    taps = [1 if sweep.paired else size for sweep, size in zip(op.sweeps, sizes, strict=True)]
    reached = tuple(size + count - 1 for size, count in zip(op.result_shape, taps, strict=True))
    shape = [value.shape[i] if op.sweeps[i].paired else size for i, size in enumerate(reached)]
    one = torch.ones([1] * weights.ndim, device=runner.device)
    extended = runner.filter(Correlation(tuple(shape), op.sweeps), value, one, fill).expand(reached)
    if op.method != "direct" and prod(taps) > _MOST_SUMMED_TAPS:
        gradient = _transformed(runner, op, extended, taps, upstream).sum_to_size(sizes)
    else:
        gradient = _summed(extended, taps, sizes, upstream)
    if op.flipped:
        gradient = gradient.flip([axis for axis, count in enumerate(taps) if count > 1])
    gradient = gradient.conj_physical() if op.conjugated else gradient
    order = [own.index(axis) for axis in range(weights.ndim)]
    return gradient.movedim(order, list(range(weights.ndim))).reshape(weights.shape)


def of_resampling(
    runner: Runner, op: Resampling, value: Tensor, weights: Tensor, fill: Fill, upstream: Tensor
) -> Tensor:
    """Results that are a period apart use the same phase of the weights."""
    axis, count = op.axis, op.result_shape[op.axis]
    before, after = reach_of(op, value.shape[axis], len(weights))
    start = _beyond(runner, op, value.flip(axis), before, fill).flip(axis)
    parts = start, value.to(start.dtype), _beyond(runner, op, value, after, fill)
    lines = torch.cat([part.movedim(axis, -1) for part in parts], -1)
    lines = lines.reshape(-1, 1, lines.shape[-1])
    upstream = upstream.movedim(axis, -1).reshape(-1, 1, count)
    common = gcd(op.up, op.down)
    period, stride = op.up // common, op.down // common
    gradient = lines.new_zeros(len(weights), dtype=runner.dtype(upstream.is_complex()))
    for first in range(min(period, count)):
        newest, phase = divmod(op.first + first * op.down, op.up)
        own, results = gradient[phase :: op.up], upstream[..., first::period]
        if len(own):
            end = before + newest + 1
            met = lines[..., end - len(own) : end + (results.shape[-1] - 1) * stride]
            sums = grad.conv1d_weight(met, (1, 1, len(own)), results, stride, precision="float32")
            own.copy_(sums.view(-1).flip(0))
    return gradient


def _beyond(runner: Runner, op: Resampling, value: Tensor, count: int, fill: Fill) -> Tensor:
    """So many of the elements that follow the axis."""
    shape = resized(tuple(value.shape), op.axis, count)
    copy = Resampling(shape, op.axis, 1, 1, value.shape[op.axis], op.mode, (1.0,), op.line_length)
    return runner.filter(copy, value, fill=fill)


def _by_one_filter(
    runner: Runner, op: Correlation, value: Tensor, taps: Shape, upstream: Tensor
) -> Tensor:
    sweeps, pair = op.sweeps, (value, upstream)
    if op.flipped:  # With the roles exchanged, the sums come in the opposite order.
        sweeps = tuple(Sweep(i, taps[i] - 1 - each.before) for i, each in enumerate(sweeps))
        pair = upstream, value
    sums = Correlation(taps, sweeps, conjugated=pair[1].is_complex(), method=op.method)
    gradient = runner.filter(sums, *pair)
    return gradient.conj_physical_() if op.flipped == op.conjugated else gradient


def _transformed(
    runner: Runner, op: Correlation, extended: Tensor, taps: list[int], upstream: Tensor
) -> Tensor:
    """Axes with one tap are still to be summed."""
    sweeps = tuple(Sweep(axis, paired=count == 1) for axis, count in enumerate(taps))
    shape = tuple(n if n > 1 else size for n, size in zip(taps, upstream.shape, strict=True))
    sums = Correlation(shape, sweeps, conjugated=upstream.is_complex(), method=op.method)
    return runner.filter(sums, extended, upstream).conj_physical_()


def _summed(extended: Tensor, taps: list[int], sizes: list[int], upstream: Tensor) -> Tensor:
    """As a convolution's, whose groups are the paired axes. Further axes go tap by tap."""
    axes = range(len(taps))
    filtered = [axis for axis in axes if taps[axis] > 1]
    further, filtered = filtered[: -len(_BY_RANK)], filtered[-len(_BY_RANK) :]
    paired = [axis for axis in axes if taps[axis] < sizes[axis]]
    order = [*(axis for axis in axes if axis not in paired + filtered), *paired, *filtered]
    groups, window = prod(sizes[axis] for axis in paired), [taps[axis] for axis in filtered] or [1]

    def as_layer(tensor: Tensor) -> Tensor:
        spatial = [tensor.shape[axis] for axis in filtered] or [1]
        return tensor.permute(order).reshape(-1, groups, *spatial)

    results, found = as_layer(upstream), []
    for tap in product(*(range(taps[axis]) for axis in further)):
        met = extended
        for axis, first in zip(further, tap, strict=True):
            met = met.narrow(axis, first, upstream.shape[axis])
        arguments = as_layer(met), (groups, 1, *window), results
        found.append(_BY_RANK[len(window) - 1](*arguments, groups=groups, precision="float32"))
    gradient = torch.stack(found).reshape([sizes[axis] for axis in order])
    return gradient.movedim(list(axes), order)
