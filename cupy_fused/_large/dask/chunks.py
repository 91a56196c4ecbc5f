"""What tasks check of a chunk: that it is as Dask declared, and the same at each reading."""

import zlib
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..._problem.layout import Shape
from ..._runtime import view_of
from ..._runtime.gpu import cupy, using
from ..._runtime.libraries import CUPY


class Declared(NamedTuple):
    argument: str
    place: Shape
    shape: Shape
    dtype: str

    def __str__(self) -> str:
        return f"chunk {self.place} of {self.argument}"


def as_declared(declared: Declared, chunk: Any, *_awaited: None) -> Any:
    if isinstance(chunk, np.generic | int | float | complex):  # What Dask's reductions give.
        chunk = np.asarray(chunk)
    shape, dtype = getattr(chunk, "shape", None), getattr(chunk, "dtype", type(chunk).__name__)
    dtype = getattr(dtype, "name", dtype)  # A name leaves out the byte order.
    if (shape, dtype) != (declared.shape, declared.dtype):
        raise ValueError(
            f"{declared} has shape {shape} and type {dtype}, but Dask declared {declared.shape} "
            f"and {declared.dtype}; give the right chunks= and dtype= where that array is made, "
            "as in map_blocks"
        )
    view_of(str(declared), chunk)  # Joining chunks would hide what this refuses, such as a mask.
    return chunk


def as_before(declared: Declared, part: Any, now: np.uint64, before: np.ndarray, at: int) -> Any:
    """Hands on a part of a chunk, given its checksum and all those of an earlier reading."""
    if now != before[at]:
        raise ValueError(
            f"{declared} had other values when its tasks ran again, as they do for a norm across "
            "chunks; call .persist() on that array first"
        )
    return part


def checksum(chunk: Any) -> np.uint64:
    """Of its bits in the order of its indices, so that NaN equals itself."""
    array = view_of("a chunk", chunk)
    if array.library is not CUPY:
        return np.uint64(zlib.crc32(np.ravel(chunk).view("uint8").data))
    with using(chunk.device.id):
        return np.uint64(_mixer()(chunk.view(f"uint{8 * chunk.itemsize}")).sum().item())


@cache
def _mixer() -> Any:
    """Scrambles each element with its position, as SplitMix64 does, so that a sum tells order."""
    code = """
        unsigned long long z = bits + 0x9E3779B97F4A7C15ULL * (i + 1);
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
        z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
        mixed = z ^ (z >> 31);
    """
    return cupy.ElementwiseKernel("T bits", "uint64 mixed", code, "cupy_fused_checksum")
