"""A correlation by FFT, in overlapping blocks along an axis that is much longer than the filter."""

from functools import lru_cache
from math import log2, prod, sqrt
from typing import Any, NamedTuple

import numpy as np

from .frame import Frame
from .views import part, windows

# A block is at least so many filters long, of which one is overlap.
_BLOCK_FILTERS, _SHORTEST_BLOCK = 6, 512

# So few take no longer in double precision.
_FEW_ELEMENTS = 1 << 10

# In nanoseconds for each element of the transforms, on one core of a 2.6 GHz Xeon.
_ELEMENT, _BUTTERFLY = 6, 1.0
# For each axis.
_START = 60_000


class _Blocks(NamedTuple):
    """Along one axis."""

    start: int
    """Of the first, in `x`."""
    number: int
    length: int
    spoilt: int
    """How many of a block's sums come before its results."""
    results: int


def fourier_nanoseconds(frame: Frame) -> float:
    """For each result."""
    cuts = _blocks(frame)
    excess = prod(cut.number * cut.length / frame.shape[axis] for axis, cut in cuts.items())
    each = _ELEMENT + _BUTTERFLY * log2(prod(cut.length for cut in cuts.values()))
    return excess * each + len(cuts) * _START / prod(frame.shape)


def fourier_sums(frame: Frame, dtype: Any) -> np.ndarray:
    """Floats of single precision stay so, as on a card: twice the width takes twice the time."""
    are_floats = frame.x.dtype.kind in "fc" and frame.weights.dtype.kind in "fc"
    if are_floats and frame.x.size > _FEW_ELEMENTS:
        dtype = np.result_type(frame.x, frame.weights, np.float32)
    cuts, rank = _blocks(frame), len(frame.shape)
    reads = {i: (c.start, (c.number - 1) * c.results + c.length) for i, c in cuts.items()}
    x, weights = frame.padded(reads, dtype), np.flip(frame.weights, tuple(cuts)).astype(dtype)
    for axis, cut in cuts.items():
        x = windows(x, axis, cut.number, cut.results, cut.length)
        weights = weights[..., None].swapaxes(axis, -1)
    is_real = not np.iscomplexobj(x)
    forward: Any = np.fft.rfftn if is_real else np.fft.fftn
    lengths, axes = [cut.length for cut in cuts.values()], range(rank, x.ndim)
    # Under its default norm NumPy transforms float32 in float64.
    weights *= sqrt(prod(lengths))
    sums, factors = (forward(each, lengths, axes, "ortho") for each in (x, weights))
    del x
    in_place = np.broadcast_shapes(sums.shape, factors.shape) == sums.shape
    sums = np.multiply(sums, factors, out=sums if in_place else None)
    del factors
    for axis, cut in zip(axes, cuts.values(), strict=True):
        if is_real and axis == axes[-1]:
            sums = np.fft.irfft(sums, cut.length, axis, "ortho")
        else:
            np.fft.ifft(sums, axis=axis, norm="ortho", out=sums)
        sums = part(sums, axis, cut.spoilt, cut.results)

    within = dict(zip(cuts, axes, strict=True))
    order = [each for axis in range(rank) for each in (axis, within.get(axis)) if each is not None]
    shape = [
        cuts[i].number * cuts[i].results if i in cuts else n for i, n in enumerate(frame.shape)
    ]
    return sums.transpose(order).reshape(shape)[tuple(map(slice, frame.shape))]


def _blocks(frame: Frame) -> dict[int, _Blocks]:
    cuts = {}
    for axis, before in sorted(frame.before.items()):
        count, size, taps = frame.shape[axis], frame.x.shape[axis], frame.weights.shape[axis]
        length = max(1 << (_BLOCK_FILTERS * taps).bit_length(), _SHORTEST_BLOCK)
        if count >= 4 * length:
            results = length - taps + 1
            cuts[axis] = _Blocks(-before, -(-count // results), length, taps - 1, results)
        else:
            # One stretch of zeros serves both ends, since the transform wraps around.
            spoilt, start = max(taps - 1 - before, 0), min(taps - 1 - before, 0)
            length = quick_length(max(spoilt + count, size + before, size - start, taps))
            cuts[axis] = _Blocks(start, 1, length, spoilt, count)
    return cuts


@lru_cache(maxsize=256)
def quick_length(least: int) -> int:
    """The first with no prime factor above 5."""
    odd = (3**i * 5**j for i in range(6) for j in range(4))
    return min(factor << (-(-least // factor) - 1).bit_length() for factor in odd)
