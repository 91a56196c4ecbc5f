"""Chooses the layouts of values that only our regions see.

On small planes the convolutions run faster with the channels last, and on large ones with the
channels first. A region may read one and write the other, but its operands follow its result.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor, fx

from ..._problem.layout import axis_order, dense_strides
from . import layers
from .effects import Effects
from .region import Region
from .values import hint, layout_of, name_of, value_of

_MOST_SMALL_PLANE = int(os.environ.get("X_SMALL", 1024))
_LEAST_LARGE_PLANE = int(os.environ.get("X_LARGE", 1025))

# The channels of a position should fill whole chunks.
_CHUNK_BYTES = 16

Layouts = dict[fx.Node, str]
"""Either "first" or "last", by the result of a region."""


def choose_layouts(effects: Effects, regions: Sequence[Region]) -> Layouts:
    """A region that gets none must see eager's strides, and gives eager's."""
    free = [region for region in regions if _takes_any_layout(region)]
    members = {node for region in free for node in region.members}
    results = {region.result for region in free}
    chosen: Layouts = {}
    for group in _alike(free):
        users = {user for node in group for user in node.users} - members
        wanted = _wanted(value_of(next(iter(group))))
        if wanted and group <= results and users <= effects.plane_means:
            chosen |= {node: wanted for node in group if wanted != layout_of(value_of(node))}
    for region in free:
        if any(each in chosen for node in region.members for each in node.all_input_nodes):
            chosen.setdefault(region.result, layout_of(value_of(region.result)) or "")
    return chosen


def with_layout(mean: Tensor, layout: str) -> Tensor:
    """The strides of its axes of size one still decide the layout of what is computed from it."""
    strides = dense_strides(mean.shape, axis_order(mean.ndim, layout == "last"))
    return mean.contiguous().as_strided(mean.shape, strides)


def _takes_any_layout(region: Region) -> bool:
    """Also whether its fake result surely has eager's strides, which a last layout makes doubtful
    for every norm but a batch norm."""
    value, names = value_of(region.result), set(map(name_of, region.members))
    if region.layer is None or value.requires_grad or value.ndim < 3:
        return False
    if not layers.is_batched(region.layer) or names & {"layer_norm", "rms_norm"}:
        return False
    if names & {"group_norm", "instance_norm"}:
        plain = all(layout_of(value_of(a)) == "first" for a in (region.x, *region.members))
        return plain and os.environ.get("X_GN", "1") == "1"
    return layout_of(value) is not None


def _alike(regions: Sequence[Region]) -> list[set[fx.Node]]:
    """Sets of values that kernels read and write side by side."""
    groups: dict[fx.Node, set[fx.Node]] = defaultdict(set)

    def join(value: fx.Node, steps: Sequence[fx.Node], region: Region) -> None:
        given = {each for node in steps for each in node.all_input_nodes} - {*region.members}
        whole = {each for each in given if _size(each) == _size(value)}
        joined = {value, *whole}.union(*(groups[each] for each in (value, *whole)))
        groups.update(dict.fromkeys(joined, joined))

    for region in regions:
        if region.layer is not None and layers.is_convolution(region.layer):
            join(region.x, region.pre, region)
            join(region.result, region.post, region)
        else:
            join(region.result, region.members, region)
    return list({id(group): group for group in groups.values()}.values())


def _size(node: fx.Node) -> int:
    value = value_of(node)
    return prod(map(hint, value.shape)) if torch.is_tensor(value) else 0


def _wanted(value: Tensor) -> str | None:
    _, channels, *sizes = map(hint, value.shape)
    if prod(sizes) >= _LEAST_LARGE_PLANE:
        return "first"
    whole_chunks = channels * value.itemsize % _CHUNK_BYTES == 0
    return "last" if 1 < prod(sizes) <= _MOST_SMALL_PLANE and whole_chunks else None
