"""Recognises what views do to a value: take a part along one axis, or shuffle the channels."""

from collections.abc import Iterable
from operator import add, floordiv, getitem, mul
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .effects import Effects
from .outline import Part
from .values import hint, is_ordinary, layout_of, storages_in, value_of, written_name

_SPLITS = ("chunk", "split", "tensor_split")
_SIZES = (int, torch.SymInt, torch.Size, type(None))
_RESHAPES = ("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten")


def part_of(node: fx.Node, effects: Effects) -> tuple[fx.Node, Part] | None:
    """The value that the node is a slice of, and which, if that is the same in every call."""
    maker: Any = node
    if node.target is getitem and written_name(node.all_input_nodes[0]) in _SPLITS:
        maker = node.all_input_nodes[0]
    elif written_name(node) != "narrow" and not _takes_slices(node):
        return None
    if len(maker.all_input_nodes) != 1 or len(node.all_input_nodes) != 1:
        return None
    source = maker.all_input_nodes[0]
    part, whole = value_of(node), value_of(source)
    if maker in effects.barriers or not is_ordinary(part) or not is_ordinary(whole):
        return None
    cut = [
        a for a in range(part.ndim) if not statically_known_true(part.shape[a] == whole.shape[a])
    ]
    strides = list(map(hint, whole.stride()))
    if len(cut) != 1 or strides != list(map(hint, part.stride())) or not strides[cut[0]]:
        return None
    length = part.shape[axis := cut[0]]
    if type(length) is not int or type(whole.shape[axis]) is not int or not length:
        return None
    skipped = hint(part.storage_offset()) - hint(whole.storage_offset())
    return source, (axis, skipped // strides[axis], length)


def _takes_slices(node: fx.Node) -> bool:
    if node.target is not getitem:
        return False
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    return all(each is ... or (type(each) is slice and each.step is None) for each in index)


def shuffle_of(node: fx.Node, effects: Effects) -> tuple[fx.Node, int, list[fx.Node]] | None:
    """If it ends a channel shuffle: the input, the number of groups, and the nodes in between."""
    if not is_reshape(node) or layout_of(value_of(node)) != "first":
        return None
    turned = node.all_input_nodes[0]
    copies = [turned] if written_name(turned) == "contiguous" else []
    turned = turned.all_input_nodes[0] if copies else turned
    if effects.permutations.get(turned) != [0, 2, 1, *range(3, value_of(node).ndim + 1)]:
        return None
    if not is_reshape(split := turned.all_input_nodes[0]):
        return None
    x, between = split.all_input_nodes[0], [split, turned, *copies]
    samples, groups, length, *sizes = value_of(split).shape
    if type(groups) is not int or type(length) is not int or min(groups, length) < 2:
        return None
    shape = samples, groups * length, *sizes
    fits = has_shape(x, shape) and has_shape(node, shape)
    fits = fits and storages_in(value_of(x)).isdisjoint(storages_in(value_of(node)))
    alone = all(len(each.users) == 1 for each in between)
    return (x, groups, between) if fits and alone and effects.may_gather([*between, node]) else None


def erase_unused_sizes(nodes: Iterable[fx.Node]) -> None:
    """Those that only erased views needed. A value whose size is asked leaves its series."""
    waiting = set(filter(_is_size, nodes))
    while waiting:
        waiting.remove(node := max(waiting))
        if not node.users:
            waiting.update(filter(_is_size, node.all_input_nodes))
            node.graph.erase_node(node)


def _is_size(node: fx.Node) -> bool:
    computes = node.target in (getitem, add, mul, floordiv) or written_name(node) == "size"
    return computes and isinstance(value_of(node), _SIZES)


def is_reshape(node: fx.Node) -> bool:
    if written_name(node) not in _RESHAPES or not torch.is_tensor(value_of(node)):
        return False
    source = value_of(node.all_input_nodes[0])
    return is_ordinary(source) and source.dtype == value_of(node).dtype


def has_shape(node: fx.Node, shape: Any) -> bool:
    """In every call."""
    own = value_of(node).shape
    pairs = zip(own, shape, strict=False)
    return len(own) == len(shape) and all(statically_known_true(a == b) for a, b in pairs)
