"""Chooses a pass's kernel from the few that its layer may compile.

The best tiling changes with every few sizes, and each takes seconds to compile. So a layer's menu
is the cost model's choice at five reference sizes, and a call takes the cheapest that it can fit.
The menu does not depend on earlier calls, and so neither do the bits of a result.
"""

from collections import Counter
from dataclasses import replace
from functools import lru_cache
from math import isqrt, prod
from typing import NamedTuple

import numpy as np

from ..card import Card
from ..launch import Cost, ceil_div, compared
from . import cost, direct
from .boxes import Boxing, boxings
from .cost import Choice
from .passes import Pass
from .sizes import Size, resized, with_channels_last
from .strips import Striping, stripings
from .tables import length, row, rows, taken
from .tile_maps import copies_input
from .tile_search import refitted, tilings
from .tile_shapes import OPERANDS, Tiling, reads_channels_last

_FAMILIES = {
    Tiling: "conv_tiled",
    Boxing: "conv_sliding",
    Striping: "conv_rolling",
    direct.Blocking: "conv_direct",
}

# A pass over x takes memory too, and so must save at least this share of the time.
_WORTH_A_PASS = 0.1

DOUBT = 0.05
"""The model knows a plain convolution best, so another way must seem faster by this share."""

# Of the ranked choices. It leaves room for the kernels and seatings that the model does not favour.
_MOST_OF_A_KIND = 2
_MOST_WALKS = 4


class Target(NamedTuple):
    card: Card
    wide: bool
    """Whether offsets have 64 bits."""
    real_bytes: int


def choose(target: Target, one: Pass) -> Choice:
    return _cheapest(target, one, _offered(target, one) or _all_tables(target, one))


def candidates(target: Target, one: Pass) -> list[Choice]:
    """All the ways to run a pass."""
    return [choice for table in _all_tables(target, one) for choice in rows(table)]


@lru_cache(maxsize=64)
def ranked(target: Target, one: Pass) -> list[Choice]:
    """The cheapest few of each kind, on the menu or not, in the model's order."""
    costs = [
        (cycles, table, index)
        for table in _all_tables(target, one)
        for index, cycles in enumerate(np.atleast_1d(cost.cycles(one, target.card, table)))
    ]
    seen: Counter[object] = Counter()
    kept = []
    for _, table, index in sorted(costs, key=lambda each: each[0]):
        choice = row(table, index)
        kind = _kind_of(choice)
        # Strips are many, and differ most in what is compiled in.
        if isinstance(choice, Striping):
            seen[choice.walk] += 1
            if seen[choice.walk] > 1:
                continue
        seen[kind] += 1
        if seen[kind] <= (_MOST_WALKS if kind is Striping else _MOST_OF_A_KIND):
            kept.append(choice)
    return kept


def _kind_of(choice: Choice) -> object:
    if not isinstance(choice, Tiling):
        return type(choice)
    seating = choice.seating
    width = seating.width + seating.spare
    return width, seating.crews, seating.channel_blocks, seating.splits > 1, choice.normalizes


def cost_of(target: Target, one: Pass, choice: Choice) -> Cost:
    """Beside the best of each other family."""
    card = target.card
    others = {
        _FAMILIES[type(table)]: cost.own_seconds(one, card, _cheapest(target, one, [table]))
        for table in _all_tables(target, one)
        if type(table) is not type(choice)
    }
    seconds = cost.own_seconds(one, card, choice)
    reason = compared(_FAMILIES[type(choice)], seconds, others)
    if _FAMILIES[Tiling] not in others and not isinstance(choice, Tiling):
        reason += f"; {_why_no_tiling(card, one)}"
    return Cost(seconds, reason)


def _why_no_tiling(card: Card, one: Pass) -> str:
    if not card.has_tensor_cores:
        return "this card's tensor cores are not supported"
    if one.op.precision not in OPERANDS:
        return f"our tensor core kernel takes no {one.op.precision}"
    return "no tile of the tensor cores fits this layer"


def separates_pre(target: Target, one: Pass) -> bool:
    """Whether `pre` is better applied in a pass of its own.

    A third of the tiled kernel's threads apply it, again for each window and tile of channels.
    """
    if not one.pre:
        return False
    fused = resized(one, _references(target.card, one)[0])
    if not isinstance(_best(target, fused), Tiling):
        return False
    plain = replace(fused, pre=())
    together, apart = (cost.cycles(way, target.card, _best(target, way)) for way in (fused, plain))
    apart += cost.pre_pass_cycles(fused, target.card)
    return is_worth_a_pass(apart, together)


