"""All gradients of a layer or RMS norm in one pass; see grad/rows.cu."""

from collections.abc import Callable
from typing import NamedTuple

from ..._problem import ops
from .. import kernels, one_pass, two_pass
from ..builder import Builder
from ..chains import THROUGH_MOMENTS, Step, rewound
from ..launch import Scalar, ceil_div, divisor, round_up
from ..one_pass import BLOCK_THREADS, Row, Sharing
from ..views import INNER, View, optional_arguments, optional_tensor
from . import sums
from .sums import Pair

# Registers for x in a team of blocks, and as many again for the gradient. With 48 it spills, and
# what is spilled pushes the weight out of L2.
_TEAM_REGISTERS = 44

# Beside those that hold the row.
_OTHER_REGISTERS = 40

# With less of a row on chip, two plain passes are as fast.
_LEAST_HELD_SHARE = 1 / 3

# A column's sum takes one rounding for each row, so more rows than this get more blocks.
_MOST_TEAM_ROWS = 256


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

    @property
    def targets(self) -> Pair:
        return self.for_bias, self.for_weight

    def each(self, change: Callable[[View], View]) -> "Arrays":
        return self._make(view and change(view) for view in self)


def in_one_pass(builder: Builder, op: ops.RowNorm, given: Arrays) -> bool:
    """Adds the stages, unless the rows do not lie along memory or are far too long."""
    cuts = (len(given.x.shape) - op.axes,) * 2
    if not all(view.fold(cuts) for view in given if view):
        return False
    arrays = given.each(lambda view: builder.fold(view, cuts))
    if any(view.strides[INNER] != 1 for view in arrays.streamed):
        return False
    rows, _, length = arrays.x.shape
    row = Row(cuts, 1, op.centred, op.eps)
    sharing = _share(builder, arrays, row)
    held = min(length, sharing.team_blocks * _slice_length(sharing, length))
    if held < length * _LEAST_HELD_SHARE:
        return False
    tables = [builder.table((rows,)) for _ in range(2 * (held < length))]
    _launch(builder, arrays, row, sharing, held, tables)
    if tables:
        _finish_surplus(builder, arrays.each(lambda view: view.from_column(held)), *tables)
    return True


