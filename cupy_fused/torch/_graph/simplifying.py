"""Takes out of a region's way what computes nothing: idle calls, and tensors that are numbers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from . import pointwise
from .effects import Effects
from .layouts import has_doubtful_strides
from .region import Region
from .values import is_ordinary, layout_of, name_of, value_of, written_name
from .views import erase_unused_sizes

_MAKERS = ("tensor", "as_tensor", "scalar_tensor")


def simplify(effects: Effects) -> Effects:
    """Changes the graph, and marks each tensor that a step may take as a number."""
    knows_strides = not any(map(has_doubtful_strides, effects.order))
    for node in effects.order:
        if node in effects.barriers or not is_ordinary(value_of(node)):
            continue
        if _detaches_nothing(node) or (knows_strides and _is_contiguous_already(node)):
            node.replace_all_uses_with(node.all_input_nodes[0])
            node.graph.erase_node(node)
        elif (number := _number(node)) is not None and not effects.may_change_after(node, node):
            node.meta[pointwise.NUMBER] = number
    erase_unused_sizes(effects.graph.nodes)
    return effects.renewed()


def write_numbers(effects: Effects, regions: Sequence[Region]) -> None:
    """Into the members, which never run. Their tensors go if nothing else uses them."""
    for node in (each for region in regions for each in region.members if pointwise.is_step(each)):
        tensors = {each for each in node.all_input_nodes if pointwise.NUMBER in each.meta}
        node.args, node.kwargs = fx.map_arg(
            (node.args, node.kwargs), lambda each: each.meta.get(pointwise.NUMBER, each)
        )
        if tensors:
            effects.needs_host.pop(node, None)
        while tensors:
            tensors.remove(tensor := max(tensors))
            if not tensor.users:
                tensors.update(tensor.all_input_nodes)
                effects.needs_host.pop(tensor, None)
                tensor.graph.erase_node(tensor)


def _detaches_nothing(node: fx.Node) -> bool:
    """An exported program may get gradients after all."""
    if written_name(node) != "detach" or torch.compiler.is_exporting():
        return False
    is_unseen = all(map(pointwise.is_step, node.users))
    return is_unseen and not value_of(node.all_input_nodes[0]).requires_grad


def _is_contiguous_already(node: fx.Node) -> bool:
    if written_name(node) != "contiguous" or len(node.args) > 1 or node.kwargs:
        return False
    source = node.all_input_nodes[0]
    return bool(name_of(source)) and layout_of(value_of(source)) == "first"


def _number(node: fx.Node) -> float | None:
    """The value of a tensor that is made from a constant, or converted from such a one."""
    value = value_of(node)
    if value.ndim or value.requires_grad or not node.args:
        return None
    given: Any = node.args[0]
    if name_of(node) in pointwise.CASTS and node.all_input_nodes == [given]:
        given = given.meta.get(pointwise.NUMBER)
    elif written_name(node) not in _MAKERS or node.all_input_nodes:
        return None
    if type(given) not in (int, float) or value.dtype == torch.bool:
        return None
    return torch.tensor(given, dtype=value.dtype, device="cpu").item()
