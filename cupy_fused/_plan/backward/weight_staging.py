"""The ways grad/weight_staged.cu can run, a model of their cycles, and their launch."""

import itertools
from collections.abc import Iterator
from functools import cache, partial
from math import prod
from typing import NamedTuple

import numpy as np

from ..._problem.layout import Shape
from ..builder import Builder
from ..card import Card
from ..conv import tables
from ..conv.rates import L2_RATE, SHARED_RATE, instructions_of, overlapped
from ..conv.tables import Column
from ..conv.tile_maps import LEAST_CONVERTED_CHANNELS
from ..conv.tile_shapes import CACHE_STEP_BYTES, SWIZZLE_BYTES
from ..launch import ceil_div, round_up
from .factors import Factor, Factors
from .kernels import WeightStaged
from .partials import STORE_RATE, Partials, Way, Work, slots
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

_WIDTHS = (32, 64, 96, 128, 192)
_BUNDLED_CHANNELS = 32

_MOST_BLOCKS = 5
# More slots would take smaller boxes, which were slower.
_LEAST_SLOTS = 2
_MOST_SLOTS = 4

# Beside sums and terms. With fewer, the assembler makes the products synchronous.
_OTHER_CONSUMER_REGISTERS = 26
_OTHER_PRODUCER_REGISTERS = 40

# Cycles of a multiprocessor.
_PRODUCT = 0.55
_STEP_LATENCY = 50
_LOAD_LATENCY = 900
_BOX = 400
_START = 4000

# Measured on an H100, over layers and layouts: producers and consumers get in each other's way.
_CONTENTION = 1.4


class Load(NamedTuple):
    """See grad/loads.cuh."""

    rounds: int
    batch: int
    across: int

    def shape(self, factors: Factors, side: Factor, chunks: int) -> str:
        whole = str(side.channels % (4 * chunks) == 0).lower()
        rounding = "kCarefully"
        if side.x.dtype in ("float16", "bfloat16") and not side.pre:
            rounding = "kNotAtAll"
        elif side.channels // factors.bundle >= LEAST_CONVERTED_CHANNELS:
            rounding = "kByConversion"
        return f"LoadShape<{self.rounds}, {self.batch}, {self.across}, {whole}, {rounding}>"


class Crew(NamedTuple):
    """A block's warpgroups."""

    consumers: int
    producers: int
    consumer_registers: int
    producer_registers: int


