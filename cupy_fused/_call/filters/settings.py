"""Checks of the settings that the filters of `ndimage` share."""

import numbers
from typing import Any

from numpy.exceptions import AxisError

from ..._problem import scalars
from ..._problem.layout import COMPLEX_TYPES, Shape

_MODES = {
    "reflect": "symmetric",
    "constant": "constant",
    "nearest": "replicate",
    "mirror": "reflect",
    "wrap": "circular",
    "grid-mirror": "symmetric",
    "grid-constant": "constant",
    "grid-wrap": "circular",
}


def whole(name: str, value: object) -> int:
    """A bool counts, as in SciPy."""
    return int(value) if isinstance(value, bool) else scalars.integer(name, value)


def border(mode: object) -> str:
    """From SciPy's name to ours."""
    if not isinstance(mode, str) or mode not in _MODES:
        raise RuntimeError(f"mode must be one of {list(_MODES)}, got {mode!r}")
    return _MODES[mode]


def axis_index(axis: object, rank: int, name: str = "axis") -> int:
    index = whole(name, axis)
    if not -rank <= index < rank:
        raise AxisError(index, rank, name)
    return index % rank


def chosen_axes(axes: object, rank: int) -> Shape:
    if axes is None:
        return tuple(range(rank))
    if not isinstance(axes, tuple | list | numbers.Number | str):
        raise ValueError(f"axes must be an int, a sequence of them or None, got {axes!r}")
    listed = axes if isinstance(axes, tuple | list) else (axes,)
    chosen = tuple(axis_index(axis, rank, "axes") for axis in listed)
    if len({*chosen}) < len(chosen):
        raise ValueError(f"axes must be unique, got {axes}")
    return chosen


def for_each(name: str, value: Any, count: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list):
        return (value,) * count
    if len(value) != count:
        raise RuntimeError(
            f"{name} must be one value, or one for each of {count} axes, but has {len(value)}"
        )
    return tuple(value)


def reach_before(taps: int, origin: object, flipped: bool = False) -> int:
    """How many of the taps lie before the element that they make."""
    before = taps // 2 + whole("origin", origin)
    if not 0 <= before < taps:
        raise ValueError(
            f"origin must be from {-(taps // 2)} to {(taps - 1) // 2} for a filter of length "
            f"{taps}, got {origin}"
        )
    return taps - 1 - before if flipped else before


def fill_value(cval: object, dtype: str) -> complex:
    if dtype in COMPLEX_TYPES and isinstance(cval, complex):
        return cval
    return scalars.real("cval", cval)
