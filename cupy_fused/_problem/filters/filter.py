"""What the filters share."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..layout import Shape
from ..values import Operation
from .sums.views import wide_type

MODES = ("constant", "replicate", "symmetric", "reflect", "circular")

Taps = tuple[float, ...]
"""Weights that follow from a call's settings, such as a Gaussian's."""


class FilterInputs(NamedTuple):
    value: Any
    fill: Any
    """The real part of the constant outside."""
    imaginary_fill: Any
    weights: Any = None
    """None if the operation has taps of its own."""


@dataclass(frozen=True, slots=True)
class Filter(Operation):
    """Its inputs are `FilterInputs`. The result is complex if the value or the weights are."""

    result_shape: Shape

    def shape(self, shape: Shape) -> Shape:
        return self.result_shape

    def compute(self, *inputs: Any) -> np.ndarray:
        """Value and weights may be of any type, and are converted on the way."""
        x, real, imaginary, weights = FilterInputs(*inputs)
        fill = real or 0.0
        if imaginary and wide_type(x, weights) is np.complex128:
            fill = complex(fill, imaginary)
        if 0 in self.result_shape:
            return np.zeros(self.result_shape, wide_type(x, weights))
        return self.filtered(x, fill, weights)

    @abstractmethod
    def filtered(self, x: np.ndarray, fill: complex, weights: Any) -> np.ndarray:
        """The result, which is not empty."""

    def gradients(self, upstream: Any, wanted: Sequence[bool], *inputs: Any) -> Sequence[Any]:
        raise NotImplementedError
