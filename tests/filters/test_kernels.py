"""Each kernel of cuda_src/filter/, in the ways that only large calls would choose."""

from functools import partial

import numpy as np
import pytest
from emulator import card_with
from filter_calls import Draw, assert_close, check, fetched, put
from planning import kernels_of, plan_of
from scipy import ndimage, signal

import cupy_fused as cf
from cupy_fused._plan import Transform
from cupy_fused._plan.filters import correlation, dense, planner, spectra


def arrays(*forms):
    draw = Draw("kernels", 0)
    return [np.ascontiguousarray(draw.array(shape, dtype)) for shape, dtype in forms]


def files_of(function, *args, **options):
    plan = plan_of(partial(function, *args, **options))
    return [kernel.file.removeprefix("filter/") for kernel in kernels_of(plan)]


@pytest.fixture
def force(patch_planner):
    def install(way):
        patch_planner(correlation, "_BRIEF_SECONDS", -1)
        patch_planner(way, "seconds", lambda *_: -1.0)  # Of equals, the largest tile comes first.

    return install


@pytest.mark.parametrize(
    ("name", "form", "settings", "options"),
    [
        ("gaussian_filter", ((70, 300), "float32"), (5,), {"mode": ("wrap", "mirror")}),
        ("gaussian_filter", ((20, 37, 3), "uint8"), ((1, 1, 0),), {"output": "float32"}),
        ("uniform_filter", ((2, 40, 21, 36), "float64"), (4,), {"origin": 1, "axes": (1, 2, 3)}),
        ("uniform_filter1d", ((9001,), "float32"), (5,), {"mode": "nearest"}),
        ("gaussian_gradient_magnitude", ((9, 20, 13), "float32"), (0.6,), {}),
        (
            "gaussian_gradient_magnitude",
            ((9, 14), "complex64"),
            (0.6,),
            {"mode": "constant", "cval": 2 - 1j},
        ),
        ("uniform_filter", ((1, 6), "complex128"), (3,), {"mode": "constant", "cval": 3}),
        ("uniform_filter", ((37, 70), "int16"), (3,), {}),
        ("laplace", ((5, 6, 8), "int16"), (), {"mode": "constant", "cval": 3}),
        ("sobel", ((5, 6, 8), "float32"), (1,), {"mode": "constant", "cval": 3}),
        ("gaussian_laplace", ((11, 12), "float32"), (0.6,), {"mode": ("wrap", "nearest")}),
    ],
)
def test_separable_filters(kernel_path, name, form, settings, options):
    check(kernel_path, f"ndimage.{name}", *arrays(form), *settings, **options)


def test_wrapped_64_bit_integers_are_filtered_in_scipys_order(kernel_path):
    x = np.array([[9, 1, 4, 30], [2, 8, 8, 0], [7, 7, 1, 12]], "uint64")
    check(kernel_path, "ndimage.prewitt", x)


def test_smoothing_in_float32_keeps_the_total(kernel_path):
    x = np.random.default_rng(0).uniform(1, 2, (100, 100)).astype("float32")
    result = fetched(cf.ndimage.gaussian_filter(put(kernel_path, x), 1))
    assert abs(result.sum(dtype=float) / x.sum(dtype=float) - 1) < 1e-8


def test_a_pass_that_is_too_long_for_a_sheet(kernel_path):
    (x,) = arrays(((4, 5), "float32"))
    assert files_of(cf.ndimage.gaussian_filter, x, (150, 0.5)) == ["dense.cu", "separable.cu"]
    check(kernel_path, "ndimage.gaussian_filter", x, (150, 0.5))


@pytest.mark.parametrize(
    ("function", "form", "settings"),
    [
        (cf.ndimage.gaussian_filter, ((300, 400, 500), "uint16"), (2,)),
        (cf.ndimage.gaussian_filter, ((4, 500, 700, 3), "float32"), ((0, 3, 3, 0),)),
        (cf.ndimage.gaussian_filter, ((900, 1000), "complex64"), (10,)),
        (cf.ndimage.sobel, ((100, 200, 300), "uint8"), ()),
        (cf.ndimage.gaussian_laplace, ((100, 200, 300), "float32"), (1.5,)),
        (
            partial(cf.ndimage.uniform_filter, pre=np.square, post=np.sqrt),
            ((999, 1001), "float64"),
            (9,),
        ),
    ],
)
def test_a_separable_filter_is_one_launch_without_scratch(function, form, settings):
    plan = plan_of(partial(function, np.empty(*form), *settings))
    assert (len(plan.stages), plan.scratch_bytes) == (1, 0)


