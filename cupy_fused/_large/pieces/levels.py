"""What each piece reads and computes at each operation that has a halo or changes the shape.

Cuts go forward from `x`, in proportion. A piece of a later value then goes backward, and gathers
the halos of all operations before it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..._problem.layout import Shape
from ..._problem.operations import NormInputs
from ..._problem.problem import Problem
from ..._problem.spans import Run, Span, Spans, plain_spans
from ..._problem.values import Argument, Node, Operation, Value, leaves, numbered

_REMOVED = (Span(Run(0, 1), (Run(0, 1),)),)


class _Level(NamedTuple):
    op: Operation
    shape: Shape
    arrays: list[Shape]
    axes: Shape
    """Those of `x` that the axes of its value come from."""
    spans: Spans
    """For each axis of `x`."""


def spans_by_value(
    problem: Problem, shapes: Sequence[Shape], edges: Sequence[Sequence[int]]
) -> tuple[Spans, dict[Value, Spans]]:
    """Those of `x`, and from `x` to each level's result. An axis is cut in all of them or none."""
    is_empty, whole = any(0 in shape for shape in problem.shapes), whole_axes(problem)
    edges = [() if is_empty or axis in whole else cuts for axis, cuts in enumerate(edges)]
    levels = _levels(problem, shapes, edges)
    chain, axes = list(levels.values()), range(len(edges))
    found = {
        value: tuple(_through(chain[:count], axis) for axis in axes)
        for count, value in enumerate(levels, 1)
    }
    uncut = {axis for spans in found.values() for axis in axes if len(spans[axis]) <= 1}
    if any(edges[axis] for axis in uncut):
        return spans_by_value(problem, shapes, [() if i in uncut else edges[i] for i in axes])
    return tuple(map(plain_spans, problem.shape, edges)), found


def whole_axes(problem: Problem) -> set[int]:
    """Those of `x` that no piece may cut."""
    whole: set[int] = set()
    reads_out = False
    for node, shape, axes in zip(problem.nodes, problem.shapes, origins(problem), strict=False):
        whole.update(axes[axis] for axis in node.op.whole_axes(shape))
        # Moments and tables have all axes of `x`, so after a Reduce each piece measures alone.
        if len(axes) < len(problem.shape) and (measure := node.op.measure(shape)):
            pools = 0 in measure.axes or NormInputs(*node.inputs).momentum
            whole.update(axes[axes[0] == 0 and not pools :])
        # Only the halos of `x` are kept from being overwritten.
        if reads_out and node.op.stands_alone:
            whole.update(axes[2:])
        reads_out |= any(array.slot == problem.out for array in leaves([node], Argument))
    return whole


def origins(problem: Problem) -> list[Shape]:
    """For each value, the axes of `x` that its own come from."""
    found = [tuple(range(len(problem.shape)))]
    for node, shape in zip(problem.nodes, problem.shapes, strict=False):
        found.append(tuple(found[-1][axis] for axis in node.op.kept_axes(shape)))
    return found


def filter_shapes(node: Node, shapes: Sequence[Shape]) -> list[Shape]:
    """Of the arrays that have axes of their own."""
    arrays = (each for each in node.inputs if type(each) is Argument)
    return [shapes[array.slot] for array in arrays if array.first_axis is None]


def _levels(
    problem: Problem, shapes: Sequence[Shape], edges: Sequence[Sequence[int]]
) -> dict[Value, _Level]:
    levels = {}
    facts = zip(numbered(problem.nodes), problem.shapes, origins(problem), strict=False)
    for (value, node), shape, axes in facts:
        arrays = filter_shapes(node, shapes)
        if own := node.op.spans(shape, [edges[axis] for axis in axes], *arrays):
            by_axis = dict(zip(axes, own, strict=True))
            spans = tuple(by_axis.get(axis, _REMOVED) for axis in range(len(edges)))
            levels[value] = _Level(node.op, shape, arrays, axes, spans)
            edges = [[span.result.first for span in of_axis[1:]] for of_axis in spans]
    return levels


def _through(levels: Sequence[_Level], axis: int) -> tuple[Span, ...]:
    """From `x` to the last level's result. Empty if some piece cannot be computed."""
    *earlier, last = levels
    if not earlier:
        return last.spans[axis]
    spans = []
    for span in last.spans[axis]:
        inner = [span]
        for op, shape, arrays, axes, own in reversed(earlier):
            if len(last.spans[axis]) == 1:
                inner.insert(0, own[axis][0])
                continue
            # A mirrored or wrapped border reads runs from afar, which no earlier piece computes.
            wanted, *others = inner[0].reads
            before = op.span_for(shape, axes.index(axis), wanted, *arrays)
            if others or wanted.step < 0 or before is None:
                return ()
            inner.insert(0, before)
        spans.append(Span(span.result, inner[0].reads, inner=tuple(inner)))
    return tuple(spans)
