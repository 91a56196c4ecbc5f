"""A norm whose rows stay in registers: by part of a warp, a warp, a block, or a team of blocks."""

from typing import NamedTuple

from ..arguments import Scalar
from ..builder import Builder
from ..chains import Chain, chain_arguments, chain_code
from ..launch import ceil_div, divisor, power_of_two_from, round_up
from ..views import CHANNEL, INNER, SAMPLE, Cuts, View, optional_arguments, optional_tensor
from . import kernels

BLOCK_THREADS = 512

# Registers of row data for each thread. Alone, a block leaves room for a second that loads while it
# merges. In a team it has the multiprocessor to itself, and 128 registers in all.
_ALONE_REGISTERS = 32
_TEAM_REGISTERS = 96

# Waiting for the team takes about as long as moving this many bytes of a slice.
_EXCHANGE_BYTES = 24_000

# Of the next row, fetched while a block merges. More hold up the loads of the slowest blocks, and
# rows that do not move in whole packs have no registers to spare for it.
_EARLY_RUNS = 2


class Row(NamedTuple):
    cuts: Cuts
    channels: int
    centred: bool
    eps: int


class Sharing(NamedTuple):
    run: int
    runs: int
    row_threads: int
    warps: int = 0
    """Of a block that is sized at launch, each with a stretch of the row."""
    teams: int = 0
    """None of them when a row fits one block."""
    team_blocks: int = 1

    def slice_of(self, length: int) -> int:
        """Slices start on whole rounds of a warp, so no two blocks write one sector."""
        return round_up(ceil_div(length, self.team_blocks), 32 * self.run)


