"""Every filter and every argument, on generated calls."""

import inspect

import numpy as np
import pytest
from filter_calls import Draw, check, fetched, ndimage_call, pair, put, signal_call
from scipy import ndimage, signal

import cupy_fused as cf

NAMES = [f"{name}.{each}" for name in ("ndimage", "signal") for each in getattr(cf, name).__all__]


def check_seed(path, name, seed):
    module, function = name.split(".")
    args, options = (ndimage_call if module == "ndimage" else signal_call)(function, seed)
    try:
        check(path, name, *args, **options)
    except Exception as error:
        shown = [f"{a.dtype}{list(a.shape)}" if hasattr(a, "shape") else a for a in args]
        raise AssertionError(f"seed {seed}: {name}{shown} with {options}") from error


@pytest.mark.parametrize("name", NAMES)
def test_generated_calls(public_path, name):
    """On a card, most calls compile a kernel."""
    for seed in range(6 if public_path.place == "gpu" else 30):
        check_seed(public_path, name, seed)


@pytest.mark.parametrize("name", NAMES)
def test_parameters_are_those_of_scipy(name):
    def parameters(function):
        listed = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in listed if p.kind != p.VAR_KEYWORD]

    ours, theirs = map(parameters, pair(name))
    assert ours[: len(theirs)] == theirs
    assert ours[-2:] == [(each, inspect.Parameter.KEYWORD_ONLY, ()) for each in ("pre", "post")]


@pytest.mark.parametrize(
    ("name", "shapes", "settings"),
    [
        ("ndimage.gaussian_filter", [(9, 21)], (1.5,)),
        ("ndimage.convolve", [(9, 21), (3, 4)], ()),
        ("signal.resample_poly", [(50,)], (3, 2)),
    ],
)
def test_each_operation_reaches_the_kernels(kernel_path, name, shapes, settings):
    draw = Draw(name, 0)
    check(kernel_path, name, *(draw.array(shape, "float32") for shape in shapes), *settings)


@pytest.mark.parametrize(
    ("name", "shapes", "settings"),
    [
        ("ndimage.gaussian_filter", [(301, 517)], (9,)),
        ("ndimage.gaussian_filter", [(190, 211, 3)], ((2, 2, 0),)),
        ("ndimage.gaussian_laplace", [(33, 47, 70)], (2,)),
        ("ndimage.gaussian_gradient_magnitude", [(33, 47, 70)], (1,)),
        ("ndimage.correlate", [(130, 150), (33, 35)], ()),
        ("ndimage.correlate1d", [(5, 4001), (513,)], ()),
        ("signal.convolve", [(30_001,), (2000,)], ("same",)),
        ("signal.fftconvolve", [(12, 40, 50), (9, 15, 16)], ("same",)),
        ("signal.oaconvolve", [(7, 300), (7, 5000)], ("full", 1)),
        ("signal.resample_poly", [(10_007, 2)], (160, 147)),
    ],
)
def test_sizes_with_many_tiles_or_long_filters(public_path, name, shapes, settings):
    draw = Draw(name, 1)
    check(public_path, name, *(draw.array(shape, "float32") for shape in shapes), *settings)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int32"])
def test_integer_smoothing_is_within_one_for_each_axis(public_path, dtype):
    x = Draw(dtype, 0).array((37, 70), dtype)
    result = fetched(cf.ndimage.gaussian_filter(put(public_path, x), 2))
    assert result.dtype == dtype
    difference = abs(result.astype(int) - ndimage.gaussian_filter(x, 2))
    assert difference.max() <= 2
    assert difference.mean() < 0.5  # Rounding in place of truncating would make it one.


@pytest.mark.parametrize(("dtype", "size"), [("uint8", 7), ("uint8", 61), ("int16", 3)])
def test_integer_means_are_truncated_after_each_axis(public_path, dtype, size):
    expected = x = Draw(dtype, size).array((37, 70), dtype)
    for axis in 0, 1:
        sums = ndimage.correlate1d(expected, np.ones(size), axis, output="int64")
        expected = np.trunc(sums / size).astype(dtype)
    result = cf.ndimage.uniform_filter(put(public_path, x), size)
    np.testing.assert_array_equal(fetched(result), expected, strict=True)


def test_small_sums_have_no_noise_by_default(public_path):
    a, b = np.arange(24.0).reshape(2, 3, 4), np.arange(60.0).reshape(3, 4, 5)
    result = cf.signal.correlate(put(public_path, a), put(public_path, b))
    np.testing.assert_array_equal(fetched(result), signal.correlate(a, b, method="direct"))


def test_integer_convolution_is_exact_beyond_float64(public_path):
    a, b = np.array([2**40 + 1, 3, -(2**35)]), np.array([2**20 + 1, 7])
    for method in "auto", "direct", "fft":
        result = cf.signal.convolve(put(public_path, a), put(public_path, b), method=method)
        np.testing.assert_array_equal(fetched(result), np.convolve(a, b), strict=True)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("ndimage.gaussian_filter", (np.array(2.0), 1)),
        ("ndimage.correlate", (np.array(2.0), np.array(3.0))),
        ("ndimage.uniform_filter", (np.zeros((0, 3)),)),
        ("ndimage.gaussian_filter", (np.arange(6.0), 0)),
        ("ndimage.laplace", (np.arange(6) > 3,)),
        ("signal.convolve", (np.array(2), np.array(3, "int8"))),
        ("signal.correlate", (np.array(2j), np.array(3j))),
        ("signal.convolve", (np.arange(5) > 2, np.arange(3) != 1)),
        ("signal.fftconvolve", (np.zeros((0, 3)), np.ones((2, 2)))),
        ("signal.fftconvolve", (np.array([[1, 2, 3]]), np.array([[4], [5]]))),
        ("signal.convolve2d", (np.zeros((0, 3)), np.ones((2, 2)), "same")),
        ("signal.resample_poly", (np.arange(5, dtype="uint8"), 3, 3)),
    ],
)
def test_degenerate_calls(public_path, name, args):
    check(public_path, name, *args)
