"""Sums of any number of neighbours in four additions. Unlike a running sum, they forget a NaN."""

from math import prod

import numpy as np

from ...layout import resized

# Up to here, adding one by one is quicker.
_PLAIN_WIDTH = 5


def boxcar_sums(x: np.ndarray, axis: int, width: int, tap: float, out: np.ndarray) -> np.ndarray:
    """Of `width` equal taps over a dense array. It adds first, so that integers stay exact."""
    if np.iscomplexobj(x):  # A complex product would mix a NaN into both parts.
        boxcar_sums(x[..., None].view(float), axis, width, tap, out[..., None].view(float))
        return out
    try:
        with np.errstate(over="raise"):
            sums = _sums(x, axis, width)
    except FloatingPointError:
        sums, tap = _sums(x * tap, axis, width), 1
    return np.multiply(sums, tap, out=out)


def _sums(x: np.ndarray, axis: int, width: int) -> np.ndarray:
    """The loops are longest with all lines end to end. Sums that straddle two go unused."""
    sums = _of_rows(x.reshape(prod(x.shape[: axis + 1]), -1), width)
    shape = resized(x.shape, axis, x.shape[axis] - width + 1)
    return np.ndarray(shape, x.dtype, sums, strides=x.strides)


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
