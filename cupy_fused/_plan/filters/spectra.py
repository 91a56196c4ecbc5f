"""A correlation by overlap and save: blocks are cut, transformed, multiplied and joined again."""

from functools import partial
from itertools import product
from math import prod
from typing import NamedTuple

from ..._problem.layout import Shape
from ..arguments import Arguments
from ..builder import Builder
from ..launch import Blocks, Transform, ceil_div, divisor
from . import kernels, rates
from .frames import Ends, Frame, Job, Line, parts_of
from .weights import Weights

# cuFFT is fastest on powers of two. The share of time that it needs for a multiple of one.
_FACTORS = {1: 1.0, 3: 1.08, 5: 1.05, 7: 1.1, 9: 1.08, 15: 1.12}

# cuFFT takes a longer axis in two passes. Across rows, a pass slows as it nears this length.
_LONGEST_PASS = 6000

# A shorter one leaves its threads idle.
_SHORTEST_PASS = 64

# A batch of blocks then stays in L2. This also bounds the scratch memory, unless a block is larger.
_BATCH_BYTES = 34 << 20
_CACHED_SHARE = 0.88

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
    choices = product(*(_sides(job, line) for line in frame.lines[-3:]))
    ways = (_Spectral(frame, weights, sides, repairs) for sides in choices)
    return min(ways, key=lambda way: way.seconds(builder))


