"""A correlation as one sum along an axis for each row of the weights."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any

import numpy as np

from .banded import banded_nanoseconds, banded_sums
from .frame import Frame
from .rows import UNROLLED_TAPS, row_nanoseconds, row_sums
from .views import along, part, wide_type, windows

# In nanoseconds for each result, on one core of a 2.6 GHz Xeon.
_SHIFT, _ADDITION = 1.2, 0.7
_DOT, _DOT_TAP = 10, 0.25
# For each call of NumPy.
_CALL = 3000
# For looking at a row of the weights, and for making its band.
_ROW, _BAND = 25_000, 40_000

# More are often sparse, and other ways skip the zeros.
_SHORT_ROWS = 9

# Fewer results for each tap do not repay making the band.
_BAND_RESULTS = 6


def direct_nanoseconds(frame: Frame) -> float:
    """For each result."""
    taps = frame.weights.shape[_row_axis(frame)]
    if has_short_rows(frame):
        row = row_nanoseconds(prod(frame.shape), taps, "f") / prod(frame.shape)
    else:
        row = min(_costs(frame, taps, taps).values()) + _ADDITION + _ROW / prod(frame.shape)
    return frame.summed_size(frame.weights) / taps * row


def has_short_rows(frame: Frame) -> bool:
    """Whether `direct_sums` goes by `row_sums`, which for few reals is quicker than any band."""
    weights = frame.weights
    return (
        1 < max(weights.shape) == weights.shape[-1] <= UNROLLED_TAPS
        and weights.size <= _SHORT_ROWS * weights.shape[-1]
        and weights.size == frame.summed_size(weights)
        and not frame.is_integral
        and wide_type(frame.x, weights) is np.float64
    )


def direct_sums(frame: Frame, dtype: Any) -> np.ndarray:
    weights, shape = frame.weights.astype(dtype), frame.shape
    reads = {i: (-ahead, shape[i] + weights.shape[i] - 1) for i, ahead in frame.before.items()}
    x = frame.padded(reads, dtype)
    if has_short_rows(frame):
        return row_sums(x, weights)
    terms = _terms(frame, x, weights)
    if (first := next(terms, None)) is None:
        return np.zeros(frame.shape, dtype)
    total, spare = first(out=np.empty(frame.shape, dtype)), np.empty(frame.shape, dtype)
    for term in terms:
        total += term(out=spare)
    return total


def _terms(frame: Frame, x: np.ndarray, weights: np.ndarray) -> Iterator[Callable[..., np.ndarray]]:
    """Each fills its `out`. `x` is padded."""
    shape, axis = frame.shape, _row_axis(frame)
    others = [other for other in frame.before if other != axis]
    for place in np.ndindex(*(weights.shape[other] for other in others)):
        met, row = x, weights
        for other, tap in zip(others, place, strict=True):
            met, row = part(met, other, tap, shape[other]), part(row, other, tap, 1)
        used = np.flatnonzero(row.any(tuple(other for other in range(row.ndim) if other != axis)))
        if not len(used):
            continue
        taps = int(used[-1] - used[0]) + 1
        met, row = met[along(axis, slice(used[0], None))], part(row, axis, used[0], taps)
        costs = _costs(frame, taps, len(used))
        way = min(costs, key=costs.__getitem__)
        if way == "shifts":
            for tap in used - used[0]:
                yield partial(
                    np.multiply, part(met, axis, tap, shape[axis]), part(row, axis, tap, 1)
                )
        elif way == "dots":
            conjugate = windows(np.conj(row), axis, 1, 1, taps)  # Which `vecdot` undoes.
            yield partial(np.vecdot, conjugate, windows(met, axis, shape[axis], 1, taps))
        else:
            yield partial(banded_sums, met, axis, row.ravel())


def _row_axis(frame: Frame) -> int:
    return max(frame.before, key=lambda axis: (frame.weights.shape[axis], axis))


def _costs(frame: Frame, taps: int, used: int) -> dict[str, float]:
    """Of the ways to sum one row, of whose taps only `used` are not zero."""
    results = prod(frame.shape)
    costs = {"shifts": used * (_SHIFT + _CALL / results), "dots": _DOT + taps * _DOT_TAP}
    is_paired = frame.weights.size > frame.summed_size(frame.weights)
    if results >= _BAND_RESULTS * taps and not is_paired and not frame.is_integral:
        costs["band"] = banded_nanoseconds(taps) + _BAND / results
    return costs
