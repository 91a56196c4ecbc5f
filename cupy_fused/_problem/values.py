"""A graph of named values: a node applies one operation to earlier values, arrays and numbers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from .layout import Shape
from .spans import Run, Span, Spans


@dataclass(frozen=True, slots=True)
class Value:
    """Value 0 enters the graph, and its node `i` makes value `i + 1`."""

    index: int


ENTRY = Value(0)


@dataclass(frozen=True, slots=True)
class Argument:
    """One use of one of the call's arrays."""

    slot: int
    first_axis: int | None
    """Where its axes start among the value's. None if they are its own, as a filter's are."""


@dataclass(frozen=True, slots=True)
class Number:
    """One of the call's numbers. Unlike a plain float in a graph, it is not compiled in."""

    slot: int


class Measure(NamedTuple):
    """What a norm takes its statistics over."""

    axes: Shape
    """Apart from the channels of a group."""
    group_channels: int | None = None
    """How many neighbouring channels share their statistics, if it knows channels."""
    centred: bool = True


class Operation(ABC):
    """Its methods get a node's inputs in order, the value first. None is an absent array."""

    __slots__ = ()

    pointwise: ClassVar[bool] = False
    stands_alone: ClassVar[bool] = False
    """Whether it is a step that changes the shape or looks along axes, in a pass of its own."""
    updated: ClassVar[tuple[int, ...]] = ()
    """The inputs that `compute` changes in place."""

    def shape(self, shape: Shape) -> Shape:
        """The result's, given the value's."""
        return shape

    def kept_axes(self, shape: Shape) -> Shape:
        """For each axis of the result, the value's that it comes from."""
        return tuple(range(len(shape)))

    def whole_axes(self, shape: Shape) -> Shape:
        """Those of the value that no piece may cut."""
        return ()

    @abstractmethod
    def compute(self, *inputs: Any) -> Any:
        """With NumPy, in float64."""

    @abstractmethod
    def gradients(self, upstream: Any, wanted: Sequence[bool], *inputs: Any) -> Sequence[Any]:
        """Of the leading inputs. One may be None if it is zero or not wanted, and is not summed
        over the axes along which its input was broadcast."""

    def spans(self, shape: Shape, edges: Sequence[Sequence[int]], *arrays: Shape) -> Spans | None:
        """Its halo: what each piece reads if `edges` cut the value. None if only its own part."""
        return None

    def span_for(self, shape: Shape, axis: int, result: Run, *arrays: Shape) -> Span | None:
        """The same for any part of its result along one axis. None if no piece can compute that."""
        return Span(result, (result,))

    def shortest_pieces(self, shape: Shape, halos: int, *arrays: Shape) -> dict[int, int]:
        """By axis, the length of a piece that is so many halos long."""
        return {}

    def for_piece(self, whole: Shape, piece: Sequence[Span]) -> "Operation":
        """The same operation on one piece of a result whose shape is `whole`."""
        return self

    def paired_axes(self) -> dict[int, int]:
        """For each axis of its weights that is cut as one of the result is, that axis."""
        return {}

    def measure(self, shape: Shape) -> Measure | None:
        """None unless each result depends on statistics of the value."""
        return None


class Node(NamedTuple):
    op: Operation
    inputs: tuple[Any, ...]
    """Values, floats, Numbers, None, and arrays: Arguments in a problem, and Views in a plan."""


Nodes = tuple[Node, ...]


def numbered(nodes: Sequence[Node]) -> Iterator[tuple[Value, Node]]:
    return ((Value(index), node) for index, node in enumerate(nodes, 1))


def leaves(nodes: Sequence[Node], kind: type) -> list[Any]:
    """The distinct inputs of one kind, in the order of their first use."""
    return list(dict.fromkeys(each for node in nodes for each in node.inputs if type(each) is kind))


def sections(nodes: Sequence[Node]) -> list[Nodes]:
    """Cuts a graph wherever one value is all that later nodes need. Each part is a graph again."""
    last_uses = {each: at for at, node in enumerate(nodes, 1) for each in node.inputs}
    parts: list[Nodes] = []
    start = needed_until = 0
    for end in range(1, len(nodes) + 1):
        needed_until = max(needed_until, last_uses.get(Value(end - 1), 0))
        if needed_until <= end:
            parts.append(part_of(nodes, start, end))
            start = end
    return parts


def part_of(nodes: Sequence[Node], start: int, end: int) -> Nodes:
    """Whole sections, as a graph of their own."""
    return moved(nodes[start:end], -start)


def moved(nodes: Sequence[Node], by: int) -> Nodes:
    """For a place in a graph where so many more nodes come before them."""
    return _renamed(nodes, lambda each: Value(each.index + by) if type(each) is Value else each)


def renumbered(
    nodes: Sequence[Node], slot_of: Callable[[int], int], number_of: Callable[[int], int]
) -> Nodes:
    def name_of(each: Any) -> Any:
        if type(each) is Argument:
            return Argument(slot_of(each.slot), each.first_axis)
        return Number(number_of(each.slot)) if type(each) is Number else each

    return _renamed(nodes, name_of)


def _renamed(nodes: Sequence[Node], name_of: Callable[[Any], Any]) -> Nodes:
    return tuple(Node(op, tuple(map(name_of, inputs))) for op, inputs in nodes)
