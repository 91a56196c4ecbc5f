"""Weighs the ways to run a convolution together with the step that follows it."""

from math import prod
from typing import Any, NamedTuple

from ..._problem.layout import ITEM_SIZES, Shape, axis_order, dense_strides, is_channels_last
from ..._problem.operations import ChannelNorm, Convolution, Pool, SoftmaxAlong
from ..._problem.values import Operation
from ..arguments import Address
from ..builder import Builder
from ..chains import Chain, operands_of
from ..launch import SCRATCH, ceil_div
from ..views import CHANNEL, View
from .cost import moving_cycles
from .dispatch import Convolver
from .menu import DOUBT, is_worth_a_pass
from .passes import has_phased_rows
from .rates import CACHED_BYTES
from .shrinking import (
    ALL_CHANNELS,
    MEASURING,
    POSITIONS,
    SOME_CHANNELS,
    WARP_CHANNELS,
    WINDOWS,
    Shrinking,
    pooled_shape,
    rest_of,
    shrinkings_of,
)


class Way(NamedTuple):
    cycles: float
    """With those of the pass that finishes the step."""
    shrinking: Shrinking | None = None
    turns: bool = False
    """Whether the result waits with its channels last, although the step's has them first."""


class Layer(NamedTuple):
    op: Convolution
    x: View
    weight: View
    pre: Chain
    post: Chain
    dtype: str
    channels_last: bool
    """This and `dtype` describe the values that would wait in memory."""

    def convolver(self, builder: Builder, result: View, *roles: Any, **named: Any) -> Convolver:
        return Convolver(builder, *self[:5], result, *(roles or [None]), **named)

    def shrinker(self, builder: Builder, shrinking: Shrinking, *roles: Any) -> Convolver:
        """Where no kernel stores a part of the result, its layout only decides which may run."""
        rolls = self.op.groups > 1 and is_channels_last(self.x.shape, self.x.strides)
        last = self.channels_last if shrinking.scope in (WINDOWS, ALL_CHANNELS) else rolls
        dtype = self.left_type(shrinking) if shrinking.scope != POSITIONS else "float32"
        return self.convolver(builder, self._unstored(dtype, last), *roles, shrinking=shrinking)

    def left_type(self, shrinking: Shrinking) -> str:
        """Of what a shrinking stores. Sums that are not finished must keep their digits."""
        rounds_once = shrinking.kind in ("max", "min") or shrinking.scope == ALL_CHANNELS
        return self.dtype if rounds_once else "float32"

    def left_shape(self, step: Operation, shrinking: Shrinking, convolver: Convolver) -> Shape:
        samples, channels, *sizes = shape = self.op.result_shape
        if shrinking.scope == POSITIONS:
            return samples, channels, sum(convolver.parts)
        if shrinking.scope == SOME_CHANNELS:
            return samples, ceil_div(channels * convolver.bundle, WARP_CHANNELS), *sizes
        return pooled_shape(step, shape, shrinking)

    def best_way(self, builder: Builder, step: Operation) -> Way | None:
        """None if no kernel could take over any of the step."""
        shape, ways = self.op.result_shape, []
        final = prod(step.shape(shape)) * ITEM_SIZES[self.dtype]
        for shrinking in shrinkings_of(step, shape):
            # The kernels count the positions of `pre` in the order of a pass's axes.
            if shrinking.swaps and any(any(each.strides[2:]) for each in operands_of(self.pre)):
                continue
            convolver = self.shrinker(builder.trial(), shrinking)
            left = prod(self.left_shape(step, shrinking, convolver))
            rest = moving_cycles(builder.card, left * ITEM_SIZES[self.left_type(shrinking)] + final)
            if convolver.shrinks:
                ways.append(
                    Way(convolver.cycles + rest * (not finishes(step, shrinking)), shrinking)
                )
        if not ways and not self._may_turn(step):
            return None
        last_pass = moving_cycles(builder.card, self._bytes + final)
        apart = self._storing(builder).cycles + last_pass
        if self._may_turn(step):
            turned = self._replace(channels_last=True)._storing(builder).cycles
            if is_worth_a_pass(turned + last_pass, apart):
                ways.append(Way(turned + last_pass, turns=True))
        return min([*ways, Way((1 - DOUBT) * apart)], key=lambda way: way.cycles)

    def pays_twice(
        self, builder: Builder, norm: ChannelNorm, updates: bool, after: Chain, step: Any
    ) -> bool:
        """Whether to convolve once for the norm's statistics, and again with the steps `after`.

        `step` is the operation that stands alone after those, or None.
        """
        card = builder.card
        if self._bytes < CACHED_BYTES:
            return False
        measuring = self.shrinker(builder.trial(), MEASURING, norm, updates)
        if not measuring.shrinks or measuring.cycles > moving_cycles(card, 2 * self._bytes):
            return False
        final = prod(step.shape(self.op.result_shape)) * ITEM_SIZES[self.dtype] if step else 0
        last_pass = moving_cycles(card, self._bytes + (final or self._bytes))
        once = self._storing(builder, norm, updates)
        if once.may_normalize and not step:  # Its kernel can hold the result instead.
            return False
        again = self._replace(post=[*self.post, *after])
        way = step and again.best_way(builder, step)
        second = way.cycles if way else again._storing(builder).cycles + last_pass * bool(step)
        storing = once.cycles + last_pass * bool(step or not once.normalizes)
        return is_worth_a_pass(measuring.cycles + second, storing)

    def pays_to_total(self, builder: Builder, result: View, shrinking: Shrinking) -> bool:
        """Whether the kernel that stores the result should also take its totals."""
        both = self.convolver(builder.trial(), result, shrinking=shrinking)
        parts = prod(result.shape[:2]) * sum(both.parts) * ITEM_SIZES["float32"]
        together = both.cycles + moving_cycles(builder.card, parts)
        apart = self.convolver(builder.trial(), result).cycles
        return both.shrinks and together < apart + moving_cycles(builder.card, self._bytes)

    def _may_turn(self, step: Operation) -> bool:
        """Phased rows may share sectors, unlike channels. A softmax turns them back as it goes."""
        is_softmax = isinstance(step, SoftmaxAlong) and step.axes == (CHANNEL,)
        return is_softmax and has_phased_rows(self.op) and not self.channels_last

    @property
    def _bytes(self) -> int:
        return prod(self.op.result_shape) * ITEM_SIZES[self.dtype]

    def _storing(self, builder: Builder, *roles: Any) -> Convolver:
        return self.convolver(
            builder.trial(), self._unstored(self.dtype, self.channels_last), *roles
        )

    def _unstored(self, dtype: str, channels_last: bool) -> View:
        shape = self.op.result_shape
        order = axis_order(len(shape), channels_last and shape[CHANNEL] > 1)
        return View(Address(SCRATCH, -1), shape, dense_strides(shape, order), dtype)


def finishes(step: Operation, shrinking: Shrinking) -> bool:
    """Whether the convolution's kernel does all of the step."""
    if isinstance(step, Pool):
        return rest_of(step, shrinking) is None
    return shrinking.scope == ALL_CHANNELS
