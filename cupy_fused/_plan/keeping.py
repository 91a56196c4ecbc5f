"""Two problems as one, where the second reduces the result of the first, which is wanted too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from .._problem.operations import Convolution, StoredNorm
from .._problem.problem import Problem
from .._problem.values import Argument, Node, Number, Operation, Value
from .conv.shrinking import over_positions


@dataclass(frozen=True, slots=True)
class Keeping(Operation):
    """Stores the value in an array, and passes it on."""

    updated: ClassVar[tuple[int, ...]] = (1,)

    def compute(self, *inputs: Any) -> Any:
        value, array = inputs
        array[...] = value
        return value

    def gradients(self, upstream: Any, wanted: Sequence[bool], *inputs: Any) -> Sequence[Any]:
        return (upstream,)


def may_join(first: Problem, second: Problem) -> bool:
    """Whether a convolution's kernel could start the reduction with which `second` begins."""
    kinds = [type(op) for op, _ in first.nodes if not op.pointwise and type(op) is not StoredNorm]
    convolves = kinds[-1:] == [Convolution]
    reduces = bool(second.nodes and over_positions(second.nodes[0].op, second.shape))
    alike = first.dtype == second.dtype and not (first.wide or second.wide)
    return convolves and reduces and alike and first.result_shape == second.shape


def joined(first: Problem, second: Problem, slots: int, numbers: int) -> Problem:
    """The arrays and numbers of `second` follow so many of `first`, but for its `x`."""

    def slot_of(slot: int) -> int:
        return slots + slot - 1 if slot else first.out

    def renamed(each: Any) -> Any:
        match each:
            case Value():
                return Value(len(first.nodes) + 1 + each.index)
            case Argument():
                return replace(each, slot=slot_of(each.slot))
            case Number():
                return Number(numbers + each.slot)
        return each

    keeping = Node(Keeping(), (Value(len(first.nodes)), Argument(first.out, 0)))
    later = (Node(op, tuple(map(renamed, inputs))) for op, inputs in second.nodes)
    return replace(first, nodes=(*first.nodes, keeping, *later), out=slot_of(second.out))
