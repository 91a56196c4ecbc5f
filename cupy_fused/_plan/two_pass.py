"""The stages of a norm that reads its input twice: measure, finalize, update and apply."""

from math import prod
from typing import NamedTuple

from . import kernels
from .builder import Builder, cheapest_cuts
from .chains import Chain, chain_arguments, chain_type, operands_of
from .launch import Address, Scalar, ceil_div, divisor, round_up
from .views import CHANNEL, INNER, SAMPLE, View, optional_arguments, optional_tensor

# Threads for each multiprocessor that a pass is cut into: enough for two full waves.
_THREADS_TO_FILL = 4096

# Up to this length a line does not take a whole warp.
_SHORT_LINE = 128

# An operand above this size that every sample shares would not stay in L2 from one to the next.
_LARGE_OPERAND_BYTES = 1 << 20


class Partials(NamedTuple):
    """Moments in scratch memory, as [set][part][channel]."""

    address: Address
    sets: int
    parts: int
    channels: int


def measure(builder: Builder, x: View, pre: Chain, pooled: bool, centred: bool = True) -> Partials:
    samples, channels, inner = x.shape
    sets, line_length = (1, samples * inner) if pooled else (samples, inner)
    axis = x.fast_axis()
    across_channels = axis == CHANNEL
    run = x.longest_run(axis, channels, most=4) if across_channels else x.common_run(axis, inner)
    short_lines = not across_channels and line_length <= _SHORT_LINE
    run = 1 if short_lines else run
    runs = min(16, 128 // builder.real_bytes // run)
    if across_channels:
        lanes, channel_runs, stretch = 1, channels // run, runs
    else:
        lanes = 8 if short_lines else 32
        channel_runs, stretch = channels, lanes * run * runs

    # A part is at least 128 elements, which keeps its moments small beside it.
    wanted = ceil_div(builder.card.multiprocessors * _THREADS_TO_FILL, sets * channel_runs * lanes)
    part_length = round_up(min(line_length, max(128, ceil_div(line_length, wanted))), stretch)
    parts = ceil_div(line_length, part_length)
    address = builder.allocate(sets * parts * channels * builder.moments_bytes)
    kernel = kernels.Statistics(
        input=x.tensor(axis, run),
        pre=chain_type(pre, axis, run),
        centred=centred,
        pooled=pooled,
        across_channels=across_channels,
        lanes=lanes,
        run=run,
        runs=runs,
        resident_blocks=3,
    )
    arguments = {
        "x": x.arguments(),
        "pre": chain_arguments(pre),
        "partials": address,
        "sets": sets,
        "channels": channels,
        "line_length": line_length,
        "part_length": part_length,
        "parts": divisor(parts),
        "channel_runs": divisor(channel_runs),
        "inner": divisor(inner),
    }
    builder.launch(kernel, ceil_div(sets * parts * channel_runs * lanes, kernel.threads), arguments)
    return Partials(address, sets, parts, channels)


def finalize(
    builder: Builder,
    partials: Partials,
    groups: int,
    table: View,
    eps: int,
    weight: View | None = None,
    bias: View | None = None,
    totals: Address | None = None,
) -> None:
    group_channels = partials.channels // groups
    terms = partials.parts * group_channels
    group_threads = 1 if terms <= 4 else 32 if terms <= 256 else 256
    kernel = kernels.Finalize(
        weight=optional_tensor(weight, 1),
        bias=optional_tensor(bias, 0),
        group_threads=group_threads,
    )
    arguments = {
        "partials": partials.address,
        "table": table.address,
        "totals": totals or 0,
        "weight": optional_arguments(weight),
        "bias": optional_arguments(bias),
        "eps": Scalar(eps),
        "total_groups": partials.sets * groups,
        "channels": partials.channels,
        "parts": partials.parts,
        "groups": divisor(groups),
        "group_channels": divisor(group_channels),
    }
    blocks = ceil_div(partials.sets * groups * group_threads, kernel.threads)
    builder.launch(kernel, blocks, arguments, builder.merge_bytes)


def recall(
    builder: Builder,
    table: View,
    mean: View,
    variance: View,
    weight: View | None,
    bias: View | None,
    eps: int,
) -> None:
    kernel = kernels.Recall(
        mean=mean.tensor(),
        variance=variance.tensor(),
        weight=optional_tensor(weight, 1),
        bias=optional_tensor(bias, 0),
    )
    arguments = {
        "table": table.address,
        "mean": mean.arguments(),
        "variance": variance.arguments(),
        "weight": optional_arguments(weight),
        "bias": optional_arguments(bias),
        "eps": Scalar(eps),
        "channels": mean.shape[CHANNEL],
    }
    builder.launch(kernel, ceil_div(mean.shape[CHANNEL], kernel.threads), arguments)


def update(
    builder: Builder, totals: Address, sets: int, mean: View, variance: View, momentum: int
) -> None:
    kernel = kernels.Update(mean=mean.tensor(), variance=variance.tensor())
    arguments = {
        "totals": totals,
        "mean": mean.arguments(),
        "variance": variance.arguments(),
        "momentum": Scalar(momentum),
        "sets": sets,
        "channels": mean.shape[CHANNEL],
    }
    builder.launch(kernel, ceil_div(mean.shape[CHANNEL], kernel.threads), arguments)


def apply(builder: Builder, source: View, chain: Chain, target: View) -> None:
    rank = len(source.shape)
    candidates = [(first, second) for second in range(rank + 1) for first in range(second + 1)]
    cuts = cheapest_cuts(candidates, [source, target, *operands_of(chain)])
    out = target.fold(cuts)
    if out is None:
        dense = builder.dense(target.shape, target.dtype)
        apply(builder, source, chain, dense)
        builder.copy(dense, target)
        return

    x = builder.fold(source, cuts)
    chain = builder.fold_chain(chain, cuts)
    axis = out.fast_axis()
    run = (out.longest_run if axis == CHANNEL else out.common_run)(axis, out.shape[axis])
    runs = 8 if run < 4 else 4
    middle = out.shape[CHANNEL]
    if axis == CHANNEL:
        runs = 8 if out.shape[INNER] >= 32 else 1
        middle = ceil_div(out.shape[INNER], runs)
    block_length = kernels.Apply.threads * runs * run
    # The last piece of a line is partly empty, which matters less from a few pieces on.
    long_lines = axis == INNER and out.shape[INNER] >= 3 * block_length
    long_lines &= run * out.item_size != 8 or run == 1  # Too rare to be worth compiling.
    kernel = kernels.Apply(
        input=x.tensor(axis, run),
        output=out.tensor(axis, run),
        steps=chain_type(chain, axis, run),
        across_channels=axis == CHANNEL,
        long_lines=long_lines,
        run=run,
        runs=runs,
    )
    line_pieces = out.shape[axis] // run
    if long_lines:
        line_pieces = ceil_div(out.shape[INNER] + 31 * run, block_length)  # With the most skew.
    pieces = out.shape[SAMPLE] * middle * line_pieces
    sections = _sharing_rows(chain)
    block_pieces = 1 if long_lines else kernel.threads * (1 if axis == CHANNEL else runs)
    section_blocks = ceil_div(pieces, sections * block_pieces)
    arguments = {
        "x": x.arguments(),
        "out": out.arguments(),
        "steps": chain_arguments(chain),
        "pieces": pieces,
        "inner_size": out.shape[INNER],
        "line_pieces": divisor(line_pieces),
        "middle": divisor(middle),
        "sections": divisor(sections),
        "section_blocks": section_blocks,
    }
    builder.launch(kernel, sections * section_blocks, arguments)


def _sharing_rows(chain: Chain) -> int:
    """How many times the value runs through its largest operand, if that is large."""
    for operand in operands_of(chain):
        large = operand.distinct * operand.item_size > _LARGE_OPERAND_BYTES
        if large and operand.strides[SAMPLE] == 0:
            return prod(operand.shape) // operand.distinct
    return 1
