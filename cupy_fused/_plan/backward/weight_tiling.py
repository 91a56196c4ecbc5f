"""The ways grad/weight_tiled.cu can run, and a model of their cycles."""

import itertools
from collections.abc import Iterator
from functools import partial
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from ..._problem.layout import Shape
from ..card import Card
from ..conv import tables
from ..conv.passes import Axis
from ..conv.rates import instructions_of, overlapped
from ..conv.tables import Column
from ..conv.tile_shapes import CACHE_STEP_BYTES, OPERANDS
from ..launch import ceil_div, round_up
from .factors import Factor, Factors

_WARP_SHAPES = ((1, 1), (2, 1), (1, 2), (1, 3), (2, 2))
_MOST_WARPS = 16

# Beside its sums and the loads in flight.
_OTHER_REGISTERS = 32

# Cycles of a multiprocessor.
_PRODUCT = 1.5
_LOAD = 3.0
_LOAD_LATENCY = 900
_BOX = 300
_FLUSHED_UNIT = 300


class Layout(NamedTuple):
    """A block's tile of the weight, and how its warps share it."""

    row_units: int
    line_units: int
    row_warps: int
    line_warps: int
    turns: int
    resident_blocks: int
    dense_chunks: int
    shifted_chunks: int
    dense_batch: int
    shifted_batch: int
    window: Shape

    @property
    def warps(self) -> int:
        return self.row_warps * self.line_warps * self.turns


class Reach(NamedTuple):
    """One axis of the shifted box. The steps count staged coordinates."""

    extent: int
    stretch: int
    step: int
    tap_step: int
    position_step: int


class Box(NamedTuple):
    sizes: Shape
    words: int
    """Along the samples."""
    reaches: tuple[Reach, ...]
    positions: int
    staged: int
    """Positions of the shifted factor."""

    @property
    def dense_pitch(self) -> int:
        """A quarter warp reads four positions of two chunks, which this puts in different banks."""
        return self.positions + 4

    @property
    def shifted_pitch(self) -> int:
        return round_up(self.staged + 1, 8) + 1 + 3 * (self.reaches[2].position_step % 2)


class WeightTiling(NamedTuple):
    layout: Layout
    box: Box
    tiles: Shape
    """Along groups, dense channels, shifted channels and the filter's three axes."""
    boxes: Shape
    """Along samples and the three axes."""
    parts: int


def best_tiling(factors: Factors, card: Card) -> WeightTiling | None:
    if card.cores[0] not in ("wgmma", "mma") or factors.precision not in OPERANDS:
        return None
    typical = factors.typical()
    options = _table(typical, card, list(layouts(typical)), roughly=True)
    if not options or not tables.length(options):
        return None
    layout = tables.row(options.layout, int(np.argmin(cycles(typical, card, options))))
    return min(tilings(factors, card, layout), key=partial(cycles, factors, card), default=None)


def samples_in_word(factors: Factors) -> int:
    return OPERANDS[factors.precision].channels // 4


def shared_bytes(factors: Factors, layout: Layout, box: Box) -> int:
    chunks = layout.dense_chunks * box.dense_pitch + layout.shifted_chunks * box.shifted_pitch + 1
    return 4 * box.positions + 16 * OPERANDS[factors.precision].limbs * chunks


