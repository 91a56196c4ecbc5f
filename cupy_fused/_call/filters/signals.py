"""The convolutions and correlations of `signal`. Each result is a part of the full one."""

import numbers
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..._problem.filters import Correlation, Sweep
from ..._problem.layout import COMPLEX_TYPES, Shape, is_integer_type
from ...steps import Steps
from ..checks import Checker
from ..tracing import listed
from .lowering import Weights, add_weights, lower
from .results import promoted
from .settings import chosen_axes

_MODES = ("full", "same", "valid")
_METHODS = ("auto", "direct", "fft")
_BOUNDARIES = {
    "fill": "constant",
    "pad": "constant",
    "wrap": "circular",
    "circular": "circular",
    "symm": "symmetric",
    "symmetric": "symmetric",
}

# An FFT saves little on so few, and its noise would spoil sums that SciPy gives exactly.
_FEW_PRODUCTS = 2**17


class _Axis(NamedTuple):
    size: int
    """Of the result."""
    sweep: Sweep


def any_rank(checker: Checker, pre: Steps, post: Steps, _: None, in2: Any, *settings: Any) -> Shape:
    flipped, mode, method = settings
    weights, x = _second(checker, in2), checker.x
    axes = [_Axis(1, Sweep(0))]
    if x.shape:
        _check_mode(mode, x.shape, weights.shape)
        _check_choice("method", method, _METHODS)
        if 0 in x.shape or 0 in weights.shape:
            raise ValueError(f"in1 and in2 cannot be empty, got {x.shape} and {weights.shape}")
        axes = [_part(i, x.shape[i], taps, mode) for i, taps in enumerate(weights.shape)]
    dtype = promoted(x.dtype, weights.dtype)
    return _lower(
        checker, pre, post, weights, axes, dtype, flipped, method if x.shape else "direct"
    )


def planar(checker: Checker, pre: Steps, post: Steps, _: None, in2: Any, *settings: Any) -> Shape:
    flipped, mode, boundary, fillvalue = settings
    weights, x = add_weights(checker, "in2", in2), checker.x
    if not len(x.shape) == len(weights.shape) == 2:
        raise ValueError(f"in1 and in2 must both be 2-D arrays, got {x.shape} and {weights.shape}")
    _check_mode(mode, x.shape, weights.shape)
    _check_choice("boundary", boundary, tuple(_BOUNDARIES))
    if (0 in x.shape and mode != "same") or 0 in weights.shape:
        raise ValueError(f"in1 and in2 cannot be empty, got {x.shape} and {weights.shape}")
    dtype, border = promoted(x.dtype, weights.dtype), _BOUNDARIES[boundary]
    fill = _fill(fillvalue, dtype) if border == "constant" else 0.0
    if mode == "valid":
        fill, border = 0.0, "constant"
    axes = []
    for axis, taps in enumerate(weights.shape):
        size, sweep = _part(axis, x.shape[axis], taps, mode)
        # Of an even filter's two middles, correlate2d alone takes the first.
        before = (taps - 1) // 2 if mode == "same" and not flipped else sweep.before
        axes.append(_Axis(size, Sweep(axis, before, border)))
    return _lower(checker, pre, post, weights, axes, dtype, flipped, "direct", fill)


