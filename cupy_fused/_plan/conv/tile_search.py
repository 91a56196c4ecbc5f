"""Lists the tilings that can run a pass on a card, as a table; see tables.py."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from ..card import Card
from ..launch import ceil_div, round_up
from . import tile_maps, tile_shrinking
from .kernels import Tiled
from .passes import Pass
from .tables import Column, length, pairs, stacked, taken
from .tile_cuts import (
    addressable,
    copied_cuttings,
    cutting_of,
    cuttings_of,
    strip_counts,
    windowing_of,
)
from .tile_shapes import (
    BLOCK_CHANNELS,
    BUFFER_BYTES,
    CACHE_STEP_BYTES,
    OPERANDS,
    SWIZZLE_BYTES,
    Copying,
    Cutting,
    Seating,
    Staging,
    Tiling,
    fixed_bytes,
    transpose_bytes,
)
from .tile_staging import follows_memory, registers_of, with_stagings

_HALVES = ("crews", "channel_blocks", "position_blocks")

# Split sums are for few tiles, and narrow ones have the least to exchange.
_SPLITS = (2, 4, 8)
_SPLIT_WIDTH = 64

_MOST_SLOTS = 8

# Of input, for each sum. Up to here stores take longer than products, and need the room more.
_BRIEF_SUM_BYTES = 1024

# Up to this many chunks for each thread, packing in every block is quicker than another launch.
_MOST_PACK_ROUNDS = 4


def tilings(one: Pass, card: Card, wide: bool) -> Tiling | None:
    core = card.cores[0]
    if (
        core not in ("wgmma", "mma")
        or one.op.precision not in OPERANDS
        or not one.in_channels * one.taps
        or not tile_shrinking.takes(one)
    ):
        return None
    # A flushed sum takes twice the registers, and only Hopper can shift them between warps.
    flushes = one.in_channels * one.taps > OPERANDS[one.op.precision].unflushed_terms
    widest = (256 if core == "wgmma" else 128) // (2 if flushes else 1)
    tiling = _copied(one, card, widest, flushes)
    # Narrow strips would save a pool less than it loses with the engine, which takes whole rows.
    if not tiling and not (tile_shrinking.band_rows(one) > 1 and _has_engine(one, card)):
        tiling = _staged(one, card, wide, widest, flushes)
    return _normalizing(one, card, tiling, True, True) if tiling and one.may_normalize else tiling


def refitted(one: Pass, card: Card, wide: bool, models: Sequence[Tiling]) -> Tiling | None:
    """The ways to run a pass with the kernels that `models` have for other sizes of its layer."""
    if not tile_shrinking.takes(one):
        return None
    if copied := [each for each in models if isinstance(each.staging, Copying)]:
        table = tilings(one, card, wide)
        if not table or not isinstance(table.staging, Copying):
            return None
        own = np.array(np.broadcast_arrays(*_compiled_in(table))).T
        alike = [(own == _compiled_in(model)).all(axis=1) for model in copied]
        return taken(table, np.any(alike, axis=0))
    recut = [
        each._replace(cutting=cutting, seating=each.seating._replace(splits=splits))
        for each in models
        for cutting in _recut(one, each)
        for splits in (_SPLITS if each.seating.splits > 1 else (1,))
        if splits <= card.largest_cluster
    ]
    if not recut:
        return None
    model = stacked(recut)
    flushes = models[0].slabs_per_flush > 0
    of, tiling = _fitted(one, card, model.cutting, model.seating, model.staging, flushes)
    resident, pack_rounds, held = taken(
        (model.resident_bytes > 0, model.pack_rounds, model.normalizes), of
    )
    same = (tiling.resident_bytes > 0) == resident
    tiling = tiling._replace(pack_rounds=pack_rounds)
    return _normalizing(one, card, tiling, same & np.logical_not(held), same & held)


def _compiled_in(tiling: Tiling) -> tuple[Column, ...]:
    """With the copy engine, windows, the exact width and the cluster's size are only arguments."""
    seating = tiling.seating
    return (
        *(tiling.staging.slab_chunks, tiling.pack_rounds),
        *(seating.width + seating.spare, seating.crews, seating.channel_blocks, seating.splits > 1),
        *(tiling.resident_bytes > 0, tiling.buffers > 0, tiling.normalizes),
    )


