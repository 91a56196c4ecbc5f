"""What stands beyond the ends of an axis, and what a piece must read to find the same there."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from ..layout import resized
from ..operations.halos import periodic_runs
from ..operations.taps import repeated_at
from ..spans import Run, plain_spans
from .sums.views import along, part

_MIRRORS = ("symmetric", "reflect", "antisymmetric", "antireflect")
_REPEATS = ("symmetric", "reflect", "circular")

# Up to so many slices are quicker than indices.
_MOST_RUNS = 16


def extended(
    x: np.ndarray,
    axis: int,
    start: int,
    length: int,
    mode: str,
    fill: Any,
    dtype: Any,
    line_length: int | None = None,
) -> np.ndarray:
    """A stretch of an axis that goes on without end: a view, or else a new array of this type."""
    size = x.shape[axis]
    first, end = (min(max(at - start, 0), length) for at in (0, size))
    if end - first == length:
        return part(x, axis, start, length)
    result: np.ndarray = np.empty(resized(x.shape, axis, length), dtype)
    part(result, axis, first, end - first)[...] = part(x, axis, start + first, end - first)
    for low, high in ((0, first), (end, length)):
        if low < high:
            margin = part(result, axis, low, high - low)
            if mode == "constant" or not size:
                margin[...] = fill
            elif mode == "replicate":
                margin[...] = part(x, axis, 0 if start + low < 0 else size - 1, 1)
            elif mode in _REPEATS and high - low <= _MOST_RUNS * size:
                for run in periodic_runs(start + low, start + high, size, mode):
                    part(result, axis, low, run.length)[...] = x[along(axis, run.as_slice)]
                    low += run.length
            else:
                at = np.arange(start + low, start + high)
                margin[...] = _beyond(x, axis, at, mode, dtype, line_length or size)
    return result


def _beyond(
    x: np.ndarray, axis: int, at: np.ndarray, mode: str, dtype: Any, line_length: int
) -> np.ndarray:
    """The elements at these positions, which all lie beyond the same end."""
    size = x.shape[axis]

    def taken(mode: str, positions: Any = at) -> np.ndarray:
        inside = repeated_at(np.asarray(positions), size, mode)
        return x[along(axis, inside)].astype(dtype, copy=False)

    if mode not in ("smooth", "line", "antisymmetric", "antireflect"):
        return taken(mode)
    place = at.reshape(-1, *[1] * (x.ndim - axis - 1))
    if mode == "antisymmetric":
        return np.where(place // size % 2, -taken("symmetric"), taken("symmetric"))
    ends = (0, 1, size - 1) if at[0] < 0 else (size - 1, size - 2, 0)
    near, next_to_it, far = (taken("replicate", [each]) for each in ends)
    distance = abs(place - ends[0])
    if mode == "smooth":
        return near + distance * (near - next_to_it)
    if mode == "line":
        return near + distance * ((near - far) / max(line_length - 1, 1))
    turns, mirrored = (distance - 1) // max(size - 1, 1), taken("reflect")
    drift = np.where(turns % 2, (turns + 1) * (near - far), turns * (near - far) + 2 * near)
    return np.where(turns % 2, mirrored, -mirrored) + np.where(turns, drift, 2 * near)


def result_runs(size: int, result_size: int, edges: Sequence[int]) -> Iterator[Run]:
    """Cuts an axis of the result in the proportions in which `edges` cut the value."""
    cuts = sorted({-(-edge * result_size // size) for edge in edges} - {result_size})
    return (span.result for span in plain_spans(result_size, cuts))


def reads_for(
    start: int, stop: int, size: int, modes: Collection[str]
) -> tuple[tuple[Run, ...], int]:
    """Runs that, end to end and in any of the modes, show what the axis does from start to stop.

    Also gives the position on the axis that their first element then stands for.
    """
    first, end = start, stop
    if any(mode in _MIRRORS for mode in modes):
        first, end = min(first, 2 * size - stop - 1), max(end, 1 - start)
    if "smooth" in modes:
        first, end = min(first, size - 2), max(end, 2)
    first = max(min(first, size - 1), 0)
    end = min(max(end, first + 1), size)
    # The piece's own border finds what lies at the far end of the axis, if that is its far end too.
    head, tail = max(stop - size, 0), max(-start, 0)
    if "circular" not in modes:
        head, tail = (min(each, int("line" in modes)) for each in (head, tail))
    if (head and head >= first) or (tail and tail >= size - end):
        return (Run(0, size),), 0
    runs = Run(0, head), Run(first, end - first), Run(size - tail, tail)
    return tuple(run for run in runs if run.length) or (runs[1],), first - head
