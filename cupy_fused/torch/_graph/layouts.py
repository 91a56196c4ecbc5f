"""Chooses the layouts of values that only our regions see.

The convolutions run faster with the channels last where the tensor copy engine can load them, and
on small planes. Otherwise grouped layers and the gated ones after them do with the channels first.
A region may read one layout and write the other, but its operands follow its result. A `cat` lies
as its pieces do, and a slice as the value that it is taken from.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod

import torch
from torch import Tensor, fx

from .. import _compat
from . import layers
from .effects import Effects
from .joins import CATS
from .outline import Join
from .region import Region
from .values import CHUNK_BYTES, hint, inputs_values, is_ordinary, layout_of, name_of, value_of
from .views import part_of

# Without the engine, ResNet's layers gain up to half at 28 x 28, and lose a quarter at 56 x 56.
_SMALL_PLANE = 1024

Layouts = dict[fx.Node, str | None]
"""Either "first" or "last", by the result of a region or a join."""


def choose_layouts(
    effects: Effects, regions: Sequence[Region], joins: Mapping[fx.Node, Join]
) -> Layouts:
    """A region that gets none must see eager's strides, and gives eager's."""
    if any(map(has_doubtful_strides, effects.order)):
        return {}
    free = [region for region in regions if _takes_any_layout(region)]
    slices = {node: found[0] for node in effects.graph.nodes if (found := part_of(node, effects))}
    splits = {a for node in slices for a in node.all_input_nodes if a is not slices[node]}
    cats = [*joins, *(node for node in effects.order if node not in joins and _keeps_layout(node))]
    members = {*cats, *slices, *(node for region in free for node in region.members)}
    members |= {node for node in splits if node.users.keys() <= slices.keys()}
    results = {*slices, *(region.result for region in free)}
    results |= {node for node in cats if node not in joins or joins[node].layout is None}
    ties = [*slices.items(), *((node, *node.all_input_nodes) for node in cats)]
    grouped = {node for each in free if _is_grouped(each) for node in (each.x, each.result)}
    chosen: Layouts = {}
    for group in _alike(free, ties):
        users = {user for node in group for user in node.users} - members
        wanted, *others = {_wanted(value_of(node), not grouped.isdisjoint(group)) for node in group}
        if wanted and not others and group <= results and not users:
            chosen |= {node: wanted for node in group if wanted != layout_of(value_of(node))}
    for nodes in (*(region.members for region in free), *([node] for node in joins)):
        if any(each in chosen for node in nodes for each in node.all_input_nodes):
            chosen.setdefault(nodes[-1], layout_of(value_of(nodes[-1])))
    return chosen


def has_doubtful_strides(node: fx.Node) -> bool:
    """What leaves our layouts gets its fake tensor's strides, which here may not be eager's."""
    pads = name_of(node) == "pad" and layers.given_to(node)["mode"] != "constant"
    repacks = "upsample" in name_of(node) and layout_of(value_of(node)) == "first"
    doubtful = pads or repacks or name_of(node) in layers.PER_SAMPLE
    return doubtful and layout_of(value_of(node.args[0])) != "first"


def _keeps_layout(node: fx.Node) -> bool:
    """Whether it is a `cat` of PyTorch's, whose result has the layout that its pieces share."""
    if node.target not in CATS:
        return False
    values = value_of(node), *inputs_values(node)
    return not node.kwargs.get("out") and all(is_ordinary(a) and a.ndim in (4, 5) for a in values)


def _takes_any_layout(region: Region) -> bool:
    value = value_of(region.result)
    if layout_of(value) is None:
        return False
    if region.layer is None:
        return bool(region.shapings) and value_of(region.x).ndim > 2
    is_row_norm = name_of(region.layer) in ("layer_norm", "rms_norm")
    return layers.is_batched(region.layer) and not is_row_norm and value_of(region.layer).ndim > 2


def _alike(regions: Sequence[Region], ties: Sequence[Sequence[fx.Node]]) -> list[set[fx.Node]]:
    """Sets of values that kernels read and write side by side. Each of `ties` is within one."""
    groups: dict[fx.Node, set[fx.Node]] = defaultdict(set)

    def tie(*values: fx.Node) -> None:
        joined = {*values}.union(*(groups[each] for each in values))
        groups.update(dict.fromkeys(joined, joined))

    def join(value: fx.Node, steps: Sequence[fx.Node], region: Region, *more: fx.Node) -> None:
        steps = [node for node in steps if _has_layout(node) or _size(node) == _size(value)]
        given = {each for node in steps for each in node.all_input_nodes if _is_whole(each, node)}
        tie(value, *given - {*region.members}, *more)

    for values in ties:
        tie(*values)
    for region in regions:
        measures_first = any(name_of(node) in layers.PER_SAMPLE for node in region.pre)
        convolves = region.layer is not None and layers.is_convolution(region.layer)
        loses_axes = value_of(region.result).ndim < value_of(region.x).ndim
        if region.shapings and (loses_axes or not _has_layout(region.result)):
            # What it reduces lies as `x` does.
            join(region.x, region.members, region)
        elif convolves and not measures_first:
            join(region.x, region.pre, region)
            join(region.result, region.post, region)
        else:
            join(region.result, region.members, region, region.x)
    return list({id(group): group for group in groups.values()}.values())


def _has_layout(node: fx.Node) -> bool:
    """With one channel or one position, the two are the same in memory."""
    _, channels, *sizes = (*map(hint, value_of(node).shape), 1, 1)
    return channels > 1 and prod(sizes) > 1


def _is_whole(operand: fx.Node, step: fx.Node) -> bool:
    return _size(operand) == _size(step) and not layers.is_convolution(step)


def _size(node: fx.Node) -> int:
    value = value_of(node)
    return prod(map(hint, value.shape)) if torch.is_tensor(value) else 0


def _is_grouped(region: Region) -> bool:
    groups = layers.given_to(region.layer).get("groups", 1) if region.layer else 1
    return hint(value_of(groups)) > 1


def _wanted(value: Tensor, is_grouped: bool) -> str | None:
    _, channels, *sizes = *map(hint, value.shape), 1, 1
    if prod(sizes) > _SMALL_PLANE and not _suits_copy_engine(value):
        return "first" if is_grouped else None
    return "last" if prod(sizes) > 1 and channels * value.itemsize % CHUNK_BYTES == 0 else None


def _suits_copy_engine(value: Tensor) -> bool:
    """Whether Hopper's can load it for a convolution, given the channels last."""
    allows_tf32 = _compat.fp32_precision("cuda", "conv") == "tf32"
    rounds = value.itemsize == 2 or (value.itemsize == 4 and allows_tf32)
    return rounds and value.is_cuda and torch.cuda.get_device_capability(value.device) == (9, 0)
