"""Makes `y += x` into `y + x` wherever nothing else can see the old `y` change."""

from collections import defaultdict
from collections.abc import Container

import torch
from torch import fx

from .._strides import pointwise_strides
from . import pointwise, private
from .effects import Effects
from .values import Storage, hint, is_dense, name_of, storages_in, tensors_in, value_of


def spare_overwrites(effects: Effects, unrecorded: Container[fx.Node]) -> None:
    """`unrecorded` has the calls that run with gradients switched off. It needs the fake mode."""
    places = effects.places
    holders: dict[Storage, list[fx.Node]] = defaultdict(list)
    for node in effects.order:
        if _has_pure_twin(node) and not _shows_other_strides(node, effects):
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
    """An operator that overwrites nothing, and gives the same type and order in memory."""
    if not name_of(node).endswith("_") or not pointwise.is_known(name_of(node)):
        return False
    value, op = value_of(node.args[0]), private.without_writing(node.target)
    if op is None or not is_dense(value) or not pointwise.follows_inputs(node):
        return False
    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
    with torch.autocast(value.device.type, enabled=False), private.below_autograd():
        return bool(op(*args, **kwargs).dtype == value.dtype)


def _shows_other_strides(writer: fx.Node, effects: Effects) -> bool:
    """The twin gives axes of size one strides of its own, by which later layers pick a layout.

    That is harmless in a value that ends up flattened or broadcast, as a head or a gate does.
    """
    target = writer.all_input_nodes[0]
    shape, strides = _shape(target), tuple(map(hint, value_of(target).stride()))
    if pointwise_strides(shape, strides) == strides:
        return False
    later = [each for each in target.users if effects.places[each] > effects.places[writer]]
    waiting, seen = [*writer.users, *later], set[fx.Node]()
    while waiting:
        user = waiting.pop()
        if user.op == "output":
            return True
        if user in seen or all(each.ndim < 3 for each in tensors_in(value_of(user))):
            continue
        seen.add(user)
        sizes = _shape(user)
        if not sizes or sizes[1] == 1 or set(sizes[2:]) == {1}:
            waiting += user.users
        elif not pointwise.is_known(name_of(user)):
            return True
    return False


def _shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(map(hint, getattr(value_of(node), "shape", ())))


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
