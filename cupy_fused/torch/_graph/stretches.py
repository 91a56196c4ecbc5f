"""The operations of a series that records gradients, cut where its backward pass wants them.

The way back cuts after each convolution, where the way forward cuts before. Then the kernel that
makes a value's gradient knows the steps that led to the value, and can go back through those too.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from ..._plan.backward.keeping import is_bias, needs_value, only_adds, summed_type
from ..._problem.gradients import added_bias, receives
from ..._problem.kept import Kept
from ..._problem.operations import Convolution
from ..._problem.problem import Problem
from ..._problem.values import ENTRY, Argument, Node, Nodes, Value, moved, part_of, sections


class Stretch(NamedTuple):
    """Its slots count the uses of tensors in the whole series, and its numbers likewise."""

    problem: Problem
    x: int
    """The slot of its first value."""
    end: int
    """The value that it makes. A convolution's own result has a negative index."""

    @property
    def convolution(self) -> int | None:
        """The index of that node."""
        ops = (type(node.op) for node in self.problem.nodes)
        return next((at for at, kind in enumerate(ops) if kind is Convolution), None)

    @property
    def is_plain(self) -> bool:
        """Whether it convolves, and keeps the shape otherwise."""
        alone = any(node.op.stands_alone for node in self.problem.nodes)
        return self.convolution is not None and not alone

    @property
    def tail(self) -> list[Nodes]:
        """The sections after the convolution."""
        assert self.convolution is not None
        nodes = self.problem.nodes
        return sections(part_of(nodes, self.convolution + 1, len(nodes)))

    @property
    def sums_type(self) -> str:
        ((op, _),) = self.problem.nodes_of(Convolution)
        return summed_type(self.problem, op)

    def bias(self) -> Argument | None:
        return next((part[0].inputs[1] for part in takewhile(is_bias, self.tail)), None)

    def only_adds(self) -> bool:
        """Whether the convolution's result has the gradient of its end."""
        return all(map(only_adds, self.tail)) and self.sums_type == self.problem.dtype

    def sums(self) -> int | None:
        """The slot of the convolution's result with its bias, if that is kept."""
        found = (a for kept, a in self.problem.kept if kept.follows_result and not kept.is_table)
        return next(found, None)

    def last_norm(self) -> tuple[int, Kept, int] | None:
        """If it ends with a norm of that result: the result's slot, the table, and its slot."""
        end = len(self.problem.nodes)
        kept = {each.value: (each, slot) for each, slot in self.problem.kept}
        if not (end in kept and kept[end][0].is_table and end - 1 in kept):
            return None
        return (kept[end - 1][1], *kept[end]) if kept[end - 1][1] == self.sums() else None

    def keeping(self, kept: Kept, slot: int) -> "Stretch":
        return self._replace(problem=replace(self.problem, kept=(*self.problem.kept, (kept, slot))))

    def may_cut(self, wanted: Container[int]) -> bool:
        return bool(self.tail) and (
            self.sums() is not None or not any(needs_value(part, wanted) for part in self.tail)
        )

    def cut(self, end: int, x: int) -> tuple["Stretch", "Stretch"]:
        """After the convolution, whose result becomes the value `end`, and is in slot `x`."""
        assert self.convolution is not None
        problem, at = self.problem, self.convolution + 1
        earlier = tuple(pair for pair in problem.kept if pair[0].value < at)
        later = tuple(pair for pair in problem.kept if pair[0].value > at and pair[0].is_table)
        nodes = part_of(problem.nodes, at, len(problem.nodes))
        if bias := self.bias():
            nodes = (Node(added_bias, (ENTRY, bias)), *nodes[1:])
        head = replace(problem, nodes=problem.nodes[:at], dtype=self.sums_type, kept=earlier)
        tail = replace(problem, shape=problem.result_shape, nodes=nodes, kept=_moved(later, -at))
        return Stretch(head, self.x, end), Stretch(tail, x, self.end)

    def after(self, start: Nodes, terms: Sequence[int]) -> "Stretch":
        """`start` comes first, and the gradients in these slots reach the value that it makes."""
        count = len(start) + len(terms)
        arrivals = (
            Node(receives, (Value(at), Argument(slot, None)))
            for at, slot in enumerate(terms, len(start))
        )
        nodes = (*start, *arrivals, *moved(self.problem.nodes, count))
        kept = _moved(self.problem.kept, count)
        return self._replace(problem=replace(self.problem, nodes=nodes, kept=kept))

    def joined(self, tail: "Stretch", terms: Sequence[int]) -> "Stretch":
        """It starts with its convolution, and `tail` makes its `x`."""
        own = self.after(tail.problem.nodes, terms)
        assert own.convolution is not None
        x = Kept(own.convolution, "elements", False, tail.problem.dtype), self.x
        kept = *tail.problem.kept, x, *own.problem.kept
        return Stretch(replace(own.problem, kept=kept), tail.x, self.end)


def _moved(kept: Sequence[tuple[Kept, int]], by: int) -> tuple[tuple[Kept, int], ...]:
    return tuple((each._replace(value=each.value + by), slot) for each, slot in kept)
