"""The ways the sliding kernel can run a pass, in the terms of conv/sliding.cu and boxes.cuh."""

from math import lcm, prod
from typing import NamedTuple

import numpy as np

from ..card import Card
from ..launch import ceil_div, power_of_two_from, round_up
from ..views import CHANNEL, INNER, View
from .axes import Axis
from .passes import Pass
from .shrinking import NOTHING, POSITIONS, WINDOWS
from .tables import Column, taken
from .tile_shapes import reads_channels_last, writes_channels_last

COLUMNS = 4

# A sum of up to this many terms is taken in one level. Rounding all one way, it stays in bounds.
UNFLUSHED_TERMS = 320

# The products of one window are unrolled, and should stay in the instruction cache.
_MOST_WINDOW_PRODUCTS = 1200

# With more input channels in a group, boxes get too small or tensor cores are faster.
_MOST_IN_CHANNELS = 32


class Patch(NamedTuple):
    """A thread's sums, each row of them `COLUMNS` wide."""

    channels: int
    rows: int
    window_rows: int
    steps: int
    window_weights: int
    flushes: bool

    @property
    def sums(self) -> int:
        return self.channels * self.rows * COLUMNS


class Move(NamedTuple):
    across: int
    channels: int
    columns: int
    lines: int
    positions: int

    @property
    def run(self) -> int:
        return self.channels * self.columns

    @property
    def axis(self) -> int:
        return CHANNEL if self.channels > 1 else INNER

    @property
    def stretch(self) -> int:
        return 32 // self.across * self.positions * self.columns


class Box(NamedTuple):
    channels: int
    planes: int
    rows: int
    columns: int
    move: Move

    @property
    def channel_pitch(self) -> int:
        # An odd number of quads spreads neighbouring channels over the banks.
        return self.planes * self.rows * self.columns | 4

    @property
    def size(self) -> int:
        return self.channels * self.channel_pitch

    @property
    def stretches(self) -> int:
        return ceil_div(self.rows * self.columns, self.move.stretch)

    @property
    def moves(self) -> int:
        lines = ceil_div(self.channels, self.move.across * self.move.channels) * self.planes
        return ceil_div(lines, self.move.lines) * self.stretches


class Boxing(NamedTuple):
    patch: Patch
    inputs: Box
    outputs: Box
    tiles: tuple[int, ...]
    """How many boxes cover a sample's channels, planes, rows and columns."""
    panels: int
    phases: int
    weights: int
    shared_bytes: int

    @property
    def blocks(self) -> int:
        return self.panels * self.phases * prod(self.tiles)

    @property
    def panel_parts(self) -> int:
        return prod(self.tiles[1:]) * self.outputs.planes * self.outputs.stretches

    @property
    def resident_blocks(self) -> int:
        """As far as registers decide."""
        return 4 if self.patch.sums <= 16 and not self.patch.flushes else 2


def boxings(one: Pass, card: Card, real_bytes: int) -> Boxing | None:
    """A table; see tables.py."""
    if "sliding" not in card.cores or not one.taps or not 0 < one.in_channels <= _MOST_IN_CHANNELS:
        return None
    patch, pools = _patch(one, real_bytes), one.shrinking.scope == WINDOWS
    if patch is None or not takes_shrinking(one) or (pools and writes_channels_last(one)):
        return None
    depth, height, width = one.axes
    loads, stores = _moves(one)
    widths = (32, 64, 128, 256) if height.output_size > 1 else (128, 512, 1024, 2048)
    window = [each.taps for each in one.shrinking.windows]
    extents = (
        _block_channels(one, patch),
        _extents(depth, window[0], (1, 2, 4, 8, 16)),
        _extents(height, lcm(patch.rows, window[1]), (4, 8, 16, 32, 64)),
        _extents(width, lcm(COLUMNS, window[2]), widths),
    )
    grid: list[Column] = [*np.meshgrid(*map(list, extents), indexing="ij")]
    channels, planes, rows, columns = (each.ravel() for each in grid)
    read = ceil_div(channels, one.out_channels) * one.in_channels
    staged_columns = round_up(skew(width, loads) + _span(width, columns), COLUMNS)
    spans = _span(depth, planes), _span(height, rows), staged_columns
    inputs, outputs = Box(read, *spans, loads), Box(channels, planes, rows, columns, stores)
    weights = channels // patch.channels * patch.steps * patch.window_weights
    shared_bytes = (weights + inputs.size + outputs.size) * real_bytes
    sizes = one.out.shape[CHANNEL], *(axis.output_size for axis in one.axes)
    tiles = tuple(map(ceil_div, sizes, (channels, planes, rows, columns)))
    whole_moves = (read % loads.channels == 0) & (channels % stores.channels == 0)
    # With huge strides `shared_bytes` overflows, which a product of floats does not.
    fits = (prod(spans, start=1.0) <= card.shared_bytes) & (shared_bytes <= card.shared_bytes)
    table = Boxing(patch, inputs, outputs, tiles, one.samples, one.phases, weights, shared_bytes)
    return taken(table, whole_moves & fits & (table.blocks < 2**31))


