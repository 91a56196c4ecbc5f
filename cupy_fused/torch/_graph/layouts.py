"""Chooses the layouts of values that only our regions see.

On small planes the convolutions run faster with the channels last. On large ones, grouped layers
and the gated ones after them do with the channels first. A region may read one layout and write
the other, but its operands follow its result.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor, fx

from . import layers
from .effects import Effects
from .region import Region
from .values import hint, layout_of, name_of, value_of

# ResNet's layers gain up to half their time at 28 x 28, and lose up to a quarter at 56 x 56.
_SMALL_PLANE = 1024

# The channels of a position should fill whole chunks.
_CHUNK_BYTES = 16

Layouts = dict[fx.Node, str | None]
"""Either "first" or "last", by the result of a region."""


def choose_layouts(effects: Effects, regions: Sequence[Region]) -> Layouts:
    """A region that gets none must see eager's strides, and gives eager's."""
    if any(map(_has_doubtful_strides, effects.order)):
        return {}
    free = [region for region in regions if _takes_any_layout(region)]
    members = {node for region in free for node in region.members}
    results = {region.result for region in free}
    grouped = {node for each in free if _is_grouped(each) for node in (each.x, each.result)}
    chosen: Layouts = {}
    for group in _alike(free):
        users = {user for node in group for user in node.users} - members
        wanted, *others = {_wanted(value_of(node), not grouped.isdisjoint(group)) for node in group}
        if wanted and not others and group <= results and not users:
            chosen |= {node: wanted for node in group if wanted != layout_of(value_of(node))}
    for region in free:
        if any(each in chosen for node in region.members for each in node.all_input_nodes):
            chosen.setdefault(region.result, layout_of(value_of(region.result)))
    return chosen


def _has_doubtful_strides(node: fx.Node) -> bool:
    """What leaves our layouts gets its fake tensor's strides, which here may not be eager's."""
    pads = name_of(node) == "pad" and layers.given_to(node)["mode"] != "constant"
    repacks = "upsample" in name_of(node) and layout_of(value_of(node)) == "first"
    doubtful = pads or repacks or name_of(node) in layers.PER_SAMPLE
    return doubtful and layout_of(value_of(node.args[0])) != "first"


def _takes_any_layout(region: Region) -> bool:
    value = value_of(region.result)
    if value.requires_grad or layout_of(value) is None:
        return False
    if region.layer is None:
        return bool(region.shapings) and value_of(region.x).ndim > 2
    is_row_norm = name_of(region.layer) in ("layer_norm", "rms_norm")
    return layers.is_batched(region.layer) and not is_row_norm and value_of(region.layer).ndim > 2


def _alike(regions: Sequence[Region]) -> list[set[fx.Node]]:
    """Sets of values that kernels read and write side by side."""
    groups: dict[fx.Node, set[fx.Node]] = defaultdict(set)

    def join(value: fx.Node, steps: Sequence[fx.Node], region: Region, *more: fx.Node) -> None:
        steps = [node for node in steps if _has_layout(node) or _size(node) == _size(value)]
        given = {each for node in steps for each in node.all_input_nodes if _is_whole(each, node)}
        whole = given - {*region.members} | {*more}
        joined = {value, *whole}.union(*(groups[each] for each in (value, *whole)))
        groups.update(dict.fromkeys(joined, joined))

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
    if prod(sizes) > _SMALL_PLANE:
        return "first" if is_grouped else None
    return "last" if prod(sizes) > 1 and channels * value.itemsize % _CHUNK_BYTES == 0 else None
