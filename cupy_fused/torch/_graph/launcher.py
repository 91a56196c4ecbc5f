"""Runs the regions of a rewritten graph."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._call import entry
from ..._runtime.modules import until_reload
from ..._runtime.series import Series
from .._compat import current_stream
from .._describers import describe_region
from .._library import TORCH
from . import private
from .arranging import Arrangement, Dense, arrange
from .outline import Join, Outline
from .region import Form

# A service that meets more sizes than this checks some of them again.
_MOST_SIZES = 1024

Arrange = Callable[[Sequence[Tensor]], Arrangement]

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
    run = runner_of(partial(arrange, outline), outline.varying, outline.device, outline.updated)

    def series(habits: object, *given: Tensor) -> list[Tensor]:
        return run(habits, given) or outline.run(given, compute, Join.copied)

    return series


def runner_of(
    arrange: Arrange, varying: Sequence[int], device: int, updated: Sequence[int]
) -> Callable[[object, Sequence[Tensor]], list[Tensor] | None]:
    """It gives None where the members must be public calls, which check more."""
    empty = private.empty_on_card
    known: dict[object, _Ready | None] = {}

    def ready_for(key: object, given: Sequence[Tensor], part: int | None = None) -> _Ready | None:
        if key not in known:
            if len(known) >= _MOST_SIZES:
                known.clear()
            known[key] = _prepare_series(arrange, given, updated, device, part)
        return known[key]

    def run(habits: object, given: Sequence[Tensor]) -> list[Tensor] | None:
        if private.current_device() != device:
            with torch.cuda.device(device):
                return run(habits, given)
        pointers = [*map(_pointer_of, given)]
        skews = reduce(or_, pointers) & 15 and tuple([each & 15 for each in pointers])
        key = habits, skews, *[(given[i].shape, given[i].stride()) for i in varying]
        ready = None if 0 in pointers else known.get(key) or ready_for(key, given)
        stream = current_stream(device)
        if ready and (part := ready.series.lesser_part(stream)):
            ready = ready_for((key, part), given, part)
        if ready is None:
            return None
        made = [empty(*layout) for layout in ready.arrays]
        pointers += map(_pointer_of, made)
        ready.series.queue(pointers, stream, private.is_capturing())
        if updated:
            torch.autograd.graph.increment_version([given[index] for index in updated])
        return made[:-1]

    return run


class _Ready(NamedTuple):
    series: Series
    arrays: list[Dense]
    """The results that leave, and the block."""


def _prepare_series(
    arrange: Arrange, given: Sequence[Tensor], updated: Sequence[int], device: int, part: int | None
) -> _Ready | None:
    """None if a value is empty, or if running statistics may overlap."""
    holders = Counter(each.untyped_storage() for each in given)
    if any(holders[given[index].untyped_storage()] > 1 for index in updated):
        return None
    members, leaving, inner = arrange(given)
    if not all(each.prepared.has_work for each in members):
        return None
    series = Series(members, len(given) + len(leaving), [a.size for a in inner], device, part)
    return _Ready(series, [*leaving, Dense((series.block_bytes,), (1,), torch.uint8)])
