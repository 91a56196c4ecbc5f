"""`numpy.median` along an axis, without its copy of the whole array."""

from collections.abc import Iterator
from math import isqrt
from typing import Any

import numpy as np

from ..._problem.filters.sums.views import boxes
from ..._problem.layout import resized

# No more are copied at a time.
_ELEMENTS = 1 << 19

# A bracket reaches so many times the root of a sample's size to each side: four deviations.
_MARGIN = 2


def medians(x: np.ndarray, axis: int) -> np.ndarray:
    """With one element along the axis."""
    if x.size <= _ELEMENTS:
        return np.median(x, axis, keepdims=True)
    size = x.shape[axis]
    dtype = x.dtype.newbyteorder("=") if x.dtype.kind in "fc" else np.dtype(float)
    result = np.empty(resized(x.shape, axis, 1), dtype)
    for box in boxes(result.shape, _ELEMENTS // size // 2):
        lines = x[(*box[:axis], slice(None), *box[axis + 1 :])]
        if size <= _ELEMENTS:
            result[box] = np.median(lines, axis, keepdims=True)
        else:
            result[box] = _of_line(lines.squeeze())
    return result


def _of_line(line: np.ndarray) -> Any:
    if np.isnan(largest := line.max()):
        return largest
    return np.mean([_ranked(line, rank) for rank in {(len(line) - 1) // 2, len(line) // 2}])


def _ranked(line: np.ndarray, rank: int) -> Any:
    """Narrows an open interval around it, by pivots from a sample, until what is inside fits."""
    low, high, below, not_above = None, None, 0, len(line)
    while True:
        step = -(-(not_above - below) // _ELEMENTS)
        sample = np.concatenate([each[::step].copy() for each in _between(line, low, high)])
        if step == 1:
            return np.partition(sample, rank - below)[rank - below]
        middle = (rank - below) * len(sample) // (not_above - below)
        margin = _MARGIN * isqrt(len(sample))
        places = [max(middle - margin, 0), min(middle + margin, len(sample) - 1)]
        for pivot in np.partition(sample, places)[places]:
            less, at_most = (
                sum(int(np.count_nonzero(test(each, pivot))) for each in _between(line, None, None))
                for test in (np.less, np.less_equal)
            )
            if less <= rank < at_most:
                return pivot
            if rank < less:
                high, not_above = pivot, less
                break
            low, below = pivot, at_most


def _between(line: np.ndarray, low: Any, high: Any) -> Iterator[np.ndarray]:
    """A stretch of the line at a time. None is no bound."""
    for box in boxes(line.shape, _ELEMENTS // 2):
        values = line[box]
        if low is not None and high is not None:
            yield values[(values > low) & (values < high)]
        elif low is not None or high is not None:
            yield values[values > low if high is None else values < high]
        else:
            yield values
