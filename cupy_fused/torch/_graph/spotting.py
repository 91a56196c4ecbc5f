"""Decides which pools, reductions and the like are ours, and makes each a single node.

They are ours next to our layers, where they save a pass or keep a series whole. One that records
gradients is ours only where series are gathered.
"""

from collections.abc import Callable, Iterable, Iterator
from math import prod

import torch
from torch import Tensor, fx

from ... import steps
from .._strides import shaped_strides
from . import layers, patterns, pointwise
from .effects import Effects
from .joins import CATS, may_be_joined
from .partition import LEAST_APPLIED
from .patterns import Match
from .values import HALF_TYPES, added, hint, is_ordinary, name_of, value_of
from .views import erase_unused_sizes

Takes = Callable[[fx.Node], bool]


def spot_shapings(
    effects: Effects, takes: Takes, is_ours: Takes, alone: bool, gathers: bool
) -> Effects:
    """Changes the graph. Unless we are `alone`, a compiler fuses what we leave.

    `takes` says which layers may be ours, and `is_ours` which values lie where we compute.
    If the caller `gathers` series, a `cat` on a card may be in one.
    """
    ours = {node for node in effects.order if name_of(node) in layers.NAMES and takes(node)}
    matches = [
        a
        for a in _matches(effects, ours, is_ours)
        if not value_of(a.result).requires_grad or gathers
    ]
    passing = {*effects.permutations, *(node for each in matches for node in each.members)}

    def carries(source: fx.Node, user: fx.Node) -> bool:
        elementwise = _is_pointwise(user) and _shape(source) == _shape(user)
        joins = user.target in CATS and (alone or (gathers and may_be_joined(user)))
        copies = name_of(user) == "pad" or joins
        return elementwise or copies or user in passing

    def sources(node: fx.Node) -> list[fx.Node]:
        inputs = node.all_input_nodes
        return inputs[:1] if node in ours else [each for each in inputs if carries(each, node)]

    near = _reached(effects.order, ours, lambda a: (b for b in a.users if carries(a, b)))
    if alone:
        near |= _reached(reversed(effects.order), filter(layers.is_convolution, ours), sources)
        near |= {each.place for each in matches if each.shaping.name in layers.NORMS}
        near |= {each.place for each in matches if _saves_a_pass(each)}
    results: dict[fx.Node, fx.Node] = {}
    for match in [a for a in matches if a.place in near and (alone or not _is_spread(a))]:
        results[match.result] = _collapse(match, [results.get(a, a) for a in match.inputs])
    return effects.renewed()


def _matches(effects: Effects, taken: set[fx.Node], is_ours: Takes) -> Iterator[Match]:
    """From the last, so that a norm wins over its mean. No two share a node."""
    found: list[Match] = []
    members: set[fx.Node] = set()
    for node in reversed(effects.order):
        if node in taken:
            match = patterns.layer_norm(node, effects)
        else:
            match = patterns.single_call(node) or patterns.rms_norm(node, effects)
            match = match and (patterns.flattened(match, effects) or match)
        if match and members.isdisjoint(match.members) and _fits(match) and is_ours(match.result):
            found.append(match)
            members.update(match.members)
    return reversed(found)


def _fits(match: Match) -> bool:
    x, result = value_of(match.inputs[0]), value_of(match.result)
    widened = torch.float32 if x.dtype in HALF_TYPES else x.dtype
    if not x.is_floating_point() or result.dtype not in (x.dtype, widened):
        return False
    # Layouts are chosen by the fake tensors, whose strides for some operators are not ATen's.
    shape, strides = _hinted(result)
    return shaped_strides(*_hinted(x), shape, match.shaping.format) == strides


def _hinted(value: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(map(hint, value.shape)), tuple(map(hint, value.stride()))


def _reached(
    order: Iterable[fx.Node],
    starts: Iterable[fx.Node],
    neighbours: Callable[[fx.Node], Iterable[fx.Node]],
) -> set[fx.Node]:
    reached = set(starts)
    for node in order:
        reached.update(neighbours(node) if node in reached else ())
    return reached


def _is_pointwise(node: fx.Node) -> bool:
    return pointwise.is_known(name_of(node)) or pointwise.is_cast(node)


def _shape(node: fx.Node) -> list[int]:
    value = value_of(node)
    return list(map(hint, value.shape)) if is_ordinary(value) else []


def _saves_a_pass(match: Match) -> bool:
    """Whether it reduces a large value that pointwise work makes for it alone."""
    x = match.inputs[0]
    if not isinstance(match.shaping.step, steps.Reduce) or len(x.users) > 1:
        return False
    is_large = prod(_shape(x)) >= LEAST_APPLIED
    entries = (each for each in x.all_input_nodes if _shape(each) == _shape(x))
    return is_large and pointwise.is_step(x) and any(pointwise.function_of(a, [x]) for a in entries)


def _is_spread(match: Match) -> bool:
    """Whether it is broadcast again, as in a norm. A compiler does all of that in one kernel."""
    reached, waiting = {match.result}, [match.result]
    while waiting:
        users = {user for user in waiting.pop().users if _is_pointwise(user)} - reached
        reached |= users
        waiting += users
    return any(_shape(each) != _shape(match.result) for each in reached)


def _collapse(match: Match, inputs: list[fx.Node]) -> fx.Node:
    graph = match.place.graph
    with graph.inserting_before(match.place):
        node = added(match.place, match.shaping, *inputs, value=value_of(match.result))
    match.result.replace_all_uses_with(node)
    sizes = [a for each in match.members for a in each.all_input_nodes if a not in match.members]
    for each in reversed(match.members):
        graph.erase_node(each)
    erase_unused_sizes(sizes)
    return node
