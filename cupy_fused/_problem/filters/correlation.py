"""Filters with a weight for each offset."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from ..layout import Shape, resized
from ..spans import Run, Span, Spans, result_shape_of
from .borders import extended, reads_for, result_runs
from .filter import Filter
from .stencils import Reach, Stencil, stencil_of
from .sums.choice import float_sums, integer_sums
from .sums.frame import Frame
from .sums.nonfinite import is_finite
from .sums.views import wide_type, working_order

LEAST_WEIGHT = 2.0**-52
"""`scipy.ndimage.correlate` skips those that are no larger."""

# The nanoseconds that the ways for large arrays take to start, and for each row of the weights, on
# one core of a 2.6 GHz Xeon.
_START, _ROW = 150_000, 30_000
# With more, an FFT may be quicker.
_MOST_ROWS = 9


class Sweep(NamedTuple):
    """One axis: result[i] is the sum of weights[t] * value[i - before + t]."""

    weight_axis: int | None
    """None stands for one tap."""
    before: int = 0
    """Any number: it may be negative, or exceed the taps."""
    mode: str = "constant"
    paired: bool = False
    """Nothing is summed: result[i] takes value[i] and weights[i]. Either may be broadcast."""


@dataclass(frozen=True, slots=True)
class Correlation(Filter):
    """Where the fill value is zero, what lies outside is left out of the sums."""

    sweeps: tuple[Sweep, ...]
    """For each axis of the value. Each axis of the weights is in one of them."""
    flipped: bool = False
    """Whether the weights run backwards, on all axes that are not paired."""
    conjugated: bool = False
    """Whether the weights are."""
    skips_zeros: bool = False
    """Whether a weight of at most LEAST_WEIGHT is left out, so that it spreads no NaN."""
    method: Literal["direct", "auto", "fft"] = "direct"
    """What is promised. With "direct", each element meets its own bound. With "auto" the error may
    be relative to the whole array. Only with "fft" may a NaN spread past the filter's reach."""
    integral: bool = False
    """Whether value and weights are integers, and the sums are exact modulo 2**64.

    A bool result is then whether the sum is not zero. Only without `pre`, and with a whole fill.
    """

    def filtered(self, x: np.ndarray, fill: complex, weights: Any) -> np.ndarray:
        weights, dtype = self._aligned(weights), wide_type(x, fill)
        if self.integral:
            dtype, fill = np.int64, (int(fill.real) + 2**63) % 2**64 - 2**63
            is_unsigned = np.result_type(x, weights) == np.uint64
            x, weights = x.astype(dtype), weights.astype(dtype)
        kind = np.promote_types(dtype, weights.dtype).kind
        stencil = _stencil(self.sweeps, x.shape, weights.shape, self.result_shape, kind)
        sums = stencil and stencil.sums(x, fill, weights, dtype)
        if sums is None or not is_finite(sums):
            sums = self._sums(x, fill, weights, dtype)
        return sums.view(np.uint64) if self.integral and is_unsigned else sums

    def _sums(self, x: np.ndarray, fill: complex, weights: np.ndarray, dtype: Any) -> np.ndarray:
        order, back = working_order(x)
        x, weights, before = x.transpose(order), weights.transpose(order), {}
        shape = tuple(self.result_shape[axis] for axis in order)
        for axis, (_, ahead, mode, paired) in enumerate(self.sweeps[axis] for axis in order):
            taps = weights.shape[axis]
            if paired:
                if taps == 1:  # Both may be broadcast.
                    x = np.broadcast_to(x, resized(x.shape, axis, shape[axis]))
                continue
            if mode != "constant" or fill:
                length = shape[axis] + max(taps - 1, 0)
                x, ahead = extended(x, axis, -ahead, length, mode, fill, dtype), 0
            if (taps, ahead, x.shape[axis]) != (1, 0, shape[axis]):
                before[axis] = ahead
        frame = Frame(x, weights, before, shape)
        if self.integral:
            return integer_sums(frame).transpose(back)
        return float_sums(frame, self.method, self.skips_zeros).transpose(back)

    def spans(self, shape: Shape, edges: Sequence[Sequence[int]], *arrays: Shape) -> Spans:
        def along(axis: int, taps: int) -> Iterator[Span]:
            _, before, mode, paired = self.sweeps[axis]
            size = shape[axis]
            for run in result_runs(size, self.result_shape[axis], edges[axis]):
                if run.length == self.result_shape[axis]:
                    yield Span(run, (Run(0, size),), offset=before)
                elif paired:
                    yield Span(run, (run,), offset=before)
                else:
                    start = run.first - before
                    reads, origin = reads_for(start, start + run.length + taps - 1, size, [mode])
                    yield Span(run, reads, offset=origin - start)

        return tuple(tuple(along(*each)) for each in enumerate(self.taps(*arrays)))

    def shortest_pieces(self, shape: Shape, halos: int, *arrays: Shape) -> dict[int, int]:
        return {axis: max(halos * (taps - 1), 1) for axis, taps in enumerate(self.taps(*arrays))}

    def for_piece(self, whole: Shape, piece: Sequence[Span]) -> "Correlation":
        pairs = zip(self.sweeps, piece, strict=True)
        sweeps = tuple(sweep._replace(before=span.offset) for sweep, span in pairs)
        return replace(self, result_shape=result_shape_of(piece), sweeps=sweeps)

    def paired_axes(self) -> dict[int, int]:
        paired = ((each.weight_axis, axis) for axis, each in enumerate(self.sweeps) if each.paired)
        return {own: axis for own, axis in paired if own is not None}

    def taps(self, weights: Shape) -> list[int]:
        """How many elements a result takes along each axis."""
        return [1 if own is None or paired else weights[own] for own, _, _, paired in self.sweeps]

    def turned(self, weights: np.ndarray) -> np.ndarray:
        """A view with the value's axes and directions."""
        order, index = _alignment(self.sweeps, self.flipped)
        return weights.transpose(order)[index]

    def _aligned(self, weights: np.ndarray) -> np.ndarray:
        """Turned, and with the values that multiply."""
        weights = self.turned(weights)
        if self.integral:
            return weights
        dtype = np.promote_types(weights.dtype, "f") if weights.dtype.kind in "fc" else float
        weights = weights.astype(dtype, copy=self.conjugated or self.skips_zeros)
        if self.conjugated:
            np.conjugate(weights, out=weights)
        if self.skips_zeros:
            for each in (weights.real, weights.imag) if weights.dtype.kind == "c" else (weights,):
                each[abs(each) <= LEAST_WEIGHT] = 0
        return weights


@lru_cache(maxsize=256)
def _alignment(sweeps: tuple[Sweep, ...], flipped: bool) -> tuple[Shape, tuple[slice | None, ...]]:
    """A transposition and an index that give weights the value's axes and directions."""
    order = tuple(each.weight_axis for each in sweeps if each.weight_axis is not None)
    steps = (slice(None, None, -1 if flipped and not each.paired else 1) for each in sweeps)
    pairs = zip(sweeps, steps, strict=True)
    return order, tuple(None if each.weight_axis is None else step for each, step in pairs)


@lru_cache(maxsize=64)
def _stencil(
    sweeps: tuple[Sweep, ...], x: Shape, weights: Shape, result: Shape, kind: str
) -> Stencil | None:
    if any(each.paired for each in sweeps):
        return None
    rows = min(prod(weights) // max(*weights, 1), _MOST_ROWS)
    reaches = [Reach(n, each.before, each.mode) for n, each in zip(weights, sweeps, strict=True)]
    return stencil_of(x, result, reaches, kind, _START + _ROW * rows)
