"""Moves small work of PyTorch's out from between our regions, so that it does not cut a series."""

from collections import Counter, defaultdict
from collections.abc import Container
from itertools import groupby

import torch
from torch import fx

from . import private
from .effects import Effects
from .values import added, bytes_of, inputs_values, is_ordinary, storages_in, tensors_in, value_of

# All that is moved ahead of one series lives at once.
_MOST_BYTES = 1 << 20


def hoist(effects: Effects, members: Container[fx.Node]) -> None:
    """A node only passes members of a series, so random numbers are drawn in the same order."""
    run: dict[fx.Node, None] = {}
    moved = 0
    for node in list(effects.graph.nodes):
        if node in members:
            run[node] = None
        elif run and _is_free(node, run, effects) and moved + _new_bytes(node) <= _MOST_BYTES:
            next(iter(run)).prepend(node)
            moved += _new_bytes(node)
        else:
            run, moved = {}, 0


def _is_free(node: fx.Node, run: dict[fx.Node, None], effects: Effects) -> bool:
    is_known = node in effects.places or node in effects.writes
    if not is_known or node.op == "output" or any(each in run for each in node.all_input_nodes):
        return False
    return all(map(is_ordinary, tensors_in(value_of(node)))) and effects.may_pass(node, run)


def _new_bytes(node: fx.Node) -> int:
    known = storages_in(inputs_values(node))
    return sum(bytes_of(a) for a in tensors_in(value_of(node)) if a.untyped_storage() not in known)


def merge_counters(effects: Effects) -> None:
    """Counters that nothing else uses, as batch norms have them, all advance in one call."""
    nodes = list(effects.graph.nodes)
    uses = Counter(each for node in nodes for each in storages_in(inputs_values(node)))
    for _, span in groupby(nodes, effects.barriers.__contains__):
        alike: dict[object, list[fx.Node]] = defaultdict(list)
        for node in filter(_counts, span):
            if uses[value_of(node).untyped_storage()] == 1:
                alike[node.args[1], value_of(node).device].append(node)
        for first, *others in (each for each in alike.values() if len(each) > 1):
            counters = [each.args[0] for each in (first, *others)]
            with effects.graph.inserting_before(first):
                merged = added(first, private.add_to_each, counters, first.args[1], value=())
            effects.writes[merged] = storages_in(list(map(value_of, counters)))
            for each in (first, *others):
                effects.graph.erase_node(each)


def _counts(node: fx.Node) -> bool:
    if node.target is not torch.ops.aten.add_.Tensor or node.users or node.kwargs:
        return False
    counter, step = node.all_input_nodes[0], node.args[1]
    is_state = counter.op == "placeholder" and private.is_module_state(counter)
    return is_state and type(step) is int and value_of(counter).dtype == torch.int64
