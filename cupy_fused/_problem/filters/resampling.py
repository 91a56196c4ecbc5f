"""Upsampling, filtering and downsampling along one axis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..layout import Shape
from ..spans import Run, Span, Spans, plain_spans, result_shape_of
from .borders import extended, reads_for, result_runs
from .filter import MODES, Filter, Taps
from .sums.banded import banded_sums, block_rows
from .sums.nonfinite import contained, is_finite
from .sums.views import dense, wide_type, working_order

# So many results of each phase in a piece repay making its bands.
_CYCLES = 64

RESAMPLING_MODES = (*MODES, "smooth", "line", "antisymmetric", "antireflect")
"""The last four mean what they do in `scipy.signal.upfirdn`."""


@dataclass(frozen=True, slots=True)
class Resampling(Filter):
    """result[i] is the sum of value[j] * weights[first + i * down - j * up], over every j that has
    a weight. Where the fill value is zero, what lies outside is left out."""

    axis: int
    up: int
    down: int
    first: int
    """It is not negative."""
    mode: str
    taps: Taps | None = None
    """In place of weights."""
    line_length: int | None = None
    """In a piece, the length of the whole axis, by which "line" finds its slope."""

    def filtered(self, x: np.ndarray, fill: complex, weights: Any) -> np.ndarray:
        taps = np.asarray(self.taps if weights is None else weights, wide_type(weights))
        order = working_order(x)
        x, axis = x.transpose(order), order.index(self.axis)
        shape = tuple(self.result_shape[each] for each in order)
        start, stop = self._stretch(Run(0, shape[axis]), len(taps))
        first = self.first - (len(taps) - 1) - start * self.up
        if self.mode != "constant" or fill:
            border = self.mode, fill, wide_type(x, fill), self.line_length
            x, start, stop = extended(x, axis, start, stop - start, *border), 0, stop - start

        # A band of one row has no zeros, and here reads so little that converting all would show.
        is_real = wide_type(x, taps) is np.float64
        skips = is_real and len(taps) <= self.down and is_finite(taps)
        skips = skips and block_rows(len(taps), self.up, self.down) == 1

        def sums(x: np.ndarray, taps: np.ndarray) -> np.ndarray:
            dtype, rates = wide_type(x, taps), (self.up, self.down, first)
            x = extended(x, axis, start, stop - start, "constant", 0, dtype)
            return banded_sums(
                x if skips else dense(x, dtype), axis, taps, np.empty(shape, dtype), *rates
            )

        return (sums if skips else partial(contained, sums))(x, taps[::-1]).transpose(
            np.argsort(order)
        )

    def spans(self, shape: Shape, edges: Sequence[Sequence[int]], *arrays: Shape) -> Spans:
        size, result_size = shape[self.axis], self.result_shape[self.axis]

        def span(run: Run) -> Span:
            if run.length == result_size:
                return Span(run, (Run(0, size),), offset=self.first)
            reads, origin = reads_for(*self._stretch(run, self._length(*arrays)), size, [self.mode])
            return Span(run, reads, offset=self.first + run.first * self.down - origin * self.up)

        spans = list(map(plain_spans, shape, edges))
        spans[self.axis] = tuple(map(span, result_runs(size, result_size, edges[self.axis])))
        return tuple(spans)

    def shortest_pieces(self, shape: Shape, halos: int, *arrays: Shape) -> dict[int, int]:
        taps = self._length(*arrays)
        return {
            self.axis: max(halos * (taps // self.up), min(_CYCLES * self.down, halos * taps), 1)
        }

    def for_piece(self, whole: Shape, piece: Sequence[Span]) -> "Resampling":
        span = piece[self.axis]
        # Only a piece that holds the axis's last element needs the slope.
        last = max(run.first + run.length for run in span.reads)
        return replace(
            self,
            result_shape=result_shape_of(piece),
            first=span.offset,
            line_length=self.line_length or (last if self.mode == "line" else None),
        )

    def _length(self, *arrays: Shape) -> int:
        return arrays[0][0] if self.taps is None else len(self.taps)

    def _stretch(self, results: Run, taps: int) -> tuple[int, int]:
        """Where the values that these results take start and stop. There is at least one."""
        at = self.first + results.first * self.down
        start = min(-((taps - 1 - at) // self.up), at // self.up)
        return start, (at + (results.length - 1) * self.down) // self.up + 1
