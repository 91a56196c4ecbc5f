"""The statistics that `resample_poly` pads with."""

import sys
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from ..._host.boxed import backgrounds
from ..._large import streaming
from ..._problem.layout import COMPLEX_TYPES, WIDE_TYPES, is_integer_type, resized
from ..._problem.problem import Problem
from ..._runtime import Prepared, is_array
from ..._runtime.placement import device_for_host_arrays
from ..._runtime.rehearsal import present_rehearsal
from ...steps import Add, Steps
from ..checks import Checker
from ..entry import Diversion, is_traced
from ..signature import Signature
from ..tracing import listed
from . import resampling, separable
from .entry import as_array, filtered, shape_of, type_of
from .settings import axis_index

_NUMPY_NAMES = {"median": "median", "minimum": "min", "maximum": "max"}


def resampled_around(
    x: Any, weights: Any, settings: tuple[Any, ...], pre: Steps, post: Steps
) -> Any:
    """Takes each line's statistic away before the filter, and adds it again."""
    up, down, axis, _, padtype, _ = settings
    x = as_array(x)
    if _may_go_in_boxes(x):
        factor = 1 if weights is None else resampling.lowest_terms(up, down)[0]
        diverted = _InBoxes(x, str(padtype), factor)
        if (
            result := filtered(resampling.polyphase, diverted, weights, settings, pre, post)
        ) is not None:
            return result
    has_axes = weights is not None and type(weights) is not tuple
    background = _background(
        x, axis, padtype, pre, has_axes and type_of(weights, "window") in WIDE_TYPES
    )
    # The factor is a float so that an unsigned background does not wrap.
    steps = (*listed(pre), Add(background * -1.0)), (Add(background), *listed(post))
    return filtered(resampling.polyphase, x, weights, settings, *steps)


def _may_go_in_boxes(x: Any) -> bool:
    torch, kind = sys.modules.get("torch"), type(x)
    if (torch is not None and is_traced(torch)) or not is_array(kind):
        return False
    return prod(shape_of(x, "x")) > backgrounds.BOX_ELEMENTS and not present_rehearsal()


class _InBoxes(Diversion):
    """Where NumPy computes the call, it needs no array of statistics, and none for `pre`."""

    def __init__(self, x: Any, padtype: str, factor: int) -> None:
        self.x, self._padtype, self._factor = x, padtype, factor

    def take(self, check: Callable[[Checker], Prepared]) -> Any:
        """None anywhere else."""
        signature = Signature(())
        signature.index_of("x", self.x)
        if signature.arrays[0].device is not None or device_for_host_arrays() is not None:
            return None
        prepared = check(Checker(signature, self.x))
        if prepared.recorded or prepared.device is not None:
            return None
        assert isinstance(prepared.problem, Problem)
        result, pointer = prepared.allocate()
        arrays = [
            *map(signature.array, prepared.slots),
            prepared.every_form[-1].at(result, pointer),
        ]
        views, dtypes = [array.as_numpy() for array in arrays], [array.dtype for array in arrays]
        with streaming.watched(shows_progress=True):
            task = prepared.problem, views, dtypes, prepared.scalars
            backgrounds.resample_around(*task, self._padtype, self._factor)
        return prepared.library.finish(self.x, result)


def _background(x: Any, axis: Any, padtype: str, pre: Steps, is_wide: bool) -> Any:
    """Of each line of what `pre` makes, by the array's own library, as precisely as the result."""
    is_probe = isinstance(x, Diversion) and not x.computes
    x = x.x if isinstance(x, Diversion) else x
    shape, own = shape_of(x, "x"), type_of(x, "x")
    axis = axis_index(axis, len(shape))
    if is_probe:  # Only the layout matters.
        return x[(slice(None),) * axis + (slice(1),)] * 1.0
    is_wide = is_wide or own in WIDE_TYPES or is_integer_type(own)
    dtype = (COMPLEX_TYPES if own in COMPLEX_TYPES else ("float32", "float64"))[int(is_wide)]
    torch: Any = sys.modules.get("torch")
    is_tensor = isinstance(x, getattr(torch, "Tensor", ()))
    # The mean of two middles is taken in their own type, unless they are integers.
    rounds = padtype == "median" and not (is_integer_type(own) or isinstance(x, np.ndarray))
    is_unfit = own != dtype and (rounds or (is_tensor and is_integer_type(own)))
    if listed(pre) or not hasattr(x, "mean") or is_unfit:
        x = filtered(separable.copy, x, None, (dtype,), pre, ())
        dtype = type_of(x, "x")
    if isinstance(x, np.ndarray):
        result = np.zeros(resized(shape, axis, 1), dtype)
        return backgrounds.backgrounds(np.asarray(x), axis, padtype, result) if x.size else result
    if hasattr(x, "rechunk") and any(0 in sizes for sizes in x.chunks):
        # Dask cannot join the extremes of empty chunks with the others.
        x = x.rechunk(tuple(tuple(filter(None, sizes)) or (0,) for sizes in x.chunks))
    if not is_tensor:
        if padtype == "mean":
            return np.mean(x, axis, None if is_integer_type(own) else dtype, keepdims=True)
        return getattr(np, _NUMPY_NAMES[padtype])(x, axis=axis, keepdims=True)
    if padtype == "mean":
        # Unlike that of `mean`, this gradient takes no memory.
        return x.sum(axis, True, dtype=getattr(torch, dtype)) / shape[axis]
    if x.is_complex():  # They are ordered as in NumPy, by the real part first.
        for part in torch.imag, torch.real:
            x = x.gather(axis, part(x).argsort(dim=axis, stable=True))
        size = shape[axis]
        middles = (size - 1) // 2, 2 - size % 2
        ranks = {"minimum": (0, 1), "maximum": (size - 1, 1), "median": middles}[padtype]
        return x.narrow(axis, *ranks).mean(axis, True)
    if padtype == "median":  # PyTorch's is the lower of two middles.
        return (x.median(axis, True).values - (-x).median(axis, True).values) / 2
    return (x.amin if padtype == "minimum" else x.amax)(axis, True)
