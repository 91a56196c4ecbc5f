"""Launches of the tiled convolution kernel, and of the kernel that packs its weights."""

from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from ..arguments import Address, Arguments, Scalar, Struct, TensorMap
from ..builder import Builder
from ..chains import Chain, Step, chain_arguments, chain_code, in_primitives, length_of
from ..code import Code
from ..launch import ceil_div, divisor, round_up
from ..views import CHANNEL, SAMPLE, View, optional_arguments, optional_tensor
from . import kernels, tile_maps, tile_shrinking
from .kernels import MmaCore, WgmmaCore
from .passes import Pass
from .rates import instructions_of
from .shrinking import ALL_CHANNELS, SOME_CHANNELS, WINDOWS
from .tile_shapes import (
    BLOCK_CHANNELS,
    OPERANDS,
    SWIZZLE_BYTES,
    Copying,
    Staging,
    Tiling,
    Windowing,
    barrier_bytes,
    reads_channels_last,
    transpose_bytes,
    turns_quarters,
    writes_channels_last,
)

# For each sum. Beside more, copying the sums costs little.
_MOST_UNROLLED_INSTRUCTIONS = 12

# Steps whose operands wait in registers during the products.
_MOST_FETCHED_AHEAD = 8


class HeldNorm(NamedTuple):
    """A group norm that the kernel applies to its own sums, and the steps after it."""

    groups: int
    weight: View | None
    bias: View | None
    eps: int
    after: Chain
    table: View | None
    """For the gradients."""


