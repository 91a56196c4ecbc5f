"""NumPy's ways to a filter's sums, at sizes that reach each of them, and the memory it needs."""

import tracemalloc

import numpy as np
import pytest
import scipy
import torch
from filter_calls import EXTENSIONS, assert_close, assert_same, random, spoilt
from hypothesis import given, settings
from hypothesis import strategies as st

import cupy_fused as cf
from cupy_fused._host.boxed import backgrounds, separable
from cupy_fused._host.boxed import correlation as boxed_correlation
from cupy_fused._large.streaming import cuts
from cupy_fused._problem.filters import correlation, passes
from cupy_fused._problem.filters.sums import choice, views


@pytest.fixture(autouse=True)
def _on_numpy(monkeypatch):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")


@pytest.fixture(params=["direct", "fourier"])
def way(request, monkeypatch):
    cost = 0 if request.param == "fourier" else np.inf
    monkeypatch.setattr(choice, "fourier_nanoseconds", lambda frame: cost)
    monkeypatch.setattr(correlation, "_stencil", lambda *shapes: None)


SHAPES = {
    "blocks of one line": [(5000,), (40,)],
    "a band across lines": [(40, 90), (3, 9)],
    "a band down columns": [(90, 40), (9, 3)],
    "colours": [(40, 50, 3), (5, 5, 2)],
    "a short row": [(60, 70), (1, 4)],
    "shifts": [(60, 70), (2, 1)],
    "dots": [(9, 200), (8, 190)],
    "larger weights": [(3, 4), (30, 41)],
    "blocks on both axes": [(2100, 3, 2), (4, 1, 2)],
}


@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("types", [(float, float), (float, complex), (complex, complex)])
def test_each_way(way, shapes, types):
    x, w = (random(*shape, dtype=dtype) for shape, dtype in zip(shapes, types, strict=True))
    for mode in ("full", "same", "valid"):
        assert_same(cf.signal.correlate(x, w, mode), scipy.signal.correlate(x, w, mode, "fft"))


@pytest.mark.parametrize("shapes", [[(4, 3000), (4, 20)], [(1, 50), (3, 3)], [(20, 50), (20, 1)]])
def test_paired_axes(way, shapes):
    x, w = random(*shapes[0]), random(*shapes[1], dtype=complex)
    assert_same(cf.signal.oaconvolve(x, w, axes=1), scipy.signal.fftconvolve(x, w, axes=1))


@pytest.mark.parametrize("spoils_weights", [False, True])
def test_nan_and_infinity_reach_what_their_products_do(way, spoils_weights):
    x, w = spoilt(random(3000)), random(60)
    w[7] = 0
    if spoils_weights:
        w[30] = -np.inf
    assert_same(cf.signal.convolve(x, w), np.convolve(x, w))
    assert_same(cf.signal.convolve(w, x), np.convolve(x, w))


@pytest.mark.parametrize("dtype", [float, complex])
def test_nan_and_infinity_in_ndimage(dtype):
    x, w = spoilt(random(50, 60, dtype=dtype)), random(5, 7, dtype=dtype)
    w[1], w[2, 3], w.real[0, 0] = 0, 0, 1e-20
    with np.errstate(invalid="ignore"):
        assert_same(cf.ndimage.correlate(x, w), scipy.ndimage.correlate(x, w))
        assert_same(cf.ndimage.gaussian_filter(x, 1), scipy.ndimage.gaussian_filter(x, 1))
    assert_same(cf.ndimage.sobel(x.real), scipy.ndimage.sobel(x.real))


@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_transforms_in_single_precision(way, dtype):
    x, w = spoilt(random(5000)).astype("f4"), random(300).astype(dtype)
    wanted = np.convolve(x.astype(float), w.real.astype(float))
    np.testing.assert_allclose(cf.signal.convolve(x, w).real, wanted, rtol=0, atol=1e-4)


