"""Phases of a transposed convolution that share a launch, on each kernel."""

from functools import partial

import pytest
import torch
from gradient_oracle import check_gradients
from layers import batch_norm, channels_last, layer
from oracle import check, check_last
from planning import kernels_of, plan_of

import cupy_fused as cf


@pytest.mark.parametrize(
    ("shape", "taps", "settings"),
    [
        ((2, 8, 5, 9), (6, 12), {"stride": 6, "padding": (0, 2)}),
        ((2, 4, 4, 7), (11, 2), {"stride": (7, 9), "padding": 2, "output_padding": 3, "groups": 2}),
        ((2, 4, 3, 2, 5), (4, 7, 3), {"stride": (4, 3, 3), "padding": 1}),
        ((2, 4, 6, 5), (9, 5), {"stride": (12, 10), "dilation": (2, 3), "padding": 5}),
    ],
)
def test_values(kernel_conv_path, shape, taps, settings):
    path, groups = kernel_conv_path, settings.get("groups", 1)
    conv, x, weight, bias = layer(path, shape, 6, taps, groups, transposed=True)
    post = cf.GroupNorm(2) if len(taps) == 2 else cf.Add(path.random(1, 6, 10, 8, 13))
    check(conv, x, weight, bias, **settings, post=post, precision="float32")


def test_bundles_before_a_batch_norm(tiled_path):
    conv, x, weight, bias = layer(tiled_path, (3, 8, 4, 11), 70, (2, 24), transposed=True)
    post = batch_norm(tiled_path, 70, training=True)
    check(conv, x, weight, bias, (2, 12), (0, 3), post=post, precision="float32")


def test_channels_last(kernel_conv_path):
    groups = 16 if kernel_conv_path.core == "sliding" else 1
    conv, x, weight, bias = layer(
        kernel_conv_path, (2, 16, 7, 9), 16, (8, 8), groups, transposed=True
    )
    call = partial(conv, channels_last(x), weight, bias, 4, 2, groups=groups, precision="tf32")
    assert kernels_of(plan_of(call))[-1].phased
    for post in ("tanh", cf.InstanceNorm()):
        check_last(call.func, *call.args, **call.keywords, post=post)


@pytest.mark.parametrize(
    "step", [cf.Reduce("mean", (2, 3)), cf.Softmax(1)], ids=["mean", "softmax"]
)
def test_before_a_step_that_changes_the_shape(tiled_path, step):
    conv, x, weight, bias = layer(tiled_path, (2, 8, 9, 40), 12, (4, 4), transposed=True)
    check(conv, x, weight, bias, 4, post=step, precision="float32")


def test_gradient_of_patches(kernel_path):
    conv, x, weight, bias = layer(kernel_path, (2, 3, 23, 30), 16, (7, 7))
    check_gradients(conv, x, weight, bias, 7, only=[x], precision="float32")


@pytest.mark.parametrize("lay_out", [torch.clone, channels_last])
@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_launches_do_not_grow_with_the_stride(lay_out, groups, dtype):
    def passes(stride):
        x = lay_out(torch.empty(2, 16, 12, 12, dtype=dtype))
        weight = torch.empty(16, 16 // groups, 2 * stride, 2 * stride, dtype=dtype)
        call = partial(cf.conv_transpose2d, x, weight, None, stride, stride // 2, groups=groups)
        return sum(each.name != "conv_pack" for each in kernels_of(plan_of(call)))

    assert max(map(passes, (4, 16, 32))) <= 4
