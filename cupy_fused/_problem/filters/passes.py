"""One pass of a separable filter with NumPy, by the way that suits its sizes."""

from functools import cached_property, lru_cache
from math import prod
from typing import Any

import numpy as np

from ..integers import truncated
from ..layout import Shape, resized
from ..operations.taps import period_of
from .borders import extended
from .filter import Taps
from .stencils import Reach, stencil_of
from .sums.banded import banded_nanoseconds, banded_sums
from .sums.boxcar import boxcar_nanoseconds, boxcar_sums, boxcar_type
from .sums.nonfinite import contained, is_finite
from .sums.views import dense, part, stretch_length, strips, windows

# In nanoseconds, on one core of a 2.6 GHz Xeon: for a pass in strips, for each element that it
# copies, and for each product with a whole matrix.
_START, _COPY, _PRODUCT = 20_000, 1.0, 0.05

_MOST_ENTRIES = 1 << 16

# A stretch of a long line has at least so many results for each tap.
_HALOS = 16

# Neither their sums nor those of their merged taps overflow.
_MODEST = 2.0**500


class HostPass:
    """result[i] is the sum of taps[t] * x[i - before + t], for a real `x` of one shape."""

    def __init__(
        self, taps: Taps, before: int, mode: str, shape: Shape, axis: int, length: int
    ) -> None:
        self._taps, self._before, self._mode, self._axis = np.array(taps, float), before, mode, axis
        self._size, self._length, self._shape = shape[axis], length, resized(shape, axis, length)
        self._is_even = bool(np.isfinite(taps[0]) and (self._taps == taps[0]).all())
        # Equal taps are added first, so that integers stay exact.
        self._unscaled = np.ones(len(taps)) if self._is_even else self._taps
        self._scale = taps[0] if self._is_even else 1.0
        self._is_modest = _is_modest(self._taps)

        plain = self._nanoseconds(len(taps), self._is_even)
        merged = self._nanoseconds(min(len(taps), 2 * max(self._size, length) + 1), False)
        whole = self._size * _PRODUCT if self._size * length <= _MOST_ENTRIES else np.inf
        start = _START / prod(self._shape)
        can_merge = self._size > 0 and self._is_modest
        self._takes_matrix = can_merge and whole < start + min(plain, merged)
        self._merges = self._takes_matrix or (can_merge and merged < plain and len(taps) > length)
        reaches = [Reach(1, 0, "constant")] * len(shape)
        reaches[axis] = Reach(len(taps), before, mode)
        limit = _START + plain * prod(self._shape)
        self._stencil = None
        if not self._merges:
            self._stencil = stencil_of(shape, self._shape, reaches, "f", limit)
        self._weights = self._unscaled.reshape([each.taps for each in reaches])
        self._strips = list(strips(resized(shape, axis, self._strip_length), axis))
        self._stretch = stretch_length(self._shape, axis, _HALOS * len(taps))

    def run(self, x: np.ndarray, fill: float, rounding: str | None, owns: bool) -> np.ndarray:
        """With `owns`, the result may take the place of `x`."""
        if len(self._strips) == 1 and (sums := self._shortcut(x, fill)) is not None:
            return truncated(sums, rounding) if rounding else sums
        if owns and self._stretch >= self._length and x.dtype == (rounding or float):
            result = x[tuple(map(slice, self._shape))]
        else:
            result = np.empty(self._shape, rounding or float)
        for box in self._strips:
            if self._merges and (sums := self._shortcut(x[box], fill)) is not None:
                result[box] = truncated(sums, rounding) if rounding else sums
                continue
            for first in range(0, self._length, self._stretch):
                out = part(result[box], self._axis, first, self._stretch)
                if rounding:
                    sums = self._plain(x[box], fill, first, np.empty(out.shape))
                    out[...] = truncated(sums, rounding)
                else:
                    self._plain(x[box], fill, first, out)
        return result

    def _plain(self, x: np.ndarray, fill: float, first: int, out: np.ndarray) -> np.ndarray:
        axis, taps = self._axis, self._taps
        stretch = first - self._before, out.shape[axis] + len(taps) - 1
        if self._is_even:
            x = self._extended(x, *stretch, fill, boxcar_type(x.dtype, len(taps), fill))
            return boxcar_sums(x, axis, len(taps), self._scale, out)
        x = self._extended(x, *stretch, fill)
        if np.may_share_memory(x, out):
            x = x.copy()
        if self._is_modest and _is_modest(x):
            banded_sums(x, axis, taps, out)
        else:
            out[...] = contained(self._banded, x, taps)
        return out

    def _shortcut(self, x: np.ndarray, fill: float) -> np.ndarray | None:
        """None if there is none, or if it would not put a NaN or an infinity where they belong."""
        if self._stencil:
            sums = self._stencil.sums(x, fill, self._weights, float)
            if not is_finite(sums):
                return None
        elif not self._merges:
            return None
        else:
            x = dense(x, float)
            if not (_is_modest(x) and abs(fill) < _MODEST):
                return None
            if self._takes_matrix:
                sums = self._times_matrix(x, fill)
            else:
                taps, before = self._merged
                sums = self._banded(
                    self._extended(x, -before, self._length + len(taps) - 1, fill), taps
                )
        return sums * self._scale if self._is_even else sums

    def _times_matrix(self, x: np.ndarray, fill: float) -> np.ndarray:
        matrix, outside = self._matrix
        lanes = prod(x.shape[self._axis + 1 :])
        if lanes == 1:
            sums = (x.reshape(-1, self._size) @ matrix)[..., None]
        else:
            sums = matrix.T @ x.reshape(-1, self._size, lanes)
        if fill:
            sums += outside * fill
        return sums.reshape(resized(x.shape, self._axis, self._length))

    @cached_property
    def _matrix(self) -> tuple[np.ndarray, np.ndarray]:
        """The share of each element in each result, and that of the fill value."""
        (taps, before), size, length = self._merged, self._size, self._length
        reach = length + len(taps) - 1
        places = extended(np.arange(size), 0, -before, reach, self._mode, size, np.intp)
        entries = windows(places, 0, length, 1, len(taps)) * length + np.arange(length)[:, None]
        shares = np.bincount(entries.ravel(), np.tile(taps, length), (size + 1) * length)
        return shares[:-length].reshape(size, length), shares[-length:, None]

    @cached_property
    def _merged(self) -> tuple[np.ndarray, int]:
        """The sums of the taps that always meet the same element, and how many lie before."""
        offsets = np.arange(len(self._taps)) - self._before
        if self._mode in ("constant", "replicate"):
            offsets = offsets.clip(-self._length, self._size)
        else:
            offsets = (offsets - offsets[0]) % period_of(self._size, self._mode) + offsets[0]
        return np.bincount(offsets - offsets[0], self._unscaled), -int(offsets[0])

    @property
    def _strip_length(self) -> int:
        taps = len(self._merged[0] if self._merges else self._taps)
        return self._size if self._takes_matrix else self._length + taps - 1

    def _extended(
        self, x: np.ndarray, start: int, length: int, fill: float, dtype: Any = float
    ) -> np.ndarray:
        return dense(extended(x, self._axis, start, length, self._mode, fill, dtype), dtype)

    def _banded(self, x: np.ndarray, taps: np.ndarray) -> np.ndarray:
        out = np.empty(resized(x.shape, self._axis, x.shape[self._axis] - len(taps) + 1))
        return banded_sums(dense(x, float), self._axis, taps, out)

    def _nanoseconds(self, taps: int, is_even: bool) -> float:
        """For each result, in strips."""
        excess = (self._length + taps - 1) / self._length
        if is_even:
            return excess * _COPY + min(excess, 3) * boxcar_nanoseconds(taps)
        return excess * _COPY + banded_nanoseconds(taps)


host_pass = lru_cache(maxsize=32)(HostPass)


def _is_modest(x: np.ndarray) -> bool:
    """Of a dense array, in less time than a test of each element takes."""
    return bool(np.vdot(x, x) < _MODEST)
