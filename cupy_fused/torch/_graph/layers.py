"""ATen's convolutions and norms as the arguments and steps of our calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ... import steps
from . import private
from .values import hint, inputs_values, name_of, value_of

_RANKS = (1, 2, 3)
CONVOLUTIONS = (
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in _RANKS),
    "convolution",
    "_convolution",
)
PER_SAMPLE = ("instance_norm", "group_norm")
_CHANNEL_NORMS = ("batch_norm", *PER_SAMPLE)
NORMS = (*_CHANNEL_NORMS, "layer_norm", "rms_norm")
NAMES = (*CONVOLUTIONS, *NORMS)

_PADDING_MODES = {
    "constant": "zeros",
    "reflect": "reflect",
    "replicate": "replicate",
    "circular": "circular",
}

Convert = Callable[[fx.Node], Any]
"""Gives what stands for a node among a call's arguments."""


def given_to(node: fx.Node) -> dict[str, Any]:
    return private.bound(node.target, node.args, node.kwargs)


def is_convolution(node: fx.Node) -> bool:
    return name_of(node) in CONVOLUTIONS


def is_step(node: fx.Node) -> bool:
    """Whether it is a norm that can stand in `pre` or `post`."""
    if name_of(node) == "instance_norm":
        given = given_to(node)
        return given["use_input_stats"] and given["running_mean"] is None
    return name_of(node) in _CHANNEL_NORMS


def is_batched(node: fx.Node) -> bool:
    return not is_convolution(node) or value_of(node.args[0]).ndim == value_of(node.args[1]).ndim


def norm_step(node: fx.Node, convert: Convert) -> steps.Step:
    given: Any = fx.map_arg(given_to(node), convert)
    if name_of(node) == "group_norm":
        return steps.GroupNorm(given["num_groups"], *_affine(given), eps=given["eps"])
    if name_of(node) == "instance_norm":
        return steps.InstanceNorm(*_affine(given), eps=given["eps"])
    return _with_statistics(given, given["training"])


def norm_arguments(node: fx.Node, convert: Convert) -> tuple[Any, ...]:
    """The kind of call that computes it, and what that takes after `pre` and `post`."""
    name = name_of(node)
    given: Any = fx.map_arg(given_to(node), convert)
    match name:
        case "group_norm":
            return name, norm_step(node, convert)
        case "batch_norm":
            return "channel_norm", name, norm_step(node, convert)
        case "instance_norm":
            return "channel_norm", name, _with_statistics(given, given["use_input_stats"])
    shape = list(given["normalized_shape"])
    return "row_norm", shape, *_affine(given), given["eps"], name == "layer_norm"


def convolution_arguments(node: fx.Node, pad: fx.Node | None, convert: Convert) -> tuple[Any, ...]:
    """As `norm_arguments`, for a convolution and the padding before it."""
    rank = value_of(node.args[1]).ndim - 2
    given: Any = fx.map_arg(given_to(node), convert)
    stride, padding, dilation = (
        per_axis(given[a], rank) for a in ("stride", "padding", "dilation")
    )
    mode = "zeros"
    if pad is not None:
        widths, mode = given_to(pad)["pad"], _PADDING_MODES[given_to(pad)["mode"]]
        sides = [*widths, *[0] * 2 * rank]
        padding = [
            (own + sides[2 * back], own + sides[2 * back + 1])
            for own, back in zip(padding, reversed(range(rank)), strict=True)
        ]
    ending = (True, per_axis(given["output_padding"], rank)) if _is_transposed(node) else ()
    settings = stride, padding, dilation, given["groups"], mode
    return "convolve", rank, given["weight"], given["bias"], None, *settings, *ending


def takes_padding(convolution: fx.Node, pad: fx.Node) -> bool:
    if name_of(pad) != "pad" or _is_transposed(convolution):
        return False
    _, widths, mode, value = given_to(pad).values()
    own, rank = given_to(convolution)["padding"], value_of(convolution.args[1]).ndim - 2
    is_empty = 0 in map(hint, value_of(pad.args[0]).shape)
    if isinstance(own, str) or value or any(widths[2 * rank :]) or is_empty:
        return False
    plain = all(type(each) is int and each >= 0 for each in (*widths, *own))
    return plain and (mode == "constant" or not any(own))


def why_left(node: fx.Node) -> str | None:
    """What our checks would refuse, though PyTorch takes it."""
    value, given = value_of(node), given_to(node)
    if not value.dtype.is_floating_point:
        return f"it computes in {value.dtype}"
    if any(torch.is_tensor(a) and a.device != value.device for a in inputs_values(node)):
        return "its tensors are on several devices"
    statistics = [given.get("running_mean"), given.get("running_var")]
    if any(getattr(value_of(each), "requires_grad", False) for each in statistics):
        return "its running statistics require gradients"
    if name_of(node) in _CHANNEL_NORMS and any(
        value_of(each).ndim != 1 for each in (*statistics, *_affine(given)) if each is not None
    ):
        return "its parameters are not vectors"
    return None


def _is_transposed(node: fx.Node) -> bool:
    return bool(given_to(node).get("transposed", "transpose" in name_of(node)))


def per_axis(setting: Any, rank: int) -> Any:
    if isinstance(setting, str):
        return setting
    listed: Sequence[Any] = setting if isinstance(setting, list | tuple) else [setting]
    return list(listed) * (rank if len(listed) == 1 else 1)


def _affine(given: dict[str, Any]) -> tuple[Any, Any]:
    return given["weight"], given.get("bias")


def _with_statistics(given: dict[str, Any], measures: bool) -> steps.BatchNorm:
    return steps.BatchNorm(
        given["running_mean"],
        given["running_var"],
        *_affine(given),
        training=measures,
        momentum=given["momentum"],
        eps=given["eps"],
    )
