"""The ways grad/weight_copied.cu can run, a model of their cycles, and their launch."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

from ..._problem.layout import axis_order
from ..arguments import TensorMap, Walk
from ..builder import Builder
from ..card import Card
from ..chains import Chain, chain_arguments, chain_code
from ..conv import tables
from ..conv.rates import LAUNCH, MEMORY_RATE, overlapped
from ..conv.tile_maps import has_rows
from ..conv.tile_shapes import OPERANDS, SWIZZLE_BYTES
from ..launch import ceil_div, divisor
from ..norm import two_pass
from ..views import CHANNEL, CHANNELS_SECOND, INNER, SAMPLE, View
from .factors import Factor, Factors, numbering
from .kernels import WeightCopied, WeightTurn
from .partials import STORE_RATE, Partials, Way, Work, slots

_PANEL_CHANNELS = 64
_MOST_SLOTS = 12

# The engine's limits: of a step, and the bits of a corner or a shift by the number of axes.
_MOST_STEP = 8
_COORDINATE_BITS = {1: 16, 2: 8, 3: 5}

# Cycles of a multiprocessor: for two panels at one position, at least for a slab, and until a
# block's first product.
_PRODUCT = 1.9
_SLAB = 330
_START = 2000

# To load a panel's position: if it is one whole line of L2, and if not.
_ROW = (2.4, 5)

# A pass that turns the channels from first to last takes so many times as long as a copy.
_TURNING = 1.2


class Tile(NamedTuple):
    dense_warpgroups: int
    shifted_warpgroups: int
    panels: int
    """The shifted ones of each warpgroup."""
    depth: int = 64

    @property
    def loaded_panels(self) -> int:
        return self.dense_warpgroups + self.shifted_warpgroups * self.panels


# Three warpgroups have registers for three panels each, and two for four.
TILES = (
    *(Tile(dense, 1, panels) for dense in (1, 2) for panels in (1, 2, 3, 4)),
    *(Tile(3, 1, panels) for panels in (1, 2, 3)),
    *(Tile(1, 2, panels) for panels in (1, 2, 3)),
    Tile(1, 2, 4, 32),
    Tile(1, 3, 3, 32),
)


def ways(factors: Factors, card: Card) -> Iterator[Way]:
    factors = factors.bundled(_PANEL_CHANNELS)
    if "wgmma" not in card.cores or not _suits(factors):
        return
    sides = factors.dense, factors.shifted
    passes = sum(_pass_cycles(side, card) for side in sides if _needs_pass(side, factors))
    tile = tables.stacked(TILES)
    products = tile.dense_warpgroups * tile.shifted_warpgroups * tile.panels
    dense_row, shifted_row = (_ROW[side.channels % _PANEL_CHANNELS != 0] for side in sides)
    shifted_panels = tile.shifted_warpgroups * tile.panels
    loading = tile.dense_warpgroups * dense_row + shifted_panels * shifted_row
    work = Work(
        prod(_tiles(factors, tile)),
        ceil_div(factors.positions, tile.depth),
        tile.depth,
        overlapped(tile.depth * products * _PRODUCT, tile.depth * loading, _SLAB),
        _START + products * 4 * _PANEL_CHANNELS**2 / STORE_RATE,
        factors.precision,
    )
    for each, parts, cycles in zip(TILES, *work.split(factors, card), strict=True):
        if cycles < float("inf"):
            yield Way(cycles + passes, partial(_launch, factors, each, int(parts)))


def _suits(factors: Factors) -> bool:
    shifted, limit = factors.shifted, 2 ** _COORDINATE_BITS[factors.rank]
    return (
        factors.precision in ("float16", "bfloat16")
        and shifted.padding_mode == "zeros"
        and all(side.channels % 8 == 0 for side in (factors.dense, shifted))
        and all(max(side.x.shape) < 2**31 for side in (factors.dense, shifted))
        and all((axis.taps - 1) * axis.dilation < limit for axis in shifted.axes)
        and all(walk.step <= _MOST_STEP for walk in _walks(shifted))
        and all(-limit <= 2 * corner < limit for walk in _walks(shifted) for corner in walk[:2])
    )


def _needs_pass(side: Factor, factors: Factors) -> bool:
    return bool(side.pre) or side.x.dtype != factors.precision or not has_rows(side.x)


def _pass_cycles(side: Factor, card: Card) -> float:
    moved = (side.bytes + 2 * prod(side.x.shape)) * (1 if side.channels_last else _TURNING)
    return LAUNCH + moved / (MEMORY_RATE * card.multiprocessors)


def _tap_panels(factors: Factors) -> int:
    return ceil_div(factors.shifted.channels, _PANEL_CHANNELS)


def _tiles(factors: Factors, tile: Tile) -> tuple[int, int, int]:
    shifted_panels = prod(factors.taps) * _tap_panels(factors)
    return (
        factors.groups,
        ceil_div(factors.dense.channels, _PANEL_CHANNELS * tile.dense_warpgroups),
        ceil_div(shifted_panels, tile.shifted_warpgroups * tile.panels),
    )


def _walks(side: Factor) -> tuple[Walk, ...]:
    return tuple(
        Walk(-a.padding, (a.output_size - 1) * a.stride + 1 - a.padding - a.input_size, a.stride)
        for a in side.axes[::-1][: len(side.x.shape) - 2]
    )


def _turn(builder: Builder, source: View, chain: Chain, target: View) -> None:
    x, out = (builder.fold(each, CHANNELS_SECOND) for each in (source, target))
    samples, channels, positions = x.shape
    run = x.common_run(INNER, positions)
    kernel = WeightTurn(
        input=x.tensor(INNER, run),
        output=out.tensor(CHANNEL, 8),
        steps=chain_code(chain, CHANNEL, 8),
        run=run,
    )
    tiles = ceil_div(positions, kernel.threads), ceil_div(channels, _PANEL_CHANNELS)
    arguments = {
        "x": x.arguments(),
        "out": out.arguments(),
        "steps": chain_arguments(chain),
        "position_tiles": divisor(tiles[0]),
        "channel_tiles": divisor(tiles[1]),
        "positions": positions,
        "channels": channels,
    }
    builder.launch(kernel, samples * prod(tiles), arguments)


def _map(builder: Builder, side: Factor, factors: Factors, depth: int) -> TensorMap:
    x, rank = side.x, len(side.x.shape)
    if _needs_pass(side, factors):
        x = builder.dense(x.shape, factors.precision, axis_order(rank, True))
        (two_pass.apply if side.channels_last else _turn)(builder, side.x, side.pre, x)
    order = (*range(rank - 1, 1, -1), SAMPLE)
    sizes = tuple(x.shape[axis] for axis in (CHANNEL, *order))
    strides = tuple(x.strides[axis] * x.item_size if x.shape[axis] > 1 else 16 for axis in order)
    return TensorMap(x.address, x.dtype, sizes, strides, _PANEL_CHANNELS, depth, _walks(side))


def _launch(factors: Factors, tile: Tile, parts: int, builder: Builder) -> Partials:
    dense, shifted = (
        _map(builder, a, factors, tile.depth) for a in (factors.dense, factors.shifted)
    )
    groups, dense_tiles, shifted_tiles = tiles = _tiles(factors, tile)
    if factors.summed and factors.summed.x.dtype != factors.precision:
        # The kernel sees only a rounded copy.
        factors = replace(factors, sums_dense=False, sums_shifted=False)
    warpgroups = shifted_tiles * tile.shifted_warpgroups
    if factors.sums_shifted:
        warpgroups = prod(factors.taps) * dense_tiles * tile.dense_warpgroups
    partials = Partials.of(builder, factors, parts)
    partials = partials.with_totals(builder, factors, parts * 4 * warpgroups)
    kernel = WeightCopied(
        threads=128 * (2 if tile.panels == 4 else 3) + 32,
        operands=OPERANDS[factors.precision].name,
        rank=factors.rank,
        panels=tile.panels,
        depth=tile.depth,
        **factors.summing,
    )
    slot_bytes = tile.loaded_panels * tile.depth * 2 * _PANEL_CHANNELS
    count = min(_MOST_SLOTS, (builder.card.shared_bytes - SWIZZLE_BYTES) // slot_bytes)
    arguments = {
        "dense": dense,
        "shifted": shifted,
        "geometry": factors.shifted.geometry(),
        "partials": partials.arguments(),
        "slots": slots(SWIZZLE_BYTES, slot_bytes, count),
        "positions": numbering(factors.sizes),
        "filter": numbering(factors.taps),
        "tap_panels": divisor(_tap_panels(factors)),
        "shifted_panels": prod(factors.taps) * _tap_panels(factors),
        "shifted_tiles": divisor(shifted_tiles),
        "dense_tiles": divisor(dense_tiles),
        "groups": divisor(groups),
        "parts": parts,
        "slabs": ceil_div(factors.positions, tile.depth),
        "dense_warpgroups": divisor(tile.dense_warpgroups),
        "shifted_warpgroups": tile.shifted_warpgroups,
    }
    threads = 128 * tile.dense_warpgroups * tile.shifted_warpgroups + 32
    shared_bytes = SWIZZLE_BYTES + count * slot_bytes
    builder.launch(kernel, prod(tiles) * parts, arguments, shared_bytes, threads)
    return partials
