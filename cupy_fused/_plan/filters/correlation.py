"""Chooses how a correlation is computed: result by result, in tiles, or through cuFFT."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from ..._problem.filters import Correlation
from ..._problem.layout import is_integer_type
from ..builder import Builder
from ..launch import ceil_div
from ..views import View
from . import kernels, rates
from .dense import dense_ways
from .frames import Frame, Job, Line, lines_of, parts_of
from .spectra import spectral_way
from .weights import Weights, flipped

# Each tap of the direct kernel finds its element, loads both factors and widens them.
_DIRECT_SLOTS = 30

# So short a call is not worth a kernel that is compiled for its filter's size.
_BRIEF_SECONDS = 8e-6

_EXACT_BITS = 53


def add_correlation(builder: Builder, job: Job, op: Correlation, view: View) -> None:
    shape, strides = (
        tuple(absent if each.weight_axis is None else of[each.weight_axis] for each in op.sweeps)
        for of, absent in ((view.shape, 1), (view.strides, 0))
    )
    sliding = [axis for axis, sweep in enumerate(op.sweeps) if not sweep.paired]
    view = flipped(view._replace(shape=shape, strides=strides), sliding if op.flipped else [])
    weights = Weights(view, op.conjugated, op.skips_zeros)
    firsts = [-sweep.before for sweep in op.sweeps]

    if _gains_by_trading(job, op, view, sliding):
        firsts = [first + shape[a] - job.x.shape[a] for a, first in enumerate(firsts)]
        weights = Weights(flipped(job.x, sliding), conjugates_value=op.conjugated)
        job = job._replace(x=flipped(view, sliding))

    lines, view = {}, weights.view
    for axis, sweep in enumerate(op.sweeps):
        stride = view.strides[axis] if view.shape[axis] > 1 else 0
        lines[axis] = (
            Line(paired_stride=stride)
            if sweep.paired
            else Line(first=firsts[axis], taps=view.shape[axis], mode=sweep.mode, tap_stride=stride)
        )
    whole = tuple(
        a if each.paired else b
        for each, a, b in zip(op.sweeps, job.out.shape, job.x.shape, strict=True)
    )
    pre = [step.with_operands(lambda each: each.broadcast(whole, 0)) for step in job.pre]
    job = job._replace(x=job.x.broadcast(whole, 0), pre=pre)
    integral = op.integral and not job.post and is_integer_type(job.out.dtype)
    # Also before steps: an FFT's noise would show when their result is truncated.
    correlate(builder, job, lines, weights, "direct" if op.integral else op.method, integral)


def correlate(
    builder: Builder,
    job: Job,
    given: Mapping[int, Line],
    weights: Weights,
    method: str = "direct",
    integral: bool = False,
) -> None:
    if job.fills_with_zero:
        given, weights = _within_reach(job, given, weights)
    lines = lines_of(job, given)
    direct = _Direct(Frame(job, lines), weights, integral)
    ways: list[tuple[str, rates.Way]] = [("filter_direct", direct)]
    fits_float64 = not integral or _sums_exactly(job, weights, lines)
    if fits_float64 and 0 not in job.x.shape and direct.seconds(builder) > _BRIEF_SECONDS:
        ways += (("filter_dense", way) for way in dense_ways(builder, job, lines, weights))
        repairs = method == "auto"
        if method != "direct" and (spectral := spectral_way(builder, job, lines, weights, repairs)):
            ways.append((rates.BY_FFT, spectral))
    rates.launch_cheapest(builder, ways)


def _within_reach(
    job: Job, given: Mapping[int, Line], weights: Weights
) -> tuple[dict[int, Line], Weights]:
    """Without the taps that meet only the zeros outside. A short axis leaves few others."""
    lines, view = dict(given), weights.view
    for axis, line in given.items():
        start = max(0, 1 - job.out.shape[axis] - line.first)
        stop = min(line.taps, job.x.shape[axis] - line.first)
        if line.mode == "constant" and start < stop:
            lines[axis] = line._replace(first=line.first + start, taps=stop - start)
            view = view.moved(start * line.tap_stride)
    return lines, weights._replace(view=view)


def _gains_by_trading(job: Job, op: Correlation, weights: View, sliding: list[int]) -> bool:
    """Between zeros either array can be the filter, and the smaller takes fewer products."""
    zeros = job.fills_with_zero and all(op.sweeps[axis].mode == "constant" for axis in sliding)
    taps, size = (prod(view.shape[axis] for axis in sliding) for view in (weights, job.x))
    return zeros and not job.pre and not op.skips_zeros and 0 < size < taps


def _sums_exactly(job: Job, weights: Weights, lines: list[Line]) -> bool:
    """Whether float64 holds every sum of these integers."""
    bits = 8 * (job.x.item_size + weights.view.item_size)
    bits += prod(line.taps for line in lines).bit_length()
    return bits <= _EXACT_BITS and job.fills_with_zero and job.out.dtype != "bool"


class _Direct(NamedTuple):
    frame: Frame
    weights: Weights
    integral: bool

    def seconds(self, builder: Builder) -> float:
        lines, parts = self.frame.lines, self.frame.job.input_parts + parts_of(self.weights.view)
        slots = _DIRECT_SLOTS * parts / 2 * prod(line.taps for line in lines)
        return rates.seconds(builder.card, prod(line.length for line in lines), slots, latency=8)

    def launch(self, builder: Builder) -> None:
        ends, count = self.frame.ends(builder), prod(line.length for line in self.frame.lines)
        kernel = kernels.Direct(
            **ends.configuration(), **self.weights.configuration(), integral=self.integral
        )
        arguments = {
            "correlation": self.weights.correlation(self.frame.arguments(), ends),
            "sink": ends.sink(),
            "count": count,
        }
        builder.launch(kernel, ceil_div(count, kernel.threads), arguments)
