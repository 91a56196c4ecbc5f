"""Reductions, softmax and norms along any axes: on shapes/lines.cu, or on the norms' kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..._problem.functions import divide, exp, subtract
from ..._problem.layout import Shape
from ..._problem.operations import NormAlong, Reduction
from ..arguments import Scalar
from ..builder import Builder, cheapest_cuts
from ..chains import Step
from ..kernels import Enumerator
from ..launch import ceil_div, divisor, power_of_two_from, round_up
from ..norm import functions, one_pass, two_pass
from ..views import CHANNEL, CHANNELS_SECOND, INNER, SAMPLE, View
from . import kernels
from .passes import Pass, dense_like

_THREADS = kernels.Lines.threads

# For each multiprocessor. With 128 bytes in flight for each, they keep memory busy.
_THREADS_TO_FILL = 768
_THREAD_BYTES = 128
_MOST_RUNS = 16

# Neighbouring threads read at least this much in one piece: two sectors.
_LEAST_STRETCH_BYTES = 64

# A thread makes this many loads sooner than a second launch could start.
_BRIEF_LOADS = 32

# Its sum gets no more terms than this, one after the other, so that rounding errors stay small.
_MOST_BATCHES = 128

# Registers for the values of a softmax or a norm.
_MOST_HELD_BYTES = 256
_KEEPING_SHAPE = ("softmax", "layer norm", "rms norm")

_TURNS = 3  # kMostTurns of shapes/held_lines.cuh.


class _Sharing(NamedTuple):
    axis: int
    run: int
    units: int
    """Lines, or runs of lines across channels."""
    loads: int
    """That cover one unit."""
    runs: int
    """The most that a thread should load at a time."""
    most_sharers: int
    turns: bool = False
    """Whether neighbouring threads have neighbouring lines, although runs lie along them."""

    @classmethod
    def of(cls, x: View, longest_run: int = 8) -> "_Sharing":
        axis = x.fast_axis()
        run = x.longest_run(axis, x.shape[axis], longest_run if axis == CHANNEL else 8)
        lines, runs = x.shape[SAMPLE] * x.shape[CHANNEL], _THREAD_BYTES // (run * x.item_size)
        if axis == INNER:
            return cls(axis, run, lines, x.shape[INNER] // run, min(runs, _MOST_RUNS), _THREADS)
        most = _THREADS // min(32, _LEAST_STRETCH_BYTES // (run * x.item_size))
        return cls(axis, run, lines // run, x.shape[INNER], min(runs, _MOST_RUNS), most)

    def sharers(self, builder: Builder, least: int = 1) -> int:
        """More than it takes to read along memory only if the card has idle threads."""
        along = min(32, power_of_two_from(ceil_div(2 * self.loads, self.runs)))
        count = max(least, along if self.axis == INNER and not self.turns else 1)
        wanted = builder.card.multiprocessors * _THREADS_TO_FILL
        while self.units * count < wanted and count < self.most_sharers and self.loads > 8 * count:
            count *= 2
        return count


def reduction(builder: Builder, op: Reduction, work: Pass, whole: Shape) -> None:
    """`whole` is the shape of the value, which may since have been partly reduced."""
    count = op.length(whole) if op.kind == "mean" else 1
    work = work.with_results(lambda view: with_all_axes(op, work.x.shape, view))
    reduce(builder, "sum" if op.kind == "mean" else op.kind, op.axes, work, count)


def with_all_axes(op: Reduction, shape: Shape, result: View) -> View:
    """A view of the result's shape, as if `op` had kept the axes of a value of this shape."""
    strides = dict(zip(op.kept_axes(shape), result.strides, strict=True))
    return result._replace(
        shape=op.one_for_each_line(shape),
        strides=tuple(strides.get(axis, 0) for axis in range(len(shape))),
    )


def reduced(builder: Builder, kind: str, axes: Shape, x: View, *pre: Step) -> View:
    """In the arithmetic's type, and broadcast to the shape of `x`."""
    out = room_for_totals(builder, axes, x)
    reduce(builder, kind, axes, Pass(x, out, pre))
    return out.broadcast(x.shape, 0)


def room_for_totals(builder: Builder, axes: Shape, x: View) -> View:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return dense_like(builder, x, shape, builder.real_type)


def reduce(builder: Builder, kind: str, axes: Shape, work: Pass, sum_divisor: int = 1) -> None:
    """The result keeps the axes. Those that do not lie together in memory take a pass each."""
    if 0 in work.x.shape:
        work = work._replace(x=work.x._replace(strides=(0,) * len(work.x.shape)), pre=())
    first = _in_memory_order(work.x, axes)
    while not work.x.permuted(first).fold((0, 0)):
        first = first[1:]
    if len(first) < len(axes):
        totals = room_for_totals(builder, first, work.x)
        reduce(builder, kind, first, Pass(work.x, totals, work.pre))
        reduce(builder, kind, axes, work._replace(x=totals, pre=()), sum_divisor)
        return
    with as_lines(builder, axes, work) as folded:
        _reduce_lines(builder, kind, folded, sum_divisor)