def test_a_large_factor_keeps_the_transforms_wide(way):
    x, w = random(5000).astype("f4") * 2.0**-90, random(300).astype("f4") * 2.0**-90
    wanted = np.convolve(x.astype(float), w.astype(float)) * 2.0**180
    np.testing.assert_allclose(cf.signal.fftconvolve(x, w, post=cf.Mul(2.0**180)), wanted, 1e-6)


def test_equal_taps_near_the_largest_float():
    x = np.full(50, 1.5e308)
    assert_same(cf.ndimage.uniform_filter1d(x, 9), x)


def test_a_spectrum_that_overflows_spreads_nothing(way):
    x, w = np.full(3000, 1e307), np.full(100, 1e-3)
    assert_same(cf.signal.convolve(x, w), np.convolve(x, w))


@pytest.mark.parametrize("size", [1, 2, 5, 6, 7, 12, 33, 200])
def test_equal_taps(monkeypatch, size):
    monkeypatch.setattr(views, "_STRIP_ELEMENTS", 500)
    x, taps = spoilt(random(70, 90)), np.full(size, 1 / size)
    wanted = scipy.ndimage.correlate1d(scipy.ndimage.correlate1d(x, taps, 0), taps, 1)
    assert_same(cf.ndimage.uniform_filter(x, size), wanted)
    z = random(71, 3, dtype=complex)
    assert_same(cf.ndimage.uniform_filter(z, size), scipy.ndimage.uniform_filter(z, size))
    whole = (10000 * random(70, 90)).astype("i4")
    sums = scipy.ndimage.correlate1d(whole, np.ones(size))
    np.testing.assert_array_equal(cf.ndimage.uniform_filter1d(whole, size), np.trunc(sums / size))


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2"])
@pytest.mark.parametrize("size", [127, 129, 300, 32767, 32769])
@pytest.mark.parametrize("cval", [0, 0.5, -70_000])
def test_equal_taps_over_the_extremes_of_short_integers(dtype, size, cval):
    extremes = [0, 1] if dtype == "?" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    x = np.repeat(np.array(extremes, dtype), 40_000)
    found = cf.ndimage.uniform_filter1d(x, size, output=float, mode="constant", cval=cval)
    wanted = scipy.ndimage.uniform_filter1d(1.0 * x, size, mode="constant", cval=cval)
    assert_close(found, wanted)


@pytest.mark.parametrize("bits", [8, 24, 63])
@pytest.mark.parametrize("taps", [3, 40, 400])
def test_integers_are_exact(way, bits, taps):
    x, w = (np.random.default_rng(n).integers(-(2**bits), 2**bits, n) for n in (3000, taps))
    np.testing.assert_array_equal(cf.signal.convolve(x, w), np.convolve(x, w))


@settings(max_examples=80)
@given(st.data())
def test_any_resampling(data):
    up, down = (data.draw(st.sampled_from([1, 2, 3, 7, 40, 147])) for _ in range(2))
    shape = data.draw(st.sampled_from([(700,), (2, 5), (20, 300), (300, 2), (3, 200, 17)]))
    x = random(*shape, dtype=data.draw(st.sampled_from([float, complex])))
    h, mode = random(data.draw(st.integers(1, 200))), data.draw(st.sampled_from(EXTENSIONS))
    axis = data.draw(st.sampled_from([axis for axis, size in enumerate(shape) if size > 2]))
    arguments = h, x, min(up, 40000 // x.size), down, axis, mode, data.draw(st.integers(0, 1))
    found, wanted = cf.signal.upfirdn(*arguments), scipy.signal.upfirdn(*arguments)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-12 * max(abs(wanted).max(), 1))


def test_resampling_keeps_a_nan_within_reach():
    x, h = spoilt(random(500)), random(31)
    wanted = np.zeros(499 * 3 + 31)
    with np.errstate(invalid="ignore"):
        for at, value in enumerate(x):
            wanted[3 * at : 3 * at + 31] += value * h
    assert_same(cf.signal.upfirdn(h, x, 3, 2), wanted[::2])


