"""A rewritten graph for a compiler, in which each region is an operator.

That is `cupy_fused::forward`, which has gradients and can be saved. Our own backend prefers
`cupy_fused::launch`, which has none and cannot, but queues a whole series.
"""

import ast
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import register_flop_formula

from .._operator import FLOP_FORMULAS, define, forward, forward_shapes
from .._recipe import Recipe
from .._record import Summary
from .gathering import add_pending, gather, is_direct
from .launcher import launcher_of, present_habits
from .outline import Join, Outline
from .region import Form, Region, inputs_of
from .rewriting import find_regions, replace_regions
from .values import added, value_of
from .warming import Warmer


def with_operators(
    captured: fx.GraphModule, inputs: list[Any], launches: bool = False
) -> tuple[Summary, Warmer]:
    """Changes the graph in place. Pointwise work that no layer carries is left to the compiler."""
    rewriting = find_regions(captured.graph, inputs, applies=False, gathers=launches)
    warmer = Warmer(captured.graph)

    def emit(recipe: Recipe, region: Region) -> fx.Node:
        # To a compiler, `launch` writes nothing.
        if launches and not recipe.statistics and is_direct(recipe, region):
            return add_pending(recipe, region, rewriting.effects)
        result = _add_forward(recipe, region.result)
        warmer.add(Form.of(recipe), inputs_of(recipe), result)
        return result

    replace_regions(rewriting, emit, fixes_numbers=True)
    gather(rewriting.effects, lambda a, given: (launch, (_text(a, given), given)), warmer)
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


def _text(outline: Outline, given: list[fx.Node]) -> str:
    """Series with equal texts share what they have prepared, so it holds all that is fixed."""
    values = list(map(value_of, given))
    fixed = [(*a.shape, *a.stride()) for i, a in enumerate(values) if i not in outline.varying]
    types = [str(each.dtype) for each in values]
    forms = [(type(each) is Join, *each) for each in outline.forms]
    return repr((forms, *outline[1:], (types, fixed)))


def _outline(text: str) -> Outline:
    forms, *others, _ = ast.literal_eval(text)
    return Outline(tuple((Join if joins else Form)(*each) for joins, *each in forms), *others)


@lru_cache(maxsize=4096)
def _launcher(text: str) -> Callable[..., list[Tensor]]:
    return launcher_of(_outline(text))


def _launch(text: str, given: list[Tensor]) -> list[Tensor]:
    return _launcher(text)(present_habits(), *given)


def _launch_shape(text: str, given: list[Tensor]) -> list[Tensor]:
    return _outline(text).run(given, _shaped, Join.allocate)


def _launch_flops(text: str, given: list[Tensor], **_: Any) -> int:
    counts = []

    def count(form: Form, inputs: list[Tensor]) -> Tensor:
        counts.append(FLOP_FORMULAS[forward](*_as_forward(form, inputs)))
        return _shaped(form, inputs)

    _outline(text).run(given, count, Join.allocate)
    return sum(counts)


def _shaped(form: Form, inputs: list[Tensor]) -> Tensor:
    return forward_shapes(*_as_forward(form, inputs), [], None)[0]


def _as_forward(form: Form, inputs: list[Tensor]) -> tuple[str, list[Tensor]]:
    return repr(("region", form.tree)), [inputs[place] for place in form.arrays]


launch = define("launch", _launch, _launch_shape)
for _op, _formula in (FLOP_FORMULAS | {launch: _launch_flops}).items():
    register_flop_formula(_op.overloadpacket, get_raw=True)(_formula)
