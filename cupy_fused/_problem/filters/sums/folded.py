"""A correlation by FFT of arrays that are both too large to transform at once.

Cut an axis into P blocks, and add them up with the powers of a root of unity as factors. The
transform of that one block holds every P-th frequency of the whole. So each of P rounds reads both
arrays, multiplies two short spectra, and adds what those frequencies contribute to the result.
"""

from collections.abc import Callable, Iterable, Iterator
from math import isqrt, prod, sqrt
from typing import Any, NamedTuple

import numpy as np

from ...layout import Shape
from .fourier import quick_length
from .frame import Frame
from .nonfinite import is_finite
from .views import part, strips


class Folding(NamedTuple):
    axis: int
    blocks: int
    """An even number. Frequencies lie halfway between the usual ones, so all come in pairs."""
    lengths: Shape
    """Of the transforms, for each axis of the frame. A paired axis keeps the result's length."""
    starts: dict[int, int]
    """By summed axis: where the result starts in the full convolution."""


def folding_of(frame: Frame, elements: int) -> Folding | None:
    """Along the first axis that can bring the transforms down to so many elements."""
    starts = {axis: frame.weights.shape[axis] - 1 - ahead for axis, ahead in frame.before.items()}
    if any(start < 0 for start in starts.values()):
        return None
    lengths = list(frame.shape)
    for axis, start in starts.items():
        size, taps = frame.x.shape[axis], frame.weights.shape[axis]
        lengths[axis] = quick_length(max(start + lengths[axis], size + frame.before[axis], taps))
    for axis in starts:
        if longest := elements * lengths[axis] // prod(lengths):
            blocks = 2 * -(-lengths[axis] // (2 * longest))
            lengths[axis] = quick_length(-(-lengths[axis] // blocks))
            return Folding(axis, blocks, tuple(lengths), starts)
    return None


def folded_sums(
    frame: Frame,
    folding: Folding,
    conjugated: bool,
    out: np.ndarray,
    watch: Callable[[Any], Iterable[Any]],
) -> bool:
    """In the precision of `out`. Returns False, with `out` spoilt, unless all stayed finite.

    The rounds pass through `watch`.
    """
    axis, blocks, lengths, starts = folding
    dtype, is_real = np.result_type(out, np.complex64), out.dtype.kind == "f"
    length, weights = lengths[axis], np.flip(frame.weights, tuple(starts))
    axes, sides = list(starts), [lengths[each] for each in starts]
    scale = sqrt(prod(sides)) * (1 + is_real) / blocks
    skipped, start = divmod(starts[axis], length)

    def spectrum(x: np.ndarray, factors: np.ndarray, conjugates: bool) -> np.ndarray:
        block = _fold(x.swapaxes(0, axis), length, factors.conj() if conjugates else factors)
        if conjugates:
            np.conjugate(block, out=block)
        block *= twist
        return np.fft.fftn(block.swapaxes(0, axis), sides, axes, "ortho")

    out[...] = 0
    for frequency in watch(np.arange(blocks // (1 + is_real)) + 0.5):
        angle = -2 * np.pi * frequency / blocks
        twist = _turns(angle / length, length, dtype).reshape(-1, *[1] * (out.ndim - 1))
        factors = _turns(angle, blocks + 1, dtype)
        sums = spectrum(frame.x, factors, False) * spectrum(weights, factors, conjugated)
        for each in axes:
            np.fft.ifft(sums, axis=each, norm="ortho", out=sums)
            sums = sums if each == axis else part(sums, each, starts[each], out.shape[each])
        sums = sums.swapaxes(0, axis)
        sums *= twist.conj()
        sums[:start] *= factors[1].conj()
        sums = np.roll(sums, -start, 0)
        if not is_finite(sums):
            return False
        _unfold(sums, factors[skipped:].conj() * scale, out.swapaxes(0, axis))
    return True


def _fold(x: np.ndarray, length: int, factors: np.ndarray) -> np.ndarray:
    """The sum of the blocks along the first axis, each times its factor."""
    total = np.zeros((length, *x.shape[1:]), factors.dtype)
    for blocks, box, strip in _strips(x, length):
        if np.iscomplexobj(strip):
            sums = factors[blocks] @ strip.astype(factors.dtype, copy=False).reshape(len(strip), -1)
        else:
            rows = strip.astype(factors.real.dtype, copy=False).reshape(len(strip), -1)
            sums = (rows.T @ _parts(factors[blocks])).view(factors.dtype)
        total[box] += sums.reshape(strip.shape[1:])
    return total


def _unfold(sums: np.ndarray, factors: np.ndarray, out: np.ndarray) -> None:
    """Adds `sums` times a factor to each block. A real `out` takes the real part."""
    for blocks, box, strip in _strips(out, len(sums)):
        if np.iscomplexobj(out):
            strip += np.multiply.outer(factors[blocks], sums[box])
        else:
            strip += (_parts(factors[blocks].conj()) @ _parts(sums[box]).T).reshape(strip.shape)


def _strips(x: np.ndarray, length: int) -> Iterator[tuple[slice, tuple[slice, ...], np.ndarray]]:
    """Some blocks, a box within a block, and a view of that box in each. The last may be short."""
    count = len(x) // length
    whole, last = x[: count * length].reshape(count, length, *x.shape[1:]), x[count * length :]
    for first, blocks in (0, whole), (count, last[None]):
        for box in strips(blocks.shape, 0) if blocks.size else ():
            yield slice(first, first + len(blocks)), box[1:], blocks[box]


def _parts(values: np.ndarray) -> np.ndarray:
    """A row of two reals for each complex number."""
    return values.ravel().view(values.real.dtype).reshape(-1, 2)


def _turns(angle: float, count: int, dtype: Any) -> np.ndarray:
    """exp(i * angle * n) for each n, as products, which cost far less than so many sines."""
    side = isqrt(count) + 1
    coarse, fine = (np.exp(1j * angle * step * np.arange(side)).astype(dtype) for step in (side, 1))
    return np.multiply.outer(coarse, fine).ravel()[:count]
