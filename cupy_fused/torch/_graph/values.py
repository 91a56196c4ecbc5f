"""What the fake tensors on a graph's nodes say about the real ones."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from ..._problem.layout import ITEM_SIZES, axis_order, dense_strides
from .._library import type_name
from . import private

HALF_TYPES = (torch.float16, torch.bfloat16)

# Convolutions are fastest if the channels of a position fill whole chunks.
CHUNK_BYTES = 16

Storage = torch.UntypedStorage


def value_of(node: Any) -> Any:
    """A constant stands for itself."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def inputs_values(node: fx.Node) -> list[Any]:
    return list(map(value_of, node.all_input_nodes))


def tensors_in(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def is_ordinary(value: Any) -> bool:
    """Whether it is a tensor that is plainly its own memory, of a size that inputs decide."""
    return (
        private.is_plain_fake(value)
        and value.layout is torch.strided
        and value.device.type in ("cuda", "cpu")
        and type_name(value.dtype) in ITEM_SIZES
        and not value.is_neg()
        and not has_free_unbacked_symbols(value)
    )


def is_on_a_card(value: Tensor) -> bool:
    return value.is_cuda


def storages_in(tree: Any) -> set[Storage]:
    """Views of one tensor have the same."""
    dense = (each for each in tensors_in(tree) if private.is_plain_fake(each))
    return {each.untyped_storage() for each in dense if each.layout is torch.strided}


def are_equal(sizes: Any, others: Any) -> bool:
    """If that depends on the input's size, Dynamo guards on it."""
    pairs = zip(sizes, others, strict=False)
    return len(sizes) == len(others) and all(guard_or_false(a == b) for a, b in pairs)


def hint(size: Any) -> int:
    """Its value in the call that is being captured. This adds no guard."""
    return size if isinstance(size, int) else size.node.hint


def bytes_of(value: Tensor) -> int:
    return prod(map(hint, value.shape)) * value.itemsize


def is_dense(value: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(map(hint, value.stride()), map(hint, value.shape), strict=True)):
        if size > 1 and stride != reach:
            return False
        reach *= size
    return True


def layout_of(value: Tensor) -> str | None:
    """Where its channels are: "first", "last", or None unless its strides are just those."""
    shape, strides = tuple(map(hint, value.shape)), tuple(map(hint, value.stride()))
    for name in ("first", "last") if len(shape) > 1 else ("first",):
        if strides == dense_strides(shape, axis_order(len(shape), name == "last")):
            return name
    return None


def name_of(node: fx.Node) -> str:
    """Of an ATen operator, without its overload. Anything else has none."""
    is_aten = getattr(node.target, "namespace", None) == "aten" and node.op == "call_function"
    return private.packet_name(node.target) if is_aten else ""


def written_name(node: fx.Node) -> str:
    """Of a tensor's method or a function of `torch` that has stayed as it was written."""
    if node.op == "call_method":
        return str(node.target)
    is_torchs = getattr(node.target, "__module__", None) in ("torch", "torch.functional")
    return getattr(node.target, "__name__", "") if is_torchs else ""


def added(like: fx.Node, target: Callable[..., Any], *args: Any, value: Any = None) -> fx.Node:
    """A new call at the graph's insertion point. Its value is by default its first argument's."""
    node = like.graph.call_function(target, args)
    node.meta = like.meta | {"example_value": value_of(args[0]) if value is None else value}
    return node
