"""Pooling, upsampling and the steps that look along axes."""

from math import inf, nan

import dask.array as da
import numpy as np
import pytest
import torch
from gradient_oracle import check_gradients
from oracle import check

import cupy_fused as cf
from cupy_fused._large.streaming import cuts


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def assert_same(result, expected):
    expected = torch.tensor(expected, dtype=result.dtype)
    torch.testing.assert_close(result.cpu(), expected.reshape(result.shape), equal_nan=True)


# Each is here for the way through the kernels that it names.
FORWARD = {
    "packs along rows": ((2, 3, 9, 16), False, torch.float32, cf.MaxPool(3, 2, 1)),
    "packs of channels": ((2, 16, 9, 7), True, torch.bfloat16, ["silu", cf.MaxPool(3, 2, 1)]),
    "a loop over taps": (
        (1, 2, 7, 9, 11),
        False,
        torch.float32,
        cf.AvgPool(5, 3, 2, ceil_mode=True),
    ),
    "planes across warps": ((2, 24, 30, 31), True, torch.float16, cf.Reduce("mean", (2, 3))),
    "a line in parts": ((1, 1, 70_000), False, torch.float32, cf.Reduce("logsumexp", 2)),
    "softmax across warps": ((2, 70, 5, 8), False, torch.float32, [cf.Softmax(1), cf.Mul(3)]),
    "a softmax too long to hold": ((2, 9001), False, torch.float32, cf.Softmax(-1)),
    "norm over channels that lie together": ((2, 24, 5, 3), True, torch.float32, cf.RMSNorm(1)),
    "nearest": ((2, 3, 5, 6), False, torch.float32, cf.Upsample((3, 2))),
}


@pytest.mark.parametrize("name", FORWARD)
def test_result(path, name):
    shape, last, dtype, steps = FORWARD[name]
    x = path.random(*shape, dtype=dtype)
    check(cf.apply, channels_last(x) if last else x, steps, out=None)


BACKWARD = {
    "dilated maximum": cf.MaxPool((2, 3), (1, 2), 1, (1, 2), ceil_mode=True),
    "linear": cf.Upsample((1, 3), mode="linear"),
    "aligned corners": cf.Upsample((2, 1), mode="linear", align_corners=True),
    "minimum": cf.Reduce("min", 1),
}


@pytest.mark.parametrize("name", BACKWARD)
def test_gradient(path, name):
    x = path.random(2, 3, 7, 9)
    check(cf.apply, x, BACKWARD[name])
    check_gradients(cf.apply, x, BACKWARD[name])


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "step",
    [
        cf.MaxPool(3, 2, 1),
        cf.AvgPool((3, 2), 2, 1, ceil_mode=True, count_include_pad=False),
        cf.Upsample(2),
        cf.Upsample((2, 3), mode="linear"),
        *(cf.Reduce(kind, (0, -1)) for kind in ("mean", "logsumexp")),
        cf.Softmax((3, 1)),
        cf.LayerNorm(1),
        cf.LayerNorm((2, 3)),
    ],
    ids=repr,
)
def test_each_step_in_each_layout(public_path, step, last):
    x = public_path.random(3, 8, 10, 12)
    x = channels_last(x) if last else x
    check(cf.apply, x, step)
    first, second = (cf.apply(x, step) for _ in range(2))
    assert torch.equal(first, second)
    check_gradients(cf.apply, x, step)


def test_steps_around_a_convolution_see_the_new_shapes(public_path):
    random = public_path.random
    pre = [cf.AvgPool(2), cf.Add(random(5, 6)), cf.LayerNorm(1, random(4), random(4))]
    post = ["tanh", cf.Upsample(2), cf.GroupNorm(2), cf.Reduce("sum", 2), cf.Mul(random(8))]
    arguments = cf.conv2d, random(2, 4, 10, 12), random(6, 4, 3, 3), random(6)
    check(*arguments, pre=pre, post=post, precision="float32")
    check_gradients(*arguments, pre=pre, post=post, precision="float32")


