"""Pieces cut the value and hold all weights. So where those are larger, the two change places."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from ..._problem.filters import Correlation, FilterInputs
from ..._problem.problem import Problem
from ..._problem.values import Argument, Node
from ..._runtime import Array, view_of


def with_larger_value(problem: Problem, arrays: list[Array]) -> tuple[Problem, list[Array]]:
    """The same result from the arrays given back. The new value comes before all old slots."""
    op, inputs = problem.nodes[0] if problem.nodes else (None, ())
    if not isinstance(op, Correlation):
        return problem, arrays
    given = FilterInputs(*inputs)
    x, weights = arrays[0], arrays[given.weights.slot]
    is_symmetric = (
        not (op.conjugated or op.skips_zeros or given.fill or given.imaginary_fill)
        and all((s.weight_axis, s.mode) == (i, "constant") for i, s in enumerate(op.sweeps))
        and len(x.shape) == len(weights.shape)
    )
    on_host = x.device is None and weights.device is None
    if not (is_symmetric and on_host and prod(weights.shape) > prod(x.shape)) or problem.out == 0:
        return problem, arrays

    backwards = (slice(None, None, 1 if op.flipped or s.paired else -1) for s in op.sweeps)
    value = replace(view_of("in2", weights.as_numpy()[tuple(backwards)]), dtype=weights.dtype)
    sweeps = tuple(
        sweep if sweep.paired else sweep._replace(before=sweep.before + size - taps)
        for sweep, size, taps in zip(op.sweeps, x.shape, weights.shape, strict=True)
    )
    first = Node(
        replace(op, sweeps=sweeps, flipped=True), given._replace(weights=Argument(1, None))
    )
    others = (Node(each.op, _shifted(each.inputs)) for each in problem.nodes[1:])
    swapped = replace(problem, shape=weights.shape, nodes=(first, *others), out=problem.out + 1)
    return swapped, [value, *arrays]


def _shifted(inputs: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(replace(a, slot=a.slot + 1) if type(a) is Argument else a for a in inputs)
