"""A plan with its kernels compiled and its scalars filled in, ready to be queued many times."""

from array import array
from collections.abc import Callable, Sequence
from ctypes import Array, addressof, c_size_t, c_uint, c_void_p
from functools import lru_cache
from struct import Struct
from typing import Any, NamedTuple

import numpy as np

from .._plan import Card, Fill, Launch, Plan, Transform
from . import contexts
from .fft import queue_transform
from .gpu import cupy
from .modules import function_of
from .tensor_maps import encoded
from .watching import Started, observed, watchers

Queue = Callable[[Sequence[int], int], None]
"""Takes the pointers by slot, and a stream."""

# A CUlaunchConfig: grid, block, shared bytes, stream, and the list of attributes with its length.
_CONFIG = Struct("3I 3I I P P I 0P")

# A kernel's parameters are a list of one pointer, to its `Args`.
_PARAMETERS = Struct("P")

# Or they come packed: CU_LAUNCH_PARAM_BUFFER_POINTER and _SIZE, each with its address, and the end.
_EXTRA = Struct("5P")

# A CUlaunchAttribute: its kind, padding, and 64 bytes that hold its value.
_Attribute = c_uint * 18
_COOPERATIVE, _CLUSTER_DIMENSION, _EARLY_START = 2, 4, 6  # CUlaunchAttributeID


PAIR = 2
"""Clusters of this size run on any part of a card."""


class Launches(NamedTuple):
    stages: list[Queue]
    scratch_bytes: int
    multiprocessors: int
    """The fewest that can run it: blocks that wait for each other need one each."""


def launches_of(plan: Plan, scalars: Sequence[float], device: int, card: Card) -> Launches:
    """Whatever can fail does so before the first launch. `device` must be current."""
    constants = _uploaded(plan.constants) if plan.constants else None
    stages: list[Queue] = []
    for stage in plan.stages:
        if isinstance(stage, Launch):
            function = function_of(stage.kernel, device, card)
            stages.append(_launch(stage, scalars, function, constants))
        else:
            stages.append(_fill(stage) if isinstance(stage, Fill) else _transform(stage, device))
    needs = (_needed_multiprocessors(a, card) for a in plan.stages if isinstance(a, Launch))
    return Launches(stages, plan.scratch_bytes, max(needs, default=0))


def attribute_of(launch: Launch) -> "Array[c_uint] | None":
    """Of those that a graph's node has too."""
    if launch.kernel.cooperative:
        return _Attribute(_COOPERATIVE, 0, 1)
    if launch.cluster > 1:
        return _Attribute(_CLUSTER_DIMENSION, 0, launch.cluster, 1, 1)
    return None


def _needed_multiprocessors(launch: Launch, card: Card) -> int:
    if launch.cluster > PAIR:
        return card.multiprocessors
    return launch.blocks if launch.kernel.cooperative else 0


def _uploaded(data: bytes) -> Any:
    """Outside the pool, since freeing such memory waits for the kernels that still read it."""
    memory, runtime = cupy.cuda.Memory(len(data)), cupy.cuda.runtime
    runtime.memcpy(
        memory.ptr, np.frombuffer(data, "uint8").ctypes.data, len(data), runtime.memcpyHostToDevice
    )
    cupy.cuda.Stream.null.synchronize()  # That copy returns once the bytes are staged.
    return memory


def _fill(fill: Fill) -> Queue:
    def queue(pointers: Sequence[int], stream: int) -> None:
        address = fill.address.resolve(pointers)
        cupy.cuda.runtime.memsetAsync(address, fill.byte, fill.size, stream)

    return queue


def _transform(transform: Transform, device: int) -> Queue:
    def queue(pointers: Sequence[int], stream: int) -> None:
        go = observed(queue_transform, Started("cuFFT"), stream) if watchers else queue_transform
        go(transform, device, pointers, stream)

    return queue


def _launch(launch: Launch, scalars: Sequence[float], kernel: Any, constants: Any) -> Queue:
    """Straight through the driver, since CuPy would inspect the argument at every launch.

    Each launch packs bytes of its own, so threads share nothing that changes.
    """
    pack = launch.packer(scalars, encoded, constants.ptr if constants else 0)
    start = contexts.driver().cuLaunchKernelEx
    function = _Function(kernel.kernel.ptr)
    function.owners = kernel, constants
    # As in CuPy's launches, an empty grid gets one block, which finds nothing to do.
    geometry = max(launch.blocks, 1), 1, 1, launch.threads, 1, 1, launch.shared_bytes
    started = Started(launch.kernel.name, geometry[:3], geometry[3:6], launch.shared_bytes)
    early = _Attribute(_EARLY_START, 0, 1) if launch.kernel.starts_early else None
    wanted = [*filter(None, (attribute_of(launch), early))]
    attributes = (_Attribute * len(wanted))(*wanted)

    @lru_cache(maxsize=16)
    def config_for(stream: int) -> bytes:
        return _CONFIG.pack(*geometry, stream, addressof(attributes), len(attributes))

    def queue(pointers: Sequence[int], stream: int) -> None:
        words = pack(pointers)
        go = observed(start, started, stream) if watchers else start
        status = go(config_for(stream), function, _PARAMETERS.pack(words.buffer_info()[0]), None)
        if status:
            raise cupy.cuda.driver.CUDADriverError(status)

    return queue


def packed_launch(kernel: Any, started: Started, layout: Struct) -> Queue:
    """For a RawKernel with any parameters. In place of pointers it takes what `layout` packs."""
    start, pack = contexts.driver().cuLaunchKernelEx, layout.pack_into
    function, size = _Function(kernel.kernel.ptr), c_size_t(layout.size)
    function.owners = kernel, size
    spare: list[tuple[array[int], bytes | None]] = []  # Each thread takes one while it launches.

    @lru_cache(maxsize=16)
    def config_for(stream: int) -> bytes:
        return _CONFIG.pack(*started.grid, *started.block, started.shared_bytes, stream, 0, 0)

    def new_buffer() -> tuple["array[int]", bytes | None]:
        data = array("B", bytes(layout.size))
        return data, _EXTRA.pack(1, data.buffer_info()[0], 2, addressof(size), 0) if data else None

    def queue(values: Sequence[Any], stream: int) -> None:
        try:
            data, extra = buffer = spare.pop()
        except IndexError:
            data, extra = buffer = new_buffer()
        pack(data, 0, *values)
        go = observed(start, started, stream) if watchers else start
        status = go(config_for(stream), function, None, extra)
        spare.append(buffer)
        if status:
            raise cupy.cuda.driver.CUDADriverError(status)

    return queue


class _Function(c_void_p):
    """A CUfunction."""

    owners: Any
    """The RawKernel, which keeps its module loaded, and the memory of the plan's constants."""
