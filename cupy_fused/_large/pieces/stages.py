"""Turns a problem into stages, in each of which the pieces are independent.

A norm whose statistics span pieces ends a stage, which only measures. The next stage starts again
from `x`, and applies that norm as pointwise operations. So no intermediate value is ever kept.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeGuard

from ..._problem.functions import add, multiply
from ..._problem.layout import Shape
from ..._problem.operations import NormInputs
from ..._problem.problem import Problem
from ..._problem.spans import Run, Span, Spans
from ..._problem.values import ENTRY, Argument, Node, Nodes, Operation, Value, numbered
from .levels import origins, spans_by_value

Reads = tuple[tuple[Run, ...], ...]

# The functions by which a table's arrays apply a measured norm; see moments.coefficients.
_NORMALIZE = (multiply, add, add, multiply)
TABLE_ARRAYS = len(_NORMALIZE)


class Source(NamedTuple):
    """An array that a stage reads. Each measurement adds its table's after those of the call."""

    slot: int
    axes: tuple[int | None, ...]
    """For each of its axes, the value's along which it is cut. None for a filter's own."""
    level: int
    """It is cut as the value that so many operations with halos have led to."""

    def runs(self, span: Span) -> tuple[Run, ...]:
        return (span.through(self.level - 1).result,) if self.level else span.reads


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
    """For each axis of `x`. A piece is one span of each."""
    axes: Shape
    """Those that the result still has. Along the others its length counts as 1."""
    levels: tuple[tuple[int, Shape], ...]
    """The place of each node with a halo, and the axes of `x` that its value still has."""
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
        own = {
            place: [spans[axis].through(level) for axis in axes]
            for level, (place, axes) in enumerate(self.levels)
        }
        nodes = tuple(
            Node(op.for_piece(whole, own.get(place, spans)), inputs)
            for place, (op, inputs) in enumerate(self.nodes)
        )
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
    value_axes = origins(problem)
    spans, halos = spans_by_value(problem, shapes, edges)
    sources = [Source(0, tuple(range(rank - len(shapes[0]), rank)), 0)]
    ranks = [len(shape) for shape in shapes]
    levels: tuple[tuple[int, Shape], ...] = ()
    done: list[Node] = []
    names = {ENTRY: ENTRY}

    axes = value_axes[0]

    def used(op: Operation, input: Any) -> Any:
        if type(input) is not Argument:
            return names.get(input, input)
        own = range(ranks[input.slot])
        if input.first_axis is None:
            source = Source(input.slot, tuple(map(op.paired_axes().get, own)), len(levels) + 1)
        else:
            source = Source(input.slot, tuple(axes[input.first_axis + i] for i in own), len(levels))
        if source not in sources:
            sources.append(source)
        return Argument(sources.index(source), input.first_axis)

    for value, (op, inputs) in numbered(problem.nodes):
        own_spans = tuple(spans[axis] for axis in axes)
        if measurement := _spanning(Node(op, inputs), problem.shapes[value.index], own_spans):
            types = problem.real, problem.wide
            yield Stage(tuple(done), tuple(sources), spans, axes, levels, *types, measurement)
            table = [Argument(len(ranks) + index, 0) for index in range(TABLE_ARRAYS)]
            ranks += [rank] * TABLE_ARRAYS
            operands = *table, measurement.given.weight, measurement.given.bias
            for function, operand in zip((*_NORMALIZE, multiply, add), operands, strict=True):
                if operand is not None:
                    done.append(Node(function, (Value(len(done)), used(function, operand))))
        else:
            done.append(Node(op, tuple(used(op, each) for each in inputs)))
        if value in halos:
            levels, spans = (*levels, (len(done) - 1, axes)), halos[value]
        names[value], axes = Value(len(done)), value_axes[value.index]
    yield Stage(tuple(done), tuple(sources), spans, axes, levels, problem.dtype, problem.wide, None)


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
