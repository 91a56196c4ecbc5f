"""Which shrinkings the tiled kernel takes, and what they ask of its tiles."""

import numpy as np

from ..launch import ceil_div, power_of_two_from
from ..views import SAMPLE
from .passes import Pass
from .shrinking import ALL_CHANNELS, SOME_CHANNELS, WARP_CHANNELS, WINDOWS
from .tables import Column
from .tile_shapes import BLOCK_CHANNELS, Cutting, Seating, writes_channels_last

# See `FourChannels` of conv/tiled/store.cuh.
_PASS_CHANNELS = 4

# A lane has at least one window, beside all its sums.
_MOST_TAPS = 16

_WIDEST = 256


def takes(one: Pass) -> bool:
    shrinking = one.shrinking
    depth, height, width = shrinking.windows
    # Where tiles span samples, a step that follows those comes late too.
    has_late_steps = any(
        step.waits_for_patch or (step.varies_along(SAMPLE) and not one.per_sample)
        for step in one.post
    )
    has_whole_rows = one.bundle == one.op.stride[-1] or not one.op.transposed
    if shrinking.scope == WINDOWS:
        has_rows = height.taps == 1 or (height.is_plain and not one.is_phased(1))
        divides = width.stride % one.bundle == _PASS_CHANNELS % one.bundle == 0
        divides &= one.bundle == 1 or not writes_channels_last(one)
        is_small = depth.taps == 1 and shrinking.taps <= _MOST_TAPS
        return is_small and has_rows and has_whole_rows and divides
    if shrinking.scope == SOME_CHANNELS:
        return one.op.groups == 1
    if shrinking.scope == ALL_CHANNELS:
        stores_well = has_whole_rows or writes_channels_last(one)
        return one.op.groups == 1 and stores_well and not has_late_steps
    return not (one.shrinks and has_late_steps)


def period(one: Pass) -> int:
    """Positions from one window to the next."""
    return max(1, one.shrinking.windows[2].stride // one.bundle)


def overlap(one: Pass) -> int:
    """Positions that a window has beyond its period."""
    if one.shrinking.scope != WINDOWS:
        return 0
    return max(0, ceil_div(one.lead + one.shrinking.windows[2].taps, one.bundle) - period(one))


def band_rows(one: Pass) -> int:
    return one.shrinking.windows[1].taps


def banded_strips(one: Pass, reach: int) -> list[int]:
    """The widest strips of which a tile holds one or a few bands of rows."""
    rows, unit = band_rows(one), period(one)
    pitches = [_WIDEST // (rows * bands) // unit * unit for bands in range(1, 5) if rows > 1]
    return [max(unit, (pitch - reach - overlap(one)) // unit * unit) for pitch in pitches]


def step(one: Pass, cutting: Cutting, seating: Seating) -> Column:
    """From one warpgroup's first position to the next. 0 if its tile cannot do the shrinking."""
    if one.shrinking.scope == ALL_CHANNELS:
        holds_all = one.out_channels <= BLOCK_CHANNELS * seating.channel_blocks
        return np.where(holds_all & (seating.splits == 1), seating.width, 0)
    if band_rows(one) > 1:
        band = band_rows(one) * cutting.row_pitch
        return seating.width // band * band
    return (seating.width - overlap(one)) // period(one) * period(one)


def lane_channels(one: Pass, width: int) -> int:
    """See conv/tiled/pool.cuh."""
    lanes = min(32, power_of_two_from(width // (period(one) * band_rows(one))))
    return max(1, _PASS_CHANNELS // one.bundle * lanes // 32)


def channel_warps(one: Pass) -> int:
    return ceil_div(one.out_channels, WARP_CHANNELS) if one.shrinking.scope == ALL_CHANNELS else 0
