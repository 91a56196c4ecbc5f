"""Puts a filter and its steps into a call's graph."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..._problem.filters import Filter, Separable
from ..._problem.layout import COMPLEX_TYPES, WIDE_TYPES, Shape, dense_strides, is_integer_type
from ..._problem.precision import is_beyond_float32
from ..._problem.values import Argument
from ...steps import BatchNorm, GroupNorm, InstanceNorm, ShapeStep, Steps
from ..arguments import Role
from ..checks import Checker
from ..tracing import listed
from .results import Output, promoted


class Weights(NamedTuple):
    argument: Argument
    shape: Shape
    dtype: str


def add_weights(checker: Checker, name: str, given: Any) -> Weights:
    """`given` is from `as_weights`."""
    has_axes = not isinstance(given, tuple | list)
    checker.arguments.takes_complex = True
    slot = checker.arguments.add(name, given if has_axes else given[0], Role.PARAMETER).slot
    array = checker.arguments.arrays[slot]
    return Weights(Argument(slot, None), array.shape if has_axes else (), array.dtype)


def lower(
    checker: Checker,
    pre: Steps,
    post: Steps,
    op: Filter,
    dtype: str,
    fill: complex = 0.0,
    weights: Weights | None = None,
    taps: Iterable[float] = (),
    output: Output = None,
    float32_is_enough: bool = False,
) -> Shape:
    """Returns the strides of a new result. `float32_is_enough` is for one of an integer type."""
    checker.filters = checker.arguments.takes_complex = True
    checker.expect_any_rank()
    _pointwise(checker, "pre", pre)
    parts = [checker.number(part) if part else 0.0 for part in (fill.real, fill.imag)]
    checker.then(op, *parts, weights and weights.argument)
    checker.shape, place = op.result_shape, len(checker.nodes) - 1
    _pointwise(checker, "post", post)

    if checker.is_complex and dtype not in COMPLEX_TYPES:  # A step has made it so.
        if output is not None:
            raise RuntimeError(f"output must have a complex type, as a step has; got {dtype}")
        dtype = promoted(dtype, "complex64")
        if isinstance(op, Separable):
            checker.nodes[place] = checker.nodes[place]._replace(op=replace(op, rounding=None))
    checker.result_type = dtype
    checker.wide |= dtype in WIDE_TYPES or (is_integer_type(dtype) and not float32_is_enough)
    sizes = abs(np.fromiter(taps, float))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    extremes = float(sizes.min(initial=1)), float(sizes.max(initial=1))
    checker.wide |= any(map(is_beyond_float32, (fill.real, fill.imag, *extremes)))
    return dense_strides(op.result_shape) if checker.x.shape else ()


def _pointwise(checker: Checker, where: str, steps: Steps) -> None:
    for step in listed(steps):
        if isinstance(step, BatchNorm | GroupNorm | InstanceNorm | ShapeStep):
            raise TypeError(
                f"a filter's {where} takes only steps that work on single elements; "
                f"pass {type(step).__name__} to cupy_fused.apply"
            )
    checker.steps(where, steps)
