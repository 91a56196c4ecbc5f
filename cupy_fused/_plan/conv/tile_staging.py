"""How the threads of conv/tiled/stage.cuh share the loads of a tile."""

from typing import NamedTuple

import numpy as np

from ..chains import operands_of
from ..launch import ceil_div, round_up
from ..views import CHANNEL, INNER
from .passes import Pass
from .tables import Column, length, taken
from .tile_cuts import MOST_PANEL_POSITIONS
from .tile_shapes import OPERANDS, Cutting, Seating, Staging, reads_channels_last

# What a staging thread can hold of loads in flight, beside the offsets of its positions.
_STAGE_REGISTERS = 64
_MOST_STAGE_POSITIONS = 16
_MOST_CROWDED_POSITIONS = 10  # Beside the operands of a whole chunk, more would spill.


class Registers(NamedTuple):
    """A staging thread's loads in flight."""

    budget: int
    of_chunk: int
    """For each of its positions."""
    of_turn: int
    run: int
    most_positions: int


def follows_memory(one: Pass, cutting: Cutting, loaded: Column) -> Column:
    """Whether each window stages a stretch of a line, or all columns of a contiguous plane."""
    _, height, width = one.axes
    plain = (
        one.op.padding_mode == "zeros"
        and height.stride == width.stride == width.input_stride == 1
        and not reads_channels_last(one)
        and len(one.x.shape) <= 4
    )
    plane = height.input_size * np.maximum(cutting.row_pitch, width.input_size)
    small = (plane <= MOST_PANEL_POSITIONS) & (loaded <= height.input_size * width.input_size)
    whole = (cutting.strips == 1) & np.logical_not(cutting.spans_samples)
    all_columns = (
        (width.least_padding >= 0 and height.input_stride == width.input_size)
        & (cutting.columns.windows == 1)
        & (width.padding <= cutting.row_pitch - width.input_size)
    )
    return plain & small & whole & ((len(one.x.shape) == 3) | all_columns)


def registers_of(one: Pass, wide: bool) -> Registers:
    channels = OPERANDS[one.op.precision].channels
    run = one.x.longest_run(CHANNEL, one.in_channels, channels)
    # The operands of `pre` are in flight together with x.
    operands = [
        (view.strides[INNER] != 0, 3 if view.is_table else 1) for view in operands_of(one.pre)
    ]
    of_chunk = channels // run * ceil_div(run * one.x.item_size, 4)
    of_chunk += channels * sum(count for varies, count in operands if varies)
    of_turn = channels * sum(count for varies, count in operands if not varies)
    budget = _STAGE_REGISTERS * 3 // 4 if wide else _STAGE_REGISTERS
    crowded = reads_channels_last(one) and bool(operands)
    most = min(
        _MOST_CROWDED_POSITIONS if crowded else _MOST_STAGE_POSITIONS, budget // max(4, of_chunk)
    )
    return Registers(budget, of_chunk, of_turn, run, most)


def with_stagings(
    one: Pass, cutting: Cutting, seating: Seating, registers: Registers
) -> tuple[Cutting, Seating, Staging]:
    """Each row with a staging for each size of slab."""
    chunks = ceil_div(one.in_channels, OPERANDS[one.op.precision].channels)
    sizes = [1] * (chunks % 2) + [size for size in (2, 4, 8) if size < 2 * chunks]
    of, size = np.divmod(np.arange(length(seating) * len(sizes)), len(sizes))
    cutting, seating = taken((cutting, seating), of)
    staged = seating.positions + cutting.halo
    slab_chunks: Column = np.take(sizes, size)

    # More ways waste fewer threads on the last positions, and read channels-last rows whole.
    channels_last = reads_channels_last(one)
    ways: Column = 1
    own: Column = ceil_div(staged, 128)
    for more in (2, 4):
        each = ceil_div(staged, 128 // more)
        fits = (more <= slab_chunks) & (each <= registers.most_positions)
        better = fits & (channels_last | (each * ways < own * more))
        ways, own = np.where(better, more, ways), np.where(better, each, own)

    slabs = ceil_div(chunks, slab_chunks)
    turns = slabs * slab_chunks // ways
    most_turns = (registers.budget + 8) // (own * registers.of_chunk + registers.of_turn)
    batch = ceil_div(turns, ceil_div(turns, np.minimum(8, np.maximum(1, most_turns))))
    pitch = own * 128 // ways
    unbroken = follows_memory(one, cutting, pitch)
    pitch = np.where(unbroken, np.maximum(pitch, round_up(staged + 1, 8)), pitch)
    if channels_last:
        pitch += 8 // ways * (ways > 1)  # Puts the ways of a quarter warp into different banks.
    staging = Staging(slab_chunks, slabs, ways, own, batch, registers.run, pitch, unbroken)
    return cutting, seating, staging