def spectral(checker: Checker, pre: Steps, post: Steps, _: None, in2: Any, *settings: Any) -> Shape:
    """Along axes that are not convolved, the arrays are multiplied, and broadcast."""
    mode, chosen = settings
    weights, x = _second(checker, in2), checker.x
    if not x.shape:
        return any_rank(checker, pre, post, None, in2, True, mode, "direct")
    if 0 in x.shape or 0 in weights.shape:
        nothing = [_Axis(0, Sweep(axis)) for axis in range(len(x.shape))]
        return _lower(checker, pre, post, weights, nothing, "float64", True, "direct")

    pairs = list(zip(x.shape, weights.shape, strict=True))
    summed = [axis for axis in _transformed_axes(chosen, len(pairs)) if 1 not in pairs[axis]]
    _check_mode(mode, [x.shape[i] for i in summed], [weights.shape[i] for i in summed])
    axes = []
    for axis, (size, taps) in enumerate(pairs):
        if axis in summed or taps == 1 or (size == 1 and mode == "same"):
            axes.append(_part(axis, size, taps, mode))
        elif size in (1, taps):
            axes.append(_Axis(taps, Sweep(axis, paired=True)))
        else:
            raise ValueError(
                f"incompatible shapes for in1 and in2: {x.shape} and {weights.shape} do not "
                f"broadcast along axis {axis}, which is not among the axes"
            )
    dtypes = [x.dtype, weights.dtype]
    if summed:
        dtypes = ["float32", *("float64" if is_integer_type(each) else each for each in dtypes)]
    method = "fft" if summed else "direct"
    return _lower(checker, pre, post, weights, axes, promoted(*dtypes), True, method)


def _second(checker: Checker, in2: Any) -> Weights:
    weights = add_weights(checker, "in2", in2)
    if len(weights.shape) != len(checker.x.shape):
        raise ValueError(
            "in1 and in2 should have the same dimensionality, "
            f"got {checker.x.shape} and {weights.shape}"
        )
    return weights


def _check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}")


def _check_mode(mode: object, first: Sequence[int], second: Sequence[int]) -> None:
    _check_choice("mode", mode, _MODES)
    excess = [a - b for a, b in zip(first, second, strict=True)]
    if mode == "valid" and excess and min(excess) < 0 < max(excess):
        raise ValueError(
            "for mode='valid', one of in1 and in2 must be at least as large as the other on "
            f"every axis, got {tuple(first)} and {tuple(second)}"
        )


def _transformed_axes(axes: Any, rank: int) -> Shape:
    try:
        chosen = chosen_axes(axes, rank)
    except TypeError as error:
        raise ValueError(str(error)) from None
    if not chosen:
        raise ValueError("axes cannot be empty; pass None for all of them")
    return chosen


def _part(axis: int, size: int, taps: int, mode: str) -> _Axis:
    start, length = {
        "full": (0, size + taps - 1),
        "same": ((taps - 1) // 2, size),
        "valid": (min(size, taps) - 1, abs(size - taps) + 1),
    }[mode]
    return _Axis(length, Sweep(axis, taps - 1 - start))


def _fill(value: Any, dtype: str) -> complex:
    """It has the result's type."""
    while isinstance(value, tuple | list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, numbers.Complex):
        raise ValueError(f"fillvalue must be one number, got {value!r}")
    if not is_integer_type(dtype) and (dtype in COMPLEX_TYPES or isinstance(value, numbers.Real)):
        return complex(value)
    try:
        fill = np.array(value, dtype).item()
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"fillvalue must fit the result's type {dtype}, got {value}") from None
    if float(fill) != fill:
        raise ValueError(f"fillvalue must be a number that float64 holds exactly, got {value}")
    return float(fill)


def _lower(
    checker: Checker,
    pre: Steps,
    post: Steps,
    weights: Weights,
    axes: Sequence[_Axis],
    dtype: str,
    flipped: bool,
    method: Any,
    fill: complex = 0.0,
) -> Shape:
    shape, sweeps = zip(*axes, strict=True)
    conjugated = weights.dtype in COMPLEX_TYPES and not flipped
    integral = is_integer_type(dtype) and not listed(pre)
    if is_integer_type(dtype) and not integral:
        method = "direct"  # An FFT's noise would show when the result is truncated.
    taps = min(prod(checker.x.shape), prod(weights.shape))
    if method == "auto" and prod(shape) * taps <= _FEW_PRODUCTS:
        method = "direct"
    op = Correlation(shape, sweeps, flipped, conjugated, method=method, integral=integral)
    return lower(checker, pre, post, op, dtype, fill, weights)
