"""One launch of filter/separable.cu: which axis takes which role, and the passes as C++ types."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

from ..._problem.filters import Pass, Taps
from ..._problem.layout import Shape, part_type
from ..arguments import ArgumentLayout, Arguments
from ..builder import Builder
from ..chains import Chain, chain_arguments
from ..launch import ceil_div
from ..views import View, element_of, optional_arguments, optional_tensor
from . import kernels, rates
from .frames import Frame, Job, Line, lines_of, parts_of
from .sheet_tiles import planes_of_a_block, shared_bytes, with_tile
from .weights import in_float32

# Each element of a sheet is read again for every lane.
_MOST_LANES = 8

# What the taps may take of a kernel's 4 KB of arguments, together with the frame and the steps.
_ARGUMENT_BYTES = 3900

Terms = Sequence[Sequence[Pass]]


class Combining(NamedTuple):
    """What becomes of the terms."""

    rounding: str | None
    combines: bool = False
    """If not, there is one term in all, which is the result."""
    squares: bool = False
    takes_root: bool = False
    earlier: View | None = None
    """The total of earlier terms."""


class Group(NamedTuple):
    terms: Terms
    first: Shape
    ordered: bool
    """Whether the passes of a term must keep their order."""
    combining: Combining


class _Window(NamedTuple):
    """What the passes along one axis reach."""

    before: int = 0
    taps: int = 1


def sheets_of(builder: Builder, job: Job, group: Group) -> Callable[[], None] | None:
    """What adds the launch, if one can hold the group."""
    passes = [each for term in group.terms for each in term]
    modes = {(each.axis, each.mode) for each in passes}
    windows = {axis: _window_of(axis, group.terms) for axis, _ in modes}
    if len(modes) > len(windows) or len(windows) > 3 or len(group.terms) > 3:
        return None
    given = {axis: Line(first=start) for axis, start in enumerate(group.first)}
    for axis, mode in modes:
        before, taps = windows[axis]
        given[axis] = Line(first=group.first[axis] - before, taps=taps, mode=mode)
    parts = parts_of(job.out)
    if parts == 2:
        job = job._replace(x=_in_parts(job.x), out=_in_parts(job.out))
    found = _frame_of(job, lines_of(job, given, windows), group, set(windows))
    if found is None:
        return None

    frame, lanes = found
    roles = (frame.rows, frame.columns, frame.depth)
    axes = [next((axis for axis in line.axes if axis in windows), -1) for line in roles]
    printer = _Printer(
        group.combining,
        [(axis, windows.get(axis, _Window())) for axis in axes],
        builder.real == "float",
    )
    terms = ", ".join([printer.term(term) for term in group.terms])
    kernel = kernels.Separable(
        sheets=f"List<{', '.join(printer.sheets)}>",
        terms=f"List<{terms}>",
        tap_count=max(1, len(printer.taps)),
        depth_window=frame.depth.taps,
        row_window=frame.rows.taps,
        column_window=frame.columns.taps,
        lanes=lanes,
        parts=parts,
        stores_runs=_stores_runs(builder, frame),
        rounded=printer.rounded,
        continues=group.combining.earlier is not None,
        squares=group.combining.squares,
        takes_root=group.combining.takes_root,
    )
    counts = len(printer.sheets), len(group.terms)
    others = {"frame": frame.arguments(), "pre": _outline(job.pre), "post": _outline(job.post)}
    size = ArgumentLayout(others, builder.real_bytes).size + len(printer.taps) * builder.real_bytes
    tiled = with_tile(builder, kernel, frame, *counts) if size <= _ARGUMENT_BYTES else None
    return partial(_launch, builder, tiled, frame, group, printer) if tiled else None


def sums_first(taps: Taps, rounding: str | None) -> bool:
    """A mean of integers is divided last. Otherwise cancelling could leave it short of a whole."""
    return rounding is not None and len(taps) > 1 and len({*taps}) == 1


def _outline(chain: Chain) -> Arguments:
    """As large as its arguments will be, once its operands are folded."""
    return chain_arguments(
        [
            step.with_operands(lambda view: view._replace(strides=(0, 0, hash(view))))
            for step in chain
        ]
    )


def _window_of(axis: int, terms: Terms) -> _Window:
    """A term without a pass there takes the result's own element."""
    reaches = [
        next(((a.before, len(a.taps) - a.before) for a in term if a.axis == axis), (0, 1))
        for term in terms
    ]
    before, after = map(max, zip(*reaches, strict=True))
    return _Window(before, before + after)


def _in_parts(view: View) -> View:
    strides = (*(2 * stride for stride in view.strides), 1)
    return view._replace(shape=(*view.shape, 2), strides=strides, dtype=part_type(view.dtype))


