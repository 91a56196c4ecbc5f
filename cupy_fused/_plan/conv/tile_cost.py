"""The clock cycles of a pass on the tiled kernel; see cost.py."""

from math import prod

import numpy as np

from ..card import Card
from ..chains import operands_of
from ..launch import ceil_div
from ..views import INNER, SAMPLE
from .passes import Pass
from .rates import (
    L2_RATE,
    LAUNCH,
    SHARED_RATE,
    UNROLLED_CALL,
    instructions_of,
    memory_cycles,
    overlapped,
    second_pass_cycles,
)
from .shrinking import ALL_CHANNELS, NOTHING
from .tables import Column
from .tile_shapes import (
    OPERANDS,
    Copying,
    Staging,
    Tiling,
    reads_channels_last,
)

# Cycles of a staging warp, which has its scheduler's latencies to itself.
_WINDOW = 160
_LOCATE = 16
_BATCH_LATENCY = 320
_CHANNELS_LAST_LATENCY = 900
_UNBROKEN_LOAD = 29
_SCATTERED_LOAD = 42
_STRIP_ROW = 16  # Each row of a strip starts new cache lines, at the cost of this many loads.
_CROWDED = 1.3  # So many offsets leave too few registers for the addresses of loads in flight.
_SPILLING = 2
_EVICTED = 0.35  # More for each load of lines that left L2 since the previous phase read them.
_STAGE_INSTRUCTION = 1.7
_FILL_SLAB = 310
_BEHIND_WEIGHTS = 0.7  # Loads queue behind streamed weights, unless one crew's stores give a pause.
_RESTAGED = 0.2  # What memory pays for an input that several tiles of channels stage.

# With the tensor copy engine, which leaves the multiprocessor less to do at once.
_COPY_ROW = 0.43
_COPY_SLAB = 460
_COPY_LATENCY = 1600
_COPY_START = 2100
_COPY_L2_RATE = 60
_L2_BYTES = 25e6  # Each half of the card keeps its own copy.
_REREAD = 0.33
_COPY_MEMORY = 0.94
_TAKE_TAP = 32
_SHARED_LOAD = 0.75  # What a block of a pair pays for its input.

_PACKING = 0.3  # Cycles of a multiprocessor for a byte of weights.

# Of clusters.
_MERGE_SUMS = 720
_PAIR = 710
_IN_CLUSTERS = 0.91

# Cycles of a multiplying warp.
_TAKE_SLAB = 41
_TILE = 800
_UNBROKEN_STORE = 49
_SCATTERED_STORE = 75
_STORE_INSTRUCTION = 3.7
_OPERAND_LATENCY = 1400
_BUFFERED_TILE = 1000
_BUFFERED_OPERAND = 270
_BUFFER_PASS = 500
_BUFFERED_STORE = 2.1
_BUFFERED_INSTRUCTION = 3.4
_EXCHANGE = 11_000
_MERGE_CHANNEL = 1400
_MERGE_GROUP = 440  # For each further 8 channels of a group.
_STARVED_SLAB = 330

# Of a value that passes through a warp's buffer, and is not stored.
_TURNED_VALUE = 14

# For each value.
_TOTAL_INSTRUCTIONS = 2
_RESCALE_INSTRUCTIONS = 10

# Sectors that two warps share cost as much as this many more elements at each edge.
_TILE_EDGE = 23
_STRIP_EDGE = 32

# A residual that is also the input is read again a tile later. At this many bytes in each tile,
# all of it has left L2 by then.
_L2_TILE_BYTES = 130_000

# The time to store when no products compete for the multiprocessor, as a share of the usual.
# Bundles that the copy engine feeds gain nothing from that.
_STORING_TOGETHER = 0.78

# One crew stores in bursts, between which memory has less to do than it could.
_BURSTS = 1.06


