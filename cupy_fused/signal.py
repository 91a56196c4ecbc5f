"""The convolutions and resampling of `scipy.signal`, with SciPy's arguments and results.

Each also takes `pre` and `post`: pointwise steps for `in1` or `x`, and for the result before it is
converted to its type. The result belongs to the library of `in1` or `x`.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._call.filters import resampling, signals
from ._call.filters.backgrounds import resampled_around
from ._call.filters.entry import as_weights, filtered
from ._runtime import is_array
from ._runtime.rehearsal import present_rehearsal
from .steps import Steps

__all__ = [
    "convolve",
    "convolve2d",
    "correlate",
    "correlate2d",
    "fftconvolve",
    "oaconvolve",
    "resample_poly",
    "upfirdn",
]


def convolve(
    in1: Any,
    in2: Any,
    mode: str = "full",
    method: str = "auto",
    *,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """Convolves two arrays of one rank.

    `method` is a promise. With "direct" each element is accurate on its own. With "auto" the error
    may be relative to the whole result. With "fft" a NaN may also spread to all of it.

    Example:
        >>> cf.signal.convolve([1, 2, 3], [1, 10])
        array([ 1, 12, 23, 30])
    """
    return _any_rank(in1, in2, True, mode, method, pre, post)


def correlate(
    in1: Any,
    in2: Any,
    mode: str = "full",
    method: str = "auto",
    *,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """As `convolve`, with `in2` reversed and conjugated."""
    return _any_rank(in1, in2, False, mode, method, pre, post)


def convolve2d(
    in1: Any,
    in2: Any,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: complex = 0,
    *,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """Convolves two 2-D arrays. `boundary` extends `in1`: "fill", "wrap" or "symm"."""
    settings = True, mode, boundary, fillvalue
    return filtered(signals.planar, in1, as_weights(in2, "in2"), settings, pre, post)


def correlate2d(
    in1: Any,
    in2: Any,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: complex = 0,
    *,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """As `convolve2d`, with `in2` reversed and conjugated."""
    settings = False, mode, boundary, fillvalue
    return filtered(signals.planar, in1, as_weights(in2, "in2"), settings, pre, post)


def fftconvolve(
    in1: Any,
    in2: Any,
    mode: str = "full",
    axes: int | Sequence[int] | None = None,
    *,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """Convolves along `axes` by the fastest method, and broadcasts along the others.

    The error may be relative to the whole result, and a NaN may spread to all of it.
    """
    result = filtered(signals.spectral, in1, as_weights(in2, "in2"), (mode, axes), pre, post)
    return result.reshape(0) if 0 in getattr(result, "shape", ()) else _unwrapped(result)


def oaconvolve(
    in1: Any,
    in2: Any,
    mode: str = "full",
    axes: int | Sequence[int] | None = None,
    *,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """The same as `fftconvolve`."""
    return fftconvolve(in1, in2, mode, axes, pre=pre, post=post)


def upfirdn(
    h: Any,
    x: Any,
    up: int = 1,
    down: int = 1,
    axis: int = -1,
    mode: str = "constant",
    cval: float = 0,
    *,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """Puts `up - 1` zeros between samples, convolves with `h`, and keeps every `down`-th sum.

    Example:
        >>> cf.signal.upfirdn([0.5, 1, 0.5], [2, 4], up=2)
        array([1., 2., 3., 4., 2.])
    """
    return filtered(
        resampling.upfirdn, x, as_weights(h, "h"), (up, down, axis, mode, cval), pre, post
    )


def resample_poly(
    x: Any,
    up: int,
    down: int,
    axis: int = 0,
    window: Any = ("kaiser", 5.0),
    padtype: str = "constant",
    cval: float | None = None,
    *,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """Changes the sample rate by `up / down`, through a low-pass filter without delay.

    `window` is the filter itself, as a list or an array, or a window for SciPy to design it with.
    """
    weights = None
    kind: type = type(window)
    if isinstance(window, list) or is_array(kind) or hasattr(kind, "__dask_graph__"):
        weights, window = as_weights(window, "window"), None
    settings = up, down, axis, window, padtype, cval
    if str(padtype) in resampling.BACKGROUNDS and resampling.lowest_terms(up, down) != (1, 1):
        return resampled_around(x, weights, settings, pre, post)
    return filtered(resampling.polyphase, x, weights, settings, pre, post)


def _any_rank(
    in1: Any, in2: Any, flipped: bool, mode: str, method: str, pre: Steps, post: Steps
) -> Any:
    weights = as_weights(in2, "in2")
    result = filtered(signals.any_rank, in1, weights, (flipped, mode, method), pre, post)
    # To look at a device array would make the call wait.
    if method == "fft" and type(result) is np.ndarray and not _is_finite(result):
        warnings.warn(
            "Use of fft convolution lets a NaN or an infinity spread past the filter's reach, and "
            "this result has one; method='auto' keeps it local",
            RuntimeWarning,
            stacklevel=3,
        )
    return _unwrapped(result)


def _is_finite(result: np.ndarray) -> bool:
    """Without a second array of its size. The result of a rehearsal holds no values."""
    if present_rehearsal():
        return True
    with np.errstate(all="ignore"):
        return bool(np.isfinite(result.sum(dtype=np.promote_types(result.dtype, "float32"))))


def _unwrapped(result: Any) -> Any:
    """SciPy multiplies arrays without axes, for which NumPy gives a scalar."""
    return result[()] if type(result) is np.ndarray and not result.ndim else result
