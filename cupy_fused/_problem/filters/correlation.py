"""Filters with a weight for each offset."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from .borders import extended
from .filter import Filter

LEAST_WEIGHT = 2.0**-52
"""`scipy.ndimage.correlate` skips those that are no larger."""


class Sweep(NamedTuple):
    """One axis: result[i] is the sum of weights[t] * value[i - before + t]."""

    weight_axis: int | None
    """None stands for one tap."""
    before: int = 0
    """Any number: it may be negative, or exceed the taps."""
    mode: str = "constant"
    paired: bool = False
    """Nothing is summed: result[i] takes value[i] and weights[i]. Either may be broadcast."""


@dataclass(frozen=True, slots=True)
class Correlation(Filter):
    """Where the fill value is zero, what lies outside is left out of the sums."""

    sweeps: tuple[Sweep, ...]
    """For each axis of the value. Each axis of the weights is in one of them."""
    flipped: bool = False
    """Whether the weights run backwards, on all axes that are not paired."""
    conjugated: bool = False
    """Whether the weights are."""
    skips_zeros: bool = False
    """Whether a weight of at most LEAST_WEIGHT is left out, so that it spreads no NaN."""
    method: Literal["direct", "auto", "fft"] = "direct"
    """What is promised. With "direct", each element meets its own bound. With "auto" the error may
    be relative to the whole array. Only with "fft" may a NaN spread past the filter's reach."""
    integral: bool = False
    """Whether value and weights are integers, and the sums are exact modulo 2**64.

    A bool result is then whether the sum is not zero. Only without `pre`, and with a whole fill.
    """

    def of_real(self, x: np.ndarray, fill: float, weights: Any) -> np.ndarray:
        dtype = np.int64 if self.integral else np.float64
        x, weights = x.astype(dtype), weights.astype(dtype)
        filled = np.array(int(fill) % 2**64, np.uint64).astype(dtype) if self.integral else fill
        order = [each.weight_axis for each in self.sweeps if each.weight_axis is not None]
        absent = [axis for axis, each in enumerate(self.sweeps) if each.weight_axis is None]
        weights = np.expand_dims(weights.transpose(order), absent)
        counts = np.ones([1] * x.ndim, bool)
        swept = [axis for axis, each in enumerate(self.sweeps) if not each.paired]
        for axis in swept:
            _, before, mode, _ = self.sweeps[axis]
            at = np.arange(self.result_shape[axis] + max(weights.shape[axis] - 1, 0)) - before
            inside = (at >= 0) & (at < x.shape[axis]) | (mode != "constant" or fill != 0)
            counts = counts & inside.reshape(-1, *[1] * (x.ndim - axis - 1))
            x = extended(x, axis, at, mode, filled)
        weights = np.flip(weights, swept) if self.flipped else weights
        result = np.zeros(self.result_shape, dtype)
        for tap in np.ndindex(*(weights.shape[axis] for axis in swept)):
            own, met = [slice(None)] * x.ndim, [slice(None)] * x.ndim
            for axis, t in zip(swept, tap, strict=True):
                own[axis], met[axis] = slice(t, t + 1), slice(t, t + result.shape[axis])
            weight = weights[..., *own]
            skipped = self.skips_zeros & (abs(weight) <= LEAST_WEIGHT)
            result += np.where(counts[..., *met] & ~skipped, weight * x[..., *met], 0)
        return result
