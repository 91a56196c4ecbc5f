"""The tiled kernel under tilings that the cost model would not choose for problems this small."""

import random
from functools import partial
from itertools import cycle

import pytest
import torch
from emulator import card_with
from layers import MODES, affine, batch_norm, channels_last, layer
from oracle import check, check_last
from planning import kernels_of, plan_of

import cupy_fused as cf
from cupy_fused._plan.conv.tile_shapes import Seating


@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("halved", ["crews", "channel_blocks", "position_blocks"])
def test_sizes_around_each_tile_edge(tiled_path, choose, halved, width):
    if width == 256 and tiled_path.core == "mma":
        width = 128
    seating = Seating(width, **{halved: 2})
    choose(lambda options: next(option for option in options if option.seating == seating))
    for off in (-1, 0, 1):
        shape = (2, 16 + off, seating.positions + 2 + off)
        check(*layer(tiled_path, shape, 128 + off, (3,)), post=cf.InstanceNorm())


@pytest.mark.parametrize(("channels", "groups"), [(24, 24), (24, 2), (72, 3), (72, 1)])
@pytest.mark.parametrize("halved", ["crews", "position_blocks"])
def test_norm_without_a_second_pass(tiled_path, choose, halved, channels, groups):
    def pick(options):
        holding = [one for one in options if one.normalizes and getattr(one.seating, halved) == 2]
        return max(holding, key=lambda one: one.tiles)

    choose(pick)
    conv, x, weight, bias = layer(tiled_path, (5, 8, 13, 15), channels, (3, 3))
    residual = tiled_path.random(5, channels, 11, 13)
    norm = cf.GroupNorm(groups, *affine(tiled_path, channels))
    check(conv, x, weight, bias, post=["gelu", norm, cf.Add(residual), "relu"], precision="float32")


@pytest.mark.parametrize(
    ("shape", "taps", "stride", "padding", "groups"),
    [
        ((3, 12, 150), (16,), 8, ((5, 2),), 1),
        ((2, 8, 37), (16,), 12, ((1, 0),), 2),
        ((2, 8, 1), (4,), 4, ((1, 1),), 1),
        ((2, 20, 5, 70), (4, 6), 4, 3, 1),
        ((2, 6, 3, 4, 9), (2, 2, 2), 2, 0, 1),
    ],
)
def test_phases_in_bundles(tiled_path, choose, shape, taps, stride, padding, groups):
    def choose_two():
        """Phases that run apart get unlike tilings, but not a kernel each."""
        places = cycle((draw.random(), draw.random()))
        choose(lambda options: options[int(next(places) * len(options))])

    draw = random.Random(shape[-1])
    choose_two()
    conv, x, weight, bias = layer(tiled_path, shape, 10, taps, groups, transposed=True)
    call = partial(conv, x, weight, bias, stride, padding, groups=groups)
    assert kernels_of(plan_of(call, card_with(tiled_path.core)))[-1].bundle > 1
    residual = cf.Add(torch.randn_like(call()))
    norm = batch_norm(tiled_path, 10, training=True)
    for post in (residual, ["gelu", cf.GroupNorm(2)], norm, [residual, norm]):
        choose_two()
        check(conv, x, weight, bias, stride, padding, groups=groups, post=post, precision="float32")


@pytest.mark.parametrize(
    ("shape", "taps", "stride", "padding", "passes"),
    [
        ((2, 8, 5, 37), (3, 3), 2, 1, 1),
        ((2, 8, 3, 4, 9), (3, 2, 5), (1, 1, 2), 0, 1),
        ((2, 400, 21), (7,), 4, 2, 1),
        ((2, 8, 21), (3,), 4, 0, 1),
        ((2, 8, 70), (10,), 5, 3, 1),
        ((2, 8, 3, 21), (2, 17), (1, 7), (0, 9), 2),
        ((1, 8, 3), (150,), 67, 1, 2),
    ],
)
def test_phases_with_unlike_taps(tiled_path, choose, shape, taps, stride, padding, passes):
    choose(lambda options: random.Random(shape[-1]).choice(options))
    conv, x, weight, bias = layer(tiled_path, shape, 6, taps, transposed=True)
    call = partial(conv, x, weight, bias, stride, padding)
    names = [each.name for each in kernels_of(plan_of(call, card_with(tiled_path.core)))]
    assert names.count("conv_tiled") == passes
    post = cf.GroupNorm(2) if len(taps) == 2 or passes == 2 else cf.Add(torch.randn_like(call()))
    check(conv, x, weight, bias, stride, padding, post=post, precision="float32")
    x[0, 0].view(-1)[::5] = torch.inf
    transposed = getattr(torch, f"conv_transpose{len(taps)}d")
    expected = transposed(x.double().cpu(), weight.double().cpu(), None, stride, padding)
    assert torch.equal(call().isfinite().cpu(), expected.isfinite())