def _staged(one: Pass, card: Card, wide: bool, widest: int, flushes: bool) -> Tiling | None:
    registers = registers_of(one, wide)
    room = 128 * registers.most_positions
    cuttings = [each for each in cuttings_of(one) if each.halo < room and addressable(each)]
    if not cuttings:
        return None
    cutting, seating = _seated(one, card, cuttings, _seatings(copies=False), widest, room)
    _, fitted = _fitted(one, card, *with_stagings(one, cutting, seating, registers), flushes)
    return _sparing_cache(one, card, fitted)


def _has_engine(one: Pass, card: Card) -> bool:
    return card.cores[0] == "wgmma" and tile_maps.copies_input(one)


def _copied(one: Pass, card: Card, widest: int, flushes: bool) -> Tiling | None:
    room = tile_maps.MOST_PIXELS
    if not _has_engine(one, card):
        return None
    cuttings = [each for each in copied_cuttings(one) if each.halo < room]
    if not cuttings:
        return None
    cutting, seating = _seated(one, card, cuttings, _seatings(copies=True), widest, room)
    chunks = ceil_div(one.in_channels * one.x.item_size, 16)
    sizes = [a for a in (2, 4, 8) if a < 2 * chunks and (one.op.groups == 1 or chunks % a == 0)]
    of, size = np.divmod(np.arange(length(seating) * len(sizes)), len(sizes))
    cutting, seating = taken((cutting, seating), of)
    slab_chunks: Column = np.take(sizes, size)
    # Each sharer's part starts where the swizzle does.
    positions = round_up(seating.positions + cutting.halo, 8 * seating.sharers)
    slabs = ceil_div(chunks, slab_chunks)
    copying = Copying(slab_chunks, slabs, positions, tile_maps.maps_weights(one))
    _, fitted = _fitted(one, card, cutting, seating, copying, flushes)
    return fitted if length(fitted) else None


