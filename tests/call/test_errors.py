"""Bad input is refused by name, before anything is written."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import cupy_fused as cf


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


X, W = ones(2, 4, 6, 6), ones(4, 4, 3, 3)

CONVOLUTION = [
    (ValueError, r"x\[None, None\]", {"x": ones(6, 6)}),
    (ValueError, r"3 channels.*needs 4.*moveaxis", {"x": ones(2, 3, 6, 4)}),
    (ValueError, "only its batch and channels may be empty", {"x": ones(2, 4, 0, 6)}),
    (TypeError, "'relu', which takes no complex", {"x": X.astype("complex64"), "post": "relu"}),
    (TypeError, "x must be a CuPy.*got list", {"x": X.tolist()}),
    (TypeError, "masked", {"x": np.ma.array(X)}),
    (TypeError, "weight has type str", {"weight": W.astype(str)}),
    (ValueError, r"weight\[None, None\]", {"weight": ones(3, 3)}),
    (ValueError, "at least one tap", {"weight": ones(4, 4, 0, 3)}),
    (ValueError, r"spans \(9, 9\).*padded size \(8, 8\)", {"dilation": 4}),
    (ValueError, r"bias must have shape \(4,\)", {"bias": ones(5)}),
    (ValueError, "groups=3 must divide", {"groups": 3}),
    (ValueError, "stride must be at least 1", {"stride": (1, 0)}),
    (ValueError, "stride may be at most", {"stride": 2**40}),
    (ValueError, "padding may be at most", {"padding": 2**64}),
    (ValueError, "dilation may be at most", {"dilation": 2**64, "weight": ones(4, 4, 1, 1)}),
    (ValueError, "dilation times the filter size may be at most", {"dilation": 2**30}),
    (ValueError, "Mul's value is too large", {"post": cf.Mul(10**400)}),
    (TypeError, "stride must be an int", {"stride": 1.0}),
    (ValueError, "dilation must be an int or have one entry", {"dilation": (1, 1, 1)}),
    (ValueError, "padding must be at least 0", {"padding": -1}),
    (ValueError, r"\(before, after\)", {"padding": ((1, 2, 3), 1)}),
    (ValueError, "'valid' or 'same'", {"padding": "full"}),
    (ValueError, "needs stride 1", {"padding": "same", "stride": 2}),
    (ValueError, "SciPy", {"padding_mode": "mirror"}),
    (ValueError, "precision must be", {"precision": "high"}),
    (ValueError, "unknown step 'rleu'.*'relu'.*'hardswish'", {"post": "rleu"}),
    (TypeError, "post takes steps.*float", {"post": 0.5}),
    (ValueError, "does not broadcast.*axis=1", {"post": cf.Mul(ones(4))}),
    (ValueError, "does not broadcast", {"post": cf.Add(ones(1, *X.shape))}),
    (ValueError, "axis=4", {"post": cf.Add(ones(4), axis=4)}),
    (ValueError, r"must have shape \(6,\)", {"post": cf.Add(ones(4), axis=2)}),
    (ValueError, "1-D array when axis", {"post": cf.Add(1, axis=1)}),
    (TypeError, "type complex64", {"post": cf.Mul(1j)}),
    (ValueError, "num_groups=3 must divide", {"post": cf.GroupNorm(3)}),
    (ValueError, "eps must be a number", {"post": cf.InstanceNorm(eps=float("nan"))}),
    (ValueError, "needs training=True", {"post": cf.BatchNorm(None, None)}),
    (ValueError, "both be arrays", {"post": cf.BatchNorm(ones(4), None, training=True)}),
    (ValueError, "out must have the result's shape", {"out": ones(2, 4, 6, 5)}),
    (TypeError, "out must have the result's type", {"out": X.astype("float64")}),
    (ValueError, "out overlaps x", {"out": X}),
    (ValueError, "out overlaps x", {"out": X, "post": cf.Add(X)}),
    (ValueError, "read-only", {"out": np.broadcast_to(np.float32(0), X.shape)}),
    (ValueError, "share memory", {"out": as_strided(X.copy(), strides=(576, 144, 20, 4))}),
]


@pytest.mark.parametrize(("error", "message", "changes"), CONVOLUTION)
def test_convolution_leaves_everything_untouched(public_path, error, message, changes):
    mean, variance, out = ones(4) * 7, ones(4) * 7, X * 7
    pre = () if "x" in changes else cf.BatchNorm(mean, variance, training=True)
    arguments = {"x": X, "weight": W, "padding": 1, "pre": pre, "out": out} | changes
    with pytest.raises(error, match=message):
        cf.conv2d(arguments.pop("x"), **arguments)
    assert (mean == 7).all() and (variance == 7).all() and (out == 7).all() and (X == 1).all()


SHARED = ones(8)
OTHERS = [
    (ValueError, r"pass \(\(2, 0\),\)", lambda: cf.conv1d(X[..., 0], W[..., 0], padding=(2, 0))),
    (
        ValueError,
        "output_padding must be less",
        lambda: cf.conv_transpose2d(X, W, output_padding=1),
    ),
    (ValueError, "crops the whole result", lambda: cf.conv_transpose2d(X, W, padding=4)),
    (ValueError, "must be numbers", lambda: cf.conv_transpose2d(X, W, padding="same")),
    (ValueError, "normalized_shape must be the last", lambda: cf.layer_norm(X, (4, 6))),
    (ValueError, "normalized_shape must be the last", lambda: cf.rms_norm(X, ())),
    (TypeError, "normalized_shape must be an int", lambda: cf.layer_norm(X, 6.0)),
    (ValueError, r"weight must have shape \(6, 6\)", lambda: cf.layer_norm(X, (6, 6), ones(6))),
    (ValueError, r"x\[None\]", lambda: cf.group_norm(ones(4), 2)),
    (
        ValueError,
        "more than one value",
        lambda: cf.batch_norm(ones(1, 4), None, None, training=True),
    ),
    (ValueError, "more than one value", lambda: cf.instance_norm(ones(3, 4, 1))),
    (TypeError, "momentum", lambda: cf.batch_norm(X, *ones(2, 4), training=True, momentum=None)),
    (
        TypeError,
        "training must be True or False",
        lambda: cf.batch_norm(X, *ones(2, 4), training="no"),
    ),
    (ValueError, "immutable", lambda: cf.batch_norm(X, jnp.ones(4), ones(4), training=True)),
    (TypeError, "float type", lambda: cf.instance_norm(X, *ones(2, 4, dtype=int))),
    (ValueError, "same array", lambda: cf.instance_norm(X, SHARED[:4], SHARED[:4])),
    (
        ValueError,
        "updated in place, but overlaps",
        lambda: cf.instance_norm(X, SHARED[:4], SHARED[3:7]),
    ),
    (ValueError, "out overlaps x", lambda: cf.layer_norm(SHARED[:4], 4, out=SHARED[1:5])),
    (ValueError, "out overlaps weight", lambda: cf.layer_norm(ones(8), 8, SHARED, out=SHARED)),
    (
        ValueError,
        "out overlaps pre",
        lambda: cf.rms_norm(ones(8), 8, pre=cf.Add(SHARED), out=SHARED),
    ),
    (ValueError, "min, max or both", cf.Clamp),
    (TypeError, "negative_slope", lambda: cf.LeakyReLU("0.1")),
]


@pytest.mark.parametrize(("error", "message", "call"), OTHERS)
def test_other_refusals(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_misspelt_device_setting(monkeypatch):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cuda")
    with pytest.raises(ValueError, match="'cpu', 'gpu' or unset"):
        cf.layer_norm(X, 6)
