"""Compares the filters without a GPU with SciPy's: processor time, and the results' distance.

It also shows the memory that a call takes beyond its result, as far as `tracemalloc` sees it.
Run from the checkout: `OPENBLAS_NUM_THREADS=1 python -m tools.numpy_filters [PART_OF_A_CALL]`.
"""

import os
import statistics
import sys
import time
import timeit
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

import cupy_fused

# The call, the shape and type of x, and the shape and type of w.
ROWS: list[tuple[Any, ...]] = [
    ("ndimage.gaussian_filter(x, 2)", (2048, 4096), "f4"),
    ("ndimage.gaussian_filter(x, 12)", (2048, 2048), "f4"),
    ("ndimage.gaussian_filter(x, 2)", (512, 512), "f4"),
    ("ndimage.gaussian_filter(x, 2)", (160, 160, 160), "f4"),
    ("ndimage.gaussian_filter(x, (3, 3, 0), output='f4')", (1080, 1920, 3), "u1"),
    ("ndimage.gaussian_filter(x, (0, 1.5, 1.5), output='f4')", (4, 1024, 1024), "u2"),
    ("ndimage.gaussian_filter(x, 2)", (2048, 2048), "f8"),
    ("ndimage.uniform_filter(x, 15)", (2048, 2048), "f4"),
    ("ndimage.sobel(x)", (2048, 2048), "f4"),
    ("ndimage.gaussian_gradient_magnitude(x, 1.5)", (128, 128, 128), "f4"),
    ("ndimage.gaussian_laplace(x, 3)", (2048, 2048), "f4"),
    ("ndimage.convolve(x, w)", (2048, 2048), "f4", (7, 7), "f4"),
    ("ndimage.convolve(x, w, mode='constant')", (768, 768), "f4", (31, 31), "f4"),
    ("ndimage.convolve(x, w, mode='constant')", (80, 80, 80), "f4", (9, 9, 9), "f4"),
    ("ndimage.convolve(x, w, mode='constant')", (1024, 1024), "f4", (15, 15), "c8"),
    ("signal.fftconvolve(x, w, 'same')", (4096, 4096), "f4", (129, 129), "f4"),
    ("signal.fftconvolve(x, w, 'same')", (256, 256, 256), "f4", (33, 33, 33), "f4"),
    ("signal.oaconvolve(x, w, 'same', axes=1)", (8, 1 << 20), "f4", (1, 1025), "f4"),
    ("signal.convolve(x, w, 'same')", (1 << 22,), "c8", (127,), "c8"),
    ("signal.resample_poly(x, 160, 147, axis=1)", (8, 882000), "f4"),
    ("signal.upfirdn(w, x, 1, 8)", (1 << 23,), "c8", (161,), "f4"),
    # Other shapes, axes, types and borders.
    ("ndimage.gaussian_filter(x, 2)", (128, 128), "f4"),
    ("ndimage.gaussian_filter(x, 1, mode='wrap')", (1080, 1920, 3), "u1"),
    ("ndimage.gaussian_filter(x, 1)", (24, 24, 48, 48), "c8"),
    ("ndimage.gaussian_filter(x, 100)", (1024, 1024), "f4"),
    ("ndimage.gaussian_filter1d(x, 1)", (1 << 22,), "f8"),
    ("ndimage.gaussian_filter1d(x, 1, axis=0)", (1 << 20, 4), "i2"),
    ("ndimage.uniform_filter(x, 3)", (2048, 2048), "u1"),
    ("ndimage.uniform_filter(x, 255)", (3000, 3000), "f4"),
    ("ndimage.uniform_filter(x, 1001)", (3000, 3000), "f4"),
    ("ndimage.uniform_filter(x, 51)", (200, 200, 200), "f4"),
    ("ndimage.uniform_filter1d(x, 100_000)", (1 << 22,), "f8"),
    ("ndimage.laplace(x)", (2000, 2000), "i2"),
    ("ndimage.correlate1d(x, w)", (2000, 2000), "f4", (2,), "f8"),
    ("ndimage.correlate(x, w)", (1080, 1920, 3), "u1", (3, 3, 1), "f8"),
    ("ndimage.correlate(x, np.eye(21), mode='mirror')", (2000, 2000), "f4"),
    ("signal.fftconvolve(x, w)", (1 << 21,), "f4", (1 << 21,), "f4"),
    ("signal.fftconvolve(x, w)", (1000, 1000), "c8", (1000, 1000), "c8"),
    ("signal.fftconvolve(x, w)", (24, 64, 64), "f4", (21, 31, 31), "f4"),
    ("signal.fftconvolve(x, w, 'valid')", (100,), "f8", (1 << 21,), "f8"),
    ("signal.fftconvolve(x, w, axes=0)", (4000, 1000), "f4", (300, 1000), "f4"),
    ("signal.oaconvolve(x, w)", (1 << 23,), "f4", (50_000,), "f4"),
    ("signal.oaconvolve(x, w)", (3000, 3000), "f4", (25, 25), "f4"),
    ("signal.convolve(x, w)", (1 << 23,), "f4", (3,), "f4"),
    ("signal.convolve(x, w)", (1 << 22,), "i2", (2000,), "i2"),
    ("signal.convolve(x, w, method='direct')", (1 << 17,), "f4", (10_000,), "f4"),
    ("signal.correlate(x, w, 'valid')", (1 << 20,), "f8", ((1 << 20) - 9,), "f8"),
    ("signal.correlate2d(x, w, 'valid')", (300, 300), "f4", (290, 290), "f4"),
    ("signal.convolve2d(x, w, 'same', 'symm')", (1000, 1000), "i8", (5, 5), "i8"),
    ("signal.resample_poly(x, 1, 3, padtype='line')", (1 << 21, 2), "i2"),
    ("signal.resample_poly(x, 48000, 44101)", (1 << 21,), "f4"),
    ("signal.upfirdn(w, x, 1001, 1000)", (1 << 22,), "f4", (1001,), "f4"),
    ("signal.upfirdn(w, x, 16)", (1 << 19,), "f4", (16,), "f4"),
    ("signal.upfirdn(w, x, 1, 1000)", (1 << 23,), "f4", (5,), "f4"),
    ("signal.upfirdn(w, x, 1, 10)", (1 << 23,), "f4", (5,), "f4"),
    ("signal.resample_poly(x, 1, 3, padtype='median')", (1 << 23,), "f4"),
    ("ndimage.uniform_filter(x, 100_000)", (100, 100), "f4"),
    ("ndimage.uniform_filter1d(x, 65, 0)", (160, 160, 3), "u1"),
    ("ndimage.uniform_filter1d(x, 65)", (128, 128), "f4"),
    ("ndimage.uniform_filter1d(x, 301, 0)", (600, 600), "f4"),
    ("ndimage.gaussian_laplace(x, 8)", (200, 200, 200), "f4"),
    ("signal.resample_poly(x, 1, 1)", (1 << 23,), "i2"),
    # Both arrays are large.
    ("signal.fftconvolve(x, w)", (1 << 26,), "f4", (1 << 26,), "f4"),
    ("signal.fftconvolve(x, w)", (2048, 2048), "f4", (2048, 2048), "f4"),
    ("signal.correlate(x, w, 'same')", (3_000_000,), "f8", (3_000_000,), "f8"),
    ("signal.convolve(x, w)", (1 << 22,), "i4", (1 << 22,), "i4"),
    # Small calls.
    ("ndimage.convolve(x, w)", (32, 32), "f4", (3, 3), "f4"),
    ("ndimage.convolve(x, w)", (64, 64), "f4", (5, 5), "f4"),
    ("ndimage.gaussian_filter(x, 1)", (32, 32), "f4"),
    ("ndimage.uniform_filter1d(x, 9)", (1000,), "f4"),
    ("signal.fftconvolve(x, w)", (1000,), "f4", (100,), "f4"),
    ("signal.upfirdn(w, x, 3, 2)", (1000,), "f4", (31,), "f4"),
]


