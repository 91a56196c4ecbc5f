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
    """For each axis of `x`. A piece is one span of each."""
    axes: Shape
    """Those that the result still has. Along the others its length counts as 1."""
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
    origins = _origins(problem)
    spans, halos = _spans(problem, shapes, edges)
    sources = [Source(0, tuple(range(rank - len(shapes[0]), rank)), "input")]
    ranks = [len(shape) for shape in shapes]
    side: Side = "input"
    done: list[Node] = []
    names = {ENTRY: ENTRY}

    axes, reshapes = origins[0], any(node.op.stands_alone for node in problem.nodes)

    def used(op: Operation, input: Any) -> Any:
        if type(input) is not Argument:
            return names.get(input, input)
        own = range(ranks[input.slot])
        if input.first_axis is None:
            source = Source(input.slot, tuple(map(op.paired_axes().get, own)), "result")
        else:
            source = Source(input.slot, tuple(axes[input.first_axis + i] for i in own), side)
        if source not in sources:
            sources.append(source)
        return Argument(sources.index(source), input.first_axis)

    for value, (op, inputs) in numbered(problem.nodes):
        own_spans = tuple(spans[axis] for axis in axes)
        if measurement := _spanning(Node(op, inputs), problem.shapes[value.index], own_spans):
            types = problem.real, problem.wide
            yield Stage(tuple(done), tuple(sources), spans, axes, *types, measurement)
            table = [Argument(len(ranks) + index, 0) for index in range(TABLE_ARRAYS)]
            ranks += [rank] * TABLE_ARRAYS
            operands = *table, measurement.given.weight, measurement.given.bias
            for function, operand in zip((*_NORMALIZE, multiply, add), operands, strict=True):
                if operand is not None:
                    done.append(Node(function, (Value(len(done)), used(function, operand))))
        else:
            done.append(Node(op, tuple(used(op, each) for each in inputs)))
        names[value], axes = Value(len(done)), origins[value.index]
        if value in halos:
            side, spans = "result", halos[value]
        if reshapes:
            sizes = dict(zip(axes, problem.shapes[value.index], strict=True))
            spans = _resized(spans, problem.shape, sizes)
    yield Stage(tuple(done), tuple(sources), spans, axes, problem.dtype, problem.wide, None)


def whole_axes(problem: Problem) -> set[int]:
    """Those of `x` that no piece may cut."""
    whole: set[int] = set()
    for (op, inputs), shape, axes in zip(
        problem.nodes, problem.shapes, _origins(problem), strict=False
    ):
        whole.update(axes[axis] for axis in op.whole_axes(shape))
        # Moments and tables have all axes of `x`, so after a Reduce each piece measures alone.
        if len(axes) < len(problem.shape) and (measure := op.measure(shape)):
            by_sample = axes[0] == 0 and 0 not in measure.axes and not NormInputs(*inputs).momentum
            whole.update(axes[by_sample:])
    return whole


def _origins(problem: Problem) -> list[Shape]:
    """For each value, the axes of `x` that its own come from."""
    origins = [tuple(range(len(problem.shape)))]
    for node, shape in zip(problem.nodes, problem.shapes, strict=False):
        origins.append(tuple(origins[-1][axis] for axis in node.op.kept_axes(shape)))
    return origins


def _resized(spans: Spans, shape: Shape, sizes: dict[int, int]) -> Spans:
    """Along an axis that is not cut, a piece leads from all of `x` to all of a later value."""
    return tuple(
        (only._replace(result=Run(0, sizes.get(axis, 1)), reads=(Run(0, shape[axis]),)),)
        if not others
        else (only, *others)
        for axis, (only, *others) in enumerate(spans)
    )


def filter_shapes(node: Node, shapes: Sequence[Shape]) -> list[Shape]:
    """Of the arrays that have axes of their own."""
    arrays = (each for each in node.inputs if type(each) is Argument)
    return [shapes[array.slot] for array in arrays if array.first_axis is None]


def _spans(
    problem: Problem, shapes: Sequence[Shape], edges: Sequence[Sequence[int]]
) -> tuple[Spans, dict[Value, Spans]]:
    """Those of `x`, and of the value that has a halo. What it leaves whole is whole in both."""
    is_empty, whole = any(0 in shape for shape in problem.shapes), whole_axes(problem)
    edges = [() if is_empty or axis in whole else cuts for axis, cuts in enumerate(edges)]
    found = {
        value: node.op.spans(problem.shapes[value.index - 1], edges, *filter_shapes(node, shapes))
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
