"""Filters that work along one axis after the other."""

from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from ..integers import truncated
from ..layout import Shape
from .borders import along, extended
from .filter import Filter, FilterInputs, Taps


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

    def compute(self, *inputs: Any) -> Any:
        x, fill, imaginary_fill, _ = FilterInputs(*inputs)

        def term(passes: tuple[Pass, ...]) -> np.ndarray:
            if not np.iscomplexobj(x):
                return self._term(x, fill or 0.0, passes)
            result = self._term(x.real, fill or 0.0, passes).astype(complex)
            result.imag = self._term(x.imag, imaginary_fill or 0.0, passes)
            return result

        if self.combination == "magnitude":
            total = reduce(np.add, (np.square(self._rounded(term(each))) for each in self.terms))
            return np.sqrt(total.astype(np.float64) if self.rounding else total)
        *others, last = self.terms
        if not others:
            return term(last)
        total = reduce(np.add, (self._rounded(term(each)) for each in others))
        return np.add(total, self._rounded(term(last)), dtype=np.float64 if self.rounding else None)

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        return truncated(values, self.rounding) if self.rounding else values

    def _term(self, x: np.ndarray, fill: float, passes: tuple[Pass, ...]) -> np.ndarray:
        x = x.astype(np.float64)
        for index, (axis, taps, before, mode) in enumerate(passes):
            size = x.shape[axis]
            x = self._rounded(x).astype(np.float64) if index else x
            padded = extended(x, axis, np.arange(size + len(taps) - 1) - before, mode, fill)
            x = np.zeros(x.shape)
            for t, tap in enumerate(taps):
                x += tap * padded[along(axis, slice(t, t + size))]
        box = (slice(at, at + n) for at, n in zip(self.first, self.result_shape, strict=True))
        return x[..., *box]
