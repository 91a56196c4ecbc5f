"""What the filters share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
        raise NotImplementedError

    def gradients(self, upstream: Any, wanted: Sequence[bool], *inputs: Any) -> Sequence[Any]:
        raise NotImplementedError
