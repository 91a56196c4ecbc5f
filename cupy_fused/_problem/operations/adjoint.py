"""The adjoint of a forward convolution."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import numpy as np

from ..layout import Shape
from ..spans import Spans
from .convolution import Convolution

Kind = TypeVar("Kind", bound=Convolution)


@dataclass(frozen=True)
class Adjoint(Convolution):
    """A transposed convolution with the conjugate weight. What falls into the padding is added to
    the elements that stand there."""

    @classmethod
    def of(cls, forward: Convolution, shape: Shape) -> "Adjoint":
        """`shape` is that of the forward convolution's input."""
        return _turned(forward, cls, shape)

    def compute(self, *inputs: Any) -> np.ndarray:
        x, weight = inputs
        return super().compute(x, weight.conj())

    def gradients(self, upstream: Any, wanted: Sequence[bool], *inputs: Any) -> Sequence[Any]:
        x, weight = inputs
        of_x, of_weight = super().gradients(upstream, wanted, x, weight.conj())
        return of_x, of_weight.conj() if wanted[1] else None

    def adjoint(self, shape: Shape) -> Convolution:
        return _turned(self, Convolution, shape)

    def spans(self, shape: Shape, edges: Sequence[Sequence[int]], *arrays: Shape) -> Spans:
        """A piece's own padding crops it, and so must not be folded back."""
        if self.padding_mode != "zeros":
            edges = edges[0], *[()] * len(shape[1:])
        return super().spans(shape, edges, *arrays)


def _turned(op: Convolution, kind: type[Kind], shape: Shape) -> Kind:
    settings = {field.name: getattr(op, field.name) for field in fields(op)}
    return replace(kind(**settings), transposed=not op.transposed, result_shape=shape)
