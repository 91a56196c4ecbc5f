"""Whether there is a GPU, and the facts about it that plans need."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from typing import Any

from .._plan import Card

_INSTALL = "install cupy-fused[cuda12], or cupy-fused[cuda13] beside CUDA 13 packages"
_OLDEST_ARCHITECTURE = 75

cupy: Any
try:
    import cupy  # type: ignore[no-redef]
except ImportError as error:
    cupy = None
    _import_failure = str(error).strip().splitlines()[0]

_forced_core: ContextVar[str | None] = ContextVar("forced_core", default=None)


@cache
def why_no_gpu() -> str | None:
    """None if a GPU can be used. Otherwise the reason, and what to do about it."""
    if cupy is None:
        return f"CuPy cannot be imported ({_import_failure}); {_INSTALL}"
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return f"CUDA finds no card ({error}); it needs an NVIDIA card and a driver for this CuPy"
    card = _read_card(cupy.cuda.runtime.getDevice())
    if card.architecture < _OLDEST_ARCHITECTURE:
        return f"{card.name} is sm_{card.architecture}, and the kernels need sm_75 or newer"
    return None


def require_gpu() -> None:
    if reason := why_no_gpu():
        raise RuntimeError(f"this call needs a GPU, but {reason}")


def card_of(device: int) -> Card:
    return with_forced_core(_read_card(device))


def with_forced_core(card: Card) -> Card:
    core = _forced_core.get()
    return card if core is None else replace(card, cores=(core,))


@contextmanager
def force_core(core: str) -> Iterator[None]:
    """For tests: convolve with "wgmma", "mma", "sliding" or "direct" wherever it is able to."""
    token = _forced_core.set(core)
    try:
        yield
    finally:
        _forced_core.reset(token)


@cache
def _read_card(device: int) -> Card:
    facts = cupy.cuda.runtime.getDeviceProperties(device)
    return Card.of(
        facts["name"].decode(),
        10 * facts["major"] + facts["minor"],
        facts["multiProcessorCount"],
        facts["sharedMemPerBlockOptin"],
    )
