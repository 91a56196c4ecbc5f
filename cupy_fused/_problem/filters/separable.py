"""Filters that work along one axis after the other."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..layout import Shape
from .filter import Filter, Taps


class Pass(NamedTuple):
    """result[i] is the sum of taps[t] * value[i - before + t] along the axis. Zero taps count."""

    axis: int
    taps: Taps
    before: int
    mode: str


@dataclass(frozen=True, slots=True)
class Separable(Filter):
    """Each term runs its passes in order, on different axes, and each pass pads its own input.

    Complex values are filtered part by part.
    """

    terms: tuple[tuple[Pass, ...], ...]
    """There is at least one. One without passes is the value itself."""
    combination: Literal["sum", "magnitude"]
    """The magnitude is the root of the sum of squares, which are not conjugated."""
    rounding: str | None
    """An integer type. Each pass, square and sum is converted to it, except the last result."""
    first: Shape
    """On each axis, the index in the value of the result's first element. Zeros, but in a piece."""
