"""Takes a call through its stages, wherever the pieces are computed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, product
from typing import Any

import numpy as np

from ..._problem.layout import Shape
from ..._problem.spans import Run
from ..._runtime import Array, view_of
from ..._runtime.transfer import Part
from ..pieces import TABLE_ARRAYS, Reads, Stage, blend, measure_piece, moments
from .destination import Destination


class Sweeps(ABC):
    def __init__(
        self, arrays: Sequence[Array], scalars: Sequence[float], advance: Callable[[], object]
    ) -> None:
        """`advance` is called after each piece."""
        self._arrays = list(arrays)
        self._scalars = scalars
        self._advance = advance

    def run(self, stages: Sequence[Stage], out: Array, slot: int) -> None:
        """`slot` is that of `out`."""
        *measuring, last = stages
        # A new result has the slot after the arguments, which is a table's here.
        is_read = slot < len(self._arrays) and any(
            source.slot == slot and not source.level for source in last.sources
        )
        totals = [self._measure(stage) for stage in measuring]
        own = zip(out.shape[::-1], out.strides[::-1], strict=True)
        kept = dict(zip(reversed(last.axes), own, strict=False))
        shape, strides = zip(*(kept.get(i, (1, 0)) for i in range(len(last.spans))), strict=True)
        out = replace(out, shape=shape, strides=strides)
        self._write(last, Destination(out, last.spans, is_read))
        for stage, total in zip(measuring, totals, strict=True):
            assert stage.measurement is not None
            if (given := stage.measurement.given).momentum:
                statistics = moments.channel_statistics(total)
                for running, measured in zip((given.mean, given.variance), statistics, strict=True):
                    blend(self._arrays[running.slot], measured, self._scalars[given.momentum.slot])

    @abstractmethod
    def _pieces(self, stage: Stage) -> Iterator[tuple[Shape, list[Array]]]:
        """In the order of their indices, each with its parts of the stage's sources."""

    @abstractmethod
    def _write(self, stage: Stage, destination: Destination) -> None: ...

    def _measure(self, stage: Stage) -> np.ndarray:
        """Returns the moments, and adds the table that later stages read to the arrays."""
        assert stage.measurement is not None
        axes, group_channels, _, given = stage.measurement
        sizes = (1 if axis in axes else sum(each) for axis, each in enumerate(stage.chunks()))
        total = np.empty([*sizes, moments.FIELDS])
        for piece, arrays in self._pieces(stage):
            spans = enumerate(stage.spans_of(piece))
            place = tuple(slice(1) if i in axes else span.result.as_slice for i, span in spans)
            found = measure_piece(stage, self._scalars, piece, arrays)
            if any(piece[axis] for axis in axes):
                found = moments.merge(np.concatenate([total[place], found], axes[0]), axes)
            total[place] = found
            self._advance()
        table = moments.coefficients(total, group_channels, self._scalars[given.eps.slot])
        self._arrays += (view_of("a table", table[..., index]) for index in range(TABLE_ARRAYS))
        return total


def parts_of(array: Array, reads: Reads) -> Iterator[Part]:
    host = array.as_numpy()
    for corner, runs in placed_runs(reads):
        index: list[Any] = [run.as_slice for run in runs]
        yield Part(corner, host[..., *index])


def placed_runs(reads: Reads) -> Iterator[tuple[Shape, tuple[Run, ...]]]:
    """Each box that a piece reads, after its corner in the piece."""
    starts = (accumulate((run.length for run in runs[:-1]), initial=0) for runs in reads)
    return zip(product(*starts), product(*reads), strict=True)
