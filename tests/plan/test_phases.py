"""Phases of a transposed convolution that share a launch, on each kernel."""

import itertools
import random
from functools import partial

import pytest
import torch
from gradient_oracle import check_gradients
from layers import batch_norm, channels_last, layer
from oracle import check, check_last
from planning import kernels_of, plan_of

import cupy_fused as cf
from cupy_fused._plan.conv import layer as layers
from cupy_fused._plan.conv.strips import Striping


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
    def passes(stride, taps, padding):
        x = lay_out(torch.empty(2, 16, 12, 12, dtype=dtype))
        weight = torch.empty(16, 16 // groups, taps, taps, dtype=dtype)
        call = partial(cf.conv_transpose2d, x, weight, None, stride, padding, groups=groups)
        return sum(each.name != "conv_pack" for each in kernels_of(plan_of(call)))

    for taps, padding in itertools.product(range(2, 8), range(3)):
        assert passes(2, taps, padding) == 1
    for stride in (3, 4, 5, 16, 32):
        assert passes(stride, 2 * stride, stride // 2) == 1
        assert passes(stride, 2 * stride + 1, 1) <= 2  # Long bundles, and short ones.


# Each with phases that differ in taps, padding or size: x, the taps and the settings.
UNLIKE = [
    ((2, 16, 6, 9), (3, 3), {"stride": 2, "padding": 1}),
    ((3, 16, 5, 21), (4, 7), {"stride": 2, "padding": (1, 2), "output_padding": (1, 0)}),
    ((2, 16, 3, 4, 5), (3, 5, 3), {"stride": (2, 3, 2), "padding": (0, 3, 1)}),
    ((2, 16, 5, 6), (4, 5), {"stride": 3, "dilation": (2, 4), "padding": (4, 1)}),
    ((2, 16, 77), (14,), {"stride": 4, "padding": 5}),
]


def check_unlike(path, index, last, groups=1, channels=16):
    shape, taps, settings = UNLIKE[index]
    conv, x, weight, bias = layer(path, shape, channels, taps, groups, transposed=True)
    x = channels_last(x) if last else x
    exact = partial(getattr(torch, conv.__name__), groups=groups, **settings)
    call = partial(conv, x, weight, bias, groups=groups, precision="tf32", **settings)
    residual = cf.Add(torch.randn_like(call()))
    post = (residual, ["tanh", cf.GroupNorm(2)], [residual, cf.InstanceNorm()])[index % 3]
    (check_last if last else check)(conv, *call.args, **call.keywords, post=post)
    x[0, 0, 1] = x[0, 3, -1] = torch.inf
    x[1, 1, ..., -1] = x[1, 2, ..., 0] = torch.nan
    expected = exact(x.double().cpu(), weight.double().cpu())
    assert torch.equal(call().isfinite().cpu(), expected.isfinite())


@pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize("index", range(len(UNLIKE)))
def test_unlike_phases_under_any_choice(kernel_conv_path, choose, index, last):
    def pick(options):
        wanted = [each for each in options if type(each) is Striping]
        return random.Random(index).choice(wanted or options)

    choose(pick)
    check_unlike(kernel_conv_path, index, last, 16 if kernel_conv_path.core == "sliding" else 1)


@pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize(
    ("suits", "index", "channels"),
    [
        (lambda a: a.seating.crews == 2 and a.cutting.windows > 1 and not a.resident_bytes, 0, 72),
        (lambda a: a.seating.splits > 1, 1, 12),
        (lambda a: a.seating.sharers > 1 or a.seating.channel_blocks > 1, 0, 72),
    ],
    ids=["crews", "splits", "pairs"],
)
def test_laps_over_unlike_phases(hopper_path, choose, suits, index, channels, last):
    """The emulator's few blocks each take tiles of all phases, whose windows differ in number."""
    choose(lambda options: next(filter(suits, options)))
    check_unlike(hopper_path, index, last, channels=channels)


@pytest.mark.parametrize("groups", [1, 16])
def test_unlike_phases_before_a_pool(kernel_path, patch_planner, groups):
    patch_planner(layers, "moving_cycles", lambda card, size: 1e6 * size)
    conv, x, *arrays = layer(kernel_path, (2, 16, 3, 4, 19), 16, (3, 3, 3), groups, True)
    stride = (2, 2, 2 if groups == 1 else 1)
    call = partial(conv, x, *arrays, stride, 1, groups=groups, post=cf.MaxPool((1, 1, 2)))
    (kernel,) = (a for a in kernels_of(plan_of(call)) if hasattr(a, "shrink"))
    assert kernel.phased and kernel.shrink.columns == 2
    check(conv, *call.args, **call.keywords, precision="float32")
