"""Random arguments for tests."""

from math import prod

import torch

import cupy_fused as cf

MODES = {
    "float32": (torch.float32, "float32"),
    "tf32": (torch.float32, "tf32"),
    "float16": (torch.float16, None),
    "bfloat16": (torch.bfloat16, None),
    "float64": (torch.float64, None),
}


def layer(path, shape, out_channels, taps, groups=1, transposed=False, dtype=torch.float32):
    """The operator for a shape, and its x, weight and bias."""
    leading = (
        (shape[1], out_channels // groups) if transposed else (out_channels, shape[1] // groups)
    )
    scale = (shape[1] // groups * prod(taps)) ** -0.5
    return (
        getattr(cf, f"conv{'_transpose' * transposed}{len(taps)}d"),
        path.random(*shape, dtype=dtype),
        path.random(*leading, *taps, dtype=dtype, scale=scale),
        path.random(out_channels, dtype=dtype),
    )


def affine(path, *shape, dtype=torch.float32):
    return path.random(*shape, dtype=dtype), path.random(*shape, dtype=dtype)


def running(path, channels, dtype=torch.float32):
    return path.random(channels, dtype=dtype), path.random(channels, dtype=dtype).abs() + 0.5


def batch_norm(path, channels, training=False):
    return cf.BatchNorm(*running(path, channels), *affine(path, channels), training=training)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def misaligned(x):
    """A copy that starts one element into its buffer."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def gapped(x):
    """A copy that has no two neighbouring axes with one stride, in a buffer of NaN."""
    buffer = x.new_full([2 * size + 1 for size in x.shape], torch.nan)
    return buffer[(slice(1, None, 2),) * x.ndim].copy_(x)


def reversed_axes(x):
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


VIEWS = (channels_last, misaligned, gapped, reversed_axes)
