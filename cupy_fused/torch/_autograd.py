"""Calls that autograd records. They save their arguments, and what is dear to compute again."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from .. import _runtime
from .._call import entry
from .._call.checks import Checker
from .._call.signature import Signature
from .._plan.backward.keeping import kept_of
from .._problem.kept import Kept
from .._problem.problem import Problem
from .._runtime import Prepared, is_array
from .._runtime.arrays import Allocate
from ._compat import is_functorch_active, version_of
from ._describers import FILTERS, describe_layer, describe_region
from ._eager import evaluate
from ._filters import filter_gradients
from ._recipe import Recipe, decode, last_term, read_statistics
from ._snapshots import snapshot
from ._tensors import check_ordinary, is_subclass, is_transformed, is_wrapped, refuse_transform

_FILTERS = frozenset(FILTERS.values())


class Call(NamedTuple):
    describe: entry.Describe
    tree: Any
    autocast: torch.dtype | None

    @property
    def stands_for_layer(self) -> bool:
        return self.describe is describe_layer or self.describe is describe_region

    def in_autocast(self, x: torch.Tensor) -> AbstractContextManager[object]:
        """As it was in the call. Backward passes and compiled graphs run without."""
        if self.autocast == autocast_type(x):
            return nullcontext()
        return torch.autocast(x.device.type, self.autocast, enabled=self.autocast is not None)

    def prepare(self, arrays: Sequence[Any], statistics: Sequence[Any]) -> Prepared:
        """It is to be given the arrays, and then the statistics."""
        own = [each.detach() for each in arrays]
        signature = Signature((*own, *statistics), every_use=True)
        for place, each in enumerate(own):
            signature.index_of("an argument" if place else "x", each)
        with self.in_autocast(own[0]):
            return entry.prepare(self.describe, signature, decode(self.tree, own, statistics))

    def gradients(
        self,
        arrays: Sequence[Any],
        upstream: torch.Tensor,
        wanted: Sequence[int],
        adds_upstream: bool = False,
        kept: Sequence[tuple[Kept, torch.Tensor]] = (),
    ) -> list[torch.Tensor]:
        """`adds_upstream` to the gradient of `x`, which must then be wanted first."""
        if self.describe in _FILTERS:
            found = self.filter_gradients(arrays, upstream, wanted)
            return [found[0].add_(upstream), *found[1:]] if adds_upstream else found
        terms, (kinds, values) = [upstream] * adds_upstream, [*zip(*kept, strict=True)] or ((), ())
        signature = Signature((*arrays, upstream, *values, *terms), every_use=True)
        known = entry.known_as(signature, (self, adds_upstream, kinds, *wanted))
        if not known:
            known.append(self.prepare_gradients(arrays, upstream, wanted, kept, terms))
        assert signature.library, "the checks refuse whatever a signature leaves out here"
        prepared, allocators = known[0]
        for allocate in allocators:
            signature.add(*allocate())
        _runtime.compute(prepared, signature)
        return signature.sources[-len(allocators) :]

    def filter_gradients(
        self, arrays: Sequence[Any], upstream: torch.Tensor, wanted: Sequence[int]
    ) -> list[torch.Tensor]:
        own = [each.detach() if isinstance(each, torch.Tensor) else each for each in arrays]
        signature = Signature(own, every_use=True)
        known = entry.known_as(signature, self)
        if not known:
            known.append(entry.prepare(self.describe, signature, decode(self.tree, own)))
        given = [signature.sources[index] for index in known[0].slots]
        slots = {id(each): slot for slot, each in enumerate(given)}
        asked = [slots.get(id(own[index]), -1) for index in wanted]
        found = filter_gradients(known[0], given, upstream.detach(), asked)
        return [_like(own[i], found.get(slot)) for i, slot in zip(wanted, asked, strict=True)]

    def prepare_gradients(
        self,
        arrays: Sequence[Any],
        upstream: torch.Tensor,
        wanted: Sequence[int],
        kept: Sequence[tuple[Kept, torch.Tensor]] = (),
        terms: Sequence[torch.Tensor] = (),
    ) -> tuple[Prepared, list[Allocate]]:
        """It is to be given the arrays, `upstream`, what was kept, the terms for the gradient of
        `x`, and a new array from each allocator."""
        # Each use of a tensor becomes an object of its own, and so gets a gradient of its own.
        own = [each.detach() if isinstance(each, torch.Tensor) else each for each in arrays]
        upstream, *terms = (each.detach() for each in (upstream, *terms))
        kept = [(each, value.detach()) for each, value in kept]
        gradients = [torch.empty_like(own[index]) for index in wanted]
        given = *own, upstream, *(value for _, value in kept), *terms, *gradients
        signature = Signature(given, every_use=True)
        checker = Checker(signature, own[0], merges_views=False)
        pairs = [(own[index], each) for index, each in zip(wanted, gradients, strict=True)]
        with self.in_autocast(own[0]):
            self.describe(checker, *decode(self.tree, own))
            prepared = checker.finish_gradients(upstream, pairs, kept, terms)
        views = signature.arrays[-len(gradients) :]
        return prepared, [
            view.library.allocator(view, view.layout()._replace(strides=view.source.stride()))
            for view in views
        ]

    def needs_pytorch(self, upstream: torch.Tensor) -> bool:
        return self.stands_for_layer and is_beyond_kernels(upstream)

    def pytorch_gradients(
        self,
        arrays: Sequence[torch.Tensor],
        upstream: torch.Tensor,
        needed: Sequence[bool],
        moved: Sequence[tuple[int, torch.Tensor]] = (),
    ) -> list[torch.Tensor | None]:
        """One for each array, from PyTorch's own operations. No statistic is updated again.

        `moved` has running statistics that were updated since. PyTorch's backward pass reads those.
        """

        def compute(own: list[torch.Tensor]) -> torch.Tensor:
            return self.in_pytorch(own, moved).to(upstream.dtype)

        return gradients_through(compute, arrays, upstream, needed)

    def in_pytorch(
        self, arrays: Sequence[torch.Tensor], moved: Sequence[tuple[int, torch.Tensor]] = ()
    ) -> torch.Tensor:
        # Unlike our calls, PyTorch's operations take no mix of types or devices.
        dtype = reduce(torch.promote_types, [each.dtype for each in arrays])
        alike = [each.to(arrays[0].device, dtype) for each in arrays]
        for index, _ in moved:
            alike[index] = alike[index].clone()
        with self.in_autocast(arrays[0]):
            result = evaluate(alike[0], *decode(self.tree, alike))
        for index, statistic in moved:
            alike[index].data.copy_(statistic)
        return result


def is_beyond_kernels(upstream: torch.Tensor) -> bool:
    """Whether this backward pass will be differentiated, or is batched."""
    return torch.is_grad_enabled() or is_transformed() or is_wrapped(upstream)


def gradients_through(
    compute: Callable[[list[Any]], torch.Tensor],
    arrays: Sequence[torch.Tensor | None],
    upstream: torch.Tensor,
    needed: Sequence[bool],
) -> list[torch.Tensor | None]:
    """One for each array, by autograd, of a result that is computed again."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Autograd stops at these views, even if one argument was computed from another.
        own: list[Any] = [None if each is None else each.view_as(each) for each in arrays]
        result = compute(own)
    wanted = [each for each, needs in zip(own, needed, strict=True) if needs]
    if result.requires_grad:
        settings = {"create_graph": differentiable, "materialize_grads": True}
        found = iter(torch.autograd.grad(result, wanted, upstream, **settings))
    else:  # Here a step such as `sign` is made of conditions, which have no gradients.
        found = map(torch.zeros_like, wanted)
    return [next(found) if needs else None for needs in needed]


