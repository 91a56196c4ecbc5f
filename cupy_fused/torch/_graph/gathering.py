"""Gathers regions that follow each other into series, which the host queues at once.

A series holds its inputs and its results throughout. So it is only as long as lets it stay within
the memory that the graph needs at some other place anyway.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from math import prod
from operator import getitem

import torch
from torch import fx

from .._recipe import Recipe
from .launcher import Outline
from .region import Form, Region, inputs_of
from .values import added, hint, is_on_a_card, value_of

# This bounds the search.
_MOST_REGIONS = 128

# Even the smallest graph may take this much more.
_SPARE_BYTES = 1 << 20

Emit = Callable[[Outline, list[fx.Node]], tuple[Callable[..., object], tuple[object, ...]]]
"""Gives the target and the arguments of a series' node."""


def is_direct(recipe: Recipe, region: Region) -> bool:
    """Whether it can be in a series."""
    value = value_of(region.result)
    all_tensors = all(torch.is_tensor(value_of(each)) for each in inputs_of(recipe))
    plain = all_tensors and not value.requires_grad and not recipe.statistics
    return plain and is_on_a_card(value)


def add_pending(recipe: Recipe, region: Region) -> fx.Node:
    """The node of a region until it is gathered. Its arguments are its inputs."""
    last = region.result
    node = added(last, _pending, *inputs_of(recipe), value=value_of(last))
    node.meta |= {"form": Form.of(recipe), "staged_bytes": sum(map(_bytes_of, region.staged))}
    return node


def _pending(*_: object) -> None: ...


def gather(graph: fx.Graph, emit: Emit) -> list[fx.Node]:
    """Replaces the pending nodes, and returns those of the series."""
    forms = {node: node.meta.pop("form") for node in graph.nodes if node.target is _pending}
    order = [node for node in graph.nodes if node.op != "placeholder"]
    memory = _Memory(order, forms)
    runs = groupby(order, lambda node: node in forms and value_of(node).device)
    found = [each for device, run in runs if device for each in memory.cut(list(run))]
    return [_replace(members, forms, emit) for members in found]


class _Memory:
    """That of the regions' inputs and results, at the sizes of the call that is captured."""

    def __init__(self, order: Sequence[fx.Node], regions: Mapping[fx.Node, Form]) -> None:
        self.places = {node: place for place, node in enumerate(order)}
        values = {each for node in regions for each in (node, *node.all_input_nodes)} & {*order}
        self.sizes = {node: _bytes_of(node) for node in values}
        weights = {node: form.weight(node.args) for node, form in regions.items()}
        self.own = {
            node: node.meta["staged_bytes"] + (_bytes_of(weight) if weight else 0)
            for node, weight in weights.items()
        }
        """What a region is sure to need while it runs: packed weights, and values in between."""
        # The work before a layer may take a pass of its own.
        self.scratches = {
            node: self.own[node] + _bytes_of(node.all_input_nodes[0]) * form.has_pre
            for node, form in regions.items()
        }
        self.ends = {a: max(map(self.places.__getitem__, (a, *a.users))) for a in values}
        changes = [0] * (len(order) + 1)
        for node, size in self.sizes.items():
            changes[self.places[node]] += size
            changes[self.ends[node] + 1] -= size
        self.held = list(accumulate(changes))

    def cut(self, run: list[fx.Node]) -> Iterator[list[fx.Node]]:
        peaks = (self.held[self.places[node]] + size for node, size in self.own.items())
        most = max(*self.held, *peaks) + _SPARE_BYTES
        while run:
            lengths = range(min(len(run), _MOST_REGIONS), 1, -1)
            length = next((each for each in lengths if self._needed(run[:each]) <= most), 1)
            yield run[:length]
            run = run[length:]

    def _needed(self, members: list[fx.Node]) -> int:
        start, end = self.places[members[0]], self.places[members[-1]]
        throughout = self.held[start] - self.sizes[members[0]]
        changes = [0] * (len(members) + 1)
        for at, node in enumerate(members):
            changes[at] += self.scratches[node]
            changes[at + 1] -= self.scratches[node]
            if self.ends[node] > end:
                throughout += self.sizes[node]
            else:
                changes[at] += self.sizes[node]
                changes[self.ends[node] + 1 - start] -= self.sizes[node]
        return throughout + max(accumulate(changes))


def _bytes_of(node: fx.Node) -> int:
    return prod(map(hint, value_of(node).shape)) * value_of(node).itemsize


def _replace(members: list[fx.Node], forms: Mapping[fx.Node, Form], emit: Emit) -> fx.Node:
    used = dict.fromkeys(each for node in members for each in node.all_input_nodes)
    given = [each for each in used if each not in members]
    indices = {node: index for index, node in enumerate((*given, *members))}
    leaving = [node for node in members if any(user not in members for user in node.users)]
    outline = Outline(
        tuple(forms[node] for node in members),
        tuple(tuple(indices[each] for each in node.all_input_nodes) for node in members),
        tuple(map(members.index, leaving)),
        tuple(index for index, node in enumerate(given) if not _is_fixed(node)),
        value_of(members[0]).device.index,
    )
    last = members[-1]
    target, arguments = emit(outline, given)
    with last.graph.inserting_before(last):
        series = added(last, target, *arguments, value=list(map(value_of, leaving)))
        for place, node in enumerate(leaving):
            node.replace_all_uses_with(added(node, getitem, series, place, value=value_of(node)))
    for node in reversed(members):
        last.graph.erase_node(node)
    return series


def _is_fixed(node: fx.Node) -> bool:
    """Whether Dynamo admits only one shape and one set of strides for it."""
    sizes = *value_of(node).shape, *value_of(node).stride()
    return node.op == "placeholder" and all(isinstance(size, int) for size in sizes)
