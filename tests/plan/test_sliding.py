"""The sliding kernel, under boxes that the cost model would not choose for problems this small."""

import random

import pytest
import torch
from layers import MODES, batch_norm, channels_last, layer, misaligned
from oracle import check

import cupy_fused as cf
from cupy_fused._plan.conv.boxes import Boxing


@pytest.mark.parametrize("seed", range(24))
def test_any_box_gives_the_same_result(sliding_path, choose, seed):
    path, draw = sliding_path, random.Random(seed)
    choose(lambda ways: draw.choice([each for each in ways if type(each) is Boxing] or ways))
    dtype, precision = MODES[("float32", "float16", "float64")[seed % 3]]
    rank = draw.randint(1, 3)
    groups, (inputs, outputs) = draw.choice((1, 5, 12)), draw.choice(((1, 1), (1, 6), (4, 4)))
    sizes = (5, draw.choice((6, 11)), draw.choice((12, 14, 37, 72)) * (1 if rank > 1 else 9))
    taps = draw.choice((3, 5))
    shape = (2, groups * inputs, *sizes[-rank:])
    conv, x, weight, bias = layer(
        path, shape, groups * outputs, (taps,) * rank, groups, False, dtype
    )
    x = draw.choice((torch.clone, torch.clone, channels_last, misaligned))(x)
    dilation = draw.choice((1, 1, 2))
    norms = (), cf.InstanceNorm(), batch_norm(path, groups * outputs, training=True)
    check(
        conv,
        x,
        weight,
        bias,
        stride=draw.choice((1, 1, 2)),
        padding=dilation * (taps // 2),
        dilation=dilation,
        groups=groups,
        padding_mode=draw.choice(("zeros", "zeros", "reflect")),
        pre=draw.choice(((), [cf.Mul(path.random(*shape)), cf.Add(0.5)])),
        post=draw.choice(norms),
        precision=precision,
        out=None,
    )


def test_long_sums_of_one_sign(sliding_path):
    x, weight = sliding_path.full((1, 1, 17, 17, 19), 0.1), sliding_path.full((4, 1, 16, 16, 16), 1)
    check(cf.conv3d, x, weight, precision="float32")
