"""Seeded calls of every filter, and their comparison with SciPy in float64."""

from functools import partial

import numpy as np
from oracle import BOUNDS
from scipy import ndimage, signal

import cupy_fused as cf
from cupy_fused._runtime.gpu import cupy

MODES = ("reflect", "constant", "nearest", "mirror", "wrap")
MODES += ("grid-mirror", "grid-constant", "grid-wrap")
EXTENSIONS = ("constant", "edge", "wrap", "symmetric", "reflect")
EXTENSIONS += ("smooth", "line", "antisymmetric", "antireflect")
BACKGROUNDS = ("mean", "median", "minimum", "maximum")
FLOATS = ("float32", "float32", "float64", "complex64", "complex128")
INTEGERS = ("uint8", "int8", "uint16", "int16", "int32", "int64")


def put(path, value):
    on_card = path.place == "gpu" and isinstance(value, np.ndarray)
    return cupy.asarray(value) if on_card else value


def fetched(array):
    return array.get() if hasattr(array, "get") else np.asarray(array)


def pair(name):
    """Ours and SciPy's, for a name such as `signal.convolve`."""
    module, function = name.split(".")
    theirs = {"ndimage": ndimage, "signal": signal}[module]
    return getattr(getattr(cf, module), function), getattr(theirs, function)


def widened(value):
    is_float = isinstance(value, np.ndarray) and value.dtype.kind in "fc"
    return value.astype(np.promote_types(value.dtype, "float64")) if is_float else value


def random(*shape, dtype=float):
    real, imaginary = np.random.default_rng(shape).standard_normal((2, *shape))
    kinds = {"c": real + 1j * imaginary, "i": 100 * real}
    return kinds.get(np.dtype(dtype).kind, real).astype(dtype)


def spoilt(x):
    x = x.copy()
    places = np.random.default_rng(0).integers(0, x.size, 4)
    x.flat[[*places, places[0] - 1]] = np.inf, -np.inf, np.nan, np.inf, np.inf
    return x


def assert_close(result, expected, scale=0.0, strict=False):
    """`scale` is the size of the terms, for sums that cancel. A NaN or an infinity must match.

    With `strict` the types must too, and each element is also held to a bound of its own.
    """
    result = fetched(result)
    assert result.shape == expected.shape
    finite = np.isfinite(expected)
    if strict:
        assert result.dtype == expected.dtype
        for part in np.real, np.imag:
            np.testing.assert_allclose(part(result), part(expected), rtol=1e-11, atol=1e-11)
        result, expected, finite = result[finite], expected[finite], ...
    largest = max(scale, abs(expected[finite]).max(initial=0))
    bound = 0 if result.dtype.kind in "biu" else BOUNDS[result.real.dtype.name] * largest
    np.testing.assert_allclose(result, expected, rtol=0, atol=bound)


assert_same = partial(assert_close, strict=True)


def check(path, name, *args, **options):
    """An integer result must be exact. The arrays must stay as they are."""
    ours, theirs = pair(name)
    given = [put(path, each.copy()) if isinstance(each, np.ndarray) else each for each in args]
    result = ours(*given, **{key: put(path, value) for key, value in options.items()})
    expected = theirs(*args, **options)
    assert result.dtype == expected.dtype
    assert result.flags.c_contiguous
    for before, after in zip(args, given, strict=True):
        np.testing.assert_array_equal(fetched(after), before)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(fetched(result), expected, strict=True)
        return
    precise = {key: widened(value) for key, value in options.items()}
    if "output" in options:
        precise["output"] = np.promote_types(expected.dtype, "float64")
    scale = max(abs(each * 1.0).max(initial=0) for each in args if isinstance(each, np.ndarray))
    assert_close(result, theirs(*map(widened, args), **precise), scale)


