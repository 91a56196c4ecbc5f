"""A convolution as forward passes in three dimensions, the one form that the kernels know."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import Any, NamedTuple

from ..._problem.layout import Shape, dense_strides
from ..._problem.operations import Convolution
from ..arguments import Address, Arguments, Struct
from ..chains import Chain, chain_arguments, chain_code
from ..kernels import Enumerator
from ..launch import ceil_div, round_up
from ..views import CHANNEL, CHANNELS_SECOND, SAMPLE, View
from .kernels import Shrinker
from .shrinking import WHOLE, WINDOWS, Shrinking, Shrunk, swapped

# With short phases each column of taps is staged apart, which pays only for a few.
_MOST_LONE_COLUMNS = 3

# Of a result. Up to here the products of empty phases take less time than strided stores would.
_MOST_WASTED_TERMS = 512


class Axis(NamedTuple):
    """See `Axis` of conv/geometry.cuh."""

    input_size: int = 1
    output_size: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    input_stride: int = 0
    output_step: int = 0
    tap_stride: int = 0
    first_tap_offset: int = 0
    first_output_offset: int = 0
    tap_counts: tuple[int, ...] = (1,)
    """Those that occur in the phases of the axis, which share their kernels."""
    bundle: int = 1
    """So many phases are computed at once; see conv/tiled/bundles.cuh."""
    short_phases: int = 0
    """Those of them that lack the first tap."""

    def arguments(self) -> Arguments:
        return Struct(
            "Axis",
            input_size=self.input_size,
            output_size=self.output_size,
            taps=self.taps,
            stride=self.stride,
            dilation=self.dilation,
            padding=self.padding,
            input_stride=self.input_stride,
            output_step=self.output_step,
        )


@dataclass(frozen=True)
class Pass:
    op: Convolution
    axes: tuple[Axis, ...]
    x: View
    weight: View
    pre: Chain
    post: Chain
    out: View
    """Folded, as are the operands of the chains."""
    measures: bool
    per_sample: bool
    """Whether a part's moments or totals must come from one sample."""
    may_normalize: bool
    """Whether the kernel could apply the norm itself, if it held a whole sample."""
    group_channels: int
    """How many channels share their statistics in that norm."""
    shrinking: Shrinking = WHOLE
    shrunk: Shrunk | None = None
    """From the launch on. Where there is one, `out` is only a shape and a layout."""

    @property
    def shrinks(self) -> bool:
        return self.shrinking != WHOLE

    @property
    def stored(self) -> float:
        return self.shrinking.stored(self.bundle)

    @property
    def lead(self) -> int:
        """How many of the first position's phases come before the first window of a pool."""
        return max(0, -self.shrinking.windows[2].padding - self.axes[2].first_output_offset)

    @property
    def target(self) -> View:
        """What the kernel stores to."""
        target = self.shrunk.out.fold(CHANNELS_SECOND) if self.shrunk else self.out
        assert target
        return target

    @property
    def has_phased_rows(self) -> bool:
        return has_phased_rows(self.op)

    def is_phased(self, axis: int) -> bool:
        """Whether the pass has only some of the outputs along one of its axes."""
        return self.op.transposed and self._by_axis(self.op.stride, 1)[axis] > 1

    @property
    def bundle(self) -> int:
        return self.axes[2].bundle

    @cached_property
    def samples(self) -> int:
        return self.x.shape[0]

    @cached_property
    def in_channels(self) -> int:
        return self.x.shape[1] // self.op.groups

    @cached_property
    def out_channels(self) -> int:
        """Of one group, with each phase of a bundle as a channel."""
        return self.out.shape[CHANNEL] // self.op.groups * self.bundle

    @cached_property
    def positions(self) -> int:
        return prod(axis.output_size for axis in self.axes)

    @cached_property
    def taps(self) -> int:
        return prod(axis.taps for axis in self.axes)

    def configuration(self, output_run: int, axis: int = CHANNEL) -> dict[str, Any]:
        """The fields of `kernels.Convolving`, but for `pre`."""
        return {
            "input": self.x.element,
            "output": self.target.tensor(axis, output_run),
            "post": chain_code(self.post, axis, output_run),
            "rank": len(self.x.shape) - 2,
            "padding": Enumerator(self.op.padding_mode),
            "output_run": output_run,
            "measures": self.measures,
        }

    def shrinking_configuration(self, output_run: int) -> dict[str, Any]:
        """The further fields of `kernels.Shrinkable`."""
        scope, kind, keeps, (depth, height, width), ragged, *_ = self.shrinking
        shrinker = Shrinker(
            scope=Enumerator(scope),
            kind=Enumerator(kind),
            keeps=keeps,
            planes=depth.taps,
            rows=height.taps,
            columns=width.taps,
            stride=width.stride,
            padding=width.padding,
            lead=self.lead * (scope == WINDOWS),
            ragged=ragged,
        )
        return {"after": chain_code(self._after, CHANNEL, output_run), "shrink": shrinker}

    def shrinker(self) -> Arguments:
        """A phase's windows lie among those of the others as its outputs do."""
        whole = self.op.result_shape[2:]
        shrunk = self.shrunk or Shrunk(self.out)
        sizes = shrunk.out.shape[2:] if self.shrinking.scope == WINDOWS else whole
        steps, pooled_steps = (self._by_axis(dense_strides(each), 1) for each in (whole, sizes))
        axes, first = {}, 0
        for i, name in enumerate(("depth", "height", "width")):
            axis, windows, step = self.axes[i], self._by_axis(sizes, 1)[i], pooled_steps[i]
            if i < 2 and self.is_phased(i):
                first += axis.first_output_offset // steps[i] * step
                windows, step = axis.output_size, axis.output_step // steps[i] * step
            axes[name] = Struct("PooledAxis", windows=windows, step=step)
        scalars = {"first_window": first, "share": shrunk.share, "eps": shrunk.eps}
        return {"after": chain_arguments(self._after), **axes, **scalars}

    @property
    def _after(self) -> Chain:
        return self.shrunk.after if self.shrunk and self.shrinking.scope == WINDOWS else ()

    def _by_axis(self, values: Shape, absent: int) -> Shape:
        """From the order of the result's axes to that of the pass's."""
        three = (absent,) * (3 - len(values)) + values
        return swapped(three) if self.shrinking.swaps else three

    def geometry(self) -> Arguments:
        first_output = sum(axis.first_output_offset for axis in self.axes)
        return geometry_arguments(
            self.axes, self.samples, self.in_channels, self.out_channels, first_output
        )

    def bundle_ends(self) -> Arguments:
        width = self.axes[2]
        first = width.first_output_offset
        last = first + (width.output_size - 1) * width.output_step
        return {"first_phase": max(0, -first), "phase_end": self.op.result_shape[-1] - last}

    def source(self) -> Arguments:
        return source_arguments(self.x)

    def filter(self) -> Arguments:
        first, second = self.weight.strides[:2]
        depth, height, width = self.axes
        slot, start = self.weight.address
        offset = sum(axis.first_tap_offset for axis in self.axes) * self.weight.item_size
        return {
            "data": Address(slot, start + offset),
            "group_stride": self.weight.shape[0] // self.op.groups * first,
            "out_stride": second if self.op.transposed else first,
            "in_stride": first if self.op.transposed else second,
            "depth_stride": depth.tap_stride,
            "height_stride": height.tap_stride,
            "width_stride": width.tap_stride,
        }

    def sink(self, partials: Arguments) -> Arguments:
        return {
            "out": self.target.arguments(),
            "post": chain_arguments(self.post),
            "partials": partials,
        }


