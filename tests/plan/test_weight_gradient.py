"""The weight-gradient kernels, also in ways that the cost model would not choose here."""

import random
from collections import Counter
from dataclasses import replace
from unittest import mock

import emulator
import pytest
import torch
from gradient_oracle import assert_close, check_gradients
from layers import MODES, channels_last, gapped, layer
from oracle import BOUNDS
from planning import kernels_of

import cupy_fused as cf
from cupy_fused import _host
from cupy_fused._plan import H100, batches
from cupy_fused._plan.backward import (
    partials,
    sums,
    weight_copies,
    weight_depthwise,
    weight_direct,
    weight_staging,
    weight_tiling,
    weights,
)
from cupy_fused._plan.conv.tile_shapes import OPERANDS

FAMILIES = {
    "direct": weight_direct,
    "tiled": weight_tiling,
    "staged": weight_staging,
    "copied": weight_copies,
    "depthwise": weight_depthwise,
}


@pytest.fixture
def use(patch_planner, kernel_path):
    """Takes a family, and a function that picks from its tilings, layouts or tiles."""

    def install(family, pick=None):
        def ways(factors, card):
            if family in ("staged", "copied") and "wgmma" not in card.cores:
                pytest.skip("this card has no wgmma core")
            return [*FAMILIES[family].ways(factors, replace(card, cores=(*card.cores, "sliding")))]

        def tiling(factors, card):
            layouts = weight_tiling.layouts(factors)
            return pick([t for a in layouts for t in weight_tiling.tilings(factors, card, a, True)])

        patch_planner(weights, "ways", ways)
        if pick and family == "tiled":
            patch_planner(weight_tiling, "best_tiling", tiling)
        elif pick and family == "staged":
            patch_planner(
                weight_staging, "best_layout", lambda f, _: pick([*weight_staging.layouts(f)])
            )
        elif pick:
            patch_planner(weight_copies, "TILES", [pick(weight_copies.TILES)])

    return install


def check_weight(conv, x, weight, _bias, last=False, **settings):
    x, lay_out = (channels_last(x), channels_last) if last else (x, None)
    check_gradients(conv, x, weight, only=[weight], lay_out=lay_out, **settings)


@pytest.mark.parametrize("units", [(1, 1), (2, 1), (1, 3), (2, 2)], ids=str)
def test_sizes_around_each_tile_edge(kernel_path, use, units):
    def pick(options):
        fitting = [one for one in options if one.layout[:2] == units]
        return min(fitting, key=lambda one: (one.layout.warps, abs(one.box.positions - 32)))

    use("tiled", pick)
    for off in (-1, 0, 1):
        arrays = layer(kernel_path, (2, 32 + off, 66 + off), 64 + off, (3,))
        check_weight(*arrays, precision="float32")


@pytest.mark.parametrize(
    ("family", "mode"),
    [("tiled", mode) for mode in OPERANDS] + [("staged", "tf32"), ("staged", "float16")],
)
def test_random_tilings(kernel_path, use, family, mode):
    dtype, precision = MODES[mode]
    use(family, random.Random(mode).choice)
    settings = {"stride": (1, 2), "dilation": (3, 1), "padding": 2, "groups": 2}
    arrays = layer(kernel_path, (3, 18, 9, 13), 26, (2, 3), 2, dtype=dtype)
    check_weight(*arrays, precision=precision, **settings)


@pytest.mark.parametrize("channels", [(64, 32), (48, 80), (40, 200)], ids=str)
def test_staging_with_the_channels_last(kernel_path, use, channels):
    use("staged")
    arrays = layer(kernel_path, (3, channels[0], 150), channels[1], (3,))
    settings = {"padding": 2, "dilation": 2, "pre": "sigmoid"}
    check_weight(*arrays, last=True, precision="tf32", **settings)


def test_factors_in_different_layouts(kernel_path, use):
    use("staged")
    conv, x, weight, _ = layer(kernel_path, (3, 10, 9, 11), 24, (3, 3))
    check_gradients(conv, x, weight, only=[weight], lay_out=channels_last, precision="tf32")