def test_bias_before_a_norm_of_rows_gets_its_gradient(path):
    x, weight, bias = path.random(3, 2, 16), path.random(4, 2, 1), path.random(4)
    check_gradients(cf.conv1d, x, weight, bias, post=cf.RMSNorm(2), only=[bias])


def test_pooling_before_a_complex_weight(public_path):
    x = public_path.random(2, 3, 16, dtype=torch.float64).requires_grad_()
    weight = torch.randn(2, 3, 3, dtype=torch.complex128, device=x.device)
    own = cf.conv1d(x, weight, pre=cf.MaxPool(2))
    right = torch.conv1d(torch.max_pool1d(x, 2) + 0j, weight)
    torch.testing.assert_close(own, right)
    torch.testing.assert_close(*(torch.autograd.grad(y.abs().sum(), x) for y in (own, right)))


def test_residual_around_a_change_of_shape(path):
    x = path.random(2, 3, 6, 8)
    check_gradients(cf.apply, x, [cf.AvgPool(2), cf.Upsample(2), cf.Add(x)])


def test_pooling_in_place_reads_the_old_neighbours(path):
    x = path.random(1, 2, 40, 40)
    check(cf.apply, x, cf.AvgPool(3, 1, 1), out=x)


def test_unbatched_and_whole_reductions_lose_their_axes(public_path):
    x, weight = public_path.random(3, 8), public_path.random(5, 3, 3)
    assert cf.conv1d(x, weight, post=cf.Reduce("max", -1)).shape == (5,)
    assert cf.conv1d(x, weight, post=cf.Reduce("max", (1, 2))).shape == ()
    assert check(cf.apply, x, cf.Reduce("sum", (0, 1))).shape == ()


def test_reduction_of_nothing(path):
    steps = ["relu", cf.MaxPool(2), cf.Reduce("sum", 0), cf.Add(1)]
    assert_same(cf.apply(path.random(0, 3, 4), steps), [1.0] * 6)


@pytest.mark.parametrize(
    ("step", "values", "expected"),
    [
        (cf.MaxPool(2, padding=1, ceil_mode=True), range(1, 8), [1, 3, 5, 7]),
        (cf.AvgPool(2, padding=1, ceil_mode=True), range(1, 8), [0.5, 2.5, 4.5, 6.5]),
        (cf.AvgPool(3, 2, 1, ceil_mode=True), [6, 12, 18, 24], [6, 18, 12]),
        (
            cf.AvgPool(3, 2, 1, ceil_mode=True, count_include_pad=False),
            [6, 12, 18, 24],
            [9, 18, 24],
        ),
        (cf.MaxPool(2), [nan, 1, 2, nan, nan, nan, -inf, -inf], [nan, nan, nan, -inf]),
        (cf.MaxPool(2, padding=1), [-4, -3, -2, -1], [-4, -2, -1]),
    ],
    ids=repr,
)
def test_ends_of_pools(path, step, values, expected):
    assert_same(cf.apply(path.tensor([[list(values)]]), step), expected)


def test_infinities_along_an_axis(path):
    x = path.tensor([[-inf, -inf], [-inf, 3], [inf, 3], [500, 500], [nan, 1]])
    assert_same(cf.apply(x, cf.Reduce("logsumexp", 1)), [-inf, 3, inf, 500.69315, nan])
    assert_same(cf.apply(x, cf.Reduce("min", 1)), [-inf, -inf, 3, 500, nan])
    assert_same(cf.apply(x, cf.Softmax(1)), x.softmax(1).tolist())


@pytest.mark.parametrize(
    ("step", "expected"), [(cf.MaxPool(2), [0, 3, 0, 0]), (cf.Reduce("max", (2, 3)), [0, 1, 1, 1])]
)
def test_gradient_of_equal_maxima(path, step, expected):
    x = path.tensor([[[[1, 5], [5, 5]]]]).requires_grad_()
    assert_same(torch.autograd.grad(3 * cf.apply(x, step).sum(), x)[0], expected)


