"""A correlation whose weights have the axes of its value, which has zeros all around."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from ...layout import Shape
from ..borders import extended
from .views import dense, part


class Frame(NamedTuple):
    """result[i] is the sum of weights[t] * x[i - before + t]."""

    x: np.ndarray
    weights: np.ndarray
    before: dict[int, int]
    """By axis. The others are paired."""
    shape: Shape
    """Of the result."""

    @property
    def is_integral(self) -> bool:
        """Whether it is summed in integers, which BLAS does not know."""
        return self.x.dtype == self.weights.dtype == np.int64

    def summed_size(self, array: np.ndarray) -> int:
        return prod(array.shape[axis] for axis in self.before)

    def smallest(self) -> "Frame":
        """Without the elements that meet nothing, and with the smaller array as the weights."""
        x, weights, before = self.x, self.weights, {}
        for axis, ahead in self.before.items():
            count, size, taps = self.shape[axis], x.shape[axis], weights.shape[axis]
            first, tap = max(-ahead, 0), max(ahead - count + 1, 0)
            x = part(x, axis, first, max(count - ahead + taps - 1 - first, 0))
            weights = part(weights, axis, tap, max(size + ahead - tap, 0))
            before[axis] = ahead + first - tap
        if self.summed_size(weights) <= self.summed_size(x):
            return Frame(x, weights, before, self.shape)
        before = {axis: n + x.shape[axis] - weights.shape[axis] for axis, n in before.items()}
        return Frame(np.flip(weights, tuple(before)), np.flip(x, tuple(before)), before, self.shape)

    def padded(self, ranges: dict[int, tuple[int, int]], dtype: Any) -> np.ndarray:
        """A dense array of `x` from each axis's start, for its length."""
        x = self.x
        for axis, (start, length) in ranges.items():
            x = extended(x, axis, start, length, "constant", 0, dtype)
        return dense(x, dtype)