@pytest.mark.parametrize("tile", [(2, 1, 4), (3, 1, 2), (1, 3, 3)], ids=str)
def test_panels_past_each_edge(kernel_path, use, tile):
    use("copied", lambda tiles: next(each for each in tiles if each[:3] == tile))
    arrays = layer(kernel_path, (3, 72, 13, 9), 136, (3, 2), dtype=torch.bfloat16)
    check_weight(*arrays, last=True, stride=(1, 2), padding=(1, 2), dilation=(2, 1))


def test_each_slot_of_the_copy_engine_serves_several_slabs(kernel_path, use):
    use("copied")
    check_weight(*layer(kernel_path, (3, 8, 3000), 8, (1,), dtype=torch.bfloat16), last=True)


def test_a_pass_prepares_a_factor_for_the_copy_engine(kernel_path, use):
    use("copied")
    arrays = layer(kernel_path, (2, 16, 3, 4, 5), 24, (2, 3, 2), transposed=True, dtype=torch.half)
    check_weight(*arrays, stride=2, padding=1, pre="sigmoid")


@pytest.fixture
def check_bias(kernel_path, monkeypatch):
    """Checks the parameters' gradients, and returns whether the bias took a pass of its own."""
    monkeypatch.setattr(sums, "reduce_into", spy := mock.Mock(wraps=sums.reduce_into))

    def check(mode, last, shape, out_channels, taps, groups=1, transposed=False, **settings):
        dtype, precision = MODES[mode]
        conv, x, weight, bias = layer(
            kernel_path, shape, out_channels, taps, groups, transposed, dtype
        )
        settings |= {"groups": groups, "precision": precision}
        wide = "float64" if mode == "float64" else "float32"
        bias = bias.to(getattr(torch, wide))
        lay_out = channels_last if last else torch.clone
        x = lay_out(x)
        check_gradients(conv, x, weight, bias, only=[weight, bias], lay_out=lay_out, **settings)

        # Neither x nor the rounding of the products' factors has a say.
        y = conv(x.fill_(torch.nan), weight, bias, **settings)
        upstream = lay_out(kernel_path.random(*y.shape, dtype=dtype))
        _, found = torch.autograd.grad(y, [weight, bias], upstream)
        right = upstream.cpu().double().transpose(0, 1).flatten(1).sum(1)
        assert_close(found, right, BOUNDS[wide], upstream)
        return any(not call.args[1].of_partials for call in spy.call_args_list)

    return check


@pytest.mark.parametrize(
    ("family", "mode", "last", "channels", "groups"),
    [
        ("staged", "tf32", False, (70, 45), 1),
        ("staged", "tf32", True, (40, 200), 2),
        ("staged", "float16", False, (12, 24), 6),
        ("copied", "bfloat16", True, (136, 72), 1),
        ("copied", "float16", False, (32, 48), 2),
        ("tiled", "tf32", False, (70, 45), 1),
        ("tiled", "bfloat16", True, (16, 24), 2),
        ("depthwise", "float16", True, (20, 20), 20),
        ("direct", "float64", False, (4, 6), 2),
    ],
)
def test_the_kernel_sums_for_a_bias(use, check_bias, family, mode, last, channels, groups):
    use(family)
    taps = (2, 8) if family in ("depthwise", "direct") else (3, 3)  # In several threads.
    assert not check_bias(mode, last, (3, channels[0], 17, 21), channels[1], taps, groups)


