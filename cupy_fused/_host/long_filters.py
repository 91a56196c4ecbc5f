"""A correlation whose weights are so large that even a piece of the call would not fit.

Its result is written box by box, each a sum over boxes of the weights. That takes time in
proportion to the product of both sizes, so where an FFT is allowed the arrays are folded instead.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import hypot, prod
from typing import Any, NamedTuple

import numpy as np

from .._problem.filters import Correlation, FilterInputs
from .._problem.filters.sums.choice import EXACT_NORMS
from .._problem.filters.sums.folded import folded_sums, folding_of
from .._problem.filters.sums.frame import Frame
from .._problem.filters.sums.views import Box, boxes, wide_type
from .._problem.layout import WIDE_TYPES, Shape
from .._problem.problem import Problem
from .._problem.values import ENTRY, Argument, Node, Value, numbered
from .memory import Memory, converted, for_filter, widened

# Of a box of the result with its halo, and of a folded transform. With a quarter of this, folding
# two signals of 2**26 samples took three times as long.
LARGEST_BOX_ELEMENTS = 1 << 21

# Arrays that are so many times smaller do not repay a closer look.
_SMALL_SHARE = 16

# How many times a plain transform's time an element takes there.
_FOLDED_COST = 1.2


class _Share(NamedTuple):
    """Along one axis, some weights and the values that they meet for some results."""

    x: slice
    weights: slice
    before: int


def is_long(problem: Problem, arrays: Sequence[np.ndarray], dtypes: Sequence[str]) -> bool:
    """Whether `LongFilter` is needed, and can take the problem."""
    if sum(array.size for array in arrays) * _SMALL_SHARE < LARGEST_BOX_ELEMENTS:
        return False
    for op, node in problem.nodes_of(Correlation):
        given = FilterInputs(*node.inputs)
        weights, out = arrays[given.weights.slot], arrays[problem.out]
        if weights.ndim != len(op.sweeps) or not out.size or not arrays[0].size:
            return False
        sides = zip(op.result_shape, problem.shape, op.taps(weights.shape), strict=True)
        extents = (max(count, min(count, size) + taps - 1) for count, size, taps in sides)
        others = (array for slot, array in enumerate(arrays) if slot != problem.out)
        return (
            prod(extents) > LARGEST_BOX_ELEMENTS
            and all((s.weight_axis, s.mode) == (i, "constant") for i, s in enumerate(op.sweeps))
            and not (given.fill or given.imaginary_fill or "bfloat16" in dtypes)
            and all(each is node or each.op.pointwise for each in problem.nodes)
            and problem.out == len(arrays) - 1
            and not any(np.may_share_memory(out, array) for array in others)
        )
    return False


class LongFilter:
    def __init__(self, problem: Problem, memory: Memory) -> None:
        nodes = list(numbered(problem.nodes))
        at = next(at for at, node in enumerate(problem.nodes) if not node.op.pointwise)
        self._problem, self._memory = problem, memory
        self._pre, self._post = nodes[:at], nodes[at + 1 :]
        op, inputs = problem.nodes[at]
        assert isinstance(op, Correlation)
        self._op = replace(op, flipped=False)
        before = {axis: each.before for axis, each in enumerate(op.sweeps) if not each.paired}
        weights = memory.unconverted(FilterInputs(*inputs).weights)
        weights = np.flip(weights, tuple(before)) if op.flipped else weights
        self._frame = Frame(memory.unconverted(ENTRY), weights, before, op.result_shape)
        sides = np.array([op.result_shape, op.taps(weights.shape)])
        while prod((sides.sum(0) - 1).tolist()) > LARGEST_BOX_ELEMENTS:
            sides.flat[sides.argmax()] -= sides.max() // 2
        self._counts, self._taps = sides.tolist()
        """The sides of a box of the result, and of one of the weights."""

    def run(self, out: np.ndarray) -> None:
        sums = self._folded(out)
        if sums is out and not self._post:
            return
        for box in product(*map(self._results, range(out.ndim))):
            if sums is None:
                value = self._sum(box)
            else:
                value = np.rint(sums[box]).astype(np.int64) if self._op.integral else sums[box]
            value = self._through(self._post, value, out.shape, box)
            out[box] = converted(value, self._problem.dtype)

    def _results(self, axis: int) -> Iterator[slice]:
        return _runs(0, self._frame.shape[axis], self._counts[axis])

    def _shares(self, axis: int, run: slice) -> Iterator[_Share]:
        size, taps = self._frame.x.shape[axis], self._frame.weights.shape[axis]
        if axis not in self._frame.before:
            yield _Share(run if size > 1 else slice(0, 1), run if taps > 1 else slice(0, 1), 0)
            return
        before = self._frame.before[axis]
        met = max(before - run.stop + 1, 0), min(size + before - run.start, taps)
        for own in _runs(*met, self._taps[axis]):
            start, stop = run.start + own.start - before, run.stop + own.stop - 1 - before
            yield _Share(slice(max(start, 0), min(stop, size)), own, max(-start, 0))

    def _sum(self, box: Box) -> np.ndarray:
        frame, op = self._frame, self._op
        shape = tuple(map(_length, box))
        total = None
        for share in product(*map(self._shares, range(len(box)), box)):
            read, own, before = zip(*share, strict=True)
            x = self._through(self._pre, frame.x[read], frame.x.shape, read)
            sweeps = (s._replace(before=n) for s, n in zip(op.sweeps, before, strict=True))
            piece = replace(op, result_shape=shape, sweeps=tuple(sweeps))
            inputs = for_filter(op, [x, 0.0, 0.0, frame.weights[own]], self._problem.wide)
            sums = piece.compute(*inputs)
            if total is None:
                total = sums if op.integral else widened(sums)
            else:
                total += sums
        return np.zeros(shape) if total is None else total

    def _folded(self, out: np.ndarray) -> np.ndarray | None:
        """The sums in the memory of `out`, if that can hold them and it is the quicker way."""
        frame, op = self._frame, self._op
        folding = folding_of(frame, LARGEST_BOX_ELEMENTS)
        if folding is None or self._pre or not self._can_hold_sums(out):
            return None
        in_boxes = prod(map(self._transformed_in_boxes, range(out.ndim)))
        if in_boxes <= _FOLDED_COST * folding.blocks * prod(folding.lengths):
            return None
        sums = out.view(float) if op.integral else out
        return sums if folded_sums(frame, folding, op.conjugated, sums) else None

    def _can_hold_sums(self, out: np.ndarray) -> bool:
        """Of an FFT, as accurately as the call promises."""
        frame, problem = self._frame, self._problem
        if self._op.integral:
            return out.itemsize == 8 and _norm(frame.x) * _norm(frame.weights) <= EXACT_NORMS
        types = "FD" if wide_type(frame.x, frame.weights) is np.complex128 else "fd"
        is_wide_enough = problem.dtype in WIDE_TYPES or not problem.wide
        return self._op.method != "direct" and out.dtype.char in types and is_wide_enough

    def _transformed_in_boxes(self, axis: int) -> int:
        pairs = ((run, each.x) for run in self._results(axis) for each in self._shares(axis, run))
        return sum(max(map(_length, pair)) for pair in pairs)

    def _through(
        self, steps: list[tuple[Value, Node]], value: np.ndarray, shape: Shape, box: Box
    ) -> np.ndarray:
        """Applies pointwise steps to a box of a value that has this shape."""
        if not steps:
            return value
        memory = self._memory
        values = {Value(steps[0][0].index - 1): widened(value)}

        def given(leaf: Any) -> Any:
            if type(leaf) is Argument:
                return widened(np.broadcast_to(memory.unconverted(leaf), shape)[box])
            return values[leaf] if type(leaf) is Value else memory[leaf]

        for name, node in steps:
            memory.expect(node, shape)
            value = values[name] = widened(node.op.compute(*map(given, node.inputs)))
        return value


def _runs(start: int, stop: int, longest: int) -> Iterator[slice]:
    return (slice(first, min(first + longest, stop)) for first in range(start, stop, longest))


def _length(run: slice) -> int:
    return run.stop - run.start


def _norm(x: np.ndarray) -> float:
    return hypot(*(np.linalg.norm(widened(x[box])) for box in boxes(x.shape, LARGEST_BOX_ELEMENTS)))
