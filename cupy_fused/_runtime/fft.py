"""Queues cuFFT's transforms, through CuPy."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from .._plan import Transform
from .._problem.layout import Shape
from .gpu import cupy, stream_of


def queue_transform(
    transform: Transform, device: int, pointers: Sequence[int], stream: int
) -> None:
    # A size of 0 stands for an unknown one.
    memory = cupy.cuda.UnownedMemory(transform.address.resolve(pointers), 0, None, device)
    with stream_of(device, stream):
        blocks = cupy.ndarray(transform.shape, transform.dtype, cupy.cuda.MemoryPointer(memory, 0))
        plans = _plans(transform.shape, transform.dtype, device, stream, threading.get_ident())
        if not plans:
            from cupyx.scipy.fft import get_fft_plan  # It loads cuFFT, which takes a while.

            plans.append(get_fft_plan(blocks, axes=tuple(range(1, blocks.ndim))))
        plans[0].fft(blocks, blocks, 1 if transform.inverse else -1)


@lru_cache(maxsize=8)
def _plans(_shape: Shape, _dtype: str, *_place: int) -> list[Any]:
    """A plan owns its work area, so neither streams nor threads can share it as in CuPy's cache."""
    return []