@pytest.mark.parametrize(
    ("name", "forms", "options"),
    [
        ("ndimage.convolve", [((70, 131), "int16"), ((5, 6), "float32")], {"output": "float32"}),
        (
            "ndimage.correlate",
            [((3, 20, 40), "float32"), ((2, 20, 13), "float32")],
            {"mode": "wrap"},
        ),
        (
            "ndimage.correlate",
            [((20, 70), "complex64"), ((3, 9), "complex64")],
            {"mode": "constant", "cval": 1j},
        ),
        (
            "ndimage.convolve",
            [((3, 2, 4, 9, 7), "float32"), ((2, 3, 3, 8, 5), "float32")],
            {"mode": "constant", "cval": 2},
        ),
        ("ndimage.correlate1d", [((8300,), "float32"), ((150,), "float32")], {"origin": 20}),
        ("signal.correlate", [((5, 4), "complex128"), ((30, 20), "float64")], {}),
    ],
)
def test_dense_tiles(kernel_path, force, name, forms, options):
    force(dense._Dense)
    check(kernel_path, name, *arrays(*forms), **options)


@pytest.mark.parametrize("taps", [(3, 4), (2, 14)])
@pytest.mark.parametrize("tile", dense._TILES[2:])
def test_the_tiles_of_small_planes(kernel_path, force, patch_planner, tile, taps):
    force(dense._Dense)
    patch_planner(dense, "_TILES", [tile])
    check(kernel_path, "ndimage.correlate", *arrays(((35, 37), "float32"), (taps, "float32")))


@pytest.mark.parametrize(
    ("name", "forms", "options"),
    [
        ("signal.convolve", [((9, 40, 50), "float32"), ((4, 5, 6), "float32")], {"mode": "same"}),
        ("signal.correlate", [((3, 900), "complex64"), ((1, 30), "complex64")], {}),
        ("signal.fftconvolve", [((30, 41), "float32"), ((29, 40), "float32")], {}),
        ("signal.oaconvolve", [((3, 200), "float64"), ((3, 30), "float64")], {"axes": 1}),
    ],
)
def test_blocks_through_the_fft(kernel_path, force, patch_planner, name, forms, options):
    force(spectra._Spectral)
    patch_planner(spectra, "_BATCH_BYTES", 8000)
    check(kernel_path, name, *arrays(*forms), **options)


@pytest.mark.parametrize("way", [dense._Dense, spectra._Spectral])
def test_what_is_not_finite_stays_within_the_filters_reach(kernel_path, force, way):
    force(way)
    x, w = arrays(((5, 24, 50), "float32"), ((2, 5, 11), "float32"))
    x[3, 20, 20], x[0, 0, 49] = np.nan, np.inf
    result = fetched(cf.signal.convolve(put(kernel_path, x), put(kernel_path, w), "same"))
    expected = signal.convolve(x.astype(float), w.astype(float), "same", "direct")
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~finite], expected[~finite])
    assert_close(result[finite], expected[finite])


def test_a_zero_weight_of_a_tile_spreads_no_nan(kernel_path, force):
    force(dense._Dense)
    x, w = arrays(((3, 20, 40), "float32"), ((2, 20, 13), "float32"))
    x[1, 5, 7], w[:, 1:], w[0, 0, 3] = np.nan, 0, 1e-17
    result = fetched(cf.ndimage.correlate(put(kernel_path, x), put(kernel_path, w), mode="wrap"))
    np.testing.assert_array_equal(np.isnan(result), np.isnan(ndimage.correlate(x, w, mode="wrap")))


