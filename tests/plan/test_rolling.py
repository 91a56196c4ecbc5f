"""The rolling kernel, under strips that the cost model would not choose for problems this small."""

import random
from functools import partial

import pytest
import torch
from layers import MODES, batch_norm, channels_last, layer, misaligned
from oracle import check, check_last
from planning import kernels_of, plan_of

import cupy_fused as cf
from cupy_fused._plan.conv.strips import Striping


@pytest.fixture
def any_strips(choose):
    """Every pass must have some."""
    return lambda draw: choose(lambda ways: draw.choice([c for c in ways if type(c) is Striping]))


@pytest.mark.parametrize("seed", range(30))
def test_any_strips_give_the_same_result(sliding_path, any_strips, seed):
    path, draw = sliding_path, random.Random(seed)
    any_strips(draw)
    dtype, precision = MODES[draw.choice(("float32", "float16", "bfloat16"))]
    rank = (2, 1, 2, 3, 2)[seed % 5]
    inputs, outputs = draw.choice(
        ((1, 1), (1, 1), (1, 2), (2, 6), (4, 4)) if rank < 3 else [(1, 1)]
    )
    groups = draw.choice((3, 8, 36, 70) if inputs == 1 else (2, 9))
    sizes = (4, draw.choice((7, 11)), draw.choice((9, 14)) * (1 if rank > 1 else 19))
    taps = [draw.choice((2, 3, 5) if rank < 3 and inputs == 1 else (2, 3)) for _ in range(rank)]
    shape = (2, groups * inputs, *sizes[-rank:])
    conv, x, weight, bias = layer(path, shape, groups * outputs, taps, groups, False, dtype)
    norms = [batch_norm(path, groups * outputs, training) for training in (False, True)]
    check(
        conv,
        channels_last(x),
        weight,
        bias / 8,  # A mean far above the spread would lose a norm its digits in half types.
        stride=[draw.choice((1, 1, 2)) for _ in taps],
        padding=[(draw.choice((0, 1, 3)), 3) for _ in taps],
        dilation=[draw.choice((1, 1, 2, 3) if count < 5 else (1, 2)) for count in taps],
        groups=groups,
        padding_mode=draw.choice(("zeros", "zeros", "zeros", "reflect", "circular")),
        pre=draw.choice(((), (), [cf.Mul(path.random(shape[1]), axis=1), "elu"])),
        post=draw.choice(((), cf.InstanceNorm(), *norms)),
        precision=precision,
        out=None,
    )


@pytest.mark.parametrize("view", [torch.clone, misaligned])
def test_operands_that_follow_the_position(sliding_path, any_strips, view):
    any_strips(random.Random(0))
    conv, x, weight, bias = layer(sliding_path, (2, 12, 9, 10), 12, (3, 3), 12)
    x = view(x.movedim(1, -1).contiguous()).movedim(-1, 1)
    pre = [cf.Mul(sliding_path.random(*x.shape)), cf.Add(0.5)]
    settings = {"padding": 1, "groups": 12, "precision": "float32"}
    check_last(conv, x, weight, bias, pre=pre, post=cf.Add(x), **settings)
    residual = channels_last(sliding_path.random(*x.shape))
    check(conv, x, weight, bias, post=cf.Add(residual), out=residual, **settings)


def test_phases_of_a_transposed_layer(sliding_path, any_strips):
    any_strips(random.Random(0))
    conv, x, *arrays = layer(sliding_path, (2, 8, 5, 6), 8, (4, 3), 8, True, torch.float16)
    check_last(conv, channels_last(x), *arrays, stride=2, padding=1, groups=8)


def test_a_nan_reaches_only_its_own_results(sliding_path, any_strips):
    any_strips(random.Random(0))
    conv, x, weight, _ = layer(sliding_path, (1, 8, 9, 10), 8, (3, 3), 8)
    x[0, 2, 4, 9] = x[0, 5, 8, 0] = torch.nan
    settings = {"stride": 2, "padding": 1, "groups": 8}
    expected = torch.conv2d(x.cpu().double(), weight.cpu().double(), **settings)
    assert conv(channels_last(x), weight, **settings).isnan().cpu().equal(expected.isnan())


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)])
def test_a_depthwise_block_is_one_launch(taps, stride):
    x = channels_last(torch.empty(8, 96, 28, 28, dtype=torch.bfloat16))
    post = [cf.BatchNorm(*x.new_empty(4, 96)), "silu"]
    weight = x.new_empty(96, 1, taps, taps)
    call = partial(cf.conv2d, x, weight, stride=stride, padding=taps // 2, groups=96, post=post)
    assert [kernel.name for kernel in kernels_of(plan_of(call))] == ["conv_rolling"]
