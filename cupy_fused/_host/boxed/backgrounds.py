"""Resampling with a statistic of each line as its border, for a few lines at a time."""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from ..._problem.filters import Resampling
from ..._problem.filters.sums.views import Box
from ..._problem.problem import Problem
from ..._problem.spans import plain_spans
from ..memory import Memory, keep_freed_memory, widened
from .ends import Ends, Read, joined, moved, runs_of, sides_of, watcher, whole_lines
from .medians import median_of

# A box has up to twice as many.
BOX_ELEMENTS = 1 << 18

# A stretch of a long line is at least so many halos long.
_HALOS = 4


@np.errstate(all="ignore")
def resample_around(
    problem: Problem,
    arrays: Sequence[np.ndarray],
    dtypes: Sequence[str],
    scalars: Sequence[float],
    padtype: str,
    factor: int,
) -> None:
    """The problem's border is zeros, and its first step after the filter multiplies by `factor`."""
    keep_freed_memory()
    ends = Ends(problem, Memory(arrays, dtypes, scalars, problem.shape), arrays[problem.out])
    op, shape = ends.op, ends.problem.shape
    assert isinstance(op, Resampling)
    axis, size = op.axis, shape[op.axis]
    weights = ends.given.weights and ends.memory.unconverted(ends.given.weights)
    shapes = [] if weights is None else [weights.shape]
    longest = max(size, op.result_shape[axis], op.extended_size(op.tap_count(*shapes)))
    length = max(BOX_ELEMENTS * size // longest, op.shortest_pieces(shape, _HALOS, *shapes)[axis])
    edges = [range(length, size, length) if each == axis else () for each in range(len(shape))]
    spans = op.spans(shape, edges, *shapes)[axis]
    steps = [
        (box, span) for box in whole_lines(shape, axis, BOX_ELEMENTS // longest) for span in spans
    ]
    for box, span in watcher.get()(steps):
        if span is spans[0]:
            background = _of_lines(ends.read, box, axis, padtype)
        piece = [span if i == axis else plain_spans(n, ())[0] for i, n in enumerate(sides_of(box))]
        value = joined(ends.read, box, axis, span.reads) - background
        sums = op.for_piece(shape, piece).compute(value, 0.0, 0.0, weights)
        sums += background / factor
        ends.write(moved(box, axis, span.result.as_slice), sums)


@np.errstate(all="ignore")
def backgrounds(x: np.ndarray, axis: int, padtype: str, result: np.ndarray) -> np.ndarray:
    """Fills `result`, which has one element along the axis."""
    for box in whole_lines(x.shape, axis, BOX_ELEMENTS // x.shape[axis]):
        result[moved(box, axis, slice(1))] = _of_lines(x.__getitem__, box, axis, padtype)
    return result


def _of_lines(read: Read, box: Box, axis: int, padtype: str) -> np.ndarray:
    """In double precision. Of lines that are longer than a box there is only one."""
    size = box[axis].stop

    def stretches() -> Iterator[np.ndarray]:
        return (read(moved(box, axis, run)) for run in runs_of(0, size, BOX_ELEMENTS))

    if padtype == "mean":
        return reduce(np.add, (widened(x).sum(axis, keepdims=True) for x in stretches())) / size
    if padtype != "median":
        extreme = np.minimum if padtype == "minimum" else np.maximum
        return widened(
            reduce(extreme, (extreme.reduce(x, axis, keepdims=True) for x in stretches()))
        )
    if size <= BOX_ELEMENTS:
        return np.median(widened(read(box), copy=True), axis, overwrite_input=True, keepdims=True)
    median = median_of(lambda: map(np.ravel, stretches()), size, 2 * BOX_ELEMENTS)
    return np.full((1,) * len(box), median)
