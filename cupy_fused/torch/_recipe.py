"""A call's arguments as plain nested tuples beside flat lists of arrays.

That is all that autograd and `torch.library` can hold. Dynamo traces `Recipe`, and exported
programs store its text, so every later release must be able to read what it writes.
"""

import numbers
from collections.abc import Sequence
from dataclasses import fields
from functools import lru_cache
from typing import Any, get_args

import torch

from ..steps import Add, BatchNorm, Elementwise, Step, Traced

_STEPS = {
    kind.__name__: (kind, tuple(field.name for field in fields(kind)))
    for kind in get_args(Step)
    if kind is not str
}


class Recipe:
    """Each use of an array gets an entry of its own. `x` is the first."""

    def __init__(self, x: torch.Tensor, arguments: Sequence[Any]) -> None:
        self.arrays: list[Any] = [x]
        self.statistics: list[Any] = []
        """Those that the call updates."""
        self.hides_numbers = False
        """Whether a setting was given as a tensor, which a recipe cannot hold."""
        self.tree = self._encode(arguments)

    def _encode(self, value: Any, is_operand: bool = False) -> Any:
        if value is None or isinstance(value, bool | str):
            return value
        if isinstance(value, torch.Tensor):
            self.hides_numbers |= value.ndim == 0 and not is_operand
            return _listed("array", self.arrays, value)
        if isinstance(value, int | torch.SymInt):
            return _fixed(value)
        if isinstance(value, float | torch.SymFloat):
            return "float", repr(float(_fixed(value)))  # Infinity is no literal.
        if isinstance(value, Elementwise):
            operands = [(name, self._encode(each, True)) for name, each in value.operands.items()]
            return "Elementwise", value.expression, *operands
        if isinstance(value, Traced):
            return "function", value.code, *[self._encode(each, True) for each in value.operands]
        for name, (kind, names) in _STEPS.items():
            if isinstance(value, kind):
                return name, *[self._field(value, each) for each in names]
        if isinstance(value, tuple | list | Sequence):
            return "sequence", *[self._encode(each) for each in value]
        if isinstance(value, numbers.Real):
            return self._encode(int(value) if isinstance(value, numbers.Integral) else float(value))
        if isinstance(value, numbers.Complex):
            return "complex", self._encode(float(value.real)), self._encode(float(value.imag))
        return _listed("array", self.arrays, value)

    def _field(self, step: Any, name: str) -> Any:
        value = getattr(step, name)
        if name == "training":
            return bool(value)
        updates = isinstance(step, BatchNorm) and step.training
        if updates and name.startswith("running") and value is not None:
            return _listed("statistic", self.statistics, value)
        return self._encode(value, name == "value")


def _fixed(number: Any) -> Any:
    """A symbol's present value. To Dynamo, a symbol passes for an int or a float."""
    if not torch.compiler.is_compiling() and isinstance(number, int | float):
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # It brings SymPy.

    return guard_scalar(number)


def _listed(kind: str, arrays: list[Any], array: Any) -> tuple[str, int]:
    arrays.append(array)
    return kind, len(arrays) - 1


def decode(tree: Any, arrays: Sequence[Any], statistics: Sequence[Any] | None = None) -> Any:
    """Without `statistics`, the call updates none."""
    if not isinstance(tree, tuple):
        return tree
    kind, *parts = tree
    if kind == "float":
        return float(parts[0])
    if kind == "array":
        return arrays[parts[0]]
    if kind == "statistic":
        return statistics[parts[0]] if statistics else None
    if kind == "Elementwise":
        return Elementwise(parts[0], **{name: decode(each, arrays) for name, each in parts[1:]})
    if kind == "function":
        return Traced(parts[0], [decode(each, arrays) for each in parts[1:]])
    values = [decode(part, arrays, statistics) for part in parts]
    if kind == "complex":
        return complex(*values)
    if kind == "sequence":
        return values
    step, names = _STEPS[kind]
    return step(**dict(zip(names, values, strict=True)))


@lru_cache(maxsize=1024)
def read_statistics(tree: Any) -> frozenset[int]:
    """The indices of the arrays that are running statistics."""
    match tree:
        case (BatchNorm.__name__, ("array", mean), ("array", variance), *_):
            return frozenset((mean, variance))
        case ("sequence", *parts):
            return frozenset().union(*map(read_statistics, parts))
    return frozenset()


def weight_index(tree: Any) -> int | None:
    """Of a convolution: the first array among its arguments, which follow the steps."""
    arrays = (part[1] for part in tree[3:] if isinstance(part, tuple) and part[0] == "array")
    return next(arrays, None)


def last_term(tree: Any) -> int | None:
    """The index of the array that the last step of `post` adds, if it does."""
    step = tree[2]
    if isinstance(step, tuple) and step[0] == "sequence":
        step = step[-1]
    match step:
        case (Add.__name__, ("array", int(index)), None):
            return index
    return None
