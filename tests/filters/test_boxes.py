"""Filters that NumPy computes box by box, and gradients that it takes in pieces."""

import io

import numpy as np
import pytest
import scipy
import torch
from filter_calls import BACKGROUNDS, EXTENSIONS, assert_close, assert_same, random, spoilt, widened

import cupy_fused as cf
from cupy_fused._host.boxed import backgrounds, correlation, separable
from cupy_fused._large.streaming import cuts
from cupy_fused._problem.filters.sums import views
from cupy_fused._runtime import progress
from cupy_fused.torch._filters.running import Runner

MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]


@pytest.fixture(autouse=True)
def _on_numpy(monkeypatch):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")


@pytest.fixture
def foldings(monkeypatch):
    """Makes small filters long ones, and lists whether each folding succeeded."""
    monkeypatch.setattr(correlation, "LARGEST_BOX_ELEMENTS", 1 << 10)
    monkeypatch.setattr(views, "_STRIP_ELEMENTS", 500)
    outcomes, fold = [], correlation.folded_sums
    monkeypatch.setattr(
        correlation, "folded_sums", lambda *of: outcomes.append(fold(*of)) or outcomes[-1]
    )
    return outcomes


LONG_SHAPES = [[(3001,), (1500,)], [(1700,), (4000,)], [(61, 70), (33, 30)], [(2, 2500), (2, 999)]]


@pytest.mark.parametrize("shapes", LONG_SHAPES)
@pytest.mark.parametrize("types", [("f8", "f8"), ("f4", "f4"), ("f8", "c16"), ("c8", "c8")])
def test_long_filters_are_folded(foldings, shapes, types):
    x, w = (random(*shape, dtype=dtype) for shape, dtype in zip(shapes, types, strict=True))
    for mode in "full", "same", "valid":
        for name in "convolve", "correlate":
            wanted = getattr(scipy.signal, name)(widened(x), widened(w), mode)
            assert_close(getattr(cf.signal, name)(x, w, mode), wanted)
    assert len(foldings) >= 2
    assert all(foldings)


@pytest.mark.parametrize("shapes", LONG_SHAPES)
@pytest.mark.parametrize("dtype", ["i2", "i4", "i8", "u8"])
@pytest.mark.parametrize("factor", [1, 3**30])
def test_long_filters_of_integers_are_exact(foldings, shapes, dtype, factor):
    x, w = (abs(random(*shape, dtype="i8")) for shape in shapes)
    wanted = scipy.signal.convolve(x, w) * factor
    assert_same(
        cf.signal.convolve((x * factor).astype(dtype), w.astype(dtype)), wanted.astype(dtype)
    )
    if dtype[1] == "8" or x.ndim == 1:
        assert bool(foldings) == (factor == 1 or dtype == "i2")


def test_long_filters_with_steps_and_paired_axes(foldings):
    x, w, gain = random(2, 1, 2000), random(1, 3, 1500), random(2000)
    plain = scipy.signal.fftconvolve(x, w, axes=2)
    found = cf.signal.fftconvolve(x, w, axes=2, post=[cf.Add(plain), "relu"])
    assert_same(found, 2 * plain.clip(0))
    assert foldings
    assert_same(cf.signal.fftconvolve(x, w, axes=2, post=cf.Mul(1j)), 1j * plain)
    found = cf.signal.fftconvolve(x, w, axes=2, pre=lambda y: y * y * gain)
    assert_same(found, scipy.signal.fftconvolve(x * x * gain, w, axes=2))


def test_long_filters_keep_a_nan_within_reach(foldings):
    x, w = spoilt(random(5000)), random(900)
    for method in "auto", "direct":
        assert_same(cf.signal.convolve(x, w, method=method), np.convolve(x, w))
    assert foldings == [False]


def test_long_filters_in_place(foldings):
    x, w = random(40, 50), random(21, 30)
    wanted = scipy.ndimage.convolve(x, w, mode="constant", origin=3)
    assert_same(cf.ndimage.convolve(x, w, mode="constant", origin=3), wanted)
    assert_same(cf.ndimage.convolve(x, w, x, "constant", origin=3), wanted)


