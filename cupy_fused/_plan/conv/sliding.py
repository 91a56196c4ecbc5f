"""Launches of the sliding convolution kernel."""

from ..arguments import Arguments
from ..builder import Builder
from ..chains import chain_arguments, chain_code
from ..launch import ceil_div, divisor
from ..views import CHANNEL
from . import kernels
from .boxes import COLUMNS, Box, Boxing, Move, skew
from .passes import Pass
from .shrinking import WINDOWS

_TERMS_PER_FLUSH = 128


def launch(builder: Builder, one: Pass, boxing: Boxing, partials: Arguments) -> None:
    depth, height, width = one.axes
    patch, inputs, outputs = boxing.patch, boxing.inputs, boxing.outputs
    run = 1 if one.shrinking.scope == WINDOWS else outputs.move.run
    kernel = kernels.Sliding(
        **one.configuration(run, outputs.move.axis),
        **one.shrinking_configuration(run),
        resident_blocks=boxing.resident_blocks,
        pre=chain_code(one.pre, inputs.move.axis, inputs.move.run),
        weight=one.weight.element,
        loads=_move_type(inputs.move),
        stores=_move_type(outputs.move),
        channels=patch.channels,
        rows=patch.rows,
        window_rows=patch.window_rows,
        window_columns=width.taps,
        row_stride=height.stride,
        column_stride=width.stride,
        row_dilation=height.dilation,
        column_dilation=width.dilation,
        skew=skew(width, inputs.move),
        flushes=patch.flushes,
    )
    channel_tiles, plane_tiles, row_tiles, column_tiles = map(divisor, boxing.tiles)
    planes, rows, columns = one.shrinking.windows
    arguments = {
        "geometry": one.geometry(),
        "phases": one.phasing(),
        "x": one.source(),
        "filter": one.filter(),
        "pre": chain_arguments(one.pre),
        "sink": one.sink(partials),
        "inputs": _box(inputs, boxing.weights),
        "outputs": _box(outputs, boxing.weights + inputs.size),
        "channels": one.out.shape[CHANNEL],
        "block_channels": outputs.channels,
        "block_rows": outputs.rows,
        "channel_tiles": channel_tiles,
        "column_tiles": column_tiles,
        "row_tiles": row_tiles,
        "plane_tiles": plane_tiles,
        "column_patches": divisor(outputs.columns // COLUMNS),
        "row_patches": divisor(outputs.rows // patch.rows),
        "group_channels": divisor(one.out_channels),
        "steps": divisor(patch.steps),
        "row_steps": divisor(height.taps // patch.window_rows),
        "depth_steps": divisor(depth.taps),
        "steps_per_flush": ceil_div(_TERMS_PER_FLUSH, patch.window_rows * width.taps),
        "shrink": one.shrinker(),
        "plane_windows": divisor(outputs.planes // planes.taps),
        "row_windows": divisor(outputs.rows // rows.taps),
        "column_windows": divisor(outputs.columns // columns.taps),
    }
    builder.launch(kernel, boxing.blocks, arguments, boxing.shared_bytes)


def _move_type(move: Move) -> str:
    return f"Move<{', '.join(map(str, move))}>"


def _box(box: Box, start: int) -> Arguments:
    return {
        "start": start,
        "channel_pitch": box.channel_pitch,
        "plane_pitch": box.rows * box.columns,
        "row_pitch": divisor(box.columns),
        "planes": divisor(box.planes),
        "stretches": divisor(box.stretches),
    }
