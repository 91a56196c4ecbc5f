"""What the ways of computing a correlation are compared by. The rates are an H100's."""

from typing import Protocol

from ..builder import Builder
from ..card import Card

_CYCLES_PER_SECOND = 1.75e9
_SLOTS_PER_CYCLE = 128
_BYTES_PER_CYCLE = 12


class Way(Protocol):
    def seconds(self, builder: Builder) -> float: ...

    def launch(self, builder: Builder) -> None: ...


def seconds(card: Card, threads: int, slots: float, latency: float) -> float:
    """Of threads that each issue so many instructions, at most one in `latency` cycles."""
    sharing = threads / (card.multiprocessors * _SLOTS_PER_CYCLE)
    return slots * max(sharing, latency) / _CYCLES_PER_SECOND


def moving_seconds(card: Card, size: float) -> float:
    return size / (card.multiprocessors * _BYTES_PER_CYCLE * _CYCLES_PER_SECOND)
