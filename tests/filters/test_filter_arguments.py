"""What the filters take beside SciPy's plain arrays and settings, and what they refuse."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from filter_calls import BACKGROUNDS, Draw, assert_close, pair, put, random, widened
from scipy import ndimage, signal

import cupy_fused as cf

pytestmark = pytest.mark.usefixtures("numpy_unless_asked")

_DRAW = Draw("arguments", 0)
X, W, V = (_DRAW.array(shape, "float64").copy() for shape in ((11, 14), (3, 4), 5))
POISON = 77.0

BAD_IMAGE_CALLS = [
    ("correlate", (X, V), {}),
    ("correlate", (X, W[:0]), {}),
    ("correlate", (X, W), {"axes": 0}),
    ("correlate", (X, W), {"origin": 2}),
    ("correlate", (X, W), {"origin": (0, 0, 0)}),
    ("correlate", (X, W), {"origin": 0.5}),
    ("correlate", (X, W), {"mode": ["wrap", "wrap"]}),
    ("correlate", (X, W + 1j), {}),
    ("convolve", (X, W), {"origin": (0, 2)}),
    ("convolve", (X, W), {"mode": "symmetric"}),
    ("convolve", (X, W), {"cval": 1j}),
    ("convolve", (X, W), {"cval": None}),
    ("correlate1d", (X, W), {}),
    ("correlate1d", (X, []), {}),
    ("correlate1d", (X, V), {"axis": 2}),
    ("correlate1d", (X, V), {"axis": 1.0}),
    ("convolve1d", (X, 2.0), {}),
    ("convolve1d", (X, V), {"origin": -3}),
    ("gaussian_filter", (X, (1, 2, 3)), {}),
    ("gaussian_filter", (X, None), {}),
    ("gaussian_filter", (X, np.inf), {}),
    ("gaussian_filter", (X[1:], 1), {}),
    ("gaussian_filter", (X + 1j, 1), {}),
    ("gaussian_filter", (X.astype(object), 1), {}),
    ("gaussian_filter", (X, 1), {"order": (0, -1)}),
    ("gaussian_filter", (X, 1), {"order": 1.5}),
    ("gaussian_filter", (X, 1), {"radius": (1, -1)}),
    ("gaussian_filter", (X, 1), {"radius": 1.5}),
    ("gaussian_filter", (X, 1), {"mode": ("wrap", "zork")}),
    ("gaussian_filter", (X, 1), {"axes": (0, -2)}),
    ("gaussian_filter", (X, 1), {"axes": (2,)}),
    ("gaussian_filter", (X, 1), {"axes": (0.5,)}),
    ("gaussian_filter1d", (X, 0), {}),
    ("gaussian_filter1d", (X, -1), {}),
    ("gaussian_filter1d", (X, np.nan), {}),
    ("gaussian_laplace", (X, 1), {"order": 1}),
    ("gaussian_gradient_magnitude", (X, (1,)), {"axes": (0,)}),
    ("uniform_filter", (X, 3), {"origin": (0, 2)}),
    ("uniform_filter1d", (X, 0), {}),
    ("uniform_filter1d", (X, 2.5), {}),
    ("sobel", (X, -3), {}),
    ("prewitt", (X,), {"mode": ("wrap",)}),
    ("laplace", (X,), {"mode": None}),
]

BAD_CALLS = [
    ("ndimage.laplace", (X,), {"output": "bool"}),
    ("ndimage.laplace", (X,), {"output": "zork"}),
    ("ndimage.laplace", (X,), {"output": complex}),
    ("ndimage.laplace", (X,), {"output": np.broadcast_to(0.0, X.shape)}),
    ("ndimage.laplace", (X + 1j,), {"output": float}),
    ("ndimage.correlate", (X + 1j, W), {"output": "float32"}),
    ("ndimage.correlate", (X, W + 1j), {"cval": 1j}),
    ("signal.convolve", (X, V), {}),
    ("signal.convolve", (V, 2), {}),
    ("signal.convolve", (V, []), {}),
    ("signal.convolve", (X, W), {"mode": "wrap"}),
    ("signal.correlate", (X, W), {"method": "fast"}),
    ("signal.correlate", (W, W.T), {"mode": "valid"}),
    ("signal.convolve2d", (V, V), {}),
    ("signal.convolve2d", (X, W), {"boundary": "reflect"}),
    ("signal.convolve2d", (X, W), {"fillvalue": 1j}),
    ("signal.correlate2d", (X, W), {"fillvalue": [1, 2]}),
    ("signal.correlate2d", (np.uint8([[1]]), np.uint8([[1, 2]])), {"fillvalue": 300}),
    ("signal.fftconvolve", (X, W), {"axes": 0}),
    ("signal.fftconvolve", (X, W), {"axes": ()}),
    ("signal.fftconvolve", (X, W), {"axes": [1.0]}),
    ("signal.oaconvolve", (X, W), {"axes": (0, 2)}),
    ("signal.oaconvolve", (X, W), {"axes": (0, 0)}),
    ("signal.upfirdn", (W, X), {}),
    ("signal.upfirdn", ([], X), {}),
    ("signal.upfirdn", (V, X, 0), {}),
    ("signal.upfirdn", (V, X), {"axis": 2}),
    ("signal.upfirdn", (V, X), {"mode": "mean"}),
    ("signal.resample_poly", (X, 1.5, 1), {}),
    ("signal.resample_poly", (X, "two", 1), {}),
    ("signal.resample_poly", (X, 2, 0), {}),
    ("signal.resample_poly", (X, 2, 1), {"axis": 2, "padtype": "mean"}),
    ("signal.resample_poly", (X, 2, 1), {"window": W}),
    ("signal.resample_poly", (X, 2, 1), {"window": "zork"}),
    ("signal.resample_poly", (X, 2, 1), {"padtype": "zork"}),
    ("signal.resample_poly", (X, 2, 1), {"padtype": "mean", "cval": 1}),
]


@pytest.mark.parametrize(("name", "args", "options"), BAD_CALLS)
def test_errors_have_scipys_types(name, args, options):
    ours, theirs = pair(name)
    with pytest.raises(Exception, match=r".") as expected:
        theirs(*args, **options)
    with pytest.raises(expected.type):
        ours(*args, **options)


@pytest.mark.parametrize(("name", "args", "options"), BAD_IMAGE_CALLS)
def test_a_refused_call_writes_nothing(name, args, options):
    ours, theirs = pair(f"ndimage.{name}")
    output = np.full(X.shape, POISON)
    with pytest.raises(Exception, match=r".") as expected:
        theirs(*args, output=output.copy(), **options)
    with pytest.raises(expected.type):
        ours(*args, output=output, **options)
    assert (output == POISON).all()


def test_output_is_any_view(public_path):
    memory = put(public_path, np.full((14, 22), POISON, "float32"))
    output = memory[::-1, ::2].T
    assert cf.ndimage.gaussian_filter(put(public_path, X), 1, output=output) is output
    assert_close(output, ndimage.gaussian_filter(X, 1))
    assert (memory[:, 1::2] == POISON).all()


@pytest.mark.parametrize(("name", "second"), [("gaussian_filter", 2), ("correlate", W)])
def test_output_may_be_or_overlap_the_input(public_path, name, second):
    ours, theirs = pair(f"ndimage.{name}")
    for rows in slice(None, -1), slice(1, None), slice(None, 0, -1):
        memory = put(public_path, X.copy())
        output = memory[rows]
        assert ours(memory[:-1], put(public_path, second), output=output) is output
        assert_close(output, theirs(X[:-1], second))


def test_output_may_hold_the_weights_or_belong_to_another_library():
    memory = X.copy()
    cf.ndimage.convolve(X, memory[:3, :4], output=torch.from_numpy(memory))
    assert_close(memory, ndimage.convolve(X, X[:3, :4]))


def test_a_real_output_type_is_promoted_with_a_warning_each_time():
    for _ in range(2):
        with pytest.warns(UserWarning, match="promoting") as caught:
            result = cf.ndimage.correlate(X, W + 1j, output=np.float32)
        assert (result.dtype, caught[0].filename) == ("complex64", __file__)


def test_the_fft_method_warns_of_a_nan():
    with pytest.warns(RuntimeWarning, match="NaN"):
        cf.signal.convolve([1, np.nan, 3], [1, 1], method="fft")


def test_settings_count_by_their_values():
    """The second of each pair would find the first's prepared call, if only layouts counted."""
    sigmas = np.array([1.0, 2.0])
    for make in np.array, torch.tensor, iter, lambda values: [np.array(each) for each in values]:
        for values in sigmas, sigmas[::-1]:
            result = cf.ndimage.gaussian_filter(X, make(values.tolist()), axes=range(2))
            assert_close(result, ndimage.gaussian_filter(X, values))


