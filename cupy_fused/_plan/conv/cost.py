"""A model of how many clock cycles a pass takes.

Each resource's time for one tile comes from counting its work. The constants were fitted to timed
tilings on an H100; tools/sweep.py checks the choices that they lead to. A choice may be a table
of many; see tables.py.
"""

from math import prod

import numpy as np

from ..card import CYCLES_PER_SECOND, Card
from ..chains import Chain, operands_of
from ..launch import ceil_div
from ..views import INNER
from .boxes import Box, Boxing
from .direct import Blocking
from .passes import Pass
from .tables import Column
from .tile_shapes import OPERANDS, Tiling, reads_channels_last

# Bytes per cycle for each multiprocessor.
_MEMORY_RATE = 12
_L2_RATE = 41
_SHARED_RATE = 130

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

# Cycles of a multiplying warp.
_TAKE_SLAB = 41
_TILE = 800
_UNBROKEN_STORE = 49
_SCATTERED_STORE = 75
_STORE_INSTRUCTION = 3.7
_OPERAND_LATENCY = 1400
_EXCHANGE = 11_000
_MERGE_CHANNEL = 1400
_MERGE_GROUP = 440  # For each further 8 channels of a group.
_STARVED_SLAB = 330

# Sectors that two warps share cost as much as this many more elements at each edge.
_TILE_EDGE = 23
_STRIP_EDGE = 32

# A residual that is also the input is read again a tile later. At this many bytes in each tile,
# all of it has left L2 by then.
_L2_TILE_BYTES = 130_000

# The time to store when no products compete for the multiprocessor, as a share of the usual.
_STORING_TOGETHER = 0.78

# One crew stores in bursts, between which memory has less to do than it could.
_BURSTS = 1.06

# The higher, the less a resource is slowed by another that is nearly as busy.
_OVERLAP = 3.9

_DIRECT_INSTRUCTION = 2.7
_LAUNCH = 4000

# Division and many functions of the math library branch. A pass with few values in each thread
# hardly minds, but the convolutions' unrolled loops outgrow the instruction cache.
_UNROLLED_CALL = 200
_CALL = 20

Choice = Tiling | Boxing | Blocking


def cycles(one: Pass, card: Card, choice: Choice) -> Column:
    if isinstance(choice, Tiling):
        return tiled_cycles(one, choice, card)
    if isinstance(choice, Boxing):
        return sliding_cycles(one, choice, card)
    return direct_cycles(one, choice, card)


def own_seconds(one: Pass, card: Card, choice: Choice) -> float:
    """Without the later pass of a norm, which is launched apart."""
    normalizes = isinstance(choice, Tiling) and choice.normalizes
    later = 0 if normalizes else _second_pass(one, card)
    return float(cycles(one, card, choice) - later) / CYCLES_PER_SECOND


def sliding_cycles(one: Pass, boxing: Boxing, card: Card) -> Column:
    patch, inputs, outputs = boxing.patch, boxing.inputs, boxing.outputs
    products = patch.sums * one.taps * one.in_channels
    slowness = 32 if one.op.precision == "float64" and card.architecture not in (80, 90) else 1
    slowness *= 2 if one.op.precision == "float64" else 1
    patch_instructions = products * 1.12 * slowness + 25 * patch.steps + 50 + patch.sums
    patches = outputs.channels * outputs.planes * outputs.rows * outputs.columns // patch.sums
    load, store = _move(inputs, one.pre), _move(outputs, one.post) + 60 * one.measures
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
    return overlapped(on_chip, _memory(one, card, edges)) + _LAUNCH + _second_pass(one, card)


def _move(box: Box, chain: Chain) -> float:
    move = box.move
    run = 9 + move.channels * 2 + move.run * instructions_of(chain)
    return 20 + 18 * move.positions + 18 * move.lines + move.lines * move.positions * run


def tiled_cycles(one: Pass, tiling: Tiling, card: Card) -> Column:
    multiply, stage, store = _multiply(one, tiling), _stage(one, tiling), _store(one, tiling)
    slabs, crews = tiling.cutting.windows * tiling.staging.slabs, tiling.seating.crews
    # Two crews that wait for one sample work in step, as one crew does.
    in_step = tiling.normalizes & (tiling.tiles > one.samples * tiling.blocks)
    # While both warpgroups store, staging only runs as far ahead as the ring is long.
    pause = store * _STORING_TOGETHER / crews
    ahead = np.minimum(pause, stage * np.minimum(1, (tiling.slots + 0.5) / slabs / crews))
    compute = np.where(
        (crews == 1) | in_step,
        np.maximum(multiply, stage - ahead) + pause,
        np.maximum(multiply, (multiply + store) / 2),
    )
    compute += (tiling.slots == 2) * np.minimum(stage, slabs * _STARVED_SLAB)

    waves = ceil_div(tiling.tiles, tiling.blocks)
    on_chip = waves * overlapped(compute, stage, *_traffic(one, tiling))
    start = stage / slabs + tiling.resident_bytes / _L2_RATE + store / 2
    launches = np.where(tiling.pack_rounds, _LAUNCH, 2 * _LAUNCH)
    second_pass = np.where(tiling.normalizes, 0, _second_pass(one, card))
    return overlapped(on_chip, _tiled_memory(one, tiling, card)) + start + launches + second_pass


