"""The stages of a norm that reads its input twice: measure, finalize, update and apply."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from ..arguments import Address, Arguments, Scalar
from ..builder import Builder, cheapest_cuts
from ..chains import Chain, chain_arguments, chain_code, operands_of
from ..launch import ceil_div, divisor
from ..views import CHANNEL, INNER, SAMPLE, Cuts, View, optional_arguments, optional_tensor
from . import kernels
from .lines import THREADS_TO_FILL, lines_of

# An operand above this size that every sample shares would not stay in L2 from one to the next.
_LARGE_OPERAND_BYTES = 1 << 20

# One block takes longer to merge more than this than a second launch does to merge each channel.
_MOST_BLOCK_TERMS = 4096

# Of the stretches into which more parts than that are cut. A warp merges one.
_STRETCH_PARTS = 256

# Across channels. A thread holds its channels' operands, and loading those takes longer than a
# round of its values does.
_RUN_BESIDE_OPERANDS = 4
_CHANNEL_RUNS = 4
_MOST_ROUNDS = 8


class Partials(NamedTuple):
    """Moments in scratch memory, as [set][part][channel]."""

    address: Address
    sets: int
    parts: int
    channels: int


class Running(NamedTuple):
    """See norm/running.cuh."""

    mean: View
    variance: View
    momentum: int

    def configuration(self) -> dict[str, Any]:
        return {"mean": self.mean.tensor(), "variance": self.variance.tensor(), "in_place": True}


def _running_arguments(running: Running | None) -> Arguments:
    mean, variance, momentum = running or (None, None, None)
    return {
        "mean": optional_arguments(mean),
        "variance": optional_arguments(variance),
        "momentum": 0.0 if momentum is None else Scalar(momentum),
    }


def row_cuts(first: int, views: Sequence[View]) -> Cuts:
    """One cut is where rows start. The other goes wherever it lets most of the arrays fold."""
    candidates = [(cut, first) for cut in range(first, -1, -1)]
    candidates += [(first, cut) for cut in range(first + 1, len(views[0].shape))]
    return cheapest_cuts(candidates, views)


def measure(builder: Builder, x: View, pre: Chain, pooled: bool, centred: bool = True) -> Partials:
    lines, channels = lines_of(builder, x, pooled, 128), x.shape[CHANNEL]
    address = builder.allocate(lines.sets * lines.parts * channels * builder.moments_bytes)
    kernel = kernels.Statistics(
        **lines.configuration, pre=chain_code(pre, lines.axis, lines.run), centred=centred
    )
    arguments = {
        "x": x.arguments(),
        "pre": chain_arguments(pre),
        "partials": address,
        "lines": lines.arguments,
    }
    builder.launch(kernel, lines.blocks, arguments, lines.shared_totals * builder.moments_bytes)
    return Partials(address, lines.sets, lines.parts, channels)


def finalize(
    builder: Builder,
    partials: Partials,
    groups: int,
    table: View,
    eps: int,
    weight: View | None = None,
    bias: View | None = None,
    totals: Address | None = None,
    all_parts: int = 0,
    running: Running | None = None,
) -> None:
    """`all_parts` is for a last set that is short, and `running` for a single set."""
    group_channels = partials.channels // groups
    all_parts = all_parts or partials.sets * partials.parts
    if partials.sets == 1 and partials.parts > _MOST_BLOCK_TERMS:
        stretches = ceil_div(partials.parts, _STRETCH_PARTS)
        cut = partials._replace(sets=stretches, parts=_STRETCH_PARTS)
        partials = _merged(builder, cut, eps, all_parts)._replace(sets=1, parts=stretches)
    terms = partials.parts * group_channels
    few_groups = partials.sets * groups < builder.card.multiprocessors
    if few_groups and terms > _MOST_BLOCK_TERMS and min(partials.parts, group_channels) >= 8:
        partials, terms = _merged(builder, partials, eps), group_channels
    group_threads = 1 if terms <= 4 else 32 if terms <= 256 else 256
    kernel = kernels.Finalize(
        weight=optional_tensor(weight, 1),
        bias=optional_tensor(bias, 0),
        updates=running is not None,
        **(running.configuration() if running else {}),
        group_threads=group_threads,
    )
    arguments = {
        "partials": partials.address,
        "table": table.address,
        "totals": totals,
        "weight": optional_arguments(weight),
        "bias": optional_arguments(bias),
        "running": _running_arguments(running),
        "eps": Scalar(eps),
        "total_groups": partials.sets * groups,
        "channels": partials.channels,
        "parts": partials.parts,
        "all_parts": min(all_parts, partials.sets * partials.parts),
        "groups": divisor(groups),
        "group_channels": divisor(group_channels),
    }
    blocks = ceil_div(partials.sets * groups * group_threads, kernel.threads)
    builder.launch(kernel, blocks, arguments, builder.merge_bytes)


def _merged(builder: Builder, partials: Partials, eps: int, all_parts: int = 0) -> Partials:
    """With one part for each channel of each set."""
    sets, channels = partials.sets, partials.channels
    merged, unused = (
        builder.allocate(sets * channels * builder.moments_bytes),
        builder.table((sets, channels)),
    )
    finalize(builder, partials, channels, unused, eps, totals=merged, all_parts=all_parts)
    return partials._replace(address=merged, parts=1)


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


def update(builder: Builder, totals: Address, sets: int, running: Running) -> None:
    kernel, channels = kernels.Update(**running.configuration()), running.mean.shape[CHANNEL]
    arguments = {
        "totals": totals,
        "running": _running_arguments(running),
        "sets": sets,
        "channels": channels,
    }
    builder.launch(kernel, ceil_div(channels, kernel.threads), arguments)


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
    middle, rounds = out.shape[CHANNEL], 1
    if axis == CHANNEL:
        run = min(run, _RUN_BESIDE_OPERANDS) if operands_of(chain) else run
        runs = _CHANNEL_RUNS if out.shape[INNER] >= 32 else 1
        waves = prod(out.shape) // (run * runs * builder.card.multiprocessors * THREADS_TO_FILL)
        middle = ceil_div(out.shape[INNER], runs * min(max(2 * waves, 1), _MOST_ROUNDS))
        rounds = ceil_div(out.shape[INNER], runs * middle)
    block_length = kernels.Apply.threads * runs * run
    # The last piece of a line is partly empty, which matters less from a few pieces on.
    long_lines = axis == INNER and out.shape[INNER] >= 3 * block_length
    long_lines &= run * out.item_size != 8 or run == 1  # Too rare to be worth compiling.
    kernel = kernels.Apply(
        resident_blocks=3 if axis == CHANNEL and len(operands_of(chain)) <= 6 else 1,
        input=x.tensor(axis, run),
        output=out.tensor(axis, run),
        steps=chain_code(chain, axis, run),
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
        "rounds": rounds,
    }
    builder.launch(kernel, sections * section_blocks, arguments)


def _sharing_rows(chain: Chain) -> int:
    """How many times the value runs through its largest operand, if that is large."""
    for operand in operands_of(chain):
        large = operand.distinct * operand.item_size > _LARGE_OPERAND_BYTES
        if large and operand.strides[SAMPLE] == 0:
            return prod(operand.shape) // operand.distinct
    return 1
