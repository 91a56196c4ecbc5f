"""Chooses where a problem is computed, and runs its plan."""

import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

from .. import _host
from .._plan import Fill, Plan, plan_for
from .._problem.ops import Problem
from .arrays import Array, Bound
from .gpu import card_of, cupy, require_gpu, why_no_gpu
from .libraries import view_of
from .modules import function_of
from .transfer import DeviceCopy

_host_forced = ContextVar("host_forced", default=False)


def device_setting() -> str:
    setting = os.environ.get("CUPY_FUSED_DEVICE", "")
    if setting not in ("", "cpu", "gpu"):
        raise ValueError(f"CUPY_FUSED_DEVICE must be 'cpu', 'gpu' or unset, got {setting!r}")
    return setting


@contextmanager
def computing_on_host() -> Iterator[None]:
    """Gives host arrays to the NumPy implementation, whatever the environment says."""
    token = _host_forced.set(True)
    try:
        yield
    finally:
        _host_forced.reset(token)


def choose_device(arguments: Sequence[tuple[str, Array]]) -> int | None:
    """The device that computes a call, or None for the NumPy implementation."""
    setting = "cpu" if _host_forced.get() else device_setting()
    devices = {array.device: name for name, array in arguments if array.device is not None}
    if len(devices) > 1:
        places = " and ".join(f"{name} is on device {device}" for device, name in devices.items())
        raise ValueError(f"device arrays must be on one device, but {places}")
    if devices or setting == "gpu":
        require_gpu()
    elif setting == "cpu":
        return None
    elif reason := why_no_gpu():
        _warn_once(reason)
        return None
    return next(iter(devices)) if devices else int(cupy.cuda.runtime.getDevice())


def compute(problem: Problem, bound: Bound, scalars: Sequence[float], device: int | None) -> None:
    if device is None:
        arrays = [array.as_numpy() for array in bound.slots]
        _host.compute(problem, arrays, [array.dtype for array in bound.slots], scalars)
        return

    library = bound.slots[0].library
    handle = library.stream(device)
    stream = _stream(device, handle)
    foreign = {array.library for array in bound.given if array.device is not None} - {library}
    with cupy.cuda.Device(device):
        for other in {other.stream(device) for other in foreign} - {handle}:
            _stream(device, other).synchronize()
        on_host = [slot for slot, array in enumerate(bound.slots) if array.device is None]
        if not on_host and not foreign and library.orders_frees:
            _run(problem, bound, {}, scalars, device, stream)
            return
        # Nothing orders the reuse of these arrays' memory after the kernels, so the call waits.
        with stream:
            copies = {slot: DeviceCopy(bound.slots[slot], slot in bound.read) for slot in on_host}
            _run(problem, bound, copies, scalars, device, stream)
            stream.synchronize()
            for slot in bound.written.intersection(copies):
                copies[slot].download()


def _run(
    problem: Problem,
    bound: Bound,
    copies: dict[int, DeviceCopy],
    scalars: Sequence[float],
    device: int,
    stream: Any,
) -> None:
    slots = list(enumerate(bound.slots))
    layouts = tuple(copies[i].layout if i in copies else array.layout() for i, array in slots)
    pointers = [copies.get(i, array).pointer for i, array in slots]
    card = card_of(device)
    plan = plan_for(problem, layouts, card)

    # Whatever can fail does so before the first launch.
    functions = [
        None if isinstance(stage, Fill) else function_of(stage.kernel, device, card)
        for stage in plan.stages
    ]
    scratch, scratch_pointer = _scratch(plan, bound.slots[0])
    pointers.append(scratch_pointer)
    for stage, function in zip(plan.stages, functions, strict=True):
        if function is None:
            assert isinstance(stage, Fill)
            address = stage.address.resolve(pointers)
            cupy.cuda.runtime.memsetAsync(address, stage.byte, stage.size, stream.ptr)
        else:
            assert not isinstance(stage, Fill)
            geometry = (stage.blocks,), (stage.kernel.threads,)
            arguments = (stage.pack(pointers, scalars),)
            function(*geometry, arguments, shared_mem=stage.shared_bytes, stream=stream)
    del scratch


def _scratch(plan: Plan, x: Array) -> tuple[object, int]:
    """Memory from the allocator that knows the stream, and its address."""
    if not plan.scratch_bytes:
        return None, 0
    if x.device is None:
        memory = cupy.cuda.alloc(plan.scratch_bytes)
        return memory, memory.ptr
    array = x.library.empty(x, (plan.scratch_bytes,), (1,), "uint8")
    return array, view_of("scratch", array).pointer


@lru_cache(maxsize=256)
def _stream(device: int, handle: int) -> Any:
    if handle == 0:
        return cupy.cuda.Stream.null
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


@cache
def _warn_once(reason: str) -> None:
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    own_frames = sum(1 for _ in takewhile(lambda name: name.startswith("cupy_fused."), modules))
    warnings.warn(
        f"cupy_fused is computing with NumPy, which is slow, because no GPU is usable: {reason}. "
        "Set CUPY_FUSED_DEVICE=cpu to choose this without a warning.",
        RuntimeWarning,
        stacklevel=own_frames + 1,
    )
