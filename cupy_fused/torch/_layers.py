"""PyTorch's convolution and norm modules as calls and steps of ours."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import conv, norm, steps
from ..steps import Steps

CONVOLUTIONS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
CHANNEL_NORMS = (*BATCH_NORMS, *INSTANCE_NORMS, nn.GroupNorm)
ROW_NORMS = (nn.LayerNorm, nn.RMSNorm)
LAYERS = (*CONVOLUTIONS, *CHANNEL_NORMS, *ROW_NORMS)

_FORWARD = (conv.conv1d, conv.conv2d, conv.conv3d)
_TRANSPOSED = (conv.conv_transpose1d, conv.conv_transpose2d, conv.conv_transpose3d)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def is_ordinary(x: Any) -> bool:
    """A dense, real tensor on a device of ours. A subclass may give operations a new meaning."""
    return (
        (type(x) is Tensor or type(x) is nn.Parameter)
        and x.dtype in _FLOATS
        and (x.is_cuda or x.is_cpu)
        and x.layout == torch.strided
        and not x.is_nested
    )


def accepts(layer: Any, x: Any) -> bool:
    """If not, PyTorch's own forward computes the layer, or says what is wrong.

    What `torch.jit.trace` records is meant to run without Python, and so without us.
    """
    return is_ordinary(x) and accepts_rank(layer, x.ndim) and not torch.jit.is_tracing()


def accepts_rank(layer: Any, ndim: int) -> bool:
    # Reading `layer.weight` would run its parametrization, which may have state.
    weight = layer._parameters.get("weight")
    if weight is not None and type(weight) is not nn.Parameter and type(weight) is not Tensor:
        return False
    if isinstance(layer, CONVOLUTIONS):
        return ndim - len(layer.kernel_size) in (1, 2)
    if isinstance(layer, (nn.BatchNorm2d, nn.InstanceNorm2d)):
        return ndim == 4
    if isinstance(layer, (nn.BatchNorm3d, nn.InstanceNorm3d)):
        return ndim == 5
    if isinstance(layer, nn.BatchNorm1d):
        return ndim in (2, 3)
    return ndim == 3 or not isinstance(layer, nn.InstanceNorm1d)


def apply(layer: Any, x: Tensor, pre: Steps = (), post: Steps = ()) -> Tensor:
    return laid_out_as_pytorch(layer, call(layer, x, pre, post))


def call(layer: Any, x: Tensor, pre: Steps, post: Steps) -> Tensor:
    if isinstance(layer, CONVOLUTIONS):
        return _convolve(layer, x, layer.output_padding, pre, post)
    if isinstance(layer, ROW_NORMS):
        return _normalize_rows(layer, x, pre, post)
    return _normalize_channels(layer, x, pre, post)


def laid_out_as_pytorch(layer: Any, y: Tensor) -> Tensor:
    """PyTorch has no channels-last format for three axes, and models call `view` on its results."""
    return y if y.ndim in (4, 5) and not isinstance(layer, ROW_NORMS) else y.contiguous()


def convolve_to_size(layer: Any, x: Tensor, output_size: list[int] | None) -> Tensor:
    geometry = layer.stride, layer.padding, layer.kernel_size, len(layer.kernel_size)
    output_padding = layer._output_padding(x, output_size, *geometry, layer.dilation)
    return laid_out_as_pytorch(layer, _convolve(layer, x, output_padding, (), ()))


def result_shape(layer: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not isinstance(layer, CONVOLUTIONS):
        return shape
    rank = len(layer.kernel_size)
    sizes = []
    for axis in range(rank):
        size, stride = shape[axis - rank], _along(layer.stride, axis)
        span = _along(layer.dilation, axis) * (layer.kernel_size[axis] - 1)
        if isinstance(layer.padding, str):
            padding = span if layer.padding == "same" else 0
        else:
            padding = 2 * _along(layer.padding, axis)
        if layer.transposed:
            extra = _along(layer.output_padding, axis)
            sizes.append((size - 1) * stride + span + 1 - padding + extra)
        else:
            sizes.append((size + padding - span - 1) // stride + 1)
    return (*shape[: -rank - 1], layer.out_channels, *sizes)


def norm_step(layer: Any) -> steps.Step:
    """For one call of a channel norm. An instance norm must have no running statistics."""
    if isinstance(layer, BATCH_NORMS):
        *arrays, training, momentum = _begin_batch(layer)
        return steps.BatchNorm(*arrays, training=training, momentum=momentum, eps=layer.eps)
    if isinstance(layer, nn.GroupNorm):
        return steps.GroupNorm(layer.num_groups, layer.weight, layer.bias, eps=layer.eps)
    return steps.InstanceNorm(layer.weight, layer.bias, eps=layer.eps)


def _convolve(layer: Any, x: Tensor, output_padding: Any, pre: Steps, post: Steps) -> Tensor:
    rank = len(layer.kernel_size)
    common = layer.weight, layer.bias, layer.stride, layer.padding
    if layer.transposed:
        return _TRANSPOSED[rank - 1](
            x, *common, output_padding, layer.groups, layer.dilation, pre=pre, post=post
        )
    return _FORWARD[rank - 1](
        x,
        *common,
        layer.dilation,
        layer.groups,
        padding_mode=layer.padding_mode,
        pre=pre,
        post=post,
    )


def _normalize_rows(layer: Any, x: Tensor, pre: Steps, post: Steps) -> Tensor:
    shape, weight, eps = layer.normalized_shape, layer.weight, layer.eps
    if isinstance(layer, nn.RMSNorm):
        return norm.rms_norm(x, shape, weight, eps, pre=pre, post=post)
    return norm.layer_norm(x, shape, weight, layer.bias, eps, pre=pre, post=post)


def _normalize_channels(layer: Any, x: Tensor, pre: Steps, post: Steps) -> Tensor:
    if isinstance(layer, BATCH_NORMS):
        mean, variance, weight, bias, training, momentum = _begin_batch(layer)
        return norm.batch_norm(
            x, mean, variance, weight, bias, training, momentum, layer.eps, pre=pre, post=post
        )
    affine = layer.weight, layer.bias
    if isinstance(layer, nn.GroupNorm):
        return norm.group_norm(x, layer.num_groups, *affine, layer.eps, pre=pre, post=post)
    running = layer.running_mean, layer.running_var
    measures = layer.training or not layer.track_running_stats
    momentum = 0.0 if layer.momentum is None else layer.momentum
    return norm.instance_norm(
        x, *running, *affine, measures, momentum, layer.eps, pre=pre, post=post
    )


def _begin_batch(layer: Any) -> tuple[Any, Any, Any, Any, bool, float]:
    """Counts the batch. Returns `batch_norm`'s arguments from `running_mean` to `momentum`."""
    mean, variance, momentum = layer.running_mean, layer.running_var, layer.momentum
    if layer.training and not layer.track_running_stats:
        mean = variance = None
    elif layer.training and layer.num_batches_tracked is not None:
        layer.num_batches_tracked.add_(1)
        if momentum is None:
            momentum = 1.0 / float(layer.num_batches_tracked)
    measures = layer.training or (mean is None and variance is None)
    return mean, variance, layer.weight, layer.bias, measures, 0.0 if momentum is None else momentum


def _along(setting: Any, axis: int) -> int:
    return setting if isinstance(setting, int) else setting[axis % len(setting)]
