"""Pooling, upsampling and their gradients, on shapes/pool.cu and shapes/spread.cu."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import gcd, prod
from operator import mul
from typing import Any, NamedTuple

from ..._problem.layout import Shape, axis_order, is_channels_last
from ..._problem.operations import AveragePooling, MaxPooling, Pool, Reduction, Upsampling
from ..._problem.operations.taps import Window
from ..arguments import Arguments
from ..builder import Builder
from ..kernels import Enumerator
from ..launch import ceil_div, divisor
from ..views import CHANNEL, CHANNELS_SECOND, INNER, View, optional_arguments, optional_tensor
from . import kernels, lines
from .kernels import PerAxis
from .passes import Pass

# With fewer loads in flight for each thread, memory idles.
_LOADS = 8

# More are left to a loop, which bounds registers and code.
_MOST_UNROLLED_LOADS = 16

# Threads take several rounds only while so many blocks are left for each multiprocessor.
_BLOCKS_TO_FILL = 8

# Values that a thread holds for its results.
_MOST_RESULTS = 16


class _Geometry(NamedTuple):
    """Of the axes after the channels, which folding hides."""

    windows: Sequence[Window]
    sources: Shape
    results: Shape
    counted: Sequence[tuple[int, int]]
    """The start and end of what a mean counts."""

    @classmethod
    def of(cls, op: Pool | Upsampling, work: Pass, value: Shape) -> "_Geometry":
        """`value` is the shape that enters `op`, which for a gradient is that of `work.out`."""
        if isinstance(op, Pool):
            windows = op.windows
        else:
            windows = tuple(
                Window(n, n, 1, sides, "zeros")
                for n, sides in zip(op.factors, op.cropped, strict=True)
            )
        sides = op.counted if isinstance(op, AveragePooling) else [(0, 0)] * len(windows)
        counted = [
            (-before, n + after) for n, (before, after) in zip(value[2:], sides, strict=True)
        ]
        return cls(windows, work.x.shape[2:], work.out.shape[2:], counted)

    def configuration(self) -> dict[str, Any]:
        taps, strides, dilations, pairs, _ = zip(*self.windows, strict=True)
        return {
            "rank": len(taps),
            "taps": PerAxis(taps),
            "strides": PerAxis(strides),
            "dilations": PerAxis(dilations),
            "paddings": PerAxis(tuple(before for before, _ in pairs)),
        }

    def places(self, out: View, axis: int, run: int) -> Arguments:
        runs = *self.results[:-1], self.results[-1] // (run if axis == INNER else 1)
        extents = [
            {"runs": divisor(count), "sources": size, "counted_start": start, "counted_end": end}
            for count, size, (start, end) in zip(runs, self.sources, self.counted, strict=True)
        ]
        return {
            "count": prod(out.shape) // run,
            "channel_runs": divisor(out.shape[CHANNEL] // (run if axis == CHANNEL else 1)),
            "extents": extents,
        }

    def farthest(self, work: Pass) -> int:
        """Offsets are worked out for taps in the padding too."""
        sizes = zip(self.sources, self.results, self.windows, strict=True)
        padded = prod(max(a, b) + 2 * (w.reach + w.stride) for a, b, w in sizes)
        return padded * max(1, *(abs(view.strides[INNER]) for view in work.sources()))


def pool(builder: Builder, op: Pool, work: Pass) -> None:
    kind = "max" if isinstance(op, MaxPooling) else "mean"
    axes = zip(op.windows, work.x.shape[2:], strict=True)
    if all((w.taps, w.padding) == (size, (0, 0)) for w, size in axes):
        whole = Reduction(tuple(range(2, len(work.x.shape))), kind, keepdims=True)
        lines.reduction(builder, whole, work, work.x.shape)
    else:
        _pool(builder, kind, _Geometry.of(op, work, work.x.shape), work)


def upsample(builder: Builder, op: Upsampling, work: Pass) -> None:
    terms = tuple(1 + (op.linear and factor > 1) for factor in op.factors)
    geometry = _Geometry.of(op, work, work.x.shape)
    _spread(builder, "linear" if op.linear else "nearest", geometry, terms, work, op.align_corners)


def pool_gradient(builder: Builder, op: Pool, x: View, upstream: View, target: View) -> None:
    terms = tuple(w.taps if w.dilation > 1 else ceil_div(w.taps, w.stride) for w in op.windows)
    work, winners = Pass(upstream, target), None
    if isinstance(op, MaxPooling):
        dtype = "uint8" if prod(w.taps for w in op.windows) < 256 else "int32"
        winners = _planes_like(builder, x, upstream.shape, dtype)
        search = Pass(x, winners)
        _pool(builder, "winner", _Geometry.of(op, search, x.shape), search)
    kind = "from max" if winners else "from mean"
    _spread(builder, kind, _Geometry.of(op, work, target.shape), terms, work, winners=winners)


def upsampling_gradient(builder: Builder, op: Upsampling, upstream: View, target: View) -> None:
    """A linear one goes axis by axis, since the terms of all would multiply."""
    axes = op.axes
    if not op.linear or not axes:
        work = Pass(upstream, target)
        _pool(builder, "sum", _Geometry.of(op, work, target.shape), work)
        return
    for axis in axes:
        size, factor = target.shape[axis], op.factors[axis - 2]
        shape = *target.shape[: axis + 1], *upstream.shape[axis + 1 :]
        is_last = axis == axes[-1]
        out = target if is_last else _planes_like(builder, target, shape, builder.real_type)
        count = (
            ceil_div(2 * (size * factor - 1), max(size - 1, 1)) if op.align_corners else 2 * factor
        )
        factors, terms = (
            (1,) * (axis - 2) + (n,) + (1,) * (len(shape) - axis - 1) for n in (factor, count)
        )
        work = Pass(upstream, out)
        geometry = _Geometry.of(replace(op, factors=factors), work, shape)
        _spread(builder, "from linear", geometry, terms, work, op.align_corners)
        upstream = out


def _pool(builder: Builder, kind: str, geometry: _Geometry, given: Pass) -> None:
    with given.folded(builder, CHANNELS_SECOND) as work:
        builder.widen_index(geometry.farthest(work))
        axis, last = work.x.fast_axis(), geometry.windows[-1]
        if axis == CHANNEL:
            run = results = work.x.longest_run(CHANNEL, work.x.shape[CHANNEL])
        else:
            run, results = _stretch(work, geometry)
        slides = axis == INNER and run * results > 1
        loads = _loads(last, run, results) if slides else 1
        taps = [window.taps for window in geometry.windows[: -1 if slides else None]]
        rows = _unrolled(taps, _MOST_UNROLLED_LOADS // loads)
        places = geometry.places(work.out, axis, results)
        ends = zip(geometry.windows, geometry.sources, geometry.results, strict=True)
        overhangs = ((n - 1) * w.stride + w.reach - w.padding[0] > size for w, size, n in ends)
        kernel = kernels.Pool(
            **work.configuration(axis, run, results),
            **geometry.configuration(),
            kind=Enumerator(kind),
            across_channels=axis == CHANNEL,
            results=results,
            rounds=_rounds(builder, places["count"], rows * loads, results),
            overhangs=PerAxis(tuple(map(int, overhangs))),
            slides=slides,
            run=run,
            loads=loads,
            rows_at_once=rows,
            resident_blocks=2,
        )
        _launch(builder, kernel, work.arguments() | {"places": places})


def _stretch(work: Pass, geometry: _Geometry) -> tuple[int, int]:
    """Along the last axis: the length of a pack, and how many results a thread makes."""
    window, length = geometry.windows[-1], geometry.results[-1]
    run = work.x.longest_run(INNER, geometry.sources[-1])
    while run:
        for results in (4, 8, 2, 1):
            # A thread's first window starts at the same place in a pack as any other's.
            fits = length % results == 0 and results * window.stride % run == 0
            # Its loads are 32 bytes at most from its neighbour's, so that a warp meets few lines.
            near = results == 1 or results * window.stride * work.x.item_size <= 32
            if fits and near and _loads(window, run, results) <= _MOST_UNROLLED_LOADS:
                return run, results
        run //= 2
    return 1, 1


def _loads(window: Window, run: int, results: int) -> int:
    return ceil_div(-window.padding[0] % run + (results - 1) * window.stride + window.reach, run)


def _spread(
    builder: Builder,
    kind: str,
    geometry: _Geometry,
    terms: Shape,
    given: Pass,
    aligns_corners: bool = False,
    winners: View | None = None,
) -> None:
    with given.folded(builder, CHANNELS_SECOND) as work:
        builder.widen_index(geometry.farthest(work))
        axis, winners = work.out.fast_axis(), winners and builder.fold(winners, CHANNELS_SECOND)
        length = work.out.shape[CHANNEL] if axis == CHANNEL else geometry.results[-1]
        results = work.out.longest_run(axis, length)
        run = results if axis == CHANNEL else 1
        at_once = _unrolled(terms, _MOST_UNROLLED_LOADS)
        places = geometry.places(work.out, axis, results)
        kernel = kernels.Spread(
            **work.configuration(axis, run, results),
            **geometry.configuration(),
            kind=Enumerator(kind),
            across_channels=axis == CHANNEL,
            results=results,
            rounds=_rounds(builder, places["count"], at_once, results),
            winners=optional_tensor(winners, 0, axis, run),
            aligns_corners=aligns_corners,
            terms=PerAxis(terms),
            terms_at_once=at_once,
            resident_blocks=2,
        )
        gaps = [
            {"long_side": divisor(max(*pair, 2) - 1), "short_side": divisor(max(min(pair) - 1, 1))}
            for pair in zip(geometry.sources, geometry.results, strict=True)
        ]
        others = {"places": places, "winners": optional_arguments(winners), "gaps": gaps}
        _launch(builder, kernel, work.arguments() | others)


def _unrolled(counts: Sequence[int], most: int) -> int:
    """How many of nested loops' turns to do at once: whole inner loops, or a share of the last."""
    whole = [count for count in accumulate(reversed(counts), mul) if count <= most]
    return max(whole) if whole else max(gcd(prod(counts), n) for n in range(1, most + 1))


def _rounds(builder: Builder, count: int, loads: int, results: int) -> int:
    rounds = max(1, min(_LOADS // loads, _MOST_RESULTS // results, 4))
    enough = builder.card.multiprocessors * _BLOCKS_TO_FILL * kernels.Pool.threads
    return rounds if count >= rounds * enough else 1


def _launch(builder: Builder, kernel: kernels.Windowed, arguments: Arguments) -> None:
    blocks = ceil_div(arguments["places"]["count"], kernel.threads * kernel.rounds)
    builder.launch(kernel, blocks, arguments)


def _planes_like(builder: Builder, view: View, shape: Shape, dtype: str) -> View:
    order = axis_order(len(shape), is_channels_last(view.shape, view.strides))
    return builder.dense(shape, dtype, order)