class Draw:
    """Sizes are mostly tiny, so that filters exceed axes. One axis in a few spans several tiles."""

    def __init__(self, name, seed):
        self.rng = np.random.default_rng([seed, *name.encode()])

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def shape(self, rank=None, least=1):
        sizes = [self.between(least, 9) for _ in range(rank or self.between(1, 4))]
        for axis in self.rng.permutation(len(sizes))[: self.pick((0, 0, 1, 2))]:
            sizes[axis] = self.between(30, 150 if len(sizes) < 4 else 40)
        return tuple(sizes)

    def array(self, shape, dtype):
        if dtype in INTEGERS:
            limits = np.iinfo(dtype)
            least, most = max(limits.min, -(10**5)), min(limits.max, 10**5)
            return self.rng.integers(least, most, shape, dtype, endpoint=True)
        values = self.rng.standard_normal(shape)
        imaginary = 1j * self.rng.standard_normal(shape) if "complex" in dtype else 0
        return (values + imaginary).astype(dtype, order=self.pick("CCCF"))

    def axis(self, rank):
        return self.between(-rank, rank - 1)

    def axes(self, rank):
        """The argument, and how many it names."""
        if self.pick((True, False)):
            return None, rank
        chosen = self.rng.permutation(rank)[: self.between(1, rank)].tolist()
        return [axis - self.pick((0, rank)) for axis in chosen], len(chosen)

    def each(self, count, choices):
        """One value for all axes, or one for each."""
        values = [self.pick(choices) for _ in range(count)]
        return self.pick((values[0], values, tuple(values)))

    def origin(self, taps):
        return self.between(-(taps // 2), (taps - 1) // 2)

    def fill(self, dtype):
        return self.pick((0, 3, 2 - 1j) if "complex" in dtype else (0, 3))


def ndimage_call(name, seed):
    """Integer results are drawn only where SciPy's sums are exact."""
    draw = Draw(name, seed)
    is_exact = "gaussian" not in name and "uniform" not in name
    dtype = draw.pick(FLOATS + INTEGERS[seed % 2 :: 2])
    x = draw.array(draw.shape(), dtype)
    rank, (axes, count) = x.ndim, draw.axes(x.ndim)
    args, options = [x], {"mode": draw.pick(MODES), "cval": draw.fill(dtype)}
    if name.endswith("1d") or name in ("sobel", "prewitt"):
        options["axis"], count = draw.axis(rank), 1 if name.endswith("1d") else rank
    else:
        options["axes"] = axes
    if not name.endswith("1d") and name not in ("correlate", "convolve"):
        options["mode"] = draw.each(count, MODES)

    def each(choices, count=count):
        return draw.pick(choices) if name.endswith("1d") else draw.each(count, choices)

    if name.startswith(("correlate", "convolve")):
        sizes = [draw.between(1, 12 if count == 1 else 4) for _ in range(count)]
        if dtype in INTEGERS:
            weights = draw.rng.integers(-8, 9, sizes) / 4
        else:
            weights = draw.array(sizes, draw.pick(FLOATS))
        origins = [draw.origin(min(sizes)) for _ in sizes]
        options["origin"] = origins[0] if name.endswith("1d") else origins
        args.append(weights)
    elif name.startswith("gaussian"):
        args.append(each((0.6, 1, 2.5), rank if name.endswith("magnitude") else count))
        if name.startswith("gaussian_filter"):
            options["order"] = each((0, 0, 1, 2, 3))
            options["radius"] = each((None, None, 0, 3))
        options["truncate"] = draw.pick((4.0, 2.3))
    elif name.startswith("uniform"):
        args.append(each((3, 4, 7, 12)))
        options["origin"] = each((-1, 0, 1))

    is_complex = any(map(np.iscomplexobj, args))
    if name.endswith("magnitude") and is_complex:  # The root jumps where its argument is negative.
        args[0], options["cval"] = x.real + 0.1j * x.real, 0
    if dtype in INTEGERS:
        options["output"] = draw.pick(("float32", "float64", *[dtype, "int32"] * 2 * is_exact))
    elif not is_complex and draw.pick((True, False, False)):
        options["output"] = draw.pick((np.float32, np.dtype("float64")))
    return args, options


def signal_call(name, seed):
    draw = Draw(name, seed)
    kinds = draw.pick((FLOATS, FLOATS, INTEGERS, FLOATS + INTEGERS))
    first, second = draw.pick(kinds), draw.pick(kinds)
    if name in ("upfirdn", "resample_poly"):
        return _resampling_call(draw, name, first, second)

    shape, mode = (
        draw.shape(2 if name.endswith("2d") else None),
        draw.pick(("full", "same", "valid")),
    )
    taps = [draw.between(1, 40 if len(shape) == 1 else 5) for _ in shape]
    if mode == "valid":
        taps = list(map(min, taps, shape))
    options = {"mode": mode}
    if name.endswith("2d"):
        options["boundary"] = draw.pick(("fill", "wrap", "symm"))
        options["fillvalue"] = draw.fill(first + second)
    elif name in ("convolve", "correlate"):
        options["method"] = draw.pick(("auto", "direct", "fft"))
    else:
        options["axes"] = axes = draw.axes(len(shape))[0]
        for axis, size in enumerate(shape):
            if axes is not None and axis not in axes and axis - len(shape) not in axes:
                taps[axis] = draw.pick((1, size))
    # There SciPy forgets to conjugate when it exchanges the arrays.
    is_faulty = (name, mode) == ("correlate2d", "valid") and "complex" in first + second
    if draw.pick((True, False, False)) and not is_faulty:
        shape, taps = taps, shape
    if options.get("method") == "fft" and first in INTEGERS and second in INTEGERS:
        first = second = "int64"  # SciPy's rounded sums do not wrap reliably.
        return [draw.array(shape, "int8").astype(first), draw.array(taps, "int8")], options
    if options.get("method") == "auto" and first in INTEGERS and second in INTEGERS:
        options["method"] = "direct"
    if options.get("method", "direct") != "direct" or "axes" in options:
        # SciPy transforms a float32 array in float32, even beside an integer one.
        first, second = (
            "float64" if each in INTEGERS and kinds != INTEGERS else each
            for each in (first, second)
        )
    return [draw.array(shape, first), draw.array(taps, second)], options


def _resampling_call(draw, name, first, second):
    x = draw.array(draw.shape(draw.between(1, 3), least=2), first)
    h = draw.array(draw.between(1, 30), "float32" if second in INTEGERS else second)
    up, down, axis = draw.between(1, 7), draw.between(1, 7), draw.axis(x.ndim)
    if name == "upfirdn":
        mode = draw.pick(("constant",) * 3 + EXTENSIONS)
        return [h, x, up, down], {"axis": axis, "mode": mode, "cval": draw.fill(first)}
    # SciPy subtracts an integer minimum or maximum in its own type.
    padtype = draw.pick(EXTENSIONS + (BACKGROUNDS[:2] if first in INTEGERS else BACKGROUNDS) * 2)
    window = draw.pick((("kaiser", 5.0), "hann", h))
    cval = draw.pick((None, 2.0)) if padtype == "constant" else None
    return [x, up, down], {"axis": axis, "window": window, "padtype": padtype, "cval": cval}
