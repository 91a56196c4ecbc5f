"""The gradient of a convolution's input: the transposed problem, on the forward kernels."""

from dataclasses import replace
from math import prod

from .._problem.layout import Shape, axis_order
from .._problem.operations import Convolution
from .._problem.operations.adjoint import Adjoint
from . import kernels
from .arguments import Arguments
from .builder import Builder
from .chains import Chain, chain_arguments, chain_code, has_sums
from .conv.dispatch import Convolver
from .conv.narrowing import narrowed
from .conv.passes import partials_arguments
from .conv.tile_shapes import OPERANDS
from .launch import ceil_div, divisor
from .norm import two_pass
from .views import CHANNEL, CHANNELS_SECOND, View

_TILE_CHANNELS = 64

# With fewer taps kept apart, writing and gathering them takes as long as the products they save.
_FEWEST_TAPS_APART = 5


def spread(builder: Builder, op: Adjoint, x: View, weight: View, target: View) -> None:
    """As a call of its own. `target` must fold."""
    weight, rescaling = narrowed(builder, op, weight)
    found = builder.dense(target.shape, builder.real_type) if rescaling else target
    input_gradient(builder, op.adjoint(x.shape), x, weight, found)
    if rescaling:
        two_pass.apply(builder, found, rescaling, target)


def input_gradient(
    builder: Builder,
    op: Convolution,
    gradient: View,
    weight: View,
    target: View,
    post: Chain = (),
    sums_samples: bool = False,
) -> View | None:
    """`target` must fold. `post` comes on the way to it.

    If that has sums, it returns them as `Convolver.launch_summing` does.
    """
    transposed, apart = op.adjoint(target.shape), _axes_apart(builder, op, weight.shape)
    if transposed.result_shape == target.shape and not apart:
        arguments = transposed, gradient, weight, (), post, target, None
        convolver = Convolver(builder, *arguments, sums_samples=sums_samples)
        if has_sums(post):
            return convolver.launch_summing()
        convolver.launch()
        return None

    taps = (*weight.shape[2 : 2 + apart], *[1] * (len(op.stride) - apart))
    sources = (*gradient.shape[2 : 2 + apart], *transposed.result_shape[2 + apart :])
    ones = (1,) * apart
    transposed = replace(
        transposed,
        stride=ones + op.stride[apart:],
        dilation=ones + op.dilation[apart:],
        padding=((0, 0),) * apart + transposed.padding[apart:],
        result_shape=(target.shape[0], target.shape[1] * prod(taps), *sources),
    )
    builder.widen_index(prod(transposed.result_shape))
    if apart:
        dense = builder.dense(weight.shape, weight.dtype)
        builder.copy(weight, dense)
        leading = weight.shape[0], weight.shape[1] * prod(taps)
        weight = dense.as_dense((*leading, *ones, *weight.shape[2 + apart :]))
    out = builder.fold(target, CHANNELS_SECOND)
    across_channels = out.fast_axis() == CHANNEL and not apart
    order = axis_order(len(target.shape), across_channels)
    terms = builder.dense(transposed.result_shape, builder.real_type, order)
    Convolver(builder, transposed, gradient, weight, [], [], terms, None).launch()

    axes = [_axis()] * (3 - len(taps))
    for i, size in enumerate(target.shape[2:]):
        pair = op.padding[i] if i < apart or op.padding_mode != "zeros" else (0, 0)
        steps = (op.stride[i], op.dilation[i]) if i < apart else (1, 1)
        axes.append(_axis(size, pair, sources[i], taps[i], *steps))
    kernel = kernels.Gather(
        padding=kernels.Enumerator(op.padding_mode), across_channels=across_channels
    )
    return _gather(builder, kernel, terms, axes, post, out, sums_samples)


def _gather(
    builder: Builder,
    kernel: kernels.Gather,
    terms: View,
    axes: list[Arguments],
    post: Chain,
    out: View,
    sums_samples: bool,
) -> View | None:
    terms, post = builder.fold(terms, CHANNELS_SECOND), builder.fold_chain(post, CHANNELS_SECOND)
    kernel = replace(kernel, input=terms.tensor(), output=out.tensor(), post=chain_code(post))
    if has_sums(post):
        lanes, rounds = (1, 32) if kernel.across_channels else (32, 8)
        kernel = replace(kernel, sums=True, lanes=lanes, rounds=rounds)
    samples, channels, positions = out.shape
    parts, sets = ceil_div(positions, kernel.lanes * kernel.rounds), samples if sums_samples else 1
    shape = sets, samples // sets * parts, 2 * channels
    sums = builder.dense(shape, builder.real_type) if kernel.sums else None
    depth, height, width = axes
    arguments = {
        "terms": terms.arguments(),
        "sink": {
            "out": out.arguments(),
            "post": chain_arguments(post),
            "aside": chain_arguments(()),
            "partials": partials_arguments(sums and sums.address, 2 * channels, 0, parts),
        },
        "depth": depth,
        "height": height,
        "width": width,
        "channels": divisor(channels),
        "parts": divisor(parts),
        "positions": positions,
        "samples": samples,
    }
    threads = samples * channels * parts * kernel.lanes
    builder.launch(kernel, ceil_div(threads, kernel.threads), arguments)
    return sums


def _axes_apart(builder: Builder, op: Convolution, filters: Shape) -> int:
    """How many leading axes' taps become channels, to fill a tile that few channels would not.

    Their terms take about as much memory as the result's gradient, or less.
    """
    if op.transposed or op.groups > 1 or op.precision not in OPERANDS:
        return 0
    if builder.card.cores[0] not in ("wgmma", "mma"):
        return 0
    room = min(_TILE_CHANNELS, filters[0])
    count = max(n for n in range(len(filters) - 1) if not n or prod(filters[1 : 2 + n]) <= room)
    return count if prod(filters[2 : 2 + count]) >= _FEWEST_TAPS_APART else 0


def _axis(
    size: int = 1,
    padding: tuple[int, int] = (0, 0),
    sources: int = 1,
    taps: int = 1,
    stride: int = 1,
    dilation: int = 1,
) -> Arguments:
    return {
        "size": divisor(size),
        "before": padding[0],
        "after": padding[1],
        "sources": sources,
        "taps": taps,
        "stride": divisor(stride),
        "dilation": dilation,
    }
