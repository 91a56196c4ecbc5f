"""The steps that `fuse` and the compilers share: from Dynamo's graph to regions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from ..._runtime.placement import device_setting
from .._recipe import Recipe
from .._record import ON_THE_CPU, Summary
from .._tensors import PLAIN
from . import layers, private
from .effects import Effects
from .guards import complete_guards
from .joins import settled, take_joins
from .layouts import choose_layouts
from .lowering import lower
from .partition import partition
from .region import Region, is_rounding, uncast
from .simplifying import simplify, write_numbers
from .spotting import spot_shapings
from .summary import summarize
from .values import added, name_of, tensors_in, value_of


class Rewriting(NamedTuple):
    effects: Effects
    regions: list[Region]
    summary: Summary
    gathers: bool


def find_regions(graph: fx.Graph, inputs: list[Any], applies: bool, gathers: bool) -> Rewriting:
    """Lowers the graph in place.

    If the caller `gathers` series, layouts are ours to choose, and so are the `cat`s.
    """
    complete_guards()
    if reason := _why_all_left(graph, inputs):
        effects = Effects(graph, needs_host=dict.fromkeys(graph.nodes, reason))
        return Rewriting(effects, [], summarize(graph, [], lambda _: reason), gathers)
    effects = spot_shapings(simplify(lower(graph)), _takes, _is_ours, applies, gathers)
    regions = partition(effects, _takes, applies)
    regions = [each for each in regions if _is_ours(each.x)]
    write_numbers(effects, regions)
    return Rewriting(effects.renewed(), regions, summarize(graph, regions, _why_left), gathers)


def _is_ours(node: fx.Node) -> bool:
    return bool(value_of(node).is_cuda or device_setting())


def _takes(node: fx.Node) -> bool:
    return _why_left(node) is None


def _why_left(node: fx.Node) -> str | None:
    return layers.why_left(node) if _is_ours(node) else ON_THE_CPU


def _why_all_left(graph: fx.Graph, inputs: list[Any]) -> str | None:
    for each in tensors_in(inputs):
        if type(each) not in PLAIN and not private.is_plain_fake(each):
            return f"a {type(each).__name__} may give operations a meaning of its own"
    for node in graph.nodes:
        home = getattr(node.target, "__module__", None) or ""
        if "functorch" in home or "dual" in getattr(node.target, "__name__", ""):
            return "the model uses torch.func or forward-mode derivatives"
    return None


def replace_regions(
    rewriting: Rewriting,
    emit: Callable[[Recipe, Region], fx.Node],
    fixes_numbers: bool,
) -> None:
    """`emit` adds the nodes that compute a region, and returns the one that holds its result."""
    effects, graph = rewriting.effects, rewriting.effects.graph
    regions = sorted(rewriting.regions, key=lambda region: effects.places[region.result])
    joins = take_joins(effects, regions) if rewriting.gathers else {}
    layouts = choose_layouts(effects, regions, joins) if rewriting.gathers else {}
    for node, join in joins.items():
        node.meta["form"] = settled(node, join, layouts.get(node))
    recipes = [region.recipe(fixes_numbers, layouts.get(region.result)) for region in regions]
    copied = [_unsafe_to_save(*pair, effects) for pair in zip(regions, recipes, strict=True)]
    results: dict[fx.Node, fx.Node] = {}
    for region, recipe, unsafe in zip(regions, recipes, copied, strict=True):
        last = region.result
        with graph.inserting_before(last):
            copies = {each: added(last, torch.clone, results.get(each, each)) for each in unsafe}
            for each in {*recipe.arrays, *recipe.statistics}:
                each.node = copies.get(each.node) or results.get(each.node, each.node)
            results[last] = emit(recipe, region)
        last.replace_all_uses_with(results[last])
    for region in reversed(regions):
        casts = [each for node in region.members for each in node.all_input_nodes]
        for node in reversed(region.members):
            graph.erase_node(node)
        for node in dict.fromkeys(casts):
            if not node.users and node not in (*region.members, *results) and is_rounding(node):
                graph.erase_node(node)


def _unsafe_to_save(region: Region, recipe: Recipe, effects: Effects) -> list[fx.Node]:
    """Inputs that only we need for gradients, and that the model may thus overwrite before."""
    if not value_of(region.result).requires_grad:
        return []
    own = [node for node in region.members if name_of(node) in layers.NAMES]
    saved = {each for node in own for each in node.all_input_nodes}
    saved |= {uncast(each) for node in own for each in node.all_input_nodes[1:]}
    others = dict.fromkeys(each.node for each in recipe.arrays if each.node not in saved)
    return [
        node
        for node in others
        if not isinstance(value_of(node), nn.Parameter)
        and effects.may_change_after(node, region.result)
        and not _is_saved_on_the_way(node, region)
    ]


def _is_saved_on_the_way(node: fx.Node, region: Region) -> bool:
    """By a layer that leads to the region, as a residual is by its block's first convolution."""
    users = [a for a in node.users if name_of(a) in layers.NAMES and value_of(a).requires_grad]
    seen: set[fx.Node] = set()
    waiting = [region.x] if users else []
    while waiting:
        if (last := waiting.pop()) in users:
            return True
        earlier = [each for each in last.all_input_nodes if each not in seen and each > node]
        waiting += (each for each in earlier if getattr(value_of(each), "requires_grad", False))
        seen.update(earlier)
    return False
