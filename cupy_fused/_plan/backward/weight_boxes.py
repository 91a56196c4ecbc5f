"""Tiles of a weight and boxes of positions, in the terms of grad/boxes.cuh."""

import itertools
from collections.abc import Sequence
from functools import partial
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from ..._problem.layout import Shape, dense_strides
from ..arguments import Arguments
from ..conv import tables
from ..conv.axes import Axis
from ..conv.tables import Column
from ..launch import ceil_div, divisor, round_up
from .factors import Factors, numbering


class Reach(NamedTuple):
    """One axis of the shifted box. The steps count staged coordinates."""

    extent: int
    stretch: int
    step: int
    tap_step: int
    position_step: int


class Box(NamedTuple):
    sizes: Shape
    words: int
    """Along the samples."""
    reaches: tuple[Reach, ...]
    positions: int
    staged: int
    """Positions of the shifted factor."""

    def pitch(self, room: int) -> int:
        """Of the shifted chunks. Four positions of two chunks then lie in different banks."""
        return round_up(room, 8) + 1 + 3 * (self.reaches[2].position_step % 2)


class WeightTiling(NamedTuple):
    layout: Any
    """The kernel's own record, with `dense_chunks`, `shifted_chunks` and `window`."""
    box: Box
    tiles: Shape
    """Along groups, dense channels, shifted channels and the filter's three axes."""
    boxes: Shape
    """Along samples and the three axes."""
    parts: int = 1


class Placing(NamedTuple):
    """Of one factor's box in shared memory, in bytes."""

    start: int
    chunk_pitch: int = 0
    limb_pitch: int = 0
    at_once: int = 32
    """The positions that a warp stages together."""


def whole_batch(chunks: int, most: int) -> int:
    batch = ceil_div(chunks, ceil_div(chunks, most))
    while chunks % batch:
        batch -= 1
    return batch


def windows_of(taps: Shape) -> list[Shape]:
    """Whole filters, planes and rows, then pieces of a row."""
    _, height, width = taps
    pieces = {ceil_div(width, ceil_div(width, most)) for most in (1, 8, 32, 128)}
    rows = {ceil_div(height, ceil_div(height, most)) for most in (1, 4, 8, height)}
    windows = {taps, *((1, count, width) for count in rows), *((1, 1, size) for size in pieces)}
    return sorted(window for window in windows if prod(window) <= 384)


def stacked_layouts(options: Sequence[Any]) -> Any:
    layout = tables.stacked(options)
    return layout._replace(window=tuple(np.array([each.window for each in options]).T))


def with_boxes(
    factors: Factors, layout: Any, limits: Column, word: int, roughly: bool, multiple: int = 8
) -> WeightTiling:
    """Each layout of a table with boxes of up to its limit of positions; see tables.py."""
    words = ceil_div(factors.samples, word)
    limits = np.minimum(512, limits).tolist()
    shapes = {
        most: np.array([(*box, n) for box, n in _box_shapes(factors.sizes, words, most, roughly)])
        for most in set(limits)
    }
    of = np.repeat(np.arange(len(limits)), [len(shapes[most]) for most in limits])
    *sizes, box_words = np.concatenate([shapes[most] for most in limits]).T
    layout = tables.taken(layout, of)

    reaches = tuple(map(_reach, factors.shifted.axes, sizes, layout.window))
    staged = box_words * prod(reach.extent for reach in reaches)
    positions = round_up(box_words * prod(sizes), multiple)
    tiles = (
        factors.groups,
        ceil_div(factors.dense.channels, 4 * layout.dense_chunks),
        ceil_div(factors.shifted.channels, 4 * layout.shifted_chunks),
        *map(ceil_div, factors.taps, layout.window),
    )
    boxes = (ceil_div(words, box_words), *map(ceil_div, factors.sizes, sizes))
    box = Box(tuple(sizes), box_words, reaches, positions, staged)
    return WeightTiling(layout, box, tiles, boxes)


