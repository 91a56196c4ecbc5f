"""What the filters share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..layout import Shape
from ..values import Operation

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

    def compute(self, *inputs: Any) -> Any:
        """Value and weights may be of any type. Complex ones are filtered part by part."""
        x, fill, imaginary_fill, weights = FilterInputs(*inputs)
        is_complex = np.iscomplexobj(x) or np.iscomplexobj(weights)
        if 0 in self.result_shape:
            return np.zeros(self.result_shape, complex if is_complex else float)
        if not is_complex:
            return self.of_real(x, fill or 0.0, weights)
        result = np.zeros(self.result_shape, complex)
        real = None if weights is None else weights.real
        result.real = self.of_real(x.real, fill or 0.0, real)
        has_parts = np.iscomplexobj(x) or imaginary_fill
        if has_parts:
            result.imag = self.of_real(x.imag, imaginary_fill or 0.0, real)
        if np.iscomplexobj(weights):
            imaginary = -weights.imag if getattr(self, "conjugated", False) else weights.imag
            result.imag += self.of_real(x.real, fill or 0.0, imaginary)
            if has_parts:
                result.real -= self.of_real(x.imag, imaginary_fill or 0.0, imaginary)
        return result

    def of_real(self, x: np.ndarray, fill: float, weights: Any) -> np.ndarray:
        raise NotImplementedError

    def gradients(self, upstream: Any, wanted: Sequence[bool], *inputs: Any) -> Sequence[Any]:
        raise NotImplementedError