def test_lists_and_numbers_are_data(public_path):
    assert cf.ndimage.correlate1d((1, 2, 3), range(3)).tolist() == [5, 8, 9]
    assert cf.signal.convolve([1] * 20_000, [1, 1]).sum() == 40_000
    assert repr(cf.signal.fftconvolve(2, 3.5)) == "np.float64(7.0)"
    x = put(public_path, X)
    for weights in W, W.tolist():
        result = cf.signal.convolve2d(x, weights)
        assert type(result) is type(x)
        assert_close(result, signal.convolve2d(X, W))


@pytest.mark.parametrize("x", [X.astype(">f8"), X[::-1, ::3], np.broadcast_to(X[0], X.shape)])
def test_data_as_users_have_it(public_path, x):
    assert_close(cf.ndimage.sobel(x), ndimage.sobel(x))


def test_a_local_variance_needs_no_temporary(public_path):
    x = put(public_path, X)
    mean = cf.ndimage.uniform_filter(x, 5)
    squared = mean * mean
    cf.ndimage.uniform_filter(x, 5, mean, pre=np.square, post=lambda y: y - squared)
    assert_close(mean, ndimage.generic_filter(X, np.var, 5))


def test_the_fill_follows_pre_and_the_conversion_follows_post(public_path):
    x = put(public_path, np.array([10, 200, 30], "uint8"))
    options = {"mode": "constant", "cval": 1, "pre": cf.Mul(2), "post": cf.Clamp(0, 255)}
    assert cf.ndimage.correlate1d(x, [1, 0, -1], **options).tolist() == [0, 0, 255]


