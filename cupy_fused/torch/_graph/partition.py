"""Decides which nodes share a region.

A node joins the layer before it if it can, and else the one after. Of two layers before it, as for
a sum, it joins the later, so that no value lives longer than in the plain graph.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from heapq import heappop, heappush
from math import prod

from torch import fx

from . import layers, pointwise, shaping
from .effects import Effects
from .region import Region, is_rounding, steps_of
from .values import hint, is_ordinary, name_of, value_of

# On either side of a layer. This bounds the search, and what follows starts a new region.
_MOST_NODES = 48

# Below this many elements a pass takes less time than its launch, and is not worth a kernel.
LEAST_APPLIED = 2**18

# At 14 x 14 and a batch of 64, ResNet's layers take up to twice as long with a group norm as apart.
_SMALL_PLANE = 512
_MANY_SAMPLES = 8


def partition(
    effects: Effects, takes: Callable[[fx.Node], bool], applies: bool = False
) -> list[Region]:
    """`takes` says which layers may be ours. With `applies`, pointwise work alone is too."""
    cutter = _Cutter(effects, takes)
    found = [node for node in effects.order if name_of(node) in layers.NAMES and takes(node)]
    regions = cutter.grown([cutter.around(a) for a in reversed(found) if _stands_alone(a)])
    for node in found:
        regions += [] if node in cutter.taken else cutter.grown([cutter.around(node)])
    return _rounding_early(regions) + list(cutter.without_layers(applies))


def _rounding_early(regions: list[Region]) -> list[Region]:
    """Under autocast, a norm's float32 result is stored in the half type that is read."""
    makers = {region.result: region for region in regions}
    for region in regions:
        maker, cast = makers.get(region.x), region.members[0]
        if (
            maker is None
            or len(region.x.users) > 1
            or cast not in region.lead
            or not is_rounding(cast)
        ):
            continue
        if value_of(cast).itemsize < value_of(region.x).itemsize and _may_round(maker, cast):
            maker.trail, region.x, region.lead = [cast], cast, region.lead[1:]
    return regions


def _may_round(region: Region, cast: fx.Node) -> bool:
    """Values that wait within it take its result's type, which must cost them no digits."""
    assert region.layer is not None
    if layers.is_convolution(region.layer):
        return value_of(region.layer).dtype == value_of(cast).dtype and not region.shapings
    steps = *region.pre, *region.post
    return not region.shapings and not any(name_of(each) in layers.NAMES for each in steps)


