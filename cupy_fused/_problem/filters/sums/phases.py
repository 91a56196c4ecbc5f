"""Resampling as one product for each phase of the taps. It reads only the values that they meet."""

from math import gcd

import numpy as np

from .nonfinite import contained_in_few
from .views import along, dense, wide_type, windows

# NumPy copies short windows faster tap by tap, unless each then misses the cache every time.
_SHORT_WINDOW, _FAR_APART = 8, 128


def phase_count(up: int, down: int) -> int:
    return up // gcd(up, down)


def phase_sums(
    x: np.ndarray, axis: int, taps: np.ndarray, out: np.ndarray, up: int, down: int, first: int
) -> None:
    """As `banded_sums`, for an `x` of any type and with any values."""
    period, dtype = phase_count(up, down), wide_type(x)
    step = period * down // up
    for start in range(min(period, out.shape[axis])):
        at = first + start * down
        oldest = -(-at // up)
        own, target = taps[oldest * up - at :: up], out[along(axis, slice(start, None, period))]
        if not len(own):
            target[...] = 0
            continue
        met = windows(x, axis, target.shape[axis], step, len(own), oldest)
        if len(own) < _SHORT_WINDOW and step < _FAR_APART:
            rows = dense(met.transpose(-1, *range(x.ndim)), dtype).reshape(len(own), -1).T
        else:
            rows = dense(met, dtype).reshape(-1, len(own))
        target[...] = contained_in_few(np.dot, rows, own).reshape(target.shape)
