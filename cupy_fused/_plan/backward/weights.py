"""A weight's gradient: the quickest of the kernels that can take it, and the merge of its parts."""

from ..._problem.layout import axis_order, is_channels_last
from ..._problem.operations import Convolution
from ..builder import Builder
from ..card import Card
from ..chains import Chain, operands_of
from ..norm import two_pass
from ..views import View
from . import weight_copies, weight_depthwise, weight_direct, weight_staging, weight_tiling
from .factors import Factors
from .partials import Way


def weight_gradient(
    builder: Builder,
    op: Convolution,
    x: View,
    pre: Chain,
    gradient: View,
    target: View,
    dtype: str,
    sums: bool = False,
) -> View | None:
    """`dtype` is that of the convolution's result.

    With `sums` it returns those of the gradient's channels, in parts, if its kernel can take them.
    """
    # These kernels have no registers to load operands ahead. Waiting for each one takes nearly
    # twice as long as a pass over x.
    if operands_of(pre):
        order = axis_order(len(x.shape), is_channels_last(x.shape, x.strides))
        applied = builder.dense(x.shape, dtype, order)
        two_pass.apply(builder, x, pre, applied)
        x, pre = applied, []
    factors = Factors.of(op, x, pre, gradient, target.shape[2:])
    if sums:
        factors = factors.for_bias(op.transposed)
    partials = choose(ways(factors, builder.card)).launch(builder)
    partials.merge(builder, target)
    return partials.totals


def ways(factors: Factors, card: Card) -> list[Way]:
    found = [*weight_copies.ways(factors, card), *weight_staging.ways(factors, card)]
    if not found:
        found += weight_tiling.ways(factors, card)
    found += weight_depthwise.ways(factors, card)
    if not found or "direct" in card.cores:
        found += weight_direct.ways(factors, card)
    return found


def choose(options: list[Way]) -> Way:
    return min(options, key=lambda way: way.cycles)
