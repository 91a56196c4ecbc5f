"""Cuts a convolution into passes. All phases of a transposed one that have taps can share one."""

import itertools
from collections.abc import Iterator
from math import gcd, prod
from typing import NamedTuple

from ..._problem.layout import dense_strides
from ..._problem.operations import Convolution
from ..launch import ceil_div, round_up
from ..views import CHANNEL, View
from .axes import Axis, Phasing

# With short phases each column of taps is staged apart, which pays only for a few.
_MOST_LONE_COLUMNS = 3

# Of a result. Up to here the products of empty phases take less time than strided stores would.
_MOST_WASTED_TERMS = 512


class Bundles(NamedTuple):
    """The phases of an axis that share a pass. They are counted as their first taps are."""

    firsts: range
    """The first phase of each bundle."""
    size: int = 1
    short: int = 0


def bundles_of(op: Convolution, weight: View, out: View, measures: bool) -> list[Bundles]:
    """Phases can share their products if their taps are a column apart. None, if they cannot."""
    stride, taps = op.stride[-1], weight.shape[-1]
    if not op.transposed or stride == 1:
        return []
    if op.dilation[-1] > 1:
        return (
            [Bundles(range(1), stride)] if _bundles_empty_phases(op, weight, out, measures) else []
        )
    longer = taps % stride
    if out.strides[CHANNEL] == 1:
        # A few phases through the copy engine's buffers beat a bundle through patches.
        if measures or stride < 4 or op.groups > 1 or out.shape[CHANNEL] % 16:
            return []
    elif 8 % stride == 0 and (not longer or taps < _MOST_LONE_COLUMNS * stride):
        return [Bundles(range(1), stride, -taps % stride)]
    elif measures or stride <= 2 * gcd(stride, taps, 8):
        size = gcd(stride, taps, 8)
        return [Bundles(range(0, stride, size), size)] if size > 1 and taps >= stride else []
    # The packed weights of a third of the phases take less room than the filter, in any precision.
    most = round_up(ceil_div(stride, 3), 64)
    alike = [(0, longer), (longer, stride)] if taps >= stride else []
    return [
        Bundles(range(at, at + 1), min(most, end - at))
        for start, end in alike
        for at in range(start, end, most)
    ]


def _bundles_empty_phases(op: Convolution, weight: View, out: View, measures: bool) -> bool:
    """For a dilated filter, whose phases must each have all the taps of the first, or none."""
    stride, dilation = op.stride[-1], op.dilation[-1]
    alike = dilation % stride == 0 or (weight.shape[-1] - 1) * dilation < stride
    terms = weight.shape[0] // op.groups * prod(weight.shape[2:])
    fits = 8 % stride == 0 if measures else stride <= 8
    return alike and fits and terms <= _MOST_WASTED_TERMS and out.strides[CHANNEL] != 1


def axes_of_passes(
    op: Convolution, x: View, weight: View, bundles: list[Bundles]
) -> Iterator[tuple[Axis, ...]]:
    sizes = op.result_shape[2:]
    choices = [[Axis()]] * (3 - len(sizes))
    for i, step in enumerate(dense_strides(sizes)):
        axis = Axis(
            input_size=x.shape[2 + i],
            output_size=sizes[i],
            taps=weight.shape[2 + i],
            stride=op.stride[i],
            dilation=op.dilation[i],
            padding=op.padding[i][0],
            input_stride=x.strides[2 + i],
            output_step=step,
            tap_stride=weight.strides[2 + i],
            tap_counts=(weight.shape[2 + i],),
        )
        together = bundles if i == len(sizes) - 1 else []
        choices.append(_transposed(axis, together) if op.transposed else [axis])
    # Rows that no tap reaches are filled as a whole.
    untouched = _untouched(axis)._replace(stride=1)
    for depth, height in itertools.product(*choices[:2]):
        for width in choices[2] if depth.taps * height.taps or not op.transposed else [untouched]:
            yield depth, height, width


def _transposed(axis: Axis, bundles: list[Bundles]) -> list[Axis]:
    """Splits an axis by output phase, so that no product meets an inserted zero.

    Outputs place + u * stride are reached only by every `period`-th tap. Taken from the last to the
    first, those taps are an ordinary convolution of stride 1.
    """
    firsts = range(min(axis.stride // gcd(axis.stride, axis.dilation), axis.taps))
    runs = [_reached(axis, each) for each in bundles or [Bundles(firsts)]]
    if not bundles:
        runs += (_placed(_untouched(axis), run, 1) for run in _gaps(axis, firsts))
    return [run for run in runs if run.output_size > 0]


def _reached(axis: Axis, bundles: Bundles) -> Axis:
    firsts, size, short = bundles
    stride, common = axis.stride, gcd(axis.stride, axis.dilation)
    period, dilation = stride // common, axis.dilation // common
    origins = range(*(each * axis.dilation for each in (firsts.start, firsts.stop, firsts.step)))
    counts = [ceil_div(axis.taps - first, period) for first in firsts]
    paddings = [
        (origin - axis.padding + size - 1) // stride + (count - 1) * dilation
        for origin, count in zip(origins, counts, strict=True)
    ]
    placed = _placed(axis, origins, size)
    return placed._replace(
        taps=counts[0],
        dilation=dilation,
        padding=max(paddings),
        tap_stride=-period * axis.tap_stride,
        first_tap_offset=(firsts[0] + (counts[0] - 1) * period) * axis.tap_stride,
        tap_counts=(max(1, axis.taps // period), ceil_div(axis.taps, period)),
        bundle=size,
        short_phases=short,
        phasing=placed.phasing._replace(
            long_phases=counts.count(counts[0]),
            first_skip=max(paddings) - paddings[0],
            most_skip=max(paddings) - min(paddings),
            tap_step=firsts.step * axis.tap_stride,
        ),
    )


def _placed(axis: Axis, origins: range, size: int) -> Axis:
    """The outputs of the phases that start at these places of the padded result.

    The first bundle of a row may start before it.
    """
    places = [(each - axis.padding + size - 1) % axis.stride - (size - 1) for each in origins]
    first, count = min(places), len(places)
    outputs, last_place = divmod(axis.output_size - first - 1, axis.stride)
    joined = Phasing(count, axis.stride, places[0] - first, origins.step, count, last_place + 1)
    return axis._replace(
        output_size=outputs + 1,
        stride=1,
        output_step=axis.output_step * axis.stride,
        first_output_offset=first * axis.output_step,
        phasing=joined if count > 1 else Phasing(),
    )


def _gaps(axis: Axis, firsts: range) -> list[range]:
    """The phases that no tap reaches, in a few runs of even steps."""
    reached = {first * axis.dilation % axis.stride for first in firsts}
    places = range(axis.padding, axis.padding + min(axis.stride, axis.output_size))
    origins = {place % axis.stride for place in places} - reached

    def runs(step: int) -> list[range]:
        starts = (origin for origin in sorted(origins) if origin - step not in origins)
        ends = (
            (start, next(at for at in itertools.count(start, step) if at not in origins))
            for start in starts
        )
        return [range(start, end, step) for start, end in ends]

    return min(runs(1), runs(axis.dilation), key=len)


def _untouched(axis: Axis) -> Axis:
    return axis._replace(taps=0, dilation=1)
