"""Device copies of host arrays, and the bands in which they travel."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from math import prod
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from .._problem.layout import ITEM_SIZES, Layout, Shape, dense_strides, in_bytes
from . import bus
from .arrays import Array
from .gpu import cupy
from .libraries import CUPY

Box = Sequence[range]


class Part(NamedTuple):
    """Elements on the host, and where they start in a copy."""

    corner: Shape
    values: np.ndarray

    @classmethod
    def whole(cls, array: Array) -> "Part":
        return cls((0,) * len(array.shape), array.as_numpy())


class DeviceCopy:
    """Room on the current device: dense, in `like`'s axis order, and broadcast where that is."""

    def __init__(self, like: Array, device: int) -> None:
        self._shape, self._order = _distinct_shape(like), _order(like)
        strides = in_bytes(uploaded_layout(like).strides, like.dtype)
        memory = cupy.cuda.alloc(prod(self._shape) * ITEM_SIZES[like.dtype])
        self.array = Array(memory, CUPY, memory.ptr, like.shape, strides, like.dtype, device)

    def uploads(self, *parts: Part) -> list[bus.Band]:
        return self._bands(parts, to_card=True)

    def downloads(self, *parts: Part) -> list[bus.Band]:
        return self._bands(parts, to_card=False)

    def _bands(self, parts: Sequence[Part], to_card: bool) -> list[bus.Band]:
        """They keep this copy's memory alive."""
        array, item_size = self.array, ITEM_SIZES[self.array.dtype]
        return [
            bus.Band(
                array.pointer + sum(map(mul, (side.start for side in box), array.strides)),
                prod(map(len, box)) * item_size,
                to_card,
                partial(self._exchange, box, parts, to_card),
            )
            for box in _boxes(self._shape, self._order, bus.BAND_BYTES // item_size)
        ]

    def _exchange(self, box: Box, parts: Sequence[Part], to_card: bool, pinned: Any) -> None:
        native = parts[0].values.dtype.newbyteorder("=")
        band = np.ndarray(tuple(map(len, box)), native, pinned, strides=self.array.strides)
        first = [side.start for side in box]
        for corner, values in parts:
            in_band = _clipped(band, first, values, corner)
            in_part = _clipped(values, corner, band, first)
            if to_card:
                in_band[...] = in_part
            else:
                in_part[...] = in_band


def uploaded_layout(array: Array) -> Layout:
    steps = zip(dense_strides(_distinct_shape(array), _order(array)), array.strides, strict=True)
    return Layout(array.shape, tuple(dense if given else 0 for dense, given in steps), array.dtype)


def _distinct_shape(array: Array) -> Shape:
    axes = zip(array.shape, array.strides, strict=True)
    return tuple(size if stride else min(size, 1) for size, stride in axes)


def _order(array: Array) -> list[int]:
    return sorted(range(len(array.shape)), key=lambda axis: -abs(array.strides[axis]))


def _boxes(shape: Shape, order: Sequence[int], most: int) -> Iterator[Box]:
    """Cuts a dense array into boxes of at most so many elements that lie side by side."""
    if 0 in shape:
        return
    sides: dict[int, list[range]] = {}
    for axis in reversed(order):
        size, step = shape[axis], max(most, 1)
        sides[axis] = [range(start, min(start + step, size)) for start in range(0, size, step)]
        most //= size
    for chosen in product(*(sides[axis] for axis in order)):
        yield [chosen[order.index(axis)] for axis in range(len(shape))]


def _clipped(
    array: np.ndarray, corner: Sequence[int], other: np.ndarray, other_corner: Sequence[int]
) -> np.ndarray:
    """What `array` has in common with `other`, given where each of them starts."""
    axes = zip(corner, other_corner, other.shape, strict=True)
    index: list[Any] = [slice(max(at - own, 0), max(at + n - own, 0)) for own, at, n in axes]
    return array[..., *index]