def takes_shrinking(one: Pass) -> bool:
    """For the sliding and the rolling kernel. The outputs of other passes are out of reach."""
    if one.shrinking.scope != WINDOWS:
        return one.shrinking.scope in (NOTHING, POSITIONS)
    windows = one.shrinking.windows
    splits_windows = any(one.is_phased(i) and each.taps > 1 for i, each in enumerate(windows))
    return all(each.is_plain for each in windows) and not (splits_windows or one.is_phased(2))


def _patch(one: Pass, real_bytes: int) -> Patch | None:
    depth, height, width = one.axes
    flushes = one.in_channels * one.taps > UNFLUSHED_TERMS and real_bytes == 4
    most_sums = 32 if flushes or real_bytes == 8 else 64
    for channels in (count for count in range(8, 0, -1) if one.out_channels % count == 0):
        rows = 1 if len(one.x.shape) == 3 else 4 if channels <= 2 else 2
        sums = channels * rows * COLUMNS
        if sums <= most_sums and sums * width.taps <= _MOST_WINDOW_PRODUCTS:
            whole = sums * width.taps * height.taps <= _MOST_WINDOW_PRODUCTS
            window_rows = height.taps if whole else 1
            steps = one.in_channels * depth.taps * height.taps // window_rows
            weights = round_up(channels * window_rows * width.taps, 4)
            return Patch(channels, rows, window_rows, steps, weights, flushes)
    return None


def skew(width: Axis, loads: Move) -> int:
    """Columns before the first that is needed, so that runs of x start aligned."""
    return -width.padding % loads.columns


def _moves(one: Pass) -> tuple[Move, Move]:
    depth, _, width = one.axes
    packs_input = one.op.padding_mode == "zeros" and width.output_step == 1
    loads = _move(one.x, width.input_size if packs_input else 1, depth.taps)
    stores = _move(one.out, width.output_size if width.output_step == 1 else 1, depth.taps)
    if packs_input and not reads_channels_last(one) and not writes_channels_last(one):
        # Of the nine pairs of runs that a layer's sizes can allow, this leaves five.
        stores = _move(one.out, min(stores.columns, loads.columns), depth.taps)
        loads = _move(one.x, min(loads.columns, 2 * stores.columns), depth.taps)
    return loads, stores


def _move(view: View, columns: int, planes: int) -> Move:
    """About 16 values for each thread, in runs that divide the channels or `columns`."""
    channels = view.shape[CHANNEL]
    if view.strides[CHANNEL] == 1 and channels > 1:
        run = view.longest_run(CHANNEL, channels, most=4)
        return Move(min(4, power_of_two_from(channels // run)), run, 1, 1, 4)
    run = view.longest_run(len(view.shape) - 1, columns, most=COLUMNS)
    lines = min(4, power_of_two_from(channels * planes))
    return Move(1, 1, run, lines, (4 if lines > 2 else 8) // run)


def _block_channels(one: Pass, patch: Patch) -> set[int]:
    """Divisors of a group, or whole groups."""
    parts = range(patch.channels, min(one.out_channels, 64) + 1, patch.channels)
    groups = {min(one.op.groups, 2**power) for power in range(8)}
    return {size for size in parts if one.out_channels % size == 0} | {
        count * one.out_channels for count in groups
    }


def _extents(axis: Axis, unit: int, limits: tuple[int, ...]) -> set[int]:
    size = axis.output_size
    return {round_up(ceil_div(size, ceil_div(size, limit)), unit) for limit in limits}


def _span(axis: Axis, outputs: int) -> int:
    return (outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1
