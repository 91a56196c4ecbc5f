"""Picks the quickest way to a correlation's sums that keeps its promise."""

import numpy as np

from .direct import direct_nanoseconds, direct_sums, has_short_rows
from .fourier import fourier_nanoseconds, fourier_sums
from .frame import Frame
from .nonfinite import contained, is_finite
from .views import wide_type

# Up to this product of the two arrays' norms, even an FFT's sums round to the right integers.
EXACT_NORMS = 2.0**46

# Up to so many weights, a loop over int64 beats several sums in float64.
_FEW_WEIGHTS = 256


def float_sums(frame: Frame, method: str, skips_zeros: bool) -> np.ndarray:
    def sums(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return _sums(frame._replace(x=x, weights=weights), method)

    smallest = frame.smallest()
    counts_all = not skips_zeros or frame.weights.all()
    if has_short_rows(smallest) and counts_all and is_finite(smallest.weights):
        return _sums(smallest, "direct")
    if method == "fft":
        return sums(frame.x, frame.weights)
    return contained(sums, frame.x, frame.weights, skips_zeros)


def integer_sums(frame: Frame) -> np.ndarray:
    """Of int64 arrays, modulo 2**64."""
    x, weights = frame.x.astype(float), frame.weights.astype(float)
    if np.linalg.norm(x) * np.linalg.norm(weights) <= EXACT_NORMS:
        return np.rint(_sums(frame._replace(x=x, weights=weights), "fft")).astype(np.int64)
    if min(map(frame.summed_size, (x, weights))) <= _FEW_WEIGHTS:
        return _sums(frame, "direct")
    largest = {"x": abs(x).max(), "weights": abs(weights).max()}
    name = max(largest, key=largest.__getitem__)
    whole, bits = getattr(frame, name), int(largest[name]).bit_length() // 2
    high, low = whole >> bits, whole & (1 << bits) - 1
    sums = [integer_sums(frame._replace(**{name: half})) for half in (high, low)]
    return (sums[0] << bits) + sums[1]


def _sums(frame: Frame, method: str) -> np.ndarray:
    frame = frame.smallest()
    dtype = np.int64 if frame.is_integral else wide_type(frame.x, frame.weights)
    if not frame.x.size or not frame.weights.size:
        return np.zeros(frame.shape, dtype)
    if not frame.before:
        return np.multiply(frame.x, frame.weights, out=np.empty(frame.shape, dtype), dtype=dtype)
    products = 2 if dtype is np.complex128 else 1  # Four, where an FFT takes twice as long.
    if method != "direct" and fourier_nanoseconds(frame) < products * direct_nanoseconds(frame):
        result = fourier_sums(frame, dtype)
        if method == "fft" or is_finite(result):  # A spectrum overflows sooner than the sums.
            return result
    return direct_sums(frame, dtype)
