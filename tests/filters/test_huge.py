"""Filters on arrays past the reach of 32-bit offsets."""

import numpy as np
import pytest
from filter_calls import pair

from cupy_fused._runtime.gpu import cupy

# No power of two is a multiple of it, so an offset that wraps around meets other values.
PERIOD = 127


@pytest.mark.parametrize("shape", [(PERIOD * 370, PERIOD * 370), (PERIOD * 17_500_000,)])
def test_a_periodic_array_gives_a_periodic_result(gpu_path, shape):
    rng = np.random.default_rng(0)
    period = rng.integers(0, 256, (PERIOD,) * len(shape), "uint8")
    weights = rng.integers(-3, 4, (3,) * len(shape)).astype("float32")
    x = cupy.tile(cupy.asarray(period), [size // PERIOD for size in shape])
    assert x.size > 2**31
    for name, setting in ("ndimage.uniform_filter", 3), ("ndimage.correlate", weights):
        ours, theirs = pair(name)
        expected = cupy.asarray(theirs(period, setting, mode="wrap"))
        periods = ours(x, setting, mode="wrap").reshape(
            [n for a in shape for n in (a // PERIOD, PERIOD)]
        )
        assert (periods == expected.reshape((1, PERIOD) * len(shape))).all()
