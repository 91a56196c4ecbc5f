"""Pooling and upsampling, over the axes after the channels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any, ClassVar

import numpy as np

from ..layout import Shape
from ..values import Operation
from .taps import Window

Index = tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class Pool(Operation):
    """A window's padding includes whatever the last one needs beyond the padding that was asked."""

    stands_alone: ClassVar[bool] = True

    windows: tuple[Window, ...]

    def shape(self, shape: Shape) -> Shape:
        axes = zip(shape[2:], self.windows, strict=True)
        return *shape[:2], *((n + sum(w.padding) - w.reach) // w.stride + 1 for n, w in axes)

    def whole_axes(self, shape: Shape) -> Shape:
        return tuple(i for i, w in enumerate(self.windows, 2) if (w.taps, w.stride) != (1, 1))

    def _taps(self, shape: Shape) -> Iterator[tuple[Index, Index]]:
        """In order, for each tap: the results for which it meets the value, and what it meets."""
        axes = map(_meetings, self.windows, shape[2:], self.shape(shape)[2:])
        for tap in product(*axes):
            results, met = zip(*tap, strict=True)
            yield (..., *results), (..., *met)


@dataclass(frozen=True, slots=True)
class MaxPooling(Pool):
    def compute(self, *inputs: Any) -> np.ndarray:
        (x,) = inputs
        result = np.full(self.shape(x.shape), -np.inf)
        for results, met in self._taps(x.shape):
            np.maximum(result[results], x[met], out=result[results])
        return result

    def gradients(self, upstream: Any, wanted: Sequence[bool], *inputs: Any) -> Sequence[Any]:
        (x,) = inputs
        largest, gradient = self.compute(x), np.zeros(x.shape)
        is_open = np.ones(largest.shape, bool)
        for results, met in self._taps(x.shape):
            wins = is_open[results] & ((x[met] == largest[results]) | np.isnan(x[met]))
            gradient[met] += np.where(wins, upstream[results], 0)
            is_open[results] &= ~wins
        return (gradient,)


@dataclass(frozen=True, slots=True)
class AveragePooling(Pool):
    counted: tuple[tuple[int, int], ...]
    """How much of the padding on each side counts toward the divisor."""

    def compute(self, *inputs: Any) -> np.ndarray:
        (x,) = inputs
        result = np.zeros(self.shape(x.shape))
        for results, met in self._taps(x.shape):
            result[results] += x[met]
        return result / self._divisors(x.shape)

    def gradients(self, upstream: Any, wanted: Sequence[bool], *inputs: Any) -> Sequence[Any]:
        shape = inputs[0].shape
        shares, gradient = upstream / self._divisors(shape), np.zeros(shape)
        for results, met in self._taps(shape):
            gradient[met] += shares[results]
        return (gradient,)

    def _divisors(self, shape: Shape) -> np.ndarray:
        counts = []
        axes = zip(self.windows, self.counted, shape[2:], self.shape(shape)[2:], strict=True)
        for window, (before, after), size, length in axes:
            starts = np.arange(length) * window.stride - window.padding[0]
            counts.append(np.minimum(starts + window.taps, size + after) - starts.clip(-before))
        return reduce(np.multiply.outer, counts)


@dataclass(frozen=True, slots=True)
class Upsampling(Operation):
    stands_alone: ClassVar[bool] = True

    factors: Shape
    linear: bool
    align_corners: bool

    def shape(self, shape: Shape) -> Shape:
        return *shape[:2], *(n * factor for n, factor in zip(shape[2:], self.factors, strict=True))

    def whole_axes(self, shape: Shape) -> Shape:
        return tuple(axis for axis, factor in enumerate(self.factors, 2) if factor > 1)

    def compute(self, *inputs: Any) -> np.ndarray:
        (x,) = inputs
        for axis in self.whole_axes(x.shape):
            terms = self._terms(x.shape, axis)
            x = reduce(np.add, (x.take(sources, axis) * weights for sources, weights in terms))
        return x

    def gradients(self, upstream: Any, wanted: Sequence[bool], *inputs: Any) -> Sequence[Any]:
        shape = inputs[0].shape
        for axis in self.whole_axes(shape):
            total = np.zeros((*shape[: axis + 1], *upstream.shape[axis + 1 :]))
            for sources, weights in self._terms(shape, axis):
                np.add.at(total.swapaxes(0, axis), sources, (upstream * weights).swapaxes(0, axis))
            upstream = total
        return (upstream,)

    def _terms(self, shape: Shape, axis: int) -> list[tuple[np.ndarray, Any]]:
        """For each position of the result along an axis: the elements it mixes, with weights."""
        size, factor = shape[axis], self.factors[axis - 2]
        positions = np.arange(size * factor)
        if not self.linear:
            return [(positions // factor, 1.0)]
        if self.align_corners:
            distances, unit = positions * (size - 1), size * factor - 1
        else:
            distances, unit = 2 * positions + 1 - factor, 2 * factor
        lower, rest = np.divmod(distances, unit)
        share = (rest / unit).reshape(-1, *[1] * (len(shape) - axis - 1))
        return [(lower.clip(0), 1 - share), (np.minimum(lower + 1, size - 1), share)]


def _meetings(window: Window, size: int, length: int) -> Iterator[tuple[slice, slice]]:
    stride = window.stride
    for tap in range(window.taps):
        start = tap * window.dilation - window.padding[0]
        first, end = (min(max(0, -((start - at) // stride)), length) for at in (0, size))
        if end > first:
            yield slice(first, end), slice(start + first * stride, start + end * stride, stride)
