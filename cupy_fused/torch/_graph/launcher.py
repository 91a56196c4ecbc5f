"""Runs the regions of a rewritten graph."""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._call import entry
from ..._call.signature import Signature
from ..._runtime import Prepared
from ..._runtime.modules import until_reload
from ..._runtime.series import Member, Series
from .._compat import current_stream
from .._describers import describe_region
from .._library import TORCH
from . import private
from .region import Form

# A service that meets more sizes than this checks some of them again.
_MOST_SIZES = 1024

_pointer_of = Tensor.data_ptr


class Outline(NamedTuple):
    """Of a series: regions on a card that follow each other, and record and update nothing."""

    forms: tuple[Form, ...]
    inputs: tuple[tuple[int, ...], ...]
    """Of each region. They count the given tensors, and then the results of earlier regions."""
    leaving: tuple[int, ...]
    """The regions whose results are used outside."""
    varying: tuple[int, ...]
    """The given tensors whose shapes and strides Dynamo has not checked. All types are fixed."""
    device: int

    def run(self, given: Sequence[Any], compute: Callable[[Form, list[Any]], Any]) -> list[Any]:
        """One region after another. Each value is dropped after its last use."""
        values = dict(enumerate(given))
        last_uses = {index: at for at, inputs in enumerate(self.inputs) for index in inputs}
        last_uses |= {len(given) + at: -1 for at in self.leaving}
        for at, (form, inputs) in enumerate(zip(self.forms, self.inputs, strict=True)):
            values[len(given) + at] = compute(form, [values[index] for index in inputs])
            for index in inputs:
                if last_uses[index] == at:
                    del values[index]
        return [values[len(given) + at] for at in self.leaving]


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


def prepare(form: Form, given: Sequence[Any]) -> Prepared:
    """Each input gets a slot of its own, since the next call's need not share memory as these."""
    own = [each.detach() if isinstance(each, Tensor) else each for each in given]
    signature = Signature(each for each in own if isinstance(each, Tensor))
    return entry.prepare(describe_region, signature, form.arguments(own))


def launcher_of(outline: Outline) -> Callable[..., list[Tensor]]:
    """It takes the present habits and the given tensors, and returns the results that leave."""
    varying, device, empty = outline.varying, outline.device, private.empty_on_card
    known: dict[object, tuple[Series | None, list[Any]]] = {}

    def series(habits: object, *given: Tensor) -> list[Tensor]:
        pointers = [*map(_pointer_of, given)]
        skews = reduce(or_, pointers) & 15 and tuple([each & 15 for each in pointers])
        key = habits, skews, *[(given[i].shape, given[i].stride()) for i in varying]
        if 0 in pointers or private.current_device() != device:
            return outline.run(given, compute)
        if (found := known.get(key)) is None:
            if len(known) >= _MOST_SIZES:
                known.clear()
            found = known[key] = _prepare_series(outline, given)
        prepared, layouts = found
        stream = current_stream(device)
        if prepared is None or not prepared.fits(stream):
            return outline.run(given, compute)
        made = [empty(*layout) for layout in layouts]
        pointers += map(_pointer_of, made)
        prepared.queue(pointers, stream, private.is_capturing())
        return made[:-1]

    return series


def _prepare_series(outline: Outline, given: Sequence[Tensor]) -> tuple[Series | None, list[Any]]:
    """With what to allocate: the results that leave, and the block. None if a value is empty."""
    calls: list[Prepared] = []

    def pretend(form: Form, inputs: list[Tensor]) -> Tensor:
        calls.append(prepare(form, inputs))
        return calls[-1].allocate()[0]

    layouts = [(tuple(a.shape), a.stride(), a.dtype) for a in outline.run(given, pretend)]
    if not all(each.has_work for each in calls):
        return None, []
    members = list(map(Member, calls, outline.inputs))
    series = Series(members, len(given), outline.leaving, outline.device)
    return series, [*layouts, ((series.block_bytes,), (1,), torch.uint8)]