class _Cutter:
    def __init__(self, effects: Effects, takes: Callable[[fx.Node], bool]) -> None:
        self.effects, self.takes = effects, takes
        self.taken: set[fx.Node] = set()

    def around(self, layer: fx.Node) -> Region:
        region = Region(layer.all_input_nodes[0], layer)
        while layers.is_convolution(layer) and len((node := region.x).users) == 1:
            rounds = list(map(is_rounding, region.lead))
            pads = all(rounds) and layers.takes_padding(layer, node)
            if node in layer.args[1:] or not (pads or (is_rounding(node) and not any(rounds))):
                break
            wider = replace(region, x=node.all_input_nodes[0], lead=[node, *region.lead])
            if not self._may_be(wider):
                break
            region = wider
        return region

    def grown(self, regions: list[Region]) -> list[Region]:
        self.taken.update(node for region in regions for node in region.members)
        for grow in (self._forwards, self._backwards):
            for place, region in enumerate(regions):
                regions[place] = grow(region)
                self.taken.update(regions[place].members)
        return regions

    def without_layers(self, applies: bool) -> Iterator[Region]:
        for node in self.effects.order:
            if node in self.taken or not (pointwise.is_step(node) or shaping.is_step(node)):
                continue
            is_large = applies and prod(map(hint, value_of(node).shape)) >= LEAST_APPLIED
            if not is_large and not any(map(shaping.is_step, (node, *node.users))):
                continue
            entries = filter(_may_enter, node.all_input_nodes)
            found = [self._forwards(Region(x, None), first=node) for x in entries]
            best = max(found, key=lambda region: len(region.post), default=None)
            saves_a_pass = is_large and best and len(best.post) > 1 and steps_of(best.x, best.post)
            if best and (best.shapings or saves_a_pass):
                self.taken.update(best.post)
                yield best

    def _forwards(self, region: Region, first: fx.Node | None = None) -> Region:
        """Takes users in their order, and keeps as many as leave only one value in use."""
        start = region.layer or region.x
        places = self.effects.places
        post: list[fx.Node] = []
        waiting = sorted(places[each] for each in ([first] if first else start.users))
        inside = [] if first else [start]
        best = region
        while waiting and len(post) < _MOST_NODES:
            node = self.effects.order[heappop(waiting)]
            if node in post:
                continue
            if not self._may_join(node, region) or steps_of(start, [*post, node]) is None:
                break
            post.append(node)
            closed = all(user in post for each in inside for user in each.users)
            if closed and value_of(node).dtype.is_floating_point:
                wider = replace(region, post=post[:])
                if not self._may_be(wider):
                    break
                best = wider
            inside.append(node)
            for user in node.users:
                heappush(waiting, places[user])
        return best

    def _backwards(self, region: Region) -> Region:
        """Tries each earlier value as the input, and keeps the one that takes the most."""
        first = region.members[0]
        if set(region.x.users) != {first} or region.x in first.args[1:]:
            return region
        best, ancestors = region, self._ancestors(region)
        for entry in dict.fromkeys(each for node in ancestors for each in node.all_input_nodes):
            pre: list[fx.Node] = []
            for node in ancestors:
                if any(each is entry or each in pre for each in node.all_input_nodes):
                    pre.append(node)
            if len(pre) <= len(best.pre) or not _may_enter(entry):
                continue
            closed = all(user in pre for each in pre[:-1] for user in each.users)
            wider = replace(region, x=entry, pre=pre)
            if closed and steps_of(entry, pre) is not None and self._may_be(wider):
                best = wider
        return best

    def _ancestors(self, region: Region) -> list[fx.Node]:
        """In order, those of its input that are used by nothing else."""
        found, waiting = [region.members[0]], [region.x]
        while waiting and len(found) <= _MOST_NODES:
            node = max(waiting, key=self.effects.places.__getitem__)
            waiting = [each for each in waiting if each is not node]
            joins = self._may_join(node, region) and not shaping.is_step(node)
            if joins and all(user in found for user in node.users):
                found.append(node)
                waiting += node.all_input_nodes
        return found[:0:-1]

    def _may_join(self, node: fx.Node, region: Region) -> bool:
        if node in self.taken:
            return False
        # Without a batch, a norm or PReLU takes another axis for the channels than our call does.
        batched = region.layer is None or layers.is_batched(region.layer)
        if shaping.is_step(node):
            return batched
        if layers.is_step(node):
            return batched and region.layer is not None and self.takes(node)
        return pointwise.is_step(node) and (batched or name_of(node) != "prelu")

    def _may_be(self, region: Region) -> bool:
        fits = is_ordinary(value_of(region.x)) and _has_all_gradients(region.members)
        # Its backward pass would compute the value before such a step again.
        fits = fits and not (region.staged and value_of(region.result).requires_grad)
        return fits and self.effects.may_gather(region.members)


def _has_all_gradients(members: Sequence[fx.Node]) -> bool:
    """What only decides a condition gets None from autograd, and would get zeros from us."""
    reached = {members[-1]}
    for node in reversed(members):
        if node in reached and value_of(node).dtype.is_floating_point:
            reached.update(node.all_input_nodes)
    unreached = {each for node in members for each in node.all_input_nodes} - reached
    return not any(getattr(value_of(each), "requires_grad", False) for each in unreached)


def _stands_alone(layer: fx.Node) -> bool:
    """Whether it is no step of another layer.

    Beside statistics for each sample, a convolution cannot fill its tiles with several.
    """
    if not layers.is_step(layer):
        return True
    if name_of(layer) not in layers.PER_SAMPLE:
        return False
    samples, _, *sizes = map(hint, value_of(layer).shape)
    return samples >= _MANY_SAMPLES and prod(sizes) <= _SMALL_PLANE


def _may_enter(node: fx.Node) -> bool:
    value = value_of(node)
    return is_ordinary(value) and value.dtype.is_floating_point
