"""Upsampling, filtering and downsampling along one axis."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .borders import extended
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
    line_length: int | None = None
    """In a piece, the length of the whole axis, by which "line" finds its slope."""

    def of_real(self, x: np.ndarray, fill: float, weights: Any) -> np.ndarray:
        taps = np.asarray(self.taps if weights is None else weights, np.float64)
        x = np.moveaxis(x, self.axis, -1).astype(np.float64)
        newest, phase = np.divmod(
            self.first + np.arange(self.result_shape[self.axis]) * self.down, self.up
        )
        result = np.zeros((*x.shape[:-1], len(phase)))
        for back in range(-(-len(taps) // self.up)):
            at, tap = newest - back, phase + back * self.up
            inside = (at >= 0) & (at < x.shape[-1]) | (self.mode != "constant" or fill != 0)
            met = extended(x, x.ndim - 1, at, self.mode, fill)
            result += np.where(inside & (tap < len(taps)), met * taps.take(tap, mode="clip"), 0)
        return np.moveaxis(result, -1, self.axis)