@pytest.mark.parametrize(
    ("family", "mode", "last", "channels", "groups"),
    [
        ("staged", "tf32", False, (200, 10), 1),
        ("staged", "float16", True, (16, 48), 2),
        ("copied", "bfloat16", True, (136, 72), 1),
        ("tiled", "float32", False, (70, 10), 2),
        ("depthwise", "float32", True, (12, 12), 12),
        ("direct", "float32", False, (4, 6), 2),
    ],
)
@pytest.mark.parametrize(
    ("sizes", "taps", "stride", "padding", "output_padding"),
    [
        ((75,), (16,), 4, 6, 0),
        ((9, 11), (3, 4), 2, (1, 0), (1, 0)),
        ((3, 4, 5), (3, 2, 3), (2, 2, 1), 0, 0),
    ],
    ids=["1d", "2d", "3d"],
)
def test_the_kernel_sums_for_the_bias_of_a_transposed_layer(
    use,
    check_bias,
    family,
    mode,
    last,
    channels,
    groups,
    sizes,
    taps,
    stride,
    padding,
    output_padding,
):
    use(family)
    settings = {"stride": stride, "padding": padding, "output_padding": output_padding}
    shape = 3, channels[0], *sizes
    assert not check_bias(mode, last, shape, channels[1], taps, groups, True, **settings)


@pytest.mark.parametrize("family", ["staged", "tiled"])
@pytest.mark.parametrize("window", [(1, 1, 1), (1, 3, 5)], ids=str)
def test_windows_of_taps_count_each_gradient_once(use, check_bias, patch_planner, family, window):
    use(family)
    patch_planner(FAMILIES[family], "windows_of", lambda _: [window])
    assert not check_bias("tf32", False, (2, 8, 23, 25), 8, (5, 5), 1, True, stride=2)


@pytest.mark.parametrize(
    "settings",
    [{"stride": 3}, {"stride": 2, "output_padding": 1}, {"stride": 2, "dilation": 2}],
    ids=str,
)
def test_results_that_no_tap_reaches_take_a_pass(use, check_bias, settings):
    use("direct")
    assert check_bias("float32", False, (2, 2, 9), 3, (2,), 1, True, **settings)


@pytest.mark.parametrize("family", ["staged", "copied"])
def test_small_groups_share_a_tile(kernel_path, use, family):
    use(family)
    conv, x, weight, bias = layer(kernel_path, (2, 48, 7, 6), 96, (3, 3), 24, dtype=torch.bfloat16)
    for each in (weight, gapped(weight)):
        check_weight(conv, x, each, bias, last=True, groups=24, padding=1)