@pytest.mark.parametrize("taps", [(1, 129, 129), (33, 33, 11)])
def test_long_sums_of_equal_terms_keep_their_bound(gpu_path, taps):
    x, w = np.full((2, 300, 400), 0.7, "float32"), np.full(taps, 1.1, "float32")
    result = fetched(cf.ndimage.convolve(put(gpu_path, x), put(gpu_path, w)))
    assert_close(result, np.full(x.shape, float(x.flat[0]) * w.sum(dtype=float)))


@pytest.mark.parametrize(
    ("form", "taps", "up", "down", "options"),
    [
        (((2, 2500), "float32"), 70, 20, 9, {"mode": "antireflect"}),
        (((9001,), "complex64"), 33, 1, 4, {}),
        (((30, 20), "float32"), 90, 2, 3, {"axis": 0, "mode": "line"}),
    ],
)
def test_resampling(kernel_path, form, taps, up, down, options):
    check(kernel_path, "signal.upfirdn", *arrays(((taps,), "float32"), form), up, down, **options)


def test_steps_and_their_operands_in_place(kernel_path):
    x, scale, offset = arrays(
        ((2, 19, 3, 24), "float32"), ((19, 1, 24), "float32"), ((2, 1, 3, 1), "float32")
    )
    smooth = ndimage.uniform_filter(
        x.astype(float) * scale, 3, mode="constant", cval=2, axes=(1, 3)
    )
    given, scale, offset = (put(kernel_path, each.copy()) for each in (x, scale, offset))
    steps = {"pre": cf.Mul(scale), "post": [cf.Add(offset), lambda y: y - given]}
    cf.ndimage.uniform_filter(given, 3, given, "constant", 2, axes=(1, 3), **steps)
    assert_close(given, smooth + fetched(offset) - x)


def test_more_steps_than_a_kernel_takes(kernel_path, patch_planner):
    patch_planner(planner, "MOST_FUSED_STEPS", 1)
    (x,) = arrays(((5, 8), "int16"))
    steps = [cf.Add(1), cf.Mul(2)]
    result = cf.ndimage.laplace(put(kernel_path, x // 99), pre=steps, post=steps)
    np.testing.assert_array_equal(fetched(result), 2 * ndimage.laplace(2 * (x // 99) + 2) + 2)


def test_the_far_end_stays_out_of_an_antireflection(kernel_path):
    x = np.array([[1, 2, 4, 8, np.nan], [1, 2, 4, 8, 1e30]], "float32")
    h = np.ones(3, "float32")
    result = cf.signal.upfirdn(put(kernel_path, h), put(kernel_path, x), mode="antireflect")
    np.testing.assert_array_equal(fetched(result)[:, :4], [[-1, 3, 7, 14]] * 2)


def test_taps_that_meet_only_zeros_cost_nothing():
    x = np.empty((10**6, 2), "float32")
    plans = (
        plan_of(partial(cf.signal.convolve, x, np.empty((200, taps), "float32"), "same"))
        for taps in (3, 1001)
    )
    narrow, wide = ((len(plan.stages), plan.scratch_bytes, kernels_of(plan)) for plan in plans)
    assert narrow == wide


def test_integers_take_no_fft_before_a_step():
    x, w = np.empty(10**6, "int32"), np.empty(10**4, "int32")
    assert files_of(cf.signal.convolve, x, w, post=cf.Clamp(0, 255)) == ["dense.cu"]


def test_the_cost_model_keeps_each_promise():
    x, small, large = (np.empty((size, size), "float32") for size in (2048, 5, 129))
    assert files_of(cf.signal.fftconvolve, x, small) == ["dense.cu"]
    assert files_of(cf.signal.fftconvolve, small, x) == ["dense.cu"]
    assert files_of(cf.ndimage.convolve, small, small) == ["direct.cu"]
    assert Transform in map(type, plan_of(partial(cf.signal.convolve, x, large)).stages)
    call = partial(cf.ndimage.convolve, x, large)
    assert [each.tensor_cores for each in kernels_of(plan_of(call))] == [True]
    assert [each.tensor_cores for each in kernels_of(plan_of(call, card_with("direct")))] == [False]
