"""Launches of the two kernels for a weight's gradient."""

from math import prod

from ..._problem.layout import Shape, axis_order, dense_strides, is_channels_last
from ..._problem.operations import Convolution
from .. import kernels
from ..arguments import Arguments
from ..builder import Builder
from ..chains import Chain, operands_of
from ..conv.rates import instructions_of
from ..conv.tile_shapes import OPERANDS
from ..launch import ceil_div, divisor, round_up
from ..norm import two_pass
from ..norm.lines import THREADS_TO_FILL
from ..views import View
from . import sums, weight_tiling
from .factors import Factors, numbering
from .weight_tiling import Reach, WeightTiling

# What a thread of the direct kernel holds: a sum and three coordinates for each tap.
_MOST_DIRECT_TAPS = 9


def weight_gradient(
    builder: Builder, op: Convolution, x: View, pre: Chain, gradient: View, target: View, dtype: str
) -> None:
    """`dtype` is that of the convolution's result."""
    # These kernels have no registers to load operands ahead. Waiting for each one takes nearly
    # twice as long as a pass over x.
    if operands_of(pre):
        order = axis_order(len(x.shape), is_channels_last(x.shape, x.strides))
        applied = builder.dense(x.shape, dtype, order)
        two_pass.apply(builder, x, pre, applied)
        x, pre = applied, []
    factors = Factors.of(op, x, pre, gradient, target.shape[2:])
    card = builder.card
    tiling = weight_tiling.best_tiling(factors, card)
    if tiling is None or (
        "direct" in card.cores
        and _direct_cycles(factors) / card.multiprocessors
        < weight_tiling.cycles(factors, card, tiling)
    ):
        partials = _launch_direct(builder, factors)
    else:
        partials = _launch_tiled(builder, factors, tiling)

    total = builder.dense((1, *partials.shape[1:]), target.dtype)
    sums.add_up(builder, partials, total)
    first, _, *taps = target.shape
    rank = len(target.shape)
    in_order = total.as_dense((first, *taps, partials.shape[-1]))
    in_order = in_order.permuted((0, rank - 1, *range(1, rank - 1)))
    builder.copy(in_order._replace(shape=target.shape), target)


def _partials(builder: Builder, factors: Factors, parts: int, channels: int) -> View:
    shape = parts, factors.groups * factors.dense.channels, prod(factors.taps), channels
    return builder.dense(shape, builder.real_type)


def _direct_cycles(factors: Factors) -> float:
    terms = factors.groups * factors.dense.channels * factors.shifted.channels * factors.positions
    per_tap = 12 + instructions_of(factors.shifted.pre)
    return terms / 32 * (30 + prod(factors.taps) * per_tap) / 2


def _launch_direct(builder: Builder, factors: Factors) -> View:
    dense, shifted, taps = factors.dense, factors.shifted, prod(factors.taps)
    tap_blocks = ceil_div(taps, _MOST_DIRECT_TAPS)
    lanes = 1 if dense.channels_last and shifted.channels_last else 32
    part_threads = factors.groups * dense.channels * shifted.channels * tap_blocks * lanes
    wanted = ceil_div(builder.card.multiprocessors * THREADS_TO_FILL, part_threads)
    part_length = round_up(max(ceil_div(factors.positions, wanted), 32 * lanes), lanes)
    parts = ceil_div(factors.positions, part_length)
    partials = _partials(builder, factors, parts, shifted.channels)
    kernel = kernels.WeightDirect(
        **dense.configuration("dense", 1),
        **shifted.configuration("shifted", 1),
        lanes=lanes,
        taps=ceil_div(taps, tap_blocks),
    )
    arguments = {
        "dense": dense.arguments(),
        "shifted": shifted.arguments(),
        "partials": partials.address,
        "positions": numbering(factors.sizes),
        "filter": numbering(factors.taps),
        "dense_channels": divisor(factors.groups * dense.channels),
        "group_dense_channels": divisor(dense.channels),
        "group_shifted_channels": divisor(shifted.channels),
        "tap_blocks": divisor(tap_blocks),
        "taps": taps,
        "parts": parts,
        "part_length": part_length,
        "batch_positions": factors.positions,
    }
    builder.launch(kernel, ceil_div(parts * part_threads, kernel.threads), arguments)
    return partials


