"""Launches of filter/resample.cu."""

from functools import partial
from math import gcd, lcm, prod
from typing import NamedTuple

from ..._problem.filters import Resampling
from ..builder import Builder
from ..kernels import Enumerator
from ..launch import ceil_div, divisor, round_up
from ..views import View
from . import kernels, rates
from .frames import Frame, Job, Line, lines_of
from .weights import Weights

# The extension, and the mode that finds its elements.
_EXTENSIONS = {
    "smooth": ("sloped", "replicate"),
    "line": ("sloped", "replicate"),
    "antisymmetric": ("antisymmetric", "symmetric"),
    "antireflect": ("antireflect", "reflect"),
}

# Across more signals than this, neighbouring threads read neighbouring memory without staging.
_MOST_INTERLEAVED = 8

# Several blocks share a multiprocessor, so that some multiply while others stage.
_STAGED_BYTES = 72 << 10

_BANK_BYTES = 128

# Threads, and the results of each, from the best to those that need the least input.
_BLOCKS = ((256, 16), (256, 8), (256, 4), (256, 2), (256, 1), (128, 1), (64, 1))


class _Staging(NamedTuple):
    threads: int
    results: int
    advance: int
    staged: int
    skew_shift: int
    shared_bytes: int


def add_resampling(builder: Builder, job: Job, op: Resampling, view: View | None) -> None:
    weights = Weights(view) if view else Weights.of_taps(builder, op.taps or ())
    (taps,), (stride,) = weights.view.shape, weights.view.strides
    extension, mode = _EXTENSIONS.get(op.mode, ("plain", op.mode))
    lines = lines_of(job, {op.axis: Line(taps=taps, mode=mode, tap_stride=stride)}, [op.axis])
    columns = next(line for line in lines if line.axes == (op.axis,))
    frame = Frame.around(job, lines, columns)
    ends, count = frame.ends(builder), prod(job.out.shape)
    interleaved = prod(line.length for line in lines[lines.index(columns) + 1 :])
    staging = _staging(builder, job, op, columns) if interleaved <= _MOST_INTERLEAVED else None

    threads = round_up(max(staging.threads, 128), 32) if staging else kernels.Resample.threads
    kernel = kernels.Resample(
        **ends.configuration(),
        **weights.configuration(),
        threads=threads,
        resident_blocks=max(1, 768 // threads),
        extension=Enumerator(extension),
        staged=staging is not None,
        results=staging.results if staging else 1,
    )
    parts = ceil_div(columns.length, staging.threads * staging.results if staging else 1)
    builder.widen_index((op.first + (columns.length + 2**14) * op.down) // op.up + taps)
    last = columns.size - 1
    arguments = {
        "frame": frame.arguments(parts),
        "x": ends.source(),
        "weights": weights.arguments(),
        "sink": ends.sink(),
        "up": divisor(op.up),
        "down": op.down,
        "first": op.first,
        "slope_distance": last if op.mode == "line" else min(1, last),
        "slope_steps": max(1, (op.line_length or columns.size) - 1) if op.mode == "line" else 1,
        "count": staging.threads if staging else count,
        "advance": staging.advance if staging else 0,
        "staged": staging.staged if staging else 0,
        "skew_shift": staging.skew_shift if staging else 0,
    }
    blocks = count // columns.length * parts if staging else ceil_div(count, kernel.threads)
    products = taps / op.up * kernel.input_parts * kernel.weight_parts * builder.real_bytes / 4
    cost = partial(rates.resampling_cost, builder.card, count, products, kernel.staged)
    with builder.costing(cost):
        builder.launch(kernel, blocks, arguments, staging.shared_bytes if staging else 0)


def _staging(builder: Builder, job: Job, op: Resampling, columns: Line) -> _Staging | None:
    """None if a block cannot hold a period of results with their input, or would be mostly idle."""
    common, value_bytes = gcd(op.up, op.down), job.input_parts * builder.real_bytes
    period, step, reach = op.up // common, op.down // common, (columns.taps - 1) // op.up
    # Lanes whose elements are an even number apart would meet in the banks.
    banks = _BANK_BYTES // value_bytes
    skews = period <= 2 and step % 2 == 0
    unit = lcm(period, 32 * period) if skews else period
    shift = banks.bit_length() - 1 if skews else 30
    for wanted, results in _BLOCKS if unit <= 1024 else ():
        threads = unit * max(1, wanted // unit)
        advance = threads // period * step
        staged = results * advance + reach + 2
        size = (staged + staged // banks + 1) * value_bytes
        fits = size <= min(_STAGED_BYTES, builder.card.shared_bytes) and results * value_bytes <= 64
        if fits and threads * results <= 2 * columns.length:
            return _Staging(threads, results, advance, staged, shift, size)
    return None
