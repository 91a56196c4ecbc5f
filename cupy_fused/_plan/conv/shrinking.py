"""The first step of a reduction, which the tiled kernel takes; see conv/tiled/shrink.cuh."""

from math import prod
from typing import NamedTuple

from ..._problem.layout import Shape
from ..._problem.operations import Convolution, Reduction
from ..launch import ceil_div

# A tile then keeps to one sample, which wastes too much of a smaller one.
_LEAST_POSITIONS = 1024

_PATCH_CHANNELS, _WARP_CHANNELS, _PASSES = 4, 16, 4


class Shrinking(NamedTuple):
    kind: str
    of_positions: bool
    """Else of channels."""

    @property
    def name(self) -> str:
        return "all positions" if self.of_positions else "some channels"

    def parts(self, tile_parts: int, bundle: int) -> int:
        """That one pass leaves of a sample's positions."""
        return tile_parts * (_PASSES if bundle > 1 else 1)

    def shape(self, whole: Shape, parts: int, bundle: int) -> Shape:
        """Of what is left to reduce."""
        samples, channels, *sizes = whole
        if self.of_positions:
            return samples, channels, *[1] * (len(sizes) - 1), parts
        merged = _WARP_CHANNELS // bundle if bundle > 1 else _PATCH_CHANNELS
        return samples, ceil_div(channels, merged), *sizes


def shrinking_of(convolution: Convolution, op: Reduction) -> Shrinking | None:
    shape = convolution.result_shape
    kind = "sum" if op.kind == "mean" else op.kind
    if prod(shape[2:]) < _LEAST_POSITIONS:
        return None
    if kind != "logsumexp" and {*range(2, len(shape))} <= {*op.axes}:
        return Shrinking(kind, of_positions=True)
    return (
        Shrinking(kind, of_positions=False)
        if 1 in op.axes and convolution.groups == 1 and shape[1] > 1
        else None
    )
