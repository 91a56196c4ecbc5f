"""Shape rules of pooling, upsampling and the steps that look along axes."""

import numbers
from collections.abc import Sequence
from math import prod
from typing import Any

from . import scalars
from .conv import LARGEST_SETTING
from .layout import Shape
from .operations import AveragePooling, Reduction, Upsampling
from .operations.taps import Window

REDUCTIONS = ("sum", "mean", "max", "min", "logsumexp")
UPSAMPLING_MODES = ("nearest", "linear")


def one_of(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def pool_windows(
    name: str,
    shape: Shape,
    kernel_size: object,
    stride: object,
    padding: object,
    dilation: object,
    ceil_mode: object,
) -> tuple[Window, ...]:
    rank = _spatial_rank(name, shape)
    taps = _settings(f"{name}'s kernel_size", kernel_size, rank, 1)
    strides = taps if stride is None else _settings(f"{name}'s stride", stride, rank, 1)
    sides = _settings(f"{name}'s padding", padding, rank, 0)
    dilations = _settings(f"{name}'s dilation", dilation, rank, 1)
    rounds_up = scalars.flag(f"{name}'s ceil_mode", ceil_mode)
    if any(2 * side > count for side, count in zip(sides, taps, strict=True)):
        raise ValueError(f"{name}'s padding may be at most half of kernel_size {taps}, got {sides}")
    reaches = tuple(d * (count - 1) + 1 for d, count in zip(dilations, taps, strict=True))
    if max(*reaches, prod(taps)) > LARGEST_SETTING:
        raise ValueError(f"{name}'s window may span at most {LARGEST_SETTING}, got {reaches}")

    windows = []
    for size, count, step, side, gap, reach in zip(
        shape[2:], taps, strides, sides, dilations, reaches, strict=True
    ):
        after = side + rounds_up * (step - 1)
        last = (size + side + after - reach) // step * step
        if rounds_up and last >= size + side:  # No window starts in the padding after the value.
            last, after = last - step, side
        if last < 0:
            raise ValueError(
                f"{name}'s kernel_size spans {reaches}, more than the value of shape {shape} with "
                f"a padding of {sides}"
            )
        windows.append(Window(count, step, gap, (side, after), "zeros"))
    return tuple(windows)


def average_pooling(name: str, windows: tuple[Window, ...], with_padding: object) -> AveragePooling:
    counts = scalars.flag(f"{name}'s count_include_pad", with_padding)
    return AveragePooling(windows, tuple((counts * w.padding[0],) * 2 for w in windows))


def upsampling(
    name: str, shape: Shape, scale_factor: object, mode: object, align_corners: object
) -> Upsampling:
    rank = _spatial_rank(name, shape)
    given: Any = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor]
    whole = [int(each) if _is_whole(each) else each for each in given]
    factors = _settings(f"{name}'s scale_factor", whole, rank, 1)
    linear = one_of(f"{name}'s mode", mode, UPSAMPLING_MODES) == "linear"
    aligns = scalars.flag(f"{name}'s align_corners", align_corners)
    if aligns and not linear:
        raise ValueError(f"{name}'s align_corners=True needs mode='linear'")
    return Upsampling(factors, linear, aligns, ((0, 0),) * rank)


def reduction(name: str, shape: Shape, kind: object, axis: object, keepdims: object) -> Reduction:
    op = Reduction(
        axes_of(name, shape, axis),
        one_of(f"{name}'s kind", kind, REDUCTIONS),
        scalars.flag(f"{name}'s keepdims", keepdims),
    )
    if op.kind in ("max", "min") and not op.length(shape):
        raise ValueError(f"{name} has no {kind} to take along axis={axis} of shape {shape}")
    return op


def axes_of(name: str, shape: Shape, axis: object) -> Shape:
    given = axis if isinstance(axis, tuple | list) else [axis]
    axes = [scalars.integer(f"{name}'s axis", each) for each in given]
    if not all(-len(shape) <= each < len(shape) for each in axes):
        raise ValueError(f"{name} has axis={axis}, but the value has shape {shape}")
    distinct = {each % len(shape) for each in axes}
    if not axes or len(distinct) < len(axes):
        raise ValueError(f"{name}'s axis must name one or more axes, each once, got {axis}")
    return tuple(sorted(distinct))


def _spatial_rank(name: str, shape: Shape) -> int:
    if len(shape) < 3 or 0 in shape[2:]:
        raise ValueError(
            f"{name} needs a value of shape (batch, channels, ...) with one or more further axes, "
            f"none of them empty, got {shape}"
        )
    return len(shape) - 2


def _settings(name: str, value: object, rank: int, least: int) -> Shape:
    values = scalars.integers(name, value, rank, least)
    if max(values) > LARGEST_SETTING:
        raise ValueError(f"{name} may be at most {LARGEST_SETTING}, got {values}")
    return values


def _is_whole(value: object) -> bool:
    """PyTorch keeps its factors as floats."""
    return isinstance(value, numbers.Real) and not isinstance(value, int) and value % 1 == 0
