"""Inputs that are hard to compute in parts, for Dask's chunks and for streamed pieces."""

import numpy as np
import torch
from hypothesis import strategies as st
from layers import layer
from paths import Path

from cupy_fused._problem.conv import PADDING_MODES

HOST = Path("numpy")


def any_convolution(data, sizes_by_rank, wide_padding):
    """What `layer` gives, and the call's options."""

    def per_axis(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    rank, transposed = data.draw(st.integers(1, 2)), data.draw(st.booleans())
    shape = (2, 2, *per_axis(*sizes_by_rank[rank]))
    options = {"stride": per_axis(1, 4), "dilation": per_axis(1, 3)}
    widest = 4 if transposed else data.draw(st.sampled_from([4, wide_padding]))
    options["padding"] = list(zip(per_axis(0, widest), per_axis(0, widest), strict=True))
    if transposed:
        limits = map(max, options["stride"], options["dilation"])
        options["output_padding"] = [data.draw(st.integers(0, limit - 1)) for limit in limits]
    else:
        options["padding_mode"] = data.draw(st.sampled_from(PADDING_MODES))
    return *layer(HOST, shape, 2, per_axis(1, 4), 1, transposed, torch.float64), options


def hard_rows():
    """A narrow spread far from zero, a large constant, an outlier, and a NaN."""
    signs = np.resize(np.float32([1, -1]), 4096)
    rows = np.stack([100 + signs / 128, np.full(4096, 1e10, "f4"), 0 * signs, signs])
    rows[0, ::6] = 100  # No float32 is then the mean.
    rows[2, 0], rows[3, -1] = 1e4, np.nan
    return rows
