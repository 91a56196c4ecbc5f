"""Views and copies that suit NumPy's loops and BLAS."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...layout import Shape, resized

# Along fewer elements, NumPy's inner loops and BLAS spend most of their time starting.
SHORT = 16

# A strip, its sums and one temporary fit a core's cache.
_STRIP_ELEMENTS = 1 << 16


_ALL = (slice(None),)

Box = tuple[slice, ...]


def along(axis: int, index: Any) -> tuple[Any, ...]:
    return (*_ALL * axis, index)


def part(x: np.ndarray, axis: int, start: int, length: int) -> np.ndarray:
    return x[(*_ALL * axis, slice(start, start + length))]


def wide_type(*values: Any) -> Any:
    """For arrays, numbers and None."""
    for value in values:
        if value.dtype.kind == "c" if isinstance(value, np.ndarray) else isinstance(value, complex):
            return np.complex128
    return np.float64


def dense(x: np.ndarray, dtype: Any) -> np.ndarray:
    """As BLAS needs it. It may be `x` itself."""
    x = np.asarray(x, dtype, "C")
    return x if x.flags.aligned else x.copy()


def working_order(x: np.ndarray, short: int = SHORT) -> tuple[Shape, Shape]:
    """The axes as in memory, but with short ones, such as colours, first; and the way back."""
    return _orders(x.shape, x.strides, short)


@lru_cache(maxsize=256)
def _orders(shape: Shape, strides: Shape, short: int) -> tuple[Shape, Shape]:
    order = sorted(range(len(shape)), key=lambda i: (min(shape[i], short), -abs(strides[i])))
    return tuple(order), tuple(map(order.index, range(len(shape))))


def windows(
    x: np.ndarray, axis: int, count: int, step: int, length: int, start: int = 0
) -> np.ndarray:
    """`axis` counts the windows, and a new last axis runs along each."""
    assert 0 <= start <= x.shape[axis] - (count - 1) * step - length
    stride = x.strides[axis]
    shape = (*resized(x.shape, axis, count), length)
    strides = (*resized(x.strides, axis, step * stride if count > 1 else stride), stride)
    if x.flags.c_contiguous and x.size:  # In a fifth of the time.
        return np.ndarray(shape, x.dtype, x, start * stride, strides)
    return as_strided(x[along(axis, slice(start, None))], shape, strides)


def strips(shape: Shape, axis: int) -> Iterator[Box]:
    """Boxes that stay in the cache, if that leaves them whole along the axis."""
    lanes = max(_STRIP_ELEMENTS // max(shape[axis], 1), SHORT)
    for box in boxes(resized(shape, axis, 1), lanes):
        yield box[:axis] + _ALL + box[axis + 1 :]


def stretch_length(shape: Shape, axis: int, least: int) -> int:
    """Of equal parts of the axis, in which even the narrowest strips stay in the cache."""
    lanes = min(prod(resized(shape, axis, 1)), SHORT)
    return -(-shape[axis] // max(shape[axis] // max(_STRIP_ELEMENTS // lanes, least), 1))


def boxes(shape: Shape, elements: int) -> Iterator[Box]:
    """They cover the shape in C order. Each has under twice so many elements, or just one."""
    sides = []
    for size in reversed(shape):
        count = max(size // max(elements, 1), 1)
        sides.append([slice(size * i // count, size * (i + 1) // count) for i in range(count)])
        elements //= size
    return product(*reversed(sides))
