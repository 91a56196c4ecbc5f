"""Lists the tilings that can run a pass on a card."""

import itertools
from collections.abc import Iterator
from math import gcd

from .card import Card
from .chains import operands_of
from .kernels import Tiled
from .launch import ceil_div, round_up
from .passes import Axis, Pass
from .tiling import (
    BARRIER_BYTES,
    CACHE_STEP_BYTES,
    OPERANDS,
    Cutting,
    Seating,
    Staging,
    Tiling,
    Windowing,
    reads_channels_last,
    turns_quarters,
)
from .views import CHANNEL, INNER

_MOST_SLOTS = 8

# What a staging thread can hold of loads in flight, beside the offsets of its positions.
_STAGE_REGISTERS = 64
_MOST_STAGE_POSITIONS = 16

# Up to this many chunks for each thread, packing in every block is quicker than another launch.
_MOST_PACK_ROUNDS = 4

# Positions within a panel are 32-bit.
_MOST_PANEL_POSITIONS = 2**30


def _follows_memory(one: Pass, cutting: Cutting, loaded: int) -> bool:
    """Whether each window stages a stretch of a line, or all columns of a contiguous plane."""
    _, height, width = one.axes
    plain = (
        one.op.padding_mode == "zeros" and height.stride == width.stride == width.input_stride == 1
    )
    small = height.input_size * max(cutting.row_pitch, width.input_size) <= _MOST_PANEL_POSITIONS
    if (
        not plain
        or not small
        or reads_channels_last(one)
        or loaded > height.input_size * width.input_size
        or len(one.x.shape) > 4
        or cutting.spans_samples
        or cutting.strips > 1
    ):
        return False
    all_columns = (
        cutting.columns.windows == 1 and 0 <= width.padding <= cutting.row_pitch - width.input_size
    )
    return len(one.x.shape) == 3 or (all_columns and height.input_stride == width.input_size)


def tilings(one: Pass, card: Card, wide: bool) -> Iterator[Tiling]:
    core = card.cores[0]
    if (
        core not in ("wgmma", "mma")
        or one.op.precision not in OPERANDS
        or not one.in_channels * one.taps
    ):
        return
    # A flushed sum takes twice the registers, and only Hopper can shift them between warps.
    flushes = one.in_channels * one.taps > OPERANDS[one.op.precision].unflushed_terms
    widest = (256 if core == "wgmma" else 128) // (2 if flushes else 1)
    for cutting in filter(_addressable, _cuttings(one)):
        for seating in _seatings(one, cutting, widest):
            for staging in _stagings(one, cutting, seating.positions + cutting.halo, wide):
                for fitted in _fitted(one, card, cutting, seating, staging, flushes):
                    yield (tiling := _sparing_cache(one, card, fitted))
                    if one.may_normalize:
                        yield from _normalizing(one, card, tiling)


def refitted(one: Pass, card: Card, model: Tiling) -> Iterator[Tiling]:
    """The ways to run a pass with the kernel that `model` has for another size of its layer."""
    rows = _windowing(one.axes[1], model.cutting.rows.most_taps)
    columns = _windowing(one.axes[2], model.cutting.columns.most_taps)
    seating, staging = model.seating, model.staging
    room = staging.capacity - seating.positions
    widest_strip = (room - columns.reach) // max(1, rows.reach) - columns.reach
    for strips in _strip_counts(one, rows, max(1, widest_strip)):
        cutting = _cutting(one, rows, columns, strips, model.cutting.spans_samples)
        if (
            cutting.halo > room
            or not _addressable(cutting)
            or model.cutting.unbroken > cutting.unbroken
            or (staging.unbroken and not _follows_memory(one, cutting, staging.loaded))
        ):
            continue
        cutting = cutting._replace(unbroken=model.cutting.unbroken)
        for tiling in _fitted(one, card, cutting, seating, staging, model.slabs_per_flush > 0):
            if bool(tiling.resident_bytes) == bool(model.resident_bytes):
                tiling = tiling._replace(pack_rounds=model.pack_rounds)
                yield from _normalizing(one, card, tiling) if model.normalizes else [tiling]


