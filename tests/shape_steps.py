"""The steps that change the shape or look along axes, as PyTorch computes them."""

import numpy as np
import torch
import torch.nn.functional as F

import cupy_fused as cf

SHAPE_STEPS = cf.MaxPool, cf.AvgPool, cf.Upsample, cf.Reduce, cf.Softmax
_REDUCTIONS = {"max": torch.amax, "min": torch.amin}


def computed(step, x):
    rank, settings = x.ndim - 2, vars(step)
    match step:
        case cf.MaxPool():
            return getattr(F, f"max_pool{rank}d")(x, **settings)
        case cf.AvgPool():
            return getattr(F, f"avg_pool{rank}d")(x, **settings)
        case cf.Upsample(mode="nearest"):
            return F.interpolate(x, scale_factor=step.scale_factor)
        case cf.Upsample():
            mode = ("linear", "bilinear", "trilinear")[rank - 1]
            return F.interpolate(x, **settings | {"mode": mode})
        case cf.Reduce():
            function = _REDUCTIONS.get(step.kind) or getattr(torch, step.kind)
            return function(x, step.axis, step.keepdims)
    return along(step.axis, x, lambda rows: rows.softmax(-1))


def along(axis, x, function):
    """Applies a function of the last axis along others."""
    axes = axes_of(axis, x)
    last = tuple(range(-len(axes), 0))
    moved = x.movedim(axes, last)
    return function(moved.flatten(last[0])).reshape(moved.shape).movedim(last, axes)


def axes_of(axis, x):
    return tuple(sorted((np.atleast_1d(axis) % x.ndim).tolist()))


def normalized(step, x, eps):
    """By a LayerNorm or RMSNorm, without its weight and bias."""
    function = F.layer_norm if isinstance(step, cf.LayerNorm) else F.rms_norm
    return along(step.axis, x, lambda rows: function(rows, rows.shape[-1:], eps=eps))


def carried(step, x, slack):
    """The most that the result moves if each element of `x` moves by its slack."""
    match step:
        case cf.Reduce(kind="max" | "min" | "logsumexp"):
            return slack.amax(step.axis, step.keepdims)
        case cf.Softmax():
            return computed(step, x) * (2 * slack.amax(step.axis, True)).expm1()
    return computed(step, slack)