@pytest.mark.parametrize("mode", EXTENSIONS)
@pytest.mark.parametrize(("up", "down", "taps"), [(1, 50, 3), (3, 100, 41), (37, 1000, 9)])
def test_resampling_that_skips_values(monkeypatch, mode, up, down, taps):
    monkeypatch.setattr(cuts, "NUMPY_PIECE_ELEMENTS", 1 << 16)
    x, h = random(100_001, 2), random(taps)
    arguments = h, x, up, down, 0, mode, 2
    assert_same(cf.signal.upfirdn(*arguments), scipy.signal.upfirdn(*arguments))


@pytest.mark.parametrize(("size", "up", "down"), [(90, 3, 2), (90_000, 2, 3), (90_000, 1, 9)])
@pytest.mark.parametrize("tap", [0, 1, np.inf])
def test_resampling_counts_every_product(size, up, down, tap):
    x, h, spaced = random(size), np.array([1, tap, -2, 3]), np.zeros((size - 1) * up + 4)
    x[18:30], x[50] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        for at, weight in enumerate(h):
            spaced[at : at + size * up - up + 1 : up] += weight * x
    assert_same(cf.signal.upfirdn(h, x, up, down), spaced[::down])


@pytest.fixture(params=["stencil", "matrix", "merged taps", "strips"])
def pass_way(request, monkeypatch):
    """The first that applies, from this one on."""
    monkeypatch.setattr(passes, "_START", 0 if request.param == "strips" else 1e12)
    if request.param != "matrix":
        monkeypatch.setattr(passes, "_MOST_ENTRIES", 0)
    if request.param in ("merged taps", "strips"):
        monkeypatch.setattr(passes, "stencil_of", lambda *shapes: None)
        monkeypatch.setattr(views, "_STRIP_ELEMENTS", 50)
        by_taps = 1 if request.param == "merged taps" else 0
        monkeypatch.setattr(passes.HostPass, "_nanoseconds", lambda _, taps, *__: by_taps * taps)
    passes.host_pass.cache_clear()
    yield
    passes.host_pass.cache_clear()


@pytest.mark.parametrize("mode", ["reflect", "constant", "nearest", "mirror", "wrap"])
@pytest.mark.parametrize("shape", [(1, 2), (7, 40), (35, 3, 4)])
def test_each_way_of_a_pass(pass_way, mode, shape):
    def both(name, *arguments, **options):
        filters = (getattr(package.ndimage, name) for package in (cf, scipy))
        return (each(*arguments, mode=mode, **options) for each in filters)

    x, z = random(*shape), random(*shape, dtype=complex)
    assert_same(*both("gaussian_filter", z, 30, cval=2 - 1j))
    assert_same(*both("gaussian_filter", x, 0.7, order=1, cval=np.nan), scale=1)
    assert_same(*both("gaussian_filter", spoilt(x), 3, order=2))
    assert_same(*both("sobel", random(*shape, dtype="i2"), cval=3))
    for origin in -50, 0, 49:
        assert_same(*both("uniform_filter", x, 100, cval=2, origin=origin))
    whole = (10000 * x).astype("i4")
    sums = scipy.ndimage.correlate1d(whole, np.ones(9), 0, mode=mode)
    found = cf.ndimage.uniform_filter1d(whole, 9, 0, mode=mode)
    np.testing.assert_array_equal(found, np.trunc(sums / 9))
    assert_same(cf.ndimage.uniform_filter(0 * x + 1e308, 100, None, mode, 1e308), 0 * x + 1e308)


@pytest.mark.parametrize("dtype", ["f8", "c16", "i2"])
def test_long_lines_go_in_stretches(monkeypatch, dtype):
    monkeypatch.setattr(views, "_STRIP_ELEMENTS", 1000)
    x = random(3, 12_001, dtype=dtype)
    assert_same(cf.ndimage.sobel(x, 0, mode="wrap"), scipy.ndimage.sobel(x, 0, mode="wrap"))
    x = spoilt(1.0 * x)
    assert_same(cf.ndimage.gaussian_filter(x, 2), scipy.ndimage.gaussian_filter(x, 2))


