"""The gradient of the value that enters a filter.

It is the filter run backwards over the result's gradient, as far beyond the ends as it had read.
"""

from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from ..._problem.filters import Correlation, Pass, Resampling, Separable, Sweep
from ..._problem.layout import Shape, resized
from .borders import folded
from .running import Fill, Runner


def is_one_filter(op: object) -> bool:
    """Whether its adjoint is, with nothing to fold or to sum afterwards."""
    if isinstance(op, Separable):
        return op.combination == "sum" and all(_turned(each) for term in op.terms for each in term)
    if isinstance(op, Correlation):
        return all(each.mode == "constant" and not each.paired for each in op.sweeps)
    return isinstance(op, Resampling) and op.mode == "constant"


def of_correlation(
    runner: Runner, op: Correlation, shape: Shape, weights: Tensor, upstream: Tensor
) -> Tensor:
    sweeps, sizes, folds = [], [], []
    for axis, (sweep, size, count) in enumerate(
        zip(op.sweeps, shape, op.result_shape, strict=True)
    ):
        if sweep.paired:
            sweeps.append(sweep)
            sizes.append(count)
            continue
        taps = 1 if sweep.weight_axis is None else weights.shape[sweep.weight_axis]
        before = after = 0
        if sweep.mode != "constant":
            before, after = max(sweep.before, 0), max(count + taps - 1 - sweep.before - size, 0)
            folds.append((axis, before, size, sweep.mode))
        sweeps.append(Sweep(sweep.weight_axis, taps - 1 - sweep.before + before))
        sizes.append(before + size + after)
    backwards = replace(
        op,
        result_shape=tuple(sizes),
        sweeps=tuple(sweeps),
        flipped=not op.flipped,
        conjugated=weights.is_complex() and not op.conjugated,
    )
    gradient = runner.filter(backwards, upstream, weights)
    for fold in folds:
        gradient = folded(gradient, *fold)
    return gradient.sum_to_size(shape)


def of_resampling(
    runner: Runner, op: Resampling, shape: Shape, weights: Tensor | None, upstream: Tensor
) -> Tensor:
    size, taps = shape[op.axis], len(op.taps or ()) if weights is None else len(weights)
    before, after = (0, 0) if op.mode == "constant" else reach_of(op, size, taps)
    backwards = Resampling(
        resized(shape, op.axis, before + size + after),
        op.axis,
        up=op.down,
        down=op.up,
        first=taps - 1 - op.first - before * op.up,
        mode="constant",
        taps=op.taps and op.taps[::-1],
    )
    turned = None if weights is None else weights.flip(0).conj_physical()
    gradient = runner.filter(backwards, upstream, turned)
    if not (before or after):
        return gradient
    return folded(gradient, op.axis, before, size, op.mode, op.line_length)


def of_separable(runner: Runner, op: Separable, shape: Shape, upstream: Tensor) -> Tensor:
    """Of the sum of its terms."""
    if shape != op.result_shape:  # A piece has no results in its halo.
        box = tuple(slice(at, at + n) for at, n in zip(op.first, op.result_shape, strict=True))
        inner, upstream = upstream, upstream.new_zeros(shape)
        upstream[box] = inner
        op = replace(op, result_shape=shape, first=(0,) * len(shape))
    if is_one_filter(op):
        terms = tuple(tuple(filter(None, map(_turned, term))) for term in op.terms)
        return runner.filter(replace(op, terms=terms), upstream)
    return reduce(torch.Tensor.add_, (_of_term(runner, op, term, upstream) for term in op.terms))


def of_magnitude(
    runner: Runner, op: Separable, value: Tensor, fill: Fill, upstream: Tensor
) -> Tensor:
    """It is zero where the magnitude is, as for PyTorch's norms."""
    magnitude = runner.filter(op, value, fill=fill)

    def share(term: tuple[Pass, ...]) -> Tensor:
        alone = replace(op, terms=(term,), combination="sum")
        slope = runner.filter(alone, value, fill=fill).div_(magnitude)
        slope = slope.masked_fill_(magnitude == 0, 0).conj_physical_()
        return of_separable(runner, alone, tuple(value.shape), slope.mul_(upstream))

    return reduce(torch.Tensor.add_, map(share, op.terms))


def reach_of(op: Resampling, size: int, taps: int) -> tuple[int, int]:
    """How many elements it reads before the axis, and after."""
    last = (op.first + (op.result_shape[op.axis] - 1) * op.down) // op.up
    return max((taps - 1 - op.first) // op.up, 0), max(last + 1 - size, 0)


def _of_term(runner: Runner, op: Separable, term: tuple[Pass, ...], upstream: Tensor) -> Tensor:
    """Passes along different axes commute, so those that need no folding share one kernel."""
    gradient, shape = upstream, op.result_shape
    for axis, taps, before, mode in (each for each in term if not _turned(each)):
        alone = Resampling(shape, axis, 1, 1, len(taps) - 1 - before, mode, taps[::-1])
        gradient = of_resampling(runner, alone, shape, None, gradient)
    plain = tuple(filter(None, map(_turned, term)))
    if plain or gradient is upstream:
        gradient = runner.filter(replace(op, terms=(plain,)), gradient)
    return gradient


def _turned(one: Pass) -> Pass | None:
    """Its adjoint, if that is a pass too."""
    turned = one._replace(taps=one.taps[::-1], before=len(one.taps) - 1 - one.before)
    is_own = one.mode == "symmetric" and turned == one
    return turned if is_own or one.mode in ("constant", "circular") else None