def _rescales_in_registers(
    builder: Builder, kind: str, work: Pass, eps: Scalar | float = 0.0
) -> bool:
    """Launches a softmax or a norm, if the lines fit."""
    sharing = _Sharing.of(work.x, longest_run=4)
    most_runs = min(2 * _MOST_RUNS, _MOST_HELD_BYTES // (sharing.run * builder.real_bytes))
    turns = sharing.axis == INNER and work.out.fast_axis() == CHANNEL
    if turns and sharing.loads <= _THREADS // 32 * most_runs:
        sharing = sharing._replace(turns=True, most_sharers=_THREADS // 32)
    elif sharing.axis == CHANNEL and sharing.run == 1:
        # Its rows may start anywhere in a sector, and longer stretches of them share fewer.
        sharing = sharing._replace(runs=2 * sharing.runs)
    if sharing.loads > sharing.most_sharers * most_runs:
        return False
    least = power_of_two_from(ceil_div(sharing.loads, min(sharing.runs, most_runs)))
    sharers = sharing.sharers(builder, min(least, sharing.most_sharers))
    _launch(builder, kind, work, sharing, sharers, ceil_div(sharing.loads, sharers), eps=eps)
    return True


def softmax(builder: Builder, axes: Shape, given: Pass) -> None:
    with as_lines(builder, axes, given) as work:
        x = work.x
        if _rescales_in_registers(builder, "softmax", work):
            return
        if work.pre:  # Computed anew, a large value might differ from its maximum by its last bit.
            x = dense_like(builder, x, x.shape, builder.real_type)
            two_pass.apply(builder, work.x, work.pre, x)
        powers = Step.of(subtract, reduced(builder, "max", (INNER,), x)), Step.of(exp)
        shares = Step.of(divide, reduced(builder, "sum", (INNER,), x, *powers))
        two_pass.apply(builder, x, [*powers, shares, *work.post], work.out)


def normalize(builder: Builder, op: NormAlong, eps: int, given: Pass) -> None:
    with as_lines(builder, op.axes, given) as work:
        x, out, pre, post = work
        row = one_pass.Row(CHANNELS_SECOND, 1, op.centred, eps)
        if sharing := one_pass.share_rows(builder, x, row, fixed_length=True):
            one_pass.normalize(builder, x, row, sharing, None, None, pre, post, out)
            return
        kind = "layer norm" if op.centred else "rms norm"
        if builder.real == "float" and _rescales_in_registers(builder, kind, work, Scalar(eps)):
            return
        partials = two_pass.measure(builder, x, pre, pooled=False, centred=op.centred)
        table = builder.table(x.shape[:INNER])
        two_pass.finalize(builder, partials, x.shape[CHANNEL], table, eps)
        normalized = Step.of(functions.normalize, table.broadcast(x.shape, 0))
        two_pass.apply(builder, x, [*pre, normalized, *post], out)


@contextmanager
def as_lines(builder: Builder, axes: Shape, work: Pass) -> Iterator[Pass]:
    """Folded so that these axes are the inner one, and the fastest of the others is a channel's."""
    others = tuple(axis for axis in range(len(work.x.shape)) if axis not in axes)
    order = *_in_memory_order(work.x, others), *_in_memory_order(work.x, axes)

    def permuted(view: View) -> View:
        return view.permuted(order)

    work = work.with_sources(permuted).with_results(permuted)
    cuts = cheapest_cuts([(cut, len(others)) for cut in range(len(others) + 1)], work.views())
    with work.folded(builder, cuts) as folded:
        yield folded


def _in_memory_order(x: View, axes: Shape) -> Shape:
    """From slowest to fastest. Those along which `x` does not move come first."""
    return tuple(
        sorted(axes, key=lambda i: (x.shape[i] > 1 and x.strides[i] != 0, -abs(x.strides[i])))
    )


def _reduce_lines(builder: Builder, kind: str, work: Pass, sum_divisor: int) -> None:
    sharing = _Sharing.of(work.x)
    sharers = sharing.sharers(builder)
    loads, threads = ceil_div(sharing.loads, sharers), sharing.units * sharers
    runs = min(sharing.runs, power_of_two_from(loads))
    parts = ceil_div(loads, runs * _MOST_BATCHES)
    if loads > _BRIEF_LOADS and threads < builder.card.multiprocessors * _THREADS:
        wanted = ceil_div(builder.card.multiprocessors * _THREADS_TO_FILL, threads)
        parts = max(parts, min(wanted, loads // runs))
    if parts <= 1:
        _launch(builder, kind, work, sharing, sharers, runs, sum_divisor=sum_divisor)
        return
    width = sharing.run if sharing.axis == INNER else 1
    part_length = round_up(ceil_div(loads, parts), runs) * sharers * width
    shape = *work.x.shape[:INNER], ceil_div(work.x.shape[INNER], part_length)
    partials = dense_like(builder, work.x, shape, builder.real_type)
    _launch(builder, kind, Pass(work.x, partials, work.pre), sharing, sharers, runs, part_length)
    _reduce_lines(builder, kind, work._replace(x=partials, pre=()), sum_divisor)


def _launch(
    builder: Builder,
    kind: str,
    work: Pass,
    sharing: _Sharing,
    sharers: int,
    runs: int,
    part_length: int | None = None,
    sum_divisor: int = 1,
    eps: Scalar | float = 0.0,
) -> None:
    axis, run, length = sharing.axis, sharing.run, work.x.shape[INNER]
    lines = run if axis == CHANNEL else 1
    parts = ceil_div(length, part_length) if part_length else 1
    kernel = kernels.Lines(
        **work.configuration(axis, run, run if kind in _KEEPING_SHAPE else lines),
        kind=Enumerator(kind),
        across_channels=axis == CHANNEL or sharing.turns,
        turns=sharing.turns,
        sharers=sharers,
        run=run,
        runs=runs,
        resident_blocks=2 if run * runs * builder.real_bytes > _THREAD_BYTES else 3,
    )
    arguments = work.arguments() | {
        "units": sharing.units * parts,
        "length": length,
        "part_length": part_length or length,
        "parts": divisor(parts),
        "channel_runs": divisor(work.x.shape[CHANNEL] // lines),
        "sum_divisor": float(sum_divisor),
        "eps": eps,
    }
    blocks = ceil_div(sharing.units * parts * sharers, _THREADS)
    builder.launch(kernel, blocks, arguments, _TURNS * lines * _THREADS * builder.real_bytes)
