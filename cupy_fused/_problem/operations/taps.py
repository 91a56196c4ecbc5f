"""What each tap of a filter meets. Padding is never made, since it may dwarf input and result."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..layout import Shape, resized

PERIODIC_MODES = ("circular", "symmetric", "reflect")


class Window(NamedTuple):
    """A filter along one axis."""

    taps: int
    stride: int
    dilation: int
    padding: tuple[int, int]
    padding_mode: str

    @property
    def reach(self) -> int:
        return self.dilation * (self.taps - 1) + 1


class Reach(NamedTuple):
    """One tap on one axis, from the positions of the dense side to those of the padded side.

    The dense side is a convolution's result, or the input of a transposed one.
    """

    axis: int
    length: int
    inside: slice
    met: slice
    outside: np.ndarray
    """Empty if the padding is zeros."""
    repeated: np.ndarray

    def gather(self, padded: np.ndarray) -> np.ndarray:
        part = padded[self._at(self.met)]
        if part.shape[self.axis] == self.length:
            return part
        dense = np.zeros(resized(padded.shape, self.axis, self.length), padded.dtype)
        dense[self._at(self.inside)] = part
        dense[self._at(self.outside)] = padded[self._at(self.repeated)]
        return dense

    def spread(self, dense: np.ndarray, padded: np.ndarray) -> None:
        """The adjoint of `gather`, added to `padded`."""
        padded[self._at(self.met)] += dense[self._at(self.inside)]
        np.add.at(padded, self._at(self.repeated), dense[self._at(self.outside)])

    def _at(self, index: Any) -> tuple[Any, ...]:
        return (*[slice(None)] * self.axis, index)


class Taps:
    def __init__(self, windows: Sequence[Window], dense: Shape, padded: Shape) -> None:
        self._windows, self._dense, self._padded = windows, dense, padded
        # Axes that shrink go first, so that nothing in between is larger than both sides.
        self._axes = sorted(range(2, len(dense)), key=lambda i: dense[i] / max(padded[i], 1))

    def gather(self, padded: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
        """Each tap, with what it meets at each position of the dense side."""

        def along(axes: Sequence[int], array: np.ndarray, tap: dict[int, int]) -> Iterator[Any]:
            if not axes:
                yield _in_order(tap), array
                return
            for index, reach in self._reaches(axes[0]):
                yield from along(axes[1:], reach.gather(array), tap | {axes[0]: index})

        return along(self._axes, padded, {})

    def spread(self, terms: Callable[[Any], np.ndarray]) -> np.ndarray:
        """Adds each tap's terms, one for each dense position, to what the tap meets from there."""

        def along(axes: Sequence[int], tap: dict[int, int]) -> np.ndarray:
            if not axes:
                return terms(_in_order(tap))
            total = None
            for index, reach in self._reaches(axes[0]):
                part = along(axes[1:], tap | {axes[0]: index})
                if total is None:
                    total = np.zeros(
                        resized(part.shape, axes[0], self._padded[axes[0]]), part.dtype
                    )
                reach.spread(part, total)
            assert total is not None
            return total

        return along(self._axes, {})

    def _reaches(self, axis: int) -> Iterator[tuple[int, Reach]]:
        window, length, size = self._windows[axis - 2], self._dense[axis], self._padded[axis]
        stride = window.stride
        for tap in range(window.taps):
            start = tap * window.dilation - window.padding[0]
            first, end = (min(max(0, -((start - at) // stride)), length) for at in (0, size))
            met = slice(start + first * stride, start + end * stride, stride)
            outside = repeated = np.arange(0)
            if window.padding_mode != "zeros":
                outside = np.r_[:first, end:length]
                repeated = repeated_at(start + outside * stride, size, window.padding_mode)
            inside = slice(first, end)
            yield (
                tap,
                Reach(axis, length, inside, met if end > first else slice(0), outside, repeated),
            )


def period_of(size: int, mode: str) -> int:
    """Of an axis that is mirrored or wrapped without end."""
    return max(1, {"circular": size, "symmetric": 2 * size, "reflect": 2 * size - 2}[mode])


def repeated_at(positions: np.ndarray, size: int, mode: str) -> np.ndarray:
    """The elements that stand at these positions of an axis that is padded without end."""
    if mode == "replicate":
        return positions.clip(0, size - 1)
    period = period_of(size, mode)
    at = positions % period
    return np.where(at < size, at, period - at - (mode == "symmetric"))


def _in_order(tap: dict[int, int]) -> Shape:
    return tuple(tap[axis] for axis in sorted(tap))