def launch(
    builder: Builder,
    one: Pass,
    tiling: Tiling,
    partials: Arguments,
    norm: HeldNorm | None = None,
) -> None:
    early = list(takewhile(partial(_runs_on_sums, tiling), one.before_store))
    late = one.post[len(early) :]
    # Moments are cheaper to take from the sums, but only a patch knows the steps that come late.
    on_sums = all(_runs_on_sums(tiling, step) for step in late)
    measures_sums = one.measures and on_sums
    if one.shrunk and one.shrinking.scope == ALL_CHANNELS:
        late = one.shrunk.after
    one = replace(one, post=norm.after if norm else late, measures=one.measures and not on_sums)
    kernel = replace(_kernel(one, tiling), early=chain_code(early), measures_sums=measures_sums)
    if measures_sums:
        kernel = replace(kernel, aside=chain_code(one.aside))
    weight, bias = (norm.weight, norm.bias) if norm else (None, None)
    # Where a tile takes little time, setting up is much of it.
    quick = isinstance(tiling.staging, Copying) or tiling.seating.splits > 1
    kernel = replace(
        kernel,
        starts_early=quick,
        fetches_ahead=quick and length_of(early) <= _MOST_FETCHED_AHEAD,
        norm_weight=optional_tensor(weight, 1),
        norm_bias=optional_tensor(bias, 0),
        leaves_table=bool(norm and norm.table),
    )

    arguments = {
        "maps": _maps(one, tiling, kernel),
        "geometry": one.geometry(),
        "phases": one.phasing(),
        "windows": _windows(one, tiling),
        "tiling": _tiling(one, tiling),
        "laps": _laps(one, tiling),
        "shared": _shared(tiling),
        "x": one.source(),
        "packed_weights": _pack(builder, one, tiling) if tiling.packs_ahead else None,
        "packing": _packing(one, tiling, channel_tiles=1),
        "bundle": one.bundle_ends(),
        "slabs_per_flush": tiling.slabs_per_flush,
        "pre": chain_arguments(one.pre),
        "early": chain_arguments(early),
        "norm": {
            "weight": optional_arguments(weight),
            "bias": optional_arguments(bias),
            "table": norm.table.address if norm and norm.table else None,
            "eps": Scalar(norm.eps) if norm else 0.0,
            "group_channels": divisor(one.out.shape[CHANNEL] // norm.groups if norm else 1),
            "parts": divisor(tiling.panel_parts),
            "spread": max(1, tiling.panel_parts // one.out.shape[CHANNEL]),
        },
        "sink": one.sink(partials),
        "shrink": one.shrinker(),
        "pooling": {
            "step": int(tile_shrinking.step(one, tiling.cutting, tiling.seating)),
            "columns": one.op.result_shape[-1],
        },
    }
    cluster = tiling.seating.splits * tiling.seating.sharers
    builder.launch(kernel, tiling.blocks, arguments, tiling.shared_bytes, cluster=cluster)


def _buffers(one: Pass, tiling: Tiling) -> bool:
    """Whether its epilogue is that of conv/tiled/buffers.cuh."""
    return tiling.buffers > 0 and tile_maps.can_buffer(one, tiling.cutting)


def _tiling(one: Pass, tiling: Tiling) -> Arguments:
    cutting, seating, staging = tiling.cutting, tiling.seating, tiling.staging
    depth, height, width = one.axes
    staged = seating.positions + cutting.halo
    return {
        "channel_tiles": divisor(tiling.group_tiles * one.op.groups),
        "group_tiles": divisor(tiling.group_tiles),
        "strips": divisor(cutting.strips),
        "panel_tiles": divisor(tiling.panel_tiles),
        "row_pitch": divisor(cutting.row_pitch),
        "plane_rows": divisor(cutting.plane_rows),
        "sample_planes": divisor(depth.output_size),
        "strip_width": divisor(cutting.strip_width),
        "last_strip_width": divisor(width.output_size % cutting.strip_width or cutting.strip_width),
        "output_rows": divisor(height.output_size),
        "input_columns": divisor(width.input_size),
        "cluster": divisor(seating.splits * seating.sharers),
        "width": seating.width,
        "panel_planes": depth.output_size * one.samples // tiling.panels,
        "staged_positions": staging.chunk_pitch if isinstance(staging, Copying) else staged,
        "count": tiling.tiles,
    }


def _laps(one: Pass, tiling: Tiling) -> Arguments:
    in_phase = tiling.tiles // one.phases
    channel_tiles = tiling.group_tiles * one.op.groups
    tiles = channel_tiles if tiling.resident_bytes else min(tiling.blocks, in_phase)
    return {
        "tiles": divisor(tiles),
        "last_tiles": divisor(in_phase % tiles or tiles),
        "whole": in_phase // tiles,
    }


def _shared(tiling: Tiling) -> Arguments:
    staging = tiling.staging
    epilogue = barrier_bytes(staging, tiling.buffers)
    inbox = epilogue + tiling.epilogue_bytes
    weights = inbox + tiling.seating.inbox_bytes
    ring = weights + tiling.resident_bytes
    return {
        "epilogue": epilogue,
        "buffers": tiling.buffers,
        "inbox": inbox,
        "weights": weights,
        "ring": ring,
        "zeros": ring + tiling.slots * tiling.slot_bytes,
        "slab_bytes": round_up(16 * staging.slab_chunks * staging.chunk_pitch, SWIZZLE_BYTES),
        "slot_bytes": tiling.slot_bytes,
        "slots": divisor(tiling.slots),
    }


def _maps(one: Pass, tiling: Tiling, kernel: kernels.Tiled) -> Arguments:
    if kernel.maps == "NoMaps":
        return {"none": 0}
    cutting, seating, staging = tiling.cutting, tiling.seating, tiling.staging
    maps: dict[str, Any] = dict.fromkeys(("input", "weights", "result"), TensorMap())
    maps["operands"] = [TensorMap()] * tile_maps.MOST_OPERANDS
    if isinstance(staging, Copying):
        pixels = staging.chunk_pitch // seating.sharers
        maps["input"] = tile_maps.input_map(one, cutting, staging.slab_chunks, pixels)
        if staging.maps_weights:
            maps["weights"] = tile_maps.weight_map(one, staging.slab_chunks, seating.channel_blocks)
    if isinstance(kernel.epilogue, kernels.BufferedEpilogue):
        if one.phases == 1:
            maps["result"] = tile_maps.output_map(one, one.out)
        for place, operand in enumerate(tile_maps.whole_operands(one)):
            maps["operands"][place] = tile_maps.output_map(one, operand, cutting)
    return maps


def _runs_on_sums(tiling: Tiling, step: Step) -> bool:
    several_samples = tiling.cutting.spans_samples
    return not step.waits_for_patch and not (several_samples and step.varies_along(SAMPLE))


def _kernel(one: Pass, tiling: Tiling) -> kernels.Tiled:
    cutting, seating, staging = tiling.cutting, tiling.seating, tiling.staging
    sizes = [f"WindowSize<{a}, {b}>" for a in cutting.rows.sizes for b in cutting.columns.sizes]
    width, copies = seating.width + seating.spare, isinstance(staging, Copying)
    # A full set of sums leaves the multiplying threads no registers to spare.
    full = width * (2 if tiling.slabs_per_flush else 1) == 256
    loader_registers = 56 if copies else 104 if full else 152
    packing = _packing_configuration(one, tiling)
    if one.op.precision == "tf32" and one.in_channels >= tile_maps.LEAST_CONVERTED_CHANNELS:
        packing["operands"] = "ConvertedTf32Operands"
    buffered = _buffers(one, tiling)
    patches = kernels.PatchEpilogue(
        channels_last=writes_channels_last(one),
        transpose_bytes=transpose_bytes(one, seating),
        channel_warps=tile_shrinking.channel_warps(one),
    )
    channels = tile_shrinking.lane_channels(one, width) if one.shrinking.scope == WINDOWS else 4
    run = _output_run(one, channels)
    kernel = kernels.Tiled(
        **one.configuration(run) | packing,
        **one.shrinking_configuration(run),
        pre=chain_code(one.pre, CHANNEL, staging.run if isinstance(staging, Staging) else 1),
        loader=_loader(one, staging),
        core=WgmmaCore(loader_registers) if tiling.core == "wgmma" else MmaCore(),
        epilogue=patches,
        maps="TensorMaps" if copies or buffered else "NoMaps",
        width=width,
        least_width=width // 2 + 32 if copies else width,
        crews=seating.crews,
        position_blocks=seating.position_blocks,
        splits=seating.splits > 1,
        normalizes=tiling.normalizes,
        pack_rounds=tiling.pack_rounds,
        window_sizes="SizeList<>" if copies else f"SizeList<{', '.join(sizes)}>",
        spans_samples=cutting.spans_samples,
        flushes=tiling.slabs_per_flush > 0,
        whole_patches=one.out_channels % (16 if turns_quarters(one) or patches.channels_last else 4)
        == 0,
        unbroken_output=cutting.unbroken and not copies,
    )
    assert buffered or 8 * patches.transpose_bytes <= tiling.epilogue_bytes
    if one.shrinking.scope == WINDOWS:
        pool = kernels.PoolEpilogue(
            channels_last=patches.channels_last,
            transpose_bytes=patches.transpose_bytes,
            lane_channels=channels,
        )
        return replace(kernel, epilogue=pool)
    if not one.stored:
        return replace(kernel, epilogue=kernels.PlainEpilogue())
    if not buffered:
        return kernel
    epilogue = kernels.BufferedEpilogue(
        operands=len(tile_maps.whole_operands(one)),
        has_long_steps=instructions_of(one.before_store) > _MOST_UNROLLED_INSTRUCTIONS,
    )
    return replace(kernel, epilogue=epilogue, post=_buffered_code(one))


def _output_run(one: Pass, most: int) -> int:
    if one.shrinking.scope == SOME_CHANNELS:
        return 1
    if one.bundle > 1 and not writes_channels_last(one):
        most = min(most, max(1, 16 // one.bundle))
    return one.target.longest_run(CHANNEL, one.out_channels // one.bundle, most)


def _loader(one: Pass, staging: Staging | Copying) -> kernels.Stager | kernels.Copier:
    if isinstance(staging, Copying):
        return kernels.Copier(maps_weights=staging.maps_weights)
    slab_channels = staging.slab_chunks * OPERANDS[one.op.precision].channels
    return kernels.Stager(
        chunk_pitch=staging.chunk_pitch,
        ways=staging.ways,
        positions=staging.positions,
        batch=staging.batch,
        run=staging.run,
        whole_slabs=one.in_channels % slab_channels == 0,
        unbroken=staging.unbroken,
        channels_last=reads_channels_last(one),
    )


def _buffered_code(one: Pass) -> Code:
    steps = tuple(one.before_store)
    code, whole = chain_code(steps), tile_maps.whole_operands(one)
    loads = (
        load._replace(tensor=f"Buffered<{view.element}, {whole.index(view)}>")
        if view in whole
        else load
        for load, view in zip(code.loads, in_primitives(steps).operands, strict=True)
    )
    return replace(code, loads=tuple(loads))


def _packing_configuration(one: Pass, tiling: Tiling) -> dict[str, Any]:
    """The fields of `kernels.Packing`; see conv/tiled/bundles.cuh."""
    spacing = one.op.dilation[-1] if one.bundle > 1 else 1
    return {
        "weight": one.weight.element,
        **one.phase_configuration(),
        "bundle": one.bundle,
        "long_phases": one.bundle - one.axes[2].short_phases,
        "phase_spacing": spacing,
        "last_phase": (one.weight.shape[-1] - 1) * spacing * (spacing > 1),
        "phases_outermost": one.bundle > 1 and writes_channels_last(one),
        "staggers": _staggers(one, tiling),
        "operands": OPERANDS[one.op.precision].name,
        "slab_chunks": tiling.staging.slab_chunks,
        "channel_blocks": tiling.seating.channel_blocks,
        "resident_weights": tiling.resident_bytes > 0,
    }


def _staggers(one: Pass, tiling: Tiling) -> bool:
    """See `channel_warp` of conv/tiled/measure.cuh."""
    maps_weights = isinstance(tiling.staging, Copying) and tiling.staging.maps_weights
    return 2 * one.out_channels <= BLOCK_CHANNELS and not (maps_weights or tiling.buffers)


def _pack(builder: Builder, one: Pass, tiling: Tiling) -> Address:
    channel_tiles = one.filters * tiling.group_tiles
    packed = builder.allocate(channel_tiles * _tile_bytes(one, tiling))
    kernel = kernels.Pack(**_packing_configuration(one, tiling))
    arguments = {
        "geometry": one.geometry(),
        "phases": one.phasing(),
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
    def axis(windowing: Windowing, taps: int, unit: int) -> Arguments:
        return Struct(
            "WindowAxis",
            count=divisor(windowing.windows),
            short_count=divisor(ceil_div(taps - 1, windowing.most_taps) or 1),
            phases=divisor(windowing.phases),
            most_taps=windowing.most_taps,
            shift=windowing.step * unit if windowing.reach else 0,
        )

    _, height, width = one.axes
    return {
        "height": axis(tiling.cutting.rows, height.taps, tiling.cutting.row_pitch),
        "width": axis(tiling.cutting.columns, width.taps, 1),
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
