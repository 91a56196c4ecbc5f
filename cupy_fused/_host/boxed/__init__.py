"""Filters that reach so far that a piece with its halo would not fit. They go box by box."""

from collections.abc import Collection, Sequence
from math import prod

import numpy as np

from ..._problem.filters import Correlation, Separable
from ..._problem.layout import Shape
from ..._problem.problem import Problem
from ..memory import Memory
from . import correlation, separable
from .ends import Ends, filter_of, post_slots, watcher

__all__ = ["is_boxed", "needs_no_pieces", "run_boxed", "watcher"]

# Arrays that are so many times smaller than a box do not repay a closer look.
_SMALL_SHARE = 16


def is_boxed(problem: Problem, arrays: Sequence[np.ndarray]) -> bool:
    """Whether `run_boxed` should take it. It may be a piece."""
    if sum(array.size for array in arrays) * _SMALL_SHARE < correlation.LARGEST_BOX_ELEMENTS:
        return False
    op, shapes = filter_of(problem, [array.shape for array in arrays])
    if isinstance(op, Correlation):
        return (
            correlation.elements_met(op, problem.shape, *shapes) > correlation.LARGEST_BOX_ELEMENTS
        )
    return isinstance(op, Separable) and (
        separable.is_long(op) or separable.goes_in_place(problem, op, _shared(problem, arrays))
    )


def needs_no_pieces(problem: Problem, shapes: Sequence[Shape], halos: int) -> bool:
    """Whether it takes less memory whole than in pieces that are so many halos long."""
    op, own = filter_of(problem, shapes)
    if isinstance(op, Separable):
        if problem.out == 0:
            return separable.goes_in_place(problem, op, {0})
        return separable.is_long(op)
    if isinstance(op, Correlation) and problem.out and any(s.mode == "circular" for s in op.sweeps):
        # A piece that reads both ends is a copy.
        sides = zip(op.result_shape, op.taps(*own), strict=True)
        elements = prod(min(count, halos * (taps - 1) + 1) + taps - 1 for count, taps in sides)
        return elements > correlation.LARGEST_BOX_ELEMENTS
    return False


def run_boxed(problem: Problem, memory: Memory, arrays: Sequence[np.ndarray]) -> None:
    out, shared = arrays[problem.out].reshape(problem.result_shape), _shared(problem, arrays)
    ends = Ends(problem, memory, out)
    if isinstance(ends.op, Separable) and separable.goes_in_place(problem, ends.op, shared):
        separable.pass_by_pass(ends, ends.op)
        return
    if not ends.read_slots().isdisjoint(shared):  # Later boxes read what earlier ones replace.
        ends.out = np.empty_like(out)
    is_free = ends.out is not out or post_slots(problem).isdisjoint(shared)
    if isinstance(ends.op, Correlation):
        correlation.LongCorrelation(ends, ends.op).run(is_free)
    elif isinstance(ends.op, Separable) and is_free and separable.fits_result(problem, ends.op):
        separable.pass_by_pass(ends, ends.op)
    elif isinstance(ends.op, Separable):
        separable.box_by_box(ends, ends.op)
    if ends.out is not out:
        out[...] = ends.out


def _shared(problem: Problem, arrays: Sequence[np.ndarray]) -> Collection[int]:
    """The slots that share memory with the result."""
    return {slot for slot, each in enumerate(arrays) if np.shares_memory(each, arrays[problem.out])}
