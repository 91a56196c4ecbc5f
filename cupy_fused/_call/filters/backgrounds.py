"""The statistics that `resample_poly` pads with, from the array's own library."""

import sys
from typing import Any

import numpy as np

from ..._problem.layout import is_integer_type
from ...steps import Steps
from ..entry import Diversion
from ..tracing import listed
from . import separable
from .entry import as_array, filtered, shape_of, type_of
from .medians import medians
from .settings import axis_index

_NUMPY_NAMES = {"mean": "mean", "median": "median", "minimum": "min", "maximum": "max"}


def background_of(x: Any, axis: Any, padtype: str, pre: Steps) -> Any:
    """Of each line of what `pre` makes, with one element along the axis."""
    is_probe = isinstance(x, Diversion) and not x.computes
    x = x.x if isinstance(x, Diversion) else as_array(x)
    x = np.asarray(x) if isinstance(x, np.matrix) else x  # Its statistics have no keepdims.
    axis = axis_index(axis, len(shape_of(x, "x")))
    if is_probe:  # Only the layout matters.
        return x[(slice(None),) * axis + (slice(1),)] * 1.0
    is_tensor = isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))
    has_integers = is_integer_type(type_of(x, "x"))
    if listed(pre) or not hasattr(x, "mean") or (is_tensor and has_integers):
        x = filtered(separable.copy, x, None, (), pre, (), "float64" if has_integers else None)
    if hasattr(x, "rechunk") and any(0 in sizes for sizes in x.chunks):
        # Dask cannot join the extremes of empty chunks with the others.
        x = x.rechunk(tuple(tuple(filter(None, sizes)) or (0,) for sizes in x.chunks))
    if padtype == "median" and isinstance(x, np.ndarray):
        return medians(x, axis)
    if not is_tensor:
        return getattr(np, _NUMPY_NAMES[padtype])(x, axis=axis, keepdims=True)
    if padtype == "median":  # PyTorch's is the lower of two middles.
        return (x.median(axis, True).values - (-x).median(axis, True).values) / 2
    return {"mean": x.mean, "minimum": x.amin, "maximum": x.amax}[padtype](axis, True)
