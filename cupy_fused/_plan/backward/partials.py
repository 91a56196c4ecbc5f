"""Sums over parts of the batch: how many parts pay, where they lie, and their merge."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

from ..arguments import Arguments, Struct
from ..builder import Builder, copy_axis
from ..card import Card
from ..conv.rates import LAUNCH, overlapped
from ..conv.tables import Column
from ..conv.tile_shapes import OPERANDS
from ..launch import ceil_div, divisor, power_of_two_from, round_up
from ..views import CHANNEL, View
from .factors import Factors
from .kernels import WeightMerge

# Bytes per cycle for each multiprocessor, to L2 and back.
STORE_RATE = 20
_MERGE_RATE = 20

# What a thread of the merge loads at once.
_MERGED_AT_ONCE = 8

# Partials that are larger than the factors are fine up to this size.
_HARMLESS_BYTES = 1 << 27


class Way(NamedTuple):
    cycles: float
    launch: Callable[[Builder], "Partials"]


class Partials(NamedTuple):
    sums: View
    """As [part][group][dense channel][tap][shifted channel]."""
    bundle: int = 1
    totals: View | None = None
    """Of the factor that is summed for a bias, as [1][row][channel]."""

    @classmethod
    def of(cls, builder: Builder, factors: Factors, parts: int, multiple: int = 4) -> "Partials":
        channels = round_up(factors.shifted.channels, multiple)
        shape = parts, factors.groups, factors.dense.channels, prod(factors.taps), channels
        builder.widen_index(prod(shape[3:]))
        return cls(builder.dense(shape, builder.real_type), factors.bundle)

    def with_totals(self, builder: Builder, factors: Factors, rows: int) -> "Partials":
        """If a factor is summed."""
        if not factors.summed:
            return self
        shape = 1, rows, factors.groups * factors.summed.channels
        return self._replace(totals=builder.dense(shape, self.sums.dtype))

    def arguments(self) -> Arguments:
        _, groups, channels, taps, tap = self.sums.shape
        return Struct(
            "Partials",
            data=self.sums.address,
            totals=self.totals and self.totals.address,
            groups=groups,
            channels=channels,
            filter=taps * tap,
            tap=tap,
        )

    def merge(self, builder: Builder, target: View) -> None:
        sums, channels, parts = self.sums, target.shape[CHANNEL], self.sums.shape[0]
        run = 4 if channels % 4 == 0 and sums.item_size == 4 else 1
        axes = _joined(self._axes(target, run), scatters=parts > _MERGED_AT_ONCE)
        runs = prod(target.shape) // run
        threads, card = WeightMerge.threads, builder.card
        # More threads only help until the card is full.
        wanted = min(ceil_div(parts, _MERGED_AT_ONCE), 1024 * card.multiprocessors // runs)
        sharers = min(power_of_two_from(wanted), threads * run // 8)  # Whole sectors are read.
        kernel = WeightMerge(
            output=target.element,
            rank=len(axes),
            run=run,
            packed=_packs(target, run),
        )
        arguments = {
            "partials": sums.address,
            "target": target.address,
            "runs": runs,
            "parts": parts,
            "part_stride": sums.strides[0],
            "channel_stride": target.strides[CHANNEL],
            "block_runs": divisor(threads // sharers),
            "sharers": sharers,
            "axes": [copy_axis(*axis) for axis in axes],
        }
        blocks = ceil_div(runs * sharers, threads)
        builder.launch(kernel, blocks, arguments, threads * run * sums.item_size)

    def _axes(self, target: View, run: int) -> list[tuple[int, int, int]]:
        """The target's, each with its size and its strides here and there."""
        _, groups, bundled, _, _ = self.sums.shape
        _, group_stride, dense_stride, tap_stride, _ = self.sums.strides
        (_, channels, *taps), (outer, inner, *steps) = target.shape, target.strides
        dense = bundled // self.bundle
        return [
            (groups, group_stride, bundled * outer),
            (self.bundle, dense * dense_stride + channels, dense * outer),
            (dense, dense_stride, outer),
            (channels // run, run, run * inner),
            *((taps[i], prod(taps[i + 1 :]) * tap_stride, step) for i, step in enumerate(steps)),
        ]


def _joined(axes: list[tuple[int, int, int]], scatters: bool) -> list[tuple[int, int, int]]:
    """From the fastest of the target, or of the partials. Neighbours are one if both allow it."""
    side = 1 if scatters else 2
    joined: list[tuple[int, int, int]] = []
    for size, *strides in sorted((a for a in axes if a[0] > 1), key=lambda a: abs(a[side])):
        if joined and strides == [joined[-1][0] * stride for stride in joined[-1][1:]]:
            inner, *strides = joined.pop()
            size *= inner
        joined.append((size, strides[0], strides[1]))
    return joined or [(1, 0, 0)]


def _packs(target: View, run: int) -> bool:
    strides = (
        stride * (size > 1) for size, stride in zip(target.shape, target.strides, strict=True)
    )
    return run > 1 and target._replace(strides=tuple(strides)).packs(CHANNEL, run)


def merge_cycles(factors: Factors, card: Card, parts: Column) -> Column:
    read = parts * _part_bytes(factors) / min(factors.bundle, 8)
    return LAUNCH / 2 + read / (_MERGE_RATE * card.multiprocessors)


def has_room(factors: Factors, parts: Column) -> Column:
    most = max(_HARMLESS_BYTES, factors.dense.bytes + factors.shifted.bytes)
    return (parts == 1) | (parts * float(_part_bytes(factors)) <= most)


def _part_bytes(factors: Factors) -> int:
    channels = factors.groups * factors.dense.channels * round_up(factors.shifted.channels, 4)
    return 4 * channels * prod(factors.taps)


class Work(NamedTuple):
    """Of a kernel with one block on each multiprocessor, which never flushes its sums."""

    tiles: Column
    steps: Column
    """Of each tile, which its parts share."""
    step_terms: Column
    step_cycles: Column
    block_cycles: Column
    """Before a block's first step and after its last."""
    precision: str

    def split(self, factors: Factors, card: Card) -> tuple[Column, Column]:
        """The best number of parts and its cycles, for each row of a table."""
        # Tensor cores truncate as they add. A gradient's bound is twice that of a result.
        most_steps = 2 * OPERANDS[self.precision].unflushed_terms // self.step_terms
        least = ceil_div(self.steps, most_steps)
        share = np.array([0, 0.25, 0.5, 1, 2, 3])[:, None] * card.multiprocessors / self.tiles
        first = ceil_div(least * self.tiles, card.multiprocessors) - 1
        filling = first * card.multiprocessors / self.tiles + share
        parts = np.clip((filling + 1e-6).astype(int), least, self.steps)
        waves = ceil_div(parts * self.tiles, card.multiprocessors)
        stepping = waves * ceil_div(self.steps, parts) * self.step_cycles
        cycles = (
            overlapped(stepping, factors.memory_cycles(card))
            + waves * self.block_cycles
            + merge_cycles(factors, card, parts)
        )
        cycles = np.where(has_room(factors, parts), cycles, np.inf)
        best = np.argmin(cycles, 0), np.arange(cycles.shape[1])
        return parts[best], cycles[best]


def slots(start: int, size: int, count: int) -> Arguments:
    """See grad/slots.cuh."""
    return Struct("Slots", start=start, bytes=size, count=count)