def tiled_cycles(one: Pass, tiling: Tiling, card: Card) -> Column:
    seating, copies = tiling.seating, isinstance(tiling.staging, Copying)
    slabs, crews = tiling.cutting.windows * tiling.staging.slabs / seating.splits, seating.crews
    # Clusters leave out the multiprocessors of a processing cluster that fill no further one.
    clusters = card.multiprocessors * _IN_CLUSTERS // seating.splits
    at_once: Column = np.where(seating.splits > 1, np.maximum(1, clusters), tiling.blocks)
    waves = ceil_div(tiling.tiles, at_once)
    # With resident weights, the blocks of the longest phase set the pace.
    load = np.where(tiling.resident_bytes, 1, np.maximum(one.evenness, 1 / waves))
    multiply, store = load * _multiply(one, tiling) / seating.splits, _store(one, tiling)
    stage = (_copy if copies else _stage)(one, tiling) / seating.splits
    if not copies:
        stage += (crews == 2) * _BEHIND_WEIGHTS * load * _streamed_bytes(one, tiling) / L2_RATE
    # Two crews that wait for one sample work in step, as one crew does.
    in_step = tiling.normalizes & (tiling.tiles > one.samples * tiling.blocks)
    # While both warpgroups store, staging only runs as far ahead as the ring is long.
    pause = store * (1 if copies and one.bundle > 1 else _STORING_TOGETHER) / crews
    ahead = np.minimum(pause, stage * np.minimum(1, (tiling.slots + 0.5) / slabs / crews))
    compute = np.where(
        (crews == 1) | in_step,
        np.maximum(multiply, stage - ahead) + pause,
        np.maximum(multiply, (multiply + store) / 2),
    )
    if not copies:
        compute += (tiling.slots == 2) * np.minimum(stage, slabs * _STARVED_SLAB)

    traffic = (each / seating.splits for each in _traffic(one, tiling, load))
    on_chip = waves * overlapped(compute, stage, *traffic)
    start = stage / slabs + (_COPY_START if copies else tiling.resident_bytes / L2_RATE) + store / 2
    start += (seating.splits > 1) * waves * _MERGE_SUMS + (seating.sharers > 1) * _PAIR
    packing = (
        LAUNCH + _PACKING * prod(one.weight.shape) * one.weight.item_size / card.multiprocessors
    )
    launches = LAUNCH + np.where(tiling.packs_ahead, packing, 0)
    second_pass = np.where(tiling.normalizes, 0, second_pass_cycles(one, card))
    return overlapped(on_chip, _tiled_memory(one, tiling, card)) + start + launches + second_pass


def _copy(one: Pass, tiling: Tiling) -> Column:
    """The engine's own time, or that of a ring too short to hide its latency."""
    staging, seating = tiling.staging, tiling.seating
    assert isinstance(staging, Copying)
    slabs = tiling.cutting.windows * staging.slabs
    streams_rows = staging.maps_weights & (tiling.resident_bytes == 0)
    rows = slabs * staging.chunk_pitch / seating.sharers
    rows += streams_rows * one.taps * staging.slabs * 64 * seating.channel_blocks
    return np.maximum(
        rows * _COPY_ROW + slabs * _COPY_SLAB, slabs * _COPY_LATENCY / (tiling.slots - 1)
    )


def _steps(one: Pass, tiling: Tiling) -> Column:
    """Matrix products of one warpgroup for one tile."""
    staging = tiling.staging
    odd_taps = tiling.cutting.windows * (staging.slab_chunks == 1)
    return (
        OPERANDS[one.op.precision].limbs
        * (one.taps + odd_taps)
        * staging.slabs
        * staging.slab_chunks
        / 2
    )


def _multiply(one: Pass, tiling: Tiling) -> Column:
    width = tiling.seating.width
    step = width / 2 if tiling.core == "wgmma" else width + 16
    slabs = tiling.cutting.windows * tiling.staging.slabs
    if isinstance(tiling.staging, Copying):
        taps = one.taps * tiling.staging.slabs
        products = 2 // tiling.seating.crews * _steps(one, tiling) * step
        return products + taps * _TAKE_TAP + slabs * _TAKE_SLAB
    return 2 // tiling.seating.crews * _steps(one, tiling) * step + slabs * _TAKE_SLAB


def _stage(one: Pass, tiling: Tiling) -> Column:
    cutting, staging, operands = tiling.cutting, tiling.staging, OPERANDS[one.op.precision]
    assert isinstance(staging, Staging)
    turns = staging.slabs * staging.slab_chunks // staging.ways
    batches = ceil_div(turns, staging.batch)
    turn_values = staging.positions * operands.channels
    loads: Column = batches * staging.batch * turn_values / staging.run
    loads *= 1 + (cutting.strips > 1) * _STRIP_ROW / cutting.row_pitch
    loads *= np.where(staging.unbroken | (staging.positions <= 12), 1, _CROWDED)
    phases = cutting.columns.phases
    window_bytes = phases * float(one.in_channels * one.x.item_size) * tiling.seating.positions
    evicted = np.minimum(1, np.maximum(0, window_bytes / _L2_TILE_BYTES - 1))
    loads *= 1 + (phases > 1) * _EVICTED * evicted
    instructions: float = 1 + instructions_of(one.pre, UNROLLED_CALL) + 7 * (operands.limbs - 1)
    latency = _BATCH_LATENCY
    if reads_channels_last(one):
        # Nothing is prefetched, and a chunk's operands are all in registers at once.
        latency = _CHANNELS_LAST_LATENCY
        loads += turns * operands.channels * len(operands_of(one.pre))
        per_sample = sum(each.strides[SAMPLE] != 0 for each in operands_of(one.pre))
        loads += cutting.spans_samples * per_sample * turns * turn_values
        instructions *= _SPILLING if operands_of(one.pre) else 1
    return cutting.windows * (
        _WINDOW
        + staging.positions * _LOCATE * (len(one.x.shape) - 2 + cutting.spans_samples)
        + batches * latency
        + loads * np.where(staging.unbroken, _UNBROKEN_LOAD, _SCATTERED_LOAD)
        + turns * turn_values * instructions * _STAGE_INSTRUCTION
        + staging.slabs * _FILL_SLAB
    )


