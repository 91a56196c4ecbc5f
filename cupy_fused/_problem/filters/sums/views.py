"""Views and copies that suit NumPy's loops and BLAS."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...layout import Shape, resized

# Along fewer elements, NumPy's inner loops and BLAS spend most of their time starting.
SHORT = 16

# A strip, its sums and one temporary fit a core's cache.
_STRIP_ELEMENTS = 1 << 16


def along(axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, index)


def part(x: np.ndarray, axis: int, start: int, length: int) -> np.ndarray:
    return x[along(axis, slice(start, start + length))]


def wide_type(*values: Any) -> Any:
    return np.complex128 if any(map(np.iscomplexobj, values)) else np.float64


def dense(x: np.ndarray, dtype: Any) -> np.ndarray:
    """As BLAS needs it. It may be `x` itself."""
    return np.require(x, dtype, ["C", "A"])


def working_order(x: np.ndarray) -> list[int]:
    """The axes as they lie in memory, but with short ones, such as colours, first."""
    return sorted(range(x.ndim), key=lambda i: (min(x.shape[i], SHORT), -abs(x.strides[i])))


def windows(x: np.ndarray, axis: int, count: int, step: int, length: int) -> np.ndarray:
    """`axis` counts the windows, and a new last axis runs along each."""
    assert (count - 1) * step + length <= x.shape[axis]
    stride = x.strides[axis]
    strides = resized(x.strides, axis, step * stride)
    return as_strided(x, (*resized(x.shape, axis, count), length), (*strides, stride))


def strips(shape: Shape, axis: int) -> Iterator[tuple[slice, ...]]:
    """Boxes that stay in the cache, if that leaves them whole along the axis."""
    lanes = max(_STRIP_ELEMENTS // max(shape[axis], 1), SHORT)
    sides = []
    for other, size in reversed(list(enumerate(shape))):
        if other == axis:
            sides.append([slice(None)])
            continue
        count = max(size // max(lanes, 1), 1)
        sides.append([slice(size * i // count, size * (i + 1) // count) for i in range(count)])
        lanes //= size
    return product(*reversed(sides))
