"""The launch of grad/weight_depthwise.cu, and a model of its cycles."""

from collections.abc import Iterator
from functools import partial
from math import gcd, prod
from typing import NamedTuple

from ..builder import Builder
from ..card import Card
from ..conv.rates import LAUNCH, instructions_of, overlapped
from ..launch import ceil_div, divisor
from ..views import CHANNEL
from .factors import Factors, numbering
from .partials import Partials, Way, starts_early
from .weight_kernels import WeightDepthwise

_MOST_TAPS = 8
_MOST_STRIDE = 4
_MOST_LANES = 16

# Rounding errors grow with the length of a sum.
_MOST_TERMS = 4096

# Fewer stretches would not repay a thread's partials.
_LEAST_STRETCHES = 4

# Beside a thread's sums, loads and inputs.
_OTHER_REGISTERS = 36

# Of a warp, for each cycle of a multiprocessor.
_INSTRUCTION_RATE = 2.8


class Strips(NamedTuple):
    run: int
    columns: int
    taps: int
    stride: int
    spacing: int

    @property
    def span(self) -> int:
        return (self.columns - 1) * self.stride + self.taps


def ways(factors: Factors, card: Card) -> Iterator[Way]:
    dense, shifted, width = factors.dense, factors.shifted, factors.shifted.axes[2]
    common = gcd(width.stride, width.dilation)
    if not (
        "sliding" in card.cores
        and factors.precision != "float64"
        and dense.channels == shifted.channels == 1
        and dense.channels_last
        and shifted.channels_last
        and shifted.padding_mode == "zeros"
        and width.stride // common <= _MOST_STRIDE
        and width.dilation <= width.input_size
    ):
        return
    taps = ceil_div(width.taps, ceil_div(width.taps, _MOST_TAPS))
    for run, columns in shapes(factors):
        strips = Strips(run, columns, taps, width.stride // common, width.dilation // common)
        yield Way(_cycles(factors, card, strips), partial(_launch, factors, strips))


def shapes(factors: Factors) -> list[tuple[int, int]]:
    sides = factors.dense.x, factors.shifted.x
    run = min(x.longest_run(CHANNEL, factors.groups, max(1, 8 // x.item_size)) for x in sides)
    return [(min(run, 4), 8)]


def _strip_count(factors: Factors, strips: Strips) -> int:
    return ceil_div(factors.sizes[2], strips.columns * strips.spacing) * strips.spacing


def _stretches(factors: Factors, strips: Strips) -> int:
    return factors.samples * prod(factors.sizes[:2]) * _strip_count(factors, strips)


def _windows(factors: Factors, strips: Strips) -> tuple[int, ...]:
    return *factors.taps[:2], ceil_div(factors.taps[2], strips.taps)


def _cycles(factors: Factors, card: Card, strips: Strips) -> float:
    sides = (factors.dense, strips.columns), (factors.shifted, strips.span)
    loading = sum(
        count * (5 + strips.run * ((side.x.item_size != 4) + instructions_of(side.pre)))
        for side, count in sides
    )
    instructions = 60 + loading + strips.columns * strips.taps * strips.run
    threads = factors.groups // strips.run * prod(_windows(factors, strips))
    warps = threads * _stretches(factors, strips) / 32 / card.multiprocessors
    # L1 serves one line in a cycle.
    lines = (strips.columns + strips.span) * 32 / _lanes(factors, strips)
    busy = warps * overlapped(instructions / _INSTRUCTION_RATE, lines)
    return 2 * LAUNCH + overlapped(busy, factors.memory_cycles(card))


def _lanes(factors: Factors, strips: Strips) -> int:
    """The threads that differ only in their channels."""
    runs = factors.groups // strips.run
    return min(runs, max(range(_MOST_LANES, 3, -4), key=lambda n: runs / ceil_div(runs, n) / n))


def _resident_blocks(factors: Factors, strips: Strips) -> int:
    words = (ceil_div(strips.run * a.x.item_size, 4) for a in (factors.dense, factors.shifted))
    loads = sum(n * each for n, each in zip((strips.columns, strips.span), words, strict=True))
    registers = loads + 2 * strips.taps * strips.run + _OTHER_REGISTERS
    return max(1, min(4, 65536 // WeightDepthwise.threads // registers))


def _launch(factors: Factors, strips: Strips, builder: Builder) -> Partials:
    dense, shifted, channels = factors.dense, factors.shifted, factors.groups
    kernel = WeightDepthwise(
        resident_blocks=_resident_blocks(factors, strips),
        starts_early=starts_early(builder.card),
        **dense.configuration("dense", strips.run),
        **shifted.configuration("shifted", strips.run),
        taps=strips.taps,
        columns=strips.columns,
        stride=strips.stride,
    )
    runs, windows = channels // strips.run, _windows(factors, strips)
    lanes = _lanes(factors, strips)
    part_threads = lanes * ceil_div(runs, lanes) * prod(windows)
    resident = builder.card.multiprocessors * kernel.resident_blocks * kernel.threads
    stretches = _stretches(factors, strips)
    part_length = ceil_div(stretches, max(1, resident // part_threads))
    part_length = ceil_div(part_length, ceil_div(part_length * strips.columns, _MOST_TERMS))
    part_length = max(part_length, _LEAST_STRETCHES)
    parts = ceil_div(stretches, part_length)
    width = shifted.axes[2]
    reach = (strips.span + width.taps) * width.dilation + 2 * (width.input_size + width.padding)
    builder.widen_index(max(reach, stretches + part_length, parts * part_threads + kernel.threads))
    sums = builder.dense((parts, channels, 1, prod(factors.taps), 1), "float32", (0, 3, 1, 2, 4))
    arguments = {
        "dense": dense.arguments(),
        "shifted": shifted.arguments(),
        "partials": sums.address,
        "lanes": divisor(lanes),
        "windows": numbering(windows),
        "channel_tiles": divisor(ceil_div(runs, lanes)),
        "channels": channels,
        "parts": parts,
        "rows": divisor(factors.sizes[1]),
        "strips": divisor(_strip_count(factors, strips)),
        "planes": divisor(factors.sizes[0]),
        "spacing": divisor(strips.spacing),
        "part_length": part_length,
        "stretches": stretches,
    }
    builder.launch(kernel, ceil_div(parts * part_threads, kernel.threads), arguments)
    return Partials(sums)
