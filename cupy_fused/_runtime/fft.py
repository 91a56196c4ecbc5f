"""Queues cuFFT's transforms, through CuPy."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from .._plan import Transform
from .._plan.launch import Blocks
from .gpu import cupy, stream_of


def queue_transform(
    transform: Transform, device: int, pointers: Sequence[int], stream: int
) -> None:
    def array(blocks: Blocks) -> Any:
        # A size of 0 stands for an unknown one.
        memory = cupy.cuda.UnownedMemory(blocks.address.resolve(pointers), 0, None, device)
        return cupy.ndarray(blocks.shape, blocks.dtype, cupy.cuda.MemoryPointer(memory, 0))

    source, target = array(transform.source), array(transform.target)
    plans = _plans(
        transform.source[1:], transform.target[1:], device, stream, threading.get_ident()
    )
    with stream_of(device, stream):
        if not plans:
            from cupyx.scipy.fft import get_fft_plan  # It loads cuFFT, which takes a while.

            kind = "2".join("C" if each.dtype.kind == "c" else "R" for each in (source, target))
            plans.append(get_fft_plan(source, transform.sides, tuple(range(1, source.ndim)), kind))
        plans[0].fft(source, target, 1 if transform.inverse else -1)


@lru_cache(maxsize=16)
def _plans(*_key: object) -> list[Any]:
    """A plan owns its work area, so neither streams nor threads can share it as in CuPy's cache."""
    return []
