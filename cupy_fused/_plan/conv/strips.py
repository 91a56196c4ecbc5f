"""The ways the rolling kernel can run a pass, in the terms of conv/rolling.cu and strips.cuh."""

from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

import numpy as np

from ..card import Card
from ..chains import Chain, operands_of
from ..launch import ceil_div, round_up
from ..views import CHANNEL, INNER
from .axes import Axis
from .boxes import takes_shrinking
from .kernels import Rolling
from .passes import Pass
from .shrinking import POSITIONS, WINDOWS
from .tables import Column, stacked, taken

THREADS = Rolling.threads
MOST_LANES = 32

_FILE_REGISTERS = 65536
_MOST_REGISTERS = 255

# For addresses, counters and the temporaries of the steps.
_SPARE_REGISTERS = 24

# Of a stride times its dilation. Spare columns past the end then stay within 32-bit indices.
_LONGEST_LEAP = 2**14

_STRIP_ROWS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64])
_LANES = np.array([MOST_LANES, 24, 16, 12, 8])


class Walk(NamedTuple):
    """What is compiled in of a strip."""

    channels: int
    columns: int
    inputs: int
    """The channels of x that it reads."""
    loads: int
    """In each step."""
    resident_blocks: int


class Striping(NamedTuple):
    walk: Walk
    lanes: int
    rows: int
    strip_rows: int
    channel_tiles: int
    row_tiles: int
    row_strips: int
    planes: int
    panels: int
    phases: int

    @property
    def block_strips(self) -> int:
        return THREADS // self.lanes

    @property
    def blocks(self) -> int:
        batches = ceil_div(self.panels * self.planes * self.row_strips, self.block_strips)
        return batches * self.row_tiles * self.channel_tiles * self.phases

    @property
    def panel_parts(self) -> int:
        return self.planes * self.row_tiles * self.row_strips


def spacing(axis: Axis) -> int:
    """Between results that read the same inputs."""
    return axis.dilation // gcd(axis.stride, axis.dilation)


def strip_stride(axis: Axis) -> int:
    """In taps, from one result of a strip to the next."""
    return axis.stride // gcd(axis.stride, axis.dilation)


def steps_of_a_result(one: Pass) -> int:
    height = one.axes[1]
    return ceil_div(height.taps, strip_stride(height))


def stripings(one: Pass, card: Card, real_bytes: int) -> Striping | None:
    """A table; see tables.py."""
    walks = [*_walks(one)] if "sliding" in card.cores and real_bytes == 4 and _suits(one) else []
    if not walks:
        return None
    depth, height, width = one.axes
    grid = np.meshgrid(np.arange(len(walks)), _LANES, _STRIP_ROWS, indexing="ij")
    index, lanes, longest = (each.ravel() for each in grid)
    walk = taken(stacked(walks), index)
    runs = one.out.shape[CHANNEL] // walk.channels
    lanes = np.minimum(lanes, runs)
    rows: Column = height.output_size
    row_strips: Column = _strips_along(width.output_size, spacing(width), walk.columns)
    if len(one.x.shape) == 3:
        folded = np.minimum(row_strips, THREADS // lanes)
        rows, row_strips = ceil_div(row_strips, folded), folded
    spaced_rows = ceil_div(rows, spacing(height))
    strip_rows: Column = ceil_div(spaced_rows, ceil_div(spaced_rows, longest))
    strip_rows = round_up(strip_rows, one.shrinking.windows[1].taps)
    tiles = ceil_div(runs, lanes), _strips_along(rows, spacing(height), strip_rows)
    table = Striping(
        walk,
        lanes,
        rows,
        strip_rows,
        *tiles,
        row_strips,
        depth.output_size,
        one.samples,
        one.phases,
    )
    _, distinct = np.unique((index * 64 + lanes) * 128 + strip_rows, return_index=True)
    table = taken(table, np.sort(distinct))
    return taken(table, table.blocks < 2**31)


def _suits(one: Pass) -> bool:
    planes, *windows = one.shrinking.windows
    pooled = (axis for axis, each in zip(one.axes[1:], windows, strict=True) if each.taps > 1)
    return (
        one.x.strides[CHANNEL] == one.out.strides[CHANNEL] == 1
        and 0 < one.in_channels * one.taps <= THREADS
        and one.in_channels.bit_count() == 1
        and all(axis.stride * axis.dilation <= _LONGEST_LEAP for axis in one.axes)
        and all(strip_stride(axis) <= axis.taps for axis in one.axes[1:])
        and takes_shrinking(one)
        and planes.taps == 1
        and all(spacing(axis) == 1 for axis in pooled)
    )


def _walks(one: Pass) -> Iterator[Walk]:
    depth, height, width = one.axes
    for channels in (8, 4, 2, 1):
        inputs = max(1, channels // one.out_channels) * one.in_channels
        whole = one.out_channels % channels == 0 or channels % one.out_channels == 0
        packs = one.out.longest_run(CHANNEL, one.out.shape[CHANNEL]) >= channels
        if not (whole and packs and one.x.packs(CHANNEL, inputs)):
            continue
        for columns in (a for a in (8, 6, 4, 2) if _holds_windows(one, a)):
            span = (columns - 1) * strip_stride(width) + width.taps
            walk = Walk(channels, columns, inputs, depth.taps * strip_stride(height) * span, 0)
            registers = _registers(one, walk)
            if registers <= _MOST_REGISTERS:
                resident = _FILE_REGISTERS // THREADS // (8 * ceil_div(registers, 8))
                yield walk._replace(resident_blocks=min(resident, 6))


def _holds_windows(one: Pass, columns: int) -> bool:
    taps = one.shrinking.windows[2].taps
    return columns % taps == 0 and (columns != 6 or taps % 3 == 0)


def _registers(one: Pass, walk: Walk) -> int:
    weights = walk.channels * one.in_channels * one.taps
    sums = walk.channels * walk.columns * steps_of_a_result(one)
    loads = walk.loads * (walk.inputs + ceil_div(walk.inputs * one.x.item_size, 4))
    pre = walk.inputs * _operand_words(one.pre, walk.loads)
    post = walk.channels * (
        _operand_words(one.post, walk.columns) + 4 * one.measures + 2 * one.sums
    )
    windows = walk.columns // one.shrinking.windows[2].taps
    post += walk.channels * {POSITIONS: 1, WINDOWS: windows}.get(one.shrinking.scope, 0)
    return weights + sums + loads + pre + post + walk.columns + _SPARE_REGISTERS


def _operand_words(chain: Chain, positions: int) -> int:
    """For one channel."""
    return sum(
        ceil_div(view.item_size, 4) * (positions if view.strides[INNER] else 1)
        for view in operands_of(chain)
    )


def _strips_along(size: Column, apart: int, length: Column) -> Column:
    bunches, rest = np.divmod(size, apart * length)
    return bunches * apart + np.minimum(rest, apart)
