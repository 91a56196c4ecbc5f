"""Sums of any number of neighbours in four additions. Unlike a running sum, they forget a NaN."""

from math import prod

import numpy as np

from ...layout import resized

# Up to here, adding one by one is quicker.
_PLAIN_WIDTH = 5


def boxcar_nanoseconds(width: int) -> float:
    """For each element, on one core of a 2.6 GHz Xeon."""
    return min(0.5 * width, 4.5)


def boxcar_sums(x: np.ndarray, axis: int, width: int, tap: float, out: np.ndarray) -> np.ndarray:
    """Of `width` equal taps over dense reals. It adds first, so that integers stay exact."""
    try:
        with np.errstate(over="raise"):
            sums = _sums(x, axis, width)
    except FloatingPointError:
        sums, tap = _sums(x * tap, axis, width), 1
    return np.multiply(sums, tap, out=out)


def _sums(x: np.ndarray, axis: int, width: int) -> np.ndarray:
    """The loops are longest with all lines end to end. Sums that straddle two go unused."""
    count = x.shape[axis] - width + 1
    if width > 2 * count:  # What all the sums share counts as one element.
        head, shared, tail = np.split(x, [count - 1, width], axis)
        x, width = np.concatenate([head, shared.sum(axis, keepdims=True), tail], axis), count
        x = np.ascontiguousarray(x)
    sums = _of_rows(x.reshape(prod(x.shape[: axis + 1]), -1), width)
    return np.ndarray(resized(x.shape, axis, count), x.dtype, sums, strides=x.strides)


def _of_rows(x: np.ndarray, width: int) -> np.ndarray:
    """Two neighbouring sums share all but their ends, which is a sum of half as many pairs."""
    count = len(x) - width + 1
    if width <= _PLAIN_WIDTH:
        sums = x if width == 1 else x[:count] + x[1 : count + 1]
        for tap in range(2, width):
            sums += x[tap : count + tap]
        return sums
    pairs = x[:-1:2] + x[1::2]
    sums = np.empty_like(x[:count])
    even, odd = sums[::2], sums[1::2]
    if width % 2:
        shared = _of_rows(pairs, width // 2)
        np.add(shared[: len(even)], x[width - 1 :: 2], out=even)
        np.add(shared[1:], x[1:count:2], out=odd)
    else:
        shared = _of_rows(pairs, width // 2 - 1)[1:]
        np.add(shared, pairs[: len(even)], out=even)
        np.add(shared[: len(odd)], x[1:count:2], out=odd)
        odd += x[width::2]
    return sums
