"""Calls that autograd records. They save their arguments, and nothing else."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import _call
from .._checks import Checked, Checker
from ._recipe import Recipe, decode, last_term


class Call(NamedTuple):
    describe: _call.Describe
    tree: Any
    autocast: torch.dtype | None

    def in_autocast(self, x: torch.Tensor) -> AbstractContextManager[object]:
        """As it was in the call. Backward passes and compiled graphs run without."""
        if self.autocast == autocast_type(x):
            return nullcontext()
        return torch.autocast(x.device.type, self.autocast, enabled=self.autocast is not None)

    def result(self, arrays: Sequence[Any], statistics: Sequence[Any]) -> torch.Tensor:
        with self.in_autocast(arrays[0]):
            return _call.compute(
                self.describe, arrays[0], None, decode(self.tree, arrays, statistics)
            )

    def gradients(
        self,
        arrays: Sequence[Any],
        upstream: torch.Tensor,
        wanted: Sequence[int],
        residual: int | None = None,
    ) -> list[torch.Tensor]:
        """The gradient of the `residual` is added to that of `x`, which must be wanted first."""
        # Each use of a tensor becomes an object of its own, and so gets a gradient of its own.
        own = [each.detach() if isinstance(each, torch.Tensor) else each for each in arrays]
        upstream = upstream.detach()
        gradients = [torch.empty_like(own[index]) for index in wanted]

        def check(checker: Checker) -> Checked:
            pairs = [(own[index], each) for index, each in zip(wanted, gradients, strict=True)]
            pairs += [] if residual is None else [(own[residual], gradients[0])]
            with self.in_autocast(own[0]):
                self.describe(checker, *decode(self.tree, own))
                return checker.finish_gradients(upstream, pairs)

        _call.compute_gradients((self, residual, *wanted), check, *own, upstream, *gradients)
        return gradients


def autocast_type(x: torch.Tensor) -> torch.dtype | None:
    place = x.device.type
    return torch.get_autocast_dtype(place) if torch.is_autocast_enabled(place) else None


def all_gradients(
    tree: Any,
    arrays: Sequence[Any],
    needed: Sequence[bool],
    upstream: torch.Tensor,
    compute: Callable[[list[int]], Sequence[torch.Tensor]],
) -> list[torch.Tensor | None]:
    """One for each array. A residual's is `upstream` itself, and `compute` gives the others."""
    found = {}
    term = last_term(tree)
    if term is not None and needed[term] and _form(arrays[term]) == _form(upstream):
        found[term] = upstream
    if wanted := [index for index, needs in enumerate(needed) if needs and index not in found]:
        found |= zip(wanted, compute(wanted), strict=True)
    return [found.get(index) for index in range(len(arrays))]


def record(
    describe: _call.Describe,
    x: torch.Tensor,
    arguments: Sequence[Any],
    run: Callable[[], torch.Tensor],
) -> torch.Tensor:
    recipe = Recipe(x, arguments)
    call = Call(describe, recipe.tree, autocast_type(x))
    return Fused.apply(call, run, *recipe.arrays)


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, call: Call, run: Callable[[], torch.Tensor], *arrays: Any
    ) -> torch.Tensor:
        context.call = call
        context.others = [None if isinstance(each, torch.Tensor) else each for each in arrays]
        context.save_for_backward(*(a if isinstance(a, torch.Tensor) else None for a in arrays))
        result = run()
        # Autograd would take a pass of its own to add the two gradients of `x`.
        term = last_term(call.tree)
        adds_x = (
            term is not None and arrays[term] is arrays[0] and _form(result) == _form(arrays[0])
        )
        context.residual = term if adds_x and arrays[0].requires_grad else None
        return result

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        pairs = zip(context.saved_tensors, context.others, strict=True)
        arrays = [other if tensor is None else tensor for tensor, other in pairs]

        def compute(wanted: list[int]) -> Sequence[torch.Tensor]:
            run = partial(context.call.gradients, arrays, upstream, wanted, context.residual)
            return (
                FusedGradients.apply(run, upstream, *arrays) if torch.is_grad_enabled() else run()
            )

        needed = [
            needs and i != context.residual for i, needs in enumerate(context.needs_input_grad[2:])
        ]
        return None, None, *all_gradients(context.call.tree, arrays, needed, upstream, compute)


class FusedGradients(torch.autograd.Function):
    """Ties gradients to all that they depend on, so that differentiating them is an error."""

    @staticmethod
    def forward(context: Any, run: Callable[[], list[torch.Tensor]], *_: Any) -> Any:
        return tuple(run())

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        raise NotImplementedError(
            "cupy_fused has no second derivatives; use the plain PyTorch layer where a gradient "
            "is differentiated again"
        )


def _form(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device