def lasting(arrays: Sequence[Any], statistics: Iterable[int]) -> list[Any]:
    """The arrays, with a copy of each that could change before the backward pass unnoticed.

    Only tensors have a version, and PyTorch's batch norm updates its statistics without a new one.
    """
    kept = [
        snapshot(each) if not isinstance(each, torch.Tensor) and is_array(type(each)) else each
        for each in arrays
    ]
    for index in statistics:
        if isinstance(kept[index], torch.Tensor):
            kept[index] = kept[index].clone()
    return kept


def autocast_type(x: torch.Tensor) -> torch.dtype | None:
    place = x.device.type
    return torch.get_autocast_dtype(place) if torch.is_autocast_enabled(place) else None


def all_gradients(
    term: int | None,
    arrays: Sequence[Any],
    needed: Sequence[bool],
    upstream: torch.Tensor,
    compute: Callable[[list[int]], Sequence[torch.Tensor]],
) -> list[torch.Tensor | None]:
    """One for each array. The last term's is `upstream` itself, and `compute` gives the others."""
    found = {}
    if term is not None and needed[term] and _form(arrays[term]) == _form(upstream):
        found[term] = upstream
    if wanted := [index for index, needs in enumerate(needed) if needs and index not in found]:
        found |= zip(wanted, compute(wanted), strict=True)
    return [found.get(index) for index in range(len(arrays))]


class Recording(NamedTuple):
    """What autograd needs of a prepared call."""

    call: Call
    uses: list[int | None]
    """The index in the signature of each of the recipe's arrays, unless the call ignores it."""
    statistics: frozenset[int]
    all_tensors: bool
    term: int | None
    residual: int | None
    """The last term, if that is `x`. Autograd would take a pass to add its two gradients."""
    kept: tuple[Kept, ...]
    keeper: Prepared
    """The call that also writes those."""
    allocators: list[Allocate]

    @classmethod
    def of(
        cls,
        prepared: Prepared,
        signature: Signature,
        describe: entry.Describe,
        arguments: Sequence[Any],
    ) -> "Recording":
        x, like, result = signature.sources[0], prepared.forms[0], prepared.every_form[-1]
        recipe = Recipe(x, arguments)
        term = last_term(recipe.tree)
        adds_x = term is not None and recipe.arrays[term] is x and x.requires_grad
        alike = (result.shape, result.dtype) == (like.shape, like.dtype)
        kept, keeper = ((), prepared) if describe in _FILTERS else keeper_in(prepared, signature)
        return cls(
            Call(describe, recipe.tree, autocast_type(x)),
            [signature.indices.get(id(each)) for each in recipe.arrays],
            read_statistics(recipe.tree),
            all(isinstance(each, torch.Tensor) for each in recipe.arrays),
            term,
            term if adds_x and alike else None,
            kept,
            keeper,
            [*map(prepared.allocator_of, kept)],
        )


