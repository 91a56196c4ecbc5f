"""The ways grad/weight_tiled.cu can run, a model of their cycles, and their launch."""

import itertools
from collections.abc import Iterator
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from ..._problem.layout import Shape
from ..builder import Builder
from ..card import Card
from ..conv import tables
from ..conv.rates import instructions_of, overlapped
from ..conv.tables import Column
from ..conv.tile_shapes import CACHE_STEP_BYTES, OPERANDS
from ..launch import ceil_div, divisor, round_up
from .factors import Factor, Factors
from .kernels import WeightTiled
from .partials import Partials, Way, merge_cycles
from .weight_boxes import (
    Box,
    Placing,
    WeightTiling,
    boxing,
    stacked_layouts,
    summing_blocks,
    totals_bytes,
    whole_batch,
    windows_of,
    with_boxes,
)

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


def ways(factors: Factors, card: Card) -> Iterator[Way]:
    if tiling := best_tiling(factors, card):
        merging = merge_cycles(factors, card, tiling.parts * tiling.layout.turns)
        yield Way(cycles(factors, card, tiling) + merging, partial(_launch, factors, tiling))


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
    chunks = (
        layout.dense_chunks * _dense_pitch(box)
        + layout.shifted_chunks * box.pitch(box.staged + 1)
        + 1
    )
    totals = _rows_of_totals(factors, box) * totals_bytes(factors, layout)
    return 4 * box.positions + 16 * OPERANDS[factors.precision].limbs * chunks + totals


def _rows_of_totals(factors: Factors, box: Box) -> int:
    return ceil_div(box.positions if factors.sums_dense else box.staged, 32)


def _dense_pitch(box: Box) -> int:
    """A quarter warp reads four positions of two chunks, which this puts in different banks."""
    return box.positions + 4


def layouts(factors: Factors) -> Iterator[Layout]:
    dense_chunks, chunks = (ceil_div(side.channels, 4) for side in (factors.dense, factors.shifted))
    chunk_counts = sorted({min(chunks, most) for most in (1, 2, 4, 8, 16, 32)})
    for window, shifted, (rows, lines), row_warps in itertools.product(
        windows_of(factors.taps), chunk_counts, _WARP_SHAPES, (1, 2, 4)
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
                    whole_batch(dense, most),
                    whole_batch(shifted, most),
                    window,
                )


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
    layout = stacked_layouts(options)
    position_bytes = 16 * OPERANDS[factors.precision].limbs
    chunks = layout.dense_chunks + layout.shifted_chunks
    limits = _room(card, layout) // (position_bytes * chunks)
    table = with_boxes(factors, layout, limits, samples_in_word(factors), roughly)
    parts = card.multiprocessors * table.layout.resident_blocks // prod(table.tiles)
    table = table._replace(parts=np.maximum(1, np.minimum(parts, prod(table.boxes))))
    fits = shared_bytes(factors, table.layout, table.box) <= _room(card, table.layout)
    return tables.taken(table, fits)


def _room(card: Card, layout: Layout) -> Column:
    return (card.shared_bytes - CACHE_STEP_BYTES + 1024) // layout.resident_blocks - 1024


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


def _launch(factors: Factors, tiling: WeightTiling, builder: Builder) -> Partials:
    dense, shifted, layout, box = factors.dense, factors.shifted, tiling.layout, tiling.box
    operands = OPERANDS[factors.precision]
    word = samples_in_word(factors)
    partials = Partials.of(builder, factors, tiling.parts * layout.turns)
    rows = _rows_of_totals(factors, box) * summing_blocks(factors, tiling)
    partials = partials.with_totals(builder, factors, rows)
    kernel = WeightTiled(
        threads=32 * layout.warps,
        resident_blocks=layout.resident_blocks,
        **dense.configuration("dense", dense.longest_run),
        **shifted.configuration("shifted", shifted.longest_run),
        operands=operands.name,
        row_units=layout.row_units,
        line_units=layout.line_units,
        dense_batch=layout.dense_batch,
        shifted_batch=layout.shifted_batch,
        **factors.summing,
    )
    dense_limb = 16 * layout.dense_chunks * _dense_pitch(box)
    shifted_start = 4 * box.positions + operands.limbs * dense_limb
    shifted_limb = 16 * (layout.shifted_chunks * box.pitch(box.staged + 1) + 1)
    placings = (
        Placing(4 * box.positions, 16 * _dense_pitch(box), dense_limb),
        Placing(shifted_start, 16 * box.pitch(box.staged + 1), shifted_limb),
    )
    # A gradient's bound is twice that of a result.
    flushed_terms = 2 * operands.unflushed_terms * layout.turns
    arguments = {
        "boxing": boxing(factors, tiling, placings, shifted_start + shifted_limb - 16, word),
        "partials": partials.arguments(),
        "line_warps": divisor(layout.line_warps),
        "row_warps": divisor(layout.row_warps),
        "turns": layout.turns,
        "boxes_per_flush": max(1, flushed_terms // (box.positions * word)),
        "totals": shifted_start + operands.limbs * shifted_limb,
    }
    blocks = prod(tiling.tiles) * tiling.parts
    builder.launch(kernel, blocks, arguments, shared_bytes(factors, layout, box))
    return partials
