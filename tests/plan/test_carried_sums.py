"""Sums of a gradient that the convolution which makes it takes on its way."""

import emulator
import pytest
from gradient_oracle import check_gradients
from layers import affine, batch_norm, layer
from planning import kernels_of

import cupy_fused as cf


@pytest.fixture
def has_summed(kernel_path, monkeypatch):
    """Tells whether a convolution has summed. On a card only the values are checked."""
    kernels, plan = [], emulator.plan

    def noting(*arguments):
        made = plan(*arguments)
        kernels.extend(kernels_of(made))
        return made

    monkeypatch.setattr(emulator, "plan", noting)
    return lambda: kernel_path.place == "gpu" or any(getattr(a, "sums", False) for a in kernels)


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
    assert has_summed()


def test_a_bias_where_the_result_is_computed_again(kernel_path, has_summed):
    conv, x, weight, bias = layer(kernel_path, (4, 8, 40, 43), 62, (3, 3))
    check_gradients(conv, x, weight, bias, post="tanh", precision="tf32")
    assert has_summed()
