"""Prepared calls that run one after another, with one block of memory for all that lies between."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from .._plan.launch import round_up
from .contexts import enter_context, multiprocessors_of
from .driver_graphs import DriverGraph
from .execute import part_of_card, plan_of
from .launches import launches_of
from .prepared import Prepared
from .watching import tell_call, watchers

_ALIGNMENT = 512

# Making a graph takes as long as launching its kernels a few times.
_RUNS_BEFORE_A_GRAPH = 2
_LEAST_GRAPH_STAGES = 4


class Place(NamedTuple):
    array: int
    """Counts the outer arrays of a series, and then the inner ones."""
    offset: int
    """In bytes."""


class Member(NamedTuple):
    prepared: Prepared
    places: Sequence[Place]
    """Of its inputs, and then of its result."""


class _Stay(NamedTuple):
    """So many bytes are needed from one member to another."""

    size: int
    first: int
    last: int


class Series:
    """It is given the addresses of its outer arrays, and then of the block for the inner ones.

    A caching allocator soon hands out the same addresses call after call. The launches for those
    then become one graph, which the host queues in the time of two.
    """

    def __init__(
        self,
        members: Sequence[Member],
        outer: int,
        inner_bytes: Sequence[int],
        device: int,
        part: int | None = None,
    ) -> None:
        """For the whole card, or for so many of its multiprocessors."""
        card = part_of_card(device, part)
        plans = [plan_of(member.prepared, card) for member in members]
        scratches = [_Stay(plan.scratch_bytes, at, at) for at, plan in enumerate(plans)]
        offsets, self.block_bytes = _packed([*_stays(members, outer, inner_bytes), *scratches])
        self._calls = []
        for at, ((prepared, places), plan) in enumerate(zip(members, plans, strict=True)):
            found = [
                (array, offset) if array < outer else (outer, offsets[array - outer] + offset)
                for array, offset in places
            ]
            slots = [*prepared.pick(found), *([] if prepared.result is None else found[-1:])]
            launches = launches_of(plan, prepared.scalars, device, card)
            self._calls.append((launches, [*slots, (outer, offsets[len(inner_bytes) + at])]))
        self._plans = [
            (plan, each.prepared.scalars) for plan, each in zip(plans, members, strict=True)
        ]
        self._prepared = [member.prepared for member in members]
        self._device, self._multiprocessors = device, card.multiprocessors
        stages = sum(len(plan.stages) for plan in plans)
        self._makes_graphs = part is None and stages >= _LEAST_GRAPH_STAGES
        self._needs_the_card = self._makes_graphs or any(a.multiprocessors for a, _ in self._calls)

    def lesser_part(self, stream: int) -> int | None:
        """The stream's multiprocessors, if they are too few for the grids and the graphs."""
        enter_context(self._device)
        if not self._needs_the_card:
            return None
        present = multiprocessors_of(stream, self._device)
        return present if present < self._multiprocessors else None

    def queue(self, pointers: list[int], stream: int, is_capturing: bool) -> None:
        if watchers:  # They would see no launch within a graph.
            for prepared, (plan, *_) in zip(self._prepared, self._plans, strict=True):
                tell_call(prepared, plan)
        elif self._makes_graphs and not is_capturing:
            runs = _runs_at(self, *pointers)
            runs.count += 1
            if runs.count > _RUNS_BEFORE_A_GRAPH:
                runs.graph = runs.graph or self._graph(pointers)
                runs.graph.launch(stream)
                return
        for launches, places in self._calls:
            addresses = [pointers[index] + offset for index, offset in places]
            for stage in launches.stages:
                stage(addresses, stream)

    def _graph(self, pointers: Sequence[int]) -> DriverGraph:
        addresses = ([pointers[i] + offset for i, offset in places] for _, places in self._calls)
        calls = [(*plan, each) for plan, each in zip(self._plans, addresses, strict=True)]
        return DriverGraph(calls, self._device)


class _Runs:
    """Of one series at one set of addresses."""

    count = 0
    graph: DriverGraph | None = None


@lru_cache(maxsize=256)
def _runs_at(*_key: Any) -> _Runs:
    return _Runs()


def _stays(members: Sequence[Member], outer: int, inner_bytes: Sequence[int]) -> list[_Stay]:
    """Of each inner array."""
    uses = [(place.array, at) for at, member in enumerate(members) for place in member.places]
    firsts, lasts = dict(reversed(uses)), dict(uses)
    return [_Stay(size, firsts[at], lasts[at]) for at, size in enumerate(inner_bytes, outer)]


def _packed(stays: Sequence[_Stay]) -> tuple[list[int], int]:
    """Their offsets, and the block's size. From the largest, each takes the lowest gap."""
    offsets = [0] * len(stays)
    placed: list[tuple[int, int, _Stay]] = []
    for index in sorted(range(len(stays)), key=lambda index: -stays[index].size):
        stay, start = stays[index], 0
        size = round_up(stay.size, _ALIGNMENT)
        for low, high, _ in sorted(
            a for a in placed if a[2].first <= stay.last and stay.first <= a[2].last
        ):
            if low >= start + size:
                break
            start = max(start, high)
        offsets[index] = start
        placed.append((start, start + size, stay))
    return offsets, max(high for _, high, _ in placed)
