"""A model of how many clock cycles a pass takes.

Each resource's time for one tile comes from counting its work. The constants were fitted to timed
tilings on an H100; tools/sweep.py checks the choices that they lead to. A choice may be a table
of many; see tables.py.
"""

from math import gcd, prod

import numpy as np

from ..card import CYCLES_PER_SECOND, Card
from ..chains import Chain
from ..launch import ceil_div
from ..views import CHANNEL, INNER
from .boxes import Box, Boxing
from .direct import Blocking
from .passes import Pass
from .rates import (
    CACHED_BYTES,
    L2_RATE,
    LAUNCH,
    MEMORY_RATE,
    SECTOR_BYTES,
    instructions_of,
    memory_cycles,
    overlapped,
    second_pass_cycles,
)
from .shrinking import POSITIONS
from .strips import THREADS, Striping, steps_of_a_result
from .tables import Column
from .tile_cost import tiled_cycles
from .tile_shapes import Tiling

_DIRECT_INSTRUCTION = 2.7

# A launch that fills only a part of each sector takes so many times as long as for all of it. One
# such sector among whole ones costs as much as so many bytes.
_PARTLY_FILLED = 2.8
_LONE_SECTOR_BYTES = 300

# How long a step of the rolling kernel waits for its rows, at least.
_ROW_LATENCY = 700

Choice = Tiling | Boxing | Striping | Blocking


def cycles(one: Pass, card: Card, choice: Choice) -> Column:
    if isinstance(choice, Tiling):
        return tiled_cycles(one, choice, card)
    if one.bundle > 1:
        # The others store each phase apart, and each of those touches all the result's sectors.
        touched = _PARTLY_FILLED * min(one.bundle, 8) if one.out.strides[INNER] == 1 else 1
        strided = memory_cycles(one, card, one.stored * touched)
        return (
            overlapped(_plain_cycles(one, card, choice), strided) + min(one.bundle - 1, 3) * LAUNCH
        )
    return _plain_cycles(one, card, choice)


def _plain_cycles(one: Pass, card: Card, choice: Boxing | Striping | Blocking) -> Column:
    if isinstance(choice, Boxing):
        return sliding_cycles(one, choice, card)
    if isinstance(choice, Striping):
        return rolling_cycles(one, choice, card)
    return direct_cycles(one, choice, card)


def own_seconds(one: Pass, card: Card, choice: Choice) -> float:
    return (own_cycles(one, card, choice) + row_end_cycles(one, card)) / CYCLES_PER_SECOND


def own_cycles(one: Pass, card: Card, choice: Choice) -> float:
    """Without the later pass of a norm, which is launched apart."""
    normalizes = isinstance(choice, Tiling) and choice.normalizes
    later = 0 if normalizes else second_pass_cycles(one, card)
    return float(cycles(one, card, choice) - later)


def sliding_cycles(one: Pass, boxing: Boxing, card: Card) -> Column:
    patch, inputs, outputs = boxing.patch, boxing.inputs, boxing.outputs
    products = patch.sums * one.taps * one.in_channels
    slowness = 32 if one.op.precision == "float64" and card.architecture not in (80, 90) else 1
    slowness *= 2 if one.op.precision == "float64" else 1
    patch_instructions = products * 1.12 * slowness + 25 * patch.steps + 50 + patch.sums
    patches = outputs.channels * outputs.planes * outputs.rows * outputs.columns // patch.sums
    load, store = _move(inputs, one.pre), _move(outputs, one.post) + 60 * one.measures
    store += 15 * outputs.move.lines * (one.shrinking.scope == POSITIONS)
    issue = (
        inputs.moves * load
        + outputs.moves * store
        + ceil_div(patches, 32) * patch_instructions
        + boxing.weights * 45 / 32
        + 8 * 150
    ) / 4
    alone = (
        ceil_div(inputs.moves, 8) * (1000 + 3 * load)
        + ceil_div(outputs.moves, 8) * (300 + 3 * store)
        + ceil_div(patches, 256) * 2 * patch_instructions
        + ceil_div(boxing.weights, 512) * 700
        + 1000
    )
    resident = np.minimum(
        boxing.resident_blocks, (card.shared_bytes + 1024) // (boxing.shared_bytes + 1024)
    )
    each = ceil_div(boxing.blocks, card.multiprocessors)
    on_chip = overlapped(1.25 * each * issue, np.maximum(1, each / resident) * alone)
    edges = 1 + (boxing.tiles[3] > 1) * 8 / outputs.columns
    return (
        overlapped(on_chip, memory_cycles(one, card, one.stored * edges))
        + LAUNCH
        + second_pass_cycles(one, card)
    )