def _launch_tiled(builder: Builder, factors: Factors, tiling: WeightTiling) -> View:
    dense, shifted, layout, box = factors.dense, factors.shifted, tiling.layout, tiling.box
    operands = OPERANDS[factors.precision]
    word = weight_tiling.samples_in_word(factors)
    partials = _partials(
        builder, factors, tiling.parts * layout.turns, round_up(shifted.channels, 4)
    )
    kernel = kernels.WeightTiled(
        threads=32 * layout.warps,
        resident_blocks=layout.resident_blocks,
        **dense.configuration("dense", dense.longest_run),
        **shifted.configuration("shifted", shifted.longest_run),
        operands=operands.name,
        row_units=layout.row_units,
        line_units=layout.line_units,
        dense_batch=layout.dense_batch,
        shifted_batch=layout.shifted_batch,
    )

    dense_limb = 16 * layout.dense_chunks * box.dense_pitch
    shifted_start = 4 * box.positions + operands.limbs * dense_limb
    shifted_limb = 16 * (layout.shifted_chunks * box.shifted_pitch + 1)
    extents = tuple(reach.extent for reach in box.reaches)
    steps = [16 * step for step in dense_strides(extents)]
    plain = [Reach(size, size, 1, 0, 1) for size in box.sizes]
    groups, dense_tiles, shifted_tiles, *windows = tiling.tiles
    # A gradient's bound is twice that of a result.
    flushed_terms = 2 * operands.unflushed_terms * layout.turns
    arguments = {
        "dense": dense.arguments(),
        "shifted": shifted.arguments(),
        "dense_box": _box(
            plain,
            box.positions,
            layout.dense_chunks,
            (4 * box.positions, 16 * box.dense_pitch, dense_limb),
        ),
        "shifted_box": _box(
            [*box.reaches],
            box.staged,
            layout.shifted_chunks,
            (shifted_start, 16 * box.shifted_pitch, shifted_limb),
        ),
        "partials": partials.address,
        "windows": numbering(tuple(windows)),
        "shifted_tiles": divisor(shifted_tiles),
        "dense_tiles": divisor(dense_tiles),
        "groups": divisor(groups),
        "parts": tiling.parts,
        "line_warps": divisor(layout.line_warps),
        "row_warps": divisor(layout.row_warps),
        "turns": layout.turns,
        "line_chunks": divisor(layout.shifted_chunks),
        "window": numbering(layout.window),
        "boxes": numbering(tiling.boxes[1:]),
        "box_samples": box.words * word,
        "box_count": prod(tiling.boxes),
        "boxes_per_flush": max(1, flushed_terms // (box.positions * word)),
        "tap_steps": [
            step * reach.tap_step for step, reach in zip(steps, box.reaches, strict=True)
        ],
        "position_steps": [
            step * reach.position_step for step, reach in zip(steps, box.reaches, strict=True)
        ],
        "sample_step": 16 * prod(extents),
        "zeros": shifted_start + shifted_limb - 16,
    }
    shared_bytes = weight_tiling.shared_bytes(factors, layout, box)
    builder.launch(kernel, prod(tiling.tiles) * tiling.parts, arguments, shared_bytes)
    return partials


def _box(reaches: list[Reach], positions: int, chunks: int, in_bytes: Shape) -> Arguments:
    start, chunk_pitch, limb_pitch = in_bytes
    return {
        "extents": numbering(tuple(reach.extent for reach in reaches)),
        "axes": [{"stretch": divisor(reach.stretch), "step": reach.step} for reach in reaches],
        "rounds": divisor(ceil_div(positions, 32)),
        "positions": positions,
        "chunks": chunks,
        "start": start,
        "chunk_pitch": chunk_pitch,
        "limb_pitch": limb_pitch,
    }
