"""Keeps offsets within 32 bits where it can, by running a large batch in pieces.

64-bit offsets cost the tiled convolution a quarter of its speed, mostly in registers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from .._problem.layout import Layout
from .._problem.operations import Convolution
from .._problem.problem import Problem
from .._problem.values import Argument, Node, leaves
from .launch import ceil_div

# The margin covers threads that start past an array's end.
LARGEST_INT_OFFSET = 2**31 - 2**26

# In a longer launch the blocks drift apart, and neighbouring tiles stop meeting in L2.
_LONGEST_CONVOLUTION = 9 * 2**26


class Piece(NamedTuple):
    problem: Problem
    first_sample: int


def index_and_pieces(problem: Problem, layouts: Sequence[Layout]) -> tuple[str, list[Piece]]:
    convolves = any(problem.nodes_of(Convolution))
    limits = [_LONGEST_CONVOLUTION] * convolves + [LARGEST_INT_OFFSET]
    for limit in limits:
        if pieces := _pieces(problem, layouts, min(limit, LARGEST_INT_OFFSET)):
            return "int", pieces
    return "long long", [Piece(problem, 0)]


def gradient_index(problem: Problem, layouts: Sequence[Layout]) -> str:
    """Gradients sum over the batch, and so run whole."""
    fits = max(_extents(problem, layouts)) <= LARGEST_INT_OFFSET
    return "int" if fits else "long long"


def _pieces(problem: Problem, layouts: Sequence[Layout], limit: int) -> list[Piece]:
    if max(_extents(problem, layouts), default=0) <= limit:
        return [Piece(problem, 0)]
    if not _samples_are_independent(problem):
        return []

    batch, count = problem.shape[0], 1
    sliced = _sliced_slots(problem, layouts)
    while count < batch:
        count += max(1, count // 4)
        size = ceil_div(batch, count)
        smaller = [
            layout._replace(shape=(size, *layout.shape[1:])) if slot in sliced else layout
            for slot, layout in enumerate(layouts)
        ]
        if max(_extents(_with_batch(problem, size), smaller)) <= limit:
            return [
                Piece(_with_batch(problem, min(size, batch - first)), first)
                for first in range(0, batch, size)
            ]
    return []


def _extents(problem: Problem, layouts: Sequence[Layout]) -> Iterator[int]:
    for shape, strides, *_ in layouts:
        yield prod(shape)
        yield sum((size - 1) * abs(step) for size, step in zip(shape, strides, strict=True))
    yield from map(prod, problem.shapes)
    for op, node in problem.nodes_of(Convolution):
        # Mirrored padding has a period of twice the axis.
        sizes = zip(problem.shapes[node.inputs[0].index][2:], op.padding, strict=True)
        yield from (2 * size + sum(pair) for size, pair in sizes)
        # The taps of a transposed layer span its result with the padding.
        yield from (a + sum(pair) for a, pair in zip(op.result_shape[2:], op.padding, strict=True))


def _samples_are_independent(problem: Problem) -> bool:
    for (op, _), shape in zip(problem.nodes, problem.shapes, strict=False):
        measure = op.measure(shape)
        if 0 in (measure.axes if measure else op.whole_axes(shape)):
            return False
    return not problem.updated_slots()


def _sliced_slots(problem: Problem, layouts: Sequence[Layout]) -> set[int]:
    """The arrays whose first axis is the batch in every use."""
    sliced = {0, problem.out, *(slot for _, slot in problem.kept)}
    others: set[int] = set()
    for array in leaves(problem.nodes, Argument):
        along_batch = array.first_axis == 0 and layouts[array.slot].shape[0] > 1
        (sliced if along_batch else others).add(array.slot)
    return sliced - others


def _with_batch(problem: Problem, size: int) -> Problem:
    def resized(node: Node) -> Node:
        if not isinstance(op := node.op, Convolution):
            return node
        return node._replace(op=replace(op, result_shape=(size, *op.result_shape[1:])))

    return replace(
        problem, shape=(size, *problem.shape[1:]), nodes=tuple(map(resized, problem.nodes))
    )
