"""float64 weights for a convolution in float32; see conv/narrow.cu."""

from math import prod

from ..._problem.functions import multiply
from ..._problem.operations import Convolution
from ..._problem.terms import Function
from ..builder import Builder, copy_axis
from ..chains import Chain, Step
from ..views import View
from . import kernels

_rescale = Function("weight's scale", expression=multiply)


def narrowed(builder: Builder, op: Convolution, weight: View) -> tuple[View, Chain]:
    """The weight to convolve with, and the steps that must come first after the convolution."""
    if weight.dtype != "float64" or not builder.rounds(weight) or 0 in weight.shape:
        return weight, []
    target = builder.dense(weight.shape, "float32")
    factors = builder.dense(op.result_shape[1:2], "float32")
    first, second, *taps = zip(weight.shape, weight.strides, target.strides, strict=True)
    members, *strides = first[0] // op.groups, *first[1:]
    in_group = members, *strides
    groups = op.groups, *(members * stride for stride in strides)
    outs, ins = (second, in_group) if op.transposed else (in_group, second)
    filter_axes = [*reversed(taps), ins, *[(1, 0, 0)] * (3 - len(taps))]
    arguments = {
        "source": weight.address,
        "target": target.address,
        "factors": factors.address,
        "filter_size": prod(axis[0] for axis in filter_axes),
        "channel_axes": [copy_axis(*outs), copy_axis(*groups)],
        "filter_axes": [copy_axis(*axis) for axis in filter_axes],
    }
    kernel = kernels.Narrow()
    builder.launch(kernel, op.result_shape[1], arguments, shared_bytes=8 * kernel.threads // 32)
    return target, [Step.of(_rescale, factors.broadcast(op.result_shape, 1))]
