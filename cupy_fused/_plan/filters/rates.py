"""What the ways of computing a filter are compared and estimated by. The rates are an H100's."""

from collections.abc import Sequence
from math import inf
from operator import itemgetter
from typing import Protocol

from ..builder import Builder
from ..card import CYCLES_PER_SECOND, Card
from ..launch import Cost, compared
from . import kernels

_SLOTS_PER_CYCLE = 128
_BYTES_PER_CYCLE = 12

# Instructions of filter/separable.cu: for a product, and for all else that an element needs.
_PRODUCT_SLOTS, _ELEMENT_SLOTS = 1.15, 42

# Each product of filter/resample.cu loads a factor: from shared memory, or else with its borders.
_STAGED_SLOTS, _UNSTAGED_SLOTS = 7, 20

BY_FFT = "cuFFT"


class Way(Protocol):
    def seconds(self, builder: Builder) -> float: ...

    def launch(self, builder: Builder) -> None: ...


def seconds(card: Card, threads: int, slots: float, latency: float) -> float:
    """Of threads that each issue so many instructions, at most one in `latency` cycles."""
    sharing = threads / (card.multiprocessors * _SLOTS_PER_CYCLE)
    return slots * max(sharing, latency) / CYCLES_PER_SECOND


def moving_seconds(card: Card, size: float) -> float:
    return size / (card.multiprocessors * _BYTES_PER_CYCLE * CYCLES_PER_SECOND)


def launch_cheapest(builder: Builder, ways: Sequence[tuple[str, Way]]) -> None:
    """Each way comes after the name of its family. For an alternative, a later one is taken."""
    timed = sorted(((way.seconds(builder), name, way) for name, way in ways), key=itemgetter(0))
    timed = [each for each in timed if each[0] < inf]
    own, family, way = timed[min(builder.rank or 0, len(timed) - 1)]

    def cost() -> Cost:
        others = {name: each for each, name, _ in reversed(timed) if name != family}
        reason = compared(family, own, others) if others else f"{family} sums result by result"
        return Cost(own, reason, counts_memory=family == BY_FFT)

    with builder.costing(cost):
        way.launch(builder)


def separable_cost(
    builder: Builder, kernel: kernels.Separable, sheets: int, terms: int, blocks: int, planes: int
) -> Cost:
    words, halo = builder.real_bytes // 4, (kernel.column_window - 1) * kernel.lanes
    staged = kernel.tile_rows * (kernel.tile_columns + halo)
    along = kernel.column_window + kernel.depth_window - 1
    products = staged * sheets * kernel.row_window
    products += kernel.tile_rows * kernel.tile_columns * terms * along
    plane = words * (_PRODUCT_SLOTS * products + _ELEMENT_SLOTS * staged)
    slots = plane * (planes + kernel.depth_window - 1) / kernel.threads
    reason = "filter_separable runs its passes on chip, and so reads and writes once"
    return Cost(seconds(builder.card, blocks * kernel.threads, slots, 3), reason, False)


def resampling_cost(card: Card, results: int, products: float, staged: bool) -> Cost:
    """Of so many products for each result."""
    slots = max(products, 4) * (_STAGED_SLOTS if staged else _UNSTAGED_SLOTS)
    reason = "filter_resample computes only the results that are kept, from the inputs that exist"
    return Cost(seconds(card, results, slots, 3), reason, False)
