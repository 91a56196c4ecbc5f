"""NumPy's ways to a filter's sums, at sizes that reach each of them, and the memory it needs."""

import tracemalloc

import numpy as np
import pytest
import scipy
from hypothesis import given, settings
from hypothesis import strategies as st

import cupy_fused as cf
from cupy_fused._large.streaming import cuts
from cupy_fused._problem.filters.sums import choice, views

UPFIRDN_MODES = [
    *("constant", "edge", "wrap", "symmetric", "reflect"),
    *("smooth", "line", "antisymmetric", "antireflect"),
]


@pytest.fixture(autouse=True)
def _on_numpy(monkeypatch):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")


def random(*shape, dtype=float):
    real, imaginary = np.random.default_rng(shape).standard_normal((2, *shape))
    return real + 1j * imaginary if dtype is complex else real


def spoilt(x):
    x = x.copy()
    places = np.random.default_rng(0).integers(0, x.size, 4)
    x.flat[[*places, places[0] - 1]] = np.inf, -np.inf, np.nan, np.inf, np.inf
    return x


def assert_close(found, wanted):
    assert found.dtype == wanted.dtype
    for part in (np.real, np.imag):
        np.testing.assert_allclose(part(found), part(wanted), rtol=1e-11, atol=1e-11)


@pytest.fixture(params=["direct", "fourier"])
def way(request, monkeypatch):
    cost = 0 if request.param == "fourier" else np.inf
    monkeypatch.setattr(choice, "fourier_nanoseconds", lambda frame: cost)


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
        assert_close(cf.signal.correlate(x, w, mode), scipy.signal.correlate(x, w, mode, "fft"))


@pytest.mark.parametrize("shapes", [[(4, 3000), (4, 20)], [(1, 50), (3, 3)], [(20, 50), (20, 1)]])
def test_paired_axes(way, shapes):
    x, w = random(*shapes[0]), random(*shapes[1], dtype=complex)
    assert_close(cf.signal.oaconvolve(x, w, axes=1), scipy.signal.fftconvolve(x, w, axes=1))


@pytest.mark.parametrize("spoils_weights", [False, True])
def test_nan_and_infinity_reach_what_their_products_do(way, spoils_weights):
    x, w = spoilt(random(3000)), random(60)
    w[7] = 0
    if spoils_weights:
        w[30] = -np.inf
    assert_close(cf.signal.convolve(x, w), np.convolve(x, w))
    assert_close(cf.signal.convolve(w, x), np.convolve(x, w))


@pytest.mark.parametrize("dtype", [float, complex])
def test_nan_and_infinity_in_ndimage(dtype):
    x, w = spoilt(random(50, 60, dtype=dtype)), random(5, 7, dtype=dtype)
    w[1], w[2, 3], w.real[0, 0] = 0, 0, 1e-20
    with np.errstate(invalid="ignore"):
        assert_close(cf.ndimage.correlate(x, w), scipy.ndimage.correlate(x, w))
        assert_close(cf.ndimage.gaussian_filter(x, 1), scipy.ndimage.gaussian_filter(x, 1))
    assert_close(cf.ndimage.sobel(x.real), scipy.ndimage.sobel(x.real))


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
    assert_close(cf.ndimage.uniform_filter1d(x, 9), x)


def test_a_spectrum_that_overflows_spreads_nothing(way):
    x, w = np.full(3000, 1e307), np.full(100, 1e-3)
    assert_close(cf.signal.convolve(x, w), np.convolve(x, w))


@pytest.mark.parametrize("size", [1, 2, 5, 6, 7, 12, 33, 200])
def test_equal_taps(monkeypatch, size):
    monkeypatch.setattr(views, "_STRIP_ELEMENTS", 500)
    x, taps = spoilt(random(70, 90)), np.full(size, 1 / size)
    wanted = scipy.ndimage.correlate1d(scipy.ndimage.correlate1d(x, taps, 0), taps, 1)
    assert_close(cf.ndimage.uniform_filter(x, size), wanted)
    z = random(71, 3, dtype=complex)
    assert_close(cf.ndimage.uniform_filter(z, size), scipy.ndimage.uniform_filter(z, size))
    whole = (10000 * random(70, 90)).astype("i4")
    sums = scipy.ndimage.correlate1d(whole, np.ones(size))
    np.testing.assert_array_equal(cf.ndimage.uniform_filter1d(whole, size), np.trunc(sums / size))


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
    h, mode = random(data.draw(st.integers(1, 200))), data.draw(st.sampled_from(UPFIRDN_MODES))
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
    assert_close(cf.signal.upfirdn(h, x, 3, 2), wanted[::2])


W = random(4, 4, 3, 3).astype("f4")
CALLS = {
    "gaussian": lambda x: cf.ndimage.gaussian_gradient_magnitude(x, 1, mode="wrap"),
    "in place": lambda x: cf.ndimage.uniform_filter(x, 5, x, mode="wrap"),
    "fft": lambda x: cf.signal.fftconvolve(x, np.ones((9, 9), "f4")),
    "weights first": lambda x: cf.signal.correlate(np.ones((9, 9), "f4"), x),
    "line": lambda x: cf.signal.resample_poly(x.ravel(), 3, 2, padtype="line"),
    "convolution": lambda x: cf.conv2d(x.reshape(4, -1, 64), W, post=[cf.GroupNorm(2), "silu"]),
    "batch norm": lambda x: cf.batch_norm(x, None, None, training=True),
    "layer norm": lambda x: cf.layer_norm(x, x.shape),
    "apply": lambda x: cf.apply(x, lambda y: y * np.tanh(y)),
}


@pytest.mark.parametrize("name", CALLS)
def test_memory_beyond_the_result_does_not_grow(monkeypatch, name):
    monkeypatch.setattr(cuts, "NUMPY_PIECE_ELEMENTS", 1 << 15)
    monkeypatch.setattr(cuts, "LARGEST_NUMPY_PIECE_ELEMENTS", 1 << 15)

    def extra_bytes(rows):
        x = random(rows, 256).astype("f4")
        tracemalloc.start()
        try:
            result = CALLS[name](x)
            return tracemalloc.get_traced_memory()[1] - (0 if result is x else result.nbytes)
        finally:
            tracemalloc.stop()

    extra_bytes(4)  # It imports what it needs.
    small, large = extra_bytes(512), extra_bytes(4096)
    assert large < small + 4096 * 256 * 4 // 16
    assert large < 64 << 15
