"""A rewritten graph for a compiler: each region is the operator `cupy_fused::forward`."""

import operator
from typing import Any

import torch
from torch import fx

from .._operator import forward
from .._recipe import Recipe
from .._record import Summary
from .region import Region
from .rewriting import added, find_regions, replace_regions
from .values import value_of
from .warming import Warmer


def with_operators(captured: fx.GraphModule, inputs: list[Any]) -> tuple[Summary, Warmer]:
    """Changes the graph in place. Pointwise work that no layer carries is left to the compiler."""
    rewriting = find_regions(captured.graph, inputs, applies=False)
    warmer = Warmer(captured.graph)

    def emit(recipe: Recipe, region: Region) -> fx.Node:
        last, text = region.result, repr(("region", recipe.tree))
        arrays, statistics = ([a.node for a in each] for each in (recipe.arrays, recipe.statistics))
        values = [value_of(each) for each in (last, *statistics)]
        call = added(last, forward, text, arrays, statistics, None, value=values)
        result, *updated = (
            added(last, operator.getitem, call, place, value=value)
            for place, value in enumerate(values)
        )
        for statistic, new in zip(statistics, updated, strict=True):
            added(last, torch.ops.aten.copy_.default, statistic, added(last, torch.detach, new))
        warmer.add(recipe, region, result)
        return result

    replace_regions(rewriting, True, emit)
    warmer.finish()
    captured.recompile()
    return rewriting.summary, warmer
