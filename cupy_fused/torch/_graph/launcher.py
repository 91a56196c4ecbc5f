"""Runs one region of a fused model."""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, fx

from ..._call import entry
from ..._call.signature import Signature
from ..._runtime import Prepared
from ..._runtime.execute import queue
from .._compat import current_stream
from .._describers import describe_region
from .._library import TORCH
from .._recipe import Recipe
from .._record import running
from . import private
from .region import Form, Region, inputs_of
from .values import value_of

# A service that meets more sizes than this checks some of them again.
_MOST_SIZES = 1024

_pointer_of = Tensor.data_ptr


class _Allocator(type(TORCH)):  # type: ignore[misc]
    """A fused model runs no graph under a dispatch mode, so nothing can intercept these."""

    def scratch(self, size: int, device: int) -> tuple[object, int]:
        tensor = private.empty_on_card((size,), (1,), torch.uint8)
        return tensor, tensor.data_ptr()


_ALLOCATOR = _Allocator()


def present_habits() -> object:
    """Stands for the switches that a call depends on, and is quick to hash."""
    return _interned(TORCH.habits())


@cache
def _interned(_habits: object) -> object:
    return object()


def is_direct(recipe: Recipe, region: Region) -> bool:
    """Whether it is of tensors on a card, records nothing and updates no statistics."""
    value = value_of(region.result)
    all_tensors = all(torch.is_tensor(value_of(each)) for each in inputs_of(recipe))
    return value.is_cuda and all_tensors and not value.requires_grad and not recipe.statistics


def varying_of(inputs: Sequence[fx.Node]) -> tuple[int, ...]:
    """The places of those whose shapes and strides Dynamo has not checked."""

    def is_fixed(node: fx.Node) -> bool:
        sizes = *value_of(node).shape, *value_of(node).stride()
        return node.op == "placeholder" and all(isinstance(size, int) for size in sizes)

    return tuple(place for place, node in enumerate(inputs) if not is_fixed(node))


def general_call(form: Form) -> Callable[..., Tensor]:
    """As a public call, and so under autograd as one node."""

    def region(_: object, *given: Any) -> Tensor:
        return entry.compute(describe_region, (given[0], None, *form.arguments(given)))

    return region


def direct_call(form: Form, varying: Sequence[int], device: int) -> Callable[..., Tensor]:
    """The graph fixes all types, and all layouts but those of the `varying` inputs."""
    general = general_call(form)
    known: dict[object, Callable[[list[int]], Tensor] | None] = {}

    def region(habits: object, *given: Tensor) -> Tensor:
        pointers = [*map(_pointer_of, given)]
        skews = reduce(or_, pointers) & 15 and tuple([each & 15 for each in pointers])
        key = habits, skews, *[(given[i].shape, given[i].stride()) for i in varying]
        if 0 in pointers or private.current_device() != device:
            return general(habits, *given)
        try:
            launch = known[key]
        except KeyError:
            if len(known) >= _MOST_SIZES:
                known.clear()
            launch = known[key] = _launch_of(prepare(form, given), device)
        return launch(pointers) if launch else general(habits, *given)

    return region


def prepare(form: Form, given: Sequence[Any]) -> Prepared:
    """Each input gets a slot of its own, since the next call's need not share memory as these."""
    own = [each.detach() if isinstance(each, Tensor) else each for each in given]
    signature = Signature(each for each in own if isinstance(each, Tensor))
    return entry.prepare(describe_region, signature, form.arguments(own))


def _launch_of(prepared: Prepared, device: int) -> Callable[[list[int]], Tensor] | None:
    if not prepared.has_work or prepared.result is None:
        return None
    shape, strides, name, _ = prepared.result
    dtype, pick, empty = getattr(torch, name), prepared.pick, private.empty_on_card

    def launch(pointers: list[int]) -> Tensor:
        result = empty(shape, strides, dtype)
        addresses = [*pick(pointers), result.data_ptr()]
        if (branch := running.branch) is None or not branch.queue(prepared, addresses, device):
            queue(prepared, addresses, _ALLOCATOR, device, current_stream(device))
        return result

    return launch
