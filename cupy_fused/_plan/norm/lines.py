"""How a kernel that sums over each channel divides its work; see norm/lines.cuh."""

from math import prod
from typing import Any, NamedTuple

from ..arguments import Arguments
from ..builder import Builder
from ..kernels import Summing
from ..launch import ceil_div, divisor, round_up
from ..views import CHANNEL, INNER, View

# Threads for each multiprocessor that a pass is cut into: enough for two full waves.
THREADS_TO_FILL = 4096

# Up to this length a line does not take a whole warp.
_SHORT_LINE = 128

# This many elements keep a part's sums small beside it.
_LEAST_PART = 128

# Unless so few threads would each wait for one load after another, and leave memory idle.
_SHORT_PART = 32

# Partial sums are too few to fill the card with longer parts.
_PART_OF_PARTIALS = 32

# Up to this many of them, a pass is brief: it takes as long as its longest chain of loads.
_FEW_PARTIALS = 2**19

# A warp sums this many elements sooner than a second launch could start.
_BRIEF_PART = 4096


class Lines(NamedTuple):
    axis: int
    run: int
    sets: int
    parts: int
    blocks: int
    configuration: dict[str, Any]
    """The fields of `kernels.Summing`."""
    arguments: Arguments


def lines_of(
    builder: Builder,
    x: View,
    pooled: bool,
    thread_bytes: int,
    of_partials: bool = False,
    may_shorten: bool = False,
) -> Lines:
    """`x` is folded, and a thread loads `thread_bytes` of its values at a time.

    In a brief pass `of_partials`, lanes share a line in any layout.
    """
    samples, channels, inner = x.shape
    sets, line_length = (1, samples * inner) if pooled else (samples, inner)
    brief = of_partials and prod(x.shape) <= _FEW_PARTIALS
    axis = INNER if brief else x.fast_axis()
    across_channels = axis == CHANNEL
    run = x.longest_run(axis, channels, most=4) if across_channels else x.common_run(axis, inner)
    short_lines = not across_channels and line_length <= _SHORT_LINE
    run = 1 if short_lines else run
    runs = min(thread_bytes // 8, max(1, thread_bytes // builder.real_bytes // run))
    if across_channels:
        lanes, channel_runs, stretch = 1, channels // run, runs
    else:
        lanes = 8 if short_lines else 32
        channel_runs, stretch = channels, lanes * run * runs

    wanted = ceil_div(builder.card.multiprocessors * THREADS_TO_FILL, sets * channel_runs * lanes)
    few_threads = builder.card.multiprocessors * THREADS_TO_FILL // 8
    least = _BRIEF_PART if brief else _PART_OF_PARTIALS if of_partials else _LEAST_PART
    if (
        may_shorten
        and across_channels
        and sets * channel_runs * lanes * ceil_div(line_length, least) < few_threads
    ):
        least = _SHORT_PART
    part_length = round_up(min(line_length, max(least, ceil_div(line_length, wanted))), stretch)
    parts = ceil_div(line_length, part_length)
    configuration = {
        "input": x.tensor(axis, run),
        "pooled": pooled,
        "across_channels": across_channels,
        "lanes": lanes,
        "run": run,
        "runs": runs,
        "resident_blocks": 3,
    }
    arguments = {
        "sets": sets,
        "channels": channels,
        "line_length": line_length,
        "part_length": part_length,
        "parts": divisor(parts),
        "channel_runs": divisor(channel_runs),
        "inner": divisor(inner),
    }
    blocks = ceil_div(sets * parts * channel_runs * lanes, Summing.threads)
    return Lines(axis, run, sets, parts, blocks, configuration, arguments)
