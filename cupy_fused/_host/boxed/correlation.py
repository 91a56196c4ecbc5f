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
from .ends import Ends, moved, runs_of, sides_of, watcher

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
        ends, done = self._ends, 0
        may_fold = is_free and self._may_fold()
        while may_fold and (sums := self._folded(done)) is not None:
            if self._op.integral or ends.post:
                # In C order, so that a narrower result replaces only sums that have been read.
                for box in boxes(sums.shape, LARGEST_BOX_ELEMENTS // 8):
                    value = np.rint(sums[box]).astype("i8") if self._op.integral else sums[box]
                    ends.write(moved(box, 0, slice(done + box[0].start, done + box[0].stop)), value)
            done += len(sums)
        for box in watcher.get()(list(product(*self._results(done, len(ends.out))))):
            ends.write(box, self._sum(box))

    def _results(self, first: int, end: int) -> list[list[slice]]:
        """For each axis. Along the first they lie between these two."""
        bounds = (first, end), *((0, size) for size in self._frame.shape[1:])
        return [[*runs_of(*each, n)] for each, n in zip(bounds, self._counts, strict=True)]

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

    def _may_fold(self) -> bool:
        """Whether the result's memory can hold an FFT's sums, as accurately as is promised."""
        frame, problem, out = self._frame, self._ends.problem, self._ends.out
        if self._has_border or self._ends.pre or "bfloat16" in (self._x_type, self._weight_type):
            return False
        if self._op.integral:
            is_room = out.itemsize == 8 or (out.itemsize < 8 and out.flags.c_contiguous)
            return is_room and _norm(frame.x) * _norm(frame.weights) <= EXACT_NORMS
        types = "FD" if wide_type(frame.x, frame.weights) is np.complex128 else "fd"
        is_wide_enough = problem.dtype in WIDE_TYPES or not problem.wide
        return self._op.method != "direct" and out.dtype.char in types and is_wide_enough

    def _folded(self, first: int) -> np.ndarray | None:
        """Sums from this row on, in the memory of those rows, if that is the quicker way.

        Those of integers are float64, so a narrower result has room for only a part of them.
        """
        frame, sums = self._frame, self._ends.out[first:]
        if self._op.integral:
            shape = (len(sums) * sums.itemsize // 8, *sums.shape[1:])
            sums = sums.view(float) if sums.itemsize == 8 else np.ndarray(shape, float, sums)
            before = frame.before | {0: frame.before[0] - first}
            frame = frame._replace(before=before, shape=shape).smallest()
        if not sums.size or (folding := folding_of(frame, LARGEST_BOX_ELEMENTS)) is None:
            return None
        in_boxes = prod(
            sum(max(sides_of((run, each.x))) for run in runs for each in self._shares(axis, run))
            for axis, runs in enumerate(self._results(first, first + len(sums)))
        )
        if in_boxes <= _FOLDED_COST * folding.blocks * prod(folding.lengths):
            return None
        is_finite = folded_sums(frame, folding, self._op.conjugated, sums, watcher.get())
        return sums if is_finite else None


def _norm(x: np.ndarray) -> float:
    return hypot(*(np.linalg.norm(widened(x[box])) for box in boxes(x.shape, LARGEST_BOX_ELEMENTS)))
