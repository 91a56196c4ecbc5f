"""The launch of grad/weight_depthwise.cu, and a model of its cycles."""

from collections.abc import Iterator
from functools import partial
from math import gcd, prod
from typing import NamedTuple

from ..builder import Builder
from ..card import Card
from ..conv.axes import Axis
from ..conv.rates import LAUNCH, instructions_of, overlapped
from ..launch import ceil_div, divisor, round_up
from ..views import CHANNEL
from .factors import Factors, numbering
from .kernels import WeightDepthwise
from .partials import Partials, Way, merge_cycles

_MOST_TAPS = 7
_MOST_STRIDE = 4

# A thread's channels and columns, from the most.
_SHAPES = ((4, 4), (2, 7), (2, 4), (2, 2), (1, 4), (1, 2))

# Rounding errors grow with the length of a sum.
_MOST_TERMS = 4096

# Beside a thread's sums, rows and loads.
_OTHER_REGISTERS = 36

# Of a warp, in each cycle of a multiprocessor.
_INSTRUCTION_RATE = 2.6

# What it costs to start a strip, in steps.
_STRIP_STEPS = 2


class Along(NamedTuple):
    """One axis of a thread's window and strip."""

    taps: int = 1
    stride: int = 1
    spacing: int = 1

    @classmethod
    def of(cls, axis: Axis) -> "Along":
        common = gcd(axis.stride, axis.dilation)
        taps = ceil_div(axis.taps, ceil_div(axis.taps, _MOST_TAPS))
        return cls(taps, axis.stride // common, axis.dilation // common)

    def strips(self, size: int, length: int) -> int:
        return ceil_div(size, length * self.spacing) * self.spacing


class Window(NamedTuple):
    run: int
    columns: int
    down: Along
    across: Along

    @property
    def ages(self) -> int:
        return ceil_div(self.down.taps, self.down.stride)

    @property
    def shifted_loads(self) -> int:
        span = (self.columns - 1) * self.across.stride + self.across.taps
        return span * min(self.down.stride, self.down.taps)

    @property
    def sums(self) -> int:
        return self.run * self.down.taps * self.across.taps


class Striping(NamedTuple):
    window: Window
    resident_blocks: int
    windows: tuple[int, ...]
    rows: int
    strip_rows: int
    row_strips: int
    strips: int
    parts: int


def ways(factors: Factors, card: Card) -> Iterator[Way]:
    dense, shifted = factors.dense, factors.shifted
    down, across = map(Along.of, shifted.axes[1:])
    if (
        "sliding" in card.cores
        and factors.precision != "float64"
        and dense.channels == shifted.channels == 1
        and dense.channels_last
        and shifted.channels_last
        and shifted.padding_mode == "zeros"
        and max(down.stride, across.stride) <= _MOST_STRIDE
        and all(axis.dilation <= axis.input_size for axis in shifted.axes[1:])
    ):
        for window in windows(factors, down, across):
            striping = _striping(factors, card, window)
            yield Way(_cycles(factors, card, striping), partial(_launch, factors, striping))


def windows(factors: Factors, down: Along, across: Along) -> list[Window]:
    """Those that leave registers for two blocks. Small ones serve only if no other does."""
    sides = factors.dense, factors.shifted
    longest = min(side.x.longest_run(CHANNEL, factors.groups, 4) for side in sides)
    options = dict.fromkeys(Window(min(run, longest), n, down, across) for run, n in _SHAPES)
    fitting = [each for each in options if _resident_blocks(factors, each) >= 2]
    return [each for each in fitting if each.run * each.columns >= 8] or fitting[:1]


def _resident_blocks(factors: Factors, window: Window) -> int:
    sides = (factors.dense, window.columns), (factors.shifted, window.shifted_loads)
    loads = sum(count * ceil_div(window.run * side.x.item_size, 4) for side, count in sides)
    rows = window.run * (window.ages * window.columns + window.shifted_loads)
    registers = round_up(window.sums + rows + loads + _OTHER_REGISTERS, 8)
    return min(6, 65536 // WeightDepthwise.threads // registers)


def _striping(factors: Factors, card: Card, window: Window) -> Striping:
    down, across, (planes, rows, width) = window.down, window.across, factors.sizes
    row_strips = across.strips(width, window.columns)
    if factors.rank == 1:
        rows, row_strips = row_strips // across.spacing, across.spacing
    counts = factors.taps[0], *map(ceil_div, factors.taps[1:], (down.taps, across.taps))
    resident = _resident_blocks(factors, window)
    threads = card.multiprocessors * resident * WeightDepthwise.threads
    filling = max(1, threads // (factors.groups // window.run * prod(counts)))

    def cut(length: int) -> Striping:
        strips = factors.samples * planes * down.strips(rows, length) * row_strips
        each = ceil_div(strips, filling)
        each = ceil_div(each, ceil_div(each, _MOST_TERMS // (length * window.columns)))
        parts = ceil_div(strips, each)
        return Striping(window, resident, counts, rows, length, row_strips, strips, parts)

    def steps(one: Striping) -> float:
        return ceil_div(one.parts, filling) * ceil_div(one.strips, one.parts) * _steps(one)

    spaced = ceil_div(rows, down.spacing)
    lengths = {ceil_div(spaced, ceil_div(spaced, int(4 * 1.25**i))) for i in range(19)}
    return min(map(cut, sorted(lengths, reverse=True)), key=steps)


def _steps(striping: Striping) -> float:
    return striping.strip_rows + (striping.window.ages - 1) / 2 + _STRIP_STEPS


def _part_threads(factors: Factors, striping: Striping) -> int:
    return factors.groups // striping.window.run * prod(striping.windows)


def _cycles(factors: Factors, card: Card, striping: Striping) -> float:
    window = striping.window
    sides = (factors.dense, window.columns), (factors.shifted, window.shifted_loads)
    loading = sum(count * (4 + window.run * (1 + instructions_of(a.pre))) for a, count in sides)
    instructions = 50 + loading + window.columns * (window.sums + window.ages * window.run)
    # L1 serves one line in a cycle.
    lines = (window.columns + window.shifted_loads) * max(1, 32 * window.run / factors.groups)
    warps = _part_threads(factors, striping) * striping.strips / 32 / card.multiprocessors
    busy = warps * _steps(striping) * overlapped(instructions / _INSTRUCTION_RATE, lines)
    merging = merge_cycles(factors, card, striping.parts) / 2
    return LAUNCH + overlapped(busy, factors.memory_cycles(card)) + merging


def _launch(factors: Factors, striping: Striping, builder: Builder) -> Partials:
    dense, shifted, window, parts = factors.dense, factors.shifted, striping.window, striping.parts
    kernel = WeightDepthwise(
        resident_blocks=striping.resident_blocks,
        **dense.configuration("dense", window.run),
        **shifted.configuration("shifted", window.run),
        row_taps=window.down.taps,
        column_taps=window.across.taps,
        row_stride=window.down.stride,
        column_stride=window.across.stride,
        columns=window.columns,
        **factors.summing,
    )
    threads = parts * _part_threads(factors, striping)
    builder.widen_index(max(striping.strips + parts, threads + kernel.threads))
    for axis in shifted.axes:
        # Strips look ahead of the array's end.
        builder.widen_index(2 * (axis.input_size + axis.padding) + 64 * axis.stride * axis.dilation)
    shape = parts, factors.groups, 1, prod(factors.taps), 1
    sums = builder.dense(shape, "float32", (0, 3, 1, 2, 4))
    rows = parts * (prod(striping.windows) if factors.sums_shifted else 1)
    partials = Partials(sums).with_totals(builder, factors, rows)
    arguments = {
        "dense": dense.arguments(),
        "shifted": shifted.arguments(),
        "partials": sums.address,
        "runs": divisor(factors.groups // window.run),
        "windows": numbering(striping.windows),
        "parts": parts,
        "row_strips": divisor(striping.row_strips),
        "row_tiles": divisor(window.down.strips(striping.rows, striping.strip_rows)),
        "planes": divisor(factors.sizes[0]),
        "row_spacing": divisor(window.down.spacing),
        "column_spacing": divisor(window.across.spacing),
        "rows": striping.rows,
        "strip_rows": striping.strip_rows,
        "strips": striping.strips,
        "totals": partials.totals and partials.totals.address,
    }
    builder.launch(kernel, ceil_div(threads, kernel.threads), arguments)
    return partials
