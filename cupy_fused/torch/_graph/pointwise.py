"""Pointwise ATen calls as a function step."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import fx

from ..._call.tracing import spellings
from ..._call.tracing.placeholder import Placeholder
from ..._call.tracing.recording import Recording
from ..._problem.steps import check_function_size
from ...steps import Traced
from .values import (
    HALF_TYPES,
    are_equal,
    inputs_values,
    is_dense,
    is_ordinary,
    layout_of,
    name_of,
    tensors_in,
    value_of,
)

CASTS = ("to", "type_as")

NUMBER = "number"
"""The key in a node's `meta` for the value of a tensor that is a constant."""


# An exponent is an argument of the launch, and the general power takes much code.
_POWERS: dict[float, Callable[[Any], Any]] = {
    2: lambda y: y.square(),
    3: lambda y: y.square() * y,
    0.5: lambda y: y.sqrt(),
    -0.5: lambda y: y.rsqrt(),
}


def _power(do: spellings.Do, base: Any, exponent: Any) -> Any:
    special = _POWERS.get(exponent) if isinstance(exponent, int | float) else None
    return special(base) if special else do("power", base, exponent)


_SPELLINGS: dict[str, spellings.Spelling] = spellings.PYTORCH | {
    "pow": _power,
    "clone": lambda do, input: input,
    **{name: spellings.PYTORCH[f"{name}imum"] for name in ("max", "min")},
    **{f"logical_{name}": spellings.PYTORCH[name] for name in ("and", "or")},
    "rsub": lambda do, input, other: do("subtract", other, input),
    "masked_fill": lambda do, input, mask, value: do("where", mask, value, input),
    "addcmul": lambda do, input, first, second: do("add", input, do("multiply", first, second)),
}


class Input:
    """Stands for a node's value among the arguments of a call."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node
        self.shape = getattr(value_of(node), "shape", None)
        self.dtype = getattr(value_of(node), "dtype", None)

    def __eq__(self, _: object) -> NoReturn:
        """A spelling that compares an operand would else take Python's answer for the tensor's."""
        raise TypeError("an input has no value yet")

    __hash__ = object.__hash__


def is_known(name: str) -> bool:
    return _spelling(name) is not None


def _spelling(name: str) -> spellings.Spelling | None:
    return _SPELLINGS.get(name.removeprefix("special_").strip("_"))


def is_step(node: fx.Node) -> bool:
    """Whether it could be one. An operator that overwrites its argument cannot."""
    name = name_of(node) if torch.is_tensor(value_of(node)) else ""
    writes = name.endswith("_") and name not in ("__and__", "__or__")
    return (is_known(name) and not writes and follows_inputs(node)) or is_cast(node)


def follows_inputs(node: fx.Node) -> bool:
    """In its strides, as a step does. Two operators make their results contiguous instead."""
    if name_of(node) == "clone":
        return is_dense(value_of(node.args[0]))
    if name_of(node).removesuffix("_") not in ("masked_fill", "log_sigmoid"):
        return True
    return all(layout_of(each) == "first" for each in tensors_in(inputs_values(node)))


def is_cast(node: Any) -> bool:
    """One that changes nothing but the type."""
    if not isinstance(node, fx.Node) or name_of(node) not in CASTS:
        return False
    given, result = value_of(node.args[0]), value_of(node)
    formats = [a for a in (*node.args, *node.kwargs.values()) if type(a) is torch.memory_format]
    return given.device == result.device and not formats and result.dtype.is_floating_point


def function_of(entry: fx.Node, nodes: Sequence[fx.Node]) -> list[Traced] | None:
    """The steps from `entry` to the last node, or None if no step can be that.

    The kernel rounds no value on the way, so one that is rounded more than `entry` is refused.
    """
    start, recording = value_of(entry), Recording()
    types = (torch.bool, start.dtype, torch.float32 if start.dtype in HALF_TYPES else None)
    terms: dict[fx.Node, Any] = {entry: Placeholder(recording, 0)}
    for node in nodes:
        value = value_of(node)
        given = node.all_input_nodes[:1] if is_cast(node) else node.all_input_nodes
        terms.update({each: each.meta[NUMBER] for each in given if NUMBER in each.meta})
        given = [each for each in given if NUMBER not in each.meta]
        own = [terms[each] for each in given if type(terms.get(each)) is Placeholder]
        fits = all(is_ordinary(a) and a.device == start.device for a in map(value_of, given))
        if not own or not fits or value.dtype not in types:
            return None
        if not are_equal(value.shape, start.shape):
            return None
        if is_cast(node):
            terms[node] = Placeholder(recording, own[0].value)
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda a: terms.setdefault(a, Input(a)))
        try:
            term = _spelling(name_of(node))(_operate, *args, **kwargs)  # type: ignore[misc]
        except (TypeError, AttributeError):
            return None
        if type(term) is not Placeholder or term.is_condition != (value.dtype == torch.bool):
            return None
        terms[node] = term
    last = terms[nodes[-1]].value if nodes else 0
    return _checked(recording.traced(last)) if last else []


def _operate(name: str, *inputs: Any) -> Placeholder:
    """A step computes nothing from operands alone."""
    for each in inputs:
        if type(each) is Placeholder:
            return each.operate(name, *inputs)
    raise TypeError(f"{name} does not involve the value")


def _checked(step: Traced) -> list[Traced] | None:
    arrays = sum(type(each) is Input for each in step.operands)
    if not all(isinstance(each, Input | int | float) for each in step.operands):
        return None
    try:
        check_function_size("", len(step.code), arrays, len(step.operands) - arrays)
    except ValueError:
        return None
    return [step]
