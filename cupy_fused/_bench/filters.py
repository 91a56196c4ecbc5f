"""Times SciPy's filters on CuPy arrays by the wall clock, beside `cupyx.scipy`."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from .._problem.layout import Shape
from .._runtime.gpu import cupy
from . import distance, measuring
from .report import Row

_BOUNDS = {"float32": 1e-5, "float64": 1e-12}

WEIGHTS = object()
X = object()


class Spelling(NamedTuple):
    function: str
    arguments: tuple[Any, ...]
    """`X` and `WEIGHTS` stand for the arrays."""
    options: dict[str, Any]

    def bound(self, package: str, arrays: dict[object, Any]) -> Callable[[], Any]:
        module, name = self.function.split(".")
        function = getattr(import_module(f"{package}.{module}"), name)
        return partial(
            function, *(arrays.get(each, each) for each in self.arguments), **self.options
        )


def _call(function: str, *arguments: Any, **options: Any) -> Spelling:
    return Spelling(function, arguments, options)


class Filtering(NamedTuple):
    call: Spelling
    x: Shape
    dtype: str = "float32"
    weights: Shape = (1,)
    weight_type: str = "float32"
    others: Sequence[Spelling] = ()
    """Further ways to the same result, which only the peer is timed on."""


_IMAGE, _HALF_IMAGE, _CUBE = (8192, 8192), (4096, 4096), (256, 256, 256)
_gaussian = partial(_call, "ndimage.gaussian_filter", X)
_WITH_ZEROS = _call("ndimage.convolve", X, WEIGHTS, mode="constant")
_FFT = _call("signal.fftconvolve", X, WEIGHTS, "same")
_OVERLAP = _call("signal.oaconvolve", X, WEIGHTS, "same")

FILTERS = {
    "gaussian_2d": Filtering(_gaussian(2), _IMAGE),
    "gaussian_2d_wide": Filtering(_gaussian(12), _IMAGE),
    "gaussian_2d_small": Filtering(_gaussian(2), (512, 512)),
    "gaussian_3d": Filtering(_gaussian(2), (512, 512, 512)),
    "gaussian_rgb": Filtering(_gaussian((3, 3, 0), output="float32"), (4320, 7680, 3), "uint8"),
    "gaussian_stack": Filtering(
        _gaussian((0, 1.5, 1.5), output="float32"), (128, 1024, 1024), "uint16"
    ),
    "gaussian_float64": Filtering(_gaussian(2), _IMAGE, "float64"),
    "uniform_2d": Filtering(_call("ndimage.uniform_filter", X, 15), _IMAGE),
    "sobel_2d": Filtering(_call("ndimage.sobel", X), _IMAGE),
    "gradient_magnitude_3d": Filtering(
        _call("ndimage.gaussian_gradient_magnitude", X, 1.5), (384, 384, 384)
    ),
    "gaussian_laplace_2d": Filtering(_call("ndimage.gaussian_laplace", X, 3), _IMAGE),
    "convolve_7x7": Filtering(_call("ndimage.convolve", X, WEIGHTS), _IMAGE, weights=(7, 7)),
    "convolve_31x31": Filtering(_WITH_ZEROS, _HALF_IMAGE, weights=(31, 31), others=[_FFT]),
    "convolve_9x9x9": Filtering(_WITH_ZEROS, _CUBE, weights=(9, 9, 9), others=[_FFT]),
    "gabor_complex": Filtering(_WITH_ZEROS, _HALF_IMAGE, "float32", (15, 15), "complex64", [_FFT]),
    "psf_129x129": Filtering(_FFT, _HALF_IMAGE, weights=(129, 129), others=[_OVERLAP]),
    "psf_33x33x33": Filtering(_FFT, _CUBE, weights=(33, 33, 33)),
    "fir_1025": Filtering(
        _OVERLAP._replace(options={"axes": 1}),
        (64, 2**20),
        weights=(1, 1025),
        others=[_FFT._replace(options={"axes": 1})],
    ),
    "fir_complex_127": Filtering(
        _call("signal.convolve", X, WEIGHTS, "same"),
        (2**25,),
        "complex64",
        (127,),
        "complex64",
        [_OVERLAP, _call("signal.convolve", X, WEIGHTS, "same", "direct")],
    ),
    "resample_44k_48k": Filtering(
        _call("signal.resample_poly", X, 160, 147, axis=1), (64, 882_000)
    ),
    "decimate_complex": Filtering(
        _call("signal.upfirdn", WEIGHTS, X, 1, 8), (2**26,), "complex64", (161,)
    ),
}

LARGE_FILTERS = {"convolve_129x129": Filtering(_WITH_ZEROS, _HALF_IMAGE, weights=(129, 129))}
"""Each element keeps its own bound, so no FFT may stand in."""


def measure(name: str, row: Filtering, bytes_per_second: float, with_peer: bool) -> Row:
    """The error is the distance from `cupyx.scipy` in float64."""
    arrays = {X: _random(row.x, row.dtype), WEIGHTS: _random(row.weights, row.weight_type)}
    ours = row.call.bound("cupy_fused", arrays)
    doubled = {key: a.astype(cupy.result_type(a, "float64")) for key, a in arrays.items()}
    options = {key: value for key, value in row.call.options.items() if key != "output"}
    result, expected = ours(), row.call._replace(options=options).bound("cupyx.scipy", doubled)()
    error = distance.relative_error([result], [expected])
    floor_ms = 1000 * (arrays[X].nbytes + result.nbytes) / bytes_per_second
    timed = Row(name, error, _BOUNDS[result.real.dtype.name], floor_ms)
    del doubled, result, expected
    if error <= timed.error_bound:
        timed.ms = measuring.wall_milliseconds(ours)
        peers = [each.bound("cupyx.scipy", arrays) for each in (row.call, *row.others)]
        if times := [measuring.wall_milliseconds(peer) for peer in peers if with_peer]:
            timed.peers_ms = {"cupyx.scipy": times[0], "its best spelling": min(times)}
    cupy.fft.config.get_plan_cache().clear()
    return timed


def _random(shape: Shape, dtype: str) -> Any:
    values = measuring.normal(shape)
    if dtype.startswith("complex"):
        values = values + 1j * measuring.normal(shape)
    return ((128 + 30 * values).clip(0, 255) if dtype.startswith("uint") else values).astype(dtype)