@cache
def _seatings(copies: bool) -> Seating:
    widths = [(width, 0) for width in (256, 128, 64)]
    if copies:
        widths += [(full - a, a) for full in (256, 128) for a in range(32, full // 2, 32)]
    whole = [
        Seating(width, spare=spare, sharers=sharers, **{half: 2})
        for width, spare in widths
        for half in _HALVES
        for sharers in range(1, 2 + copies)
    ]
    split = (Seating(_SPLIT_WIDTH, splits=a, **{half: 2}) for half in _HALVES[1:] for a in _SPLITS)
    return stacked([*whole, *split])


def _recut(one: Pass, model: Tiling) -> Iterator[Cutting]:
    rows = windowing_of(one.axes[1], model.cutting.rows.most_taps)
    columns = windowing_of(one.axes[2], model.cutting.columns.most_taps)
    staging = model.staging
    assert isinstance(staging, Staging)
    room = staging.capacity - model.seating.positions
    widest_strip = (room - columns.reach) // max(1, rows.reach) - columns.reach
    for strips in strip_counts(one, rows, columns, max(1, widest_strip)):
        cutting = cutting_of(one, rows, columns, strips, model.cutting.spans_samples)
        if (
            cutting.halo <= room
            and addressable(cutting)
            and model.cutting.unbroken <= cutting.unbroken
            and (not staging.unbroken or follows_memory(one, cutting, staging.loaded))
            and (not model.buffers or tile_maps.can_buffer(one, cutting))
        ):
            yield cutting._replace(unbroken=model.cutting.unbroken, buffered=model.buffers > 0)


def _seated(
    one: Pass, card: Card, cuttings: list[Cutting], seating: Seating, widest: int, room: int
) -> tuple[Cutting, Seating]:
    """Each cutting with each seating that suits it, and leaves its halo within `room`."""
    has_engine = card.cores[0] == "wgmma"
    if has_engine and tile_maps.suits_buffers(one):
        cuttings = [each._replace(buffered=tile_maps.can_buffer(one, each)) for each in cuttings]
    cutting = stacked(cuttings)
    channel_tiles = ceil_div(one.out_channels, BLOCK_CHANNELS * seating.channel_blocks)
    sums = one.samples * one.positions * one.out_channels * one.filters
    # With more, the narrowest tiles fill the card as they are.
    is_small = sums <= card.multiprocessors * 128 * _SPLIT_WIDTH
    panel, halo = (np.reshape(each, (-1, 1)) for each in (cutting.panel_positions, cutting.halo))
    of, option = np.nonzero(
        (seating.width + seating.spare <= widest)
        & ((seating.channel_blocks == 1) | (one.out_channels > BLOCK_CHANNELS))
        & (seating.splits <= (card.largest_cluster if has_engine and is_small else 1))
        & (channel_tiles % seating.sharers == 0)
        & ((seating.width == 64) | (seating.width < 2 * panel))
        & ((seating.position_blocks == 1) | (seating.width < panel))
        & (seating.positions + halo <= room)
    )
    return taken(cutting, of), taken(seating, option)


def _epilogue(
    one: Pass, cutting: Cutting, seating: Seating, slabs: Column
) -> tuple[Column, Column]:
    """The buffers of each warpgroup, and all bytes. A tile of few slabs waits for its operand."""
    operands = len(tile_maps.whole_operands(one))
    is_brief = one.in_channels * one.taps * one.x.item_size <= _BRIEF_SUM_BYTES
    ahead = 1 + (slabs <= 2) * (operands == 1) if operands else 2 * (is_brief and one.measures)
    # The steps after a held norm are not known yet. They may have an operand, or need patches.
    buffers = (3 if one.may_normalize else 2 + ahead) * (cutting.buffered & (seating.splits == 1))
    buffer_bytes = 2 * buffers * max(1, operands) * BUFFER_BYTES
    return buffers, np.where(buffers, buffer_bytes, 8 * transpose_bytes(one, seating))


def _fitted(
    one: Pass,
    card: Card,
    cutting: Cutting,
    seating: Seating,
    staging: Staging | Copying,
    flushes: bool,
) -> tuple[Column, Tiling]:
    """With resident and with streaming weights where each fits, and the row that it is for."""
    operands = OPERANDS[one.op.precision]
    slab_steps = ceil_div(
        cutting.rows.most_taps * cutting.columns.most_taps * staging.slab_chunks, 2
    )
    slab_terms = 2 * slab_steps * operands.channels
    weight_bytes = slab_steps * operands.limbs * seating.channel_blocks * 2048
    copies = isinstance(staging, Copying)
    alignment = SWIZZLE_BYTES if copies else 128
    input_bytes = operands.limbs * staging.slab_chunks * staging.chunk_pitch * 16
    input_bytes = round_up(input_bytes, alignment) if copies else input_bytes
    buffers, epilogue_bytes = _epilogue(one, cutting, seating, cutting.windows * staging.slabs)
    room = card.shared_bytes - fixed_bytes(seating, staging, buffers, epilogue_bytes)

    group_tiles = ceil_div(one.out_channels, BLOCK_CHANNELS * seating.channel_blocks)
    channel_tiles = group_tiles * one.filters
    panels: Column = np.where(cutting.spans_samples, 1, one.samples)
    step = tile_shrinking.step(one, cutting, seating)
    panel_tiles = ceil_div(cutting.panel_positions, np.maximum(step, 1) * seating.position_blocks)
    tiles = channel_tiles * cutting.strips * panel_tiles * panels
    all_weight_bytes = cutting.windows * staging.slabs * weight_bytes
    allowed = np.maximum(tiles, channel_tiles * all_weight_bytes // 16) <= 2**30
    allowed &= (staging.slabs % seating.splits == 0) & (step > 0)
    slabs_per_flush = 0
    if flushes:
        allowed &= slab_terms <= operands.unflushed_terms
        slabs_per_flush = np.maximum(1, operands.unflushed_terms * 2 // 3 // slab_terms)

    # From here on, the first axis is for the two ways.
    resident: Column = np.array([[True], [False]])
    resident_bytes = all_weight_bytes * resident
    slot_bytes = round_up(input_bytes + weight_bytes * ~resident, alignment)
    slots = np.minimum(_MOST_SLOTS, (room - resident_bytes) // slot_bytes)
    blocks = np.minimum(tiles, card.multiprocessors)
    blocks = blocks - blocks % np.where(resident, channel_tiles, seating.sharers)
    blocks = np.where(seating.splits > 1, tiles * seating.splits * ~resident, blocks)
    pack_rounds = ceil_div(resident_bytes // (16 * operands.limbs), Tiled.threads)
    if isinstance(staging, Copying) and staging.maps_weights:
        pack_rounds *= 0
    of, way = pairs(*(allowed & (slots >= 2) & (blocks > 0)))

    def kept(column: Column) -> Column:
        return column[way, of]

    return of, Tiling(
        card.cores[0],
        *taken((cutting, seating, staging), of),
        *taken((panels, panel_tiles, group_tiles, tiles), of),
        kept(blocks),
        *taken((slab_steps, weight_bytes, slabs_per_flush), of),
        kept(resident_bytes),
        *taken((buffers, epilogue_bytes), of),
        kept(slot_bytes),
        kept(slots),
        kept(pack_rounds * (pack_rounds <= _MOST_PACK_ROUNDS)),
    )


def _sparing_cache(one: Pass, card: Card, tiling: Tiling) -> Tiling:
    """Gives up room for wider planes than this one, where that room would cost half of L1."""
    staging = tiling.staging
    assert isinstance(staging, Staging)
    excess = tiling.shared_bytes - (card.shared_bytes - CACHE_STEP_BYTES)
    position_bytes = 16 * OPERANDS[one.op.precision].limbs * staging.slab_chunks
    cut = round_up(ceil_div(excess, tiling.slots * position_bytes), 8)
    spare = staging.chunk_pitch - (tiling.seating.positions + tiling.cutting.halo + 1)
    cut *= staging.unbroken & (cut > 0) & (cut <= spare)
    return tiling._replace(
        staging=staging._replace(chunk_pitch=staging.chunk_pitch - cut),
        slot_bytes=tiling.slot_bytes - cut * position_bytes,
    )


def _normalizing(one: Pass, card: Card, tiling: Tiling, plain: Column, held: Column) -> Tiling:
    """Keeps the `plain` rows, and makes the `held` ones normalise.

    That takes a grid in which no warpgroup has two tiles of one sample.
    """
    sample_tiles = ceil_div(tiling.tiles, one.samples)
    channel_tiles = tiling.group_tiles * one.op.groups
    blocks = np.where(
        sample_tiles <= card.multiprocessors,
        np.minimum(one.samples, card.multiprocessors // sample_tiles) * sample_tiles,
        round_up(ceil_div(sample_tiles, tiling.seating.crews), channel_tiles),
    )
    alone = tiling.seating.splits * tiling.seating.sharers == 1
    fits = alone & (blocks <= card.multiprocessors)
    of, normalizes = pairs(np.full(len(blocks), plain), held & fits)
    kept = taken(tiling, of)
    grid: Column = np.where(normalizes, blocks[of], kept.blocks)
    return kept._replace(blocks=grid, normalizes=normalizes == 1)