@pytest.mark.parametrize(
    ("shape", "taps", "stride", "dilation", "launches"),
    [((2, 8, 75), (3,), 2, 4, 1), ((2, 8, 4, 19), (3, 3), 5, 2, 2)],
)
def test_dilated_phases_share_a_pass(hopper_path, shape, taps, stride, dilation, launches):
    conv, x, weight, bias = layer(hopper_path, shape, 14, taps, transposed=True)
    settings = {"stride": stride, "padding": 1, "dilation": dilation}
    call = partial(conv, x, weight, bias, **settings)
    kernels = kernels_of(plan_of(call, card_with("wgmma")))
    assert sum(each.name != "conv_pack" for each in kernels) == launches
    check(conv, x, weight, bias, **settings, post="tanh", precision="float32")
    x[0, 0].view(-1)[::5] = torch.inf
    transposed = getattr(torch, conv.__name__)
    expected = transposed(x.double().cpu(), weight.double().cpu(), **settings)
    assert torch.equal(call().isfinite().cpu(), expected.isfinite())


def test_outputs_without_taps_are_filled_along_the_channels(hopper_path):
    conv, x, weight, bias = layer(hopper_path, (3, 16, 5, 7), 24, (1, 1), 2, transposed=True)
    x, residual = channels_last(x), channels_last(hopper_path.random(3, 24, 10, 13))
    settings = {"stride": 2, "output_padding": (1, 0), "groups": 2, "post": cf.Add(residual)}
    kernels = kernels_of(plan_of(partial(conv, x, weight, bias, **settings), card_with("wgmma")))
    assert [each.name for each in kernels if each.name != "conv_pack"] == [
        "norm_apply",
        "conv_tiled",
    ]
    check_last(conv, x, weight, bias, **settings)


@pytest.mark.parametrize(("taps", "stride", "bundles"), [(16, 8, [8]), (9, 4, [1, 3])])
def test_bundles_with_the_channels_last(tiled_path, taps, stride, bundles):
    conv, x, weight, bias = layer(tiled_path, (2, 16, 45), 48, (taps,), transposed=True)
    call = partial(conv, channels_last(x), weight, bias, stride, 3, precision="tf32")
    kernels = kernels_of(plan_of(call, card_with(tiled_path.core)))
    found = [(a.bundle, a.phases_outermost) for a in kernels if a.name == "conv_tiled"]
    assert found == [(size, size > 1) for size in bundles]
    post = [batch_norm(tiled_path, 48, False), cf.Add(torch.randn_like(call()))]
    check_last(conv, channels_last(x), weight, bias, stride, 3, post=post, precision="tf32")


@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_a_large_stride_takes_few_launches_and_little_memory(precision):
    x, weight = torch.empty(8, 2050, 500), torch.empty(2050, 1, 2048)
    plan = plan_of(lambda: cf.conv_transpose1d(x, weight, stride=441, precision=precision))
    assert len(plan.stages) <= 6
    assert plan.scratch_bytes <= weight.nbytes


@pytest.mark.parametrize(("taps", "stride"), [((3, 3), 2), ((2, 5, 7), (1, 2, 3))])
def test_streamed_weights_take_no_room_for_absent_taps(tiled_path, choose, taps, stride):
    def pick(options):
        streaming = [a for a in options if not a.resident_bytes and a.staging.slab_chunks > 1]
        return max(streaming, key=lambda a: a.cutting.windows * a.slab_steps * a.staging.slabs)

    choose(pick)
    conv, x, weight, bias = layer(tiled_path, (1, 32, *(size + 3 for size in taps)), 128, taps)
    call = partial(conv, x, weight, bias, stride, precision="tf32")
    assert plan_of(call, card_with(tiled_path.core)).scratch_bytes == weight.nbytes
    check(conv, x, weight, bias, stride, precision="tf32")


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
        post=[*draw.choice(([], [cf.Mul(tiled_path.random(3, 1, 1, 1))])), draw.choice(norms)],
        precision=precision,
        out=None,
    )


@pytest.mark.parametrize("columns", [1, 2])
def test_rows_shorter_than_their_padding(tiled_path, columns):
    """With three channels a row's last tap shares its product with the next row's first."""
    check(*layer(tiled_path, (3, 3, 9, columns), 24, (7, 7)), padding=3, precision="tf32")
