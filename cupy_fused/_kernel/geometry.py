"""The grid and block of a user's launch."""

from math import prod
from typing import Any, NamedTuple

from .._plan.launch import ceil_div, power_of_two_from
from .._problem.layout import Shape
from .._problem.scalars import is_integer

_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_MOST_THREADS = (1024, 1024, 64)
_USUAL_THREADS = 256
_WARP = 32


class Request(NamedTuple):
    """What a call asks for. Each has three axes: x, y and z."""

    threads: Shape | None
    grid: Shape | None
    block: Shape | None
    shared_bytes: int

    @classmethod
    def checked(cls, threads: Any, grid: Any, block: Any, shared_bytes: Any) -> "Request":
        if (threads is None) == (grid is None) or (grid is not None and block is None):
            raise TypeError("a launch needs either threads=, or grid= and block=")
        if not is_integer(shared_bytes):
            raise TypeError(f"shared_bytes must be an integer, got {shared_bytes!r}")
        if shared_bytes < 0:
            raise ValueError(f"shared_bytes must not be negative, got {shared_bytes}")
        axes = _axes("threads", threads, 0), _axes("grid", grid, 0), _axes("block", block, 1)
        return cls(*axes, int(shared_bytes))

    def geometry(self, function: Any) -> tuple[Shape, Shape]:
        """The grid and the block for a RawKernel, whose registers or bounds may limit a block."""
        most, room = function.max_threads_per_block, function.max_dynamic_shared_size_bytes
        if self.shared_bytes > room:
            raise ValueError(f"shared_bytes may be {room} on this card, got {self.shared_bytes}")
        extent = self.threads or ()
        block = self.block or _block_for(extent, min(most, _USUAL_THREADS))
        if prod(block) > most or not _is_within(block, _MOST_THREADS):
            raise ValueError(
                f"block may have {most} threads for this kernel, and 64 along z, got {block}"
            )
        grid = self.grid or tuple(map(ceil_div, extent, block))
        if not _is_within(grid, _MOST_BLOCKS):
            asked = "grid has" if self.grid else f"threads={extent} needs"
            raise ValueError(f"{asked} {grid} blocks, but CUDA allows {_MOST_BLOCKS}")
        return grid, block


def _block_for(extent: Shape, threads: int) -> Shape:
    """A warp lies along x, where memory usually does. What y and z cannot use goes back to x."""
    x, y, z = map(power_of_two_from, extent)
    room = threads // min(x, _WARP, threads)
    y = min(y, room)
    z = min(z, room // y, _MOST_THREADS[2])
    return threads // (y * z), y, z


def _axes(name: str, given: Any, least: int) -> Shape | None:
    if given is None:
        return None
    sizes = given if isinstance(given, tuple | list) else (given,)
    if not all(map(is_integer, sizes)):
        raise TypeError(f"{name} must be an integer or a tuple of them, got {given!r:.80}")
    if not 1 <= len(sizes) <= 3 or min(sizes) < least:
        raise ValueError(f"{name} must have 1 to 3 sizes of at least {least}, got {given!r:.80}")
    return (*map(int, sizes), 1, 1)[:3]


def _is_within(sizes: Shape, limits: Shape) -> bool:
    return all(size <= limit for size, limit in zip(sizes, limits, strict=True))
