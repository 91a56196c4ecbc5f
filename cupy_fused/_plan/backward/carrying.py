"""The gradient of a convolution's input, by a kernel that also sums over each channel of it."""

from dataclasses import replace
from functools import partial

from ..._problem.operations import Convolution
from ..adjoint import input_gradient, plain_adjoint
from ..builder import Builder
from ..chains import MOST_FUSED_STEPS, Step, length_of
from ..conv.dispatch import Convolver
from ..views import CHANNELS_SECOND, View
from . import sums
from .sums import Pair

# A warp adds up more parts than this no sooner than another launch shortens them.
_MOST_PARTS = 512


def summed_input_gradient(
    builder: Builder,
    op: Convolution,
    gradient: View,
    weight: View,
    step: Step,
    target: View,
    per_sample: bool,
) -> Pair | None:
    """A `Produce` of tape.py. The step's results are what is stored, a term, and its factor."""
    if not target.fold(CHANNELS_SECOND) or length_of([step]) > MOST_FUSED_STEPS:
        return None
    if transposed := plain_adjoint(builder, op, weight.shape, target.shape):
        convolver = partial(
            Convolver,
            op=transposed,
            x=gradient,
            weight=weight,
            pre=[],
            post=[step],
            result=target,
            norm=None,
            sums_samples=per_sample,
        )
        if convolver(builder.trial()).buffers:
            return _halves(builder, convolver(builder).launch_summing())
    stored, term, factor = step.results
    if term != stored or factor != 0:
        return None
    input_gradient(builder, op, gradient, weight, target, [replace(step, results=(stored,))])
    return sums.over_channels(builder, target, per_sample), None


def _halves(builder: Builder, parts: View) -> Pair:
    """Each part holds the sums of all channels, and then their products."""
    if parts.shape[1] > _MOST_PARTS:
        parts = sums.over_channels(builder, parts.permuted((0, 2, 1)), per_sample=True)
    sets, count, twice = parts.shape
    first = parts._replace(shape=(sets, count, twice // 2))
    return first, first.moved(twice // 2)
