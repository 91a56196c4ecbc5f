"""A layer's call by PyTorch's own operations, for what the kernels lack."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import steps

_FORWARD: tuple[Callable[..., Tensor], ...] = (F.conv1d, F.conv2d, F.conv3d)
_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
_RENAMED: dict[str, Callable[..., Tensor]] = {
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "power": torch.pow,
    "equal": torch.eq,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "where": lambda condition, one, other: torch.where(condition != 0, one, other),
}
_WITH_SETTINGS = ("leaky_relu", "hardtanh", "elu", "softplus")


def evaluate(x: Tensor, pre: Any, post: Any, first: Any, kind: str, *arguments: Any) -> Tensor:
    """Takes the arguments of `describe_layer`, or those of `describe_region`."""
    operands_lead = first == "operand"
    unbatched = kind == "convolve" and x.ndim == arguments[0] + 1
    value = _run(x[None] if unbatched else x, pre, operands_lead)
    value = _run(_LAYERS[kind](value, *arguments), post, operands_lead)
    return value[0] if unbatched else value


def _run(x: Tensor, listed: Any, operands_lead: bool) -> Tensor:
    for step in listed if isinstance(listed, tuple | list) else [listed]:
        match step:
            case str():
                x = (_RENAMED.get(step) or getattr(F, step))(x)
            case steps.LeakyReLU():
                x = F.leaky_relu(x, step.negative_slope)
            case steps.Clamp():
                x = x.clamp(step.min, step.max)
            case steps.Add():
                x = step.value + x if operands_lead else x + step.value
            case steps.Mul():
                x = step.value * x if operands_lead else x * step.value
            case steps.Traced():
                x = _function(x, step)
            case steps.BatchNorm():
                x = _channel_norm(x, "batch_norm", step)
            case steps.GroupNorm():
                x = _group_norm(x, step)
            case steps.InstanceNorm():
                x = F.instance_norm(x, weight=step.weight, bias=step.bias, eps=step.eps)
            case _:
                x = _shaped(x, step)
    return x


def _shaped(x: Tensor, step: Any) -> Tensor:
    """As the rewriter makes them, a norm has one axis, and a softmax one or the last few."""
    rank = x.ndim - 2
    match step:
        case steps.MaxPool():
            settings = step.kernel_size, step.stride, step.padding, step.dilation, step.ceil_mode
            return getattr(F, f"max_pool{rank}d")(x, *settings)
        case steps.AvgPool():
            window = step.kernel_size, step.stride or step.kernel_size, step.padding
            return getattr(F, f"avg_pool{rank}d")(
                x, *window, step.ceil_mode, step.count_include_pad
            )
        case steps.Upsample(mode="nearest"):
            return F.interpolate(x, scale_factor=step.scale_factor)
        case steps.Upsample():
            mode = ("linear", "bilinear", "trilinear")[rank - 1]
            return F.interpolate(x, None, step.scale_factor, mode, step.align_corners)
        case steps.Reduce():
            name = f"a{step.kind}" if step.kind in ("max", "min") else step.kind
            return getattr(torch, name)(x, step.axis, step.keepdims)
        case steps.Softmax(axis=(first, *_)):
            return x.flatten(first).softmax(-1).view(x.shape)
        case steps.Softmax():
            return torch.softmax(x, cast(int, step.axis))
    rows, centred = x.movedim(step.axis, -1), isinstance(step, steps.LayerNorm)
    affine = step.weight, step.bias if centred else None
    return _row_norm(rows, rows.shape[-1:], *affine, step.eps, centred).movedim(-1, step.axis)


def _function(x: Tensor, step: steps.Traced) -> Tensor:
    """Conditions are numbers here too."""
    values = [x]
    for name, *references in step.code:
        inputs = [values[each] if each >= 0 else step.operands[~each] for each in references]
        if name not in _WITH_SETTINGS:
            inputs = [each if isinstance(each, Tensor) else x.new_tensor(each) for each in inputs]
        function = _RENAMED.get(name) or getattr(F, name, None) or getattr(torch, name)
        values.append(function(*inputs).to(x.dtype))
    return values[-1]


def _convolve(
    x: Tensor,
    rank: int,
    weight: Tensor,
    bias: Tensor | None,
    _precision: None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    padding_mode: str,
    transposed: bool = False,
    output_padding: Any = 0,
) -> Tensor:
    if transposed:
        settings = stride, padding, output_padding, groups, dilation
        return _TRANSPOSED[rank - 1](x, weight, bias, *settings)
    if padding_mode != "zeros" or _has_pairs(padding):
        pairs = [_sides(padding, dilation, weight.shape[2:], axis) for axis in range(rank)]
        widths = [side for pair in reversed(pairs) for side in pair]
        x, padding = F.pad(x, widths, "constant" if padding_mode == "zeros" else padding_mode), 0
    return _FORWARD[rank - 1](x, weight, bias, stride, padding, dilation, groups)


def _has_pairs(padding: Any) -> bool:
    return not isinstance(padding, str | int) and isinstance(padding[0], list | tuple)


def _sides(padding: Any, dilation: Any, taps: Any, axis: int) -> tuple[int, int]:
    if isinstance(padding, str):
        total = _along(dilation, axis) * (taps[axis] - 1) if padding == "same" else 0
        return total // 2, total - total // 2
    return padding[axis] if _has_pairs(padding) else (_along(padding, axis),) * 2


def _along(setting: Any, axis: int) -> int:
    return setting if isinstance(setting, int) else setting[axis % len(setting)]


def _row_norm(x: Tensor, shape: Any, weight: Any, bias: Any, eps: Any, centred: bool) -> Tensor:
    if centred:
        return F.layer_norm(x, shape, weight, bias, eps)
    return F.rms_norm(x, shape, weight, eps)


def _group_norm(x: Tensor, norm: steps.GroupNorm) -> Tensor:
    return F.group_norm(x, norm.num_groups, norm.weight, norm.bias, norm.eps)


def _channel_norm(x: Tensor, name: str, norm: steps.BatchNorm) -> Tensor:
    arrays = norm.running_mean, norm.running_var, norm.weight, norm.bias
    return getattr(F, name)(x, *arrays, norm.training, norm.momentum, norm.eps)


_LAYERS: dict[str, Callable[..., Tensor]] = {
    "apply": lambda x: x,
    "convolve": _convolve,
    "row_norm": _row_norm,
    "group_norm": _group_norm,
    "channel_norm": _channel_norm,
}
