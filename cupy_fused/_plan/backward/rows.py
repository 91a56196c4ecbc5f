"""All gradients of a layer or RMS norm in one pass; see grad/rows.cu."""

from typing import NamedTuple

from ..._problem.operations import RowNorm
from ..arguments import Scalar
from ..builder import Builder
from ..launch import ceil_div, divisor, round_up
from ..norm import one_pass
from ..norm.one_pass import BLOCK_THREADS, Row, Sharing
from ..views import INNER, View, optional_arguments, optional_tensor
from . import kernels, sums

# Registers for x in a team of blocks, and as many again for the gradient. The larger number leaves
# none to spare, and only pays where the rest of the row would have to be read twice.
_TEAM_REGISTERS = 32
_MOST_REGISTERS = 44

# What a thread needs beside those that hold the row.
_OTHER_REGISTERS = 56

# With this much of a row on chip, one pass is still 5% faster than two plain ones.
_LEAST_HELD_SHARE = 1 / 6

# A column's sum takes one rounding for each row, so more rows than this get more blocks.
_MOST_TEAM_ROWS = 256

# Of 16 bytes a thread, to cover a team's wait. A surplus covers most of it by itself.
_PREFETCH_ROUNDS = 6
_PREFETCH_ROUNDS_WITH_SURPLUS = 3


class Arrays(NamedTuple):
    """All broadcast to the shape of `x`."""

    x: View
    upstream: View
    out: View
    weight: View | None
    for_bias: View | None
    for_weight: View | None

    @property
    def streamed(self) -> list[View]:
        return [view for view in (self.x, self.upstream, self.out, self.weight) if view]


def in_one_pass(builder: Builder, op: RowNorm, eps: int, given: Arrays) -> bool:
    """Adds the stages, unless the rows do not lie along memory or are far too long."""
    cuts = (len(given.x.shape) - op.axes,) * 2
    if not all(view.fold(cuts) for view in given if view):
        return False
    arrays = Arrays._make(view and view.fold(cuts) for view in given)
    if any(view.strides[INNER] != 1 for view in arrays.streamed):
        return False
    one = _Pass(builder, arrays, Row(cuts, 1, op.centred, eps))
    if one.held < one.length * _LEAST_HELD_SHARE or one.needed_bytes > builder.card.shared_bytes:
        return False
    one.add_stages()
    return True


