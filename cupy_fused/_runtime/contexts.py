"""How much of a card a stream may use: a green context or an MPS limit gives it only a part."""

import ctypes
import sys
from functools import cache
from typing import Any

from .gpu import cupy

_LAST_DEFAULT_STREAM = 2  # Handles up to this stand for a stream of the current context.
_MULTIPROCESSORS = 1  # CU_DEV_RESOURCE_TYPE_SM


class _Resource(ctypes.Structure):
    """CUdevResource, as far as we read it, and room for the rest."""

    _fields_ = (
        ("header", ctypes.c_uint64 * 12),
        ("multiprocessors", ctypes.c_uint),
        ("rest", ctypes.c_char * 156),
    )


def enter_context(device: int) -> None:
    """The driver needs one, which a new thread lacks until the runtime gives it one."""
    if not cupy.cuda.driver.ctxGetCurrent():
        cupy.cuda.runtime.setDevice(device)


def multiprocessors_of(stream: int, device: int) -> int:
    """Not remembered, since the handles of streams and contexts are used again."""
    runtime = cupy.cuda.runtime
    most: int = runtime.deviceGetAttribute(runtime.cudaDevAttrMultiProcessorCount, device)
    green = ctypes.c_void_p()
    if _has_green_contexts():
        # It fails, and leaves no handle, in a thread that has no context yet.
        driver().cuStreamGetGreenCtx(
            ctypes.c_void_p(stream if stream > _LAST_DEFAULT_STREAM else 0), ctypes.byref(green)
        )
    if not green:
        return most
    resource = _Resource()
    status = driver().cuGreenCtxGetDevResource(green, ctypes.byref(resource), _MULTIPROCESSORS)
    cupy.cuda.driver.check_status(status)
    return min(most, int(resource.multiprocessors))


@cache
def driver() -> Any:
    """For launches, and for green contexts, which CuPy does not wrap."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _has_green_contexts() -> bool:
    """They came with CUDA 12.4."""
    return hasattr(driver(), "cuStreamGetGreenCtx")
