"""PyTorch's convolution and norm modules as calls and steps of ours."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import steps
from .._call.entry import call
from ..steps import Steps
from . import _compat
from ._describers import describe_layer
from ._eager import evaluate
from ._tensors import is_transformed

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

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def _is_ordinary(x: Any) -> bool:
    """A dense, real tensor on a device of ours. A subclass may give operations a new meaning."""
    return (
        (type(x) is Tensor or type(x) is nn.Parameter)
        and x.dtype in _FLOATS
        and (x.is_cuda or x.is_cpu)
        and x.layout == torch.strided
        and not x.is_nested
        and not is_transformed()
    )


def accepts(layer: Any, x: Any) -> bool:
    """If not, PyTorch's own forward computes the layer, or says what is wrong.

    What `torch.jit.trace` records is meant to run without Python, and so without us.
    """
    scripted = not torch.compiler.is_dynamo_compiling() and _compat.is_jit_tracing()
    return not scripted and _is_ordinary(x) and _accepts_rank(layer, x.ndim)


def _accepts_rank(layer: Any, ndim: int) -> bool:
    if not _holds_plain_tensors(layer):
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


def apply(layer: Any, x: Tensor) -> Tensor:
    return call(describe_layer, (x, None, (), (), "value", *_arguments(layer)))


def apply_or_leave(layer: Any, x: Tensor) -> Tensor:
    """What our checks refuse, PyTorch computes, or refuses with its own error."""
    arguments: tuple[Any, ...] = (), (), "value", *_arguments(layer)
    try:
        return call(describe_layer, (x, None, *arguments))
    except ValueError:
        return evaluate(x, *arguments)


def apply_block(block: nn.Module, layer: Any, x: Tensor, pre: Steps, post: Steps) -> Tensor:
    """As `apply`, but by PyTorch's operations where ours will not do. A residual comes first."""
    arguments: tuple[Any, ...] = pre, post, "operand", *_arguments(layer)
    plain = (type(x) is Tensor or type(x) is nn.Parameter) and not (x.is_meta or x.is_complex())
    for each in _compat.own_modules(block):
        plain = plain and _holds_plain_tensors(each)
    # The tensors that torch.export traces with are a subclass that stands for plain ones.
    if (plain or torch.compiler.is_exporting()) and not is_transformed():
        return call(describe_layer, (x, None, *arguments))
    return evaluate(x, *arguments)


def convolve_to_size(layer: Any, x: Tensor, output_size: list[int] | None) -> Tensor:
    output_padding = _compat.output_padding(layer, x, output_size)
    return call(describe_layer, (x, None, (), (), "value", *_convolution(layer, output_padding)))


def norm_step(layer: Any) -> steps.Step:
    """For one call of a batch norm or group norm."""
    if isinstance(layer, BATCH_NORMS):
        *arrays, training, momentum = _begin_batch(layer)
        return steps.BatchNorm(*arrays, training=training, momentum=momentum, eps=layer.eps)
    return steps.GroupNorm(layer.num_groups, layer.weight, layer.bias, eps=layer.eps)


def _holds_plain_tensors(layer: Any) -> bool:
    # Reading `layer.weight` would run its parametrization, which may have state.
    for each in _compat.own_parameters(layer):
        if each is not None and type(each) is not nn.Parameter and type(each) is not Tensor:
            return False
    return True


def _arguments(layer: Any) -> tuple[Any, ...]:
    """The kind of call that computes the layer, and what it takes after `pre` and `post`."""
    if isinstance(layer, CONVOLUTIONS):
        return _convolution(layer, layer.output_padding)
    if isinstance(layer, ROW_NORMS):
        centred = isinstance(layer, nn.LayerNorm)
        bias = layer.bias if centred else None
        return "row_norm", layer.normalized_shape, layer.weight, bias, layer.eps, centred
    if isinstance(layer, nn.GroupNorm):
        return "group_norm", norm_step(layer)
    if isinstance(layer, BATCH_NORMS):
        return "channel_norm", "batch_norm", norm_step(layer)
    norm = steps.BatchNorm(
        layer.running_mean,
        layer.running_var,
        layer.weight,
        layer.bias,
        training=layer.training or not layer.track_running_stats,
        momentum=0.0 if layer.momentum is None else layer.momentum,
        eps=layer.eps,
    )
    return "channel_norm", "instance_norm", norm


def _convolution(layer: Any, output_padding: Any) -> tuple[Any, ...]:
    arrays = layer.weight, layer.bias
    settings = layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
    ending = (True, output_padding) if layer.transposed else ()
    return "convolve", len(layer.kernel_size), *arrays, None, *settings, *ending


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
