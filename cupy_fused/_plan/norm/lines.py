"""How a kernel that sums over each channel divides its work; see norm/lines.cuh."""

from math import prod
from typing import Any, NamedTuple

from ..arguments import Arguments
from ..builder import Builder
from ..launch import ceil_div, divisor, round_up
from ..views import CHANNEL, INNER, View
from .kernels import Summing

# Threads for each multiprocessor that a pass is cut into: enough for two full waves.
THREADS_TO_FILL = 4096

# Up to this length a line does not take a whole warp.
_SHORT_LINE = 128

# This many elements keep a part's sums small beside it.
_LEAST_PART = 128

# A thread adds up at most so many terms, which keeps its rounding errors small.
_MOST_TERMS = 1024

# Across channels, a row of a block has so many threads. It takes up to twice as many runs whole.
_ROW_THREADS = 32

# Up to this many partial sums, a pass is brief: it takes as long as its longest chain of loads.
_FEW_PARTIALS = 2**19

# A warp sums this many elements sooner than a second launch could start.
_BRIEF_PART = 4096


class Lines(NamedTuple):
    axis: int
    run: int
    sets: int
    parts: int
    blocks: int
    shared_totals: int
    """So many pass through a block's shared memory."""
    configuration: dict[str, Any]
    """The fields of `kernels.Summing`."""
    arguments: Arguments


def lines_of(
    builder: Builder,
    x: View,
    pooled: bool,
    thread_bytes: int,
    of_partials: bool = False,
    resident_blocks: int = 3,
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
    multiprocessors = builder.card.multiprocessors
    if across_channels:
        lanes, (tiles, row_threads) = 1, _rows_of(channels // run, ceil_div(line_length, runs))
        rows = min(Summing.threads // row_threads, line_length)
        # Equal blocks that all run at once end together. Otherwise two waves even them out.
        waves = 1 if sets * tiles <= multiprocessors else 2
        wanted = max(1, waves * multiprocessors * resident_blocks // (sets * tiles))
        stretch = rows * runs
        length = min(max(2 * stretch, ceil_div(line_length, wanted)), rows * _MOST_TERMS)
    else:
        lanes, tiles, row_threads, rows = 8 if short_lines else 32, channels, 1, 1
        wanted = ceil_div(multiprocessors * THREADS_TO_FILL, sets * channels * lanes)
        stretch = lanes * run * runs
        least = _BRIEF_PART if brief else _LEAST_PART
        length = max(least, ceil_div(line_length, wanted))
    part_length = round_up(min(line_length, length), stretch)
    parts = ceil_div(line_length, part_length)
    configuration = {
        "input": x.tensor(axis, run),
        "pooled": pooled,
        "across_channels": across_channels,
        "lanes": lanes,
        "run": run,
        "runs": runs,
        "resident_blocks": resident_blocks,
    }
    arguments = {
        "sets": sets,
        "channels": channels,
        "line_length": line_length,
        "part_length": part_length,
        "parts": divisor(parts),
        "tiles": divisor(tiles),
        "row_threads": divisor(row_threads),
        "rows": rows,
        "inner": divisor(inner),
    }
    units = sets * parts * tiles
    blocks = units if across_channels else ceil_div(units * lanes, Summing.threads)
    shared_totals = Summing.threads * run * across_channels
    return Lines(axis, run, sets, parts, blocks, shared_totals, configuration, arguments)


def _rows_of(channel_runs: int, rounds: int) -> tuple[int, int]:
    """How many tiles the channels make, and the threads of each. Short lines need fewer rows."""
    most = max(_ROW_THREADS, Summing.threads // rounds)
    if channel_runs <= max(most, 2 * _ROW_THREADS):
        return 1, channel_runs
    row_threads = round_up(ceil_div(channel_runs, ceil_div(channel_runs, most)), 4)
    return ceil_div(channel_runs, row_threads), row_threads
