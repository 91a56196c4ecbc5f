"""Launches of the tiled convolution kernel, and of the kernel that packs its weights."""

from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from .. import kernels
from ..arguments import Address, Arguments, Scalar, Struct
from ..builder import Builder
from ..chains import Chain, Step, chain_arguments, chain_code
from ..kernels import MmaCore, WgmmaCore
from ..launch import ceil_div, divisor
from ..views import CHANNEL, SAMPLE, View, optional_arguments, optional_tensor
from .passes import Pass
from .tile_shapes import (
    BARRIER_BYTES,
    OPERANDS,
    Tiling,
    Windowing,
    reads_channels_last,
    turns_quarters,
    writes_channels_last,
)

# From here cuDNN too rounds the largest float32 inputs up to infinity (measured on an H100).
_LEAST_CONVERTED_CHANNELS = 16


class HeldNorm(NamedTuple):
    """A group norm that the kernel applies to its own sums, and the steps after it."""

    groups: int
    weight: View | None
    bias: View | None
    eps: int
    after: Chain


def launch(
    builder: Builder, one: Pass, tiling: Tiling, partials: Arguments, norm: HeldNorm | None = None
) -> None:
    cutting = tiling.cutting
    depth, height, width = one.axes
    early = list(takewhile(partial(_runs_on_sums, tiling), one.post))
    late = one.post[len(early) :]
    # Moments are cheaper to take from the sums, but only a patch knows the steps that come late.
    measures_sums = one.measures and not late
    one = replace(one, post=norm.after if norm else late, measures=one.measures and bool(late))
    kernel = replace(_kernel(one, tiling), early=chain_code(early), measures_sums=measures_sums)
    weight, bias = (norm.weight, norm.bias) if norm else (None, None)
    kernel = replace(
        kernel, norm_weight=optional_tensor(weight, 1), norm_bias=optional_tensor(bias, 0)
    )

    weights = BARRIER_BYTES + 8 * tiling.transpose_bytes
    ring = weights + tiling.resident_bytes
    zeros = ring + tiling.slots * tiling.slot_bytes
    tile_laps, tile_slots = divmod(cutting.windows * tiling.staging.slabs, tiling.slots)
    arguments = {
        "geometry": one.geometry(),
        "windows": _windows(one, tiling),
        "tiling": {
            "channel_tiles": divisor(tiling.group_tiles * one.op.groups),
            "group_tiles": divisor(tiling.group_tiles),
            "strips": divisor(cutting.strips),
            "panel_tiles": divisor(tiling.panel_tiles),
            "row_pitch": divisor(cutting.row_pitch),
            "plane_rows": divisor(cutting.plane_rows),
            "sample_planes": divisor(depth.output_size),
            "strip_width": divisor(cutting.strip_width),
            "last_strip_width": divisor(
                width.output_size % cutting.strip_width or cutting.strip_width
            ),
            "output_rows": divisor(height.output_size),
            "input_columns": divisor(width.input_size),
            "panel_planes": depth.output_size * one.samples // tiling.panels,
            "staged_positions": tiling.seating.positions + cutting.halo,
            "count": tiling.tiles,
        },
        "shared": {
            "transposes": BARRIER_BYTES,
            "weights": weights,
            "ring": ring,
            "zeros": zeros,
            "slot_bytes": tiling.slot_bytes,
            "slots": tiling.slots,
            "tile_laps": tile_laps,
            "tile_slots": tile_slots,
        },
        "x": one.source(),
        "packed_weights": None if kernel.pack_rounds else _pack(builder, one, tiling),
        "packing": _packing(one, tiling, channel_tiles=1),
        "bundle": one.bundle_ends(),
        "slabs_per_flush": tiling.slabs_per_flush,
        "pre": chain_arguments(one.pre),
        "early": chain_arguments(early),
        "norm": {
            "weight": optional_arguments(weight),
            "bias": optional_arguments(bias),
            "eps": Scalar(norm.eps) if norm else 0.0,
            "group_channels": divisor(one.out.shape[CHANNEL] // norm.groups if norm else 1),
            "parts": divisor(tiling.panel_parts),
            "spread": max(1, tiling.panel_parts // one.out.shape[CHANNEL]),
        },
        "sink": one.sink(partials),
    }
    builder.launch(kernel, tiling.blocks, arguments, tiling.shared_bytes)


def _runs_on_sums(tiling: Tiling, step: Step) -> bool:
    several_samples = tiling.cutting.spans_samples
    return not step.waits_for_patch and not (several_samples and step.varies_along(SAMPLE))


def _kernel(one: Pass, tiling: Tiling) -> kernels.Tiled:
    staging = tiling.staging
    run = staging.run
    rows, columns = tiling.cutting.rows.sizes, tiling.cutting.columns.sizes
    sizes = [f"WindowSize<{height}, {width}>" for height in rows for width in columns]
    # A full set of sums leaves the multiplying threads no registers to spare.
    full = tiling.seating.width * (2 if tiling.slabs_per_flush else 1) == 256
    core = WgmmaCore(104 if full else 152) if tiling.core == "wgmma" else MmaCore()
    converts = one.op.precision == "tf32" and one.in_channels >= _LEAST_CONVERTED_CHANNELS
    return kernels.Tiled(
        **one.configuration(one.out.longest_run(CHANNEL, one.out_channels, most=4)),
        **tiling.seating._asdict(),
        pre=chain_code(one.pre, CHANNEL, run),
        normalizes=tiling.normalizes,
        weight=one.weight.element,
        bundle=one.bundle,
        pack_rounds=tiling.pack_rounds,
        core=core,
        operands="ConvertedTf32Operands" if converts else OPERANDS[one.op.precision].name,
        window_sizes=f"SizeList<{', '.join(sizes)}>",
        spans_samples=tiling.cutting.spans_samples,
        resident_weights=tiling.resident_bytes > 0,
        flushes=tiling.slabs_per_flush > 0,
        slab_chunks=staging.slab_chunks,
        chunk_pitch=staging.chunk_pitch,
        stage_ways=staging.ways,
        stage_positions=staging.positions,
        stage_batch=staging.batch,
        whole_slabs=one.in_channels % (staging.slab_chunks * OPERANDS[one.op.precision].channels)
        == 0,
        whole_patches=one.out_channels % (16 if turns_quarters(one) else 4) == 0,
        unbroken_input=staging.unbroken,
        unbroken_output=tiling.cutting.unbroken,
        input_run=run,
        input_channels_last=reads_channels_last(one),
        output_channels_last=writes_channels_last(one),
        transpose_bytes=tiling.transpose_bytes,
    )


def _pack(builder: Builder, one: Pass, tiling: Tiling) -> Address:
    channel_tiles = one.op.groups * tiling.group_tiles
    packed = builder.allocate(channel_tiles * _tile_bytes(one, tiling))
    kernel = kernels.Pack(
        weight=one.weight.element,
        bundle=one.bundle,
        operands=OPERANDS[one.op.precision].name,
        slab_chunks=tiling.staging.slab_chunks,
        channel_blocks=tiling.seating.channel_blocks,
        resident_weights=tiling.resident_bytes > 0,
    )
    arguments = {
        "geometry": one.geometry(),
        "windows": _windows(one, tiling),
        "packing": _packing(one, tiling, channel_tiles),
        "packed": packed,
    }
    builder.launch(
        kernel, ceil_div(channel_tiles * tiling.weight_chunks, kernel.threads), arguments
    )
    return packed


def _packing(one: Pass, tiling: Tiling, channel_tiles: int) -> Arguments:
    return {
        "filter": one.filter(),
        "bundle_stride": one.weight.strides[-1],
        "half_steps": divisor(2 * tiling.slab_steps),
        "window_slabs": divisor(tiling.staging.slabs),
        "tile_windows": divisor(tiling.cutting.windows),
        "group_tiles": divisor(tiling.group_tiles),
        "chunks": channel_tiles * tiling.weight_chunks,
    }


def _windows(one: Pass, tiling: Tiling) -> Arguments:
    def axis(windowing: Windowing, unit: int) -> Arguments:
        return Struct(
            "WindowAxis",
            count=divisor(windowing.windows),
            phases=divisor(windowing.phases),
            most_taps=windowing.most_taps,
            shift=windowing.step * unit if windowing.reach else 0,
        )

    return {
        "height": axis(tiling.cutting.rows, tiling.cutting.row_pitch),
        "width": axis(tiling.cutting.columns, 1),
        "count": tiling.cutting.windows,
        "slabs": tiling.staging.slabs,
        "slab_bytes": tiling.slab_weight_bytes,
        "tile_bytes": _tile_bytes(one, tiling),
    }


def _tile_bytes(one: Pass, tiling: Tiling) -> int:
    """See `StepLayout::kTight`."""
    steps = tiling.cutting.windows * tiling.slab_steps
    if tiling.staging.slab_chunks > 1 and not tiling.resident_bytes:
        steps = one.taps * tiling.staging.slab_chunks // 2
    return steps * tiling.staging.slabs * (tiling.slab_weight_bytes // tiling.slab_steps)
