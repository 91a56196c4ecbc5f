"""Calls that torch.compile or torch.export traces, as two `torch.library` operators."""

import ast
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from .. import _call, conv, norm
from .._checks import Checker
from .._runtime import Array
from .._signature import Signature
from ._autograd import Call, FusedGradients, all_gradients, autocast_type
from ._library import TORCH, type_name
from ._recipe import Recipe, decode

_DESCRIBERS: dict[str, _call.Describe] = {
    "convolve": conv._convolve,
    "row_norm": norm._row_norm,
    "group_norm": norm._group_norm,
    "channel_norm": norm._channel_norm,
}


def traced(describe: _call.Describe, x: Any, out: Any, arguments: Sequence[Any]) -> Any:
    recipe = Recipe(x, arguments)
    given = [*recipe.arrays, *recipe.statistics, *([] if out is None else [out])]
    if not all(isinstance(each, torch.Tensor) for each in given) or _repeats(recipe):
        return _untraced(describe, x, out, arguments)
    (name,) = [name for name, known in _DESCRIBERS.items() if known is describe]
    text = repr((name, recipe.tree))
    result, *updated = forward(text, recipe.arrays, recipe.statistics, autocast_type(x))
    if out is not None and (
        result.requires_grad or out.shape != result.shape or out.dtype != result.dtype
    ):
        return _untraced(describe, x, out, arguments)  # Which says what is wrong.
    for statistic, value in zip(recipe.statistics, updated, strict=True):
        statistic.copy_(value.detach())
    return result if out is None else out.copy_(result)


_untraced = torch.compiler.disable(_call.compute)


def _repeats(recipe: Recipe) -> bool:
    """Whether an updated statistic has another use, which would have to see the update."""
    every = [*recipe.arrays, *recipe.statistics]
    return any(sum([each is other for other in every]) > 1 for each in recipe.statistics)


@lru_cache(maxsize=1024)
def _read(text: str, autocast: torch.dtype | None) -> Call:
    name, tree = ast.literal_eval(text)
    return Call(_DESCRIBERS[name], tree, autocast)


@torch.library.custom_op("cupy_fused::forward", mutates_args=())
def forward(
    recipe: str,
    arrays: list[torch.Tensor],
    statistics: list[torch.Tensor],
    autocast: torch.dtype | None,
) -> list[torch.Tensor]:
    """The result, then the updated statistics: an operator that writes cannot have a gradient."""
    updated = [each.clone() for each in statistics]
    with torch.no_grad():
        return [_read(recipe, autocast).result(arrays, updated), *updated]


@torch.library.custom_op("cupy_fused::backward", mutates_args=())
def backward(
    recipe: str,
    arrays: list[torch.Tensor],
    upstream: torch.Tensor,
    wanted: list[int],
    autocast: torch.dtype | None,
) -> list[torch.Tensor]:
    return _read(recipe, autocast).gradients(arrays, upstream, wanted)


class _Shapes(Signature):
    """Of tensors that have no data, and whose sizes may be symbols."""

    def __init__(self) -> None:
        super().__init__(())

    def index_of(self, name: str, source: Any) -> int:
        shape, dtype = tuple(source.shape), type_name(source.dtype)
        strides = tuple(stride * source.element_size() for stride in source.stride())
        self.arrays.append(Array(source, TORCH, 0, shape, strides, dtype, source.device.index))
        return len(self.arrays) - 1


@forward.register_fake
def _forward_shapes(
    recipe: str,
    arrays: list[torch.Tensor],
    statistics: list[torch.Tensor],
    autocast: torch.dtype | None,
) -> list[torch.Tensor]:
    call, x = _read(recipe, autocast), arrays[0]
    with call.in_autocast(x):
        checker = Checker(_Shapes(), x, merges_views=False)
        call.describe(checker, *decode(call.tree, arrays))
        shape, strides, dtype, _ = checker.result_layout()
    result = x.new_empty_strided(shape, strides, dtype=getattr(torch, dtype))
    return [result, *map(torch.empty_like, statistics)]


@backward.register_fake
def _backward_shapes(
    recipe: str,
    arrays: list[torch.Tensor],
    upstream: torch.Tensor,
    wanted: list[int],
    autocast: torch.dtype | None,
) -> list[torch.Tensor]:
    return [torch.empty_like(arrays[index]) for index in wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    ctx.recipe, arrays, _, ctx.autocast = inputs
    ctx.save_for_backward(*arrays)
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, upstreams: list[torch.Tensor]) -> tuple[Any, ...]:
    arrays, upstream = list(ctx.saved_tensors), upstreams[0]
    gradients = all_gradients(
        _read(ctx.recipe, ctx.autocast).tree,
        arrays,
        ctx.needs_input_grad[1],
        upstream,
        lambda wanted: backward(ctx.recipe, arrays, upstream, wanted, ctx.autocast),
    )
    return None, gradients, [None] * (len(upstreams) - 1), None


forward.register_autograd(_differentiate, setup_context=_save)
backward.register_autograd(FusedGradients.backward)
