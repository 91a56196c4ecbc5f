"""A separable filter that is long on several axes. Only one pass at a time holds its halo."""

from collections.abc import Collection, Sequence
from functools import partial
from math import prod

import numpy as np

from ..._problem.filters import Pass, Separable
from ..._problem.filters.borders import reads_for
from ..._problem.filters.sums.views import Box, boxes
from ..._problem.layout import WIDE_TYPES, resized
from ..._problem.problem import Problem
from .ends import Ends, Read, joined, post_slots, sides_of, watcher, whole_lines

# A box has up to twice as many.
BOX_ELEMENTS = 1 << 19

# With its own, a piece spans so many halos.
_HALOS = 5


def is_long(op: Separable) -> bool:
    halos = (sum(op.halo(axis)) for axis in range(len(op.result_shape)))
    sides = [min(n, _HALOS * halo) for n, halo in zip(op.result_shape, halos, strict=True) if halo]
    return len(sides) > 1 and prod(sides) > 2 * BOX_ELEMENTS


def fits_result(problem: Problem, op: Separable) -> bool:
    """Whether the result's memory can hold what each pass makes, as in SciPy."""
    passes, *others = op.terms
    if others or not passes or op.combination != "sum" or problem.shape != op.result_shape:
        return False
    if any(problem.shape[each.axis] > 2 * BOX_ELEMENTS for each in passes):
        return False
    if problem.dtype in ("float16", "bfloat16"):
        return False
    # Steps may bring back what the result's type cannot hold.
    has_post = not isinstance(problem.nodes[-1].op, Separable)
    return bool(op.rounding) or problem.dtype in WIDE_TYPES or not (problem.wide and has_post)


def goes_in_place(problem: Problem, op: Separable, shared: Collection[int]) -> bool:
    """Pieces would have to keep their rims waiting. `shared` slots lie in the result."""
    is_large = prod(problem.shape) > 2 * BOX_ELEMENTS
    is_free = 0 in shared and post_slots(problem).isdisjoint(shared)
    return is_large and is_free and fits_result(problem, op)


def pass_by_pass(ends: Ends, op: Separable) -> None:
    (passes,), shape = op.terms, op.result_shape
    ends.write((slice(0, 0),) * len(shape), np.zeros((0,) * len(shape)))  # A step may refuse.
    steps = [
        (index, box)
        for index, each in enumerate(passes)
        for box in whole_lines(shape, each.axis, BOX_ELEMENTS // 2 // shape[each.axis])
    ]
    for index, box in watcher.get()(steps):
        sums = _pass(ends, ends.out.__getitem__ if index else ends.read, passes[index], box)
        if index == len(passes) - 1:
            ends.write(box, sums)
        else:
            ends.out[box] = op.rounded(sums)


def box_by_box(ends: Ends, op: Separable) -> None:
    """Each box makes again what earlier passes gave in its halo."""
    for box in watcher.get()(list(boxes(op.result_shape, BOX_ELEMENTS))):
        own = tuple(slice(a.start + n, a.stop + n) for a, n in zip(box, op.first, strict=True))
        ends.write(box, op.combined(_after(ends, op, term, own) for term in op.terms))


def _after(ends: Ends, op: Separable, passes: Sequence[Pass], box: Box) -> np.ndarray:
    """A box of what these passes make of the value, in lanes that fit with the last one's halo."""
    *earlier, last = passes or [Pass(0, (1.0,), 0, "constant")]
    read: Read = partial(_rounded, ends, op, earlier) if earlier else ends.read
    sides, result = sides_of(box), None
    reach = sides[last.axis] + len(last.taps) - 1
    for lanes in whole_lines(sides, last.axis, BOX_ELEMENTS // reach):
        pairs = zip(box, lanes, strict=True)
        own = tuple(slice(a.start + b.start, a.start + b.stop) for a, b in pairs)
        sums = _pass(ends, read, last, own)
        if sums.shape == sides:
            return sums
        result = np.empty(sides, sums.dtype) if result is None else result
        result[lanes] = sums
    assert result is not None
    return result


def _rounded(ends: Ends, op: Separable, passes: Sequence[Pass], box: Box) -> np.ndarray:
    return op.rounded(_after(ends, op, passes, box))


def _pass(ends: Ends, read: Read, one: Pass, box: Box) -> np.ndarray:
    axis, run = one.axis, box[one.axis]
    start, stop = run.start - one.before, run.stop - one.before + len(one.taps) - 1
    runs, origin = reads_for(start, stop, ends.problem.shape[axis], [one.mode])
    first = resized((0,) * len(box), axis, run.start - origin)
    alone = Separable(sides_of(box), ((one,),), "sum", None, first)
    return alone.compute(joined(read, box, axis, runs), *ends.fill)