def keeper_of(prepared: Prepared, tracked: Sequence[bool]) -> tuple[tuple[Kept, ...], Prepared]:
    """What a call keeps, and the call that writes it. `tracked` is for each given array."""
    if not _is_whole(prepared):
        return (), prepared
    assert isinstance(prepared.problem, Problem)
    wanted = {slot for slot, index in enumerate(prepared.slots) if tracked[index]}
    kept = kept_of(prepared.problem, prepared.layouts, wanted)
    return kept, prepared.keeping(kept, len(tracked)) if kept else prepared


def keeper_in(prepared: Prepared, signature: Signature) -> tuple[tuple[Kept, ...], Prepared]:
    return keeper_of(prepared, [signature.array(a).tracked for a in range(len(signature.sources))])


def _is_whole(prepared: Prepared) -> bool:
    """A call with host arrays may run in pieces, and so keeps nothing."""
    return prepared.resident


def record(
    prepared: Prepared, signature: Signature, describe: entry.Describe, arguments: Sequence[Any]
) -> torch.Tensor:
    if prepared.recording is None:
        prepared.recording = Recording.of(prepared, signature, describe, arguments)
    sources = signature.sources
    arrays = [None if index is None else sources[index] for index in prepared.recording.uses]
    return Fused.apply(prepared, signature, *arrays)


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, prepared: Prepared, signature: Signature, *arrays: Any
    ) -> torch.Tensor:
        recording = context.recording = prepared.recording
        first = len(signature.sources)
        for allocate in recording.allocators:
            signature.add(*allocate())
        result = entry.run(recording.keeper, signature)
        saved: Sequence[Any] = arrays
        watched = recording.statistics if recording.call.stands_for_layer else ()
        context.watched = [(index, arrays[index], version_of(arrays[index])) for index in watched]
        if recording.statistics or not recording.all_tensors:
            saved = lasting(arrays, recording.statistics)
        if not recording.all_tensors:
            context.others = [None if isinstance(each, torch.Tensor) else each for each in saved]
            saved = [each if isinstance(each, torch.Tensor) else None for each in saved]
        context.save_for_backward(*saved, *signature.sources[first:])
        context.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if upstream is None:
            return (None,) * len(context.needs_input_grad)
        call, uses, _, all_tensors, term, residual, kinds, *_ = context.recording
        saved = context.saved_tensors
        arrays, kept = saved[: len(uses)], [*zip(kinds, saved[len(uses) :], strict=True)]
        if not all_tensors:
            pairs = zip(arrays, context.others, strict=True)
            arrays = [other if tensor is None else tensor for tensor, other in pairs]
        needed = context.needs_input_grad[2:]
        moved = [(i, each) for i, each, version in context.watched if version_of(each) != version]
        if (
            moved
            or call.needs_pytorch(upstream)
            or (call.stands_for_layer and is_subclass(upstream))
        ):
            return None, None, *call.pytorch_gradients(arrays, upstream, needed, moved)

        def compute(wanted: list[int]) -> Sequence[torch.Tensor]:
            if is_wrapped(upstream) or is_functorch_active():
                refuse_transform("the result's gradient")
            check_ordinary("the result's gradient", upstream)
            run = partial(call.gradients, arrays, upstream, wanted, residual is not None, kept)
            return (
                FusedGradients.apply(run, upstream, *arrays) if torch.is_grad_enabled() else run()
            )

        if residual is not None:
            needed = [needs and i != residual for i, needs in enumerate(needed)]
        return None, None, *all_gradients(term, arrays, needed, upstream, compute)


class FusedGradients(torch.autograd.Function):
    """Ties gradients to all that they depend on, so that differentiating them is an error."""

    @staticmethod
    def forward(context: Any, run: Callable[[], list[torch.Tensor]], *_: Any) -> Any:
        return tuple(run())

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        raise NotImplementedError(
            "the functions of cupy_fused have no second derivatives; where a gradient is "
            "differentiated again, use a module of cupy_fused.torch or PyTorch's own function"
        )


def _like(tensor: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor:
    """In the layout that tracers were promised."""
    if gradient is None:
        return torch.zeros_like(tensor)
    result = torch.empty_like(tensor)
    laid_out = gradient.stride() == result.stride() and not gradient.storage_offset()
    if laid_out and _form(gradient) == _form(result):
        return gradient
    return result.copy_((gradient if tensor.is_complex() else gradient.real).reshape(tensor.shape))


def _form(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device