def turns_input(target: Target, one: Pass, passes: int) -> bool:
    """Whether x is better copied to channels last, so that the copy engine can load it.

    The copy may take half the room that the result would. `one` is the first of so many passes.
    """
    card = target.card
    if one.pre or card.cores[0] != "wgmma" or reads_channels_last(one):
        return False
    # With one phase, its stores take as long as the staging.
    if passes * one.phases == 1 and one.shrinking.keeps:
        return False
    given = resized(one, _references(card, one)[0])
    turned = resized(replace(one, x=with_channels_last(one.x)), _references(card, one)[0])
    if 2 * prod(given.x.shape) > prod(given.out.shape) or not copies_input(turned):
        return False
    before, after = (cost.own_cycles(way, card, _best(target, way)) for way in (given, turned))
    return bool(cost.pre_pass_cycles(given, card) + passes * after < (1 - DOUBT) * passes * before)


def is_worth_a_pass(with_it: float, without: float) -> bool:
    return bool(with_it < (1 - _WORTH_A_PASS) * without)


def forget() -> None:
    """Makes every layer a new one."""
    ranked.cache_clear()
    _best.cache_clear()
    _best_tiling.cache_clear()


def _all_tables(target: Target, one: Pass) -> list[Choice]:
    card = target.card
    tables = _filled(
        tilings(one, card, target.wide),
        boxings(one, card, target.real_bytes),
        stripings(one, card, target.real_bytes),
    )
    has_direct = not tables or ("direct" in card.cores and not one.shrinks)
    return [*tables, direct.blocking(one)] if has_direct else tables


def _filled(*tables: Choice | None) -> list[Choice]:
    return [table for table in tables if table and length(table)]


def _offered(target: Target, one: Pass) -> list[Choice]:
    if not one.taps:
        return []
    card, sizes = target.card, _references(target.card, one)
    typical = _best(target, resized(one, sizes[0]))
    if isinstance(typical, Boxing):
        return _filled(boxings(one, card, target.real_bytes))
    if isinstance(typical, Striping):
        return _filled(_offered_stripings(target, one, sizes))
    if not isinstance(typical, Tiling):
        return [] if one.shrinks else [direct.blocking(one)]
    models = [typical, *(_best_tiling(target, resized(one, size)) for size in sizes[1:])]
    tiled = [model for model in models if isinstance(model, Tiling)]
    return _filled(refitted(one, card, target.wide, tiled))


def _offered_stripings(target: Target, one: Pass, sizes: list[Size]) -> Striping | None:
    table = stripings(one, target.card, target.real_bytes)
    if table is None:
        return None
    models = (_best(target, resized(one, size)) for size in sizes)
    alike = [
        (table.walk.channels == model.walk.channels) & (table.walk.columns == model.walk.columns)
        for model in models
        if isinstance(model, Striping)
    ]
    return taken(table, np.any(alike, axis=0))


def _references(card: Card, one: Pass) -> list[Size]:
    """The first is typical, and decides the kernel family. A general one fits every size."""
    rank = len(one.x.shape) - 2
    if rank == 1:
        short = [Size(900, 2**15), Size(196), Size(196, 2**17), Size(900, 0, True)]
        return [*short, Size(90_000, 2**20)]
    if rank == 3:
        return [Size(30, 2**21), Size(8, 2**13), Size(14, 0, True), Size(124), Size(250, 0, True)]
    if one.may_normalize:
        held = _largest_held_plane(card, one)
        large = [Size(held + 4, 2**21), Size(held, 2**21), Size(1000)]
        return [*large, Size(30, 2**17), Size(14, 0, True)]
    return [Size(130, 2**21), Size(1000), Size(62, 2**17), Size(14, 2**17), Size(14, 0, True)]


def _largest_held_plane(card: Card, one: Pass) -> int:
    """The side of a square that, with the columns between its rows, fills the sums of the grid."""
    width = one.axes[2]
    blocks = card.multiprocessors // (ceil_div(one.out_channels, 64) * one.op.groups)
    return max(8, isqrt(512 * blocks) - ceil_div((width.taps - 1) * width.dilation, 2))


@lru_cache(maxsize=4096)
def _best(target: Target, one: Pass) -> Choice:
    return _cheapest(target, one, _all_tables(target, one))


@lru_cache(maxsize=4096)
def _best_tiling(target: Target, one: Pass) -> Choice | None:
    tables = _filled(tilings(one, target.card, target.wide))
    return _cheapest(target, one, tables) if tables else None


def _cheapest(target: Target, one: Pass, tables: list[Choice]) -> Choice:
    """Of equally cheap rows, the first."""
    costs = [(cost.cycles(one, target.card, table), table) for table in tables]
    cycles, table = min(costs, key=lambda pair: np.min(pair[0]))
    return row(table, int(np.argmin(cycles)))