def share_rows(builder: Builder, x: View, row: Row, fixed_length: bool) -> Sharing | None:
    """How threads hold the rows, or None if they do not fit or do not lie along memory.

    Where one layer meets rows of many lengths, five kernels serve them all.
    """
    if x.fast_axis() == CHANNEL and (x.shape[INNER] > 1 or row.channels == 1):
        return None
    run = x.longest_run(INNER, x.shape[INNER])
    team_runs = _TEAM_REGISTERS // _run_registers(builder, x, run)
    if fixed_length:
        # Unpacked rows spend more registers on addresses.
        most_runs = min(64, team_runs)
        return in_fitted_block(builder, x, row, run) or in_team(builder, x, row, run, 2, most_runs)
    if sharing := _in_any_block(builder, x, row):
        return sharing
    packed = run * x.item_size == 16
    return in_team(builder, x, row, run, team_runs // 2, team_runs) if packed else None


def _run_registers(builder: Builder, x: View, run: int) -> int:
    return run * max(builder.real_bytes, x.item_size) // 4


def _most_runs_alone(builder: Builder, x: View, run: int) -> int:
    return min(16, max(1, _ALONE_REGISTERS // _run_registers(builder, x, run)))


def in_fitted_block(builder: Builder, x: View, row: Row, run: int) -> Sharing | None:
    row_runs = row.channels * x.shape[INNER] // run
    lanes = min(
        32, max(power_of_two_from(ceil_div(row_runs, 4)), min(8, power_of_two_from(row_runs)))
    )
    threads = max(lanes, power_of_two_from(ceil_div(row_runs, _most_runs_alone(builder, x, run))))
    return Sharing(run, ceil_div(row_runs, threads), threads) if threads <= BLOCK_THREADS else None


def _in_any_block(builder: Builder, x: View, row: Row) -> Sharing | None:
    length = row.channels * x.shape[INNER]
    if length <= 8 * (runs := _most_runs_alone(builder, x, 1)):
        return Sharing(1, runs, 8)
    run = x.common_run(INNER, x.shape[INNER], most=4)
    runs = _most_runs_alone(builder, x, run)
    warps = ceil_div(length, 32 * runs * run)
    return Sharing(run, runs, 32, warps) if 32 * warps <= BLOCK_THREADS else None


def in_team(
    builder: Builder, x: View, row: Row, run: int, runs_step: int, most_runs: int
) -> Sharing | None:
    length = row.channels * x.shape[INNER]
    row_runs = length // run
    rows = x.shape[SAMPLE] * x.shape[CHANNEL] // row.channels
    multiprocessors = builder.card.multiprocessors
    fewest_blocks = ceil_div(row_runs, BLOCK_THREADS * most_runs)
    if fewest_blocks > min(multiprocessors, BLOCK_THREADS):
        return None

    def duration(blocks: int) -> float:
        rounds = ceil_div(rows, multiprocessors // blocks)
        return rounds * (length * x.item_size / blocks + _EXCHANGE_BYTES)

    most_blocks = min(multiprocessors, max(fewest_blocks, row_runs // (2 * BLOCK_THREADS)))
    blocks = min(range(fewest_blocks, most_blocks + 1), key=duration)
    runs = min(most_runs, round_up(ceil_div(row_runs, blocks * BLOCK_THREADS), runs_step))
    return Sharing(run, runs, BLOCK_THREADS, 0, min(rows, multiprocessors // blocks), blocks)


def normalize(
    builder: Builder,
    x: View,
    row: Row,
    sharing: Sharing,
    weight: View | None,
    bias: View | None,
    pre: Chain,
    post: Chain,
    result: View,
) -> None:
    out = builder.fold(result, row.cuts)
    weight, bias = (view and builder.fold(view, row.cuts) for view in (weight, bias))
    pre, post = builder.fold_chain(pre, row.cuts), builder.fold_chain(post, row.cuts)
    run = sharing.run
    length = row.channels * x.shape[INNER]
    sample_rows = x.shape[CHANNEL] // row.channels
    rows = x.shape[SAMPLE] * sample_rows
    if sharing.warps:
        threads, blocks = BLOCK_THREADS, rows
    elif sharing.teams:
        threads, blocks = BLOCK_THREADS, sharing.teams * sharing.team_blocks
    else:
        threads = sharing.row_threads if sharing.row_threads > 32 else 128
        blocks = ceil_div(rows * sharing.row_threads, threads)

    remembered_run_bytes = 2 * threads * run * builder.real_bytes
    affine = [view for view in (weight, bias) if view is not None]
    same_in_each_row = all(sample_rows == 1 or view.strides[CHANNEL] == 0 for view in affine)
    remembered_runs = 0
    if sharing.teams and same_in_each_row and any(view.strides[INNER] for view in affine):
        room = builder.card.shared_bytes - builder.merge_bytes
        remembered_runs = min(sharing.runs, room // remembered_run_bytes)

    prefetch_runs = sharing.runs // 2 if sharing.teams else 0
    kernel = kernels.Rows(
        threads=threads,
        resident_blocks=1 if sharing.teams else 1024 // threads,
        input=x.tensor(INNER, run),
        output=out.tensor(INNER, run),
        weight=optional_tensor(weight, 1, INNER, run),
        bias=optional_tensor(bias, 0, INNER, run),
        pre=chain_code(pre, INNER, run),
        post=chain_code(post, INNER, run),
        centred=row.centred,
        many_channels=row.channels > 1,
        across_blocks=sharing.teams > 0,
        across_warps=sharing.warps > 0,
        row_threads=sharing.row_threads,
        run=run,
        runs=sharing.runs,
        remembered_runs=remembered_runs,
        prefetch_runs=prefetch_runs,
        early_runs=min(_EARLY_RUNS, prefetch_runs) if run * x.item_size == 16 else 0,
    )
    mailbox_bytes = rows * sharing.team_blocks * builder.moments_bytes
    arguments = {
        "x": x.arguments(),
        "out": out.arguments(),
        "weight": optional_arguments(weight),
        "bias": optional_arguments(bias),
        "pre": chain_arguments(pre),
        "post": chain_arguments(post),
        "eps": Scalar(row.eps),
        "rows": rows,
        "row_channels": row.channels,
        "row_length": length,
        "slice_length": sharing.slice_of(length),
        "sample_rows": divisor(sample_rows),
        "inner": divisor(x.shape[INNER]),
        "team_blocks": divisor(sharing.team_blocks),
        "teams": sharing.teams,
        "mailboxes": builder.allocate(mailbox_bytes, fill=0xFF) if sharing.teams else None,
    }
    shared_bytes = builder.merge_bytes + remembered_runs * remembered_run_bytes
    builder.launch(kernel, blocks, arguments, shared_bytes, threads=32 * sharing.warps)
