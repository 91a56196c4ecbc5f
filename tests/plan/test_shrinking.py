"""Pools, reductions, softmax and norms that a convolution's kernel takes over."""

import random
from functools import partial

import pytest
import torch
from emulator import card_with
from layers import affine, batch_norm, channels_last, layer
from oracle import check, check_last
from planning import kernels_of, plan_of

import cupy_fused as cf
from cupy_fused._plan.conv import layer as layers
from cupy_fused._plan.conv.boxes import Boxing
from cupy_fused._plan.conv.strips import Striping

LAYERS = {
    "plain": ((2, 5, 13, 37), 22, (3, 3), {"padding": 1}),
    "wide": ((1, 4, 10, 150), 72, (3, 3), {}),
    "transposed": ((2, 16, 7, 18), 11, (3, 3), {"stride": 2, "padding": 1}),
    "volume": ((1, 16, 10, 3, 20), 16, (3, 1, 3), {"padding": (1, 0, 1)}),
    "depthwise": ((2, 8, 15, 23), 8, (3, 3), {"groups": 8, "padding": 1}),
    "depthwise volume": ((1, 4, 7, 8, 13), 4, (1, 3, 3), {"groups": 4}),
}

# The layer, whether its channels lie last, the step, and the kernel's scope and window.
TILED = [
    ("plain", False, cf.Reduce("mean", (2, 3)), "all positions", (1, 1, 1)),
    ("transposed", True, cf.Reduce("max", (1, 2, 3)), "all positions", (1, 1, 1)),
    ("plain", False, cf.Reduce("logsumexp", 1), "some channels", (1, 1, 1)),
    ("transposed", False, cf.Reduce("min", (0, 1)), "some channels", (1, 1, 1)),
    ("wide", False, cf.AvgPool(2), "windows", (1, 2, 2)),
    ("plain", True, cf.MaxPool(3, ceil_mode=True), "windows", (1, 3, 3)),
    ("wide", False, cf.MaxPool(3, 2, 1), "windows", (1, 1, 3)),
    ("transposed", False, cf.MaxPool(2), "windows", (1, 1, 2)),
    ("plain", False, cf.Reduce("mean", 3), "windows", (1, 1, 8)),
    ("volume", True, cf.Reduce("min", 2), "windows", (1, 4, 1)),
    ("transposed", False, cf.Softmax(1), "all channels", (1, 1, 1)),
    ("wide", True, cf.LayerNorm(1), "all channels", (1, 1, 1)),
    ("plain", False, cf.RMSNorm(1), "all channels", (1, 1, 1)),
]
GROUPED = [
    ("depthwise", False, cf.Reduce("mean", (2, 3)), "all positions", (1, 1, 1)),
    ("depthwise", True, cf.Reduce("max", (2, 3)), "all positions", (1, 1, 1)),
    ("depthwise volume", False, cf.MaxPool(2, ceil_mode=True), "windows", (2, 2, 2)),
    ("depthwise", True, cf.AvgPool(2), "windows", (1, 2, 2)),
    ("depthwise", True, cf.Reduce("sum", 2), "windows", (1, 4, 1)),
]


@pytest.fixture
def eagerly(patch_planner):
    """Memory is so slow that whatever stores the least wins."""
    patch_planner(layers, "moving_cycles", lambda card, size: 1e6 * size)
    patch_planner(layers, "CACHED_BYTES", 0)


def convolutions_of(call, core):
    return [each for each in kernels_of(plan_of(call, card_with(core))) if hasattr(each, "shrink")]


def check_step(path, name, last, step, scope, window):
    shape, channels, taps, settings = LAYERS[name]
    groups = settings.get("groups", 1)
    conv, x, *arrays = layer(path, shape, channels, taps, groups, name == "transposed")
    x = channels_last(x) if last else x
    post = ["mish", step, "tanh"]
    if scope in ("windows", "some channels"):
        whole = getattr(torch, conv.__name__)(x, *arrays, **settings)
        post.insert(1, cf.Mul(torch.randn_like(whole)))
    settings = settings | {"post": post, "precision": "tf32" if last else "float32"}
    for kernel in convolutions_of(partial(conv, x, *arrays, **settings), path.core):
        shrink = kernel.shrink
        assert (shrink.scope.name, (shrink.planes, shrink.rows, shrink.columns)) == (scope, window)
    (check_last if last and scope != "all positions" else check)(conv, x, *arrays, **settings)


@pytest.mark.parametrize(("name", "last", "step", "scope", "window"), TILED)
def test_on_the_tiled_kernel(hopper_path, eagerly, choose, name, last, step, scope, window):
    choose(lambda options: random.Random(repr(step)).choice(options))
    check_step(hopper_path, name, last, step, scope, window)


@pytest.mark.parametrize(("name", "last", "step", "scope", "window"), GROUPED)
def test_on_the_sliding_kernels(sliding_path, eagerly, choose, name, last, step, scope, window):
    def pick(options):
        wanted = [each for each in options if type(each) is (Striping if last else Boxing)]
        return random.Random(repr(step)).choice(wanted or options)

    choose(pick)
    check_step(sliding_path, name, last, step, scope, window)


