"""A weight's gradient as a sum of products of two factors; see grad/factors.cuh."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

from ..._problem.layout import Shape
from ..._problem.operations import Convolution
from ..arguments import Arguments, Struct
from ..card import Card
from ..chains import Chain, chain_arguments, chain_code
from ..conv.axes import Axis
from ..conv.passes import geometry_arguments, source_arguments
from ..kernels import Enumerator
from ..launch import divisor
from ..views import CHANNEL, SAMPLE, View

# Bytes per cycle for each multiprocessor, from memory, while nothing is written.
_READ_RATE = 13.3


@dataclass(frozen=True)
class Factor:
    x: View
    pre: Chain
    """Without array operands."""
    axes: tuple[Axis, ...]
    channels: int
    """Of one group."""
    padding_mode: str = "zeros"

    @property
    def channels_last(self) -> bool:
        return self.x.strides[CHANNEL] == 1

    @property
    def bytes(self) -> int:
        return prod(self.x.shape) * self.x.item_size

    @cached_property
    def longest_run(self) -> int:
        return self.x.longest_run(CHANNEL, self.channels, most=4)

    def configuration(self, side: str, run: int) -> dict[str, Any]:
        """The fields of `Factoring` for the "dense" or the "shifted" side."""
        rank, padding = len(self.x.shape) - 2, Enumerator(self.padding_mode)
        kind = f"Factor<{self.x.element}, {side.title()}Pre, {rank}, {padding}, {run}>"
        return {side: kind, f"{side}_pre": chain_code(self.pre, CHANNEL, run)}

    def geometry(self) -> Arguments:
        return geometry_arguments(self.axes, self.x.shape[SAMPLE], self.channels, 0, 0)

    def arguments(self) -> Arguments:
        return {
            "geometry": self.geometry(),
            "source": source_arguments(self.x),
            "pre": chain_arguments(self.pre),
        }


@dataclass(frozen=True)
class Factors:
    dense: Factor
    shifted: Factor
    groups: int
    precision: str
    samples: int
    bundle: int = 1
    """So many of the layer's groups count as one. Only the sums within each of them are kept."""
    sums_dense: bool = False
    """Whether a bias wants the sums of the dense factor alone."""
    sums_shifted: bool = False

    @classmethod
    def of(cls, op: Convolution, x: View, pre: Chain, gradient: View, taps: Shape) -> "Factors":
        dense, shifted = (x, gradient) if op.transposed else (gradient, x)
        unused = (Axis(),) * (3 - len(taps))
        plain = tuple(
            Axis(size, size, input_stride=stride)
            for size, stride in zip(dense.shape[2:], dense.strides[2:], strict=True)
        )
        reaching = tuple(
            Axis(size, dense.shape[2 + i], taps[i], op.stride[i], op.dilation[i], before, stride)
            for i, (size, stride, (before, _)) in enumerate(
                zip(shifted.shape[2:], shifted.strides[2:], op.padding, strict=True)
            )
        )
        return cls(
            Factor(
                dense, pre if op.transposed else (), unused + plain, dense.shape[1] // op.groups
            ),
            Factor(
                shifted,
                () if op.transposed else pre,
                unused + reaching,
                shifted.shape[1] // op.groups,
                op.padding_mode,
            ),
            op.groups,
            op.precision,
            x.shape[SAMPLE],
        )

    def for_bias(self, transposed: bool) -> "Factors":
        """The result's gradient is summed too, if each element is read; see `Counted`."""
        if not transposed:
            return replace(self, sums_dense=True)
        return replace(self, sums_shifted=all(map(_is_covered, self.shifted.axes)))

    @property
    def summed(self) -> Factor | None:
        return self.dense if self.sums_dense else self.shifted if self.sums_shifted else None

    @property
    def summing(self) -> dict[str, Any]:
        """The fields of `WeightSumming`."""
        return {"sums_dense": self.sums_dense, "sums_shifted": self.sums_shifted}

    @cached_property
    def taps(self) -> Shape:
        return tuple(axis.taps for axis in self.shifted.axes)

    @cached_property
    def sizes(self) -> Shape:
        return tuple(axis.output_size for axis in self.shifted.axes)

    @cached_property
    def positions(self) -> int:
        """Of the whole batch."""
        return self.samples * prod(self.sizes)

    @property
    def rank(self) -> int:
        return len(self.dense.x.shape) - 2

    def bundled(self, most_channels: int) -> "Factors":
        """With as many groups in one as fit."""
        most = most_channels // max(self.dense.channels, self.shifted.channels)
        count = next((n for n in range(most, 0, -1) if self.groups % n == 0), 1)
        dense, shifted = (
            replace(side, channels=count * side.channels) for side in (self.dense, self.shifted)
        )
        return replace(
            self, dense=dense, shifted=shifted, groups=self.groups // count, bundle=count
        )

    def memory_cycles(self, card: Card) -> float:
        x = self.shifted.x
        reached = self.positions * prod(self.taps) * x.shape[CHANNEL] * x.item_size
        moved = self.dense.bytes + min(self.shifted.bytes, reached)
        return moved / (_READ_RATE * card.multiprocessors)

    def typical(self) -> "Factors":
        """The layer at a fixed size. Kernels are chosen there, so that all sizes share them."""
        rank = self.rank
        extent = (4096, 56, 32)[rank - 1]
        axes = self.shifted.axes
        resized = (*axes[:-rank], *(axis._replace(output_size=extent) for axis in axes[-rank:]))
        shifted = replace(self.shifted, axes=resized)
        return replace(self, shifted=shifted, samples=2**19 // extent**rank)


def _is_covered(axis: Axis) -> bool:
    """Whether the taps reach every element, and are neighbours."""
    end = (axis.output_size - 1) * axis.stride + axis.taps - axis.padding
    return (
        axis.dilation == 1
        and axis.taps >= axis.stride
        and axis.padding >= 0
        and end >= axis.input_size
    )


def numbering(sizes: Shape) -> Arguments:
    planes, rows, columns = map(divisor, sizes)
    return Struct("Numbering", planes=planes, rows=rows, columns=columns)