def random(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    real, imaginary = np.random.default_rng(shape).standard_normal((2, *shape), "f4")
    kinds = {"c": real + 1j * imaginary, "u": (128 + 30 * real).clip(0, 255), "i": 30 * real}
    return kinds.get(np.dtype(dtype).kind, real).astype(dtype)


def bound(call: str, package: Any, arrays: dict[str, np.ndarray]) -> Callable[[], np.ndarray]:
    names = {"np": np, "ndimage": package.ndimage, "signal": package.signal}
    return eval(f"lambda: {call}", names | arrays)


def milliseconds(*calls: Callable[[], object]) -> list[float]:
    """The least of each. They take turns, so that a busy spell of the machine slows all alike."""
    rounds, end = [], time.process_time() + 0.5
    while len(rounds) < 3 or time.process_time() < end:
        number = max(int(1e-3 / max(rounds[-1])), 1) if rounds else 1
        timers = (timeit.Timer(call, timer=time.process_time) for call in calls)
        rounds.append([timer.timeit(number) / number for timer in timers])
    return [1000 * min(times) for times in zip(*rounds, strict=True)]


def with_extra_mebibytes(call: Callable[[], np.ndarray]) -> tuple[np.ndarray, float]:
    tracemalloc.start()
    result, peak = call(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, (peak - result.nbytes) / 2**20


if __name__ == "__main__":
    os.environ["CUPY_FUSED_DEVICE"] = "cpu"
    print("ours, ms    SciPy  ratio   error   MiB")
    ratios = []
    for call, *forms in (row for row in ROWS if "".join(sys.argv[1:]) in row[0]):
        arrays = dict(zip("xw", map(random, forms[::2], forms[1::2]), strict=False))
        own, other = (bound(call, package, arrays) for package in (cupy_fused, scipy))
        ours, theirs = milliseconds(own, other)
        (found, extra), wanted = with_extra_mebibytes(own), other()
        error = np.linalg.norm(1.0 * found - wanted) / np.linalg.norm(wanted)
        ratios.append(ours / theirs)
        figures = f"{ours:8.2f} {theirs:8.2f} {ratios[-1]:6.2f} {error:7.0e} {extra:5.0f} "
        print(figures, call, *forms)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, largest {max(ratios):.2f}")
