"""Launches of the direct convolution kernel."""

from typing import NamedTuple

from ..arguments import Arguments
from ..builder import Builder
from ..chains import chain_arguments, chain_code
from ..launch import ceil_div, divisor, power_of_two_from
from ..views import CHANNEL
from . import kernels
from .passes import Pass
from .tile_shapes import writes_channels_last


class Blocking(NamedTuple):
    """A thread's sums, and the stretches of 32 * `positions` positions in each sample."""

    channels: int
    positions: int
    panels: int
    panel_parts: int
    warps: int


def blocking(one: Pass) -> Blocking:
    # Without taps it only stores, and a thread's channels should then fill half a sector.
    most = 8 if writes_channels_last(one) and not one.taps else 4
    channels = min(most, power_of_two_from(one.out_channels))
    positions = 4 if one.positions > 32 else 1
    parts = ceil_div(one.positions, 32 * positions)
    warps = one.samples * one.filters * parts * ceil_div(one.out_channels, channels)
    return Blocking(channels, positions, one.samples, parts, warps)


def launch(builder: Builder, one: Pass, blocks: Blocking, partials: Arguments) -> None:
    run = one.target.longest_run(CHANNEL, one.out_channels, blocks.channels)
    kernel = kernels.Direct(
        **one.configuration(run),
        pre=chain_code(one.pre),
        weight=one.weight.element,
        channels=blocks.channels,
        positions=blocks.positions,
        whole_patches=one.out_channels % blocks.channels == 0,
        threads=128,
    )
    _, height, width = one.axes
    arguments = {
        "geometry": one.geometry(),
        "phases": one.phasing(),
        "x": one.source(),
        "filter": one.filter(),
        "pre": chain_arguments(one.pre),
        "sink": one.sink(partials),
        "positions": one.positions,
        "channel_blocks": divisor(ceil_div(one.out_channels, blocks.channels)),
        "position_blocks": divisor(blocks.panel_parts),
        "groups": divisor(one.op.groups),
        "output_width": divisor(width.output_size),
        "output_height": divisor(height.output_size),
    }
    builder.launch(kernel, ceil_div(32 * blocks.warps, kernel.threads), arguments)
