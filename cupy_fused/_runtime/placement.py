"""Whether host arrays are computed on a GPU or with NumPy."""

import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import takewhile

from .gpu import cupy, require_gpu, why_no_gpu

_host_forced = ContextVar("host_forced", default=False)


def device_setting() -> str:
    setting = os.environ.get("CUPY_FUSED_DEVICE", "")
    if setting not in ("", "cpu", "gpu"):
        raise ValueError(f"CUPY_FUSED_DEVICE must be 'cpu', 'gpu' or unset, got {setting!r}")
    return setting


@contextmanager
def computing_on_host() -> Iterator[None]:
    """Gives host arrays to the NumPy implementation, whatever the environment says."""
    token = _host_forced.set(True)
    try:
        yield
    finally:
        _host_forced.reset(token)


def device_for_host_arrays() -> int | None:
    """None for the NumPy implementation."""
    setting = "cpu" if _host_forced.get() else device_setting()
    if setting == "gpu":
        require_gpu()
    elif setting == "cpu":
        return None
    elif reason := why_no_gpu():
        _warn_once(reason)
        return None
    return int(cupy.cuda.runtime.getDevice())


@cache
def _warn_once(reason: str) -> None:
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    own_frames = sum(1 for _ in takewhile(lambda name: name.startswith("cupy_fused."), modules))
    warnings.warn(
        f"cupy_fused is computing with NumPy, which is slow, because no GPU is usable: {reason}. "
        "Set CUPY_FUSED_DEVICE=cpu to choose this without a warning.",
        RuntimeWarning,
        stacklevel=own_frames + 1,
    )