class _Side(NamedTuple):
    """Of a block."""

    size: int
    results: int
    blocks: int

    @classmethod
    def of(cls, job: Job, line: Line, size: int) -> "_Side":
        """A block's end wraps round to its start. That does no harm where both lie among zeros."""
        ends = line.size - line.first, line.length + line.taps - 1 + line.first, line.length
        wraps = job.fills_with_zero and line.mode == "constant" and size >= max(ends)
        results = line.length if wraps else min(size - line.taps + 1, line.length)
        return cls(size, results, ceil_div(line.length, results))

    @property
    def passes(self) -> float:
        factor = _FACTORS[self.size // (self.size & -self.size)] * (self.size > 1)
        return factor * max(1 + (self.size > _LONGEST_PASS), (_SHORTEST_PASS / self.size) ** 0.5)


def _sides(job: Job, line: Line) -> list[_Side]:
    """The few that transform the least, with some short ones, whose weights cost less."""
    if line.is_plain:
        return [_Side(1, 1, 1)]
    whole = line.length + line.taps - 1
    sizes = (factor << shift for factor in _FACTORS for shift in range(1, whole.bit_length() + 1))
    sides = (_Side.of(job, line, size) for size in sizes if line.taps <= size <= 2 * whole)
    return sorted(sides, key=lambda a: (a.blocks + 0.5) * a.size * a.passes)[:10]


class _Spectral(NamedTuple):
    frame: Frame
    weights: Weights
    sides: tuple[_Side, ...]
    repairs: bool

    def seconds(self, builder: Builder) -> float:
        *across, along = self.sides
        passes = along.passes + sum(a.passes * min(1 + a.size / _LONGEST_PASS, 1.5) for a in across)
        boxes = ceil_div(self._blocks, 1 + self._pairs)
        trips = boxes * (3 + 2 * passes) + (1 if self._shares_weights else boxes) * (1 + passes)
        # cuFFT's real transforms move half the bytes, but less quickly.
        size = prod(self._block) * 2 * builder.real_bytes * (0.6 if self._halves else 1)
        moved = 2 * trips * size * (_CACHED_SHARE if size <= _BATCH_BYTES else 1)
        return _HOST_SECONDS + rates.moving_seconds(builder.card, moved)

    def launch(self, builder: Builder) -> None:
        size, width = prod(self._block), 1 + self._pairs
        boxes = ceil_div(self._blocks, width)
        most = min(boxes, _BATCH_BYTES // (2 * size * builder.real_bytes))
        most = ceil_div(boxes, ceil_div(boxes, most)) if most else 0
        # All batches have one size, and so share cuFFT's plan.
        batch = min(range(most, most // 2, -1), key=lambda a: -boxes % a, default=1)
        builder.widen_index((batch + 1) * size + _WALKED)
        *outer, last = (side for side in self._block if side > 1)

        def room(count: int, last: int, parts: int) -> Blocks:
            shape, dtype = (
                (count, *outer, last),
                builder.complex_type if parts == 2 else builder.real_type,
            )
            return Blocks(builder.dense(shape, dtype).address, shape, dtype)

        frequencies = last // 2 + 1 if self._halves else last
        spectra = room(batch, frequencies, 2)
        filters = room(1 if self._shares_weights else batch, frequencies, 2)
        blocks = room(batch, last, 1) if self._halves else spectra
        padded = (
            blocks._replace(shape=(filters.shape[0], *outer, last)) if self._halves else filters
        )
        ends = self.frame.ends(builder)
        settings = ends.configuration() | self.weights.configuration()
        cut = partial(kernels.Cut, **settings, halves=self._halves)
        join = kernels.Join(
            **settings, pairs=self._pairs, halves=self._halves, repairs=self.repairs
        )

        for first in range(0, self._blocks, batch * width):
            if not first or not self._shares_weights:
                self._walk(builder, cut(of_weights=True), ends, padded, first)
                builder.transform(Transform(padded, filters))
            self._walk(builder, cut(pairs=self._pairs), ends, blocks, first)
            builder.transform(Transform(blocks, spectra))
            _multiply(builder, spectra, filters, 1 / size)
            builder.transform(Transform(spectra, blocks, inverse=True))
            self._walk(builder, join, ends, blocks, first)

    def _walk(
        self, builder: Builder, kernel: kernels.Weighted, ends: Ends, blocks: Blocks, first: int
    ) -> None:
        joins = isinstance(kernel, kernels.Join)
        frame = self.frame.arguments(*(side.blocks for side in self.sides))
        box = [side.results if joins else side.size for side in self.sides]
        shares = ceil_div(prod(box), _WALKED)
        sizes = dict(zip(("planes", "rows", "columns"), self._block, strict=True))
        arguments: Arguments = {
            "correlation": self.weights.correlation(frame, ends),
            **({"sink": ends.sink()} if joins else {}),
            "blocks": {"data": blocks.address, **sizes, "first": first, "count": self._blocks},
            "walk": {
                "columns": divisor(box[2]),
                "rows": divisor(box[1]),
                "count": prod(box),
                "launch_blocks": divisor(shares),
            },
        }
        builder.launch(kernel, blocks.shape[0] * shares, arguments)

    @property
    def _block(self) -> Shape:
        return tuple(side.size for side in self.sides)

    @property
    def _blocks(self) -> int:
        return self.frame.stacks * prod(side.blocks for side in self.sides)

    @property
    def _shares_weights(self) -> bool:
        return not any(line.paired_stride for line in self.frame.lines)

    @property
    def _is_real(self) -> bool:
        return self.frame.job.input_parts == parts_of(self.weights.view) == 1

    @property
    def _pairs(self) -> bool:
        """Only the blocks of one signal, so that none takes another's error or NaN."""
        count, lines = prod(side.blocks for side in self.sides), self.frame.lines
        stacked = [abs(line.out_stride) for line in lines[:-3] if line.length > 1]
        inside = max(abs(line.out_stride) for line in lines[-3:])
        apart = count % 2 == 0 and min(stacked) > inside if stacked else count > 1
        return self._is_real and apart and self._shares_weights

    @property
    def _halves(self) -> bool:
        """Whether real blocks have half a spectrum each."""
        return self._is_real and not self._pairs


def _multiply(builder: Builder, spectra: Blocks, weights: Blocks, scale: float) -> None:
    kernel, count = kernels.Products(), prod(spectra.shape)
    arguments = {
        "spectra": spectra.address,
        "weights": weights.address,
        "count": count,
        "weight_count": divisor(prod(weights.shape)),
        "scale": scale,
    }
    builder.launch(kernel, ceil_div(count, kernel.rounds * kernel.threads), arguments)
