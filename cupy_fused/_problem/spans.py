"""Parts of one axis: what a piece computes, and what it reads for that."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple


class Run(NamedTuple):
    """Neighbouring elements: forward, or mirrored (step -1)."""

    first: int
    length: int
    step: int = 1

    @property
    def as_slice(self) -> slice:
        stop = self.first + self.step * self.length
        return slice(self.first, stop if stop >= 0 else None, self.step)


class Span(NamedTuple):
    result: Run
    reads: tuple[Run, ...]
    """End to end, they are the piece's input."""
    padding: tuple[int, int] = (0, 0)
    """Of the piece's own convolution or pool, or what its upsampling crops."""
    offset: int = 0
    """Of the piece's own filter: how its result lies against its input."""
    inner: tuple["Span", ...] = ()
    """If it leads through several operations with halos, the span of each."""

    def through(self, level: int) -> "Span":
        return self.inner[level] if self.inner else self

    @property
    def input_length(self) -> int:
        return sum(run.length for run in self.reads)


Spans = tuple[tuple[Span, ...], ...]
"""For each axis. A piece is one span of each."""


def plain_spans(size: int, edges: Sequence[int]) -> tuple[Span, ...]:
    runs = (Run(start, stop - start) for start, stop in pairwise((0, *edges, size)))
    return tuple(Span(run, (run,)) for run in runs)


def result_shape_of(piece: Sequence[Span]) -> tuple[int, ...]:
    return tuple(span.result.length for span in piece)
