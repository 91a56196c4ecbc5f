"""Cuts a convolution into passes. A transposed one has a few, whatever its stride."""

import itertools
from collections.abc import Iterable, Iterator
from math import gcd, prod
from typing import NamedTuple

from ..._problem.layout import dense_strides
from ..._problem.operations import Convolution
from ..launch import ceil_div, round_up
from ..views import CHANNEL, View
from .passes import Axis

# With short phases each column of taps is staged apart, which pays only for a few.
_MOST_LONE_COLUMNS = 3

# Of a result. Up to here the products of empty phases take less time than strided stores would.
_MOST_WASTED_TERMS = 512

# With the channels last, so many passes through the copy engine's buffers beat one through patches.
_MOST_BUFFERED_PHASES = 8

# Larger bundles are kept apart, so that only some of the weights are packed at a time.
_LARGEST_JOINED_BUNDLE = 8


class Bundle(NamedTuple):
    """Phases of the columns, which are counted as their first taps are."""

    first: int
    size: int
    short: int = 0


def bundles_of(op: Convolution, weight: View, out: View, measures: bool) -> list[Bundle]:
    """Phases can share their products if their taps are a column apart. None, if they cannot."""
    stride, taps = op.stride[-1], weight.shape[-1]
    if not op.transposed or stride == 1:
        return []
    if op.dilation[-1] > 1:
        return [Bundle(0, stride)] if _bundles_empty_phases(op, weight, out, measures) else []
    longer = taps % stride
    if out.strides[CHANNEL] == 1:
        # A few passes through the copy engine's buffers beat one through patches.
        if measures or stride < 4 or op.groups > 1 or out.shape[CHANNEL] % 16:
            return []
    elif 8 % stride == 0 and (not longer or taps < _MOST_LONE_COLUMNS * stride):
        return [Bundle(0, stride, -taps % stride)]
    elif measures or stride <= 2 * gcd(stride, taps, 8):
        size = gcd(stride, taps, 8)
        return [Bundle(first, size) for first in range(0, stride, size)]
    # The packed weights of a third of the phases take less room than the filter, in any precision.
    most = round_up(ceil_div(stride, 3), 64)
    alike = [(0, longer), (longer, stride)] if taps >= stride else []
    return [
        Bundle(at, min(most, end - at)) for start, end in alike for at in range(start, end, most)
    ]


def _bundles_empty_phases(op: Convolution, weight: View, out: View, measures: bool) -> bool:
    """For a dilated filter, whose phases must each have all the taps of the first, or none."""
    stride, dilation = op.stride[-1], op.dilation[-1]
    alike = dilation % stride == 0 or (weight.shape[-1] - 1) * dilation < stride
    terms = weight.shape[0] // op.groups * prod(weight.shape[2:])
    fits = 8 % stride == 0 if measures else stride <= 8
    return alike and fits and terms <= _MOST_WASTED_TERMS and out.strides[CHANNEL] != 1


def joins_phases(op: Convolution, out: View, bundles: list[Bundle]) -> bool:
    return bool(bundles) or out.strides[CHANNEL] != 1 or prod(op.stride) > _MOST_BUFFERED_PHASES


def axes_of_passes(
    op: Convolution, x: View, weight: View, bundles: list[Bundle], joins: bool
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
        phases = list(_phases(axis, together)) if op.transposed else [axis]
        choices.append(_joined(phases, axis) if joins and len(phases) > 1 else phases)
    # Rows that no tap reaches are filled as a whole.
    untouched = axis._replace(taps=0, stride=1, dilation=1, padding=0)
    for depth, height in itertools.product(*choices[:2]):
        for width in choices[2] if depth.taps * height.taps or not op.transposed else [untouched]:
            yield depth, height, width


def _phases(axis: Axis, bundles: list[Bundle]) -> Iterator[Axis]:
    """Splits a transposed axis by output phase, so that no product meets an inserted zero.

    Outputs phase + u * stride are reached only by every `period`-th tap. Taken from the last to the
    first, those taps are an ordinary convolution of stride 1. A bundle is given by its first phase.
    """
    common = gcd(axis.stride, axis.dilation)
    period = axis.stride // common
    singles = (
        Bundle(phase + axis.padding, 1) for phase in range(min(axis.stride, axis.output_size))
    )
    for first, size, short in bundles or singles:
        phase = (first - axis.padding + size - 1) % axis.stride - (size - 1)
        if phase >= axis.output_size:
            continue
        origin = phase + axis.padding
        firsts = (
            t
            for t in range(min(period, axis.taps))
            if (origin - t * axis.dilation) % axis.stride == 0
        )
        taps = range(next(firsts, axis.taps), axis.taps, period)
        last = taps[-1] if taps else 0
        yield axis._replace(
            output_size=ceil_div(axis.output_size - phase, axis.stride),
            taps=len(taps),
            stride=1,
            dilation=axis.dilation // common,
            padding=(last * axis.dilation - origin) // axis.stride if taps else 0,
            output_step=axis.output_step * axis.stride,
            tap_stride=-period * axis.tap_stride,
            first_tap_offset=last * axis.tap_stride,
            first_output_offset=phase * axis.output_step,
            tap_counts=(max(1, axis.taps // period), ceil_div(axis.taps, period)),
            bundle=size,
            short_phases=short,
        )


def _joined(phases: Iterable[Axis], whole: Axis) -> list[Axis]:
    """Those that read the same inputs for as many outputs, and start at even steps, become one.

    Without a dilation that leaves at most four, since padding, taps and size each change once.
    """
    joined: list[Axis] = []
    latest: dict[object, int] = {}
    for each in sorted(phases, key=lambda each: each.first_output_offset):
        phase = each.first_output_offset // whole.output_step
        in_last_column = whole.output_size - phase - (each.output_size - 1) * whole.stride
        ends = min(phase, 0), min(in_last_column, each.bundle)
        kind = (
            each._replace(first_tap_offset=0, first_output_offset=0),
            ends,
            phase % whole.dilation,
        )
        if kind in latest and (longer := _lengthened(joined[latest[kind]], each)):
            joined[latest[kind]] = longer
        else:
            latest[kind] = len(joined)
            joined.append(each)
    return joined


def _lengthened(run: Axis, phase: Axis) -> Axis | None:
    taps = phase.first_tap_offset - run.first_tap_offset
    outputs = phase.first_output_offset - run.first_output_offset
    if run.phases == 1:
        run = run._replace(phase_tap_step=taps, phase_output_step=outputs)
    follows = (taps, outputs) == (
        run.phases * run.phase_tap_step,
        run.phases * run.phase_output_step,
    )
    may_join = follows and run.bundle <= _LARGEST_JOINED_BUNDLE
    return run._replace(phases=run.phases + 1) if may_join else None
