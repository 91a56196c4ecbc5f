"""Turns a problem into stages, in each of which the pieces are independent.

A norm whose statistics span pieces ends a stage, which only measures. The next stage starts again
from `x`, and applies that norm as pointwise operations. So no intermediate value is ever kept.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeGuard

from ..._problem.functions import add, multiply
from ..._problem.layout import Shape
from ..._problem.operations import NormInputs
from ..._problem.problem import Problem
from ..._problem.spans import Run, Span, Spans, plain_spans
from ..._problem.values import ENTRY, Argument, Node, Nodes, Operation, Value, numbered

Side = Literal["input", "result"]
Reads = tuple[tuple[Run, ...], ...]

# The functions by which a table's arrays apply a measured norm; see moments.coefficients.
_NORMALIZE = (multiply, add, add, multiply)
TABLE_ARRAYS = len(_NORMALIZE)


class Source(NamedTuple):
    """An array that a stage reads. Each measurement adds its table's after those of the call."""

    slot: int
    axes: tuple[int | None, ...]
    """For each of its axes, the value's along which it is cut. None for a filter's own."""
    side: Side
    """Whether it is cut as the convolution's input or as its result."""

    def runs(self, span: Span) -> tuple[Run, ...]:
        return span.reads if self.side == "input" else (span.result,)


class Measurement(NamedTuple):
    axes: Shape
    group_channels: int
    """How many neighbouring channels share their statistics."""
    centred: bool
    given: NormInputs
    """Its slots are those of the call."""


@dataclass(frozen=True)
class Stage:
    nodes: Nodes
    """Their slots count `sources`."""
    sources: tuple[Source, ...]
    spans: Spans
    """For each axis. A piece is one span of each."""
    dtype: str
    wide: bool
    measurement: Measurement | None
    """To take of the result, unless this is the last stage."""

    def cuts(self, axis: int | None, size: int) -> TypeGuard[int]:
        """Whether pieces read different parts of a source that has this size along the axis."""
        return axis is not None and size > 1 and len(self.spans[axis]) > 1

    def reads(self, source: Source, shape: Shape, piece: Sequence[int]) -> Reads:
        """What a piece reads of each axis of a source."""
        return tuple(
            source.runs(self.spans[axis][piece[axis]]) if self.cuts(axis, size) else (Run(0, size),)
            for axis, size in zip(source.axes, shape, strict=True)
        )

    def chunks(self) -> list[Shape]:
        """The lengths of the pieces' results, or of their moments, along each axis."""
        measured = self.measurement.axes if self.measurement else ()
        return [
            tuple(1 if axis in measured else span.result.length for span in spans)
            for axis, spans in enumerate(self.spans)
        ]

    def spans_of(self, piece: Sequence[int]) -> list[Span]:
        return [of_axis[index] for of_axis, index in zip(self.spans, piece, strict=True)]

    def problem(self, piece: Sequence[int]) -> Problem:
        spans = self.spans_of(piece)
        whole = tuple(_length(of_axis) for of_axis in self.spans)
        nodes = tuple(Node(op.for_piece(whole, spans), inputs) for op, inputs in self.nodes)
        shape = tuple(span.input_length for span in spans)
        return Problem(shape, nodes, self.dtype, len(self.sources), self.wide)

    def only(self, piece: Sequence[int]) -> "Stage":
        """With this as its one piece, so that its size does not depend on how many there are."""
        spans = tuple((span,) for span in self.spans_of(piece))
        return replace(self, nodes=self.problem(piece).nodes, spans=spans)


def stages_of(
    problem: Problem, shapes: Sequence[Shape], edges: Sequence[Sequence[int]]
) -> Iterator[Stage]:
    """`shapes` are those of the call's slots, and `edges` cut each axis of `problem.shape`."""
    rank = len(problem.shape)
    spans, halos = _spans(problem, shapes, edges)
    sources = [Source(0, tuple(range(rank - len(shapes[0]), rank)), "input")]
    ranks = [len(shape) for shape in shapes]
    side: Side = "input"
    done: list[Node] = []
    names = {ENTRY: ENTRY}

    def used(op: Operation, input: Any) -> Any:
        if type(input) is not Argument:
            return names.get(input, input)
        own = range(ranks[input.slot])
        if input.first_axis is None:
            source = Source(input.slot, tuple(map(op.paired_axes().get, own)), "result")
        else:
            source = Source(input.slot, tuple(input.first_axis + axis for axis in own), side)
        if source not in sources:
            sources.append(source)
        return Argument(sources.index(source), input.first_axis)

    for value, (op, inputs) in numbered(problem.nodes):
        if measurement := _spanning(Node(op, inputs), problem.shapes[value.index], spans):
            yield Stage(tuple(done), tuple(sources), spans, problem.real, problem.wide, measurement)
            table = [Argument(len(ranks) + index, 0) for index in range(TABLE_ARRAYS)]
            ranks += [rank] * TABLE_ARRAYS
            operands = *table, measurement.given.weight, measurement.given.bias
            for function, operand in zip((*_NORMALIZE, multiply, add), operands, strict=True):
                if operand is not None:
                    done.append(Node(function, (Value(len(done)), used(function, operand))))
        else:
            done.append(Node(op, tuple(used(op, each) for each in inputs)))
        names[value] = Value(len(done))
        if value in halos:
            side, spans = "result", halos[value]
    yield Stage(tuple(done), tuple(sources), spans, problem.dtype, problem.wide, None)


def filter_shapes(node: Node, shapes: Sequence[Shape]) -> list[Shape]:
    """Of the arrays that have axes of their own."""
    arrays = (each for each in node.inputs if type(each) is Argument)
    return [shapes[array.slot] for array in arrays if array.first_axis is None]


def _spans(
    problem: Problem, shapes: Sequence[Shape], edges: Sequence[Sequence[int]]
) -> tuple[Spans, dict[Value, Spans]]:
    """Those of `x`, and of the value that has a halo. What it leaves whole is whole in both."""
    if 0 in problem.shape or 0 in problem.result_shape:
        edges = [()] * len(edges)
    found = {
        value: node.op.spans(problem.shape, edges, *filter_shapes(node, shapes))
        for value, node in numbered(problem.nodes)
    }
    halos = {value: spans for value, spans in found.items() if spans}
    plain = (
        plain_spans(size, () if any(len(spans[axis]) == 1 for spans in halos.values()) else cuts)
        for axis, (size, cuts) in enumerate(zip(problem.shape, edges, strict=True))
    )
    return tuple(plain), halos


def _spanning(node: Node, shape: Shape, spans: Spans) -> Measurement | None:
    """None unless the node is a norm that its pieces cannot each compute."""
    measure = node.op.measure(shape)
    if measure is None or all(len(of_axis) == 1 for of_axis in spans):
        return None
    given, channels = NormInputs(*node.inputs), measure.group_channels or 1
    cuts_groups = channels > 1 and any(span.result.first % channels for span in spans[1])
    if given.momentum or cuts_groups or any(len(spans[axis]) > 1 for axis in measure.axes):
        return Measurement(measure.axes, channels, measure.centred, given)
    return None


def _length(spans: Sequence[Span]) -> int:
    first, last = spans[0].result, spans[-1].result
    return last.first + last.length - first.first
