"""The launch of grad/weight_direct.cu, which takes any layer."""

from collections.abc import Iterator
from functools import partial
from math import prod

from ..builder import Builder
from ..card import Card
from ..conv.rates import LAUNCH, instructions_of
from ..launch import ceil_div, divisor, round_up
from ..norm.lines import THREADS_TO_FILL
from .factors import Factors, numbering
from .kernels import WeightDirect
from .partials import Partials, Way

# What a thread holds: a sum and three coordinates for each tap.
_MOST_TAPS = 9


def ways(factors: Factors, card: Card) -> Iterator[Way]:
    terms = factors.groups * factors.dense.channels * factors.shifted.channels * factors.positions
    per_tap = 12 + instructions_of(factors.shifted.pre)
    cycles = terms / 32 * (30 + prod(factors.taps) * per_tap) / 2 / card.multiprocessors
    yield Way(cycles + 2 * LAUNCH, partial(_launch, factors))


def _launch(factors: Factors, builder: Builder) -> Partials:
    dense, shifted, taps = factors.dense, factors.shifted, prod(factors.taps)
    tap_blocks = ceil_div(taps, _MOST_TAPS)
    lanes = 1 if dense.channels_last and shifted.channels_last else 32
    part_threads = factors.groups * dense.channels * shifted.channels * tap_blocks * lanes
    wanted = ceil_div(builder.card.multiprocessors * THREADS_TO_FILL, part_threads)
    part_length = round_up(max(ceil_div(factors.positions, wanted), 32 * lanes), lanes)
    parts = ceil_div(factors.positions, part_length)
    partials = Partials.of(builder, factors, parts, multiple=1)
    partials = partials.with_totals(
        builder, factors, parts * (tap_blocks if factors.sums_shifted else 1)
    )
    kernel = WeightDirect(
        **dense.configuration("dense", 1),
        **shifted.configuration("shifted", 1),
        lanes=lanes,
        taps=ceil_div(taps, tap_blocks),
        **factors.summing,
    )
    arguments = {
        "dense": dense.arguments(),
        "shifted": shifted.arguments(),
        "partials": partials.sums.address,
        "positions": numbering(factors.sizes),
        "filter": numbering(factors.taps),
        "dense_channels": divisor(factors.groups * dense.channels),
        "group_dense_channels": divisor(dense.channels),
        "group_shifted_channels": divisor(shifted.channels),
        "tap_blocks": divisor(tap_blocks),
        "taps": taps,
        "parts": parts,
        "part_length": part_length,
        "batch_positions": factors.positions,
        "totals": partials.totals and partials.totals.address,
        "shifted_channels": factors.groups * shifted.channels,
    }
    builder.launch(kernel, ceil_div(parts * part_threads, kernel.threads), arguments)
    return partials
