"""The gradient of a convolution's input: the transposed problem, on the forward kernels."""

from math import prod

from ..._problem.gradients import adjoint
from ..._problem.layout import axis_order
from ..._problem.ops import Convolution
from .. import kernels
from ..builder import Builder
from ..convolution import Convolver
from ..launch import ceil_div, divisor
from ..views import CHANNEL, CHANNELS_SECOND, View


def input_gradient(
    builder: Builder, op: Convolution, gradient: View, weight: View, target: View
) -> None:
    """`target` must fold."""
    transposed = adjoint(op, target.shape)
    if transposed.result_shape == target.shape:
        Convolver(builder, transposed, gradient, weight, [], [], target, None).launch()
        return
    out = builder.fold(target, CHANNELS_SECOND)
    across_channels = out.fast_axis() == CHANNEL
    order = axis_order(len(target.shape), across_channels)
    padded = builder.dense(transposed.result_shape, builder.real_type, order)
    Convolver(builder, transposed, gradient, weight, [], [], padded, None).launch()

    padded = builder.fold(padded, CHANNELS_SECOND)
    kernel = kernels.Unpad(
        input=padded.tensor(),
        output=out.tensor(),
        padding=f"k{op.padding_mode.title()}",
        across_channels=across_channels,
    )
    axes = [(1, (0, 0))] * (3 - len(op.padding)) + [*zip(target.shape[2:], op.padding, strict=True)]
    arguments = {
        "padded": padded.arguments(),
        "out": out.arguments(),
        "axes": [[divisor(size), *pair] for size, pair in axes],
        "channels": divisor(target.shape[CHANNEL]),
        "count": prod(target.shape),
    }
    builder.launch(kernel, ceil_div(prod(target.shape), kernel.threads), arguments)
