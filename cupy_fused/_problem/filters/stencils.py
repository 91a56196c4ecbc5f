"""Small correlations, whose time would otherwise go into Python and not into their sums.

All that follows from shapes and borders is kept. A call gathers the extended value with its lines
end to end, and runs `np.correlate` along it for each row of the weights.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..layout import Shape, dense_strides
from .borders import extended

# Of the extended value. It bounds the indices that are kept.
_MOST_ELEMENTS = 1 << 15

# In nanoseconds, on one core of a 2.6 GHz Xeon: for each row; for each sum and each of its taps, by
# the kind of number; and for each tap where `np.correlate` has a loop of its own for so few floats.
_ROW = 3000
_DOTS = {"f": (9, 0.12), "c": (20, 0.25), "i": (1.5, 0.65)}
_UNROLLED_TAPS, _UNROLLED_TAP = 11, 0.25


class Reach(NamedTuple):
    """Along one axis: result[i] takes `taps` elements from i - before on."""

    taps: int
    before: int
    mode: str


class Stencil(NamedTuple):
    places: np.ndarray
    """Where each element of the extended value is in the flat `x`, which the fill follows."""
    order: Shape
    """The axes from slowest to fastest. The last has the most taps."""
    rows: tuple[slice, ...]
    """What each row of the weights meets."""
    shape: Shape
    strides: Shape
    """Of the result among the sums, of which those that straddle two lines go unused."""

    def sums(self, x: np.ndarray, fill: complex, weights: np.ndarray, dtype: Any) -> np.ndarray:
        """`weights` have the axes of `x`. Every product counts, also one with a zero."""
        flat = np.empty(x.size + 1, dtype)
        flat[:-1], flat[-1] = x.ravel(), fill
        flat = flat.take(self.places)
        rows = weights.transpose(self.order).reshape(len(self.rows), -1).conj()  # Undone below.
        total = np.correlate(flat[self.rows[0]], rows[0])
        for index in range(1, len(rows)):
            total += np.correlate(flat[self.rows[index]], rows[index])
        strides = [stride * total.itemsize for stride in self.strides]
        return np.ndarray(self.shape, total.dtype, total, 0, strides)


def stencil_of(
    shape: Shape, result: Shape, reaches: Sequence[Reach], kind: str, nanoseconds: float
) -> Stencil | None:
    """None unless its sums take less time than this."""
    axes = range(len(shape))
    order = tuple(sorted(axes, key=lambda axis: reaches[axis].taps))
    *across, taps = (reaches[axis].taps for axis in order)
    sizes = tuple(count + each.taps - 1 for count, each in zip(result, reaches, strict=True))
    strides = dense_strides(sizes, order)
    count = 1 + sum((result[axis] - 1) * strides[axis] for axis in axes)
    start, each_tap = (0, _UNROLLED_TAP) if kind == "f" and taps <= _UNROLLED_TAPS else _DOTS[kind]
    if not taps or 0 in across or max(prod(sizes), prod(shape)) > _MOST_ELEMENTS:
        return None
    if prod(across) * (_ROW + count * (start + taps * each_tap)) > nanoseconds:
        return None

    places = np.arange(prod(shape)).reshape(shape)
    for axis, (_, before, mode) in enumerate(reaches):
        places = extended(places, axis, -before, sizes[axis], mode, prod(shape), np.intp)
    starts = (
        sum(t * strides[i] for t, i in zip(at, order, strict=False)) for at in np.ndindex(*across)
    )
    rows = tuple(slice(first, first + count + taps - 1) for first in starts)
    return Stencil(places.transpose(order).ravel(), order, rows, result, strides)
