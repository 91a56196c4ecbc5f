"""Sums of a gradient that the convolution which makes it takes on its way."""

import emulator
import pytest
from gradient_oracle import check_gradients
from layers import affine, batch_norm, channels_last, layer
from planning import kernels_of

import cupy_fused as cf


@pytest.fixture
def summing(monkeypatch):
    """Tells whether that family alone has summed. On a card only the values are checked."""
    names, plan = set(), emulator.plan

    def noting(*arguments):
        made = plan(*arguments)
        names.update(each.name for each in kernels_of(made) if getattr(each, "sums", False))
        return made

    monkeypatch.setattr(emulator, "plan", noting)
    return lambda path, name: path.place == "gpu" or names == {name}


def norm_of(path, kind, channels):
    if kind == "batch":
        return batch_norm(path, channels, training=True)
    return cf.GroupNorm(2, *affine(path, channels))


@pytest.mark.parametrize("kind", ["batch", "group"])
@pytest.mark.parametrize("shape", [(3, 42, 301), (5, 42, 7, 9)])
def test_a_norms_sums_with_the_channels_first(kernel_path, summing, kind, shape):
    conv, x, weight, _ = layer(kernel_path, shape, 40, (3,) * len(shape[2:]))
    pre = [norm_of(kernel_path, kind, 42), "tanh"]
    check_gradients(conv, x, weight, padding=1, pre=pre, precision="float32")
    assert summing(kernel_path, "conv_tiled")


@pytest.mark.parametrize(("kind", "stride"), [("batch", 1), ("group", 2)])
def test_a_norms_sums_before_a_depthwise_layer(sliding_path, summing, kind, stride):
    conv, x, weight, _ = layer(sliding_path, (3, 64, 13, 10), 64, (3, 3), groups=64)
    pre = [norm_of(sliding_path, kind, 64), "tanh"]
    settings = {"groups": 64, "pre": pre, "lay_out": channels_last}
    check_gradients(conv, channels_last(x), weight, None, stride, 1, **settings)
    assert summing(sliding_path, "conv_rolling")


def test_a_bias_where_the_result_is_computed_again(kernel_path, summing):
    conv, x, weight, bias = layer(kernel_path, (4, 8, 40, 43), 62, (3, 3))
    check_gradients(conv, x, weight, bias, post="tanh", precision="tf32")
    assert summing(kernel_path, "conv_tiled")
