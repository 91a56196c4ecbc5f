"""The ways to lay a pass's output on the tiled kernel's axis of positions."""

import itertools
from collections.abc import Iterator
from math import gcd

from ..launch import ceil_div, round_up
from ..views import INNER
from . import tile_shrinking
from .axes import Axis
from .passes import Pass
from .shrinking import WINDOWS
from .tile_maps import can_walk_input, follows_samples
from .tile_shapes import Cutting, Windowing

# Positions within a panel are 32-bit.
MOST_PANEL_POSITIONS = 2**30


def _windowings(axis: Axis) -> Iterator[Windowing]:
    if axis.short_phases:
        yield windowing_of(axis, 1)
        return
    longest = ceil_div(max(axis.tap_counts), axis.stride // gcd(axis.stride, axis.dilation))
    for most in sorted({1, *(min(ceil_div(longest, pieces), 64) for pieces in (1, 2, 4))}):
        yield windowing_of(axis, most)


def windowing_of(axis: Axis, most: int) -> Windowing:
    common = gcd(axis.stride, axis.dilation)
    phases = axis.stride // common

    def lengths(taps: int) -> list[int]:
        return [len(range(phase, taps, phases)) for phase in range(min(phases, taps))]

    count = sum(ceil_div(length, most) for length in lengths(axis.taps))
    sizes = {length % most or most for taps in axis.tap_counts for length in lengths(taps)}
    most_taps = min(most, ceil_div(axis.taps, phases))
    return Windowing(
        count, phases, most_taps, axis.dilation // common, tuple(sorted({most, *sizes}))
    )


def cuttings_of(one: Pass) -> Iterator[Cutting]:
    depth, height, width = one.axes
    all_columns = list(_windowings(width))
    for rows in _windowings(height):
        counts = strip_counts(one, rows, all_columns[-1])
        for columns, strips in itertools.product(all_columns, counts):
            cutting = cutting_of(one, rows, columns, strips, spans=False)
            yield cutting
            # Spanning costs arithmetic for each position, and pays only in small samples.
            small = depth.output_size * cutting.plane_rows * cutting.row_pitch <= 4096
            if small and not one.per_sample:
                yield cutting_of(one, rows, columns, strips, spans=True)


def copied_cuttings(one: Pass) -> Iterator[Cutting]:
    """The copy engine takes whole rows, and goes on into the next sample at no cost."""
    _, height, width = one.axes
    all_columns = list(_windowings(width))
    for rows, columns in itertools.product(_windowings(height), all_columns):
        if rows.most_taps == 1 or columns == all_columns[-1]:
            cutting = cutting_of(one, rows, columns, 1, spans=not follows_samples(one))
            if addressable(cutting) and can_walk_input(one, cutting):
                yield cutting


def addressable(cutting: Cutting) -> bool:
    return cutting.panel_positions <= MOST_PANEL_POSITIONS


def strip_counts(one: Pass, rows: Windowing, columns: Windowing, *limits: int) -> list[int]:
    """Strips shorten the halo of several rows, a pool's band, or a sample of too many positions."""
    depth, height, width = one.axes
    positions = depth.output_size * (height.output_size + rows.reach) * width.output_size
    fewest = ceil_div(positions, MOST_PANEL_POSITIONS // 2)
    limits = (384, 256, 128, 96, 64, 32, *limits) if rows.reach else ()
    limits += (*tile_shrinking.banded_strips(one, columns.reach),)
    return sorted({fewest, *(max(fewest, ceil_div(width.output_size, limit)) for limit in limits)})


def cutting_of(one: Pass, rows: Windowing, columns: Windowing, count: int, spans: bool) -> Cutting:
    depth, height, width = one.axes
    plane_rows = height.output_size + rows.reach - _shared_zeros(one, height, rows)
    plane_rows = round_up(plane_rows, tile_shrinking.band_rows(one))
    period = tile_shrinking.period(one)
    strip = round_up(ceil_div(width.output_size, count), period)
    strips = ceil_div(width.output_size, strip)
    margin = -_shared_zeros(one, width, columns) if count == 1 else tile_shrinking.overlap(one)
    pitch = round_up(min(strip, width.output_size) + columns.reach + margin, period)
    trailing = (plane_rows - height.output_size) * pitch + pitch - min(strip, width.output_size)
    positions = (one.samples if spans else 1) * depth.output_size * plane_rows * pitch - trailing
    whole = one.positions == one.out.shape[INNER] and one.bundle * one.phases == 1 and not spans
    whole &= one.shrinking.scope != WINDOWS
    unbroken = whole and (strips == 1 or one.positions == width.output_size)
    windows = depth.taps * rows.windows * columns.windows
    return Cutting(
        rows, columns, windows, strips, strip, pitch, plane_rows, spans, positions, unbroken
    )


def _shared_zeros(one: Pass, axis: Axis, windowing: Windowing) -> int:
    """Zeros after one row or plane that the zeros before the next can stand in for.

    No more than it has outputs, or a later tap would lie before the one that it is paired with.
    """
    if one.op.padding_mode != "zeros" or axis.stride > 1 or windowing.windows > 1:
        return 0
    after = axis.output_size + windowing.reach - axis.padding - axis.input_size
    return max(0, min(axis.least_padding, after, windowing.reach, axis.output_size))
