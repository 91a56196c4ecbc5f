"""The filters under autograd and PyTorch's tracers."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import cupy_fused as cf
from cupy_fused import ndimage, signal
from cupy_fused.torch import fuse

F64, C128 = torch.float64, torch.complex128
BORDERS = ("reflect", "constant", "nearest", "mirror", "wrap")
EXTENSIONS = ("constant", "edge", "wrap", "symmetric", "reflect")
EXTRAPOLATIONS = ("smooth", "line", "antisymmetric", "antireflect")


def check(path, function, *shapes, dtype=F64):
    """Against differences of the function itself. It also runs each backward pass twice."""
    dtypes = dtype if isinstance(dtype, tuple) else (dtype,) * len(shapes)
    arrays = [
        torch.randn(shape, dtype=kind).to(path.device).requires_grad_()
        for shape, kind in zip(shapes, dtypes, strict=True)
    ]
    assert torch.autograd.gradcheck(function, arrays, atol=1e-8, rtol=1e-6, fast_mode=True)


@pytest.mark.parametrize("mode", BORDERS)
def test_explicit_weights(public_path, mode):
    def correlate(x, w):
        return ndimage.correlate(x, w, mode=mode, cval=2.0, origin=(-1, 2), axes=(0, 2))

    check(public_path, correlate, (6, 2, 3), (3, 16))


@pytest.mark.parametrize("mode", BORDERS)
def test_separable(public_path, mode):
    def gaussian(x):
        return ndimage.gaussian_filter(x, (0.6, 2), order=(0, 1), mode=mode, cval=2.0)

    check(public_path, gaussian, (7, 3))


@pytest.mark.parametrize("mode", EXTENSIONS + EXTRAPOLATIONS)
def test_upfirdn(public_path, mode):
    check(public_path, lambda x, h: signal.upfirdn(h, x, 4, 6, 0, mode, 2.0), (3, 2), (45,))


CALLS = {
    "one element": (lambda x, w: ndimage.convolve1d(x, w, 0, mode="mirror"), (1, 3), (4,)),
    "no axes": (signal.convolve, (), ()),
    "four axes": (ndimage.convolve, (3, 2, 3, 4), (2, 2, 2, 3)),
    "shifted mean": (lambda x: ndimage.uniform_filter(x, (4, 3), origin=(1, 0)), (5, 6)),
    "terms": (lambda x: ndimage.laplace(x, mode=("nearest", "wrap")), (4, 5)),
    "terms without folding": (ndimage.laplace, (4, 5)),
    "magnitude": (lambda x: ndimage.gaussian_gradient_magnitude(x, 0.7), (4, 5)),
    "swapped": (lambda x, w: signal.correlate(x, w, "valid"), (2, 3), (4, 7)),
    "planar": (lambda x, w: signal.convolve2d(x, w, "full", "symm"), (3, 4), (4, 2)),
    "paired": (lambda x, w: signal.fftconvolve(x, w, axes=1), (1, 5, 2, 3), (3, 4, 2, 1)),
    "transformed": (lambda x, w: signal.fftconvolve(x, w, "same", axes=1), (2, 350), (1, 300)),
    "window": (lambda x, h: signal.resample_poly(x, 3, 2, 1, h, "mean"), (2, 7), (8,)),
    "designed": (lambda x: signal.resample_poly(x, 2, 3, padtype="line"), (9,)),
    "other weights": (lambda x: ndimage.correlate1d(x, np.arange(4)[::-1]), (2, 5)),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_kind(public_path, name):
    check(public_path, *CALLS[name])


@pytest.mark.parametrize("dtypes", [(C128, C128), (F64, C128), (C128, F64)])
def test_complex(public_path, dtypes):
    check(public_path, ndimage.correlate, (4, 5), (2, 3), dtype=dtypes)
    check(public_path, lambda x, h: signal.upfirdn(h, x, 2, 3), (7,), (5,), dtype=dtypes)
    check(public_path, signal.correlate, (300,), (290,), dtype=dtypes)


def test_steps(public_path):
    def call(x, w, a, b):
        post = [lambda y: torch.tanh(y * b), cf.Add(x)]
        return ndimage.correlate1d(x, w, pre=[cf.Mul(a), "silu"], post=post)

    check(public_path, call, (3, 5), (3,), (3, 1), (3, 5))


def test_on_the_kernels(kernel_path):
    check(kernel_path, lambda x, w: ndimage.convolve1d(x, w, mode="mirror"), (3, 5), (4,))


def test_a_flat_image_has_no_slope_of_its_magnitude(public_path):
    x = public_path.full((4, 5), 0, F64).requires_grad_()
    ndimage.gaussian_gradient_magnitude(x, 0.7).sum().backward()
    assert not x.grad.any()


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-5), (torch.float16, 3e-3)])
def test_lower_precision(public_path, dtype, bound):
    x, w, upstream = (public_path.random(*s, dtype=dtype) for s in [(40, 50), (3, 5), (40, 50)])

    def gradients(dtype):
        arrays = [each.to(dtype).requires_grad_() for each in (x, w)]
        return torch.autograd.grad(ndimage.correlate(*arrays), arrays, upstream.to(dtype))

    for own, right in zip(gradients(dtype), gradients(F64), strict=True):
        assert own.dtype == dtype
        assert (own - right).norm() <= bound * right.norm()


class Sharpen(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv1d(2, 2, 1, dtype=F64)
        self.taps = torch.nn.Parameter(torch.randn(3, dtype=F64))

    def forward(self, x):
        x = ndimage.gaussian_filter(self.conv(x), 1.0, axes=(2,), output=F64, post=torch.tanh)
        x = ndimage.convolve1d(x, self.taps, mode="nearest", post=cf.Add(x))
        x = signal.fftconvolve(x, self.taps[None, None], "same", axes=2)
        return signal.resample_poly(x, 3, 2, axis=-1, padtype="mean")


ROUTES = {
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "make_fx": lambda model, x: make_fx(model)(x),
    "fuse": lambda model, x: fuse(model),
}


@pytest.mark.parametrize("route", ROUTES)
def test_tracers(public_path, route):
    model = Sharpen().to(public_path.device)
    traced = ROUTES[route](model, public_path.random(3, 2, 8, dtype=F64))
    x = public_path.random(3, 2, 8, dtype=F64).requires_grad_()
    own, right = traced(x), model(x)
    torch.testing.assert_close(own, right)
    gradients = (torch.autograd.grad(each.square().sum(), x) for each in (own, right))
    torch.testing.assert_close(*gradients)


def test_a_compiled_function_step_comes_before_the_rounding(public_path):
    def call(x):
        return ndimage.uniform_filter(x, 2, post=lambda y: y * 2)

    x = public_path.tensor([1, 2, 5], torch.uint8)
    result = torch.compile(call, backend="eager")(x)
    torch.testing.assert_close(result, public_path.tensor([2, 3, 7], torch.uint8))
