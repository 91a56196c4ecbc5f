"""Numbers that come as NumPy scalars or as arrays without axes."""

from dataclasses import fields, replace
from typing import Any, get_args

import numpy as np

from .._runtime import is_array, view_of
from ..steps import Elementwise, Step

_STEP_TYPES = tuple(kind for kind in get_args(Step) if kind is not str)


def with_plain_numbers(value: Any, is_operand: bool = False) -> Any:
    """Arguments in which all such numbers are Python's, or `value` itself if it has none.

    An array that is a step's operand stays one: reading it would wait for the card, and lose its
    gradient.
    """
    if isinstance(value, np.generic):
        return (
            value.item()
            if value.dtype.kind in "biufcV" and type(value.item()) in (bool, int, float, complex)
            else value
        )
    if is_array(type(value)):
        return value if is_operand or getattr(value, "shape", None) != () else _number_in(value)
    if isinstance(value, tuple | list):
        plain = [with_plain_numbers(each, is_operand) for each in value]
        return value if all(a is b for a, b in zip(plain, value, strict=True)) else plain
    if isinstance(value, Elementwise):
        changes = _changes(value.operands, operands=value.operands)
        return Elementwise(value.expression, **value.operands | changes) if changes else value
    if isinstance(value, _STEP_TYPES):
        given = {field.name: getattr(value, field.name) for field in fields(value)}
        changes = _changes(given, operands=("value", "operands"))
        return replace(value, **changes) if changes else value
    return value


def _changes(given: dict[str, Any], operands: Any) -> dict[str, Any]:
    plain = {name: with_plain_numbers(value, name in operands) for name, value in given.items()}
    return {name: value for name, value in plain.items() if value is not given[name]}


def _number_in(array: Any) -> Any:
    name = "an array that stands for a number"
    if view_of(name, array).tracked:
        raise TypeError(f"{name} requires gradients, which no setting has; pass its .item()")
    return array.item()
