"""Reductions that begin in the tiled kernel, so that the convolution's result is never stored."""

import random
from functools import partial

import pytest
import torch
from emulator import card_with
from layers import channels_last, layer
from oracle import check
from planning import kernels_of, plan_of

import cupy_fused as cf

LAYERS = {
    "plain": ((2, 5, 33, 37), 22, (3, 3), {"padding": 1}),
    "transposed": ((2, 16, 17, 18), 11, (3, 3), {"stride": 2}),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("kind", "axis"),
    [("mean", (2, 3)), ("max", (1, 2, 3)), ("min", 1), ("logsumexp", 1), ("sum", (0, 1))],
)
def test_the_result_is_not_stored(hopper_path, choose, name, kind, axis):
    choose(lambda options: random.Random(kind).choice(options))
    shape, channels, taps, settings = LAYERS[name]
    conv, x, *arrays = layer(hopper_path, shape, channels, taps, transposed=name == "transposed")
    x = channels_last(x) if kind == "max" else x
    whole = conv(x, *arrays, **settings)
    post = ["mish", cf.Mul(torch.randn_like(whole)), cf.Reduce(kind, axis), "tanh"]
    settings = settings | {"post": post, "precision": "tf32" if kind == "max" else "float32"}
    plan = plan_of(partial(conv, x, *arrays, **settings), card_with("wgmma"))
    tiled = [each for each in kernels_of(plan) if each.name == "conv_tiled"]
    assert all(each.epilogue.shrinks.name != "nothing" for each in tiled)
    assert max(each.size for each in plan.allocations) < whole.nbytes / 2
    check(conv, x, *arrays, **settings)


@pytest.mark.parametrize(("kind", "axis"), [("sum", 2), ("max", 2), ("logsumexp", 1)])
def test_values_that_are_not_finite(tiled_path, kind, axis):
    conv, x, weight, _ = layer(tiled_path, (3, 1, 1100), 6, (1,))
    x[0, 0, 7], x[1, 0, 1099], x[2, 0, 0] = torch.inf, -torch.inf, torch.nan
    x, weight = x.expand(3, 8, 1100), weight.abs().expand(6, 8, 1)
    result = conv(x, weight, post=cf.Reduce(kind, axis), precision="float32")
    whole = torch.conv1d(x.double().cpu(), weight.double().cpu())
    expected = getattr(whole, "amax" if kind == "max" else kind)(axis)
    torch.testing.assert_close(
        result.cpu().double(), expected, rtol=1e-5, atol=1e-4, equal_nan=True
    )