def _store(one: Pass, tiling: Tiling) -> Column:
    """From the last product to the last store."""
    width, instructions = tiling.seating.width, instructions_of(one.post) + 6 * one.measures
    instructions += _shrinking_instructions(one)
    per_value = np.where(tiling.cutting.unbroken, _UNBROKEN_STORE, _SCATTERED_STORE)
    per_value = per_value * one.stored + _TURNED_VALUE * (0 < one.stored < 1)
    per_value = per_value + instructions * _STORE_INSTRUCTION
    patches = _TILE + (width + tiling.seating.spare) / 2 * per_value
    has_operand = any(step.varies_along(INNER) for step in one.post)
    patches += _OPERAND_LATENCY * has_operand
    buffered: Column = ceil_div(width * one.out.item_size, 128) * _BUFFER_PASS
    buffered = buffered + width / 2 * (_BUFFERED_STORE + instructions * _BUFFERED_INSTRUCTION)
    buffered = buffered + _BUFFERED_TILE + _BUFFERED_OPERAND * has_operand
    cycles = np.where(tiling.buffers, buffered, patches)
    exchange = _EXCHANGE + _MERGE_CHANNEL * (ceil_div(16, tiling.panel_parts) - 1)
    exchange += _MERGE_GROUP * (ceil_div(one.group_channels, 8) - 1)
    return cycles + tiling.normalizes * exchange


def _shrinking_instructions(one: Pass) -> int:
    if one.shrinking.scope == ALL_CHANNELS or one.shrinking.kind == "logsumexp":
        return _RESCALE_INSTRUCTIONS
    return _TOTAL_INSTRUCTIONS * (one.shrinking.scope != NOTHING)


def _streamed_bytes(one: Pass, tiling: Tiling) -> Column:
    """Of weights, for one tile."""
    return (tiling.resident_bytes == 0) * _steps(one, tiling) * tiling.seating.channel_blocks * 2048


def _traffic(one: Pass, tiling: Tiling, load: Column) -> tuple[Column, Column]:
    """One tile's time on the way from L2, and in shared memory. It has that share of the taps."""
    cutting, seating = tiling.cutting, tiling.seating
    steps = load * _steps(one, tiling)
    streamed = load * _streamed_bytes(one, tiling)
    staged = (seating.positions + cutting.halo) * cutting.windows * one.in_channels
    copies = isinstance(tiling.staging, Copying)
    waste = 1 if copies else min(one.axes[2].stride, 8)
    fetched = staged * one.x.item_size * waste * _SHARED_LOAD ** (seating.sharers - 1) + streamed
    operands = steps * (2048 + 32 * seating.width)
    written = (2 - copies) * staged * 16 / OPERANDS[one.op.precision].channels + streamed
    shared = 2 // seating.crews * (operands + 1024 * seating.width * (one.stored > 0)) + written
    return fetched / (_COPY_L2_RATE if copies else L2_RATE), shared / SHARED_RATE


def _tiled_memory(one: Pass, tiling: Tiling, card: Card) -> Column:
    cutting, seating = tiling.cutting, tiling.seating
    no_junk_columns = (cutting.plane_rows <= 1) | (cutting.row_pitch <= cutting.strip_width)
    whole_sectors = cutting.unbroken & no_junk_columns & (one.positions % 8 == 0)
    results = np.where(whole_sectors | (tiling.buffers > 0), 1, 1 + _TILE_EDGE / seating.width)
    results += (cutting.strips > 1) * _STRIP_EDGE / cutting.strip_width
    results *= one.stored
    for operand in (view for view in operands_of(one.post) if view.strides[INNER]):
        again = operand.address == one.x.address
        tile_bytes = (
            np.minimum(one.out_channels, 64 * seating.channel_blocks)
            * seating.positions
            * one.out.item_size
        )
        results += np.minimum(1, tile_bytes / _L2_TILE_BYTES) if again else 1
    cycles = memory_cycles(one, card, results) * np.where(seating.crews == 1, _BURSTS, 1)
    if isinstance(tiling.staging, Copying):
        return cycles * _COPY_MEMORY * _rereading(one, tiling)
    return cycles + (tiling.group_tiles > 1) * _RESTAGED * memory_cycles(one, card, 0)


def _rereading(one: Pass, tiling: Tiling) -> Column:
    """What memory pays for later windows, if the running tiles' input does not stay in L2."""
    cutting, area = tiling.cutting, prod(min(axis.stride, axis.taps) for axis in one.axes)
    tile_bytes = tiling.seating.positions * area * float(one.in_channels * one.x.item_size)
    evicted = tile_bytes * tiling.blocks / tiling.group_tiles / _L2_BYTES - 1
    return 1 + _REREAD * np.clip(evicted, 0, 1) * np.maximum(0, cutting.windows / area - 1)