def test_post_sees_the_results_shape(public_path):
    expected = signal.resample_poly(X, 3, 2, window=V)
    term = put(public_path, np.ones(expected.shape))
    result = cf.signal.resample_poly(put(public_path, X), 3, 2, window=V, post=cf.Add(term))
    assert_close(result, expected + 1)


def test_a_complex_step_makes_the_result_complex(public_path):
    samples, carrier = np.arange(40, dtype="int16"), np.exp(1j * np.arange(40))
    x, mixing = put(public_path, samples), cf.Mul(put(public_path, carrier))
    result = cf.signal.resample_poly(x, 1, 4, pre=mixing)
    assert_close(result, signal.resample_poly(samples * carrier, 1, 4))
    assert_close(
        cf.ndimage.uniform_filter(x, pre=mixing), ndimage.uniform_filter(samples * carrier)
    )
    with pytest.raises(RuntimeError, match="output must have a complex type"):
        cf.ndimage.uniform_filter(x, output=float, post=mixing)


def test_norms_are_refused():
    with pytest.raises(TypeError, match="post takes only steps that work on single elements"):
        cf.ndimage.laplace(X, post=["relu", cf.InstanceNorm()])


def test_a_fill_beyond_float32_keeps_its_size(public_path):
    x = put(public_path, np.zeros(3, "float32"))
    weights = put(public_path, np.float32([1e-20, 0, 0]))
    result = cf.ndimage.correlate1d(x, weights, mode="constant", cval=1e50)
    assert_close(result, np.array([1e30, 0, 0]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_tensors_give_tensors(public_path, dtype):
    x = public_path.random(11, 14, dtype=dtype)
    expected = torch.from_numpy(ndimage.gaussian_filter(x.double().cpu().numpy(), 1))
    result = cf.ndimage.gaussian_filter(x, 1, output=torch.float32)
    assert (result.device, cf.ndimage.gaussian_filter(x, 1).dtype) == (x.device, dtype)
    assert_close(result.cpu(), expected.numpy())


@pytest.mark.parametrize("padtype", BACKGROUNDS)
def test_a_background_is_that_of_pre_in_any_library(padtype):
    jnp, da = pytest.importorskip("jax.numpy"), pytest.importorskip("dask.array")
    values = np.uint8(np.arange(20).reshape(10, 2) ** 2)
    for pre, prepared in ((), values * 1.0), (np.sqrt, np.sqrt(values * 1.0)):
        expected = signal.resample_poly(prepared, 3, 2, padtype=padtype)
        arrays = values, torch.tensor(values), jnp.float32(values), da.from_array(values)
        for x in arrays:
            result = cf.signal.resample_poly(x, 3, 2, padtype=padtype, pre=pre)
            assert type(result) is type(x)
            assert_close(np.asarray(result), expected)


@pytest.mark.parametrize("padtype", BACKGROUNDS)
@pytest.mark.parametrize(("dtype", "window"), [("f4", "f8"), ("f2", "f4"), ("c8", "f8")])
def test_a_background_is_as_precise_as_the_result(public_path, padtype, dtype, window):
    """SciPy takes it in the type of `x`."""
    da = pytest.importorskip("dask.array")
    x, h = random(12, 3, dtype=dtype), random(9, dtype=window)
    for pre, factor in ((), 1), (cf.Mul(0.3), 0.3):
        expected = signal.resample_poly(widened(x) * factor, 3, 2, 0, widened(h), padtype)
        for given in put(public_path, x), torch.tensor(x).to(public_path.device), da.from_array(x):
            result = cf.signal.resample_poly(given, 3, 2, 0, h, padtype, pre=pre)
            assert_close(result.cpu() if torch.is_tensor(result) else result, expected)


def test_a_background_reaches_the_kernels_in_float64(kernel_path):
    x, h = random(40, dtype="f4"), random(9)
    result = cf.signal.resample_poly(put(kernel_path, x), 3, 2, 0, h, "mean")
    assert_close(result, signal.resample_poly(widened(x), 3, 2, 0, h, "mean"))


@pytest.mark.parametrize("chunks", [((5, 0, 7), (5,)), ((12,), (2, 0, 3))])
def test_a_background_of_empty_chunks(chunks):
    da, x = pytest.importorskip("dask.array"), np.random.default_rng(0).standard_normal((12, 5))
    result = cf.signal.resample_poly(da.from_array(x, chunks), 3, 2, padtype="minimum")
    assert_close(result.compute(), signal.resample_poly(x, 3, 2, padtype="minimum"))


def test_dask_arrays_stay_lazy():
    da = pytest.importorskip("dask.array")
    reads = []
    x = da.from_array(X, chunks=6).map_blocks(lambda c: reads.append(1) or c, meta=X[:0, :0])
    smooth = cf.ndimage.gaussian_filter(x, 1, output=np.float32)
    resampled = cf.signal.resample_poly(x, 2, 1, padtype="mean")
    assert not reads
    assert_close(smooth.compute(), ndimage.gaussian_filter(X, 1))
    assert_close(resampled.compute(), signal.resample_poly(X, 2, 1, padtype="mean"))


@pytest.mark.parametrize(
    ("name", "args", "options", "title"),
    [
        ("ndimage.gaussian_filter", (X, 2), {"output": np.float32}, "float32[11, 14]"),
        ("signal.fftconvolve", ([1.0, 2.0], V), {}, "float64[6]"),
        ("signal.upfirdn", (V, X, 2), {}, "float64[11, 31]"),
        ("signal.resample_poly", (X, 2, 1), {"padtype": "median"}, "float64[22, 14]"),
    ],
)
def test_explain_takes_filters(name, args, options, title):
    plan = cf.explain(pair(name)[0], *args, card="H100", **options)
    assert f"-> {title}" in str(plan).splitlines()[0]
    assert plan.sources


def test_only_designing_a_filter_imports_scipy():
    script = (
        "import sys, cupy_fused as cf; cf.ndimage.gaussian_filter([1.0], 1);"
        "cf.signal.resample_poly([1.0], 2, 1, window=[1, 1]); cf.signal.fftconvolve([1.0], [1.0]);"
        "assert not {'scipy.signal', 'scipy.ndimage'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def test_a_fill_that_would_be_rounded_is_refused():
    with pytest.raises(ValueError, match="fillvalue"):
        cf.signal.convolve2d([[1]], [[1, 1]], fillvalue=2**60 + 1)


def test_a_step_far_beyond_the_signal_needs_no_memory(public_path):
    result = cf.signal.upfirdn(put(public_path, V), put(public_path, X), 1, 2**40)
    assert_close(result, signal.upfirdn(V, X, 1, 2**40))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_has_a_background():
    result = cf.signal.resample_poly(np.matrix(X), 2, 3, padtype="mean")
    assert_close(result, signal.resample_poly(X, 2, 3, padtype="mean"))


def test_a_window_may_be_a_dask_array():
    da = pytest.importorskip("dask.array")
    result = cf.signal.resample_poly(da.from_array(X, 3), 2, 3, window=da.from_array(V, 2))
    assert_close(result.compute(), signal.resample_poly(X, 2, 3, window=V))
