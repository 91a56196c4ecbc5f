"""What stands beyond the ends of an axis."""

from typing import Any

import numpy as np

from ..operations.taps import Window, repeated_at


def along(axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, index)


def extended(x: np.ndarray, axis: int, at: np.ndarray, mode: str, fill: Any) -> np.ndarray:
    """The elements at these positions of an axis that goes on without end."""
    size = x.shape[axis]
    if not size:
        return np.full((*x.shape[:axis], len(at), *x.shape[axis + 1 :]), fill, x.dtype)

    def taken(mode: str, positions: Any = at) -> np.ndarray:
        return x.take(repeated_at(np.asarray(positions), size, Window(1, 1, 1, (0, 0), mode)), axis)

    place = at.reshape(-1, *[1] * (x.ndim - axis - 1))
    inside = (place >= 0) & (place < size)
    if mode == "constant":
        return np.where(inside, taken("replicate"), fill)
    if mode == "antisymmetric":
        return np.where(place // size % 2, -taken("symmetric"), taken("symmetric"))
    if mode not in ("smooth", "line", "antireflect"):
        return taken(mode)
    first, second, last_but_one, last = (taken("replicate", [i]) for i in (0, 1, size - 2, size))
    if mode == "antireflect":
        turns = (np.where(place < 0, size - 1 - place, place) - 1) // max(size - 1, 1)
        near, far = np.where(place < 0, first, last), np.where(place < 0, last, first)
        drift = np.where(turns > 1, turns // 2 * 2 * (near - far), 0)
        outside = drift + np.where(turns % 2, 2 * near - taken("reflect"), taken("reflect"))
        return np.where(inside, taken("replicate"), outside)
    slopes = second - first, last - last_but_one
    if mode == "line":
        slopes = ((last - first) / max(size - 1, 1),) * 2
    outside = np.where(place < 0, first + place * slopes[0], last + (place - size + 1) * slopes[1])
    return np.where(inside, taken("replicate"), outside)
