"""The tiled kernel's ways that need Hopper: the tensor copy engine, pairs of blocks, split sums."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from emulator import card_with
from layers import MODES, affine, batch_norm, channels_last, layer
from oracle import check, check_last
from planning import forget_plans, kernels_of, plan_of

import cupy_fused as cf
from cupy_fused._plan.conv.kernels import BufferedEpilogue, Copier
from cupy_fused._plan.conv.tile_shapes import Copying

COPIED = ("tf32", "float16", "bfloat16")


@pytest.fixture
def among(choose):
    """Draws one of the tilings that meet a condition."""

    def install(condition, seed=0):
        choose(lambda options: random.Random(seed).choice([*filter(condition, options)]))

    return install


def copied(tiling):
    return isinstance(tiling.staging, Copying)


def checked_kernel(conv, x, *arrays, **settings):
    forget_plans()
    plan = plan_of(partial(conv, channels_last(x), *arrays, **settings), card_with("wgmma"))
    check_last(conv, channels_last(x), *arrays, **settings)
    return next(each for each in kernels_of(plan) if each.name == "conv_tiled")


@pytest.mark.parametrize("seed", range(18))
def test_any_copied_tiling_gives_the_same_result(hopper_path, among, seed):
    draw, rank = random.Random(seed), 1 + seed // 3 % 3
    among(copied, seed)
    dtype, precision = MODES[COPIED[seed % 3]]
    groups = draw.choice((1, 1, 2))
    channels = draw.choice((16, 32) if groups > 1 else (16, 24, 72)) * groups
    out_channels = draw.choice((64, 20) if groups > 1 else (24, 72, 128)) * groups
    sizes = {1: (150,), 2: (7, 13), 3: (4, 5, 6)}[rank]
    taps = [draw.choice((1, 2, 3)) for _ in sizes]
    shape = (2, channels, *sizes)
    conv, x, weight, bias = layer(hopper_path, shape, out_channels, taps, groups, False, dtype)
    settings = {
        "stride": [draw.choice((1, 1, 2, 3)) for _ in sizes],
        "padding": [(draw.randint(0, 2), draw.randint(1, 2)) for _ in sizes],
        "dilation": [draw.choice((1, 1, 2)) for _ in sizes],
        "groups": groups,
        "precision": precision,
    }
    residual = cf.Add(torch.randn_like(conv(channels_last(x), weight, **settings)))
    posts = [
        [batch_norm(hopper_path, out_channels, False), residual, "relu"],
        [cf.Mul(hopper_path.random(2, out_channels, *[1] * rank)), "mish"],
        [cf.GroupNorm(4, *affine(hopper_path, out_channels)), residual],
        [residual, batch_norm(hopper_path, out_channels, True)],
    ]
    weight = draw.choice((torch.clone, channels_last))(weight)
    kernel = checked_kernel(conv, x, weight, bias, post=posts[seed % 4], **settings)
    assert isinstance(kernel.loader, Copier)


@pytest.mark.parametrize(("mode", "halved"), [("tf32", "crews"), ("float16", "channel_blocks")])
def test_each_width_of_one_kernel(hopper_path, among, mode, halved):
    """Most passes of rows this long are whole, and go out through the engine."""
    dtype, precision = MODES[mode]
    conv, x, weight, bias = layer(hopper_path, (2, 16, 2, 150), 72, (1, 3), dtype=dtype)
    post = [cf.Add(channels_last(hopper_path.random(2, 72, 2, 148, dtype=dtype))), "relu"]
    kernels = set()
    for width in range(160, 257, 32):
        wanted = {halved: 2, "width": width, "spare": 256 - width, "sharers": 1}
        among(lambda a, wanted=wanted: wanted.items() <= a.seating._asdict().items())
        kernels.add(checked_kernel(conv, x, weight, bias, post=post, precision=precision))
    (kernel,) = kernels
    assert kernel.epilogue == BufferedEpilogue(operands=1)


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize(("mode", "taps"), [("tf32", (3, 3)), ("bfloat16", (1, 1))])
def test_two_blocks_share_their_input(hopper_path, among, mode, taps, resident):
    among(lambda a: a.seating.sharers == 2 and bool(a.resident_bytes) == resident)
    dtype, precision = MODES[mode]
    conv, x, weight, bias = layer(hopper_path, (3, 40, 11, 14), 120, taps, dtype=dtype)
    post = cf.InstanceNorm() if resident else "relu"
    checked_kernel(conv, x, weight, bias, padding="same", post=post, precision=precision)


@pytest.mark.parametrize("splits", [2, 4, 8])
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
def test_split_sums(hopper_path, among, splits, arrange):
    among(lambda a: a.seating.splits == splits, splits)
    dtype, precision = MODES[{2: "float32", 4: "float16", 8: "tf32"}[splits]]
    conv, x, *arrays = layer(hopper_path, (2, 122, 8, 7), 72, (3, 2), dtype=dtype)
    x = arrange(torch.cat([x, x[:, :6]], 1))[:, :122]  # Its rows start on 16 bytes.
    post = cf.GroupNorm(2) if splits == 4 else "relu"
    settings = {"stride": (splits // 8 + 1, 1), "padding": 1, "post": post, "precision": precision}
    check(conv, x, *arrays, **settings)
    assert torch.equal(conv(x, *arrays, **settings), conv(x, *arrays, **settings))


def test_buffers_after_the_other_loader(hopper_path, among):
    among(lambda a: a.buffers and not copied(a))
    conv, x, weight, bias = layer(hopper_path, (2, 3, 9, 160), 40, (3, 3), dtype=torch.float16)
    kernel = checked_kernel(conv, x, weight, bias, stride=2, padding=1, pre="relu", post="silu")
    assert isinstance(kernel.epilogue, BufferedEpilogue)


def test_phases_of_a_transposed_layer(hopper_path, among):
    among(lambda a: copied(a) and a.buffers)
    conv, x, weight, bias = layer(hopper_path, (2, 16, 3, 70), 24, (3, 4), transposed=True)
    residual = channels_last(hopper_path.random(2, 24, 5, 140))
    checked_kernel(
        conv, x, weight, bias, stride=2, padding=1, post=cf.Add(residual), precision="tf32"
    )


def test_slices_of_channels_in_place(hopper_path, among):
    among(lambda a: copied(a) and a.buffers)
    conv, x, weight, bias = layer(hopper_path, (2, 24, 9, 10), 40, (1, 1))
    wide_x, wide = (channels_last(hopper_path.full((2, 64, 9, 10), torch.nan)) for _ in range(2))
    x, out = wide_x[:, 8:32].copy_(x), wide[:, 4:44].normal_()
    check(conv, x, weight, bias, post=cf.Add(out), out=out, precision="tf32")
    assert wide[:, :4].isnan().all()
    assert wide[:, 44:].isnan().all()


@pytest.mark.parametrize("seed", range(3))
def test_a_nan_reaches_only_its_own_results(hopper_path, among, seed):
    among(copied, seed)
    conv, x, weight, _ = layer(hopper_path, (2, 48, 6, 7), 128, (3, 3), groups=2)
    x[0, 24, 5, 6] = x[1, 0, 0, 0] = torch.nan
    result = conv(channels_last(x), weight, padding=1, groups=2, precision="tf32")
    expected = torch.conv2d(x.double().cpu(), weight.double().cpu(), padding=1, groups=2)
    assert torch.equal(result.isnan().cpu(), expected.isnan())


def test_samples_in_reverse_are_left_to_the_threads(emulated_conv_path):
    def drawn(*shape):
        return np.moveaxis(np.random.default_rng(0).standard_normal(shape).astype("float16"), -1, 1)

    x, weight, out = drawn(2, 40, 40, 3), drawn(64, 3, 3, 3), drawn(2, 40, 40, 64)[::-1]
    cf.conv2d(x, weight, padding=1, out=out)
    expected = torch.conv2d(torch.tensor(x).double(), torch.tensor(weight).double(), padding=1)
    np.testing.assert_allclose(out, expected, rtol=1e-3, atol=1e-3)


def test_a_filter_with_the_channels_last_is_not_packed():
    x, weight = (channels_last(torch.empty(each)) for each in [(8, 256, 14, 14), (256, 256, 3, 3)])
    plan = plan_of(lambda: cf.conv2d(x, weight, padding=1, precision="tf32"))
    assert [kernel.name for kernel in kernels_of(plan)] == ["conv_tiled"]
    assert plan.scratch_bytes == 0
