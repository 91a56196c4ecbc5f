"""The filters of `ndimage` whose taps follow from their settings."""

import numbers
from collections.abc import Sequence
from math import isclose
from typing import Any, Literal

import numpy as np
from numpy.polynomial.hermite_e import hermeval

from ..._problem import scalars
from ..._problem.filters import Pass, Separable, Taps
from ..._problem.layout import Shape, is_integer_type
from ...steps import Steps
from ..checks import Checker
from ..tracing import listed
from .lowering import lower
from .results import Output, image_type
from .settings import axis_index, border, chosen_axes, fill_value, for_each, reach_before, whole

Term = tuple[Pass, ...]

# SciPy leaves an axis alone whose sigma is no larger.
_LEAST_SIGMA = 1e-15

# So many roundings of float32 stay within the slack that integer results have.
_MOST_FLOAT32_TAPS = 61
_SHORT_INTEGERS = ("int8", "uint8", "int16", "uint16")


def copy(
    checker: Checker, pre: Steps, post: Steps, output: Output, _: None, dtype: str | None = None
) -> Shape:
    """A `dtype` is the result's, unless a step makes that complex."""
    if dtype is None:
        return _lower(checker, pre, post, output, [], 0.0)
    shape = checker.x.shape
    return lower(checker, pre, post, Separable(shape, ((),), "sum", None, (0,) * len(shape)), dtype)


def gaussian1d(
    checker: Checker, pre: Steps, post: Steps, output: Output, _: None, *settings: Any
) -> Shape:
    sigma, axis, order, mode, cval, truncate, radius = settings
    taps = _gaussian_taps(sigma, order, truncate, radius)
    term = (_centred(axis_index(axis, len(checker.x.shape)), taps, mode),)
    return _lower(checker, pre, post, output, [term], cval)


def gaussian(
    checker: Checker, pre: Steps, post: Steps, output: Output, _: None, *settings: Any
) -> Shape:
    sigma, order, mode, cval, truncate, radius, axes = settings
    axes = chosen_axes(axes, len(checker.x.shape))
    term = _gaussian_term(axes, sigma, order, mode, truncate, radius)
    return _lower(checker, pre, post, output, [term], cval)


def gaussian_derivatives(
    checker: Checker, pre: Steps, post: Steps, output: Output, _: None, *settings: Any
) -> Shape:
    """The magnitude of the first ones, or the sum of the second. Each has a mode of its own."""
    order, sigma, mode, cval, truncate, radius, axes = settings
    every = range(len(checker.x.shape))
    axes = chosen_axes(axes, len(every))
    if order == 2 and len(axes) < len(every):  # SciPy's magnitude smooths the other axes too.
        sigmas = dict(zip(axes, for_each("sigma", sigma, len(axes)), strict=True))
        sigma = [sigmas.get(axis, 0) for axis in every]
    terms = [
        _gaussian_term(every, sigma, [order * (i == axis) for i in every], own, truncate, radius)
        for axis, own in zip(axes, for_each("mode", mode, len(axes)), strict=True)
    ]
    combination: Any = "magnitude" if order == 1 and terms else "sum"
    return _lower(checker, pre, post, output, terms, cval, combination)


def uniform1d(
    checker: Checker, pre: Steps, post: Steps, output: Output, _: None, *settings: Any
) -> Shape:
    size, axis, mode, cval, origin = settings
    axis = axis_index(axis, len(checker.x.shape))
    if scalars.real("size", size) < 1:
        raise RuntimeError(f"size must be at least 1, got {size}")
    term = (_mean(axis, whole("size", size), origin, mode),)
    return _lower(checker, pre, post, output, [term], cval)


def uniform(
    checker: Checker, pre: Steps, post: Steps, output: Output, _: None, *settings: Any
) -> Shape:
    sizes, modes, cval, origins, axes = settings
    axes = chosen_axes(axes, len(checker.x.shape))
    named = ("size", sizes), ("origin", origins), ("mode", modes)
    rows = zip(axes, *(for_each(*each, len(axes)) for each in named), strict=True)
    term = tuple(
        _mean(axis, int(size), origin, mode)
        for axis, size, origin, mode in rows
        if scalars.real("size", size) > 1
    )
    return _lower(checker, pre, post, output, [term], cval)


def edges(
    checker: Checker, pre: Steps, post: Steps, output: Output, _: None, *settings: Any
) -> Shape:
    """A difference along one axis, and three taps around `middle` along the others."""
    middle, axis, mode, cval = settings
    rank = len(checker.x.shape)
    axis, modes = axis_index(axis, rank), for_each("mode", mode, rank)
    across = (_centred(i, (1.0, middle, 1.0), modes[i]) for i in range(rank) if i != axis)
    term = _centred(axis, (-1.0, 0.0, 1.0), modes[axis]), *across
    return _lower(checker, pre, post, output, [term], cval)


