"""Upsampling, filtering and downsampling along one axis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from ..layout import Shape
from ..spans import Run, Span, Spans, plain_spans, result_shape_of
from .borders import extended, reads_for, result_runs
from .filter import MODES, Filter, Taps
from .sums.banded import banded_sums, block_rows
from .sums.nonfinite import contained, contained_in_few, is_finite
from .sums.phases import phase_count, phase_sums
from .sums.views import dense, part, wide_type, working_order

# So many results of each phase in a piece repay making its bands.
_CYCLES = 64

# Going phase by phase costs so many products' time for each. Up to _SMALL, that beats the bands.
_PHASE, _SMALL = 10_000, 80_000
_MOST_PHASES = 32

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
        if self.mode == "constant" and not fill:  # Along a short axis most taps meet only zeros.
            skipped = min(max(self.first - (x.shape[self.axis] - 1) * self.up, 0), len(taps) - 1)
            end = max(self.first + (self.result_shape[self.axis] - 1) * self.down, skipped) + 1
            if skipped or end < len(taps):
                fewer = replace(self, first=self.first - skipped)
                return fewer._sums(x, fill, taps[skipped:end])
        return self._sums(x, fill, taps)

    def _sums(self, x: np.ndarray, fill: complex, taps: np.ndarray) -> np.ndarray:
        order, back = working_order(x)
        x, axis = x.transpose(order), order.index(self.axis)
        shape = tuple(self.result_shape[each] for each in order)
        products = prod(shape) * len(taps) // self.up
        is_small = phase_count(self.up, self.down) * _PHASE + products + x.size <= _SMALL
        if (is_small or self.share_read(len(taps)) < 1) and is_finite(taps):
            out = np.empty(shape, wide_type(x, taps, fill))
            for run in [Run(0, shape[axis])] if is_small else self._by_border(x.shape[axis], taps):
                start, stop = self._stretch(run, len(taps))
                met = extended(x, axis, start, stop - start, *self._border(x, fill))
                rates = self._rates(run, start, taps)
                phase_sums(met, axis, taps[::-1], part(out, axis, run.first, run.length), *rates)
            return out.transpose(back)

        start, stop = self._stretch(run := Run(0, shape[axis]), len(taps))
        rates = self._rates(run, start, taps)
        if self.mode != "constant" or fill:
            x = extended(x, axis, start, stop - start, *self._border(x, fill))
            start, stop = 0, stop - start

        def sums(x: np.ndarray, taps: np.ndarray) -> np.ndarray:
            dtype = wide_type(x, taps)
            x = dense(extended(x, axis, start, stop - start, "constant", 0, dtype), dtype)
            return banded_sums(x, axis, taps, np.empty(shape, dtype), *rates)

        way = contained_in_few if self.down > self.up and is_finite(taps) else contained
        return way(sums, x, taps[::-1]).transpose(back)

    def share_read(self, taps: int) -> float:
        """Of its value, by NumPy. Under 1 if it has so few taps that it skips the rest."""
        phases, rows = phase_count(self.up, self.down), block_rows(taps, self.up, self.down)
        skips = 2 * taps <= self.down and (phases <= _MOST_PHASES or rows == 1)
        return taps / self.down if skips else 1

    def extended_size(self, taps: int) -> int:
        """Of the axis with as much of the border as the results take."""
        start, stop = self._stretch(Run(0, self.result_shape[self.axis]), taps)
        return stop - start

    def spans(self, shape: Shape, edges: Sequence[Sequence[int]], *arrays: Shape) -> Spans:
        size, result_size = shape[self.axis], self.result_shape[self.axis]

        def span(run: Run) -> Span:
            if run.length == result_size:
                return Span(run, (Run(0, size),), offset=self.first)
            reads, origin = reads_for(
                *self._stretch(run, self.tap_count(*arrays)), size, [self.mode]
            )
            return Span(run, reads, offset=self.first + run.first * self.down - origin * self.up)

        spans = list(map(plain_spans, shape, edges))
        spans[self.axis] = tuple(map(span, result_runs(size, result_size, edges[self.axis])))
        return tuple(spans)

    def shortest_pieces(self, shape: Shape, halos: int, *arrays: Shape) -> dict[int, int]:
        taps = self.tap_count(*arrays)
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

    def _border(self, x: np.ndarray, fill: complex) -> tuple[str, complex, Any, int | None]:
        return self.mode, fill, wide_type(x, fill), self.line_length

    def _rates(self, results: Run, start: int, taps: np.ndarray) -> tuple[int, int, int]:
        """As `banded_sums` takes them, for these results and the values from `start` on."""
        at = self.first + results.first * self.down
        return self.up, self.down, at - (len(taps) - 1) - start * self.up

    def _by_border(self, size: int, taps: np.ndarray) -> list[Run]:
        """Sets apart the results that read beyond an end, so that the others need no copy."""
        count = self.result_shape[self.axis]
        ends = (-((self.first - at) // self.down) for at in (len(taps) - 1, size * self.up))
        edges = sorted({end for end in ends if 0 < end < count})
        return [span.result for span in plain_spans(count, edges)]

    def tap_count(self, *arrays: Shape) -> int:
        return arrays[0][0] if self.taps is None else len(self.taps)

    def _stretch(self, results: Run, taps: int) -> tuple[int, int]:
        """Where the values that these results take start and stop. There is at least one."""
        at = self.first + results.first * self.down
        start = min(-((taps - 1 - at) // self.up), at // self.up)
        return start, (at + (results.length - 1) * self.down) // self.up + 1
