"""A convolution as forward passes in three dimensions, the one form that the kernels know."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

from ..._problem.layout import Shape, dense_strides
from ..._problem.operations import Convolution
from ..arguments import Address, Arguments, Struct
from ..chains import Chain, chain_arguments, chain_code, has_sums
from ..kernels import Enumerator
from ..launch import ceil_div, divisor
from ..views import CHANNEL, CHANNELS_SECOND, SAMPLE, View
from .axes import Axis
from .kernels import Shrinker
from .shrinking import WHOLE, WINDOWS, Shrinking, Shrunk, swapped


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
    def sums(self) -> bool:
        return has_sums(self.post)

    @property
    def before_store(self) -> Chain:
        return [step for step in self.post if not step.aside]

    @property
    def aside(self) -> Chain:
        return [step for step in self.post if step.aside]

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
    def phases(self) -> int:
        return prod(axis.phasing.phases for axis in self.axes)

    @property
    def evenness(self) -> float:
        """The share of its `taps` that a phase has on average."""
        return prod(axis.mean_taps / axis.taps for axis in self.axes if axis.taps)

    @property
    def filters(self) -> int:
        """Each has `out_channels`."""
        return self.op.groups * self.phases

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
            "post": chain_code(self.before_store, axis, output_run),
            "aside": chain_code(self.aside, axis, output_run),
            **self.phase_configuration(),
            "padding": Enumerator(self.op.padding_mode),
            "output_run": output_run,
            "measures": self.measures,
            "sums": self.sums,
        }

    def phase_configuration(self) -> dict[str, int]:
        """The fields of `kernels.Filtering`."""
        runs = [(1 << i, axis.phasing) for i, axis in enumerate(self.axes)]
        return {
            "rank": len(self.x.shape) - 2,
            "phased": sum(bit for bit, run in runs if run.phases > 1),
            "uneven": sum(bit for bit, run in runs if run.long_phases < run.phases),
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
            axes[name] = Struct(
                "PooledAxis", windows=windows, step=step, place_stride=pooled_steps[i]
            )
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

    def phasing(self) -> Arguments:
        axes = [axis.phase_arguments() for axis in self.axes]
        return Struct("Phases", count=divisor(self.phases), axes=axes)

    def bundle_ends(self) -> Arguments:
        width = self.axes[2]
        first = width.first_output_offset
        last = first + (width.output_size - 1) * width.output_step
        return {"first_phase": -first, "phase_end": self.op.result_shape[-1] - last}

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
            "post": chain_arguments(self.before_store),
            "aside": chain_arguments(self.aside),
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


def partials_arguments(
    address: Address | None, channels: int, first_part: int, panel_parts: int
) -> Arguments:
    return {
        "data": address,
        "channels": channels,
        "first_part": first_part,
        "panel_parts": panel_parts,
    }


def source_arguments(x: View) -> Arguments:
    return {
        "data": x.address,
        "sample_stride": x.strides[SAMPLE],
        "channel_stride": x.strides[CHANNEL],
    }


def has_phased_rows(op: Convolution) -> bool:
    """Whether neighbouring rows of its result come from different phases."""
    return op.transposed and op.stride[-2:-1] > (1,)


def for_shrinking(axes: tuple[Axis, ...], shrinking: Shrinking) -> tuple[Axis, ...]:
    """Where a pool's first window starts in its padding, a row gets junk outputs there."""
    depth, height, width = swapped(axes) if shrinking.swaps else axes
    padding = shrinking.windows[2].padding
    more = max(0, ceil_div(padding + width.first_output_offset, width.bundle)) if padding else 0
    width = width._replace(
        output_size=width.output_size + more,
        padding=width.padding + more * width.stride,
        first_output_offset=width.first_output_offset - more * width.output_step,
    )
    return depth, height, width
