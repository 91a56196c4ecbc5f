"""Complex convolution, and the adjoint of any convolution."""

import numpy as np
import pytest
import torch
from layers import channels_last
from oracle import BOUNDS, convolve

import cupy_fused as cf
from cupy_fused._large.streaming import cuts

C64, C128, F32 = torch.complex64, torch.complex128, torch.float32
MODES = ("zeros", "reflect", "replicate", "circular", "symmetric")
PLAIN = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "output_padding": 0}


def random(path, *shape, dtype=C64):
    return torch.randn(shape, dtype=dtype).to(path.device)


def widened(tensor):
    wide = tensor.detach().cpu().to(C128 if tensor.is_complex() else torch.float64)
    return wide.resolve_conj().clone().requires_grad_()


def reference(name, x, weight, bias=None, **settings):
    dtype = torch.promote_types(x.dtype, weight.dtype)
    given = PLAIN | {"padding_mode": "zeros"} | settings
    result = convolve(name, given, x.to(dtype), weight.to(dtype), None)
    return result if bias is None else result + bias.reshape(-1, *[1] * (weight.ndim - 2))


def assert_close(own, right, dtype):
    bound = BOUNDS["float64" if dtype in (C128, torch.float64) else "float32"]
    assert (own.shape, own.dtype) == (right.shape, dtype)
    scale = right.abs() + right.abs().square().mean().sqrt()
    assert ((own.detach().cpu() - right).abs() <= bound * scale).all()


def check(ours, theirs, *arrays, dtype=C64):
    """The result, and the gradient of every array."""
    copies = [widened(each) for each in arrays]
    result, expected = ours(*(each.requires_grad_() for each in arrays)), theirs(*copies)
    assert_close(result, expected, dtype)
    upstream = torch.randn(result.shape, dtype=dtype).conj()
    found = torch.autograd.grad(result, arrays, upstream.to(result.device))
    wanted = torch.autograd.grad(expected, copies, upstream.to(expected.dtype))
    for array, own, right in zip(arrays, found, wanted, strict=True):
        assert_close(own, right, array.dtype)
    return result


def check_layer(name, *arrays, dtype=C64, **settings):
    return check(
        lambda *given: getattr(cf, name)(*given, precision="float32", **settings),
        lambda *given: reference(name, *given, **settings),
        *arrays,
        dtype=dtype,
    )


def test_steps_around_a_convolution(path):
    def ours(x, w, b, scale, gate):
        pre = [cf.Mul(scale, axis=1), cf.Add(2 - 1j)]
        post = [cf.Mul(0.5j), cf.Mul(gate), cf.Mul(3), cf.Add(x)]
        return cf.conv1d(x, w, b, padding=1, groups=2, pre=pre, post=post, precision="float32")

    def theirs(x, w, b, scale, gate):
        value = reference("conv1d", x * scale[:, None] + (2 - 1j), w, b, padding=1, groups=2)
        return value * 0.5j * gate * 3 + x

    x, w, b, scale = (random(path, *shape) for shape in [(2, 4, 9), (4, 2, 3), (4,), (4,)])
    check(ours, theirs, x, w.conj(), b, scale, random(path, 2, 4, 9, dtype=F32))


def test_parts_that_are_channels_already_are_not_copied(path):
    x, w, b = channels_last(random(path, 2, 3, 5, 6)), random(path, 2, 3, 2, 3), random(path, 2)
    result = check_layer("conv2d", x, w, b)
    assert result.is_contiguous(memory_format=torch.channels_last)
    plan = cf.explain(cf.conv2d, x.detach(), w.detach(), b.detach(), card="H100")
    assert str(plan).count("steps_complex") == 2  # The weight's two columns.


@pytest.mark.parametrize("real", ["x", "weight", "x and weight"])
def test_real_arrays_are_promoted(public_path, real):
    x = random(public_path, 2, 4, 5, dtype=F32 if "x" in real else C64)
    w = random(public_path, 4, 3, 3, dtype=F32 if "weight" in real else C64)
    check_layer("conv_transpose1d", x, w, random(public_path, 6), stride=2, groups=2)


def test_any_step_may_come_before_the_value_is_complex(path):
    x, w = random(path, 2, 3, 9, dtype=F32), random(path, 3, 2, 1)
    scale = random(path, 9, dtype=F32)
    check(
        lambda x, w, a: cf.conv_transpose1d(x, w, pre=[cf.Mul(a), "tanh"], precision="float32"),
        lambda x, w, a: reference("conv_transpose1d", torch.tanh(x * a), w),
        *(x, w, scale),
    )


def test_without_channels_only_the_bias_is_left(path):
    x, w, b = random(path, 2, 0, 3, dtype=F32), random(path, 2, 0, 1), random(path, 2)
    result = cf.conv1d(x, w, b, pre="relu")
    assert torch.equal(result, b[:, None].expand(2, 2, 3))


def test_double_precision(public_path):
    x, w = random(public_path, 1, 2, 4, 5, 6, dtype=C128), random(public_path, 3, 2, 2, 3, 1)
    check_layer("conv3d", x, w, dtype=C128, padding=1, padding_mode="reflect", stride=(1, 2, 1))


