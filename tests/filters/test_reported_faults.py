"""What went wrong in other libraries' filters."""

import numpy as np
import pytest
from filter_calls import assert_close, fetched, put

import cupy_fused as cf

NAN = float("nan")


@pytest.fixture
def array(public_path):
    return lambda values, dtype="float64": put(public_path, np.array(values, dtype))


def test_a_mean_forgets_what_has_left_its_window(array):
    result = cf.ndimage.uniform_filter1d(array([3, 3, NAN, 3, 3, 3, 3]), 3)
    np.testing.assert_allclose(fetched(result), [3, NAN, NAN, NAN, 3, 3, 3], rtol=1e-12)
    result = cf.ndimage.uniform_filter1d(array([1, 1e20, 1, 1, 1, 1]), 3)
    assert_close(result[3:], np.ones(3))


def test_mirror_on_an_axis_of_one_element(array):
    result = cf.ndimage.correlate1d(array([[2, 5]], "int64"), [1, 10, 100], 0, mode="mirror")
    assert result.tolist() == [[222, 555]]


def test_a_real_cval_leaves_the_imaginary_part_alone(array):
    x = array([1j, 2, 3j], "complex64")
    result = cf.ndimage.correlate1d(x, [1, 1, 1], mode="constant", cval=10)
    assert result.dtype == "complex64"
    assert_close(result, np.array([12 + 1j, 2 + 4j, 12 + 3j]))


def test_a_nan_stays_within_the_filters_reach(array):
    result = cf.signal.convolve(array([1, 2, NAN, 4, 5, 6]), array([1, 1]))
    np.testing.assert_allclose(fetched(result), [1, 3, NAN, NAN, 9, 11, 6], rtol=1e-12)

    x, taps = np.random.default_rng(0).standard_normal(20_000), np.ones(5000)
    x[7000] = NAN
    result = fetched(cf.signal.convolve(array(x), array(taps)))
    assert np.flatnonzero(np.isnan(result)).tolist() == [*range(7000, 12_000)]
    assert_close(result, np.convolve(x, taps), scale=np.sqrt(5000))


def test_only_correlate_skips_zero_weights(array):
    x, weights = array([1, 2, NAN, 4, 5]), array([1, 0, 1])
    assert np.isnan(fetched(cf.ndimage.correlate(x, weights))).tolist() == [0, 1, 0, 1, 0]
    assert np.isnan(fetched(cf.ndimage.correlate1d(x, weights))).tolist() == [0, 1, 1, 1, 0]


def test_correlate2d_conjugates_in2_when_that_is_the_larger(array):
    small, large = array([[1j]], "complex64"), array([[2, 3j]], "complex64")
    assert_close(cf.signal.correlate2d(small, large, "valid"), np.array([[3, 2j]]))


def test_resampling_integers_does_not_truncate_the_filter(array):
    result = cf.signal.resample_poly(array([100, 200, 300], "int16"), 2, 1)
    assert result.dtype == "float64"
    expected = [100.0517, 129.4621, 200.1035, 296.5143, 300.1552, 160.7058]
    assert result.tolist() == pytest.approx(expected, abs=5e-5)


def test_the_mean_of_ones_is_one(array):
    ones = array([1] * 12, "uint8")
    for size in range(1, 65):
        assert cf.ndimage.uniform_filter1d(ones, size).tolist() == [1] * 12


def test_upfirdn_of_complex_rows(array):
    result = cf.signal.upfirdn([1, 10, 100], array([[1, 2j, 3], [4j, 5, 6j]], "complex64"), 3, 2)
    assert_close(result, np.array([[1, 100, 20j, 3, 300], [4j, 400j, 50, 6j, 600j]]))


def test_smoothing_keeps_every_constant(array):
    volumes = array(np.arange(256)[:, None, None, None] * np.ones((4, 5, 6)), "uint8")
    for volume in volumes:
        assert (cf.ndimage.gaussian_filter(volume, 3) == volume).all()


def test_an_integer_laplacian_wraps(array):
    x = array([0, 0, 100, 0, 0], "uint8")
    assert cf.ndimage.gaussian_laplace(x, 1).tolist() == [19, 0, 217, 0, 19]
    expected = np.array([19.74283, 0.2007459, -39.89435, 0.2007459, 19.74283])
    assert_close(cf.ndimage.gaussian_laplace(x, 1, output=np.float32), expected)


def test_an_upsampled_index_may_pass_32_bits(array):
    x = np.arange(5_000_000) % 1000
    result = cf.signal.upfirdn(array(np.ones(1001)), array(x), 1001, 1000)
    assert_close(result, x[np.arange(5_005_000) * 1000 // 1001])
