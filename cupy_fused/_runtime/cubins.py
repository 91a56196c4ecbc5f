"""Keeps the cubins that we compile ourselves in CuPy's kernel cache, by CuPy's rules."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import perf_counter

from . import nvrtc
from .gpu import cupy

_LOG = logging.getLogger("cupy_fused")

_FORMAT = "SHA-256, then the cubin"
_DIGEST_BYTES = 32


def cubin_of(source: str, target: str, label: str = "a kernel") -> bytes:
    """`label` is for the log."""
    return _cached(lambda: nvrtc.compile_cubin(source, target)[0], label, source, target)


def named_cubin_of(source: str, target: str, name: str) -> tuple[str, bytes]:
    """As `nvrtc.compile_named`, whose headers come with CuPy."""

    def compile_both() -> bytes:
        symbol, cubin = nvrtc.compile_named(source, target, name)
        return symbol.encode() + b"\0" + cubin

    stored = _cached(compile_both, name, source, target, cupy.__version__, name)
    symbol, _, cubin = stored.partition(b"\0")
    return symbol.decode(), cubin


def log_compilation(label: str, target: str, start: float) -> None:
    seconds = perf_counter() - start
    facts = {"kernel": label, "seconds": seconds}
    _LOG.info("compiled %s for %s in %.2f s", label, target, seconds, extra=facts)


def _cached(build: Callable[[], bytes], label: str, source: str, target: str, *more: str) -> bytes:
    """A file that does not match its digest is compiled again. Processes may share the folder."""

    def compiled() -> bytes:
        start, cubin = perf_counter(), build()
        log_compilation(label, target, start)
        return cubin

    if is_in_memory():
        return compiled()
    folder = Path(os.environ.get("CUPY_CACHE_DIR") or Path.home() / ".cupy" / "kernel_cache")
    key = _digest(repr((source, target, nvrtc.OPTIONS, nvrtc.version(), _FORMAT, *more)).encode())
    path = folder / f"cupy_fused_{key.hex()}.cubin"
    with suppress(FileNotFoundError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _digest(key + stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    cubin = compiled()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as partial:
        partial.write(_digest(key + cubin) + cubin)
    try:
        os.replace(partial.name, path)
    except PermissionError:  # Another process has the file open on Windows, or owns it.
        os.remove(partial.name)
    return cubin


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def is_in_memory() -> bool:
    try:
        return int(os.environ.get("CUPY_CACHE_IN_MEMORY", "")) == 1
    except ValueError:
        return False
