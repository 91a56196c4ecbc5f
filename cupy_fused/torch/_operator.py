"""Calls that torch.compile or torch.export traces, as two `torch.library` operators."""

import ast
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch

from .._call import entry
from .._call.checks import Checker
from .._call.numbers import with_plain_numbers
from .._call.signature import Signature
from .._call.tracing import has_functions, with_traced_functions
from .._problem.layout import FLOAT_TYPES
from .._problem.operations import Convolution
from .._runtime import Array
from ._autograd import Call, FusedGradients, all_gradients, autocast_type, lasting
from ._compat import disable_dynamo, register_fake, teach_counters
from ._compiled_functions import around_functions
from ._describers import DESCRIBERS, FILTERS
from ._library import TORCH, type_name
from ._recipe import Recipe, decode, last_term, read_statistics, weight_index
from ._tensors import is_transformed, is_wrapped, refuse_transform


def traced(describe: entry.Describe, x: Any, out: Any, arguments: Sequence[Any]) -> Any:
    if has_functions(arguments) and torch.compiler.is_dynamo_compiling():
        if not isinstance(x, torch.Tensor) or _rounds_last(describe, x, arguments):
            return _untraced(describe, (x, out, *arguments))
        return around_functions(describe, x, out, *arguments)
    arguments = with_traced_functions(arguments)
    if is_transformed():  # The operator would lose tangents without a word.
        return _untraced(describe, (x, out, *arguments))
    if not torch.compiler.is_dynamo_compiling():
        teach_counters(FLOP_FORMULAS)
    recipe = Recipe(x, arguments)
    given = [*recipe.arrays, *recipe.statistics, *([] if out is None else [out])]
    all_tensors = all(isinstance(each, torch.Tensor) for each in given)
    if recipe.hides_numbers or not all_tensors:
        plain = _untraced_numbers(arguments)
        if plain is not None:
            return traced(describe, x, out, plain)
    if not all_tensors or _repeats(recipe):
        _refuse_if_captured(x, out, all_tensors)
        return _untraced(describe, (x, out, *arguments))
    (name,) = [name for name, known in DESCRIBERS.items() if known is describe]
    text = repr((name, recipe.tree))
    result, *updated = forward(text, recipe.arrays, recipe.statistics, autocast_type(x))
    if out is not None and (
        result.requires_grad or out.shape != result.shape or out.dtype != result.dtype
    ):
        return _untraced(describe, (x, out, *arguments))  # Which says what is wrong.
    for statistic, value in zip(recipe.statistics, updated, strict=True):
        statistic.copy_(value.detach())
    return result if out is None else out.copy_(result)


_untraced = disable_dynamo(entry.compute)


@disable_dynamo
def _untraced_numbers(arguments: Sequence[Any]) -> Any:
    """None if the arguments have only plain numbers already."""
    plain = with_plain_numbers(arguments)
    return None if plain is arguments else plain


@disable_dynamo
def _refuse_if_captured(x: Any, out: Any, all_tensors: bool) -> None:
    """Unlike Dynamo, these tracers cannot leave a call out, and would keep its empty result."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # It brings SymPy.

    makes_tensor = isinstance(x, torch.Tensor) or isinstance(out, torch.Tensor)
    if makes_tensor and (torch.jit.is_tracing() or get_proxy_mode()):
        cause = (
            "a running statistic that is used twice" if all_tensors else "other libraries' arrays"
        )
        raise TypeError(
            f"torch.jit.trace, make_fx and torch.export cannot record a call with {cause}; "
            "pass separate tensors"
        )


def _rounds_last(describe: entry.Describe, x: torch.Tensor, arguments: Sequence[Any]) -> bool:
    """Whether it is a filter whose values are not of its result's type until its steps are done."""
    if describe not in FILTERS.values():
        return False
    output = arguments[2]
    return not x.is_floating_point() or (output is not None and output[0] not in FLOAT_TYPES)


def _repeats(recipe: Recipe) -> bool:
    """Whether an updated statistic has another use, which would have to see the update."""
    every = [*recipe.arrays, *recipe.statistics]
    return any(sum([each is other for other in every]) > 1 for each in recipe.statistics)


@lru_cache(maxsize=1024)
def parsed(recipe: str) -> tuple[str, Any]:
    """The describer's name, and the tree of its arguments."""
    return ast.literal_eval(recipe)


@lru_cache(maxsize=1024)
def _read(text: str, autocast: torch.dtype | None) -> Call:
    name, tree = parsed(text)
    return Call(DESCRIBERS[name], tree, autocast)


@disable_dynamo
def _forward(
    recipe: str,
    arrays: list[torch.Tensor],
    statistics: list[torch.Tensor],
    autocast: torch.dtype | None,
) -> list[torch.Tensor]:
    """The result, then the updated statistics: an operator that writes cannot have a gradient."""
    updated = [each.clone() for each in statistics]
    signature = Signature((*arrays, *updated), every_use=True)
    known = entry.known_as(signature, (recipe, autocast))
    if not known:
        known.append(_read(recipe, autocast).prepare(arrays, updated))
    return [entry.run(known[0], signature), *updated]


