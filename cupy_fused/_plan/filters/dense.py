"""Tiles and windows of filter/dense.cu."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from ..builder import Builder
from ..launch import ceil_div, round_up
from . import kernels, rates
from .frames import Frame, Job, Line, parts_of
from .weights import Weights

# From here a row of the filter takes tensor cores less time than plain products.
_LEAST_BAND = 13

# A window's products along a row are unrolled.
_WIDEST_BAND = 129
_WIDEST_PATCH = 32

# Tensor cores truncate as they add. After this many steps that is a fifth of the bound.
_UNFLUSHED_STEPS = 96

# Measured: the instructions that could issue in the time of one 16 x 8 block's two products, for
# each result.
_BAND_SLOTS = 5

_WEIGHT_REGISTERS = 64
_STAGING_SLOTS = 7

# A faster axis that is this short interleaves in memory, as colours do.
_MOST_INTERLEAVED = 16


def dense_way(builder: Builder, job: Job, lines: list[Line], weights: Weights) -> "_Dense | None":
    """None if more than three axes are filtered."""
    chosen = [line for line in lines if not line.is_plain]
    free = [line for line in lines if line.is_plain and not line.paired_stride]
    if len(chosen) > 3:
        return None
    if len(chosen) < 3 and lines[-1:] == free[-1:] != [] and free[-1].length > _MOST_INTERLEAVED:
        chosen.append(free.pop())
    columns, folded = (chosen or [Line()])[-1], False
    if len(chosen) < 2:
        rows = max(free, key=lambda line: line.length, default=Line())
        folded = rows.length < kernels.Dense.tile_rows <= columns.length or not free
        chosen = [Line() if folded else rows, columns]
    frame = Frame.around(job, lines, *[Line(), *chosen][-3:])

    parts = job.input_parts, parts_of(weights.view)
    banded = (
        builder.real == "float" and builder.card.has_tensor_cores and columns.taps >= _LEAST_BAND
    )
    kernel = kernels.Dense(
        input_parts=parts[0],
        weight_parts=parts[1],
        folded=folded,
        tile_columns=128 if max(parts) * builder.real_bytes == 4 else 64,
        tile_rows=32 if max(parts) * builder.real_bytes == 16 else 64,
        resident_blocks=2,
    )
    kernel = _with_bands(kernel, frame) if banded else _with_patches(builder, kernel, frame)
    return _Dense(frame, weights, _with_window_rows(builder, kernel, frame.rows.taps))


def _evenly(total: int, most: int) -> int:
    return ceil_div(total, ceil_div(total, max(most, 1)))


def _with_bands(kernel: kernels.Dense, frame: Frame) -> kernels.Dense:
    """A window takes all the taps that its diagonals have room for, so that sizes share kernels."""
    halved = kernel.input_parts == 2 and frame.rows.taps > 1  # That leaves room for more rows.
    widest = _WIDEST_BAND // 2 + 1 if halved else _WIDEST_BAND
    halo = round_up(_evenly(frame.columns.taps, widest) - 1, 8)
    steps = 2 * (halo // 8 + 1) * min(kernel.input_parts, kernel.weight_parts)
    return replace(
        kernel,
        tensor_cores=True,
        window_columns=halo + 1,
        chunk_rows=max(1, _UNFLUSHED_STEPS // steps),
        halo=halo,
        table_pitch=halo + 16,
    )


def _with_patches(builder: Builder, kernel: kernels.Dense, frame: Frame) -> kernels.Dense:
    words = builder.real_bytes // 4
    columns = _evenly(frame.columns.taps, _WIDEST_PATCH // words)
    most_rows = min(16, _WEIGHT_REGISTERS // words // round_up(columns, 4))

    def work(rows: int) -> float:
        """A chunk's loads take about as long as the products of half a row."""
        return ceil_div(frame.rows.taps, rows) * (rows + 0.5)

    return replace(
        kernel,
        window_columns=columns,
        chunk_rows=min(range(most_rows, 0, -1), key=work),
        halo=columns - 1,
        table_pitch=round_up(columns, 4),
    )


def _with_window_rows(builder: Builder, kernel: kernels.Dense, taps: int) -> kernels.Dense:
    """As many as let two blocks share a multiprocessor, so that one multiplies while one stages."""
    unit = 1 if kernel.tensor_cores else kernel.chunk_rows
    room = max(builder.card.shared_bytes // 2 - 2048, _shared_bytes(builder, kernel) * 3 // 2)
    room = min(room, builder.card.shared_bytes)
    fitting = (
        count
        for count in range(min(ceil_div(taps, unit), 64), 0, -1)
        if _shared_bytes(builder, replace(kernel, window_rows=count * unit)) <= room
    )
    return replace(kernel, window_rows=_evenly(ceil_div(taps, unit), next(fitting, 1)) * unit)


def _shared_bytes(builder: Builder, kernel: kernels.Dense) -> int:
    """See filter/box.cuh."""
    pitch = (kernel.tile_columns + kernel.halo + 3) // 8 * 8 + 4
    box = kernel.input_parts * (kernel.tile_rows + kernel.window_rows - 1) * pitch
    tables = kernel.weight_parts + (kernel.weight_parts == kernel.input_parts == 2)
    entries = tables * kernel.window_rows * kernel.table_pitch * (1 + kernel.tensor_cores)
    sums = (
        max(kernel.input_parts, kernel.weight_parts) * kernel.tile_rows * (kernel.tile_columns + 8)
    )
    return builder.real_bytes * max(box + entries, sums)


class _Dense(NamedTuple):
    frame: Frame
    weights: Weights
    kernel: kernels.Dense

    def seconds(self, builder: Builder) -> float:
        kernel, (depth, rows, columns) = self.kernel, self.frame.lines[-3:]
        if _shared_bytes(builder, kernel) > builder.card.shared_bytes:
            return float("inf")
        row_slots = (
            _BAND_SLOTS * (kernel.halo // 8 + 1)
            if kernel.tensor_cores
            else 1.2 * kernel.window_columns
        )
        products = rows.taps * row_slots * kernel.input_parts * kernel.weight_parts
        box = (kernel.tile_rows + kernel.window_rows - 1) * (kernel.tile_columns + kernel.halo)
        staging = _STAGING_SLOTS * box * ceil_div(rows.taps, kernel.window_rows)
        tile = kernel.tile_rows * kernel.tile_columns * products * builder.real_bytes / 4 + staging
        slots = depth.taps * ceil_div(columns.taps, kernel.window_columns) * tile / kernel.threads
        return rates.seconds(builder.card, self._blocks * kernel.threads, slots, latency=3)

    def launch(self, builder: Builder) -> None:
        ends = self.frame.ends(builder)
        kernel = replace(self.kernel, **ends.configuration(), **self.weights.configuration())
        frame = self.frame.arguments(*self._tiles)
        arguments = {"correlation": self.weights.correlation(frame, ends), "sink": ends.sink()}
        builder.launch(kernel, self._blocks, arguments, _shared_bytes(builder, kernel))

    @property
    def _tiles(self) -> tuple[int, int]:
        rows, columns = self.kernel.tile_rows, self.kernel.tile_columns
        rows, columns = (1, rows * columns) if self.kernel.folded else (rows, columns)
        return ceil_div(self.frame.rows.length, rows), ceil_div(self.frame.columns.length, columns)

    @property
    def _blocks(self) -> int:
        return self.frame.stacks * self.frame.depth.length * prod(self._tiles)
