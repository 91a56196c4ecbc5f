"""The tiled kernel under tilings that the cost model would not choose for problems this small."""

import random

import pytest
import torch
from layers import MODES, affine, batch_norm, channels_last, layer
from oracle import check

import cupy_fused as cf
from cupy_fused._plan import convolution, plan_for
from cupy_fused._plan.tiling import Seating, tilings


@pytest.fixture
def choose(monkeypatch):
    """Replaces the cost model by a function of the list of candidates."""

    def install(pick):
        def chosen(builder, one):
            return pick(list(tilings(one, builder.card, wide=False)))

        monkeypatch.setattr(convolution, "choose", chosen)
        plan_for.cache_clear()

    yield install
    plan_for.cache_clear()


@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("halved", ["teams", "channel_blocks", "position_blocks"])
def test_sizes_around_each_tile_edge(tiled_path, choose, halved, width):
    if width == 256 and tiled_path.core == "mma":
        width = 128
    seating = Seating(width, **{halved: 2})
    choose(lambda options: next(option for option in options if option.seating == seating))
    for off in (-1, 0, 1):
        shape = (2, 16 + off, seating.positions + 2 + off)
        check(*layer(tiled_path, shape, 128 + off, (3,)), post=cf.InstanceNorm())


@pytest.mark.parametrize("seed", range(16))
def test_any_tiling_gives_the_same_result(tiled_path, choose, seed):
    draw = random.Random(seed)
    choose(draw.choice)
    dtype, precision = MODES[("float32", "tf32", "float16", "bfloat16")[seed % 4]]
    channels, out_channels = draw.choice((3, 20, 40)), draw.choice((24, 72))
    shape = (3, channels, draw.randint(4, 7), draw.choice((9, 70)))
    conv, x, weight, bias = layer(tiled_path, shape, out_channels, (3, 3), dtype=dtype)
    norms = [
        cf.GroupNorm(4, *affine(tiled_path, out_channels)),
        batch_norm(tiled_path, out_channels, True),
    ]
    check(
        conv,
        draw.choice((torch.clone, channels_last))(x),
        weight,
        bias,
        stride=draw.choice((1, 1, 2)),
        padding=draw.randint(0, 2),
        pre=draw.choice(((), cf.Add(0.5))),
        post=draw.choice(norms),
        precision=precision,
        out=None,
    )
