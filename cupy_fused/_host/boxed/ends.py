"""What goes into a problem's filter and what becomes of its sums, a box at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from ..._problem.filters import Filter, FilterInputs
from ..._problem.filters.sums.views import Box, boxes
from ..._problem.layout import Shape, resized
from ..._problem.problem import Problem
from ..._problem.spans import Run
from ..._problem.values import ENTRY, Argument, Node, Value, leaves, numbered
from ..memory import Memory, storable, widened

watcher: ContextVar[Callable[[Sequence[Any]], Iterable[Any]]] = ContextVar("watcher", default=iter)
"""Gives back the parts of a long task one by one, and so can show its progress."""

Read = Callable[[Box], np.ndarray]
"""Its result may have any type, and must not be changed."""


class Ends:
    def __init__(self, problem: Problem, memory: Memory, out: np.ndarray) -> None:
        nodes = list(numbered(problem.nodes))
        at = next(at for at, node in enumerate(problem.nodes) if isinstance(node.op, Filter))
        self.problem, self.memory, self.out = problem, memory, out
        self.pre, self.post = nodes[:at], nodes[at + 1 :]
        self.op, self.given = problem.nodes[at].op, FilterInputs(*problem.nodes[at].inputs)
        self.fill = memory[self.given.fill], memory[self.given.imaginary_fill]

    def read(self, index: Any) -> np.ndarray:
        """A part of what `pre` makes."""
        shape = self.problem.shape
        return self._through(self.pre, self.memory.part(ENTRY, shape, index), shape, index)

    def write(self, box: Box, sums: np.ndarray) -> None:
        value = self._through(self.post, sums, self.out.shape, box)
        self.out[box] = storable(value, self.problem.dtype)

    def read_slots(self) -> set[int]:
        """Of the arrays that are read up to the sums."""
        nodes = self.problem.nodes[: len(self.pre) + 1]
        return {0, *(array.slot for array in leaves(nodes, Argument))}

    def _through(
        self, steps: list[tuple[Value, Node]], value: np.ndarray, shape: Shape, index: Any
    ) -> np.ndarray:
        """Applies pointwise steps to a part of a value that has this shape."""
        if not steps:
            return value
        memory = self.memory
        values = {Value(steps[0][0].index - 1): widened(value)}
        last_uses = {each: name for name, node in steps for each in node.inputs}

        def given(leaf: Any) -> Any:
            if type(leaf) is Argument:
                return widened(memory.part(leaf, shape, index))
            return values[leaf] if type(leaf) is Value else memory[leaf]

        for name, node in steps:
            memory.expect(node, shape)
            value = values[name] = widened(node.op.compute(*map(given, node.inputs)))
            values = {each: kept for each, kept in values.items() if last_uses.get(each) != name}
        return value


def filter_of(problem: Problem, shapes: Sequence[Shape]) -> tuple[Filter | None, list[Shape]]:
    """With the shape of its weights, if it has any. None also where there is nothing to sum."""
    for op, node in problem.nodes_of(Filter):  # type: ignore[type-abstract]
        weights = FilterInputs(*node.inputs).weights
        if 0 not in problem.shape and 0 not in op.result_shape:
            return op, [shapes[weights.slot]] if weights else []
    return None, []


def post_slots(problem: Problem) -> set[int]:
    at = next(at for at, node in enumerate(problem.nodes) if isinstance(node.op, Filter))
    return {array.slot for array in leaves(problem.nodes[at + 1 :], Argument)}


def joined(read: Read, box: Box, axis: int, runs: Sequence[Run]) -> np.ndarray:
    """The box, but with these runs end to end along the axis."""
    parts = [read(moved(box, axis, run.as_slice)) for run in runs]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def moved(box: Box, axis: int, run: slice) -> Box:
    return (*box[:axis], run, *box[axis + 1 :])


def runs_of(start: int, stop: int, longest: int) -> Iterator[slice]:
    return (slice(first, min(first + longest, stop)) for first in range(start, stop, longest))


def sides_of(box: Box) -> Shape:
    return tuple(run.stop - run.start for run in box)


def whole_lines(shape: Shape, axis: int, lines: int) -> list[Box]:
    """Boxes that cover the shape. Each has under twice so many lines, or just one."""
    whole = slice(0, shape[axis])
    return [moved(box, axis, whole) for box in boxes(resized(shape, axis, 1), lines)]