def _share(builder: Builder, arrays: Arrays, row: Row) -> Sharing:
    x, most = arrays.x, 16 // builder.real_bytes
    run = min(view.longest_run(INNER, x.shape[INNER], most) for view in arrays.streamed)
    room = builder.card.shared_bytes - 2 * builder.merge_bytes
    by_memory = room // max(1, BLOCK_THREADS * _sums_bytes(builder, arrays, run))
    most_runs = min(by_memory, _TEAM_REGISTERS * 4 // (run * builder.real_bytes))
    sharing = one_pass.in_fitted_block(builder, x, row, run)
    if sharing and sharing.runs <= most_runs:
        return sharing
    whole_card = Sharing(run, most_runs, BLOCK_THREADS, 0, 1, builder.card.multiprocessors)
    return one_pass.in_team(builder, x, row, run, 2, most_runs) or whole_card


def _sums_bytes(builder: Builder, arrays: Arrays, run: int) -> int:
    """Of shared memory, for one run."""
    return sum(map(bool, arrays.targets)) * run * builder.real_bytes


def _slice_length(sharing: Sharing, length: int) -> int:
    return min(sharing.runs * sharing.row_threads * sharing.run, sharing.slice_of(length))


def _launch(
    builder: Builder, arrays: Arrays, row: Row, sharing: Sharing, held: int, tables: list[View]
) -> None:
    rows, _, length = arrays.x.shape
    run = sharing.run
    batch = 16 // (run * builder.real_bytes)
    threads = sharing.row_threads if sharing.row_threads > 32 else 256
    block_teams = threads // sharing.row_threads
    shared_bytes = 2 * builder.merge_bytes + sharing.runs * threads * _sums_bytes(
        builder, arrays, run
    )
    remembered_runs = 0
    if sharing.teams and arrays.weight:
        weight_bytes = threads * run * arrays.weight.item_size
        remembered_runs = min(
            sharing.runs, (builder.card.shared_bytes - shared_bytes) // weight_bytes
        )
        shared_bytes += remembered_runs * weight_bytes
    resident = 1 if sharing.teams else _resident(builder, sharing, threads, shared_bytes)
    wave = builder.card.multiprocessors * resident
    parts = sharing.teams or min(
        ceil_div(rows, block_teams), round_up(ceil_div(rows, block_teams * _MOST_TEAM_ROWS), wave)
    )

    partials = [
        target and (target if parts == 1 else builder.dense((parts, 1, held), builder.real_type))
        for target in arrays.targets
    ]
    kernel = kernels.RowGradients(
        threads=threads,
        resident_blocks=resident,
        input=arrays.x.tensor(INNER, run),
        upstream=arrays.upstream.tensor(INNER, run),
        weight=optional_tensor(arrays.weight, 1, INNER, run),
        output=arrays.out.tensor(INNER, run),
        sums=optional_tensor(partials[0], 0, INNER, run),
        products=optional_tensor(partials[1], 0, INNER, run),
        stores_sums=partials[0] is not None,
        stores_products=partials[1] is not None,
        centred=row.centred,
        across_blocks=sharing.teams > 0,
        surplus=held < length,
        row_threads=sharing.row_threads,
        run=run,
        runs=sharing.runs,
        batch=batch,
        remembered_runs=remembered_runs,
        prefetch_runs=(2 if held < length else 4) * batch,
    )
    mailbox_bytes = rows * sharing.team_blocks * 2 * builder.moments_bytes
    arguments = {
        "x": arrays.x.arguments(),
        "upstream": arrays.upstream.arguments(),
        "weight": optional_arguments(arrays.weight),
        "out": arrays.out.arguments(),
        "sums": optional_arguments(partials[0]),
        "products": optional_arguments(partials[1]),
        "eps": Scalar(row.eps),
        "rows": rows,
        "row_length": length,
        "slice_length": _slice_length(sharing, length),
        "surplus_length": sharing.slice_of(length - held),
        "team_blocks": divisor(sharing.team_blocks),
        "teams": parts * block_teams,
        "mailboxes": builder.allocate(mailbox_bytes, fill=0xFF) if sharing.teams else 0,
        "tables": [table.address for table in tables] or [0, 0],
    }
    builder.launch(kernel, parts * sharing.team_blocks, arguments, shared_bytes)
    for partial, target in zip(partials, arrays.targets, strict=True):
        if partial and target and parts > 1:
            sums.add_up(builder, partial, target.as_dense((1, 1, held)))


def _finish_surplus(builder: Builder, arrays: Arrays, norms: View, corrections: View) -> None:
    steps = [
        Step("Normalize<{}>", norms.broadcast(arrays.x.shape, 0)),
        Step(THROUGH_MOMENTS, corrections.broadcast(arrays.x.shape, 0)),
    ]
    steps += [Step("Combine<mul_scalar, {}>", arrays.weight)] if arrays.weight else []
    tape = rewound(steps, arrays.upstream)
    reading = sums.Reading(arrays.x, tape, gradient_point=len(steps), value_point=2)
    if not (any(arrays.targets) and sums.reduce_into(builder, reading, arrays.targets, arrays.out)):
        two_pass.apply(builder, arrays.x, tape, arrays.out)


def _resident(builder: Builder, sharing: Sharing, threads: int, shared_bytes: int) -> int:
    registers = 2 * sharing.runs * sharing.run * builder.real_bytes // 4
    registers += _OTHER_REGISTERS * builder.real_bytes // 4
    by_memory = builder.card.shared_bytes // (shared_bytes + 1024)
    return max(1, min(65536 // (threads * round_up(registers, 8)), by_memory, 1024 // threads))