class Layout(NamedTuple):
    crew: Crew
    width: int
    blocks: int
    dense_chunks: int
    shifted_chunks: int
    dense_load: Load
    shifted_load: Load
    window: Shape

    @property
    def at_once(self) -> int:
        """All blocks fetch their terms together if there are registers for two sets."""
        spare = self.crew.consumer_registers - _OTHER_CONSUMER_REGISTERS
        return 1 + (self.blocks - 1) * (spare >= self.blocks * (self.width // 2 + 8))


def ways(factors: Factors, card: Card) -> Iterator[Way]:
    if "wgmma" not in card.cores or factors.precision not in ("tf32", "float16", "bfloat16"):
        return
    factors = factors.bundled(_BUNDLED_CHANNELS)
    layout = best_layout(factors, card)
    if layout and tables.length(table := _table(factors, card, [layout], roughly=False)):
        parts, cycles = _work(factors, table).split(factors, card)
        if cycles.min() < np.inf:
            tiling = tables.row(table._replace(parts=parts), int(cycles.argmin()))
            yield Way(cycles.min(), partial(_launch, factors, tiling))


def best_layout(factors: Factors, card: Card) -> Layout | None:
    typical = factors.typical()
    table = _table(typical, card, list(layouts(factors)), roughly=True)
    if not tables.length(table):
        return None
    work = _work(typical, table)
    layout: Layout = tables.row(
        table.layout, int(np.argmin(work.step_cycles * work.steps * work.tiles))
    )
    return layout


def layouts(factors: Factors) -> Iterator[Layout]:
    dense_chunks, chunks = (ceil_div(side.channels, 4) for side in (factors.dense, factors.shifted))
    chunk_counts = sorted({min(chunks, most) for most in (1, 2, 4, 8, 16, 32, 48)})
    widths = [width for width in _WIDTHS if width < 4 * dense_chunks + 32]
    for window, shifted, width, consumers in itertools.product(
        windows_of(factors.taps), chunk_counts, widths, (1, 2, 3)
    ):
        needed = ceil_div(shifted * prod(window), 16)
        blocks, dense = ceil_div(needed, consumers), min(dense_chunks, width // 4)
        if blocks > _MOST_BLOCKS or (consumers - 1) * blocks >= needed:
            continue
        for crew in _crews(consumers, blocks * width // 2 + 4 * max(2, blocks)):
            most = min(16, (crew.producer_registers - _OTHER_PRODUCER_REGISTERS) // 4)
            loads = (
                _load(dense, most, factors.dense.longest_run),
                _load(shifted, most, factors.shifted.longest_run),
            )
            yield Layout(crew, width, blocks, dense, shifted, *loads, window)


@cache
def _crews(consumers: int, held_registers: int) -> list[Crew]:
    """With the most producers that have registers for 8 chunks."""
    needed = round_up(held_registers + _OTHER_CONSUMER_REGISTERS, 8)
    for producers in (2, 1):
        warpgroups = consumers + producers
        even = min(248, 512 // warpgroups // 8 * 8)
        own = max(needed, even)
        left = (even * warpgroups - consumers * own) // producers // 8 * 8
        if own <= 232 + 16 * (own == even) and left >= _OTHER_PRODUCER_REGISTERS + 32:
            return [Crew(consumers, producers, own, left)]
    return []


@cache
def _load(chunks: int, most: int, run: int) -> Load:
    batch = whole_batch(chunks, most)
    across = min(8, batch & -batch) if run == 4 else 1
    return Load(min(4, most // batch), batch, across)


def _table(factors: Factors, card: Card, options: list[Layout], roughly: bool) -> WeightTiling:
    layout = stacked_layouts(options)
    limits = _room(card) // _LEAST_SLOTS // (4 * layout.width + 16 * layout.shifted_chunks + 4)
    table = with_boxes(factors, layout, limits // 16 * 16, 1, roughly, multiple=16)
    return tables.taken(table, _LEAST_SLOTS * _places(table.layout, table.box)[2] <= _room(card))


def _room(card: Card) -> int:
    """Loads that are on their way take up L1."""
    return card.shared_bytes - CACHE_STEP_BYTES - SWIZZLE_BYTES - 16


def _pitch(layout: Layout, box: Box) -> int:
    return box.pitch(round_up(box.staged, 32 * layout.shifted_load.rounds))


def _places(layout: Layout, box: Box) -> tuple[int, int, int]:
    """In a slot: the starts of the shifted box and of the places, and its end."""
    shifted = 4 * layout.width * round_up(box.positions, 32 * layout.dense_load.rounds)
    places = shifted + 16 * layout.shifted_chunks * _pitch(layout, box)
    return shifted, places, round_up(places + 4 * box.positions, SWIZZLE_BYTES)


def _work(factors: Factors, tiling: WeightTiling) -> Work:
    layout, box, crew = tiling.layout, tiling.box, tiling.layout.crew
    sides = (
        (factors.dense, layout.dense_load, box.positions, layout.dense_chunks, box.sizes[2]),
        (
            factors.shifted,
            layout.shifted_load,
            box.staged,
            layout.shifted_chunks,
            box.reaches[2].stretch,
        ),
    )
    latency, instructions, fetched, staged = 0.0, 0.0, 0.0, 0.0
    for side, load, positions, chunks, row in sides:
        count = ceil_div(positions, 32 * load.rounds) * (chunks // load.batch)
        latency += count * _LOAD_LATENCY
        instructions += count * _instructions(side, load, side is factors.dense)
        fetched += positions * _fetched_bytes(side, chunks, row)
        staged += positions * chunks * 16

    steps, products = box.positions // 8, crew.consumers * layout.blocks
    alone = layout.blocks * (layout.width * _PRODUCT / 2 + _STEP_LATENCY / layout.at_once)
    multiply = steps * np.maximum(products * layout.width * _PRODUCT, alone)
    shared = (steps * products * 32 * (64 + layout.width) + 2 * staged) / SHARED_RATE
    produce = (latency + 2 * instructions) / (4 * crew.producers)
    busy = overlapped(np.maximum(multiply, shared), produce, fetched / L2_RATE)
    step = _CONTENTION * (busy + _BOX)
    store = products * 256 * layout.width / STORE_RATE
    boxes = prod(tiling.boxes)
    return Work(prod(tiling.tiles), boxes, box.positions, step, _START + produce + store, "tf32")


def _instructions(side: Factor, load: Load, dense: bool) -> Column:
    stores = 0.25 + 0.75 * dense * (load.across < 4)
    each = 1.5 + instructions_of(side.pre) + 2 / side.longest_run + stores
    return 30 + load.rounds * (40 + 4 * load.batch * each)


def _fetched_bytes(side: Factor, chunks: Column, row: Column) -> Column:
    """For each position, in whole sectors."""
    item = side.x.item_size
    if side.channels_last:
        return np.maximum(4 * chunks * item, min(32, side.axes[2].input_stride * item))
    return 4 * chunks * (item + 32 / row)


def _launch(factors: Factors, tiling: WeightTiling, builder: Builder) -> Partials:
    dense, shifted, layout, box = factors.dense, factors.shifted, tiling.layout, tiling.box
    crew = layout.crew
    partials, warps = Partials.of(builder, factors, tiling.parts), 4 * crew.producers
    partials = partials.with_totals(builder, factors, warps * summing_blocks(factors, tiling))
    kernel = WeightStaged(
        threads=128 * (crew.consumers + crew.producers),
        **dense.configuration("dense", dense.longest_run),
        **shifted.configuration("shifted", shifted.longest_run),
        producers=crew.producers,
        producer_registers=crew.producer_registers,
        consumer_registers=crew.consumer_registers,
        width=layout.width,
        blocks=layout.blocks,
        at_once=layout.at_once,
        dense_load=layout.dense_load.shape(factors, dense, layout.dense_chunks),
        shifted_load=layout.shifted_load.shape(factors, shifted, layout.shifted_chunks),
        **factors.summing,
    )
    shifted_start, places, slot_bytes = _places(layout, box)
    count = min(_MOST_SLOTS, _room(builder.card) // slot_bytes)
    zeros = SWIZZLE_BYTES + count * slot_bytes
    placings = (
        Placing(0, at_once=32 * layout.dense_load.rounds),
        Placing(shifted_start, 16 * _pitch(layout, box), at_once=32 * layout.shifted_load.rounds),
    )
    arguments = {
        "boxing": boxing(factors, tiling, placings, zeros),
        "partials": partials.arguments(),
        "slots": slots(SWIZZLE_BYTES, slot_bytes, count),
        "places": places,
    }
    shared_bytes = zeros + 16 + warps * totals_bytes(factors, layout)
    builder.launch(kernel, prod(tiling.tiles) * tiling.parts, arguments, shared_bytes)
    return partials
