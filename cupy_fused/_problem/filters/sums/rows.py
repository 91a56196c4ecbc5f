"""A correlation as `np.correlate` for each row of the weights, over all lines end to end.

Every product counts and no other is taken, so a NaN among reals reaches just what it should.
"""

from functools import lru_cache

import numpy as np

from ...layout import Shape, dense_strides

# For so few float taps `np.correlate` has a loop of its own.
UNROLLED_TAPS = 9

# In nanoseconds, on one core of a 2.6 GHz Xeon: for each row; for each sum and each of its taps, by
# the kind of number; and the same in that loop.
_ROW = 3000
_DOTS = {"f": (9, 0.12), "c": (20, 0.25), "i": (1.5, 0.65)}
_UNROLLED = 0.3, 0.2


def row_nanoseconds(count: int, taps: int, kind: str) -> float:
    start, each_tap = _UNROLLED if kind == "f" and taps <= UNROLLED_TAPS else _DOTS[kind]
    return _ROW + count * (start + taps * each_tap)


def row_sums(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Wherever the weights lie within the dense `x`. Sums that straddle two lines go unused."""
    shape, runs = _rows(x.shape, weights.shape)
    flat, rows = x.ravel(), weights.reshape(len(runs), -1).conj()  # `np.correlate` undoes that.
    total = np.correlate(flat[runs[0]], rows[0])
    for index in range(1, len(runs)):
        total += np.correlate(flat[runs[index]], rows[index])
    strides = [stride // x.itemsize * total.itemsize for stride in x.strides]
    return np.ndarray(shape, total.dtype, total, 0, strides)


@lru_cache(maxsize=64)
def _rows(x: Shape, weights: Shape) -> tuple[Shape, tuple[slice, ...]]:
    """The result's shape, and the run of the flat `x` that each row of the weights meets."""
    shape = tuple(size - taps + 1 for size, taps in zip(x, weights, strict=True))
    strides = np.array(dense_strides(x))
    length = int(np.subtract(shape, 1) @ strides) + weights[-1]
    firsts = (int(np.dot((*row, 0), strides)) for row in np.ndindex(weights[:-1]))
    return shape, tuple(slice(first, first + length) for first in firsts)
