"""The filters of `ndimage` that are given their weights."""

from collections.abc import Sequence
from typing import Any

from ..._problem.filters import Correlation, Sweep
from ..._problem.layout import COMPLEX_TYPES, Shape
from ...steps import Steps
from ..checks import Checker
from .lowering import Weights, add_weights, lower
from .results import Output, image_type
from .settings import axis_index, border, chosen_axes, fill_value, for_each, reach_before


def along_axis(
    checker: Checker, pre: Steps, post: Steps, output: Output, given: Any, *settings: Any
) -> Shape:
    flipped, axis, mode, cval, origin = settings
    weights, rank = add_weights(checker, "weights", given), len(checker.x.shape)
    fill = _fill(cval, checker.x.dtype, weights)
    if len(weights.shape) != 1 or 0 in weights.shape:
        error = IndexError if flipped and not weights.shape else RuntimeError
        raise error(f"weights must be 1-D and not empty, got shape {weights.shape}")
    axis = axis_index(axis, rank)
    sweep = Sweep(0, reach_before(weights.shape[0], origin, flipped), border(mode))
    sweeps = [sweep if each == axis else Sweep(None) for each in range(rank)]
    return _lower(checker, pre, post, output, weights, sweeps, fill, flipped, skips_zeros=False)


def over_axes(
    checker: Checker, pre: Steps, post: Steps, output: Output, given: Any, *settings: Any
) -> Shape:
    flipped, mode, cval, origin, axes = settings
    weights, rank = add_weights(checker, "weights", given), len(checker.x.shape)
    fill = _fill(cval, checker.x.dtype, weights)
    axes = chosen_axes(axes, rank)
    if len(weights.shape) != len(axes) or 0 in weights.shape:
        raise RuntimeError(
            f"weights must have {len(axes)} axes, one for each that is filtered, and not be "
            f"empty; got shape {weights.shape}"
        )
    # In SciPy the weights' axes never follow the order of `axes`, and origins only for a subset.
    origins = for_each("origin", origin, len(axes))
    origin_of = dict(zip(axes if len(axes) < rank else range(rank), origins, strict=True))
    sweeps = [Sweep(None)] * rank if axes else [Sweep(0), *[Sweep(None)] * (rank - 1)]
    for own, axis in enumerate(sorted(axes)):
        sweeps[axis] = Sweep(own, reach_before(weights.shape[own], origin_of[axis], flipped))
    mode = border(mode)
    sweeps = [each if each.weight_axis is None else each._replace(mode=mode) for each in sweeps]
    return _lower(checker, pre, post, output, weights, sweeps, fill, flipped, skips_zeros=True)


def _fill(cval: object, x: str, weights: Weights) -> complex:
    if isinstance(cval, complex) and weights.dtype in COMPLEX_TYPES and x not in COMPLEX_TYPES:
        raise ValueError(f"cval must be real, as the input is; got {cval}")
    return fill_value(cval, x)


def _lower(
    checker: Checker,
    pre: Steps,
    post: Steps,
    output: Output,
    weights: Weights,
    sweeps: Sequence[Sweep],
    fill: complex,
    flipped: bool,
    skips_zeros: bool,
) -> Shape:
    x, has_parts = checker.x, weights.dtype in COMPLEX_TYPES
    dtype = image_type(output, x.shape, x.dtype, weights.dtype)
    if all(each.mode != "constant" or each.weight_axis is None for each in sweeps):
        fill = 0.0
    op = Correlation(
        x.shape or (1,), tuple(sweeps), flipped, has_parts and not flipped, skips_zeros
    )
    return lower(checker, pre, post, op, dtype, fill, weights, output=output)
