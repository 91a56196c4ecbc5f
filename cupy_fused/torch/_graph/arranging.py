"""Prepares the calls of a series for one set of sizes, with each piece of a `cat` in its slice."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._call import entry
from ..._call.signature import Signature
from ..._problem.layout import Layout
from ..._runtime import Prepared
from ..._runtime.joining import joined
from ..._runtime.series import Member, Place
from .._describers import describe_region
from .._library import type_name
from .outline import Join, Outline
from .region import Form


class Dense(NamedTuple):
    """What to allocate."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def like(cls, tensor: Tensor) -> "Dense":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @classmethod
    def of(cls, layout: Layout) -> "Dense":
        return cls(layout.shape, layout.strides, getattr(torch, layout.dtype))

    @property
    def size(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Arrangement(NamedTuple):
    """Its arrays are the given ones, then the results that leave, then the inner values."""

    members: list[Member]
    leaving: list[Dense]
    inner: list[Dense]


def prepare(form: Form, given: Sequence[Any], out: Tensor | None = None) -> Prepared:
    """Each input gets a slot of its own, since the next call's need not share memory as these."""
    own = [each.detach() if isinstance(each, Tensor) else each for each in given]
    signature = Signature(each for each in (*own, out) if isinstance(each, Tensor))
    return entry.prepare(describe_region, signature, form.arguments(own), out)


def arrange(outline: Outline, given: Sequence[Tensor]) -> Arrangement:
    """The shapes, and the strides of whatever owns memory, are those of the members run apart."""
    calls, layouts = apart(outline, given)
    values, homes = _placed(outline, given, layouts)
    first = len(given)
    inner = [at for at in range(len(layouts)) if homes[first + at] == first + at]
    inner = [at for at in inner if at not in outline.leaving]
    owners = (*range(first), *(first + at for at in (*outline.leaving, *inner)))
    numbers = {index: number for number, index in enumerate(owners)}

    def place(index: int, view: Tensor) -> Place:
        return Place(numbers[homes[index]], view.data_ptr() - values[homes[index]].data_ptr())

    members = []
    for at, form in enumerate(outline.forms):
        index, inputs = first + at, outline.read(at, values)
        places, result = list(map(place, outline.inputs[at], inputs)), values[index]
        if isinstance(form, Form):
            has_moved = any(homes[each] != each for each in (*outline.inputs[at], index))
            prepared = prepare(form, inputs, result) if has_moved else calls[at]
            members.append(Member(prepared, [*places, place(index, result)]))
            continue
        for k, target in enumerate(form.slices(result, inputs)):
            if not form.resident[k]:
                prepared = prepare(Form.adding(type_name(target.dtype), 1), [inputs[k]], target)
                members.append(Member(prepared, [places[k], place(index, target)]))
    return Arrangement(
        joined(members), *([layouts[at] for at in a] for a in (outline.leaving, inner))
    )


def apart(outline: Outline, given: Sequence[Tensor]) -> tuple[dict[int, Prepared], list[Dense]]:
    """The calls by their member, and each member's result."""
    calls: dict[int, Prepared] = {}
    layouts: list[Dense] = []

    def noted(result: Tensor) -> Tensor:
        layouts.append(Dense.like(result))
        return result

    def pretend(form: Form, inputs: list[Tensor]) -> Tensor:
        prepared = calls[len(layouts)] = prepare(form, inputs)
        return noted(prepared.allocate()[0])

    outline.run(given, pretend, lambda join, pieces: noted(join.allocate(pieces)))
    return calls, layouts


def _placed(
    outline: Outline, given: Sequence[Tensor], layouts: Sequence[Dense]
) -> tuple[list[Tensor], list[int]]:
    """For each value a tensor that lies as it will, and the index of the value that holds it."""
    fill, device = shared_memory(), given[0].device
    fill(max(each.size for each in layouts), dtype=torch.uint8, device=device)
    values = [*given]
    for shape, strides, dtype in layouts:
        values.append(fill(prod(shape), dtype=dtype, device=device).as_strided(shape, strides))
    homes = list(range(len(values)))
    for at, form in reversed(list(enumerate(outline.forms))):
        if isinstance(form, Join):
            slices = form.slices(values[len(given) + at], outline.read(at, values))
            for index, stays, view in zip(outline.inputs[at], form.resident, slices, strict=True):
                if stays:
                    values[index], homes[index] = view, homes[len(given) + at]
    return values, homes


def shared_memory() -> Callable[..., Tensor]:
    """A `torch.empty` for tensors that are never read or written, and so may overlap."""
    largest: dict[torch.device, Tensor] = {}

    def fill(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        size = count * dtype.itemsize
        if device not in largest or len(largest[device]) < size:
            largest[device] = torch.empty(size, dtype=torch.uint8, device=device)
        return largest[device][:size].view(dtype)

    return fill
