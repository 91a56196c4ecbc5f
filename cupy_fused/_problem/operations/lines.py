"""Operations on each line: all elements that differ only along some axes, which are in order."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

import numpy as np

from ..layout import Shape
from ..spans import Run, Span, Spans, plain_spans
from ..values import Operation
from .norms import RowNorm


@dataclass(frozen=True, slots=True)
class AlongAxes(Operation):
    stands_alone: ClassVar[bool] = True

    axes: Shape

    def whole_axes(self, shape: Shape) -> Shape:
        return self.axes

    def spans(self, shape: Shape, edges: Sequence[Sequence[int]], *arrays: Shape) -> Spans:
        return tuple(map(plain_spans, shape, edges))

    def length(self, shape: Shape) -> int:
        return prod(shape[axis] for axis in self.axes)

    def one_for_each_line(self, shape: Shape) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))


@dataclass(frozen=True, slots=True)
class Reduction(AlongAxes):
    kind: str
    keepdims: bool

    def kept_axes(self, shape: Shape) -> Shape:
        """No value is without axes, so the first stays if all would go."""
        kept = (axis for axis in range(len(shape)) if self.keepdims or axis not in self.axes)
        return tuple(kept) or (0,)

    def shape(self, shape: Shape) -> Shape:
        sizes = self.one_for_each_line(shape)
        return tuple(sizes[axis] for axis in self.kept_axes(shape))

    def spans(self, shape: Shape, edges: Sequence[Sequence[int]], *arrays: Shape) -> Spans:
        return tuple(
            (Span(Run(0, 1), (Run(0, size),)),) if axis in self.axes else plain_spans(size, cuts)
            for axis, (size, cuts) in enumerate(zip(shape, edges, strict=True))
        )

    def compute(self, *inputs: Any) -> np.ndarray:
        (x,) = inputs
        return self._reduced(x).reshape(self.shape(x.shape))

    def gradients(self, upstream: Any, wanted: Sequence[bool], *inputs: Any) -> Sequence[Any]:
        (x,) = inputs
        upstream = upstream.reshape(self.one_for_each_line(x.shape))
        if self.kind == "logsumexp":
            return (upstream * np.exp(x - self._reduced(x)),)
        if self.kind in ("max", "min"):
            wins = x == self._reduced(x)
            return (upstream / wins.sum(self.axes, keepdims=True) * wins,)
        share = upstream / self.length(x.shape) if self.kind == "mean" else upstream
        return (np.broadcast_to(share, x.shape),)

    def _reduced(self, x: np.ndarray) -> np.ndarray:
        if self.kind == "logsumexp":
            shift = np.nan_to_num(x.max(self.axes, keepdims=True, initial=-np.inf))
            return np.log(np.exp(x - shift).sum(self.axes, keepdims=True)) + shift
        if self.kind == "mean":
            return x.sum(self.axes, keepdims=True) / self.length(x.shape)
        return getattr(x, self.kind)(self.axes, keepdims=True)


@dataclass(frozen=True, slots=True)
class SoftmaxAlong(AlongAxes):
    def compute(self, *inputs: Any) -> np.ndarray:
        (x,) = inputs
        powers = np.exp(x - x.max(self.axes, keepdims=True, initial=-np.inf))
        return powers / powers.sum(self.axes, keepdims=True)

    def gradients(self, upstream: Any, wanted: Sequence[bool], *inputs: Any) -> Sequence[Any]:
        result = self.compute(*inputs)
        return (result * (upstream - (upstream * result).sum(self.axes, keepdims=True)),)


@dataclass(frozen=True, slots=True)
class NormAlong(AlongAxes):
    """A RowNorm over axes that are not the last. Its inputs are the value and `eps`."""

    centred: bool

    @property
    def of_rows(self) -> RowNorm:
        return RowNorm(len(self.axes), self.centred)

    def compute(self, *inputs: Any) -> np.ndarray:
        x, eps = inputs
        return self._back(self.of_rows.compute(self._as_rows(x), None, None, eps))

    def gradients(self, upstream: Any, wanted: Sequence[bool], *inputs: Any) -> Sequence[Any]:
        x, eps = inputs
        given = self._as_rows(x), None, None, eps
        found = self.of_rows.gradients(self._as_rows(upstream), (True, False), *given)
        return [self._back(gradient) for gradient in found[:1]]

    def _as_rows(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, self.axes, range(-len(self.axes), 0))

    def _back(self, rows: np.ndarray) -> np.ndarray:
        return np.moveaxis(rows, range(-len(self.axes), 0), self.axes)
