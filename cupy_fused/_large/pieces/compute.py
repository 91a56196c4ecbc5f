"""Computes or measures one piece of a stage, given its parts of the stage's sources."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from ... import _runtime
from ..._problem.functions import add, multiply
from ..._problem.layout import Layout, axis_order, dense_strides, in_bytes, is_channels_last
from ..._problem.operations import ChannelNorm, NormInputs
from ..._problem.operations.scaling import unit_for
from ..._problem.problem import Problem
from ..._problem.values import ENTRY, Argument, Node, Number, Value
from ..._runtime import Array, view_of
from . import moments
from .stages import Measurement, Stage

Runner = Callable[[_runtime.Prepared, _runtime.Given], Any]


def compute_piece(
    stage: Stage,
    scalars: Sequence[float],
    piece: Sequence[int],
    arrays: Sequence[Array],
    out: Array | None = None,
    runner: Runner | None = None,
) -> Any:
    """Fills `out`, which has all axes of `x`, or returns a new array like the first."""
    problem = stage.problem(piece)
    if out is not None:
        shape, strides = (tuple(of[i] for i in stage.axes) for of in (out.shape, out.strides))
        return _run(problem, scalars, [*arrays, replace(out, shape=shape, strides=strides)])
    shape, x = problem.result_shape, arrays[0]
    strides = (0,) * (len(problem.shape) - len(x.shape)) + x.strides
    channels_last = len(shape) == len(strides) and is_channels_last(problem.shape, strides)
    order = axis_order(len(shape), channels_last)
    layout = Layout(shape, dense_strides(shape, order), stage.dtype)
    return _run(problem, scalars, arrays, layout, runner=runner)


def measure_piece(
    stage: Stage, scalars: Sequence[float], piece: Sequence[int], arrays: Sequence[Array]
) -> np.ndarray:
    """The moments of its result."""
    assert stage.measurement is not None
    problem = stage.problem(piece)
    shape, value = problem.result_shape, arrays[0]
    # NumPy computes the later stages in float64, so it must not measure rounded values.
    dtype = "float64" if value.device is None else stage.dtype
    layout = Layout(shape, dense_strides(shape), dtype)
    if problem.nodes or value.layout()[:3] != layout[:3]:
        problem = replace(problem, dtype=dtype)
        value = view_of("a piece", _run(problem, scalars, arrays, layout))
    if value.device is None:
        return moments.measure(value.as_numpy(), stage.measurement)
    return _measure_on_device(value, stage.measurement)


def blend(running: Array, measured: np.ndarray, momentum: float) -> None:
    """Moves running statistics, wherever they are, toward measured ones."""
    steps = Node(multiply, (ENTRY, Number(0))), Node(add, (Value(1), Argument(1, 0)))
    problem = Problem(running.shape, steps, running.dtype, 0, wide=True)
    _run(problem, [1 - momentum], [running, view_of("statistics", momentum * measured)])


@np.errstate(all="ignore")
def _measure_on_device(value: Array, measurement: Measurement) -> np.ndarray:
    """A batch norm with a momentum of 1 hands back what it measured, but rounds the mean, and its
    variance may leave the range.

    So a second one measures the distances from that mean, in a fitting unit. `value` is contiguous.
    """
    sizes = tuple(1 if axis in measurement.axes else n for axis, n in enumerate(value.shape))
    sets, count = prod(sizes), prod(value.shape[axis] for axis in measurement.axes)
    samples = value.shape[0] if 0 in measurement.axes and sets > 1 else 1
    shape = samples, sets, count // samples
    layout = Layout(shape, dense_strides(shape), value.dtype)
    folded = replace(value, shape=shape, strides=in_bytes(layout.strides, value.dtype))
    unit_of, less_centre, *running = (Argument(slot, 1) for slot in range(1, 5))
    steps = Node(multiply, (ENTRY, unit_of)), Node(add, (Value(1), less_centre))
    given = NormInputs(Value(2), None, None, Number(0), running[0], running[1], Number(0))
    norm = Node(ChannelNorm("batch", sets), given)
    problem = Problem(shape, (*steps, norm), value.dtype, 5, wide=True)

    def around(centre: np.ndarray, unit: np.ndarray) -> np.ndarray:
        found = np.zeros((2, sets))
        operands = [view_of("statistics", each) for each in (unit, -centre, *found)]
        _run(problem, [1.0], [folded, *operands], layout, updated=(3, 4))
        return found

    mean, variance = around(np.zeros(sets), np.ones(sets))
    unit = unit_for(np.fmax(abs(mean), np.sqrt(variance)))
    pivot = mean * unit
    offset, variance = around(pivot, unit)
    squares = variance * (count - 1) if count > 1 else 0 * offset
    if not measurement.centred:
        squares += count * (pivot + offset) ** 2
        pivot = offset = np.zeros(sets)
    return np.stack([np.full(sets, count), unit, pivot, offset, squares], -1).reshape(*sizes, -1)


def _run(
    problem: Problem,
    scalars: Sequence[float],
    arrays: Sequence[Array],
    result: Layout | None = None,
    updated: Sequence[int] = (),
    runner: Runner | None = None,
) -> Any:
    prepared = _runtime.Prepared(
        problem,
        scalars,
        slots=range(len(arrays)),
        forms=arrays,
        read=set(range(len(arrays))),
        written={problem.out, *updated},
        result=result,
    )
    return (runner or _runtime.compute)(prepared, _runtime.Given(arrays))
