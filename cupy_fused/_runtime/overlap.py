"""Whether strided views share memory, decided exactly."""

from dataclasses import replace

import numpy as np

from .._problem.layout import ITEM_SIZES
from .arrays import Array


def between(a: Array, b: Array) -> bool:
    if a.device != b.device or 0 in a.shape or 0 in b.shape:
        return False
    (a_start, a_end), (b_start, b_end) = _bounds(a), _bounds(b)
    return a_start < b_end and b_start < a_end and np.shares_memory(a.as_numpy(), b.as_numpy())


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
    start = array.pointer + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + ITEM_SIZES[array.dtype]
