"""Runs the regions of a rewritten graph."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from ..._call import entry
from ..._runtime.modules import until_reload
from ..._runtime.series import Series
from .._compat import current_stream
from .._describers import describe_region
from .._library import TORCH
from . import private
from .arranging import arrange
from .outline import Join, Outline
from .region import Form

# A service that meets more sizes than this checks some of them again.
_MOST_SIZES = 1024

_pointer_of = Tensor.data_ptr


def present_habits() -> object:
    """Stands for the switches that a call depends on, and is quick to hash."""
    return _interned(TORCH.habits())


@until_reload
@cache
def _interned(_habits: object) -> object:
    return object()


def compute(form: Form, given: Sequence[Any]) -> Tensor:
    """As a public call, and so under autograd as one node."""
    return entry.compute(describe_region, (given[0], None, *form.arguments(given)))


def launcher_of(outline: Outline) -> Callable[..., list[Tensor]]:
    """It takes the present habits and the given tensors, and returns the results that leave."""
    varying, device, empty = outline.varying, outline.device, private.empty_on_card
    updated = outline.updated
    known: dict[object, tuple[Series | None, list[Any]]] = {}

    def series(habits: object, *given: Tensor) -> list[Tensor]:
        pointers = [*map(_pointer_of, given)]
        skews = reduce(or_, pointers) & 15 and tuple([each & 15 for each in pointers])
        key = habits, skews, *[(given[i].shape, given[i].stride()) for i in varying]
        if 0 in pointers or private.current_device() != device:
            return outline.run(given, compute, Join.copied)
        if (found := known.get(key)) is None:
            if len(known) >= _MOST_SIZES:
                known.clear()
            found = known[key] = _prepare_series(outline, given)
        prepared, layouts = found
        stream = current_stream(device)
        if prepared is None or not prepared.fits(stream):
            return outline.run(given, compute, Join.copied)
        made = [empty(*layout) for layout in layouts]
        pointers += map(_pointer_of, made)
        prepared.queue(pointers, stream, private.is_capturing())
        if updated:
            torch.autograd.graph.increment_version([given[index] for index in updated])
        return made[:-1]

    return series


def _prepare_series(outline: Outline, given: Sequence[Tensor]) -> tuple[Series | None, list[Any]]:
    """With what to allocate: the results that leave, and the block.

    None if a value is empty, or if running statistics may overlap, which public calls check.
    """
    holders = Counter(each.untyped_storage() for each in given)
    if any(holders[given[index].untyped_storage()] > 1 for index in outline.updated):
        return None, []
    members, leaving, inner = arrange(outline, given)
    if not all(each.prepared.has_work for each in members):
        return None, []
    sizes = [each.size for each in inner]
    series = Series(members, len(given) + len(leaving), sizes, outline.device)
    return series, [*leaving, ((series.block_bytes,), (1,), torch.uint8)]
