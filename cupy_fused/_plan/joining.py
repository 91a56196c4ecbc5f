"""Two problems as one, where the second reduces the result of the first, which is wanted too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from .._problem.operations import Convolution, StoredNorm
from .._problem.problem import Problem
from .._problem.values import Argument, Node, Operation, Value, moved, renumbered
from .conv.shrinking import over_positions


@dataclass(frozen=True, slots=True)
class Storing(Operation):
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

    storing = Node(Storing(), (Value(len(first.nodes)), Argument(first.out, 0)))
    later = moved(renumbered(second.nodes, slot_of, numbers.__add__), len(first.nodes) + 1)
    return replace(first, nodes=(*first.nodes, storing, *later), out=slot_of(second.out))
