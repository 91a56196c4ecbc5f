"""A rewritten graph for a compiler, in which each region is an operator.

That is `cupy_fused::forward`, which has gradients and can be saved. Our own backend prefers
`cupy_fused::launch`, which is neither, and takes the host a third of the time.
"""

import ast
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import fx

from .._operator import define, forward, forward_shapes
from .._recipe import Recipe
from .._record import Summary
from .launcher import direct_call, is_direct, present_habits, varying_of
from .region import Form, Region, inputs_of
from .rewriting import find_regions, replace_regions
from .values import added, value_of
from .warming import Warmer


def with_operators(
    captured: fx.GraphModule, inputs: list[Any], launches: bool = False
) -> tuple[Summary, Warmer]:
    """Changes the graph in place. Pointwise work that no layer carries is left to the compiler."""
    rewriting = find_regions(captured.graph, inputs, applies=False)
    warmer = Warmer(captured.graph)

    def emit(recipe: Recipe, region: Region) -> fx.Node:
        direct = launches and is_direct(recipe, region)
        result = (_add_launch if direct else _add_forward)(recipe, region.result)
        warmer.add(recipe, region, result)
        return result

    replace_regions(rewriting, emit, fixes_numbers=True, lays_out=launches)
    warmer.finish()
    captured.recompile()
    return rewriting.summary, warmer


def _add_forward(recipe: Recipe, last: fx.Node) -> fx.Node:
    arrays, statistics = ([a.node for a in each] for each in (recipe.arrays, recipe.statistics))
    values = [value_of(each) for each in (last, *statistics)]
    text = repr(("region", recipe.tree))
    call = added(last, forward, text, arrays, statistics, None, value=values)
    result, *updated = (
        added(last, operator.getitem, call, place, value=value)
        for place, value in enumerate(values)
    )
    for statistic, new in zip(statistics, updated, strict=True):
        added(last, torch.ops.aten.copy_.default, statistic, added(last, torch.detach, new))
    return result


def _add_launch(recipe: Recipe, last: fx.Node) -> fx.Node:
    """Regions with equal texts share what they have prepared, so it holds all that is fixed."""
    given = inputs_of(recipe)
    varying, values = varying_of(given), list(map(value_of, given))
    layouts = [(*a.shape, *a.stride()) for place, a in enumerate(values) if place not in varying]
    fixed = [str(each.dtype) for each in values], layouts
    text = repr((tuple(Form.of(recipe)), varying, values[0].device.index, fixed))
    return added(last, launch, text, given, value=value_of(last))


@lru_cache(maxsize=4096)
def _call_of(text: str) -> Callable[..., torch.Tensor]:
    form, varying, device, _ = ast.literal_eval(text)
    return direct_call(Form(*form), varying, device)


def _launch(text: str, given: list[torch.Tensor]) -> torch.Tensor:
    return _call_of(text)(present_habits(), *given)


def _launch_shape(text: str, given: list[torch.Tensor]) -> torch.Tensor:
    form = Form(*ast.literal_eval(text)[0])
    arrays = [given[place] for place in form.arrays]
    return forward_shapes(repr(("region", form.tree)), arrays, [], None)[0]


launch = define("launch", _launch, _launch_shape)
