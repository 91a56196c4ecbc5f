"""Tiles and windows of filter/dense.cu."""

from collections.abc import Iterator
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

# Rows, columns and threads.
_TILES = ((64, 128, 256), (64, 64, 256), (32, 64, 256), (32, 32, 64), (16, 16, 32))

# Of a thread, for its sums and for a chunk's weights.
_SUM_BYTES, _WEIGHT_REGISTERS = 128, 64

# Float32 keeps its bound over so many equal terms, whose roundings do not cancel.
_MOST_UNFLUSHED_TAPS = 512
_MOST_CHUNKS = 1024

# Instructions: of a thread for each window, for each element of the box, and for each result.
_WINDOW_SLOTS, _STAGING_SLOTS, _RESULT_SLOTS = 300, 10, 15

# A faster axis that is this short interleaves in memory, as colours do.
_MOST_INTERLEAVED = 16


def dense_ways(
    builder: Builder, job: Job, lines: list[Line], weights: Weights
) -> Iterator["_Dense"]:
    frame, folded = _frame_of(job, lines)
    parts = job.input_parts, parts_of(weights.view)
    has_cores = builder.real == "float" and builder.card.has_tensor_cores
    for rows, columns, threads in _TILES:
        if rows * columns * max(parts) * builder.real_bytes > _SUM_BYTES * threads:
            continue
        kernel = kernels.Dense(
            threads=threads,
            resident_blocks=512 // threads,
            input_parts=parts[0],
            weight_parts=parts[1],
            folded=folded,
            shifts_stacks=not all(line.is_plain for line in frame.lines[:-3]),
            tile_rows=rows,
            tile_columns=columns,
        )
        banded = has_cores and frame.columns.taps >= _LEAST_BAND
        kernel = _with_bands(kernel, frame) if banded else _with_patches(builder, kernel, frame)
        way = _Dense(frame, weights, _with_window_rows(builder, kernel, frame.rows.taps))
        accurate = builder.real == "double" or way.chunks <= _MOST_CHUNKS
        if accurate and _shared_bytes(builder, way.kernel) <= builder.card.shared_bytes:
            yield way


def _frame_of(job: Job, lines: list[Line]) -> tuple[Frame, bool]:
    """And whether the tile's rows are parts of one row."""
    chosen = [line for line in lines if not line.is_plain]
    free = [line for line in lines if line.is_plain and not line.paired_stride]
    if lines[-1:] == free[-1:] != [] and free[-1].length > _MOST_INTERLEAVED:
        chosen.append(free.pop())
    columns, folded = (chosen or [Line()])[-1], False
    if len(chosen) < 2:
        rows = max(free, key=lambda line: line.length, default=Line())
        folded = rows.length < kernels.Dense.tile_rows <= columns.length or not free
        chosen = [Line() if folded else rows, columns]
    return Frame.around(job, lines, *[Line(), *chosen][-3:]), folded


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
    flushes = words == 1 and prod(line.taps for line in frame.lines) > _MOST_UNFLUSHED_TAPS
    registers = _WEIGHT_REGISTERS - 24 * flushes
    most_rows = min(16, registers // words // round_up(columns, 4))

    def work(rows: int) -> float:
        """A chunk's loads take about as long as the products of half a row."""
        return ceil_div(frame.rows.taps, rows) * (rows + 0.5)

    return replace(
        kernel,
        flushes=flushes,
        window_columns=columns,
        chunk_rows=min(range(most_rows, 0, -1), key=work),
        halo=columns - 1,
        table_pitch=round_up(columns, 4),
    )


def _with_window_rows(builder: Builder, kernel: kernels.Dense, taps: int) -> kernels.Dense:
    """As many as let blocks share a multiprocessor, so that one multiplies while another stages."""
    unit = 1 if kernel.tensor_cores else kernel.chunk_rows
    share = builder.card.shared_bytes // kernel.resident_blocks - 2048
    room = max(share, _shared_bytes(builder, kernel) * 3 // 2)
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
        kernel, taps = self.kernel, self.frame.rows.taps
        bands = _BAND_SLOTS * (kernel.halo // 8 + 1)
        row = bands if kernel.tensor_cores else 1.1 * kernel.window_columns * builder.real_bytes / 4
        tile = kernel.tile_rows * kernel.tile_columns
        box = (kernel.tile_rows + kernel.window_rows - 1) * (kernel.tile_columns + kernel.halo)
        window = _WINDOW_SLOTS * kernel.threads + _STAGING_SLOTS * box
        products = tile * taps * row * kernel.input_parts * kernel.weight_parts
        strip = products + window * ceil_div(taps, kernel.window_rows)
        slots = (self._strips * strip + _RESULT_SLOTS * tile) / kernel.threads
        return rates.seconds(builder.card, self._blocks * kernel.threads, slots, latency=3)

    @property
    def chunks(self) -> int:
        """Of rows of the filter, each of which is summed apart."""
        return self._strips * ceil_div(self.frame.rows.taps, self.kernel.chunk_rows)

    @property
    def _strips(self) -> int:
        """Parts of the filter with one plane, all rows and a window's columns."""
        planes = prod(line.taps for line in self.frame.lines[:-2])
        return planes * ceil_div(self.frame.columns.taps, self.kernel.window_columns)

    def launch(self, builder: Builder) -> None:
        ends = self.frame.ends(builder)
        kernel = replace(self.kernel, **ends.configuration(), **self.weights.configuration())
        frame = self.frame.arguments(*self._tiles)
        arguments = {
            "correlation": self.weights.correlation(frame, ends),
            "sink": ends.sink(),
            "stack_taps": prod(line.taps for line in self.frame.lines[:-3]),
        }
        builder.launch(kernel, self._blocks, arguments, _shared_bytes(builder, kernel))

    @property
    def _tiles(self) -> tuple[int, int]:
        rows, columns = self.kernel.tile_rows, self.kernel.tile_columns
        rows, columns = (1, rows * columns) if self.kernel.folded else (rows, columns)
        return ceil_div(self.frame.rows.length, rows), ceil_div(self.frame.columns.length, columns)

    @property
    def _blocks(self) -> int:
        return self.frame.stacks * self.frame.depth.length * prod(self._tiles)