def _box_shapes(sizes: Shape, words: int, most: int, roughly: bool) -> set[tuple[Shape, int]]:
    """Each axis is cut evenly, and gets the positions that the faster axes leave."""
    shapes = set()
    budgets = {max(8, int(most * 0.75**i)) for i in range(0, 8, 2 if roughly else 1)} | {8}
    for budget, width in itertools.product(budgets, (512,) if roughly else (16, 32, 64, 128, 512)):
        if roughly and sizes[1] > 1:
            width = 32
        box = []
        for size in (*sizes[::-1], words):
            box.append(ceil_div(size, ceil_div(size, max(1, min(budget, width)))))
            budget = width = budget // box[-1]
        shapes.add((tuple(box[2::-1]), box[3]))
    return shapes


def _reach(axis: Axis, size: int, taps: int) -> Reach:
    common = gcd(axis.stride, axis.dilation)
    stride, dilation = axis.stride // common, axis.dilation // common
    shared = (size - 1) * stride + (taps - 1) * dilation + 1
    overlapping = shared, shared, common, dilation * (taps > 1), stride * (size > 1)
    apart = size * taps, size, axis.stride, size, 1
    return Reach._make(map(partial(np.where, shared < size * taps), overlapping, apart))


def summing_blocks(factors: Factors, tiling: WeightTiling) -> int:
    """Those that have totals of the same channels; see grad/box_totals.cuh."""
    _, dense_tiles, shifted_tiles, *windows = tiling.tiles
    return tiling.parts * prod(windows) * (shifted_tiles if factors.sums_dense else dense_tiles)


def totals_bytes(factors: Factors, layout: Any) -> int:
    """Of one row in shared memory."""
    chunks: int = (
        factors.sums_dense * layout.dense_chunks + factors.sums_shifted * layout.shifted_chunks
    )
    return 16 * chunks


def boxing(
    factors: Factors, tiling: WeightTiling, placings: Sequence[Placing], zeros: int, word: int = 1
) -> Arguments:
    layout, box = tiling.layout, tiling.box
    extents = tuple(reach.extent for reach in box.reaches)
    steps = [*zip(dense_strides(extents), box.reaches, strict=True)]
    plain = [Reach(size, size, 1, 0, 1) for size in box.sizes]
    groups, dense_tiles, shifted_tiles, *windows = tiling.tiles
    return {
        "dense": factors.dense.arguments(),
        "shifted": factors.shifted.arguments(),
        "dense_box": _box(plain, box.positions, layout.dense_chunks, placings[0]),
        "shifted_box": _box(box.reaches, box.staged, layout.shifted_chunks, placings[1]),
        "windows": numbering(tuple(windows)),
        "shifted_tiles": divisor(shifted_tiles),
        "dense_tiles": divisor(dense_tiles),
        "groups": divisor(groups),
        "parts": tiling.parts,
        "line_chunks": divisor(layout.shifted_chunks),
        "window": numbering(layout.window),
        "boxes": numbering(tiling.boxes[1:]),
        "box_samples": box.words * word,
        "box_count": prod(tiling.boxes),
        "tap_steps": [16 * step * reach.tap_step for step, reach in steps],
        "position_steps": [16 * step * reach.position_step for step, reach in steps],
        "sample_step": 16 * prod(extents),
        "zeros": zeros,
    }


def _box(reaches: Sequence[Reach], positions: int, chunks: int, placing: Placing) -> Arguments:
    return {
        "extents": numbering(tuple(reach.extent for reach in reaches)),
        "axes": [{"stretch": divisor(reach.stretch), "step": reach.step} for reach in reaches],
        "rounds": divisor(ceil_div(positions, placing.at_once)),
        "positions": positions,
        "chunks": chunks,
        "start": placing.start,
        "chunk_pitch": placing.chunk_pitch,
        "limb_pitch": placing.limb_pitch,
    }
