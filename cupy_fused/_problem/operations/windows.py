"""Pooling and upsampling, over the axes after the channels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from typing import Any, ClassVar, Self

import numpy as np

from ..layout import Shape
from ..spans import Run, Span, Spans, plain_spans
from ..values import Operation
from .halos import convolved_span, convolved_spans
from .taps import Window

Index = tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class Pool(Operation):
    """Under `ceil_mode` the padding after the value is longer, so that the last window fits."""

    stands_alone: ClassVar[bool] = True

    windows: tuple[Window, ...]

    def shape(self, shape: Shape) -> Shape:
        axes = zip(shape[2:], self.windows, strict=True)
        return *shape[:2], *((n + sum(w.padding) - w.reach) // w.stride + 1 for n, w in axes)

    def spans(self, shape: Shape, edges: Sequence[Sequence[int]], *arrays: Shape) -> Spans:
        axes = zip(self.windows, shape[2:], self.shape(shape)[2:], edges[2:], strict=True)
        spatial = (convolved_spans(*facts, is_transposed=False) for facts in axes)
        return *map(plain_spans, shape[:2], edges), *spatial

    def span_for(self, shape: Shape, axis: int, result: Run, *arrays: Shape) -> Span | None:
        if axis < 2:
            return Span(result, (result,))
        return convolved_span(self.windows[axis - 2], shape[axis], result, is_transposed=False)

    def shortest_pieces(self, shape: Shape, halos: int, *arrays: Shape) -> dict[int, int]:
        windows = enumerate(self.windows, 2)
        return {axis: max(halos * (w.reach - w.stride), w.reach, w.stride) for axis, w in windows}

    def for_piece(self, whole: Shape, piece: Sequence[Span]) -> Self:
        axes = zip(self.windows, piece[2:], strict=True)
        return replace(self, windows=tuple(w._replace(padding=span.padding) for w, span in axes))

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
        largest, gradient = self.compute(x), np.zeros(x.shape, upstream.dtype)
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

    def for_piece(self, whole: Shape, piece: Sequence[Span]) -> Self:
        pairs = zip(self.counted, (span.padding for span in piece[2:]), strict=True)
        counted = tuple((min(a[0], b[0]), min(a[1], b[1])) for a, b in pairs)
        return replace(Pool.for_piece(self, whole, piece), counted=counted)

    def compute(self, *inputs: Any) -> np.ndarray:
        (x,) = inputs
        result = np.zeros(self.shape(x.shape))
        for results, met in self._taps(x.shape):
            result[results] += x[met]
        return result / self._divisors(x.shape)

    def gradients(self, upstream: Any, wanted: Sequence[bool], *inputs: Any) -> Sequence[Any]:
        shape = inputs[0].shape
        shares, gradient = upstream / self._divisors(shape), np.zeros(shape, upstream.dtype)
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
    cropped: tuple[tuple[int, int], ...]
    """From each side of the result. Only pieces crop, and they have no gradients."""

    @property
    def axes(self) -> Shape:
        """Those that grow."""
        return tuple(axis for axis, factor in enumerate(self.factors, 2) if factor > 1)

    def shape(self, shape: Shape) -> Shape:
        axes = zip(shape[2:], self.factors, self.cropped, strict=True)
        return *shape[:2], *(size * factor - sum(sides) for size, factor, sides in axes)

    def whole_axes(self, shape: Shape) -> Shape:
        return self.axes if self.align_corners else ()

    def spans(self, shape: Shape, edges: Sequence[Sequence[int]], *arrays: Shape) -> Spans:
        found = [*map(plain_spans, shape, edges)]
        for axis in self.axes:
            factor, length = self.factors[axis - 2], self.shape(shape)[axis]
            cuts = (edge * factor - self.cropped[axis - 2][0] for edge in edges[axis])
            results = plain_spans(length, [cut for cut in cuts if 0 < cut < length])
            found[axis] = tuple(self.span_for(shape, axis, span.result) for span in results)
            if len(results) == 1:
                found[axis] = (
                    Span(Run(0, length), (Run(0, shape[axis]),), self.cropped[axis - 2]),
                )
        return tuple(found)

    def span_for(self, shape: Shape, axis: int, result: Run, *arrays: Shape) -> Span:
        if axis not in self.axes:
            return Span(result, (result,))
        factor, start = self.factors[axis - 2], result.first + self.cropped[axis - 2][0]
        stop = start + result.length
        first = max(0, start // factor - self.linear)
        end = min(shape[axis], -(-stop // factor) + self.linear)
        return Span(
            result, (Run(first, end - first),), (start - first * factor, end * factor - stop)
        )

    def shortest_pieces(self, shape: Shape, halos: int, *arrays: Shape) -> dict[int, int]:
        return dict.fromkeys(self.axes, 2 * halos) if self.linear else {}

    def for_piece(self, whole: Shape, piece: Sequence[Span]) -> Self:
        return replace(self, cropped=tuple(span.padding for span in piece[2:]))

    def compute(self, *inputs: Any) -> np.ndarray:
        (x,) = inputs
        for axis in self.axes:
            terms = self._terms(x.shape, axis)
            x = reduce(np.add, (x.take(sources, axis) * weights for sources, weights in terms))
        return x

    def gradients(self, upstream: Any, wanted: Sequence[bool], *inputs: Any) -> Sequence[Any]:
        shape = inputs[0].shape
        for axis in self.axes:
            total = np.zeros((*shape[: axis + 1], *upstream.shape[axis + 1 :]), upstream.dtype)
            for sources, weights in self._terms(shape, axis):
                np.add.at(total.swapaxes(0, axis), sources, (upstream * weights).swapaxes(0, axis))
            upstream = total
        return (upstream,)

    def _terms(self, shape: Shape, axis: int) -> list[tuple[np.ndarray, Any]]:
        """For each position of the result along an axis: the elements it mixes, with weights."""
        size, factor = shape[axis], self.factors[axis - 2]
        before, after = self.cropped[axis - 2]
        positions = np.arange(before, size * factor - after)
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
    taps, stride, dilation, (before, _), _ = window
    first_tap = max(0, (before - (length - 1) * stride) // dilation)
    for tap in range(first_tap, min(taps, (before + size) // dilation + 1)):
        start = tap * dilation - before
        first, end = (min(max(0, -((start - at) // stride)), length) for at in (0, size))
        if end > first:
            yield slice(first, end), slice(start + first * stride, start + end * stride, stride)
