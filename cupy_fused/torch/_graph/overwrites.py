"""Makes `y += x` into `y + x` wherever nothing else can see the old `y` change."""

from collections import defaultdict
from collections.abc import Container

import torch
from torch import fx

from . import pointwise, private
from .effects import Effects
from .values import Storage, is_dense, name_of, storages_in, value_of


def spare_overwrites(effects: Effects, unrecorded: Container[fx.Node]) -> None:
    """`unrecorded` has the calls that run with gradients switched off. It needs the fake mode."""
    places = effects.places
    holders: dict[Storage, list[fx.Node]] = defaultdict(list)
    for node in effects.order:
        if _has_pure_twin(node):
            target = node.all_input_nodes[0]
            value = value_of(target)
            hides_from_autograd = node in unrecorded and value.requires_grad
            if not hides_from_autograd and _is_unseen(
                node, holders[value.untyped_storage()], effects
            ):
                node.target = private.without_writing(node.target)
                for user in [each for each in target.users if places[each] > places[node]]:
                    user.replace_input_with(target, node)
                del effects.writes[node]
        for storage in storages_in(value_of(node)):
            holders[storage].append(node)


def _has_pure_twin(node: fx.Node) -> bool:
    """An operator that overwrites nothing, and gives the same type and strides."""
    if not name_of(node).endswith("_") or not pointwise.is_known(name_of(node)):
        return False
    value, op = value_of(node.args[0]), private.without_writing(node.target)
    if op is None or not is_dense(value) or not pointwise.follows_inputs(node):
        return False
    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
    with torch.autocast(value.device.type, enabled=False), private.below_autograd():
        return bool(op(*args, **kwargs).dtype == value.dtype)


def _is_unseen(writer: fx.Node, holders: list[fx.Node], effects: Effects) -> bool:
    """`holders` are the earlier nodes whose values share the memory that it overwrites."""
    for holder in holders:
        is_given = not holder.op.startswith("call")
        if is_given or not effects.barriers.isdisjoint((holder, *holder.users)):
            return False
        last_use = max(map(effects.places.__getitem__, holder.users), default=0)
        if holder is not writer.args[0] and last_use > effects.places[writer]:
            return False
    return True
