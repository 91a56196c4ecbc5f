"""A correlation whose weights are so large that even a piece of the call would not fit.

Its result is written box by box, each a sum over boxes of the weights. That takes time in
proportion to the product of both sizes, so where an FFT is allowed the arrays are folded instead.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import hypot, prod
from typing import NamedTuple

import numpy as np

from ..._problem.filters import Correlation, Sweep
from ..._problem.filters.sums.choice import EXACT_NORMS
from ..._problem.filters.sums.folded import folded_sums, folding_of
from ..._problem.filters.sums.frame import Frame
from ..._problem.filters.sums.views import Box, along, boxes, wide_type
from ..._problem.layout import WIDE_TYPES, Shape
from ..._problem.operations.taps import repeated_at
from ..._problem.values import ENTRY
from ..memory import decoded, for_filter, widened
from .ends import Ends, runs_of, sides_of, watcher

# Of a box of the result with its halo, and of a folded transform. With a quarter of this, folding
# two signals of 2**26 samples took three times as long.
LARGEST_BOX_ELEMENTS = 1 << 21

# How many times a plain transform's time an element takes there.
_FOLDED_COST = 1.2


class _Share(NamedTuple):
    """Along one axis, some weights and the values that they meet for some results."""

    x: slice
    """It lies within the axis if zeros stand beyond."""
    weights: slice
    before: int


def elements_met(op: Correlation, shape: Shape, weights: Shape) -> int:
    """Of the result or of the value with its border, whichever is longer on each axis."""
    sides = zip(op.result_shape, shape, op.taps(weights), strict=True)
    return prod(max(count, min(count, size) + taps - 1) for count, size, taps in sides)


class LongCorrelation:
    def __init__(self, ends: Ends, op: Correlation) -> None:
        self._ends, self._fill = ends, complex(*ends.fill)
        self._op = replace(op, flipped=False)
        (x, self._x_type), (weights, self._weight_type) = map(
            ends.memory.stored, (ENTRY, ends.given.weights)
        )
        before = {axis: each.before for axis, each in enumerate(op.sweeps) if not each.paired}
        self._frame = Frame(x, op.turned(weights), before, op.result_shape)
        self._has_border = bool(self._fill) or any(each.mode != "constant" for each in op.sweeps)
        sides = np.array([op.result_shape, op.taps(weights.shape)])
        while prod((sides.sum(0) - 1).tolist()) > LARGEST_BOX_ELEMENTS:
            sides.flat[sides.argmax()] -= sides.max() // 2
        self._counts, self._taps = sides.tolist()
        """The sides of a box of the result, and of one of the weights."""

    def run(self, is_free: bool) -> None:
        """With `is_free`, no step reads what the result's memory holds."""
        ends = self._ends
        sums = self._folded(ends.out) if is_free else None
        if sums is ends.out and not ends.post:
            return
        every = list(product(*map(self._results, range(ends.out.ndim))))
        for box in watcher.get()(every):
            if sums is None:
                ends.write(box, self._sum(box))
            else:
                ends.write(box, np.rint(sums[box]).astype("i8") if self._op.integral else sums[box])

    def _results(self, axis: int) -> Iterator[slice]:
        return runs_of(0, self._frame.shape[axis], self._counts[axis])

    def _shares(self, axis: int, run: slice) -> Iterator[_Share]:
        size, taps = self._frame.x.shape[axis], self._frame.weights.shape[axis]
        if axis not in self._frame.before:
            yield _Share(run if size > 1 else slice(0, 1), run if taps > 1 else slice(0, 1), 0)
            return
        before = self._frame.before[axis]
        has_zeros = self._op.sweeps[axis].mode == "constant" and not self._fill
        met = max(before - run.stop + 1, 0), min(size + before - run.start, taps)
        for own in runs_of(*(met if has_zeros else (0, taps)), self._taps[axis]):
            start, stop = run.start + own.start - before, run.stop + own.stop - 1 - before
            if has_zeros:
                yield _Share(slice(max(start, 0), min(stop, size)), own, max(-start, 0))
            else:
                yield _Share(slice(start, stop), own, 0)

    def _sum(self, box: Box) -> np.ndarray:
        op, shape, total = self._op, sides_of(box), None
        for share in product(*map(self._shares, range(len(box)), box)):
            read, own, before = zip(*share, strict=True)
            weights = decoded(self._frame.weights[own], self._weight_type)
            pairs = enumerate(zip(op.sweeps, before, strict=True))
            sweeps = tuple(Sweep(axis, n, paired=each.paired) for axis, (each, n) in pairs)
            inputs = [self._extended(read, weights), 0.0, 0.0, weights]
            piece = replace(op, result_shape=shape, sweeps=sweeps)
            sums = piece.compute(*for_filter(op, inputs, self._ends.problem.wide))
            if total is None:
                total = sums.astype(sums.dtype if op.integral else wide_type(sums), copy=False)
            else:
                total += sums
        return np.zeros(shape) if total is None else total

    def _extended(self, box: Sequence[slice], weights: np.ndarray) -> np.ndarray:
        """Gathering by indices is slow, but not beside direct sums over so many weights."""
        sides = list(zip(box, self._frame.x.shape, self._op.sweeps, strict=True))
        if all(run.start >= 0 and run.stop <= size for run, size, _ in sides):
            return self._ends.read(tuple(box))
        places, outside = [], []
        for axis, (run, size, sweep) in enumerate(sides):
            at, is_filled = np.arange(run.start, run.stop), sweep.mode == "constant"
            places.append(repeated_at(at, size, "replicate" if is_filled else sweep.mode))
            outside += [along(axis, places[-1] != at)] if is_filled else []
        x = self._ends.read(np.ix_(*places))
        fill = self._fill if self._fill.imag else self._fill.real
        if self._op.integral:
            x, fill = x.astype(np.result_type(x, weights)), int(fill.real)
        else:
            x = x.astype(wide_type(x, fill), copy=False)
        for index in outside:
            x[index] = fill
        return x

    def _folded(self, out: np.ndarray) -> np.ndarray | None:
        """The sums in the memory of `out`, if that can hold them and it is the quicker way."""
        frame, op = self._frame, self._op
        is_plain = not self._has_border and "bfloat16" not in (self._x_type, self._weight_type)
        folding = folding_of(frame, LARGEST_BOX_ELEMENTS)
        if folding is None or not is_plain or self._ends.pre or not self._can_hold_sums(out):
            return None
        in_boxes = prod(map(self._transformed_in_boxes, range(out.ndim)))
        if in_boxes <= _FOLDED_COST * folding.blocks * prod(folding.lengths):
            return None
        sums = out.view(float) if op.integral else out
        return sums if folded_sums(frame, folding, op.conjugated, sums, watcher.get()) else None

    def _can_hold_sums(self, out: np.ndarray) -> bool:
        """Of an FFT, as accurately as the call promises."""
        frame, problem = self._frame, self._ends.problem
        if self._op.integral:
            return out.itemsize == 8 and _norm(frame.x) * _norm(frame.weights) <= EXACT_NORMS
        types = "FD" if wide_type(frame.x, frame.weights) is np.complex128 else "fd"
        is_wide_enough = problem.dtype in WIDE_TYPES or not problem.wide
        return self._op.method != "direct" and out.dtype.char in types and is_wide_enough

    def _transformed_in_boxes(self, axis: int) -> int:
        pairs = ((run, each.x) for run in self._results(axis) for each in self._shares(axis, run))
        return sum(max(sides_of(pair)) for pair in pairs)


def _norm(x: np.ndarray) -> float:
    return hypot(*(np.linalg.norm(widened(x[box])) for box in boxes(x.shape, LARGEST_BOX_ELEMENTS)))
