"""A checked call. Arrays and numbers are named by their slot in the call."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from .kept import Kept
from .layout import Shape
from .values import Argument, Node, Nodes, Operation, Value, numbered

Kind = TypeVar("Kind", bound=Operation)


@dataclass(frozen=True)
class Problem:
    """Value 0 is `x`, from slot 0, and the last value is the result."""

    shape: Shape
    """Of `x`. An unbatched convolution's has a batch of one."""
    nodes: Nodes
    dtype: str
    out: int
    """The result's slot, which an argument shares when `out=` is exactly that argument."""
    wide: bool = False
    """Whether arithmetic is done in float64, whatever the result's type."""
    kept: tuple[tuple[Kept, int], ...] = ()
    """Each with its slot. Kernels write them, and those of the gradients read them."""

    @property
    def real(self) -> str:
        """The type that arithmetic is done in."""
        return "float64" if self.wide else "float32"

    @property
    def temporary_type(self) -> str:
        """Of values that wait in memory between two kernels."""
        return "float64" if self.wide else self.dtype

    @property
    def results(self) -> Shape:
        return (self.out,)

    @cached_property
    def shapes(self) -> list[Shape]:
        """Of each value. Arrays never enlarge one."""
        shapes = [self.shape]
        for op, inputs in self.nodes:
            value = next(each for each in inputs if type(each) is Value)
            shapes.append(op.shape(shapes[value.index]))
        return shapes

    @property
    def result_shape(self) -> Shape:
        return self.shapes[-1]

    def nodes_of(self, kind: type[Kind]) -> Iterator[tuple[Kind, Node]]:
        return ((node.op, node) for node in self.nodes if isinstance(node.op, kind))

    def updated_slots(self) -> set[int]:
        updated = (node.inputs[place] for node in self.nodes for place in node.op.updated)
        return {each.slot for each in updated if each is not None}

    def dependents(self, slots: Container[int]) -> set[object]:
        """The arrays in these slots, and the values that depend on them."""
        found: set[object] = {Value(0)} if 0 in slots else set()
        for value, node in numbered(self.nodes):
            found.update(a for a in node.inputs if type(a) is Argument and a.slot in slots)
            if not found.isdisjoint(node.inputs):
                found.add(value)
        return found