def _windowings(axis: Axis) -> Iterator[Windowing]:
    longest = ceil_div(max(axis.tap_counts), axis.stride // gcd(axis.stride, axis.dilation))
    for most in sorted({1, *(min(ceil_div(longest, pieces), 64) for pieces in (1, 2, 4))}):
        yield _windowing(axis, most)


def _windowing(axis: Axis, most: int) -> Windowing:
    common = gcd(axis.stride, axis.dilation)
    phases = axis.stride // common

    def lengths(taps: int) -> list[int]:
        return [len(range(phase, taps, phases)) for phase in range(min(phases, taps))]

    count = sum(ceil_div(length, most) for length in lengths(axis.taps))
    sizes = {length % most or most for taps in axis.tap_counts for length in lengths(taps)}
    most_taps = min(most, ceil_div(axis.taps, phases))
    return Windowing(
        count, phases, most_taps, axis.dilation // common, tuple(sorted({most, *sizes}))
    )


def _cuttings(one: Pass) -> Iterator[Cutting]:
    depth, height, width = one.axes
    for rows, columns in itertools.product(_windowings(height), _windowings(width)):
        for strips in _strip_counts(one, rows):
            cutting = _cutting(one, rows, columns, strips, spans=False)
            yield cutting
            # Spanning costs arithmetic for each position, and pays only in small samples.
            small = depth.output_size * cutting.plane_rows * cutting.row_pitch <= 4096
            if small and not one.per_sample:
                yield _cutting(one, rows, columns, strips, spans=True)


def _addressable(cutting: Cutting) -> bool:
    return cutting.panel_positions <= _MOST_PANEL_POSITIONS


def _strip_counts(one: Pass, rows: Windowing, *limits: int) -> list[int]:
    """Strips only serve to shorten the halo of several rows, or a sample of too many positions."""
    depth, height, width = one.axes
    positions = depth.output_size * (height.output_size + rows.reach) * width.output_size
    fewest = ceil_div(positions, _MOST_PANEL_POSITIONS // 2)
    limits = (384, 256, 128, 96, 64, 32, *limits) if rows.reach else ()
    return sorted({fewest, *(max(fewest, ceil_div(width.output_size, limit)) for limit in limits)})


def _cutting(one: Pass, rows: Windowing, columns: Windowing, count: int, spans: bool) -> Cutting:
    depth, height, width = one.axes
    plane_rows = height.output_size + rows.reach - _shared_zeros(one, height, rows)
    strip = ceil_div(width.output_size, count)
    strips = ceil_div(width.output_size, strip)
    pitch = strip + columns.reach - (_shared_zeros(one, width, columns) if count == 1 else 0)
    trailing = (plane_rows - height.output_size) * pitch + pitch - strip
    positions = (one.samples if spans else 1) * depth.output_size * plane_rows * pitch - trailing
    whole = one.positions == one.out.shape[INNER] and one.bundle == 1 and not spans
    unbroken = whole and (strips == 1 or one.positions == width.output_size)
    windows = depth.taps * rows.windows * columns.windows
    return Cutting(
        rows, columns, windows, strips, strip, pitch, plane_rows, spans, positions, unbroken
    )


def _shared_zeros(one: Pass, axis: Axis, windowing: Windowing) -> int:
    """Zeros after one row or plane that the zeros before the next can stand in for."""
    if one.op.padding_mode != "zeros" or axis.stride > 1 or windowing.windows > 1:
        return 0
    after = axis.output_size + windowing.reach - axis.padding - axis.input_size
    return max(0, min(axis.padding, after, windowing.reach))


def _seatings(one: Pass, cutting: Cutting, widest: int) -> Iterator[Seating]:
    for width in (256, 128, 64):
        if width <= widest and (width == 64 or width < 2 * cutting.panel_positions):
            yield Seating(width, teams=2)
            if one.out_channels > 64:
                yield Seating(width, channel_blocks=2)
            if cutting.panel_positions > width:
                yield Seating(width, position_blocks=2)


def _stagings(one: Pass, cutting: Cutting, staged: int, wide: bool) -> Iterator[Staging]:
    channels = OPERANDS[one.op.precision].channels
    chunks = ceil_div(one.in_channels, channels)
    run = one.x.longest_run(CHANNEL, one.in_channels, channels)
    # The operands of `pre` are in flight together with x.
    operands = [
        (view.strides[INNER] != 0, 3 if view.element == "Coefficients" else 1)
        for view in operands_of(one.pre)
    ]
    chunk_registers = channels // run * ceil_div(run * one.x.item_size, 4)
    chunk_registers += channels * sum(count for varies, count in operands if varies)
    turn_registers = channels * sum(count for varies, count in operands if not varies)
    budget = _STAGE_REGISTERS * 3 // 4 if wide else _STAGE_REGISTERS
    most_positions = min(_MOST_STAGE_POSITIONS, budget // max(4, chunk_registers))
    channels_last = reads_channels_last(one)
    for slab_chunks in [1] * (chunks % 2) + [size for size in (2, 4, 8) if size < 2 * chunks]:
        options = [
            (ways, ceil_div(staged, 128 // ways)) for ways in (1, 2, 4) if ways <= slab_chunks
        ]
        options = [(ways, own) for ways, own in options if own <= most_positions]
        if not options:
            continue
        # More ways waste fewer threads on the last positions, and read channels-last rows whole.
        ways, own = options[-1] if channels_last else min(options, key=lambda o: o[1] / o[0])
        slabs = ceil_div(chunks, slab_chunks)
        turns = slabs * slab_chunks // ways
        most_turns = min(8, max(1, (budget + 8) // (own * chunk_registers + turn_registers)))
        batch = ceil_div(turns, ceil_div(turns, most_turns))
        pitch = own * 128 // ways
        unbroken = _follows_memory(one, cutting, pitch)
        if unbroken:
            pitch = max(pitch, round_up(staged + 1, 8))
        elif channels_last and ways > 1:
            pitch += 8 // ways  # Puts the ways of a quarter warp into different banks.
        yield Staging(slab_chunks, slabs, ways, own, batch, run, pitch, unbroken)


def _fitted(
    one: Pass, card: Card, cutting: Cutting, seating: Seating, staging: Staging, flushes: bool
) -> Iterator[Tiling]:
    """With resident and with streaming weights, where each fits in shared memory."""
    operands = OPERANDS[one.op.precision]
    slab_steps = ceil_div(
        cutting.rows.most_taps * cutting.columns.most_taps * staging.slab_chunks, 2
    )
    slab_terms = 2 * slab_steps * operands.channels
    if flushes and slab_terms > operands.unflushed_terms:
        return
    weight_bytes = slab_steps * operands.planes * seating.channel_blocks * 2048
    input_bytes = operands.planes * staging.slab_chunks * staging.chunk_pitch * 16
    transpose_bytes = 20 * seating.width if turns_quarters(one) else 16 * (seating.width + 8)
    zeros_bytes = 16 * seating.width if staging.slab_chunks == 1 else 0
    room = card.shared_bytes - BARRIER_BYTES - 8 * transpose_bytes - zeros_bytes

    group_tiles = ceil_div(one.out_channels, 64 * seating.channel_blocks)
    channel_tiles = group_tiles * one.op.groups
    panels = 1 if cutting.spans_samples else one.samples
    panel_tiles = ceil_div(cutting.panel_positions, seating.positions)
    tiles = channel_tiles * cutting.strips * panel_tiles * panels
    packed_chunks = channel_tiles * cutting.windows * staging.slabs * weight_bytes // 16
    for resident_bytes in (cutting.windows * staging.slabs * weight_bytes, 0):
        slot_bytes = round_up(input_bytes + (0 if resident_bytes else weight_bytes), 128)
        slots = min(_MOST_SLOTS, (room - resident_bytes) // slot_bytes)
        blocks = min(tiles, card.multiprocessors)
        blocks -= blocks % channel_tiles if resident_bytes else 0
        pack_rounds = ceil_div(resident_bytes // (16 * operands.planes), Tiled.threads)
        if slots >= 2 and blocks and max(tiles, packed_chunks) <= 2**30:
            yield Tiling(
                card.cores[0],
                cutting,
                seating,
                staging,
                panels,
                panel_tiles,
                group_tiles,
                tiles,
                blocks,
                slab_steps,
                weight_bytes,
                max(1, operands.unflushed_terms * 2 // 3 // slab_terms) if flushes else 0,
                resident_bytes,
                transpose_bytes,
                slot_bytes,
                slots,
                pack_rounds if pack_rounds <= _MOST_PACK_ROUNDS else 0,
            )


def _sparing_cache(one: Pass, card: Card, tiling: Tiling) -> Tiling:
    """Gives up room for wider planes than this one, where that room would cost half of L1."""
    staging = tiling.staging
    excess = tiling.shared_bytes - (card.shared_bytes - CACHE_STEP_BYTES)
    position_bytes = 16 * OPERANDS[one.op.precision].planes * staging.slab_chunks
    cut = round_up(ceil_div(excess, tiling.slots * position_bytes), 8)
    spare = staging.chunk_pitch - (tiling.seating.positions + tiling.cutting.halo + 1)
    if not staging.unbroken or not 0 < cut <= spare:
        return tiling
    return tiling._replace(
        staging=staging._replace(chunk_pitch=staging.chunk_pitch - cut),
        slot_bytes=tiling.slot_bytes - cut * position_bytes,
    )


def _normalizing(one: Pass, card: Card, tiling: Tiling) -> Iterator[Tiling]:
    """The same tiling on a grid in which no warpgroup has two tiles of one sample."""
    sample_tiles = tiling.tiles // one.samples
    if sample_tiles <= card.multiprocessors:
        blocks = min(one.samples, card.multiprocessors // sample_tiles) * sample_tiles
    else:
        channel_tiles = tiling.group_tiles * one.op.groups
        blocks = round_up(ceil_div(sample_tiles, tiling.seating.teams), channel_tiles)
    if blocks <= card.multiprocessors:
        yield tiling._replace(blocks=blocks, normalizes=True)
