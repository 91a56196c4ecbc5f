"""A series without its graph: regions and `cat`s on a card that follow each other."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._problem.layout import axis_order, dense_strides, resized
from .._strides import joins_channels_last
from .region import Form

Part = tuple[int, int, int] | None
"""The axis, start and length of what is read of a value. None stands for all of it."""


class Join(NamedTuple):
    """A `cat`."""

    axis: int
    layout: str | None
    """Where its channels are: "first", "last", or None to follow PyTorch."""
    interleaves: bool
    """Whether the pieces take turns along the axis, as after a channel shuffle."""
    resident: tuple[bool, ...]
    """For each piece, whether it is made in its slice. The others are copied there."""

    def allocate(self, pieces: Sequence[Tensor]) -> Tensor:
        length = sum(each.shape[self.axis] for each in pieces)
        shape = resized(tuple(pieces[0].shape), self.axis, length)
        last = self.layout == "last" if self.layout else joins_channels_last(pieces)
        strides = dense_strides(shape, axis_order(len(shape), last))
        return pieces[0].new_empty_strided(shape, strides)

    def slices(self, whole: Tensor, pieces: Sequence[Tensor]) -> Iterator[Tensor]:
        start = 0
        for place, piece in enumerate(pieces):
            end = start + piece.shape[self.axis]
            span = slice(place, None, len(pieces)) if self.interleaves else slice(start, end)
            yield whole[(*[slice(None)] * self.axis, span)]
            start = end

    def copied(self, pieces: Sequence[Tensor]) -> Tensor:
        whole = self.allocate(pieces)
        for target, piece in zip(self.slices(whole, pieces), pieces, strict=True):
            target.copy_(piece)
        return whole


class Outline(NamedTuple):
    forms: tuple[Form | Join, ...]
    inputs: tuple[tuple[int, ...], ...]
    """Of each member. They count the given tensors, and then the results of earlier members."""
    parts: tuple[tuple[Part, ...], ...]
    """For each of those inputs."""
    leaving: tuple[int, ...]
    """The members whose results are used outside. None of them is resident in a join."""
    varying: tuple[int, ...]
    """The given tensors whose shapes and strides Dynamo has not checked. All types are fixed."""
    device: int

    @property
    def updated(self) -> list[int]:
        """The given tensors that are written: running statistics."""
        members = zip(self.forms, self.inputs, strict=True)
        return sorted({a[i] for form, a in members if type(form) is Form for i in form.statistics})

    def read(self, at: int, values: Any) -> list[Tensor]:
        """The inputs of a member, from the values by their index."""
        pairs = zip(self.inputs[at], self.parts[at], strict=True)
        return [values[index].narrow(*part) if part else values[index] for index, part in pairs]

    def run(
        self,
        given: Sequence[Tensor],
        compute: Callable[[Form, list[Tensor]], Tensor],
        join: Callable[[Join, list[Tensor]], Tensor],
    ) -> list[Tensor]:
        """One member after another. Each value is dropped after its last use."""
        values = dict(enumerate(given))
        last_uses = {index: at for at, inputs in enumerate(self.inputs) for index in inputs}
        last_uses |= {len(given) + at: -1 for at in self.leaving}
        for at, form in enumerate(self.forms):
            make: Any = join if type(form) is Join else compute
            values[len(given) + at] = make(form, self.read(at, values))
            for index in {*self.inputs[at]}:
                if last_uses[index] == at:
                    del values[index]
        return [values[len(given) + at] for at in self.leaving]
