"""Whether there is a GPU, and the facts about it that plans need."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

from .._plan import Card

_INSTALL = "install cupy-fused[cuda12], or cupy-fused[cuda13] beside CUDA 13 packages"
_OLDEST_ARCHITECTURE = 75
_EARLY_STARTS = 12030  # The first driver that has them in graphs.
_INITIALIZATION_ERROR = 3  # cudaErrorInitializationError
_FORKED = (
    "CUDA does not work in a process forked after its parent used the card; start workers with "
    '"spawn", as in DataLoader(..., multiprocessing_context="spawn")'
)
_STAY = nullcontext()

cupy: Any
try:
    import cupy  # type: ignore[no-redef]
except ImportError as error:
    cupy = None
    _import_failure = str(error).strip().splitlines()[0]

_card_user: int | None = None
"""The process in which we first reached a card."""


@cache
def why_no_gpu() -> str | None:
    """None if a GPU can be used. Otherwise the reason, and what to do about it."""
    global _card_user
    if cupy is None:
        return f"CuPy cannot be imported ({_import_failure}); {_INSTALL}"
    if _card_user not in (None, os.getpid()):
        return _FORKED
    try:
        cupy.cuda.runtime.getDeviceCount()
        card = _read_card(cupy.cuda.runtime.getDevice())
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status == _INITIALIZATION_ERROR:  # The parent used it through another library.
            return f"CUDA cannot start ({error}). {_FORKED}"
        return f"CUDA finds no card ({error}); it needs an NVIDIA card and a driver for this CuPy"
    if card.architecture < _OLDEST_ARCHITECTURE:
        return f"{card.name} is sm_{card.architecture}, and the kernels need sm_75 or newer"
    _card_user = os.getpid()
    return None


if sys.platform != "win32":
    os.register_at_fork(after_in_child=why_no_gpu.cache_clear)


def require_gpu() -> None:
    if reason := why_no_gpu():
        raise RuntimeError(f"this call needs a GPU, but {reason}")


def is_current(device: int) -> bool:
    require_gpu()
    return cupy.cuda.runtime.getDevice() == device


def using(device: int) -> AbstractContextManager[object]:
    """Makes a device current. Choosing the present one again would evict a green context."""
    return _STAY if is_current(device) else cupy.cuda.Device(device)


@lru_cache(maxsize=256)
def stream_of(device: int, handle: int) -> Any:
    if handle == 0:
        return cupy.cuda.Stream.null
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


def card_of(device: int) -> Card:
    return _read_card(device)


@cache
def _read_card(device: int) -> Card:
    facts = cupy.cuda.runtime.getDeviceProperties(device)
    card = Card.of(
        facts["name"].decode(),
        10 * facts["major"] + facts["minor"],
        facts["multiProcessorCount"],
        facts["sharedMemPerBlockOptin"],
    )
    return replace(card, starts_early=cupy.cuda.runtime.driverGetVersion() >= _EARLY_STARTS)