@pytest.mark.parametrize(
    ("shape", "taps", "settings"),
    [
        ((3, 72, 9, 19), (3, 3), {"padding": 1}),
        ((2, 20, 11, 23), (5, 4), {"stride": 2, "padding": 2, "pre": "sigmoid"}),
        ((2, 6, 131), (11,), {"dilation": 3, "padding": 4}),
    ],
)
def test_depthwise_strips(kernel_path, use, shape, taps, settings):
    use("depthwise")
    arrays = layer(kernel_path, shape, shape[1], taps, shape[1])
    check_weight(*arrays, last=True, groups=shape[1], **settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_taps_that_meet_a_nan_get_it(kernel_path, use, family):
    use(family)
    groups = 8 if family == "depthwise" else 4
    x, upstream = (
        channels_last(kernel_path.random(3, 8, *sizes, dtype=torch.bfloat16))
        for sizes in ((7, 12), (3, 5))
    )
    x[2, 4, 6, 10] = x[0, 0, 0, 0] = x[1, 6, 3, 10] = torch.nan
    x[:, 2, :, 11] = torch.inf  # Which the stride never reaches.
    upstream[0, 7, 0, 0] = torch.nan
    size = 8, 8 // groups, 3, 3
    gradient = cf.grad.conv2d_weight(x, size, upstream, 2, groups=groups)
    expected = torch.zeros(size, dtype=torch.bool)
    by_group = expected.view(groups, -1, *size[1:])
    for channel, y, x in ((4, 2, 2), (0, 0, 0), (6, 1, 2)):
        by_group[channel // size[1], :, 0, y, x] = True
    expected[7] = True
    assert torch.equal(~gradient.isfinite().cpu(), expected)


def test_truncation_does_not_build_up_over_a_long_sum(kernel_path, use):
    """One part and terms of one sign are the worst case."""
    use("tiled", lambda options: max(options, key=lambda one: one.box.positions)._replace(parts=1))
    x, upstream = kernel_path.random(1, 4, 200_000).abs(), kernel_path.random(1, 4, 200_000).abs()
    right = torch.nn.grad.conv1d_weight(x.cpu().double(), (4, 4, 1), upstream.cpu().double())
    own = cf.grad.conv1d_weight(x, (4, 4, 1), upstream, precision="float32")
    assert_close(own, right, 2 * BOUNDS["float32"], upstream)


@pytest.mark.parametrize("mode", ["tf32", "float16"])
def test_kernels_that_never_flush_keep_the_bound(gpu_path, mode):
    dtype, precision = MODES[mode]
    x, upstream = (gpu_path.random(1, 2**16, 64, dtype=dtype).abs().mT / 64 for _ in range(2))
    right = 256 * torch.nn.grad.conv1d_weight(x.double(), (64, 64, 1), upstream.double()).cpu()
    x, upstream = (each.mT.repeat(256, 1, 1).mT for each in (x, upstream))
    own = cf.grad.conv1d_weight(x, (64, 64, 1), upstream, precision=precision)
    assert_close(own, right, 2 * BOUNDS[mode], upstream)


def test_a_long_sum_is_cut_into_more_parts_than_fill_the_card():
    factors = mock.Mock(bundle=1, groups=1, taps=(1,), **{"memory_cycles.return_value": 0})
    factors.dense = factors.shifted = mock.Mock(channels=64, bytes=2**40)
    (parts,), _ = partials.Work(1, 2**20, 64, 100, 10**6, "tf32").split(factors, H100)
    assert 2**26 / parts <= 2 * OPERANDS["tf32"].unflushed_terms


@pytest.mark.parametrize("family", FAMILIES)
def test_64_bit_offsets(kernel_path, use, patch_planner, family):
    use(family)
    patch_planner(batches, "gradient_index", lambda *_: "long long")
    groups = 8 if family == "depthwise" else 1
    arrays = layer(kernel_path, (2, 8, 6, 7), 8, (3, 2), groups, dtype=torch.float16)
    check_weight(*arrays, last=family != "staged", padding=1, groups=groups)


@pytest.mark.parametrize(
    ("dtype", "groups"), [(torch.bfloat16, 1), (torch.float32, 1), (torch.bfloat16, 128)]
)
def test_all_sizes_share_a_few_kernels(monkeypatch, own_plans, dtype, groups):
    draw, kernels = random.Random(0), set()
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    monkeypatch.setattr(
        _host, "compute", lambda *task: kernels.update(kernels_of(emulator.plan(H100, *task)))
    )
    for _ in range(25):
        shape = (round(2 ** draw.uniform(0, 5)), *(draw.randint(3, 60) for _ in range(2)), 128)
        x = torch.empty(shape, dtype=dtype).movedim(-1, 1)
        size = 128, 128 // groups, 3, 3
        cf.grad.conv2d_weight(x, size, x, padding=1, groups=groups, precision="tf32")
    assert max(Counter(kernel.name for kernel in kernels).values()) <= 5


@pytest.mark.parametrize("seed", range(24))
def test_random_layers_on_a_card(gpu_path, patch_planner, seed):
    draw = random.Random(seed)
    rank, groups = draw.choice((1, 2, 2, 3)), draw.choice((1, 1, 1, 2, 24))
    channels, out = (
        groups * draw.choice((1, 1, 2, 4) if groups > 2 else (3, 24, 64, 100, 136)) for _ in "io"
    )
    dtype, precision = MODES[draw.choice(("tf32", "float16", "bfloat16"))]
    sizes = [draw.randint(9, (3000, 50, 14)[rank - 1]) for _ in range(rank)]
    taps, transposed = [draw.randint(1, 4) for _ in sizes], draw.random() < 0.3
    arrays = layer(gpu_path, (3, channels, *sizes), out, taps, groups, transposed, dtype)
    settings = {name: draw.randint(1, 2) for name in ("stride", "padding", "dilation")}
    patch_planner(weights, "choose", draw.choice)
    check_weight(*arrays, last=draw.random() < 0.7, precision=precision, groups=groups, **settings)
