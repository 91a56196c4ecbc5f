"""A model of how many clock cycles a pass takes. Its rates were measured on an H100."""

from math import prod

from .card import Card
from .chains import Chain, operands_of
from .direct import Blocking
from .launch import ceil_div
from .passes import Pass
from .tiling import OPERANDS, Tiling
from .views import INNER

# Bytes per cycle for each multiprocessor.
_MEMORY_RATE = 12.5
_L2_RATE = 24
_SHARED_RATE = 128

_LOAD_LATENCY = 1100
_LAUNCH_CYCLES = 4000

# Instructions for each value. Any other step takes about two.
_STEP_INSTRUCTIONS = {"gelu": 12, "mish": 9, "silu": 6, "sigmoid": 6, "hyperbolic": 14}


def tiled_cycles(one: Pass, tiling: Tiling, card: Card) -> float:
    cutting, seating, staging = tiling.cutting, tiling.seating, tiling.staging
    operands = OPERANDS[one.op.precision]
    slabs = cutting.windows * staging.slabs
    chunks = slabs * staging.slab_chunks
    warpgroups = 2 // seating.teams

    # Each of these is one tile's time on one resource.
    steps = operands.planes * one.taps * staging.slabs * staging.slab_chunks / 2
    steps += operands.planes * slabs / 2 if staging.slab_chunks == 1 else 0
    operand_bytes = 2048 + 32 * seating.width
    step_cycles = max(seating.width / 2, operand_bytes / _SHARED_RATE)
    multiply = warpgroups * steps * (step_cycles if tiling.core == "wgmma" else seating.width + 16)
    multiply += 30 * slabs

    turns = staging.slabs * staging.slab_chunks // staging.ways
    per_value = 5 + _instructions(one.pre) + 7 * (operands.planes - 1)
    stage = cutting.windows * (
        40 * staging.positions
        + ceil_div(turns, staging.batch) * _LOAD_LATENCY
        + turns * staging.positions * operands.channels * per_value * 1.4
        + staging.slabs * 80
    )

    full_operands = [view for view in operands_of(one.post) if view.strides[INNER]]
    store = 600 + seating.width / 2 * (5 + _instructions(one.post) + 9 * one.measures) * 1.5
    store += 2400 * bool(full_operands)
    tile_bytes = warpgroups * 64 * seating.width * one.out.item_size
    store = max(store, tile_bytes * (1 + len(full_operands)) / _L2_RATE)

    if tiling.normalizes:
        store += 5000 + 1500 * (ceil_div(16, tiling.panel_parts) - 1)

    streamed = 0 if tiling.resident_bytes else steps * seating.channel_blocks * 2048
    staged = seating.positions + cutting.halo
    channels = min(one.in_channels * cutting.windows, chunks * operands.channels)
    fetch = (staged * channels * one.x.item_size * one.axes[2].stride + streamed) / _L2_RATE
    written = chunks * staging.chunk_pitch * 16 * operands.planes + streamed
    shared = (warpgroups * (steps * operand_bytes + 512 * seating.width) + written) / _SHARED_RATE

    if seating.teams == 2 and tiling.normalizes and tiling.tiles > one.samples * tiling.blocks:
        # Both teams wait for one sample, so neither multiplies while the other stores.
        compute = max(multiply, stage * (1 - min(1, tiling.slots / slabs / 2))) + store / 2
    elif seating.teams == 2:
        compute = max(multiply, (multiply + store) / 2)
    else:
        # While both warpgroups store, staging can only run as far ahead as the ring is long.
        compute = max(multiply, stage * (1 - min(1, tiling.slots / slabs))) + store
    # With two slots, one is still held while the other is multiplied.
    compute += min(stage, slabs * 400) * (tiling.slots == 2)
    waves = ceil_div(tiling.tiles, tiling.blocks)
    times = [waves * time for time in (compute, stage, fetch, shared)]

    # Sectors that two warps share cost extra: at the edges of strips, and of short tiles.
    ragged = 1 + 20 / seating.width + (28 / cutting.strip_width if cutting.strips > 1 else 0)
    times.append(_memory_cycles(one, card, ragged))
    start = stage / slabs + tiling.resident_bytes / _L2_RATE + store
    return (
        _overlapped(times)
        + start
        + 2 * _LAUNCH_CYCLES
        + (0 if tiling.normalizes else _second_pass_cycles(one, card))
    )


def direct_cycles(one: Pass, blocking: Blocking, card: Card) -> float:
    term = (
        blocking.positions * (5 + _instructions(one.pre) + blocking.channels)
        + 4 * blocking.channels
    )
    warp = one.taps * (14 * blocking.positions + 30 + one.in_channels * term) + 200
    issue = blocking.warps * warp / (4 * card.multiprocessors)
    alone = warp + one.taps * one.in_channels * 100
    return (
        _overlapped([issue, alone, _memory_cycles(one, card, 1)])
        + _LAUNCH_CYCLES
        + _second_pass_cycles(one, card)
    )


def _second_pass_cycles(one: Pass, card: Card) -> float:
    """What a kernel that normalises its own sums saves."""
    moved = 2 * prod(one.out.shape) * one.out.item_size
    return one.may_normalize * (moved / (_MEMORY_RATE * card.multiprocessors) + 2 * _LAUNCH_CYCLES)


def _memory_cycles(one: Pass, card: Card, ragged: float) -> float:
    written = one.samples * one.out.shape[1] * one.positions * one.out.item_size
    read = prod(one.x.shape) * one.x.item_size
    return (read + written * ragged) / (_MEMORY_RATE * card.multiprocessors)


def _overlapped(times: list[float]) -> float:
    """Resources work at once, but one that is nearly as busy as the busiest gets in its way."""
    return float(sum(time**4 for time in times) ** 0.25)


def _instructions(chain: Chain) -> int:
    return sum(
        next((count for name, count in _STEP_INSTRUCTIONS.items() if name in step.template), 2)
        for step in chain
    )
