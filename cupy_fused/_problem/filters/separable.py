"""Filters that work along one axis after the other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from ..integers import truncated
from ..layout import Shape
from ..spans import Run, Span, Spans, result_shape_of
from .borders import reads_for, result_runs
from .filter import Filter, Taps
from .passes import host_pass
from .sums.views import SHORT, part, wide_type, working_order


class Pass(NamedTuple):
    """result[i] is the sum of taps[t] * value[i - before + t] along the axis. Zero taps count."""

    axis: int
    taps: Taps
    before: int
    mode: str


@dataclass(frozen=True, slots=True)
class Separable(Filter):
    """Each term runs its passes in order, on different axes, and each pass pads its own input.

    Complex values are filtered part by part.
    """

    terms: tuple[tuple[Pass, ...], ...]
    """There is at least one. One without passes is the value itself."""
    combination: Literal["sum", "magnitude"]
    """The magnitude is the root of the sum of squares, which are not conjugated."""
    rounding: str | None
    """An integer type. Each pass, square and sum is converted to it, except the last result."""
    first: Shape
    """On each axis, the index in the value of the result's first element. Zeros, but in a piece."""

    def filtered(self, x: np.ndarray, fill: complex, weights: Any) -> np.ndarray:
        if self.is_copy(x.shape, x.dtype):
            return x
        # Equal taps are summed over all lines end to end, so a short axis may stay last.
        are_even = all(p.taps.count(p.taps[0]) == len(p.taps) for p in self.terms[0])
        order, back = working_order(x, 1 if are_even else SHORT)
        terms = (self._term(x.transpose(order), order, fill, each) for each in self.terms)
        return self.combined(terms).transpose(back)

    def is_copy(self, shape: Shape, dtype: Any) -> bool:
        """Whether assigning such a value to the result is all that it takes."""
        is_idle = self.terms == ((),) and self.combination == "sum" and shape == self.result_shape
        wraps_alike = "b" if self.rounding == "bool" else "biu"
        return is_idle and (not self.rounding or np.dtype(dtype).kind in wraps_alike)

    def spans(self, shape: Shape, edges: Sequence[Sequence[int]], *arrays: Shape) -> Spans:
        def along(axis: int) -> Iterator[Span]:
            size, first, (before, after) = shape[axis], self.first[axis], self.halo(axis)
            modes = {each.mode for term in self.terms for each in term if each.axis == axis}
            for run in result_runs(size, self.result_shape[axis], edges[axis]):
                at = first + run.first
                reads, origin = reads_for(at - before, at + run.length + after, size, modes)
                if run.length == self.result_shape[axis]:
                    reads, origin = (Run(0, size),), 0
                yield Span(run, reads, offset=at - origin)

        return tuple(tuple(along(axis)) for axis in range(len(shape)))

    def shortest_pieces(self, shape: Shape, halos: int, *arrays: Shape) -> dict[int, int]:
        return {axis: max(halos * sum(self.halo(axis)), 1) for axis in range(len(shape))}

    def for_piece(self, whole: Shape, piece: Sequence[Span]) -> "Separable":
        first = tuple(span.offset for span in piece)
        return replace(self, result_shape=result_shape_of(piece), first=first)

    def halo(self, axis: int) -> tuple[int, int]:
        passes = [each for term in self.terms for each in term if each.axis == axis]
        before = max([0, *(each.before for each in passes)])
        return before, max([0, *(len(each.taps) - 1 - each.before for each in passes)])

    def combined(self, terms: Iterator[np.ndarray]) -> np.ndarray:
        """Integers are squared and added in their own type, which wraps as it should."""
        if self.combination == "magnitude":
            total = reduce(np.add, (each * each for each in map(self.rounded, terms)))
            return np.sqrt(total, dtype=wide_type(total))
        if len(self.terms) == 1:
            return next(terms)
        total = reduce(np.add, map(self.rounded, islice(terms, len(self.terms) - 1)))
        return np.add(total, self.rounded(next(terms)), dtype=wide_type(total))

    def rounded(self, values: np.ndarray) -> np.ndarray:
        return truncated(values, self.rounding) if self.rounding else values

    def _term(
        self, x: np.ndarray, order: Shape, fill: complex, passes: tuple[Pass, ...]
    ) -> np.ndarray:
        """`x` has its axes in this order."""
        if wide_type(x) is np.complex128:
            real = self._term(x.real, order, fill.real, passes)
            result = np.empty(real.shape, complex)
            result.real, result.imag = real, self._term(x.imag, order, fill.imag, passes)
            return result
        if x.size != prod(self.result_shape):
            for place, axis in enumerate(order):
                if all(each.axis != axis for each in passes):
                    x = part(x, place, self.first[axis], self.result_shape[axis])
        for index, (axis, taps, before, mode) in enumerate(passes, 1):
            sizes = x.shape, order.index(axis), self.result_shape[axis]
            step = host_pass(taps, before - self.first[axis], mode, *sizes)
            x = step.run(
                x, fill.real, self.rounding if index < len(passes) else None, owns=index > 1
            )
        return x if passes else x.astype(float, copy=False)
