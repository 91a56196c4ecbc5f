"""Sums of many neighbours in a few additions. Unlike a running sum, they forget a NaN."""

from math import prod

import numpy as np

from ...layout import resized


def boxcar_nanoseconds(width: int) -> float:
    """For each element, on one core of an AMD EPYC."""
    return 0.3 * (width.bit_length() + width.bit_count() - 1)


def boxcar_type(dtype: np.dtype, width: int, fill: float) -> type:
    """The narrowest that keeps the sums of short integers exact."""
    if dtype.kind not in "biu" or not float(fill).is_integer():
        return float
    most = width * max(256**dtype.itemsize, abs(int(fill)))
    return np.int16 if most < 2**15 else np.int32 if most < 2**31 else float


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
        x, width = (
            np.concatenate([head, shared.sum(axis, x.dtype, keepdims=True), tail], axis),
            count,
        )
        x = np.ascontiguousarray(x)
    sums = _doubled(x.reshape(prod(x.shape[: axis + 1]), -1), width)
    return np.ndarray(resized(x.shape, axis, count), x.dtype, sums, strides=x.strides)


def _doubled(x: np.ndarray, width: int) -> np.ndarray:
    """For each binary digit of the width, two sums make one twice as wide. A 1 adds an element."""
    sums, covered, buffers = x, 1, [np.empty_like(x), np.empty_like(x)]
    for place, digit in enumerate(f"{width:b}"[1:]):
        count = len(sums) - covered - int(digit)
        sums = np.add(sums[:count], sums[covered:][:count], out=buffers[place % 2][:count])
        covered = 2 * covered + int(digit)
        if digit == "1":
            sums += x[covered - 1 :]
    return sums
