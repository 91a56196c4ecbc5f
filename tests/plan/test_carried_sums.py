"""Sums of a gradient that the convolution which makes it takes on its way."""

import emulator
import pytest
import torch
from gradient_oracle import check_gradients
from layers import affine, batch_norm, channels_last, layer
from planning import kernels_of, only_sums

import cupy_fused as cf
from cupy_fused._plan.backward import keeping


@pytest.fixture
def planned(monkeypatch):
    """The kernels that the emulator has been given."""
    kernels, plan = [], emulator.plan

    def noting(*arguments):
        made = plan(*arguments)
        kernels.extend(kernels_of(made))
        return made

    monkeypatch.setattr(emulator, "plan", noting)
    return kernels


@pytest.fixture
def has_summed(planned):
    """Tells whether a kernel of that name has summed, and no pass was left that only sums. On a
    card only the values are checked."""

    def has_summed(path, name="conv_tiled"):
        carries = any(each.name == name and each.sums for each in planned)
        return path.place == "gpu" or (carries and not any(map(only_sums, planned)))

    return has_summed


def norm_of(path, kind, channels):
    if kind == "batch":
        return batch_norm(path, channels, training=True)
    return cf.GroupNorm(2, *affine(path, channels))


@pytest.mark.parametrize("kind", ["batch", "group"])
@pytest.mark.parametrize("shape", [(3, 42, 301), (5, 42, 7, 9)])
def test_a_norms_sums_with_the_channels_first(kernel_path, has_summed, kind, shape):
    conv, x, weight, _ = layer(kernel_path, shape, 40, (3,) * len(shape[2:]))
    pre = [norm_of(kernel_path, kind, 42), "tanh"]
    check_gradients(conv, x, weight, padding=1, pre=pre, precision="float32")
    assert has_summed(kernel_path)


def test_a_bias_where_the_result_is_computed_again(kernel_path, has_summed):
    conv, x, weight, bias = layer(kernel_path, (4, 8, 40, 43), 62, (3, 3))
    check_gradients(conv, x, weight, bias, post="tanh", precision="tf32")
    assert has_summed(kernel_path)


def check_norm_before(path, last, channels, taps, dtype=torch.float32, **settings):
    shape, groups = (3, channels, 17, 22), settings.get("groups", 1)
    conv, x, weight, _ = layer(path, shape, 32, (taps, taps), groups, dtype=dtype)
    pre = [norm_of(path, "group" if "stride" in settings else "batch", channels), "tanh"]
    lay_out = channels_last if last else torch.clone
    precision = "float32" if dtype == torch.float32 else None
    check_gradients(
        conv, lay_out(x), weight, **settings, pre=pre, lay_out=lay_out, precision=precision
    )


@pytest.mark.parametrize(
    ("kernel", "last", "channels", "taps", "settings"),
    [
        ("conv_tiled", False, 24, 3, {"stride": 2, "padding": 1}),  # In bundles of two.
        ("conv_tiled", False, 22, 3, {"stride": 3}),
        ("conv_tiled", True, 22, 3, {"stride": 2, "padding": 1}),  # In patches.
        ("conv_tiled", True, 32, 3, {"stride": 2, "padding": 1, "dtype": torch.float16}),
        ("conv_tiled", True, 32, 4, {"stride": 4}),
        ("conv_direct", True, 32, 1, {"stride": 2}),
        ("conv_direct", False, 6, 3, {"dtype": torch.float64}),
        ("grad_gather", False, 24, 3, {"padding": 1, "padding_mode": "reflect"}),
        ("grad_gather", True, 24, 3, {"padding": 1, "padding_mode": "circular"}),
    ],
)
def test_a_norms_sums_on_each_way_out(
    kernel_path, has_summed, kernel, last, channels, taps, settings
):
    check_norm_before(kernel_path, last, channels, taps, **settings)
    assert has_summed(kernel_path, kernel)


@pytest.mark.parametrize(("kernel", "last"), [("conv_rolling", True), ("conv_sliding", False)])
@pytest.mark.parametrize("settings", [{"padding": 1}, {"stride": 2}], ids=["plain", "strided"])
def test_a_norms_sums_before_a_depthwise_layer(sliding_path, has_summed, kernel, last, settings):
    check_norm_before(sliding_path, last, 32, 3, groups=32, **settings)
    assert has_summed(sliding_path, kernel)


@pytest.mark.parametrize("lay_out", [torch.clone, channels_last])
def test_a_norm_after_a_result_that_is_computed_again(kernel_path, has_summed, lay_out):
    """Its table is saved, also by a kernel that holds the sample, so nothing is measured again."""
    conv, x, weight, bias = layer(kernel_path, (3, 8, 19, 23), 40, (3, 3))
    post = [norm_of(kernel_path, "group", 40), "silu"]
    check_gradients(conv, lay_out(x), weight, bias, post=post, lay_out=lay_out, precision="float32")
    assert has_summed(kernel_path)


def test_a_norms_sums_come_before_those_of_a_later_factor(kernel_path, has_summed):
    conv, x, weight, _ = layer(kernel_path, (3, 24, 9, 11), 16, (3, 3))
    pre = [
        norm_of(kernel_path, "batch", 24),
        "tanh",
        cf.Mul(kernel_path.random(24), axis=1),
        "silu",
    ]
    check_gradients(conv, x, weight, pre=pre, precision="float32")
    assert has_summed(kernel_path)


def test_a_norms_sums_before_two_residuals(kernel_path, has_summed):
    conv, x, weight, _ = layer(kernel_path, (3, 24, 9, 11), 16, (3, 3))
    first, second = (cf.Add(torch.randn_like(x)) for _ in range(2))
    pre = [norm_of(kernel_path, "batch", 24), first, "tanh", second, "silu"]
    check_gradients(conv, x, weight, pre=pre, precision="float32")
    assert has_summed(kernel_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("between", ["activation", "term for each sample", "residual"])
def test_a_kept_result_is_measured_after_its_steps(
    kernel_conv_path, patch_planner, planned, between, dtype
):
    path, is_half = kernel_conv_path, dtype == torch.bfloat16
    patch_planner(keeping, "_PASSES_BEFORE_STEPS", 0)
    groups, lay_out = 16 if path.core == "sliding" else 1, channels_last if is_half else torch.clone
    conv, x, weight, bias = layer(path, (3, 16, 9, 21), 16, (3, 3), groups, dtype=dtype)
    step = {
        "activation": "gelu",
        "term for each sample": cf.Add(path.random(3, 16, 1, 1, dtype=dtype)),
        "residual": cf.Add(lay_out(torch.randn_like(x))),
    }[between]
    post = [step, norm_of(path, "batch" if is_half else "group", 16)]
    settings = {"padding": 1, "groups": groups, "precision": None if is_half else "float32"}
    check_gradients(conv, lay_out(x), weight, bias, **settings, post=post, lay_out=lay_out)
    if path.place == "emulated":
        assert any(each.aside.nodes for each in planned if hasattr(each, "aside"))
        assert all(each.name != "norm_statistics" for each in planned)


def test_steps_on_a_half_type_result_are_measured_as_they_are_computed_again(kernel_path):
    """A small spread about a large mean shows the rounding of the forward pass's value."""
    conv, x, weight, bias = layer(kernel_path, (2, 8, 9, 11), 24, (1, 1), dtype=torch.float16)
    factor, term = torch.full_like(bias, 0.02), torch.full_like(bias, 4)
    post = [cf.Mul(factor, axis=1), cf.Add(term, axis=1), cf.InstanceNorm()]
    check_gradients(conv, x, weight, bias, post=post, only=[x, bias])