@pytest.mark.parametrize("shape", [(3000,), (3001, 2), (3, 2000), (40, 50, 3)])
@pytest.mark.parametrize("dtype", ["f4", ">f8", "c16", "i1", "i8", "?"])
def test_medians_in_pieces(monkeypatch, shape, dtype):
    monkeypatch.setattr(backgrounds, "BOX_ELEMENTS", 100)
    x, axis = random(*shape, dtype=dtype), int(np.argmax(shape))
    variants = [x, np.sort(x, axis), np.where(random(*shape) > 0, x, x.flat[0])]
    if x.dtype.kind == "f":
        variants += [spoilt(x), np.where(x > -0.1, np.inf, x)]
    for each in variants:
        wanted = np.median(widened(each), axis, keepdims=True)
        found = backgrounds.backgrounds(each, axis, "median", np.empty_like(wanted))
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("mode", MODES)
def test_long_filters_with_borders(foldings, monkeypatch, mode):
    monkeypatch.setattr(cuts, "NUMPY_PIECE_ELEMENTS", 1000)
    x, w, gain = random(30, 2, 40, dtype=complex), random(45, 31), random(40)
    options = {"mode": mode, "cval": 2 - 1j, "origin": (-3, 4), "axes": (0, 2)}
    wanted = scipy.ndimage.convolve(x * gain, w, **options)
    assert_same(cf.ndimage.convolve(x, w, pre=cf.Mul(gain), **options), wanted)


@pytest.mark.parametrize("boundary", ["fill", "wrap", "symm"])
def test_long_filters_of_integers_with_borders(foldings, boundary):
    x, w = random(30, 40, dtype="i1"), random(25, 20, dtype="i8") * 3**30
    arguments = x, w, "full", boundary, 1000
    assert_same(cf.signal.convolve2d(*arguments), scipy.signal.convolve2d(*arguments))


def test_long_filters_of_bfloat16(foldings):
    x, w = (torch.tensor(random(size)).bfloat16() for size in (3000, 1500))
    wanted = np.convolve(x.double(), w.double())
    found = cf.signal.convolve(x, w).double().numpy()
    np.testing.assert_allclose(found, wanted, rtol=2**-8, atol=1e-3)


@pytest.fixture
def ways(monkeypatch):
    """Makes boxes small, and lists how each separable filter went through them."""
    monkeypatch.setattr(correlation, "LARGEST_BOX_ELEMENTS", 1 << 10)
    monkeypatch.setattr(cuts, "NUMPY_PIECE_ELEMENTS", 300)
    for module in separable, backgrounds:
        monkeypatch.setattr(module, "BOX_ELEMENTS", 300)
    taken = []
    for way in separable.pass_by_pass, separable.box_by_box:
        name = way.__name__
        monkeypatch.setattr(separable, name, lambda *of, w=way: taken.append(w.__name__) or w(*of))
    return taken


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(70, 90), (9, 20, 31)])
def test_long_separable_filters(ways, mode, shape):
    def both(name, *arguments, **options):
        filters = (getattr(package.ndimage, name) for package in (cf, scipy))
        return (each(*arguments, mode=mode, **options) for each in filters)

    x, z = random(*shape), random(*shape, dtype=complex)
    assert_same(*both("gaussian_filter", z, 3, order=1, cval=2 - 1j))
    assert_same(*both("gaussian_filter", spoilt(x), 1))
    assert_same(*both("uniform_filter", x, 24, origin=-12, cval=2))
    assert_same(*both("uniform_filter", random(*shape, dtype="i2"), 16, cval=2))
    assert ways == ["pass_by_pass"] * 4
    assert_same(*both("gaussian_laplace", z, 3, cval=2 - 1j))
    assert_same(*both("gaussian_gradient_magnitude", spoilt(x), 1))
    assert ways[4:] == ["box_by_box"] * 2


def test_long_separable_filters_with_steps_and_in_place(ways):
    x, gain = random(70, 90), random(90)
    wanted, y = scipy.ndimage.gaussian_filter(x * gain, 3), x.copy()
    assert_same(cf.ndimage.gaussian_filter(y, 3, output=y, pre=cf.Mul(gain)), wanted)
    assert_same(
        cf.ndimage.gaussian_filter(x, 3, output=y, pre=cf.Mul(gain), post=cf.Add(y)), 2 * wanted
    )
    assert ways == ["pass_by_pass", "box_by_box"]
    wanted = scipy.ndimage.gaussian_laplace(x, 3) + x
    assert_same(cf.ndimage.gaussian_laplace(x, 3, x, post=cf.Add(x)), wanted)


def test_a_step_that_numpy_cannot_run_leaves_no_pass_behind(ways):
    x = random(70, 90)
    with pytest.raises(RuntimeError, match="needs a GPU"):
        cf.ndimage.uniform_filter(x, 16, x, post=cf.Elementwise("x + 1"))
    assert ways == ["pass_by_pass"]
    assert_same(x, random(70, 90))


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_a_narrow_result_holds_no_pass_that_a_step_brings_back(ways, dtype):
    x = random(70, 90)
    found = cf.ndimage.uniform_filter(x * 1e100, 16, dtype, post=cf.Mul(1e-100))
    assert_close(found, scipy.ndimage.uniform_filter(x, 16))