def direct_cycles(one: Pass, blocking: Blocking, card: Card) -> Column:
    term = (
        blocking.positions * (5 + instructions_of(one.pre) + blocking.channels)
        + 4 * blocking.channels
    )
    warp = one.taps * (14 * blocking.positions + 30 + one.in_channels * term) + 200
    issue = _DIRECT_INSTRUCTION * blocking.warps * warp / (4 * card.multiprocessors)
    alone = warp + one.taps * one.in_channels * 100
    return overlapped(issue, alone, _memory(one, card)) + _LAUNCH + _second_pass(one, card)


def pre_pass_cycles(one: Pass, card: Card) -> Column:
    values = prod(one.x.shape) / card.multiprocessors
    memory = values * (one.x.item_size + one.out.item_size) / _MEMORY_RATE
    return overlapped(memory, values * (8 + instructions_of(one.pre)) / 128) + _LAUNCH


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
    return 2 // tiling.seating.crews * _steps(one, tiling) * step + slabs * _TAKE_SLAB


def _stage(one: Pass, tiling: Tiling) -> Column:
    cutting, staging, operands = tiling.cutting, tiling.staging, OPERANDS[one.op.precision]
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
    instructions: float = 1 + instructions_of(one.pre, _UNROLLED_CALL) + 7 * (operands.limbs - 1)
    latency = _BATCH_LATENCY
    if reads_channels_last(one):
        # Nothing is prefetched, and a chunk's operands are all in registers at once.
        latency = _CHANNELS_LAST_LATENCY
        loads += turns * operands.channels * len(operands_of(one.pre))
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
    steps = (instructions_of(one.post) + 6 * one.measures) * _STORE_INSTRUCTION
    per_value = np.where(tiling.cutting.unbroken, _UNBROKEN_STORE, _SCATTERED_STORE) + steps
    cycles = _TILE + tiling.seating.width / 2 * per_value
    cycles += _OPERAND_LATENCY * any(step.varies_along(INNER) for step in one.post)
    exchange = _EXCHANGE + _MERGE_CHANNEL * (ceil_div(16, tiling.panel_parts) - 1)
    exchange += _MERGE_GROUP * (ceil_div(one.group_channels, 8) - 1)
    return cycles + tiling.normalizes * exchange


def _traffic(one: Pass, tiling: Tiling) -> tuple[Column, Column]:
    """One tile's time on the way from L2, and in shared memory."""
    cutting, seating = tiling.cutting, tiling.seating
    steps = _steps(one, tiling)
    streamed = (tiling.resident_bytes == 0) * steps * seating.channel_blocks * 2048
    staged = (seating.positions + cutting.halo) * cutting.windows * one.in_channels
    fetched = staged * one.x.item_size * min(one.axes[2].stride, 8) + streamed
    operands = steps * (2048 + 32 * seating.width)
    written = 2 * staged * 16 / OPERANDS[one.op.precision].channels + streamed
    shared = 2 // seating.crews * (operands + 1024 * seating.width) + written
    return fetched / _L2_RATE, shared / _SHARED_RATE


def _tiled_memory(one: Pass, tiling: Tiling, card: Card) -> Column:
    cutting, seating = tiling.cutting, tiling.seating
    no_junk_columns = (cutting.plane_rows <= 1) | (cutting.row_pitch <= cutting.strip_width)
    whole_sectors = cutting.unbroken & no_junk_columns & (one.positions % 8 == 0)
    results = np.where(whole_sectors, 1, 1 + _TILE_EDGE / seating.width)
    results += (cutting.strips > 1) * _STRIP_EDGE / cutting.strip_width
    for operand in (view for view in operands_of(one.post) if view.strides[INNER]):
        again = operand.address == one.x.address
        tile_bytes = (
            np.minimum(one.out_channels, 64 * seating.channel_blocks)
            * seating.positions
            * one.out.item_size
        )
        results += np.minimum(1, tile_bytes / _L2_TILE_BYTES) if again else 1
    return _memory(one, card, results) * np.where(seating.crews == 1, _BURSTS, 1)


def _memory(one: Pass, card: Card, results: Column = 1) -> Column:
    """Reading x, and moving the result's size `results` times."""
    result = one.samples * one.out.shape[1] * one.positions * one.bundle * one.out.item_size
    moved = prod(one.x.shape) * one.x.item_size + result * results
    return moved / (_MEMORY_RATE * card.multiprocessors)


def _second_pass(one: Pass, card: Card) -> float:
    """What a kernel saves by normalising its own sums."""
    moved = 2 * prod(one.out.shape) * one.out.item_size
    return one.may_normalize * (moved / (_MEMORY_RATE * card.multiprocessors) + 2 * _LAUNCH)


def overlapped(*times: Column) -> Column:
    """Resources work at once, but one that is nearly as busy as the busiest gets in its way."""
    # Unlike `**`, this does not round differently on processors with wider vectors.
    return np.float_power(sum(np.float_power(time, _OVERLAP) for time in times), 1 / _OVERLAP)


def instructions_of(chain: Chain, call: int = _CALL) -> int:
    return sum(step.instructions + step.branches * call for step in chain)
