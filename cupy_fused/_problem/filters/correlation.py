"""Filters with a weight for each offset."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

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