@disable_dynamo
def _backward(
    recipe: str,
    arrays: list[torch.Tensor],
    upstream: torch.Tensor,
    wanted: list[int],
    autocast: torch.dtype | None,
) -> list[torch.Tensor]:
    return _read(recipe, autocast).gradients(arrays, upstream, wanted)


class _Shapes(Signature):
    """Of tensors that have no data, and whose sizes may be symbols."""

    def __init__(self, size: Callable[[Any], Any]) -> None:
        super().__init__(())
        self._size = size

    def index_of(self, name: str, source: Any) -> int:
        shape, dtype = tuple(map(self._size, source.shape)), type_name(source.dtype)
        strides = tuple(self._size(stride) * source.element_size() for stride in source.stride())
        self.arrays.append(Array(source, TORCH, 0, shape, strides, dtype, source.device.index))
        return len(self.arrays) - 1


def checked(
    call: Call, arrays: Sequence[torch.Tensor], size: Callable[[Any], Any] = lambda size: size
) -> tuple[Checker, Any]:
    """Of fake tensors, with the strides that the call has chosen. `size` may settle symbols."""
    checker = Checker(_Shapes(size), arrays[0], merges_views=False)
    return checker, call.describe(checker, *decode(call.tree, arrays))


def forward_shapes(
    recipe: str,
    arrays: list[torch.Tensor],
    statistics: list[torch.Tensor],
    autocast: torch.dtype | None,
) -> list[torch.Tensor]:
    call, x = _read(recipe, autocast), arrays[0]
    with call.in_autocast(x):
        checker, chosen = checked(call, arrays)
        shape, strides, dtype, _ = checker.result_layout()
    result = x.new_empty_strided(shape, chosen or strides, dtype=getattr(torch, dtype))
    return [result, *map(torch.empty_like, statistics)]


def _backward_shapes(
    recipe: str,
    arrays: list[torch.Tensor],
    upstream: torch.Tensor,
    wanted: list[int],
    autocast: torch.dtype | None,
) -> list[torch.Tensor]:
    return [torch.empty_like(arrays[index]) for index in wanted]


def _forward_flops(recipe: str, arrays: list[torch.Tensor], *_others: Any, **__: Any) -> int:
    """As PyTorch counts them: those of the convolution alone."""
    checker, _ = checked(_read(recipe, None), arrays)
    shape = checker.input_shape
    for op, inputs in checker.nodes:
        if isinstance(op, Convolution):
            sizes = shape if op.transposed else op.result_shape
            weight = checker.arguments.arrays[inputs[1].slot]
            return 2 * prod(sizes) * prod(weight.shape[1:])
        shape = op.shape(shape)
    return 0


def _backward_flops(
    recipe: str, arrays: list[torch.Tensor], _upstream: Any, wanted: list[int], *_: Any, **__: Any
) -> int:
    """As many again for the gradient of either factor."""
    factors = {0, weight_index(parsed(recipe)[1])}
    return _forward_flops(recipe, arrays) * len(factors.intersection(wanted))


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    ctx.recipe, arrays, _, ctx.autocast = inputs
    ctx.save_for_backward(*lasting(arrays, read_statistics(_read(ctx.recipe, ctx.autocast).tree)))
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, upstreams: list[torch.Tensor]) -> tuple[Any, ...]:
    arrays, upstream = list(ctx.saved_tensors), upstreams[0]
    call, needed = _read(ctx.recipe, ctx.autocast), ctx.needs_input_grad[1]

    def compute(wanted: list[int]) -> list[torch.Tensor]:
        if is_transformed() or is_wrapped(upstream):
            refuse_transform("the result's gradient")
        return backward(ctx.recipe, arrays, upstream, wanted, ctx.autocast)

    if call.needs_pytorch(upstream):
        gradients = call.pytorch_gradients(arrays, upstream, needed)
    else:
        gradients = all_gradients(last_term(call.tree), arrays, needed, upstream, compute)
    return None, gradients, [None] * (len(upstreams) - 1), None


_LIBRARY = torch.library.Library("cupy_fused", "FRAGMENT")


def define(
    name: str,
    run: Callable[..., Any],
    shapes: Callable[..., Any],
    differentiate: Callable[..., Any] | None = None,
    save: Callable[..., Any] | None = None,
) -> Any:
    """As `custom_op`, which searches every loaded module for its caller's line of source.

    That takes ten times as long as a first plain call, which also imports this.
    """
    schema = torch.library.infer_schema(run, mutates_args=(), op_name=name)
    _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    register_fake(f"cupy_fused::{name}", shapes, _LIBRARY)
    op = getattr(torch.ops.cupy_fused, name).default
    if differentiate:
        torch.library.register_autograd(op, differentiate, setup_context=save, lib=_LIBRARY)
    return op


forward = define("forward", _forward, forward_shapes, _differentiate, _save)
backward = define("backward", _backward, _backward_shapes, FusedGradients.backward)
FLOP_FORMULAS: dict[Any, Callable[..., int]] = {forward: _forward_flops, backward: _backward_flops}
