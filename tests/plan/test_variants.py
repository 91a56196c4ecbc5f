"""One layer at many sizes compiles few kernels, and each of them is right at each size."""

import random
from collections import Counter
from functools import partial

import pytest
import torch
from layers import affine, channels_last, layer
from oracle import check
from planning import kernels_of, plan_of

import cupy_fused as cf
from cupy_fused._plan.norm import two_pass

ONES = torch.empty(32)
TRAIN, EVALUATE = (cf.BatchNorm(*torch.empty(4, 32), training=flag) for flag in (True, False))


def conv(function, *filter_shape, **options):
    return lambda x: function(x, x.new_empty(filter_shape), **options)


LAYERS = {
    "block": (2, conv(cf.conv2d, 64, 32, 3, 3, post=["relu", "hardswish"])),
    "strided": (2, conv(cf.conv2d, 32, 32, 3, 3, stride=2, padding=1, post=[TRAIN, "relu"])),
    "norm before": (1, conv(cf.conv1d, 32, 32, 3, padding=1, pre=[cf.GroupNorm(4), "silu"])),
    "held norm": (2, conv(cf.conv_transpose2d, 32, 64, 3, 3, post=["gelu", cf.GroupNorm(8)])),
    "phases": (2, conv(cf.conv_transpose2d, 32, 32, 3, 3, stride=2, padding=1)),
    "dilated": (1, conv(cf.conv1d, 128, 32, 3, padding=4, dilation=4, pre=[EVALUATE, "relu"])),
    "volume": (3, conv(cf.conv3d, 32, 32, 3, 3, 3, padding=1)),
    "depthwise": (1, conv(cf.conv1d, 32, 1, 5, stride=2, padding=2, groups=32)),
    "mobile": (2, conv(cf.conv2d, 32, 1, 3, 3, padding=1, groups=32, post=[EVALUATE, "relu6"])),
    "group norm": (1, partial(cf.group_norm, num_groups=4, weight=ONES, post="silu")),
    "instance norm": (2, cf.instance_norm),
    "batch norm": (1, partial(cf.batch_norm, running_mean=None, running_var=None, training=True)),
}


@pytest.mark.parametrize(
    ("arrange", "dtype"),
    [(torch.clone, torch.float32), (torch.clone, torch.float16), (channels_last, torch.bfloat16)],
)
@pytest.mark.parametrize("name", LAYERS)
def test_at_most_five_variants(name, arrange, dtype):
    rank, call = LAYERS[name]
    draw, kernels = random.Random(0), set()
    for _ in range(200):
        sizes = [round(4 * 2 ** draw.uniform(0, 13 / rank)) for _ in range(rank)]
        shape = (round(2 ** draw.uniform(0, 6)), 32, *sizes)
        strides = arrange(torch.empty(shape, device="meta")).stride()
        x = torch.empty_strided(shape, strides, dtype=dtype)
        kernels.update(kernels_of(plan_of(partial(call, x))))
    assert max(Counter(kernel.name for kernel in kernels).values()) <= 5


@pytest.mark.parametrize("shape", [(1, 3, 3), (9, 5, 6), (2, 3, 140), (1, 7, 600), (1, 41, 33)])
def test_one_menu_at_each_size(tiled_path, shape):
    x = shape[0], 8, *shape[1:]
    check(*layer(tiled_path, x, 24, (3, 3)), padding=1, post=cf.GroupNorm(2))
    check(*layer(tiled_path, x, 24, (3, 5), transposed=True), stride=2)


# Part of a warp, one warp, several, all of a block, and teams with half and all their registers.
@pytest.mark.parametrize("length", [2, 64, 65, 512, 516, 1801, 4095, 8192, 8196, 20_000, 20_001])
def test_group_norm_at_each_row_size(kernel_path, length):
    check(cf.group_norm, kernel_path.random(2, 4, length) + 3, 2, *affine(kernel_path, 4))


@pytest.mark.parametrize("length", [400, 5001], ids=["one pass", "two"])
def test_a_convolution_gets_a_group_norm_finished(kernel_path, length):
    conv, *arrays = layer(kernel_path, (2, 8, length), 8, (3,))
    pre = [cf.GroupNorm(2, *affine(kernel_path, 8)), "silu"]
    assert not kernels_of(plan_of(lambda: conv(*arrays, pre=pre)))[-1].pre.nodes
    check(conv, *arrays, pre=pre, padding=1)


def test_a_few_huge_groups_merge_each_channel_first(kernel_path, patch_planner):
    patch_planner(two_pass, "_MOST_BLOCK_TERMS", 64)
    x, arrays = channels_last(kernel_path.random(1, 16, 9000) + 3), affine(kernel_path, 16)
    names = [each.name for each in kernels_of(plan_of(lambda: cf.group_norm(x, 1, *arrays)))]
    assert names.count("norm_finalize") == 2
    check(cf.group_norm, x, 1, *arrays)


def test_many_parts_of_a_channel_are_merged_in_stretches(kernel_path, patch_planner):
    patch_planner(two_pass, "_MOST_BLOCK_TERMS", 4)
    patch_planner(two_pass, "_STRETCH_PARTS", 4)
    x = channels_last(kernel_path.random(3, 16, 3000) + 3)
    plan = plan_of(lambda: cf.batch_norm(x, None, None, training=True))
    assert [each.name for each in kernels_of(plan)].count("norm_finalize") == 2
    check(cf.batch_norm, x, None, None, *affine(kernel_path, 16), training=True)


def test_a_group_of_many_channels_is_not_normalised_in_the_sums():
    x, weight = torch.empty(8, 32, 128, 128), torch.empty(64, 32, 3, 3)
    wide = torch.empty(8, 128, 4001), torch.empty(512, 128, 1)
    calls = (
        partial(cf.conv2d, x, weight, padding=1, post=cf.GroupNorm(8), precision="tf32"),
        partial(cf.conv1d, *wide, post=cf.GroupNorm(1), precision="tf32"),
    )
    held = [any(each.cooperative for each in kernels_of(plan_of(call))) for call in calls]
    assert held == [True, False]