@pytest.mark.parametrize("padtype", BACKGROUNDS)
@pytest.mark.parametrize(("shape", "axis"), [((2001, 2), 0), ((3, 200, 4), 1), ((500, 4), -1)])
def test_backgrounds_in_boxes(ways, padtype, shape, axis):
    x, gain, window = random(*shape, dtype="f4") + 5, random(shape[-1]), random(14)
    wanted = scipy.signal.resample_poly(x * gain, 3, 2, axis, window, padtype)
    for given in x, torch.tensor(x):
        steps = {"pre": cf.Mul(gain), "post": cf.Add(wanted)}
        found = cf.signal.resample_poly(given, 3, 2, axis, window, padtype, **steps)
        assert type(found) is type(given)
        assert_same(found, 2 * wanted)
    z = random(*shape, dtype=complex)
    wanted = scipy.signal.resample_poly(z, 1, 3, axis, padtype=padtype)
    assert_same(cf.signal.resample_poly(z, 1, 3, axis, padtype=padtype), wanted)


def test_boxes_show_their_progress(ways, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    x = random(70, 90)
    for call in (
        lambda: cf.ndimage.uniform_filter(x, 30),
        lambda: cf.signal.fftconvolve(x, x),
        lambda: cf.signal.resample_poly(x, 2, 3, padtype="mean"),
    ):
        screen = io.StringIO()
        screen.isatty = lambda: True
        monkeypatch.setattr("sys.stderr", screen)
        call()
        assert "pieces" in screen.getvalue()


DIFFERENTIATED = {
    "magnitude": lambda x, w: cf.ndimage.gaussian_gradient_magnitude(
        x, 0.5, mode="nearest", pre=np.square
    ),
    "operands": lambda x, w: cf.ndimage.sobel(x, pre=cf.Mul(w[0, :1]), post=lambda y: y * x * x[0]),
    "wrapped": lambda x, w: cf.ndimage.convolve(x, w, mode="wrap", origin=1),
    "complex": lambda x, w: cf.ndimage.correlate(x, 1j * w + 1, mode="mirror").imag,
    "weights first": lambda x, w: cf.signal.correlate(w, x),
    "paired": lambda x, w: cf.signal.fftconvolve(x, x[:, :4], "same", axes=1),
    "maximum": lambda x, w: cf.signal.resample_poly(x, 2, 3, 1, w[0], "maximum"),
    **{
        mode: lambda x, w, mode=mode: cf.signal.upfirdn(w.ravel(), x.ravel(), 3, 2, mode=mode)
        for mode in EXTENSIONS
    },
    "skipping": lambda x, w: cf.signal.upfirdn(w[0], x.ravel(), 1, 7, 0, "reflect"),
}


@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_gradients_in_pieces(monkeypatch, name):
    x, w = (torch.tensor(random(*shape), requires_grad=True) for shape in [(60, 90), (3, 4)])
    loss = DIFFERENTIATED[name](x, w).sin().sum()
    whole = torch.autograd.grad(loss, (x, w), retain_graph=True, materialize_grads=True)
    sizes, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *of: sizes.append(of[2][0].numel()) or run(*of))
    monkeypatch.setattr(cuts, "NUMPY_PIECE_ELEMENTS", 1000)
    found = torch.autograd.grad(loss, (x, w), materialize_grads=True)
    for own, wanted in zip(found, whole, strict=True):
        assert_close(own.numpy(), wanted.numpy())
    assert 0 < max(sizes) < 1500


@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_gradients_of_two_long_arrays(foldings, name):
    shapes, call = [(3000,), (1500,)], getattr(cf.signal, name)
    x, w = (torch.tensor(random(*shape, dtype=complex), requires_grad=True) for shape in shapes)
    upstream = torch.tensor(random(3000, dtype=complex))
    found, wanted = (
        torch.autograd.grad(call(x, w, "same", m), (x, w), upstream) for m in ("fft", "direct")
    )
    for own, right in zip(found, wanted, strict=True):
        assert_close(own.numpy(), right.numpy())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_many_pieces_add_up_in_a_half_type(monkeypatch, dtype):
    monkeypatch.setattr(cuts, "NUMPY_PIECE_ELEMENTS", 100)
    x, w = (torch.full([n], 1.0, dtype=dtype, requires_grad=True) for n in (4096, 3))
    cf.ndimage.convolve1d(x, w, mode="wrap").backward(torch.ones_like(x))
    assert x.grad.tolist() == [3] * 4096
    assert w.grad.tolist() == [4096] * 3
