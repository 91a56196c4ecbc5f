"""Cuts one axis of a result into spans, and finds the input that each of them needs."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from .._problem.ops import Convolution


class Run(NamedTuple):
    """Neighbouring elements: forward, mirrored (step -1), or one repeated (step 0)."""

    first: int
    length: int
    step: int = 1

    @property
    def distinct(self) -> slice:
        """Without the repeats."""
        stop = self.first + (self.step * self.length if self.step else 1)
        return slice(self.first, stop if stop >= 0 else None, self.step or 1)


class Span(NamedTuple):
    result: Run
    reads: tuple[Run, ...]
    """End to end, they are the piece's input."""
    padding: tuple[int, int] = (0, 0)
    """Of the piece's own convolution."""

    @property
    def input_length(self) -> int:
        return sum(run.length for run in self.reads)


def plain_spans(size: int, edges: Sequence[int]) -> tuple[Span, ...]:
    runs = (Run(start, stop - start) for start, stop in pairwise((0, *edges, size)))
    return tuple(Span(run, (run,)) for run in runs)


def convolved_spans(
    op: Convolution, axis: int, size: int, taps: int, edges: Sequence[int]
) -> tuple[Span, ...]:
    """Cuts a spatial axis of the result in the proportions in which `edges` cut the input."""
    result_size = op.result_shape[2 + axis]
    stride, before = op.stride[axis], op.padding[axis][0]
    reach = op.dilation[axis] * (taps - 1) + 1
    cuts = sorted({-(-edge * result_size // size) for edge in edges} - {result_size})
    if not op.transposed:
        # A piece that lay wholly in the padding would have no input.
        cuts = [cut for cut in cuts if stride - reach < cut * stride - before < size]
    if not cuts:
        return (Span(Run(0, result_size), (Run(0, size),), op.padding[axis]),)

    def forward(result: Run) -> Span:
        start = result.first * stride - before
        stop = start + (result.length - 1) * stride + reach
        if op.padding_mode != "zeros":
            return Span(result, tuple(_continued(start, stop, size, op.padding_mode)))
        # Zeros are left to the piece, since they come after `pre`.
        first, end = max(start, 0), min(stop, size)
        return Span(result, (Run(first, end - first),), (first - start, stop - end))

    def transposed(result: Run) -> Span:
        start = result.first + before
        stop = start + result.length
        first = min(max(0, -((reach - 1 - start) // stride)), start // stride, size - 1)
        last = min((stop - 1) // stride, size - 1)
        cropped = start - first * stride, max(0, last * stride + reach - stop)
        return Span(result, (Run(first, last - first + 1),), cropped)

    results = (span.result for span in plain_spans(result_size, cuts))
    return tuple(map(transposed if op.transposed else forward, results))


def _continued(start: int, stop: int, size: int, mode: str) -> Iterator[Run]:
    """The elements at these coordinates of an axis that is padded without end."""
    while start < stop:
        if mode != "replicate":
            period = {"circular": size, "symmetric": 2 * size, "reflect": 2 * size - 2}[mode]
            at = start % period
            mirrored = Run(period - at - (mode == "symmetric"), period - at, -1)
            run = Run(at, size - at) if at < size else mirrored
        elif start < 0:
            run = Run(0, -start, 0)
        else:
            run = Run(start, size - start) if start < size else Run(size - 1, stop - start, 0)
        yield run._replace(length=min(run.length, stop - start))
        start += run.length