@pytest.mark.parametrize(
    ("pre", "post"),
    [
        ([], [cf.Softmax(1), cf.Reduce("min", 1), cf.Mul(np.arange(13.0))]),
        ([cf.Reduce("mean", 2, keepdims=True)], [cf.GroupNorm(2), cf.Reduce("max", 0)]),
        ([cf.Upsample((1, 2))], [cf.MaxPool((1, 3)), cf.Reduce("sum", 2), cf.InstanceNorm()]),
        ([cf.Upsample(2, mode="linear")], [cf.GroupNorm(2), cf.AvgPool(3, 2, 1, ceil_mode=True)]),
        ([cf.LayerNorm(1)], [cf.AvgPool(2), cf.Reduce("logsumexp", (0, 1, 2, 3))]),
    ],
    ids=repr,
)
def test_pieces_agree_with_the_whole(public_path, monkeypatch, pre, post):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(3, 4, 20, 13)), rng.normal(size=(6, 4, 3, 3))

    def call(x):
        return cf.conv2d(x, weight, padding=1, pre=pre, post=post)

    whole, lazy = call(x), call(da.from_array(x, chunks=(2, 2, 7, 5)))
    assert lazy.shape == whole.shape
    np.testing.assert_allclose(lazy.compute(scheduler="sync"), whole, rtol=1e-10, atol=1e-12)
    for name in ("PIECE_BYTES", "NUMPY_PIECE_ELEMENTS"):
        for limit in (name, f"LARGEST_{name}"):
            monkeypatch.setattr(cuts, limit, 8000 if "BYTES" in name else 1000)
    np.testing.assert_allclose(call(x), whole, rtol=1e-10, atol=1e-12)


def test_pooled_chunks_stay_apart():
    x, weight = da.zeros((1, 1, 64, 64), chunks=16), np.ones((2, 1, 3, 3))
    y = cf.conv2d(x, weight, padding=1, pre=cf.Upsample(2), post=cf.MaxPool(3, 4, 1))
    assert y.chunks == ((1,), (2,), (8,) * 4, (8,) * 4)


def test_a_cropped_piece_is_upsampled_by_the_kernel(kernel_path):
    x, steps = np.random.default_rng(0).normal(size=(1, 2, 8)), cf.Upsample(2, mode="linear")
    lazy = cf.apply(da.from_array(x, chunks=(1, 2, 4)), steps).compute(scheduler="sync")
    expected = torch.nn.functional.interpolate(torch.tensor(x), scale_factor=2, mode="linear")
    np.testing.assert_allclose(lazy, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (cf.MaxPool(0), ValueError, "kernel_size must be at least 1"),
        (cf.MaxPool(9), ValueError, "kernel_size spans"),
        (cf.AvgPool(3, padding=2), ValueError, "padding may be at most half"),
        (cf.AvgPool((2, 2, 2)), ValueError, "each of the 2 spatial axes"),
        (cf.Upsample(2.5), TypeError, "scale_factor must be an int"),
        (cf.Upsample(2, mode="cubic"), ValueError, "mode must be one of"),
        (cf.Upsample(2, align_corners=True), ValueError, "needs mode='linear'"),
        (cf.Reduce("prod", 1), ValueError, "kind must be one of"),
        (cf.Reduce("sum", (1, -3)), ValueError, "each once"),
        (cf.Reduce("sum", 2), ValueError, "keepdims=True"),
        (cf.Softmax(4), ValueError, "axis=4"),
        (cf.LayerNorm(1, np.ones(4)), ValueError, r"weight must have shape \(3,\)"),
    ],
    ids=repr,
)
def test_bad_settings_are_named(step, error, message):
    with pytest.raises(error, match=message):
        cf.conv2d(np.ones((2, 3, 8, 8)), np.ones((1, 3, 1, 1)), pre=step)


def test_explain_shows_each_pass_with_its_steps():
    steps = ["relu", cf.MaxPool(2), "tanh", cf.Reduce("mean", (2, 3))]
    text = str(cf.explain(cf.apply, np.ones((2, 3, 8, 8), "float32"), steps, card="H100"))
    assert "max pool" in text and "mean" in text and text.count("shapes_") == 2