class _Pass:
    def __init__(self, builder: Builder, arrays: Arrays, row: Row) -> None:
        self.builder = builder
        self.arrays = arrays
        self.row = row
        self.rows, _, self.length = arrays.x.shape
        self.targets = arrays.for_bias, arrays.for_weight
        self.longest_run = 16 // builder.real_bytes
        self.run = min(
            view.longest_run(INNER, self.length, self.longest_run) for view in arrays.streamed
        )
        self.run_bytes = self.run * builder.real_bytes
        self.totals_bytes = 2 * builder.moments_bytes
        self.merge_bytes = 2 * builder.merge_bytes
        self.sums_bytes = sum(map(bool, self.targets)) * self.run_bytes

        self.sharing = sharing = self._share()
        self.threads = sharing.row_threads if sharing.row_threads > 32 else 256
        self.slice_length = min(
            sharing.runs * sharing.row_threads * self.run, sharing.slice_of(self.length)
        )
        self.held = min(self.length, sharing.team_blocks * self.slice_length)
        self.surplus = self.held < self.length
        ways_bytes = self.rows * 8 * builder.real_bytes if self.surplus else 0
        self.needed_bytes = (
            self.merge_bytes + sharing.runs * self.threads * self.sums_bytes + ways_bytes
        )

    def add_stages(self) -> None:
        builder, arrays, sharing, run = self.builder, self.arrays, self.sharing, self.run
        remembered_runs, shared_bytes = self._remember_weight()
        resident, parts = self._grid(shared_bytes)
        shape = parts, 1, self.length
        partials = [
            target and (target if parts == 1 else builder.dense(shape, builder.real_type))
            for target in self.targets
        ]
        batch = self.longest_run // run
        prefetch_rounds = _PREFETCH_ROUNDS_WITH_SURPLUS if self.surplus else _PREFETCH_ROUNDS
        kernel = kernels.RowGradients(
            threads=self.threads,
            resident_blocks=resident,
            input=arrays.x.tensor(INNER, run),
            upstream=arrays.upstream.tensor(INNER, run),
            weight=optional_tensor(arrays.weight, 1, INNER, run),
            output=arrays.out.tensor(INNER, run),
            sums=optional_tensor(partials[0], 0, INNER, run),
            products=optional_tensor(partials[1], 0, INNER, run),
            stores_sums=partials[0] is not None,
            stores_products=partials[1] is not None,
            centred=self.row.centred,
            across_blocks=sharing.teams > 0,
            surplus=self.surplus,
            row_threads=sharing.row_threads,
            run=run,
            runs=sharing.runs,
            batch=batch,
            remembered_runs=remembered_runs,
            prefetch_runs=prefetch_rounds * batch,
        )
        mailbox_bytes = self.rows * sharing.team_blocks * self.totals_bytes
        arguments = {
            "x": arrays.x.arguments(),
            "upstream": arrays.upstream.arguments(),
            "weight": optional_arguments(arrays.weight),
            "out": arrays.out.arguments(),
            "sums": optional_arguments(partials[0]),
            "products": optional_arguments(partials[1]),
            "eps": Scalar(self.row.eps),
            "rows": self.rows,
            "row_length": self.length,
            "slice_length": self.slice_length,
            "surplus_length": sharing.slice_of(self.length - self.held),
            "team_blocks": divisor(sharing.team_blocks),
            "teams": parts * self.threads // sharing.row_threads,
            "mailboxes": builder.allocate(mailbox_bytes, fill=0xFF) if sharing.teams else None,
        }
        builder.launch(kernel, parts * sharing.team_blocks, arguments, shared_bytes)
        for partial, target in zip(partials, self.targets, strict=True):
            if partial and target and parts > 1:
                sums.add_up(builder, partial, target.as_dense((1, 1, self.length)))

    def _share(self) -> Sharing:
        builder, x, run = self.builder, self.arrays.x, self.run
        room = builder.card.shared_bytes - self.merge_bytes
        team_runs, most_runs = (
            min(4 * registers // self.run_bytes, room // max(1, BLOCK_THREADS * self.sums_bytes))
            for registers in (_TEAM_REGISTERS, _MOST_REGISTERS)
        )
        sharing = one_pass.in_fitted_block(builder, x, self.row, run)
        if sharing and sharing.runs <= team_runs:
            return sharing
        whole_card = Sharing(run, most_runs, BLOCK_THREADS, 0, 1, builder.card.multiprocessors)
        return one_pass.in_team(builder, x, self.row, run, 2, team_runs) or whole_card

    def _remember_weight(self) -> tuple[int, int]:
        """How many of its runs stay in shared memory, and how large that then is."""
        if self.arrays.weight is None or not self.sharing.teams:
            return 0, self.needed_bytes
        weight_bytes = self.threads * self.run * self.arrays.weight.item_size
        room = self.builder.card.shared_bytes - self.needed_bytes
        runs = min(self.sharing.runs, room // weight_bytes)
        return runs, self.needed_bytes + runs * weight_bytes

    def _grid(self, shared_bytes: int) -> tuple[int, int]:
        """The blocks on a multiprocessor, and how many blocks or teams of them take rows."""
        if self.sharing.teams:
            return 1, self.sharing.teams
        card = self.builder.card
        registers = 2 * self.sharing.runs * self.run_bytes // 4
        registers += _OTHER_REGISTERS * self.builder.real_bytes // 4
        by_registers = 2**16 // (self.threads * round_up(registers, 8))
        resident = max(1, min(by_registers, card.shared_bytes // (shared_bytes + 1024)))
        blocks = ceil_div(self.rows * self.sharing.row_threads, self.threads)
        wave = card.multiprocessors * resident
        return resident, min(blocks, round_up(ceil_div(blocks, _MOST_TEAM_ROWS), wave))
