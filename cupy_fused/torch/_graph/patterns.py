"""Groups of nodes that together are one step that changes the shape or looks along an axis."""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import torch
from torch import fx

from ... import steps
from .._strides import LAST, SCALED
from . import layers, shaping
from .effects import Effects
from .shaping import Shaping
from .values import hint, is_ordinary, name_of, value_of
from .views import has_shape, is_reshape


class Match(NamedTuple):
    shaping: Shaping
    inputs: tuple[fx.Node, ...]
    """The value, and then the step's arrays."""
    place: fx.Node
    """The node at which they are read."""
    result: fx.Node
    members: tuple[fx.Node, ...]
    """In order. Nothing else uses any but the result."""


def single_call(node: fx.Node) -> Match | None:
    """If it gives indices too, nobody may use those."""
    if name_of(node) not in shaping.NAMES:
        return None
    members = used = [node]
    if isinstance(value_of(node), tuple):
        members, used = [node, *node.users], [each for each in node.users if each.users]
        # An exported program may get gradients after all, and ours would share those of ties.
        if [each.args[1] for each in used] != [0] or torch.compiler.is_exporting():
            return None
    x, result = node.all_input_nodes[0], used[0]
    found = _have_elements(x, result) and shaping.shaping_of(node, value_of(result))
    if not found:
        return None
    # A reduction with indices gives a tie's gradient to one element, and ours shares it.
    if result is not node and isinstance(found.step, steps.Reduce) and value_of(x).requires_grad:
        return None
    return Match(found, (x,), node, result, tuple(members))


def flattened(inner: Match, effects: Effects) -> Match | None:
    """A reduction or softmax along a last axis that a reshape has made of several.

    The reduction must drop that axis, and another reshape must undo it after the softmax.
    """
    flat, step = inner.inputs[0], inner.shaping.step
    if not isinstance(step, steps.Reduce | steps.Softmax) or not is_reshape(flat):
        return None
    x, last = flat.all_input_nodes[0], value_of(flat).ndim - 1
    shape = value_of(x).shape
    if step.axis not in (last, (last,)) or len(flat.users) > 1 or len(shape) <= last + 1:
        return None
    members, result = (flat, *inner.members), inner.result
    if isinstance(step, steps.Softmax):
        back = next(iter(result.users), flat)
        if len(result.users) != 1 or not is_reshape(back) or back.args[0] is not result:
            return None
        members, result = (*members, back), back
    kept = shape if isinstance(step, steps.Softmax) else shape[:last]
    fits = has_shape(flat, (*shape[:last], prod(shape[last:]))) and has_shape(result, kept)
    if not fits or not effects.may_gather([flat, inner.place]):
        return None
    found = replace(inner.shaping, step=replace(step, axis=tuple(range(last, len(shape)))))
    return Match(found, (x,), inner.place, result, members)


def layer_norm(node: fx.Node, effects: Effects) -> Match | None:
    """Over the channels, which one permutation puts last and another puts back."""
    there, given = node.all_input_nodes[0], layers.given_to(node)
    if name_of(node) != "layer_norm" or not len(there.users) == len(node.users) == 1:
        return None
    back, rank = next(iter(node.users)), value_of(node).ndim
    orders = [0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]
    if (effects.permutations.get(there), effects.permutations.get(back)) != orders:
        return None
    x, affine = there.all_input_nodes[0], {a: given[a] for a in ("weight", "bias") if given[a]}
    plain = len(given["normalized_shape"]) == 1 and isinstance(given["eps"], float)
    if not plain or not _have_elements(x, back):
        return None
    found = Shaping("layer_norm", steps.LayerNorm(1, eps=given["eps"]), LAST, tuple(affine))
    return Match(found, (x, *affine.values()), node, back, (there, node, back))


def rms_norm(node: fx.Node, effects: Effects) -> Match | None:
    """Over the channels, as `x / sqrt(mean(x ** 2) + eps)` or `x * rsqrt(...)`."""
    root_name = {"div": "sqrt", "mul": "rsqrt"}.get(name_of(node))
    if root_name is None or node.kwargs:
        return None
    x: Any = node.args[0]
    root = _only_for_its_user(node.args[1], root_name)
    total = root and _only_for_its_user(root.args[0], "add")
    mean = total and _only_for_its_user(total.args[0], "mean")
    square = mean and _only_for_its_user(mean.args[0], "pow", "square", "mul")
    if not square or square.args != {"pow": (x, 2), "mul": (x, x)}.get(name_of(square), (x,)):
        return None
    members, eps, reduction = (square, mean, total, root, node), total.args[1], single_call(mean)
    step = reduction and reduction.shaping.step
    if not step or (step.axis, step.keepdims) != ((1,), True) or value_of(x).ndim < 3:
        return None
    plain = isinstance(eps, float) and 0 < eps < 1 and not total.kwargs
    if not plain or len({value_of(each).dtype for each in (x, *members)}) > 1:
        return None
    found = Shaping("rms_norm", steps.RMSNorm(1, eps=eps), SCALED)
    return Match(found, (x,), node, node, members) if effects.may_gather(members) else None


def _only_for_its_user(node: Any, *names: str) -> Any:
    fits = isinstance(node, fx.Node) and name_of(node) in names and len(node.users) == 1
    return node if fits else None


def _have_elements(*nodes: fx.Node) -> bool:
    values = list(map(value_of, nodes))
    return all(is_ordinary(each) and each.ndim and all(map(hint, each.shape)) for each in values)
