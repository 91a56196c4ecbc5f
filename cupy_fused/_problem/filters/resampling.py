"""Upsampling, filtering and downsampling along one axis."""

from dataclasses import dataclass

from .filter import MODES, Filter, Taps

RESAMPLING_MODES = (*MODES, "smooth", "line", "antisymmetric", "antireflect")
"""The last four mean what they do in `scipy.signal.upfirdn`."""


@dataclass(frozen=True, slots=True)
class Resampling(Filter):
    """result[i] is the sum of value[j] * weights[first + i * down - j * up], over every j that has
    a weight. Where the fill value is zero, what lies outside is left out."""

    axis: int
    up: int
    down: int
    first: int
    """It is not negative."""
    mode: str
    taps: Taps | None = None
    """In place of weights."""
