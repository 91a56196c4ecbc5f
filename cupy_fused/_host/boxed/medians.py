"""`numpy.median` of a line that is read a stretch at a time, and never held."""

from collections.abc import Callable, Iterator
from math import isqrt
from typing import Any

import numpy as np

from ..memory import widened

Line = Callable[[], Iterator[np.ndarray]]

# A bracket reaches so many times the root of a sample's size to each side: four deviations.
_MARGIN = 2


def median_of(line: Line, size: int, most: int) -> Any:
    """In double precision, from copies of at most about `most` elements."""
    if np.isnan(largest := np.max([each.max() for each in line()])):
        return widened(largest)
    ranks = {(size - 1) // 2, size // 2}
    return widened([_ranked(line, size, rank, most) for rank in ranks]).mean()


def _ranked(line: Line, size: int, rank: int, most: int) -> Any:
    """Narrows an open interval around it, by pivots from a sample, until what is inside fits."""
    low, high, below, not_above = None, None, 0, size
    while True:
        step = -(-(not_above - below) // most)
        sample = np.concatenate([each[::step].copy() for each in _between(line, low, high)])
        if step == 1:
            return np.partition(sample, rank - below)[rank - below]
        middle = (rank - below) * len(sample) // (not_above - below)
        margin = _MARGIN * isqrt(len(sample))
        places = [max(middle - margin, 0), min(middle + margin, len(sample) - 1)]
        pivots = np.partition(sample, places)[places]
        counts = sum(
            np.array([[np.count_nonzero(each < p), np.count_nonzero(each <= p)] for p in pivots])
            for each in line()
        )
        for pivot, (less, at_most) in zip(pivots, np.asarray(counts).tolist(), strict=True):
            if less <= rank < at_most:
                return pivot
            if rank < less:
                high, not_above = pivot, less
                break
            low, below = pivot, at_most


def _between(line: Line, low: Any, high: Any) -> Iterator[np.ndarray]:
    """None is no bound."""
    for values in line():
        if low is not None and high is not None:
            yield values[(values > low) & (values < high)]
        elif low is not None or high is not None:
            yield values[values > low if high is None else values < high]
        else:
            yield values
