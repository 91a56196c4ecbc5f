"""Finds the `cat`s of our results, and channel shuffles, and makes them members of a series."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from . import gathering
from .effects import Effects
from .outline import Join
from .region import Region
from .values import CHUNK_BYTES, hint, is_ordinary, layout_of, storages_in, value_of
from .views import erase_unused_sizes, part_of, shuffle_of

CATS = (torch.cat, torch.concat, torch.concatenate)

# Each copy is a launch, where PyTorch's `cat` takes one for all.
_MOST_COPIES = 8


def take_joins(effects: Effects, regions: Sequence[Region]) -> dict[fx.Node, Join]:
    """Changes the graph. The arguments of each node that is returned are its pieces."""
    ours = {region.result for region in regions}
    joins: dict[fx.Node, Join] = {}
    written: dict[fx.Node, list[fx.Node]] = {}
    for node in effects.order:
        if node in effects.barriers or node in effects.widened or not may_be_joined(node):
            continue
        if cat := _cat(node):
            pieces, axis = cat
            own = [(found[0] if (found := part_of(a, effects)) else a) in ours for a in pieces]
            if any(own) and own.count(False) <= _MOST_COPIES:
                written[node], joins[node] = pieces, Join(axis, None, False, ())
                gathering.make_pending(node, pieces)
        elif (shuffle := shuffle_of(node, effects)) and shuffle[0] in ours:
            _take_shuffle(node, *shuffle, joins)
        ours.update(joins.keys() & {node})
    _nest({node: pieces for node, pieces in written.items() if node in joins}, joins, effects)
    return joins


def settled(node: fx.Node, join: Join, layout: str | None) -> Join:
    """With its layout, and the pieces that gain from being resident.

    Convolutions read slowly from a slice whose channels do not start on a chunk.
    """
    join = join._replace(layout=join.layout or layout)
    pieces: Any = node.args
    if join.axis != 1 or (join.layout or layout_of(value_of(node))) != "last":
        return join._replace(resident=(True,) * len(pieces))
    whole = [hint(value_of(a).shape[1]) * value_of(a).itemsize % CHUNK_BYTES == 0 for a in pieces]
    gains = (
        all(whole) or not own or len(a.users) == 1 for a, own in zip(pieces, whole, strict=True)
    )
    return join._replace(resident=tuple(gains))


def may_be_joined(node: fx.Node) -> bool:
    value = value_of(node)
    plain = is_ordinary(value) and value.is_floating_point() and not value.requires_grad
    return plain and gathering.is_on_a_card(value) and layout_of(value) is not None


def _cat(node: fx.Node) -> tuple[list[fx.Node], int] | None:
    """Its pieces and its axis, unless it changes a type or skips an empty piece."""
    if node.target not in CATS or not node.kwargs.keys() <= {"tensors", "dim", "axis"}:
        return None
    given: Any = dict(zip(("tensors", "dim"), node.args, strict=False)) | dict(node.kwargs)
    pieces, axis, whole = given["tensors"], given.get("dim", given.get("axis", 0)), value_of(node)
    if not isinstance(pieces, list | tuple) or type(axis) is not int:
        return None
    for each in map(value_of, pieces):
        if not is_ordinary(each) or each.dtype != whole.dtype or 0 in map(hint, each.shape):
            return None
    return list(pieces), axis % whole.ndim


def _take_shuffle(
    node: fx.Node, x: fx.Node, groups: int, between: list[fx.Node], joins: dict[fx.Node, Join]
) -> None:
    """Its groups are the pieces. After a `cat` of just those, that is not needed."""
    if groups > _MOST_COPIES:
        return
    length = value_of(x).shape[1] // groups
    sizes = [each for view in (*between, node) for each in view.all_input_nodes]
    gathering.make_pending(node, [x] * groups, [(1, a * length, length) for a in range(groups)])
    joins[node] = Join(1, "first", True, ())
    for each in reversed(between):
        node.graph.erase_node(each)
    erase_unused_sizes(sizes)
    cat = joins.get(x)
    if cat and cat.axis == 1 and not cat.interleaves and x.next is node and len(x.users) == 1:
        pieces: Any = x.args
        if all(hint(value_of(each).shape[1]) == length for each in pieces):
            gathering.make_pending(node, pieces)
            node.graph.erase_node(x)
            del joins[x]


def _nest(
    written: dict[fx.Node, list[fx.Node]], joins: dict[fx.Node, Join], effects: Effects
) -> None:
    """Makes `cat(a, b, c)` after `cat(a, b)` into `cat(cat(a, b), c)`, so that one holds the other.

    The earlier one then lives longer, which is free if its pieces no longer have to.
    """
    places, overwritten = effects.places, set().union(*effects.writes.values())
    users = {each: list(each.users) for pieces in written.values() for each in pieces}

    def start(inner: fx.Node, outer: fx.Node) -> int | None:
        if outer not in written or joins[inner].axis != joins[outer].axis:
            return None
        run, pieces = written[inner], written[outer]
        return next((i for i in range(len(pieces)) if pieces[i : i + len(run)] == run), None)

    def replaces_pieces(inner: fx.Node) -> bool:
        later = {b for a in written[inner] for b in users[a] if places[b] > places[inner]}
        is_kept = overwritten.isdisjoint(storages_in(value_of(inner)))
        return is_kept and all(start(inner, each) is not None for each in later)

    fitting = [node for node in written if replaces_pieces(node)]
    for node in reversed(written):
        earlier = [a for a in fitting if places[a] < places[node] and start(a, node) is not None]
        if earlier and effects.may_gather([inner := earlier[-1], node]):
            pieces, first = written[node][:], start(inner, node) or 0
            pieces[first : first + len(written[inner])] = [inner]
            gathering.make_pending(node, pieces)
            inner.meta["replaces_pieces"] = True