def test_a_copy_keeps_every_digit_and_leaves_its_input():
    x, wide = random(9), np.array([2**62 + 1, -3])
    assert_same(cf.signal.resample_poly(wide, 2, 2), wide)
    for short in np.int8([-128, 127]), np.array([True, False]):
        for dtype in "u1", "i4", "f2":
            assert_same(cf.ndimage.gaussian_filter(short, 0, output=dtype), short.astype(dtype))
    assert_same(cf.ndimage.gaussian_filter(x, 0, post=cf.Mul(2.0)), 2 * random(9))
    assert_same(x, random(9))


W = random(4, 4, 3, 3).astype("f4")
CALLS = {
    "gaussian": lambda x: cf.ndimage.gaussian_gradient_magnitude(x, 1, mode="wrap"),
    "in place": lambda x: cf.ndimage.uniform_filter(x, 5, x, mode="wrap"),
    "fft": lambda x: cf.signal.fftconvolve(x, np.ones((9, 9), "f4")),
    "weights first": lambda x: cf.signal.correlate(np.ones((9, 9), "f4"), x),
    "line": lambda x: cf.signal.resample_poly(x.ravel(), 3, 2, padtype="line"),
    "median": lambda x: cf.signal.resample_poly(x.ravel(), 1, 2, padtype="median"),
    "median after pre": lambda x: cf.signal.resample_poly(
        x.ravel(), 1, 2, padtype="median", pre=abs
    ),
    "median of a tensor": lambda x: cf.signal.resample_poly(
        torch.from_numpy(x), 1, 2, padtype="median"
    ),
    "many means": lambda x: cf.signal.resample_poly(x.reshape(8, -1), 1, 2, padtype="mean"),
    "short lines": lambda x: cf.signal.resample_poly(x.reshape(8, -1), 1, 5, padtype="edge"),
    "long passes": lambda x: cf.ndimage.uniform_filter(x, 1001, mode="wrap", pre=abs),
    "long passes in place": lambda x: cf.ndimage.uniform_filter(x, 1001, x),
    "long terms": lambda x: cf.ndimage.gaussian_laplace(x, 8, mode="wrap", pre=abs),
    "long wrapped": lambda x: cf.ndimage.convolve(x, np.eye(700, 2), mode="wrap"),
    "two signals": lambda x: cf.signal.correlate(x.ravel(), x.ravel()),
    "two images": lambda x: cf.signal.fftconvolve(x, x, "same"),
    "few results": lambda x: cf.signal.correlate2d(x, x[2:, 1:], "valid"),
    "convolution": lambda x: cf.conv2d(x.reshape(4, -1, 64), W, post=[cf.GroupNorm(2), "silu"]),
    "batch norm": lambda x: cf.batch_norm(x, None, None, training=True),
    "layer norm": lambda x: cf.layer_norm(x, x.shape),
    "apply": lambda x: cf.apply(x, lambda y: y * np.tanh(y)),
}


@pytest.mark.parametrize("name", CALLS)
def test_memory_beyond_the_result_does_not_grow(monkeypatch, name):
    monkeypatch.setattr(cuts, "NUMPY_PIECE_ELEMENTS", 1 << 15)
    monkeypatch.setattr(cuts, "LARGEST_NUMPY_PIECE_ELEMENTS", 1 << 15)
    monkeypatch.setattr(boxed_correlation, "LARGEST_BOX_ELEMENTS", 1 << 15)
    monkeypatch.setattr(backgrounds, "BOX_ELEMENTS", 1 << 14)
    monkeypatch.setattr(separable, "BOX_ELEMENTS", 1 << 14)

    def extra_bytes(rows):
        x = random(rows, 256).astype("f4")
        tracemalloc.start()
        try:
            result = CALLS[name](x)
            is_traced = result is not x and isinstance(result, np.ndarray)
            return tracemalloc.get_traced_memory()[1] - is_traced * result.nbytes
        finally:
            tracemalloc.stop()

    extra_bytes(4)  # It imports what it needs.
    small, large = extra_bytes(512), extra_bytes(4096)
    assert large < small + 4096 * 256 * 4 // 16
    assert large < 64 << 15
