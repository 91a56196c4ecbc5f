"""A rewritten graph for a compiler, in which each region is an operator.

That is `cupy_fused::forward`, which has gradients and can be saved. Our own backend prefers
`cupy_fused::launch` and `cupy_fused::train`, which cannot be saved, but queue a whole series.
"""

import ast
import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import register_flop_formula

from ..._problem.kept import Kept
from ..._problem.layout import is_channels_last
from .._operator import FLOP_FORMULAS, define, forward, forward_shapes
from .._recipe import Recipe
from .._record import Summary
from . import private
from .arranging import Dense
from .course import Course, Needs
from .gathering import add_pending, gather, is_direct
from .launcher import launcher_of, present_habits
from .outline import Join, Outline
from .region import Form, Region, inputs_of
from .rewriting import find_regions, replace_regions
from .training import Trainer, or_refusal
from .values import added, value_of
from .warming import Warmer


def with_operators(
    captured: fx.GraphModule, inputs: list[Any], launches: bool = False
) -> tuple[Summary, Warmer]:
    """Changes the graph in place. Pointwise work that no layer carries is left to the compiler."""
    rewriting = find_regions(captured.graph, inputs, applies=False, gathers=launches)
    warmer = Warmer(captured.graph, keeps=False)

    def emit(recipe: Recipe, region: Region) -> fx.Node:
        # To a compiler, `launch` writes nothing.
        is_pure = not recipe.statistics or value_of(region.result).requires_grad
        if launches and is_pure and is_direct(recipe, region):
            return add_pending(recipe, region, rewriting.effects)
        result = _add_forward(recipe, region.result)
        warmer.add(Form.of(recipe), inputs_of(recipe), result)
        return result

    replace_regions(rewriting, emit, fixes_numbers=True)
    for node in gather(rewriting.effects, _series_call, warmer):
        if node.target is train:
            _add_updates(node, _trainer(node.args[0]).updated)  # type: ignore[arg-type]
    warmer.finish()
    captured.recompile()
    return rewriting.summary, warmer


def _add_forward(recipe: Recipe, last: fx.Node) -> fx.Node:
    arrays, statistics = ([a.node for a in each] for each in (recipe.arrays, recipe.statistics))
    values = [value_of(each) for each in (last, *statistics)]
    text = repr(("region", recipe.tree))
    call = added(last, forward, text, arrays, statistics, None, value=values)
    _copy_back(call, statistics)
    return added(last, operator.getitem, call, 0, value=values[0])


def _add_updates(series: fx.Node, updated: list[int]) -> None:
    given: Any = series.args[1]
    with series.graph.inserting_before(series.next):
        _copy_back(series, [given[index] for index in updated])


def _copy_back(call: fx.Node, statistics: list[fx.Node]) -> None:
    """Their new values follow the call's result."""
    for place, statistic in enumerate(statistics, 1):
        new = added(call, operator.getitem, call, place, value=value_of(statistic))
        added(call, torch.ops.aten.copy_.default, statistic, added(call, torch.detach, new))


def _series_call(work: Outline | Course, given: list[fx.Node]) -> tuple[Any, tuple[Any, ...]]:
    if isinstance(work, Outline):
        return launch, (_text(work, given), given)
    needs = [([tuple(each) for each in kept], *others) for kept, *others in work.needs]
    return train, (repr((_text(work.outline, given), needs, *work[2:])), given)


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


@lru_cache(maxsize=4096)
def _trainer(text: str) -> Trainer:
    outline, listed, *others = ast.literal_eval(text)
    needs = tuple(Needs(tuple(map(Kept._make, kept)), *rest) for kept, *rest in listed)
    return Trainer(Course(_outline(outline), needs, *others))


def _train(text: str, given: list[Tensor]) -> list[Tensor]:
    """The result, the updated statistics, and all else that leaves the forward pass."""
    trainer, own = _trainer(text), [*given]
    updated = private.copies_of([given[index] for index in trainer.updated])
    for index, each in zip(trainer.updated, updated, strict=True):
        own[index] = each
    result, *others = or_refusal(trainer.forward(present_habits(), own))
    return [result, *updated, *others]


def _train_shapes(text: str, given: list[Tensor]) -> list[Tensor]:
    trainer, values, made = _trainer(text), [*given], []
    course = trainer.course

    def member(form: Form, inputs: list[Tensor]) -> Tensor:
        result = _shaped(form, inputs)
        for kept in course.needs[len(values) - course.first].made:
            like = result if kept.follows_result else inputs[0]
            layout = kept.layout(tuple(like.shape), is_channels_last(like.shape, like.stride()))
            shape, strides, dtype = Dense.of(layout)
            made.append(like.new_empty_strided(shape, strides, dtype=dtype))
        values.append(result)
        return result

    course.outline.run(given, member, Join.allocate)
    updated = (torch.empty_like(given[index]) for index in trainer.updated)
    return [values[-1], *updated, *(values[index] for index in course.inner), *made]


def _rewind(text: str, tensors: list[Tensor]) -> list[Tensor]:
    return _trainer(text).rewind([*tensors])


def _rewind_shapes(text: str, tensors: list[Tensor]) -> list[Tensor]:
    course = _trainer(text).course
    by_index = dict(zip(course.read, tensors, strict=False))
    return [torch.empty_like(by_index[index]) for index in course.computed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.text, given = inputs
    trainer = _trainer(ctx.text)
    ctx.save_for_backward(*trainer.saved(given, [output[0], *output[1 + len(trainer.updated) :]]))
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, upstreams: list[Tensor]) -> tuple[Any, ...]:
    run = partial(rewind, ctx.text)
    return None, _trainer(ctx.text).gradients(ctx.saved_tensors, upstreams[0], run)


train = define("train", _train, _train_shapes, _differentiate, _save)
rewind = define("rewind", _rewind, _rewind_shapes)
launch = define("launch", _launch, _launch_shape)
for _op, _formula in (FLOP_FORMULAS | {launch: _launch_flops}).items():
    register_flop_formula(_op.overloadpacket, get_raw=True)(_formula)
