"""Checks of the arguments that are not arrays."""

import numbers
from collections.abc import Sequence
from math import isnan

# NumPy allows no more.
_MOST_AXES = 64


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_complex(value: object) -> bool:
    return isinstance(value, numbers.Complex) and not isinstance(value, numbers.Real)


def is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def integer(name: str, value: object, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def sizes(name: str, value: object) -> tuple[int, ...]:
    if not isinstance(value, Sequence) or not is_sequence(value):
        raise TypeError(f"{name} must be a sequence of ints, got {value!r}")
    if value[_MOST_AXES:]:
        raise ValueError(f"{name} has an entry for each axis, but got more than {_MOST_AXES}")
    return tuple(integer(name, size, least=0) for size in value)


def real(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float64") from None


def epsilon(name: str, value: object) -> float:
    eps = real(name, value)
    if isnan(eps):
        raise ValueError(f"{name} must be a number, got {value}")
    return eps


def flag(name: str, value: object) -> bool:
    if not isinstance(value, numbers.Integral) and type(value).__name__ != "bool":
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def per_axis(name: str, value: object, rank: int) -> tuple[object, ...]:
    """One entry for each spatial axis. As in PyTorch, a single entry serves them all."""
    if is_integer(value):
        return (value,) * rank
    if not isinstance(value, Sequence) or not is_sequence(value):
        raise TypeError(f"{name} must be an int or a sequence of {rank}, got {value!r}")
    if len(value) not in (1, rank):
        raise ValueError(
            f"{name} must be an int or have one entry for each of the {rank} spatial axes, "
            f"got {value!r}"
        )
    return tuple(value) * (rank // len(value))


def integers(name: str, value: object, rank: int, least: int) -> tuple[int, ...]:
    return tuple(integer(name, entry, least) for entry in per_axis(name, value, rank))