def laplace(
    checker: Checker, pre: Steps, post: Steps, output: Output, _: None, *settings: Any
) -> Shape:
    mode, cval, axes = settings
    axes = chosen_axes(axes, len(checker.x.shape))
    rows = zip(axes, for_each("mode", mode, len(axes)), strict=True)
    terms = [(_centred(axis, (1.0, -2.0, 1.0), own),) for axis, own in rows]
    return _lower(checker, pre, post, output, terms, cval)


def _centred(axis: int, taps: Taps, mode: object) -> Pass:
    return Pass(axis, taps, len(taps) // 2, border(mode))


def _mean(axis: int, size: int, origin: object, mode: object) -> Pass:
    return Pass(axis, (1 / size,) * size, reach_before(size, origin), border(mode))


def _gaussian_term(
    axes: Sequence[int], sigmas: Any, orders: Any, modes: Any, truncate: Any, radii: Any
) -> Term:
    named = ("sigma", sigmas), ("order", orders), ("mode", modes), ("radius", radii)
    rows = zip(axes, *(for_each(*each, len(axes)) for each in named), strict=True)
    return tuple(
        _centred(axis, _gaussian_taps(sigma, order, truncate, radius), mode)
        for axis, sigma, order, mode, radius in rows
        if scalars.real("sigma", sigma) > _LEAST_SIGMA
    )


def _gaussian_taps(sigma: Any, order: Any, truncate: Any, radius: Any) -> Taps:
    """The bell's samples add up to one. A derivative is the bell times a Hermite polynomial."""
    sigma = scalars.real("sigma", sigma)
    reach = scalars.real("truncate", truncate) * sigma + 0.5
    if not np.isfinite(reach):
        error = ValueError if np.isnan(reach) else OverflowError
        raise error(f"sigma and truncate must be finite, got {sigma} and {truncate}")
    radius = int(reach) if radius is None else radius
    if not isinstance(radius, numbers.Integral) or int(radius) < 0:
        raise ValueError(
            f"radius, which is sigma * truncate unless given, must be an int of at least 0; "
            f"got {radius!r}"
        )
    if scalars.real("order", order) < 0:
        raise ValueError(f"order must be at least 0, got {order}")
    if sigma * sigma == 0:
        raise ZeroDivisionError(f"sigma must not be zero, got {sigma}")
    order = whole("order", order) if order else 0
    places = np.arange(-int(radius), int(radius) + 1) / sigma
    bell = np.exp(-0.5 * places**2)
    return tuple((bell / bell.sum() * hermeval(places, [0] * order + [1]) / sigma**order).tolist())


def _lower(
    checker: Checker,
    pre: Steps,
    post: Steps,
    output: Output,
    terms: Sequence[Term],
    cval: object,
    combination: Literal["sum", "magnitude"] = "sum",
) -> Shape:
    x, passes = checker.x, [each for term in terms for each in term]
    dtype, fill = image_type(output, x.shape, x.dtype), fill_value(cval, x.dtype)
    if all(each.mode != "constant" for each in passes):
        fill = 0.0
    shape, rounding = x.shape or (1,), dtype if is_integer_type(dtype) else None
    op = Separable(shape, tuple(terms) or ((),), combination, rounding, (0,) * len(shape))
    enough = not (listed(pre) or listed(post)) and _float32_is_enough(op, x.dtype, fill.real)
    taps = (tap for each in passes for tap in each.taps)
    return lower(checker, pre, post, op, dtype, fill, None, taps, output, enough)


def _float32_is_enough(op: Separable, x: str, fill: float) -> bool:
    """For an integer result to be exact where SciPy's is, and else within one for each pass."""
    if x not in _SHORT_INTEGERS or op.rounding not in _SHORT_INTEGERS or op.combination != "sum":
        return False
    if not (fill.is_integer() and np.iinfo(x).min <= fill <= np.iinfo(x).max):
        return False
    filters = [each.taps for term in op.terms for each in term]
    if all(sum(map(abs, taps)) < 2**8 and all(map(float.is_integer, taps)) for taps in filters):
        return True  # Every sum is whole, and below 2**24.
    # Where a value wraps, the next pass would magnify an error of one.
    if len(op.terms) > 1 or not np.can_cast(x, op.rounding):
        return False
    # A plain mean has to be exact. That needs fractions beyond the slack, and no cancelling.
    return all(
        len(taps) <= _MOST_FLOAT32_TAPS
        and min(taps) >= 0
        and isclose(sum(taps), 1, rel_tol=1e-12)
        and (x == "uint8" or len({*taps}) > 1)
        for taps in filters
    )
