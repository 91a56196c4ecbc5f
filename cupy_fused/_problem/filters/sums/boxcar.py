"""Sums of neighbours in about log2(width) additions. Unlike a running sum, they forget a NaN."""

import numpy as np

from .views import part


def boxcar_sums(x: np.ndarray, axis: int, width: int) -> np.ndarray:
    """Of each `width` neighbours. Each binary digit doubles the width so far, and may add one."""
    sums, summed = x, 1
    for digit in f"{width:b}"[1:]:
        count = sums.shape[axis] - summed - int(digit)
        sums = part(sums, axis, 0, count) + part(sums, axis, summed, count)
        summed *= 2
        if digit == "1":
            sums += part(x, axis, summed, count)
            summed += 1
    return sums
