"""Whether strided views share memory, decided exactly."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from .._problem.layout import ITEM_SIZES
from .arrays import Array
from .maps import maps_of


class OverlapError(ValueError):
    """Raised before anything is written."""


class Rival(NamedTuple):
    """An argument that must not share memory with a written one."""

    position: int
    distances: range
    message: str


class Hazard(NamedTuple):
    """An array that a call writes, and its rivals, by their positions among the call's arrays."""

    written: int
    rivals: Sequence[Rival]

    def is_near(self, pointers: Sequence[int]) -> bool:
        """If not, device arrays need no `check`."""
        start = pointers[self.written]
        return any(pointers[position] - start in near for position, near, _ in self.rivals)

    def check(self, array_at: Callable[[int], Array]) -> None:
        a = array_at(self.written)
        for position, near, message in self.rivals:
            b = array_at(position)
            if b.pointer - a.pointer in near and between(a, b):
                raise OverlapError(message)
        if a.device is None and a.library.may_be_mapped(a.source):
            self._check_files(a, array_at)

    def _check_files(self, a: Array, array_at: Callable[[int], Array]) -> None:
        suspects = [
            (b, message)
            for position, near, message in self.rivals
            if near and (b := array_at(position)).library.may_be_mapped(b.source)
        ]
        if not suspects:
            return
        every = [a, *(b for b, _ in suspects)]
        written, *others = maps_of([each.source for each in every], list(map(_span, every)))
        for (b, message), maps in zip(suspects, others, strict=True):
            for ours, theirs in product(written, maps):
                if ours.writes_through and ours.file == theirs.file:
                    moved = replace(b, pointer=b.pointer + ours.origin - theirs.origin)
                    if between(a, moved):
                        raise OverlapError(f"{message} (they are two maps of the same bytes)")


def distances(a: Array, b: Array) -> range:
    """From `a`'s address to `b`'s, at which their bounds cross."""
    if a.device != b.device or 0 in a.shape or 0 in b.shape:
        return range(0)
    (a_start, a_end), (b_start, b_end) = _bounds(a), _bounds(b)
    return range(a_start - b_end + 1, a_end - b_start)


def between(a: Array, b: Array) -> bool:
    return b.pointer - a.pointer in distances(a, b) and np.shares_memory(a.as_numpy(), b.as_numpy())


def within(array: Array) -> bool:
    """Whether two of an array's own elements share memory.

    If two do, there is a first axis on which they differ, and by symmetry one is at index 0 there.
    """
    for axis, size in enumerate(array.shape):
        strides, later = array.strides[axis:], array.shape[axis + 1 :]
        first = replace(array, shape=(min(size, 1), *later), strides=strides)
        rest = replace(first, shape=(max(size - 1, 0), *later), pointer=array.pointer + strides[0])
        if 0 not in array.shape and between(first, rest):
            return True
    return False


def _span(array: Array) -> range:
    start, end = _bounds(array)
    return range(array.pointer + start, array.pointer + end)


def _bounds(array: Array) -> tuple[int, int]:
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + ITEM_SIZES[array.dtype]
