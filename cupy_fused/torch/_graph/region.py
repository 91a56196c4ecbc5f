"""A part of a graph that is one call of ours."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ...steps import Add
from .._autograd import Call
from .._describers import describe_region
from .._library import type_name
from .._recipe import Recipe, decode
from . import layers, pointwise, shaping
from .pointwise import Input
from .values import inputs_values, layout_of, name_of, value_of


@dataclass
class Region:
    """In the graph's order: `pre`, `lead`, `layer`, `post` and `trail`.

    One value enters, and one leaves.
    """

    x: fx.Node
    layer: fx.Node | None
    """None if it has only steps."""
    pre: list[fx.Node] = field(default_factory=list)
    lead: list[fx.Node] = field(default_factory=list)
    """The padding and the casts of a convolution's input."""
    post: list[fx.Node] = field(default_factory=list)
    trail: list[fx.Node] = field(default_factory=list)
    """The cast that rounds its result for the next convolution."""

    @property
    def members(self) -> list[fx.Node]:
        return [
            *self.pre,
            *self.lead,
            *([self.layer] if self.layer else []),
            *self.post,
            *self.trail,
        ]

    @property
    def result(self) -> fx.Node:
        return self.members[-1]

    @property
    def shapings(self) -> list[fx.Node]:
        return list(filter(shaping.is_step, self.post))

    @property
    def staged(self) -> list[fx.Node]:
        """The members whose values may wait in memory for a step that changes their shape."""
        return [a for a, following in pairwise(self.members) if shaping.is_step(following)]

    def recipe(self, fixes_numbers: bool, layout: str | None) -> Recipe:
        """Its arrays are `Input`s. So are settings that vary, unless Dynamo is to guard on them."""

        def convert(node: fx.Node, uncasts: bool = False) -> Any:
            value = value_of(node)
            if not isinstance(value, torch.Tensor):
                return guard_scalar(value) if fixes_numbers else Input(node)
            return Input(uncast(node) if uncasts else node)

        if self.layer is None:
            arguments: tuple[Any, ...] = ("apply",)
        elif layers.is_convolution(self.layer):
            pad = next((each for each in self.lead if not pointwise.is_cast(each)), None)
            arguments = layers.convolution_arguments(
                self.layer, pad, partial(convert, uncasts=True)
            )
        else:
            arguments = layers.norm_arguments(self.layer, convert)
        middle = self.layer or self.x
        pre, term = steps_of(self.x, self.pre, convert), self._last_term()
        post = steps_of(middle, self.post[:-1] if term else self.post, convert) or []
        post += [Add(Input(term))] if term else []
        types = [type_name(value_of(each).dtype) for each in (middle, self.result)]
        formats = [each.target.format for each in self.shapings]  # type: ignore[union-attr]
        x: Any = Input(self.x)
        return Recipe(x, (pre, post, [*types, layout, *formats], *arguments))

    def _last_term(self) -> fx.Node | None:
        """What a recorded call adds at its end. As an `Add`, its gradient takes no kernel."""
        *others, last = self.members
        if not self.post or not others or name_of(last) != "add" or last.kwargs:
            return None
        terms = [each for each in last.all_input_nodes if each is not others[-1]]
        if len(last.all_input_nodes) != 2 or len(terms) != 1 or terms[0] in others:
            return None
        forms = {(each.dtype, layout_of(each)) for each in (*inputs_values(last), value_of(last))}
        alike = len(forms) == 1 and layout_of(value_of(last)) is not None
        return terms[0] if alike and value_of(last).requires_grad else None


class Form(NamedTuple):
    """A region without its graph: how to make its call from the values of its inputs."""

    tree: Any
    arrays: tuple[int, ...]
    statistics: tuple[int, ...]

    @classmethod
    def of(cls, recipe: Recipe) -> "Form":
        places = {node: place for place, node in enumerate(inputs_of(recipe))}
        arrays = tuple(places[each.node] for each in recipe.arrays)
        return cls(recipe.tree, arrays, tuple(places[each.node] for each in recipe.statistics))

    @classmethod
    def adding(cls, dtype: str, terms: int) -> "Form":
        """With one term it copies."""
        x: Any = object()
        post = [Add(object()) for _ in range(1, terms)]
        recipe = Recipe(x, ([], post, [dtype, dtype, "first"], "apply"))
        return cls(recipe.tree, tuple(range(terms)), ())

    @property
    def call(self) -> Call:
        return Call(describe_region, self.tree, None)

    @property
    def result_type(self) -> str:
        return str(self.tree[3][2])

    @property
    def has_pre(self) -> bool:
        return len(self.tree[1]) > 1

    def weight(self, given: Sequence[Any]) -> Any:
        """None unless it convolves."""
        _, _, _, kind, *arguments = self.arguments(given)
        return arguments[1] if kind == "convolve" else None

    def arguments(self, given: Sequence[Any]) -> list[Any]:
        """Those of `describe_region`. `given` is in the order of `inputs_of`."""
        arrays, statistics = ([given[i] for i in each] for each in (self.arrays, self.statistics))
        return decode(self.tree, arrays, statistics)


def inputs_of(recipe: Recipe) -> list[fx.Node]:
    """Each once, starting with `x`."""
    return list(dict.fromkeys(each.node for each in (*recipe.arrays, *recipe.statistics)))


def uncast(node: fx.Node) -> fx.Node:
    """A convolution rounds its own operands."""
    return node.args[0] if is_rounding(node) else node  # type: ignore[return-value]


def is_rounding(node: fx.Node) -> bool:
    """Whether it is a cast between types that float32 holds."""
    if not pointwise.is_cast(node):
        return False
    types = value_of(node).dtype, value_of(node.args[0]).dtype
    return all(each.is_floating_point and each != torch.float64 for each in types)


def steps_of(
    entry: fx.Node, nodes: Sequence[fx.Node], convert: layers.Convert = Input
) -> list[Any] | None:
    """None unless the nodes, which are in order, are steps from `entry` to the last of them."""
    steps: list[Any] = []
    run: list[fx.Node] = []
    finished: set[fx.Node] = set()
    for node in (*nodes, None):
        if node is not None and not finished.isdisjoint(node.all_input_nodes):
            return None
        if node is not None and not layers.is_step(node) and not shaping.is_step(node):
            run.append(node)
            continue
        function = pointwise.function_of(entry, run)
        if function is None or (node and node.args[0] is not (entry, *run)[-1]):
            return None
        steps += function
        if node is not None:
            step_of = shaping.step_of if shaping.is_step(node) else layers.norm_step
            steps.append(step_of(node, convert))
            finished.update((entry, *run))
            entry, run = node, []
    return steps
