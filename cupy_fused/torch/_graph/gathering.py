"""Gathers regions and joins that follow each other into series, which the host queues at once."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from operator import getitem
from typing import Any

import torch
from torch import fx

from .._recipe import Recipe, read_statistics
from . import layers
from .budget import Budget, SavingBudget
from .course import Course, Needs
from .effects import Effects
from .hoisting import hoist
from .outline import Join, Outline, Part
from .region import Form, Region, inputs_of
from .values import added, bytes_of, is_on_a_card, name_of, storages_in, value_of
from .views import part_of
from .warming import Warmer

Emit = Callable[[Outline | Course, list[fx.Node]], tuple[Callable[..., object], tuple[object, ...]]]
"""Gives the target and the arguments of a series' node."""


def is_direct(recipe: Recipe, region: Region) -> bool:
    """Whether it can be in a series."""
    value, inputs = value_of(region.result), list(map(value_of, inputs_of(recipe)))
    updates_given = all(each.node.op == "placeholder" for each in recipe.statistics)
    if not (all(map(torch.is_tensor, inputs)) and updates_given and is_on_a_card(value)):
        return False
    if not value.requires_grad:
        return True
    # Stored statistics may move before the backward pass, which only a public call watches.
    is_plain = not read_statistics(recipe.tree) and all(map(bytes_of, (value, *inputs)))
    return is_plain and (region.layer is None or layers.is_batched(region.layer))


def add_pending(recipe: Recipe, region: Region, effects: Effects) -> fx.Node:
    """The node of a region until it is gathered. Its arguments are its inputs."""
    last, inputs = region.result, inputs_of(recipe)
    node = added(last, _pending, *inputs, value=value_of(last))
    staged = sum(bytes_of(value_of(each)) for each in region.staged)
    node.meta |= {"form": Form.of(recipe), "staged_bytes": staged, "parts": [None] * len(inputs)}
    if value_of(last).requires_grad:
        # PyTorch saves a ReLU's own result too, but not a copy of it.
        may_change = name_of(last) != "relu" and effects.may_change_after(last, last)
        values = [*map(value_of, inputs)]
        node.meta["needs"] = Needs.of(node.meta["form"], values, value_of(last), may_change)
    effects.writes[node] = storages_in([value_of(each.node) for each in recipe.statistics])
    return node


def make_pending(node: fx.Node, pieces: Sequence[fx.Node], parts: Sequence[Part] = ()) -> None:
    """Turns it into the node of a join, whose "form" is yet to come."""
    node.op, node.target, node.args, node.kwargs = "call_function", _pending, (*pieces,), {}
    node.meta["parts"] = [*parts] or [None] * len(pieces)


def _pending(*_: object) -> None: ...


def gather(effects: Effects, emit: Emit, warmer: Warmer) -> list[fx.Node]:
    """Replaces the pending nodes, and returns those of the series."""
    graph = effects.graph
    forms = {node: node.meta.pop("form") for node in graph.nodes if node.target is _pending}
    needs = {node: node.meta.pop("needs") for node in forms if "needs" in node.meta}
    for node in (each for each in forms if each not in needs):
        _read_through_slices(node, effects)
    hoist(effects, forms)
    order = [node for node in graph.nodes if node.op != "placeholder"]
    budget, saving = Budget(order, forms), SavingBudget(needs)
    found: list[list[fx.Node]] = []
    for kind, run in groupby(order, lambda a: a in forms and (value_of(a).device, a in needs)):
        found += (saving if kind[1] else budget).cut(list(run)) if kind else ()
    for members in found:
        forms |= budget.joins(members)
    return [_replace(members, forms, needs, emit, warmer) for members in found]


def _read_through_slices(node: fx.Node, effects: Effects) -> None:
    """The slice's own node would cut the series."""
    for place in range(len(node.args)):
        view: Any = node.args[place]
        if node.meta["parts"][place] or not (found := part_of(view, effects)):
            continue
        source, node.meta["parts"][place] = found
        node.update_arg(place, source)
        split = view.all_input_nodes[0]
        views = [view] if split is source else [*split.users]
        if not any(each.users for each in views):
            for each in views if split is source else (*views, split):
                node.graph.erase_node(each)


def _replace(
    members: list[fx.Node],
    forms: Mapping[fx.Node, Form | Join],
    needs: Mapping[fx.Node, Needs],
    emit: Emit,
    warmer: Warmer,
) -> fx.Node:
    used = dict.fromkeys(each for node in members for each in node.all_input_nodes)
    given = [each for each in used if each not in members]
    indices: dict[Any, int] = {node: index for index, node in enumerate((*given, *members))}
    leaving = [node for node in members if any(user not in members for user in node.users)]
    outline = Outline(
        tuple(forms[node] for node in members),
        tuple(tuple(indices[each] for each in node.args) for node in members),
        tuple(tuple(node.meta["parts"]) for node in members),
        tuple(map(members.index, leaving)),
        tuple(index for index, node in enumerate(given) if not _is_fixed(node)),
        value_of(members[0]).device.index,
    )
    last = members[-1]
    work: Outline | Course = outline
    if last in needs:
        wanted = tuple(i for i, node in enumerate(given) if value_of(node).requires_grad)
        work = Course(outline, tuple(needs[node] for node in members), len(given), wanted)
    target, arguments = emit(work, given)
    with last.graph.inserting_before(last):
        series = added(last, target, *arguments, value=list(map(value_of, leaving)))
        for place, node in enumerate(leaving):
            node.replace_all_uses_with(added(node, getitem, series, place, value=value_of(node)))
    warmer.add(work, given, series)
    for node in reversed(members):
        last.graph.erase_node(node)
    return series


def _is_fixed(node: fx.Node) -> bool:
    """Whether Dynamo admits only one shape and one set of strides for it."""
    sizes = *value_of(node).shape, *value_of(node).stride()
    return node.op == "placeholder" and all(isinstance(size, int) for size in sizes)