def _move(box: Box, chain: Chain) -> float:
    move = box.move
    run = 9 + move.channels * 2 + move.run * instructions_of(chain)
    return 20 + 18 * move.positions + 18 * move.lines + move.lines * move.positions * run


def rolling_cycles(one: Pass, striping: Striping, card: Card) -> Column:
    walk, terms = striping.walk, one.in_channels * one.taps
    rows, ages = striping.rows / striping.row_tiles, steps_of_a_result(one)
    steps = rows + ages - 1
    reading = walk.loads * (6 + walk.inputs * (1 + instructions_of(one.pre))) + 3 * ages + 20
    result = terms + instructions_of(one.post) + 1 + one.shrinks + 5 / walk.channels
    each_row = 2 * len(one.post) + one.measures * (12 * walk.columns + 70)
    finishing = walk.channels * (walk.columns * result + each_row)
    warp = 250 + terms * (1 + 2 * walk.channels) + steps * reading + rows * finishing
    each = ceil_div(striping.blocks, card.multiprocessors)
    alone = 1500 + steps * overlapped(_ROW_LATENCY, 1.5 * warp / steps)
    on_chip = overlapped(1.2 * each * warp, ceil_div(each, walk.resident_blocks) * alone)
    # Memory moves whole sectors, and prefers long stretches of them.
    stretch = striping.lanes * walk.channels * one.out.item_size
    scattered = 1 + (striping.channel_tiles > 1) * (8 - np.gcd(stretch, 32) / 8) / stretch
    loaded = each * THREADS * steps * walk.loads * walk.inputs * one.x.item_size
    # A part's moments are written, and then read with a stride.
    part_bytes = 64 if one.measures else 8 * (one.shrinking.scope == POSITIONS) + 16 * one.sums
    parts = part_bytes / (rows * walk.columns * one.out.item_size)
    memory = memory_cycles(one, card, one.stored + parts), loaded / one.out_channels / L2_RATE
    return scattered * overlapped(on_chip, *memory) + LAUNCH + second_pass_cycles(one, card)


def direct_cycles(one: Pass, blocking: Blocking, card: Card) -> Column:
    term = (
        blocking.positions * (5 + instructions_of(one.pre) + blocking.channels)
        + 4 * blocking.channels
    )
    warp = one.taps * (14 * blocking.positions + 30 + one.in_channels * term) + 200
    issue = _DIRECT_INSTRUCTION * blocking.warps * warp / (4 * card.multiprocessors)
    alone = warp + one.taps * one.in_channels * 100
    return (
        overlapped(issue, alone, memory_cycles(one, card)) + LAUNCH + second_pass_cycles(one, card)
    )


def pre_pass_cycles(one: Pass, card: Card) -> Column:
    values = prod(one.x.shape) / card.multiprocessors
    memory = values * (one.x.item_size + one.out.item_size) / MEMORY_RATE
    return overlapped(memory, values * (8 + instructions_of(one.pre)) / 128) + LAUNCH


def row_end_cycles(one: Pass, card: Card) -> float:
    """For the sectors that a pass's rows share with those of other phases, whichever the kernel."""
    if not (one.shrinking.keeps and one.has_phased_rows and one.out.strides[INNER] == 1):
        return 0
    columns = one.op.result_shape[-1]
    ends = 2 * one.samples * one.out.shape[CHANNEL] * one.positions // one.axes[2].output_size
    shared = one.phases * ends * (1 - gcd(columns * one.out.item_size, SECTOR_BYTES) / SECTOR_BYTES)
    is_cached = prod(one.out.shape) * one.out.item_size < CACHED_BYTES
    return 0 if is_cached else moving_cycles(card, shared * _LONE_SECTOR_BYTES) - LAUNCH


def moving_cycles(card: Card, size: float) -> float:
    """Of a pass that moves so many bytes."""
    return size / (MEMORY_RATE * card.multiprocessors) + LAUNCH
