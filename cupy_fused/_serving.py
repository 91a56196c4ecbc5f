"""Compiles what a service will need, before its first request."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from . import blocks, conv, grad, ndimage, norm, pointwise, signal
from ._problem.scalars import is_integer
from ._runtime import Prepared
from ._runtime.ahead import compile_ahead
from ._runtime.placement import device_for_host_arrays
from ._runtime.rehearsal import Rehearsal, rehearsing


def precompile(
    function: Callable[..., Any],
    x: Any,
    /,
    *args: Any,
    batch_sizes: Iterable[int] | None = None,
    **kwargs: Any,
) -> None:
    """Compiles the kernels of `function(x, *args, **kwargs)` side by side, into the cache.

    It computes nothing and changes no state. Types, layouts and PyTorch's modes choose the kernels,
    so they should be those of the later calls.

    Args:
        function: An operator, a filter, or the result of `cupy_fused.torch.fuse`.
        batch_sizes: Sizes for the first axis of `x`, and of the arrays that share that axis.

    Example:
        >>> x, w = np.empty((2, 16, 28, 28), "float32"), np.empty((32, 16, 3, 3), "float32")
        >>> cf.precompile(cf.conv2d, x, w, post="relu", batch_sizes=range(1, 9))
    """
    sizes, module = _checked(batch_sizes), inspect.getmodule(function)
    if isinstance(function, getattr(sys.modules.get("torch.nn"), "Module", ())):
        from .torch._fusion.rehearsing import calls_of

        calls = calls_of(function, (x, *args), kwargs, sizes)
    elif module in (blocks, conv, grad, ndimage, norm, pointwise, signal):
        if module is grad and sizes is not None:
            raise ValueError("cupy_fused.grad is given its sizes, and so takes no batch_sizes")
        if any(hasattr(type(each), "__dask_graph__") for each in (x, *args[:1])):
            raise TypeError("x is a Dask array, whose kernels its workers compile; pass a chunk")
        # The moments of a large call's pieces are merged, from whatever memory held.
        with rehearsing(rehearsal := Rehearsal(sizes)), np.errstate(all="ignore"):
            function(x, *args, **kwargs)
        calls = rehearsal.calls
    else:
        raise TypeError(
            "function must be an operator or a filter of cupy_fused, or a fused model, got "
            f"{getattr(function, '__name__', type(function).__name__)}"
        )

    by_device: dict[int | None, list[Prepared]] = defaultdict(list)
    for call in calls:
        if call.has_work:
            by_device[device_for_host_arrays() if call.device is None else call.device].append(call)
    for device, own in by_device.items():
        if device is not None:
            compile_ahead(own, device)


def _checked(batch_sizes: object) -> list[int] | None:
    if batch_sizes is None:
        return None
    sizes = list(batch_sizes) if isinstance(batch_sizes, Iterable) else None
    if sizes is None or not all(map(is_integer, sizes)):
        raise TypeError(f"batch_sizes must hold integers, as range(1, 65), got {batch_sizes!r:.80}")
    if min(sizes, default=0) < 1:
        raise ValueError(f"batch_sizes must hold one or more positive sizes, got {sizes!r:.80}")
    return sorted({*map(int, sizes)})