def layouts(factors: Factors) -> Iterator[Layout]:
    dense_chunks, chunks = (ceil_div(side.channels, 4) for side in (factors.dense, factors.shifted))
    chunk_counts = sorted({min(chunks, most) for most in (1, 2, 4, 8, 16, 32)})
    for window, shifted, (rows, lines), row_warps in itertools.product(
        _windows(factors.taps), chunk_counts, _WARP_SHAPES, (1, 2, 4)
    ):
        line_warps = ceil_div(shifted * prod(window), 8 * lines)
        if 4 * rows * row_warps >= max(5, dense_chunks) or row_warps * line_warps > _MOST_WARPS:
            continue
        dense = min(dense_chunks, 8 * rows * row_warps)
        turns = max(1, 4 // (row_warps * line_warps))
        for resident in (1, 2, 3, 4):
            scheduler_warps = ceil_div(resident * row_warps * line_warps * turns, 4)
            spare = min(256, 512 // scheduler_warps) // 8 * 8 - 32 * rows * lines - _OTHER_REGISTERS
            most = min(32, spare) // (4 * samples_in_word(factors))
            if spare >= 16:
                yield Layout(
                    rows,
                    lines,
                    row_warps,
                    line_warps,
                    turns,
                    resident,
                    dense,
                    shifted,
                    _whole_batch(dense, most),
                    _whole_batch(shifted, most),
                    window,
                )


def _whole_batch(chunks: int, most: int) -> int:
    batch = ceil_div(chunks, ceil_div(chunks, most))
    while chunks % batch:
        batch -= 1
    return batch


def _windows(taps: Shape) -> list[Shape]:
    """Whole filters, planes and rows, then pieces of a row."""
    _, height, width = taps
    pieces = {ceil_div(width, ceil_div(width, most)) for most in (1, 8, 32, 128)}
    rows = {ceil_div(height, ceil_div(height, most)) for most in (1, 4, 8, height)}
    windows = {taps, *((1, count, width) for count in rows), *((1, 1, size) for size in pieces)}
    return sorted(window for window in windows if prod(window) <= 384)


def tilings(
    factors: Factors, card: Card, layout: Layout, roughly: bool = False
) -> list[WeightTiling]:
    table = _table(factors, card, [layout], roughly)
    return tables.rows(table) if table else []


def _table(
    factors: Factors, card: Card, options: list[Layout], roughly: bool
) -> WeightTiling | None:
    """Each layout with each box that it has room for; see tables.py."""
    if not options:
        return None
    layout = tables.stacked(options)
    layout = layout._replace(window=tuple(np.array([each.window for each in options]).T))
    room: Column = (card.shared_bytes - CACHE_STEP_BYTES + 1024) // layout.resident_blocks - 1024
    words = ceil_div(factors.samples, samples_in_word(factors))
    position_bytes = 16 * OPERANDS[factors.precision].limbs
    chunks = layout.dense_chunks + layout.shifted_chunks
    limits = np.minimum(512, room // (position_bytes * chunks)).tolist()
    shapes = {
        most: np.array([(*box, n) for box, n in _box_shapes(factors.sizes, words, most, roughly)])
        for most in set(limits)
    }
    of = np.repeat(np.arange(len(limits)), [len(shapes[most]) for most in limits])
    *sizes, box_words = np.concatenate([shapes[most] for most in limits]).T
    layout = tables.taken(layout, of)

    reaches = tuple(map(_reach, factors.shifted.axes, sizes, layout.window))
    staged = box_words * prod(reach.extent for reach in reaches)
    box = Box(tuple(sizes), box_words, reaches, round_up(box_words * prod(sizes), 8), staged)
    tiles = (
        factors.groups,
        ceil_div(factors.dense.channels, 4 * layout.dense_chunks),
        ceil_div(factors.shifted.channels, 4 * layout.shifted_chunks),
        *map(ceil_div, factors.taps, layout.window),
    )
    boxes = (ceil_div(words, box_words), *map(ceil_div, factors.sizes, sizes))
    parts = card.multiprocessors * layout.resident_blocks // prod(tiles)
    table = WeightTiling(layout, box, tiles, boxes, np.maximum(1, np.minimum(parts, prod(boxes))))
    return tables.taken(table, shared_bytes(factors, layout, box) <= room[of])


def _box_shapes(sizes: Shape, words: int, most: int, roughly: bool) -> set[tuple[Shape, int]]:
    """Each axis is cut evenly, and gets the positions that the faster axes leave."""
    shapes = set()
    budgets = {max(8, int(most * 0.75**i)) for i in range(0, 8, 2 if roughly else 1)} | {8}
    for budget, width in itertools.product(budgets, (512,) if roughly else (16, 32, 64, 128, 512)):
        if roughly and sizes[1] > 1:
            width = 32
        box = []
        for size in (*sizes[::-1], words):
            box.append(ceil_div(size, ceil_div(size, max(1, min(budget, width)))))
            budget = width = budget // box[-1]
        shapes.add((tuple(box[2::-1]), box[3]))
    return shapes


def _reach(axis: Axis, size: int, taps: int) -> Reach:
    common = gcd(axis.stride, axis.dilation)
    stride, dilation = axis.stride // common, axis.dilation // common
    shared = (size - 1) * stride + (taps - 1) * dilation + 1
    overlapping = shared, shared, common, dilation * (taps > 1), stride * (size > 1)
    apart = size * taps, size, axis.stride, size, 1
    return Reach._make(map(partial(np.where, shared < size * taps), overlapping, apart))


def cycles(factors: Factors, card: Card, tiling: WeightTiling) -> Column:
    layout, box = tiling.layout, tiling.box
    limbs = OPERANDS[factors.precision].limbs
    units = layout.row_units * layout.line_units
    step = limbs * overlapped(8 * units * _PRODUCT, 8 * (layout.row_units + layout.line_units) + 2)
    sharing = layout.warps * layout.resident_blocks
    uneven = round_up(sharing, 4) / sharing
    multiply = box.positions / 8 * layout.row_warps * layout.line_warps * step * uneven
    multiply_alone = ceil_div(box.positions // 8, layout.turns) * limbs * (48 * units + 40)

    sides = (
        (factors.dense, box.positions, layout.dense_chunks, layout.dense_batch, box.sizes[2]),
        (
            factors.shifted,
            box.staged,
            layout.shifted_chunks,
            layout.shifted_batch,
            box.reaches[2].stretch,
        ),
    )
    stage, items, item_time = 0.0, 0, 0.0
    for side, positions, chunks, batch, row in sides:
        count = ceil_div(positions, 32) * chunks // batch
        instructions, memory = _staging(factors, side, batch, row)
        stage += count * overlapped(instructions / 4, memory)
        items += count
        item_time += count * (_LOAD_LATENCY + 2 * instructions)
    stage_alone = ceil_div(items, layout.warps) * item_time / items
    alone = np.maximum(stage, stage_alone) + np.maximum(multiply, multiply_alone) + _BOX

    blocks = prod(tiling.tiles) * tiling.parts
    each = ceil_div(blocks, card.multiprocessors)
    per_box = overlapped(each * (multiply + stage), ceil_div(each, layout.resident_blocks) * alone)
    flush = each * layout.warps * units * _FLUSHED_UNIT
    return ceil_div(prod(tiling.boxes), tiling.parts) * per_box + flush


def _staging(factors: Factors, side: Factor, batch: int, row: int) -> tuple[Column, Column]:
    """The instructions of one warp's batch, and its cycles on the way from memory."""
    values = 4 * batch * samples_in_word(factors)
    loads = values / side.longest_run
    each = 1.5 + instructions_of(side.pre) + 7 * (OPERANDS[factors.precision].limbs - 1)
    lines = 16 if side.channels_last else _LOAD + 32 / row
    return 70 + 4 * loads + values * each, loads * lines
