"""Convolution, forward and transposed. NumPy computes it as one matrix product for each tap."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from ..layout import Shape
from ..spans import Run, Span, Spans, plain_spans, result_shape_of
from ..values import Operation
from .halos import convolved_span, convolved_spans
from .taps import Taps, Window


@dataclass(frozen=True, slots=True)
class Convolution(Operation):
    """Its inputs are the value and the weight."""

    transposed: bool
    stride: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape
    groups: int
    padding_mode: str
    precision: str
    """The coarsest format that operands may be rounded to: "tf32" or an element type."""
    result_shape: Shape

    def shape(self, shape: Shape) -> Shape:
        return self.result_shape

    def compute(self, *inputs: Any) -> np.ndarray:
        x, weight = inputs
        return (self._spread if self.transposed else self._gather)(x, weight, self.result_shape)

    def gradients(self, upstream: Any, wanted: Sequence[bool], *inputs: Any) -> Sequence[Any]:
        x, weight = inputs
        back = self._gather if self.transposed else self._spread
        return (
            back(upstream, weight, x.shape) if wanted[0] else None,
            self._weight_gradient(x, upstream, weight.shape) if wanted[1] else None,
        )

    def adjoint(self, shape: Shape) -> "Convolution":
        """Gives the gradient of an input of this shape, and of any padding that repeats it."""
        turned = replace(self, transposed=not self.transposed, padding_mode="zeros")
        if self.padding_mode == "zeros":
            return replace(turned, result_shape=shape)
        sizes = (size + sum(pair) for size, pair in zip(shape[2:], self.padding, strict=True))
        no_padding = ((0, 0),) * len(self.padding)
        return replace(turned, padding=no_padding, result_shape=(*shape[:2], *sizes))

    def spans(self, shape: Shape, edges: Sequence[Sequence[int]], *arrays: Shape) -> Spans:
        """A piece has all channels."""
        channels = Span(Run(0, self.result_shape[1]), (Run(0, shape[1]),))
        axes = zip(self._windows(*arrays), shape[2:], self.result_shape[2:], edges[2:], strict=True)
        spatial = (convolved_spans(*facts, self.transposed) for facts in axes)
        return plain_spans(shape[0], edges[0]), (channels,), *spatial

    def span_for(self, shape: Shape, axis: int, result: Run, *arrays: Shape) -> Span | None:
        if axis < 2:
            return Span(result, (result,))
        return convolved_span(
            self._windows(*arrays)[axis - 2], shape[axis], result, self.transposed
        )

    def shortest_pieces(self, shape: Shape, halos: int, *arrays: Shape) -> dict[int, int]:
        shortest = {1: shape[1]}
        for axis, window in enumerate(self._windows(*arrays), 2):
            halo = (window.reach - 1) // (window.stride if self.transposed else 1)
            shortest[axis] = max(halos * halo, 1 if self.transposed else window.stride)
        return shortest

    def for_piece(self, whole: Shape, piece: Sequence[Span]) -> "Convolution":
        padding = tuple(span.padding for span in piece[2:])
        return replace(self, padding=padding, result_shape=result_shape_of(piece))

    def _windows(self, filters: Shape) -> list[Window]:
        axes = zip(filters[2:], self.stride, self.dilation, self.padding, strict=True)
        return [Window(*axis, self.padding_mode) for axis in axes]

    def _gather(self, padded: np.ndarray, weight: np.ndarray, shape: Shape) -> np.ndarray:
        result, grouped = np.zeros(shape, np.result_type(padded, weight)), self._grouped(weight)
        for tap, met in Taps(self._windows(weight.shape), shape, padded.shape).gather(padded):
            result += _mix(grouped[..., *tap], met)
        return result

    def _spread(self, dense: np.ndarray, weight: np.ndarray, shape: Shape) -> np.ndarray:
        turned = self._grouped(weight).swapaxes(1, 2)
        taps = Taps(self._windows(weight.shape), dense.shape, shape)
        return taps.spread(lambda tap: _mix(turned[..., *tap], dense))

    def _weight_gradient(self, x: np.ndarray, upstream: np.ndarray, shape: Shape) -> np.ndarray:
        dense, padded = (x, upstream) if self.transposed else (upstream, x)

        def by_group(array: np.ndarray) -> np.ndarray:
            columns = len(array) * prod(array.shape[2:])
            return array.swapaxes(0, 1).reshape(self.groups, array.shape[1] // self.groups, columns)

        rows, result = by_group(dense), np.empty(shape, np.result_type(x, upstream))
        for tap, met in Taps(self._windows(shape), dense.shape, padded.shape).gather(padded):
            result[..., *tap] = (rows @ by_group(met).swapaxes(1, 2)).reshape(shape[:2])
        return result

    def _grouped(self, weight: np.ndarray) -> np.ndarray:
        return weight.reshape(self.groups, weight.shape[0] // self.groups, *weight.shape[1:])


def _mix(matrices: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Multiplies each group's channels by its (out, in) matrix."""
    groups, outs, ins = matrices.shape
    columns = x.reshape(x.shape[0], groups, ins, prod(x.shape[2:]))
    product = matrices * columns if ins == 1 else np.ascontiguousarray(matrices) @ columns
    return product.reshape(x.shape[0], groups * outs, *x.shape[2:])
