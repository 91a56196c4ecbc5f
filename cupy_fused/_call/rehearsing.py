"""What a checked call does while its thread rehearses: see `_runtime/rehearsal.py`."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from .._large.streaming.rehearsed import rehearse_pieces
from .._problem.filters import Filter
from .._problem.layout import Shape
from .._problem.problem import Problem
from .._problem.values import Argument, leaves
from .._runtime import Array, Given, Prepared, overlap
from .._runtime.rehearsal import Rehearsal
from .checks import Checker
from .signature import Signature

Check = Callable[[Any, Sequence[Any], Checker], Prepared]
"""Takes `out` and the describer's arguments."""


def enlist(rehearsal: Rehearsal, prepared: Prepared, given: Given) -> None:
    if not rehearse_pieces(prepared, given):
        rehearsal.calls.append(prepared)


def enlist_batches(
    rehearsal: Rehearsal, prepared: Prepared, own: Signature, check: Check, given: Sequence[Any]
) -> None:
    """Each is checked on views of the call's own memory, which may reach beyond it."""
    x, out, *arguments = given
    problem, signature = prepared.problem, copy(own)
    assert isinstance(problem, Problem)
    filters = any(isinstance(node.op, Filter) for node in problem.nodes)
    try:
        prepared.check_overlap(signature)
    except overlap.OverlapError:
        if not filters:
            raise
        out = None  # It computes a new array then.
    views = [*map(signature.array, range(len(signature.sources)))]
    batched = {views[prepared.slots[slot]].identity() for slot in _batched_slots(prepared, problem)}
    if rehearsal.batch_sizes is not None and not views[0].shape:
        raise ValueError("batch_sizes are sizes of the first axis of x, which has no axes")
    sizes: Sequence[int | None] = rehearsal.batch_sizes or (None,)
    for size in sizes:
        if size is not None:
            signature.arrays = [_at(a, size) if a.identity() in batched else a for a in views]
            if filters and given[1] is not None:  # Its describer is told the form of `output`.
                dtype, shape = arguments[2]
                arguments[2] = dtype, (size, *shape[1:])
        try:
            call = check(out, arguments, Checker(signature, x))
            if call.recorded and not filters:
                call = call.library.as_recorded(call, signature)
            enlist(rehearsal, call, signature)
        except ValueError as error:
            raise ValueError(f"with a batch of {size} along the first axis: {error}") from None


def _batched_slots(prepared: Prepared, problem: Problem) -> list[int]:
    """Beside a batch of one, an operand counts as batched unless it is repeated elsewhere too."""
    shapes = [each.shape for each in prepared.forms]
    operands = leaves([node for node in problem.nodes if node.op.pointwise], Argument)
    slots = [each.slot for each in operands if each.first_axis == 0]
    slots += [problem.out] * (prepared.result is None)
    matching = [slot for slot in slots if shapes[slot][:1] == shapes[0][:1]]
    if shapes[0][:1] == (1,):
        matching = [slot for slot in matching if slot == problem.out or 1 not in shapes[slot][1:]]
    return [0, *matching]


def _at(array: Array, size: int) -> Array:
    strides = strides_at(array.shape, array.strides, size)
    return replace(array, shape=(size, *array.shape[1:]), strides=strides)


def strides_at(shape: Shape, strides: Shape, size: int) -> Shape:
    """Of an array that lies in the same way, but has this size along its first axis."""
    first, *others = strides
    if shape[0] > 1:
        slower = (
            each // shape[0] * size if abs(each) > abs(first) > 0 else each for each in others
        )
        return first, *slower
    spans = (length * abs(each) for length, each in zip(shape[1:], others, strict=True))
    return max(spans, default=first) or first, *others