def _frame_of(
    job: Job, lines: list[Line], group: Group, axes: set[int]
) -> tuple[Frame, int] | None:
    """With its lanes. The columns are the fastest axis, with any interleaved one within them."""
    *others, columns = lines or [Line()]
    lanes = 1
    interleaves = axes.isdisjoint(columns.axes) and columns.size <= _MOST_LANES
    if others and interleaves and others[-1].continued_by(columns):
        outer, lanes = others.pop(), columns.size
        columns = outer.joined(columns)._replace(
            size=outer.size, first=outer.first, taps=outer.taps, mode=outer.mode
        )
    filtered = [line for line in others if not axes.isdisjoint(line.axes)]
    plain = max(
        (line for line in others if line not in filtered), key=lambda a: a.length, default=Line()
    )
    choices: dict[int, list[Sequence[Line]]] = {
        0: [(plain, Line())],
        1: [(*filtered, Line()), (plain, *filtered)],
        2: [filtered[::-1], filtered],
    }
    for rows, depth in choices.get(len(filtered), ()):
        order = [*rows.axes, *columns.axes, *depth.axes]
        places = ([order.index(each.axis) for each in term] for term in group.terms)
        if not group.ordered or all(each == sorted(each) for each in places):
            return Frame.around(job, others, depth, rows, columns), lanes
    return None


def _stores_runs(builder: Builder, frame: Frame) -> bool:
    out, run = frame.job.out, 16 // builder.real_bytes
    strides = [line.out_stride for line in frame.lines[:-1] if line.length > 1]
    whole = all(each % run == 0 for each in (frame.columns.length, *strides))
    return whole and frame.columns.out_stride == 1 and out.alignment >= min(16, run * out.item_size)


class _Printer:
    """Collects the sheets and the taps of the terms that it prints; see filter/terms.cuh."""

    def __init__(
        self, combining: Combining, roles: list[tuple[int, _Window]], narrows: bool
    ) -> None:
        self._narrows = narrows
        self._combining, self._roles = combining, roles
        self.rounded = element_of(combining.rounding) if combining.rounding else "Real"
        self.sheets: dict[str, int] = {}
        self.taps: list[float] = []
        self._starts: dict[Taps, int] = {}

    def term(self, term: Sequence[Pass]) -> str:
        """The very last result is left for `post`."""
        passes = [next((a for a in term if a.axis == axis), None) for axis, _ in self._roles]
        rounds = [each is not None and any(passes[at + 1 :]) for at, each in enumerate(passes)]
        rounds[-1] = self._combining.combines
        rows, columns, depth = map(
            self._pass, passes, (window for _, window in self._roles), rounds
        )
        return f"TermOf<{self.sheets.setdefault(rows, len(self.sheets))}, {columns}, {depth}>"

    def _pass(self, own: Pass | None, window: _Window, rounds: bool) -> str:
        before, taps = (own.before, own.taps) if own else (0, ())
        equal = sums_first(taps, self._combining.rounding)
        kept = taps[:1] if equal else taps
        if kept not in self._starts:
            self._starts[kept] = len(self.taps) if kept else 0
            self.taps += in_float32(kept) if self._narrows else map(float, kept)
        rounds &= self._combining.rounding is not None
        fields = window.before - before, len(taps), self._starts[kept], equal, rounds
        return f"PassOf<{', '.join(str(each).lower() for each in fields)}>"


def _launch(
    builder: Builder,
    kernel: kernels.Separable,
    frame: Frame,
    group: Group,
    printer: _Printer,
) -> None:
    ends, earlier = frame.ends(builder), group.combining.earlier
    if earlier is not None:
        earlier = frame.folded(builder, _in_parts(earlier) if kernel.parts == 2 else earlier)
    run = 16 // builder.real_bytes if kernel.stores_runs else 1
    kernel = replace(kernel, **ends.configuration(run), earlier=optional_tensor(earlier, 0))
    tiles = (
        ceil_div(frame.rows.length, kernel.tile_rows),
        ceil_div(frame.columns.length, kernel.tile_columns),
    )
    planes = planes_of_a_block(builder, kernel, frame.stacks * prod(tiles), frame.depth.length)
    parts = ceil_div(frame.depth.length, planes), *tiles
    arguments = {
        "frame": frame.arguments(*parts),
        "x": ends.source(),
        "sink": ends.sink(),
        "earlier": optional_arguments(earlier),
        "planes": planes,
        "taps": printer.taps or [0.0],
    }
    sheets, blocks = len(printer.sheets), frame.stacks * prod(parts)
    cost = partial(rates.separable_cost, builder, kernel, sheets, len(group.terms), blocks, planes)
    with builder.costing(cost):
        builder.launch(kernel, blocks, arguments, shared_bytes(builder, kernel, sheets))
