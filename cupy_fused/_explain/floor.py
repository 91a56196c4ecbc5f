"""The least work that a call needs, and the least time that this takes."""

from collections.abc import Iterator, Sequence
from math import log2, prod
from typing import NamedTuple

from .._plan import Launch, Plan, Transform
from .._problem.complex_numbers import is_complex_work
from .._problem.filters import Correlation, FilterInputs, Resampling, Separable
from .._problem.layout import COMPLEX_TYPES, ITEM_SIZES, Layout, Shape
from .._problem.operations import Convolution
from .._problem.problem import Problem
from .._runtime import Prepared
from .launches import uses_tensor_cores

# Measured on an H100 80GB HBM3 by `python -m cupy_fused bench`: a copy, and large matrix products.
BYTES_PER_SECOND = 3.02e12
_TENSOR_RATES = {"float32": 407e12, "tf32": 407e12, "float16": 774e12, "bfloat16": 802e12}

# Its 132 multiprocessors start 128 or 64 products with their sums in a cycle, at up to 1.98 GHz.
_PLAIN_RATES = {"float32": 66.9e12, "float64": 33.5e12}

_MEMORY = "memory"


class Floor(NamedTuple):
    bytes: int
    operations: int
    seconds: float
    resource: str

    def __str__(self) -> str:
        return f"{1000 * self.seconds:.3g} ms on an H100, set by {self.resource}"


def floor_of(prepared: Prepared, plan: Plan) -> Floor:
    """The operations count on the units that the plan uses. A backward pass has only its bytes."""
    problem, layouts = prepared.problem, prepared.layouts
    slots = [*prepared.read, *prepared.written]
    memory = _of_bytes(sum(distinct_bytes(layouts[slot]) for slot in slots))
    if not isinstance(problem, Problem):
        return memory
    transforms = [stage for stage in plan.stages if isinstance(stage, Transform)]
    operations = sum(map(_fft_operations, transforms)) or 2 * sum(_products(problem, layouts))
    if any(uses_tensor_cores(each.kernel) for each in plan.stages if isinstance(each, Launch)):
        precision = next((op.precision for op, _ in problem.nodes_of(Convolution)), "float32")
        seconds, units = operations / _TENSOR_RATES[precision], "tensor cores"
    else:
        seconds, units = operations / _PLAIN_RATES[problem.real], f"the {problem.real} units"
    if seconds > memory.seconds:
        return Floor(memory.bytes, operations, seconds, units)
    return memory._replace(operations=operations)


def floor_of_all(calls: Sequence[Floor], moved: int) -> Floor:
    """Of a function that makes these calls, and whose own arrays have so many bytes."""
    memory, seconds = _of_bytes(moved), sum(call.seconds for call in calls)
    if seconds <= memory.seconds:
        return memory
    resource = max(calls, key=lambda call: call.seconds).resource
    return Floor(sum(a.bytes for a in calls), sum(a.operations for a in calls), seconds, resource)


def distinct_bytes(layout: Layout) -> int:
    """A broadcast axis counts once."""
    axes = zip(layout.shape, layout.strides, strict=True)
    return ITEM_SIZES[layout.dtype] * prod(size if step else min(size, 1) for size, step in axes)


def _of_bytes(moved: int) -> Floor:
    return Floor(moved, 0, moved / BYTES_PER_SECOND, _MEMORY)


def _fft_operations(transform: Transform) -> int:
    """By the usual count, which is half as much for real blocks."""
    size = prod(transform.sides)
    is_complex = {transform.source.dtype, transform.target.dtype} <= {*COMPLEX_TYPES}
    return round(transform.source.shape[0] * (5 if is_complex else 2.5) * size * log2(size))


def _products(problem: Problem, layouts: Sequence[Layout]) -> Iterator[int]:
    """Of real numbers, for each convolution and filter."""
    dtypes = [layout.dtype for layout in layouts]
    for at, (op, inputs) in enumerate(problem.nodes):
        if not isinstance(op, Convolution | Separable | Correlation | Resampling):
            continue
        shape, results = problem.shapes[inputs[0].index], prod(op.result_shape)
        parts = 1 + (dtypes[0] in COMPLEX_TYPES or is_complex_work(problem.nodes[:at], dtypes))
        weights = inputs[1] if isinstance(op, Convolution) else FilterInputs(*inputs).weights
        taps = layouts[weights.slot].shape if weights else ()
        weight_parts = 1 + bool(weights and dtypes[weights.slot] in COMPLEX_TYPES)
        match op:
            case Convolution():  # A complex value makes the weight complex too.
                batch, _, *sizes = shape if op.transposed else op.result_shape
                count, weight_parts = batch * prod(sizes) * prod(taps), max(parts, weight_parts)
            case Separable():
                count = results * sum(len(each.taps) for term in op.terms for each in term)
            case Correlation():
                count = results * _terms(op, shape, taps)
            case Resampling():
                count = results * (prod(taps) if weights else len(op.taps or ())) // op.up
        yield count * parts * weight_parts


def _terms(op: Correlation, shape: Shape, taps: Shape) -> int:
    """Of one sum. Constants outside the value need no products of their own."""
    return prod(
        min(taps[axis], size) if mode == "constant" else taps[axis]
        for (axis, _, mode, paired), size in zip(op.sweeps, shape, strict=True)
        if axis is not None and not paired
    )