def test_out_may_be_the_residual(public_path):
    x, w = random(public_path, 2, 4, 9), random(public_path, 4, 4, 3)
    out = random(public_path, 2, 4, 14)[..., ::2]
    expected = reference("conv1d", widened(x), widened(w)) + out.cpu()
    assert cf.conv1d(x, w, post=cf.Add(out), out=out, precision="float32") is out
    assert_close(out, expected, C64)


def test_a_repeated_call_notices_a_lazy_conjugate_and_a_new_number(public_path):
    x, w = random(public_path, 1, 1, 5), public_path.full((1, 1, 1), 1, C64)
    for given, number in [(x, 1j), (x.conj(), 1j), (x, np.complex64(2j))]:
        result = cf.conv1d(given, w, post=cf.Mul(number), precision="float32")
        assert_close(result, widened(given) * complex(number), C64)


def test_a_complex_call_compiles(public_path):
    def call(x, w):
        y = cf.conv1d(x, w.conj(), post=cf.Mul(1 + 2j), precision="float32")
        return cf.grad.conv1d_input(x.shape, w, y, precision="float32")

    def theirs(x, w):
        return reference("conv_transpose1d", reference("conv1d", x, w.conj()) * (1 + 2j), w.conj())

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    check(compiled, theirs, random(public_path, 2, 4, 9), random(public_path, 4, 4, 3))


X, W = np.ones((1, 2, 4), "complex64"), np.ones((2, 2, 1), "float32")


@pytest.mark.parametrize(
    "call",
    [
        lambda: cf.conv1d(X, W, post="relu"),
        lambda: cf.conv1d(X, W, pre=np.sin),
        lambda: cf.conv1d(X.real, W, post=[cf.Mul(1j), cf.InstanceNorm()]),
        lambda: cf.conv1d(X.real, W, post=lambda y: y * X),
        lambda: cf.conv1d(X.real, W, post=cf.GroupNorm(1, X[0, :, 0])),
        lambda: cf.conv1d(X, W, out=X.real.copy()),
        lambda: cf.layer_norm(X, 4),
        lambda: cf.layer_norm(X.real, 4, post=cf.Add(X)),
    ],
)
def test_other_steps_and_norms_refuse(call):
    with pytest.raises(TypeError, match="complex"):
        call()


def check_adjoint(shape, w, dtype, **settings):
    name = f"conv{w.ndim - 2}d"

    def theirs(upstream, w):
        x = torch.zeros(shape, dtype=upstream.dtype, requires_grad=True)
        result = reference(name, x, w, **settings)
        return torch.autograd.grad(result, x, upstream, create_graph=True)[0]

    def ours(upstream, w):
        return getattr(cf.grad, f"{name}_input")(
            shape, w, upstream, precision="float32", **settings
        )

    size = reference(name, torch.zeros(shape), widened(w), **settings).shape
    check(ours, theirs, torch.randn(size, dtype=dtype).to(w.device), w, dtype=dtype)


@pytest.mark.parametrize("mode", MODES)
def test_adjoint_of_every_border(public_path, mode):
    w = random(public_path, 4, 3, 3, 2, dtype=F32)
    settings = {"stride": (2, 1), "padding": ((1, 0), (7, 2)), "dilation": (1, 2), "groups": 2}
    check_adjoint((2, 6, 7, 4), w, F32, padding_mode=mode, **settings)


def test_adjoint_conjugates(path):
    check_adjoint(
        (2, 4, 9), random(path, 4, 2, 3), C64, padding=1, groups=2, padding_mode="reflect"
    )


def test_weight_gradient(public_path):
    x, upstream = random(public_path, 2, 4, 9), random(public_path, 2, 4, 9)
    w = widened(torch.zeros(4, 2, 3, dtype=C64))
    reference("conv1d", widened(x), w, padding=1, groups=2).backward(upstream.cpu().to(C128))
    found = cf.grad.conv1d_weight(x, w.shape, upstream, padding=1, groups=2, precision="float32")
    assert_close(found, w.grad, C64)


@pytest.mark.parametrize(
    ("size", "message"),
    [((1, 2, 5), r"grad_output must have shape \(1, 2, 5\)"), ((2, 4), "must both have")],
)
def test_adjoint_refuses_a_wrong_size(size, message):
    with pytest.raises(ValueError, match=message):
        cf.grad.conv1d_input(size, W, X)


@pytest.mark.parametrize("mode", ["zeros", "circular"])
def test_in_pieces(public_path, monkeypatch, mode):
    da = pytest.importorskip("dask.array")
    x, w = torch.randn(3, 4, 90, dtype=C64).numpy(), torch.randn(4, 2, 3, dtype=C64).numpy()
    settings = {"padding": 1, "groups": 2, "padding_mode": mode}
    calls = (
        lambda x: cf.conv1d(x, w, post=[cf.Mul(1j), cf.Add(x)], **settings),
        lambda x: cf.grad.conv1d_input((3, 4, 180), w, x, stride=2, **settings),
    )
    wholes = [torch.from_numpy(call(x)) for call in calls]
    monkeypatch.setattr(cuts, "PIECE_BYTES", 2000)
    monkeypatch.setattr(cuts, "NUMPY_PIECE_ELEMENTS", 250)
    for call, whole in zip(calls, wholes, strict=True):
        assert_close(torch.from_numpy(call(x)), whole, C64)
        assert_close(torch.from_numpy(call(da.from_array(x, (2, 1, 40))).compute()), whole, C64)
