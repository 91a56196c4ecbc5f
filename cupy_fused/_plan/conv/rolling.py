"""Launches of the rolling convolution kernel."""

from ..arguments import Arguments
from ..builder import Builder
from ..chains import chain_arguments, chain_code
from ..launch import divisor
from ..views import CHANNEL
from . import kernels
from .passes import Pass
from .strips import MOST_LANES, Striping, spacing, strip_stride


def launch(builder: Builder, one: Pass, striping: Striping, partials: Arguments) -> None:
    depth, height, width = one.axes
    walk = striping.walk
    kernel = kernels.Rolling(
        **one.configuration(walk.channels),
        **one.shrinking_configuration(walk.channels),
        resident_blocks=walk.resident_blocks,
        pre=chain_code(one.pre, CHANNEL, walk.inputs),
        weight=one.weight.element,
        channels=walk.channels,
        columns=walk.columns,
        group_inputs=one.in_channels,
        group_outputs=one.out_channels,
        depth_taps=depth.taps,
        row_taps=height.taps,
        column_taps=width.taps,
        row_stride=strip_stride(height),
        column_stride=strip_stride(width),
    )
    arguments = {
        "geometry": one.geometry(),
        "phases": one.phasing(),
        "x": one.source(),
        "filter": one.filter(),
        "pre": chain_arguments(one.pre),
        "sink": one.sink(partials),
        "striping": {
            "channels": one.out.shape[CHANNEL],
            "rows": striping.rows,
            "strip_rows": striping.strip_rows,
            "block_strips": striping.block_strips,
            "lanes": divisor(striping.lanes),
            "channel_tiles": divisor(striping.channel_tiles),
            "row_tiles": divisor(striping.row_tiles),
            "row_strips": divisor(striping.row_strips),
            "planes": divisor(striping.planes),
            "row_spacing": divisor(spacing(height)),
            "column_spacing": divisor(spacing(width)),
        },
        "shrink": one.shrinker(),
    }
    weights = one.in_channels * one.taps * (MOST_LANES + 1) * walk.channels
    builder.launch(kernel, striping.blocks, arguments, weights * builder.real_bytes)
