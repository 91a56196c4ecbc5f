"""Whether strided views share memory, decided exactly."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._problem.layout import ITEM_SIZES
from .arrays import Array


class Hazard(NamedTuple):
    """Two of a call's arrays that must not share memory."""

    first: int
    second: int
    distances: range
    message: str

    def check(self, arrays: Sequence[Array]) -> None:
        a, b = arrays[self.first], arrays[self.second]
        if b.pointer - a.pointer in self.distances and between(a, b):
            raise ValueError(self.message)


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


def _bounds(array: Array) -> tuple[int, int]:
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + ITEM_SIZES[array.dtype]
