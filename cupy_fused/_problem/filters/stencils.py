"""Small correlations, whose time would otherwise go into Python and not into their sums.

What follows from shapes and borders is kept, so a call only gathers the extended value and sums.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..layout import Shape
from .borders import extended
from .sums.rows import row_nanoseconds, row_sums

# Of the extended value. It bounds the indices that are kept.
_MOST_ELEMENTS = 1 << 15


class Reach(NamedTuple):
    """Along one axis: result[i] takes `taps` elements from i - before on."""

    taps: int
    before: int
    mode: str


class Stencil(NamedTuple):
    places: np.ndarray
    """Where each element of the extended value is in the flat `x`, which the fill follows."""
    order: Shape
    """Its axes, of which the last has the most taps."""
    back: Shape

    def sums(self, x: np.ndarray, fill: complex, weights: np.ndarray, dtype: Any) -> np.ndarray:
        """`weights` have the axes of `x`. Every product counts, also one with a zero."""
        flat = np.empty(x.size + 1, dtype)
        flat[:-1], flat[-1] = x.ravel(), fill
        return row_sums(flat.take(self.places), weights.transpose(self.order)).transpose(self.back)


def stencil_of(
    shape: Shape, result: Shape, reaches: Sequence[Reach], kind: str, nanoseconds: float
) -> Stencil | None:
    """None unless its sums take less time than this."""
    axes = range(len(shape))
    order = tuple(sorted(axes, key=lambda axis: reaches[axis].taps))
    *across, taps = (reaches[axis].taps for axis in order)
    sizes = tuple(count + each.taps - 1 for count, each in zip(result, reaches, strict=True))
    if not taps or 0 in across or max(prod(sizes), prod(shape)) > _MOST_ELEMENTS:
        return None
    count = prod(sizes) // sizes[order[0]] * result[order[0]]
    if prod(across) * row_nanoseconds(count, taps, kind) > nanoseconds:
        return None

    places = np.arange(prod(shape)).reshape(shape)
    for axis, (_, before, mode) in enumerate(reaches):
        places = extended(places, axis, -before, sizes[axis], mode, prod(shape), np.intp)
    return Stencil(places.transpose(order).copy(), order, tuple(map(order.index, axes)))
