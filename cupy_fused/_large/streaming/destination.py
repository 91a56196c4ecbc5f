"""Where the results of pieces go. In place, they wait until no later piece reads what is there."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, product

import numpy as np

from ..._problem.layout import Shape
from ..._problem.spans import Run, Span, Spans
from ..._runtime import Array
from ..._runtime.transfer import Part

_Stretch = tuple[Run, int]
"""Of a span's result, with the index of the last span that reads it."""


class Destination:
    def __init__(self, out: Array, spans: Spans, is_read: bool) -> None:
        self.out, self._spans = out, spans
        self._stretches = [
            _by_last_reader(each) if is_read else [[(s.result, i)] for i, s in enumerate(each)]
            for each in spans
        ]
        self._waiting: dict[Shape, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)

    def parts(self, piece: Shape) -> list[Part]:
        """To be filled with the piece's result. Pieces come in the order of their indices."""
        whole, parts = self.out.as_numpy(), []
        firsts = [spans[i].result.first for spans, i in zip(self._spans, piece, strict=True)]
        for box in product(*(each[i] for each, i in zip(self._stretches, piece, strict=True))):
            runs, reader = zip(*box, strict=True)
            target = place = whole[tuple(run.as_slice for run in runs)]
            if reader > piece:
                target = np.empty_like(place)
                self._waiting[reader].append((place, target))
            corner = tuple(run.first - first for run, first in zip(runs, firsts, strict=True))
            parts.append(Part(corner, target))
        return parts

    def release(self, piece: Shape) -> None:
        """Once this piece and all before it have filled their parts."""
        for place, values in self._waiting.pop(piece, ()):
            place[...] = values


def _by_last_reader(spans: Sequence[Span]) -> list[list[_Stretch]]:
    """For each span of an axis that is both the input's and the result's."""
    runs = [[span.result, *span.reads] for span in spans]
    ends = [[(run.first, run.first + run.length) for run in each] for each in runs]
    edges = np.unique([end for each in ends for pair in each for end in pair])
    readers = np.zeros(len(edges), int)
    for index, each in enumerate(ends):
        for pair in each:
            readers[slice(*edges.searchsorted(pair))] = index

    def stretches(result: Sequence[int]) -> list[_Stretch]:
        found = []
        for reader, group in groupby(range(*edges.searchsorted(result)), readers.item):
            first, *others = group
            start, stop = edges.item(first), edges.item(first + len(others) + 1)
            found.append((Run(start, stop - start), reader))
        return found

    return [stretches(each[0]) for each in ends]
