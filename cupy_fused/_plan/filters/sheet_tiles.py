"""The tile of filter/separable.cu that issues the fewest instructions for each result."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from heapq import nsmallest
from typing import NamedTuple

from ..builder import Builder
from ..launch import ceil_div, power_of_two_from, round_up
from . import kernels
from .frames import Frame

_REGISTERS = 65536

# Longer unrolled code no longer fits the instruction cache.
_MOST_PRODUCTS = 3600

# Along a longer axis the last tile's idle part no longer counts, and so it needs no other kernel.
_LONG_AXIS = 1024

_WIDTHS = (4, 8, 16, *range(32, 513, 32), 1024, 2048, 4096)

# With fewer loads on their way, memory's latency shows.
_LOADING_REGISTERS = 32

# Instructions of a thread: to find its place and each strip's, for each load, and for each run.
_START_SLOTS, _STRIP_SLOTS, _LOAD_SLOTS, _RUN_SLOTS = 200, 40, 6, 40

# Each row that a tile loads begins and ends within a line of the cache, at about this cost.
_ROW_SLOTS = 128


class _Work(NamedTuple):
    """All that the choice depends on."""

    depth_window: int
    row_window: int
    halo: int
    column_window: int
    sheets: int
    terms: int
    words: int
    """Of a number that is computed with."""
    loaded_words: int
    rows: int
    columns: int
    room: int


class _Tile(NamedTuple):
    threads: int
    tile_rows: int
    tile_columns: int
    groups: int
    group_rows: int


def with_tile(
    builder: Builder, kernel: kernels.Separable, frame: Frame, sheets: int, terms: int
) -> kernels.Separable | None:
    """None if no tile has room for the filter."""
    rows, columns = (
        power_of_two_from(line.length) if line.length <= _LONG_AXIS else 1 << 20
        for line in (frame.rows, frame.columns)
    )
    work = _Work(
        kernel.depth_window,
        kernel.row_window,
        (kernel.column_window - 1) * kernel.lanes,
        kernel.column_window,
        sheets,
        terms,
        builder.real_bytes // 4,
        ceil_div(frame.job.x.item_size, 4),
        rows,
        columns,
        builder.card.shared_bytes,
    )
    tile = _best_tile(work, builder.rank or 0)
    if tile is None:
        return None
    resident = max(1, _REGISTERS // (tile.threads * round_up(_registers(work, tile), 8)))
    resident = min(resident, 1024 // tile.threads)
    return replace(
        kernel, **tile._asdict(), loads_ahead=_loads_ahead(work, tile), resident_blocks=resident
    )


def shared_bytes(builder: Builder, kernel: kernels.Separable, sheets: int) -> int:
    columns = kernel.tile_columns + (kernel.column_window - 1) * kernel.lanes
    rows = kernel.groups * kernel.group_rows
    sheet = rows * round_up(columns * builder.real_bytes, 16)
    runs = 0 if kernel.stores_runs else 16 * kernel.threads
    return sheet * sheets * (1 + (kernel.depth_window > 1)) + runs + 8 * (rows + kernel.row_window)


def planes_of_a_block(builder: Builder, kernel: kernels.Separable, tiles: int, depth: int) -> int:
    """A longer march repeats fewer planes, but leaves fewer blocks to fill the card."""
    places = builder.card.multiprocessors * kernel.resident_blocks

    def steps(planes: int) -> int:
        return ceil_div(tiles * ceil_div(depth, planes), places) * (planes + kernel.depth_window)

    choices = (ceil_div(depth, 2**power * odd) for power in range(12) for odd in (1, 3, 5, 7))
    return min(choices, key=steps) if kernel.depth_window > 1 else 1


@lru_cache(maxsize=256)
def _best_tile(work: _Work, rank: int) -> _Tile | None:
    tiles = _marching_tiles(work) if work.depth_window > 1 else _flat_tiles(work)
    fitting = (tile for tile in dict.fromkeys(tiles) if _fits(work, tile))
    best = nsmallest(rank + 1, fitting, key=lambda tile: _slots(work, tile))
    return best[-1] if best else None


def _flat_tiles(work: _Work) -> Iterator[_Tile]:
    for columns in _WIDTHS:
        for group_rows in (32 // work.words, 16 // work.words, 4, 1):
            for rounds in (1, 4, 16) if group_rows <= 4 else (1,):
                for groups in (1, 2, 4, 8, 16, 32):
                    threads = round_up(ceil_div(groups * (columns + work.halo), rounds), 32)
                    yield _Tile(max(threads, 128), groups * group_rows, columns, groups, group_rows)


def _marching_tiles(work: _Work) -> Iterator[_Tile]:
    for threads in (512, 384, 256):
        for runs in (1, 2, 4):
            for columns in (4, 8, 16, 32, 64, 128, 256, 512):
                rows = threads * runs * 4 // work.words // columns
                if rows and (groups := min(rows, threads // (columns + work.halo))):
                    group_rows = ceil_div(rows, groups)
                    yield _Tile(threads, rows, columns, ceil_div(rows, group_rows), group_rows)


def _rounds(work: _Work, tile: _Tile) -> tuple[int, int]:
    """Of strips, and of runs."""
    runs = tile.tile_rows * tile.tile_columns * work.words // 4
    strips = tile.groups * (tile.tile_columns + work.halo)
    return ceil_div(strips, tile.threads), ceil_div(runs, tile.threads)


def _loads_ahead(work: _Work, tile: _Tile) -> int:
    """A march loads a whole plane while it finishes the one before."""
    loads = tile.group_rows + work.row_window - 1
    return loads if work.depth_window > 1 else min(loads, _LOADING_REGISTERS // work.loaded_words)


def _registers(work: _Work, tile: _Tile) -> int:
    strips, runs = _rounds(work, tile)
    loaded = strips * (_loads_ahead(work, tile) * work.loaded_words + 2)
    sums = work.sheets * min(tile.group_rows, work.row_window) * work.words
    if work.depth_window == 1:
        return 28 + sums + loaded
    return 34 + loaded + runs * work.terms * (work.depth_window - 1) * 4 + min(sums, 16)


def _fits(work: _Work, tile: _Tile) -> bool:
    marches = work.depth_window > 1
    sheets = work.sheets * tile.groups * tile.group_rows * (tile.tile_columns + work.halo + 3)
    size = (
        4 * work.words * sheets * (1 + marches)
        + 16 * tile.threads
        + 8 * (tile.tile_rows + work.row_window + tile.group_rows)
    )
    strips, _ = _rounds(work, tile)
    products = (
        strips * work.sheets * tile.group_rows * work.row_window
        + 4 * work.terms * work.column_window
    )
    registers = _registers(work, tile) * (1 if marches else 2)
    return (
        tile.threads <= 512
        and _registers(work, tile) <= 255
        and registers * tile.threads <= _REGISTERS
        and size <= (work.room if marches else min(work.room, 72 << 10))
        and products <= _MOST_PRODUCTS
        and tile.group_rows * 12 >= work.row_window
    )


def _slots(work: _Work, tile: _Tile) -> float:
    strips, runs = _rounds(work, tile)
    loads = tile.group_rows + work.row_window - 1
    strip = _LOAD_SLOTS * loads + work.sheets * tile.group_rows * (work.row_window * work.words + 1)
    term = 4 * (work.column_window + work.depth_window - 1) + (work.halo * work.words + 7) // 2
    thread = strips * strip + runs * (work.terms * term + _RUN_SLOTS)
    thread += _START_SLOTS + strips * _STRIP_SLOTS if work.depth_window == 1 else 0
    tiles = ceil_div(work.rows, tile.tile_rows) * ceil_div(work.columns, tile.tile_columns)
    # A block that is alone on its multiprocessor leaves it idle at each barrier.
    alone = work.depth_window > 1 and 2 * _registers(work, tile) * tile.threads > _REGISTERS
    return (
        tiles * (tile.threads * thread + _ROW_SLOTS * tile.groups * loads) * (1.2 if alone else 1)
    )