@pytest.mark.parametrize("seed", range(24))
def test_any_tiling_on_a_card(gpu_path, eagerly, choose, seed):
    choose(lambda options: random.Random(seed).choice(options))
    name, last, step, *_ = (TILED + GROUPED)[seed % len(TILED + GROUPED)]
    shape, channels, taps, settings = LAYERS[name]
    shape = 5, *shape[1:-1], 3 * shape[-1] + seed
    groups = settings.get("groups", 1)
    conv, x, *arrays = layer(gpu_path, shape, channels, taps, groups, name == "transposed")
    x = channels_last(x) if last else x
    # The minimum of a ReLU would be zero nearly everywhere.
    post = ["tanh" if getattr(step, "kind", None) == "min" else "relu", step]
    first = check(conv, x, *arrays, **settings, post=post)
    assert torch.equal(first, check(conv, x, *arrays, **settings, post=post))


def test_a_cheap_convolution_before_a_norm_is_computed_twice(hopper_path, eagerly):
    conv, x, *arrays = layer(hopper_path, (3, 4, 12, 22), 16, (3, 3))
    norm = batch_norm(hopper_path, 16, training=True)
    settings = {"post": [norm, "relu", cf.MaxPool(2)], "precision": "float32"}
    first, second = convolutions_of(partial(conv, x, *arrays, **settings), "wgmma")
    assert (first.measures_sums, first.shrink.keeps, second.shrink.rows) == (True, False, 2)
    check(conv, x, *arrays, **settings)


@pytest.mark.parametrize(
    ("in_channels", "post", "convolutions"),
    [(8, [cf.GroupNorm(16), cf.MaxPool(4)], 2), (128, [cf.GroupNorm(16), cf.MaxPool(4)], 1)],
)
def test_the_model_decides_whether_twice_pays(in_channels, post, convolutions):
    x, weight = torch.empty(128, in_channels, 128, 128), torch.empty(64, in_channels, 3, 3)
    plan = plan_of(partial(cf.conv2d, x, weight, post=post, precision="tf32"))
    assert sum(each.name == "conv_tiled" for each in kernels_of(plan)) == convolutions


def test_small_samples_are_stored_before_their_mean():
    x, weight = (channels_last(torch.empty(*a)) for a in ((256, 512, 3, 3), (2048, 512, 1, 1)))
    plan = plan_of(partial(cf.conv2d, x, weight, post=cf.Reduce("mean", (2, 3)), precision="tf32"))
    assert kernels_of(plan)[0].shrink.scope.name == "nothing"


def test_a_pool_may_overwrite_an_operand_of_the_steps_before(hopper_path, eagerly):
    conv, x, *arrays = layer(hopper_path, (2, 4, 4, 4), 16, (3, 3))
    gate = hopper_path.random(2, 16, 1, 1)
    check(conv, x, *arrays, post=[cf.Mul(gate), cf.MaxPool(2)], precision="float32", out=gate)


@pytest.mark.parametrize(
    ("step", "function"),
    [
        (cf.Reduce("sum", 2), lambda y: y.sum(2)),
        (cf.Reduce("logsumexp", 1), lambda y: y.logsumexp(1)),
        (cf.MaxPool(2), lambda y: torch.max_pool1d(y, 2)),
        (cf.Softmax(1), lambda y: y.softmax(1)),
    ],
)
def test_values_that_are_not_finite(tiled_path, eagerly, step, function):
    conv, x, weight, _ = layer(tiled_path, (3, 1, 300), 22, (1,))
    x[0, 0, 7], x[1, 0, 299], x[2, 0, 0] = torch.inf, -torch.inf, torch.nan
    x, weight = x.expand(3, 8, 300), weight.abs().expand(22, 8, 1)
    result = conv(x, weight, post=step, precision="float32")
    expected = function(torch.conv1d(x.double().cpu(), weight.double().cpu()))
    torch.testing.assert_close(
        result.cpu().double(), expected, rtol=1e-5, atol=1e-4, equal_nan=True
    )


@pytest.mark.parametrize("step", [cf.LayerNorm, cf.RMSNorm])
def test_a_norm_over_channels_at_any_magnitude(kernel_path, step):
    x = kernel_path.random(5, 37, 24)
    x[0], x[1], x[2], x[3] = x[0] * 2.0**125, x[1] * 2.0**45, x[2] + 1e4, 1e30
    post = step(1, affine(kernel_path, 37)[0])
    (kernel,) = kernels_of(plan_of(partial(cf.apply, x, post)))
    assert kernel.name == "shapes_lines"
    check(cf.apply, x, post)


def test_a_softmax_turns_channels_that_wait_last(kernel_path):
    x, weight = torch.empty(64, 64, 64, 64), torch.empty(64, 128, 3, 3)
    settings = {"stride": 2, "post": cf.Softmax(1), "precision": "tf32"}
    assert kernels_of(plan_of(partial(cf.conv_transpose2d, x, weight, **settings)))[-1].turns
    post = [cf.Softmax(1), cf.Add(kernel_path.random(44, 1, 1))]
    check(cf.apply, channels_last(kernel_path.random(2, 44, 9, 11)), post)


def test_a_small_input_is_copied_for_the_copy_engine(hopper_path):
    conv, x, *arrays = layer(hopper_path, (1, 64, 5, 9), 128, (3, 3), transposed=True)
    settings = {"stride": 2, "post": cf.Reduce("mean", (2, 3)), "precision": "tf32"}
    kernels = kernels_of(plan_of(partial(conv, x, *arrays, **settings), card_with("wgmma")))
    assert kernels[0].name == "norm_apply"
    assert all(hasattr(each.loader, "maps_weights") for each in kernels if hasattr(each, "loader"))
    check(conv, x, *arrays, **settings)
