"""Gradients that a convolution's kernel makes, and also sums over each channel."""

from ..._problem.operations import Convolution
from ..adjoint import input_gradient
from ..builder import Builder
from ..chains import MOST_FUSED_STEPS, Chain, Step, length_of
from ..conv.dispatch import Convolver
from ..views import CHANNELS_SECOND, View
from . import sums
from .sums import Pair

# A warp adds up more parts than this no sooner than another launch shortens them.
_MOST_PARTS = 512


def summed_convolution(
    builder: Builder,
    op: Convolution,
    x: View,
    weight: View,
    pre: Chain,
    post: Chain,
    step: Step,
    target: View,
    per_sample: bool,
) -> Pair | None:
    """A `Produce` of tape.py. The step's results are what is stored, a term, and its factor."""
    arguments = op, x, weight, pre, [*post, step], target, None
    if not _fits([*post, step], target):
        return None
    parts = Convolver(builder, *arguments, sums_samples=per_sample).launch_summing()
    return _halves(builder, parts)


def summed_input_gradient(
    builder: Builder,
    op: Convolution,
    gradient: View,
    weight: View,
    step: Step,
    target: View,
    per_sample: bool,
) -> Pair | None:
    """Likewise."""
    if not _fits([step], target):
        return None
    parts = input_gradient(builder, op, gradient, weight, target, [step], per_sample)
    assert parts
    return _halves(builder, parts)


def _fits(post: Chain, target: View) -> bool:
    return bool(target.fold(CHANNELS_SECOND)) and length_of(post) <= MOST_FUSED_STEPS


def _halves(builder: Builder, parts: View) -> Pair:
    """Each part holds the sums of all channels, and then their products."""
    if parts.shape[1] > _MOST_PARTS:
        parts = sums.over_channels(builder, parts.permuted((0, 2, 1)), per_sample=True)
    sets, count, twice = parts.shape
    first = parts._replace(shape=(sets, count, twice // 2))
    return first, first.moved(twice // 2)