def geometry_arguments(
    axes: tuple[Axis, ...], samples: int, in_channels: int, out_channels: int, first_output: int
) -> Arguments:
    depth, height, width = axes
    return {
        "depth": depth.arguments(),
        "height": height.arguments(),
        "width": width.arguments(),
        "samples": samples,
        "in_channels": in_channels,
        "out_channels": out_channels,
        "first_output": first_output,
    }


def source_arguments(x: View) -> Arguments:
    return {
        "data": x.address,
        "sample_stride": x.strides[SAMPLE],
        "channel_stride": x.strides[CHANNEL],
    }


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


def axes_of_passes(
    op: Convolution, x: View, weight: View, bundles: list[Bundle]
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
        choices.append(list(_phases(axis, together)) if op.transposed else [axis])
    # Rows that no tap reaches are filled as a whole.
    untouched = axis._replace(taps=0, stride=1, dilation=1, padding=0)
    for depth, height in itertools.product(*choices[:2]):
        for width in choices[2] if depth.taps * height.taps or not op.transposed else [untouched]:
            yield depth, height, width


def has_phased_rows(op: Convolution) -> bool:
    """Whether neighbouring rows of its result come from different passes."""
    return op.transposed and op.stride[-2:-1] > (1,)


def for_shrinking(
    op: Convolution, axes: tuple[Axis, ...], shrinking: Shrinking
) -> tuple[Axis, ...]:
    """Where a pool's first window starts in its padding, a row gets junk outputs there.

    So does its end, for the windows that only fill a sector.
    """
    depth, height, width = swapped(axes) if shrinking.swaps else axes
    padding = shrinking.windows[2].padding
    more = max(0, ceil_div(padding + width.first_output_offset, width.bundle)) if padding else 0
    last_start = (shrinking.row_windows(op.result_shape[-1]) - 1) * shrinking.windows[2].stride
    least = last_start // width.bundle + 1 if shrinking.row_unit > 1 else 0
    width = width._replace(
        output_size=max(width.output_size + more, least),
        padding=width.padding + more * width.stride,
        first_output_offset=width.first_output_offset - more * width.output_step,
    )
    return depth, height, width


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
            padding=(last * axis.dilation - origin) // axis.stride,
            output_step=axis.output_step * axis.stride,
            tap_stride=-period * axis.tap_stride,
            first_tap_offset=last * axis.tap_stride,
            first_output_offset=phase * axis.output_step,
            tap_counts=(max(1, axis.taps // period), ceil_div(axis.taps, period)),
            bundle=size,
            short_phases=short,
        )
