"""A correlation by overlap and save: blocks are cut, transformed, multiplied and joined again."""

from itertools import product
from math import prod
from typing import NamedTuple

from ..._problem.layout import Shape
from ..arguments import Address, Arguments
from ..builder import Builder
from ..launch import Transform, ceil_div, divisor
from . import kernels, rates
from .frames import Frame, Job, Line, parts_of
from .weights import Weights

# cuFFT is fastest on powers of two. The share of time that it needs for a multiple of one.
_FACTORS = {1: 1.0, 3: 1.1, 5: 1.15, 9: 1.2}

# cuFFT takes a longer axis in two passes.
_LONGEST_PASS = 8192

# A shorter one leaves its threads idle.
_SHORTEST_PASS = 64

# This bounds the scratch memory, unless one block is larger.
_BATCH_BYTES = 256 << 20

_HOST_SECONDS = 60e-6

# `Walk` of filter/spectra.cuh.
_WALKED = 8 * kernels.Cut.threads


def spectral_way(
    builder: Builder, job: Job, lines: list[Line], weights: Weights, repairs: bool
) -> "_Spectral | None":
    """None unless cuFFT has a transform of so many axes."""
    filtered = [line for line in lines if not line.is_plain]
    if not 1 <= len(filtered) <= 3:
        return None
    frame = Frame.around(job, lines, *[Line(), Line(), *filtered][-3:])
    blocks = product(*map(_sizes, frame.lines[-3:]))
    ways = (_Spectral(frame, weights, block, repairs) for block in blocks)
    return min(ways, key=lambda way: way.seconds(builder))


def _sizes(line: Line) -> list[int]:
    """The few that transform the least, with some short ones, whose weights cost less."""
    if line.is_plain:
        return [1]
    whole = line.length + line.taps - 1
    every = (factor << shift for factor in _FACTORS for shift in range(whole.bit_length() + 1))
    sizes = sorted(size for size in every if max(line.taps, 2) <= size <= 2 * whole)

    def work(size: int) -> float:
        return (_count(line, size) + 0.5) * size * _passes(size)

    return sorted(sizes, key=work)[:8]


def _count(line: Line, size: int) -> int:
    return ceil_div(line.length, size - line.taps + 1)


def _passes(size: int) -> float:
    odd = size // (size & -size)
    return (
        _FACTORS[odd] * max(1 + (size > _LONGEST_PASS), (_SHORTEST_PASS / size) ** 0.5) * (size > 1)
    )


class _Spectral(NamedTuple):
    frame: Frame
    weights: Weights
    block: Shape
    repairs: bool

    def seconds(self, builder: Builder) -> float:
        boxes, passes = ceil_div(self._blocks, 1 + self._pairs), sum(map(_passes, self.block))
        trips = boxes * (3 + 2 * passes) + (1 if self._shares_weights else boxes) * (1 + passes)
        moved = trips * prod(self.block) * 4 * builder.real_bytes
        return _HOST_SECONDS + rates.moving_seconds(builder.card, moved)

    def launch(self, builder: Builder) -> None:
        size, width = prod(self.block), 1 + self._pairs
        box_bytes, boxes = size * 2 * builder.real_bytes, ceil_div(self._blocks, width)
        batch = ceil_div(boxes, ceil_div(boxes, max(1, _BATCH_BYTES // box_bytes)))
        filters = 1 if self._shares_weights else batch
        builder.widen_index((batch + 1) * size + _WALKED)
        spectra, of_weights = (builder.allocate(count * box_bytes) for count in (batch, filters))
        ends = self.frame.ends(builder)
        settings = ends.configuration() | self.weights.configuration()
        correlation = self.weights.correlation(self.frame.arguments(*self._counts), ends)
        valid = [
            size - line.taps + 1
            for size, line in zip(self.block, self.frame.lines[-3:], strict=True)
        ]

        def walk(kernel: kernels.Weighted, data: Address, first: int, count: int) -> None:
            joins = isinstance(kernel, kernels.Join)
            sides = valid if joins else self.block
            launch_blocks = ceil_div(prod(sides), _WALKED)
            arguments: Arguments = {
                "correlation": correlation,
                **({"sink": ends.sink()} if joins else {}),
            }
            planes, rows, columns = self.block
            arguments["blocks"] = {
                "data": data,
                "planes": planes,
                "rows": rows,
                "columns": columns,
                "first": first,
                "count": self._blocks,
            }
            arguments["walk"] = {
                "columns": divisor(sides[2]),
                "rows": divisor(sides[1]),
                "count": prod(sides),
                "launch_blocks": divisor(launch_blocks),
            }
            builder.launch(kernel, count * launch_blocks, arguments)

        def transform(data: Address, count: int, inverse: bool = False) -> None:
            shape = count, *(side for side in self.block if side > 1)
            builder.transform(Transform(data, shape, f"complex{16 * builder.real_bytes}", inverse))

        for first in range(0, self._blocks, batch * width):
            if not first or not self._shares_weights:
                walk(kernels.Cut(**settings, of_weights=True), of_weights, first, filters)
                transform(of_weights, filters)
            walk(kernels.Cut(**settings, pairs=self._pairs), spectra, first, batch)
            transform(spectra, batch)
            _multiply(builder, spectra, of_weights, batch * size, filters * size, 1 / size)
            transform(spectra, batch, inverse=True)
            walk(
                kernels.Join(**settings, pairs=self._pairs, repairs=self.repairs),
                spectra,
                first,
                batch,
            )

    @property
    def _counts(self) -> list[int]:
        return list(map(_count, self.frame.lines[-3:], self.block))

    @property
    def _blocks(self) -> int:
        return self.frame.stacks * prod(self._counts)

    @property
    def _shares_weights(self) -> bool:
        return not any(line.paired_stride for line in self.frame.lines)

    @property
    def _pairs(self) -> bool:
        """Only the blocks of one signal, so that none takes another's error or NaN."""
        real = self.frame.job.input_parts == parts_of(self.weights.view) == 1
        stacked = [abs(line.out_stride) for line in self.frame.lines[:-3] if line.length > 1]
        inside = max(abs(line.out_stride) for line in self.frame.lines[-3:])
        apart = not stacked or (prod(self._counts) % 2 == 0 and min(stacked) > inside)
        return real and apart and self._shares_weights


def _multiply(
    builder: Builder,
    spectra: Address,
    weights: Address,
    count: int,
    weight_count: int,
    scale: float,
) -> None:
    kernel = kernels.Products()
    arguments = {
        "spectra": spectra,
        "weights": weights,
        "count": count,
        "weight_count": divisor(weight_count),
        "scale": scale,
    }
    builder.launch(kernel, ceil_div(count, kernel.rounds * kernel.threads), arguments)
