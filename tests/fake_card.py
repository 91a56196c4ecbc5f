"""Stands in for the few calls of CuPy that move host arrays, on a machine without a card.

Its memory is the host's. A stream does nothing until it is waited for, and freed memory is handed
out again at once, so a missing wait shows as a wrong result. `_host.compute` plays the kernels.
"""

import ctypes
import threading
import weakref
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import emulator
import numpy as np
import torch

from cupy_fused import _host
from cupy_fused._problem.layout import in_bytes
from cupy_fused._runtime import (
    bus,
    contexts,
    execute,
    gpu,
    launches,
    libraries,
    placement,
    transfer,
)
from cupy_fused._runtime.arrays import Array
from cupy_fused.torch import _compat, _library


class Stream(nullcontext):
    def __init__(self, card, non_blocking=False):
        super().__init__()
        self.ptr = len(card.streams)
        self.work = []
        card.streams.append(self)

    def synchronize(self):
        while self.work:
            self.work.pop(0)()


class Device(nullcontext):
    def use(self):
        return self


class Memory:
    def __init__(self, card, size):
        with card.lock:
            spare = card.spare[size]
            self.bytes = spare.pop() if spare else np.full(size, 0xFF, np.uint8)
            card.used += size
            card.peak = max(card.peak, card.used)
        self.ptr, self.device_id = self.bytes.ctypes.data, 0
        weakref.finalize(self, card.free, self.bytes)


class Pinned(bytearray):
    @property
    def ptr(self):
        return np.frombuffer(self, np.uint8).ctypes.data


class DeviceArray:
    __module__ = "cupy"
    __dlpack__ = None
    device = SimpleNamespace(id=0)

    def __init__(self, shape, dtype, memory, strides):
        self.shape, self.dtype, self.data, self.strides = shape, dtype, memory, strides

    def get(self):
        return np.ndarray(self.shape, self.dtype, self.data.bytes, strides=self.strides)


class FakeCard:
    def __init__(self, monkeypatch):
        self.lock = threading.RLock()
        self.spare = defaultdict(list)
        self.used = self.peak = 0
        self.streams = []
        self.log = []
        """Of "up", "down" and "kernel", in the order of their running, with bytes or a problem."""
        self.current = self._stream()
        runtime = SimpleNamespace(
            getDevice=lambda: 0,
            memcpyAsync=self._copy,
            memcpyHostToDevice="up",
            memcpyDeviceToHost="down",
        )
        cuda = SimpleNamespace(
            Device=Device,
            Stream=self._stream,
            alloc=partial(Memory, self),
            alloc_pinned_memory=Pinned,
            get_current_stream=lambda device=0: self.current,
            runtime=runtime,
        )
        for module in (bus, gpu, libraries, placement, transfer):
            monkeypatch.setattr(module, "cupy", SimpleNamespace(cuda=cuda, ndarray=self._ndarray))
        for module in (gpu, placement):
            monkeypatch.setattr(module, "require_gpu", lambda: None)
        monkeypatch.setattr(execute, "stream_of", lambda device, handle: self.streams[handle])
        monkeypatch.setattr(execute, "_queue", self._queue)
        monkeypatch.setenv("CUPY_FUSED_DEVICE", "gpu")

    def asarray(self, array):
        array = np.ascontiguousarray(array)
        copy = DeviceArray(array.shape, array.dtype, Memory(self, array.nbytes), array.strides)
        copy.get()[...] = array
        return copy

    def total(self, kind):
        return sum(size for each, size in self.log if each == kind)

    def free(self, memory):
        with self.lock:
            self.used -= memory.nbytes
            self.spare[memory.nbytes].append(memory)

    def _ndarray(self, shape, dtype, memory, strides=None):
        return DeviceArray(shape, dtype, memory, strides or np.empty(shape, dtype).strides)

    def _stream(self, **options):
        with self.lock:
            return Stream(self, **options)

    def _copy(self, target, source, size, kind, stream):
        self.streams[stream].work += (
            partial(ctypes.memmove, target, source, size),
            partial(self.log.append, (kind, size)),
        )

    def _queue(self, prepared, pointers, library, device, stream):
        # As a real launch, it holds addresses and keeps no memory from being freed.
        views, dtypes = _views(prepared, pointers), [each.dtype for each in prepared.layouts]
        self.streams[stream].work += (
            partial(_host.compute, prepared.problem, views, dtypes, prepared.scalars),
            partial(self.log.append, ("kernel", prepared.problem)),
        )


def _views(prepared, pointers):
    return [
        Array(None, None, pointer, shape, in_bytes(strides, dtype), dtype, 0).as_numpy()
        for pointer, (shape, strides, dtype, _) in zip(pointers, prepared.layouts, strict=False)
    ]


class DriverError(RuntimeError):
    pass


class LaunchAttribute(ctypes.Structure):
    _fields_ = ("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_int * 16)


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("count", ctypes.c_uint),
    )


class Started(NamedTuple):
    kernel: object
    blocks: int
    threads: int
    shared_bytes: int
    cooperative: bool
    stream: int
    arguments: bytes
    cluster: int = 1


class FakeDriver(FakeCard):
    """A card that is reached by the real launch path, through functions with cuda.h's prototypes.

    With `emulates` a launch runs at once in the emulator, and otherwise it is only listed.
    """

    def __init__(self, monkeypatch, card, emulates=False):
        self._real_queue, self._own = execute._queue, threading.local()
        super().__init__(monkeypatch)
        self.started, self.status, self.has_context = [], 0, True
        self._card, self._emulates, self._kernels = card, emulates, []
        cuda = gpu.cupy.cuda
        cuda.driver = SimpleNamespace(
            ctxGetCurrent=lambda: self.has_context, CUDADriverError=DriverError, check_status=bool
        )
        cuda.runtime.setDevice = lambda device: setattr(self, "has_context", True)
        cuda.runtime.deviceGetAttribute = lambda *_: card.multiprocessors
        cuda.runtime.cudaDevAttrMultiProcessorCount = None
        cuda.runtime.memsetAsync = lambda *fill: ctypes.memset(*fill[:3])
        for module in (launches, contexts):
            monkeypatch.setattr(module, "cupy", gpu.cupy)
        monkeypatch.setattr(gpu, "_read_card", lambda device: card)
        monkeypatch.setattr(launches, "function_of", self._function_of)
        monkeypatch.setattr(launches, "encoded", emulator.tensor_maps.encoded)
        monkeypatch.setattr(contexts, "driver", lambda: self)
        pointer = ctypes.c_void_p
        parameters = ctypes.POINTER(LaunchConfig), pointer, ctypes.POINTER(pointer), pointer
        self.cuLaunchKernelEx = foreign(self._start, *parameters)

    def _queue(self, prepared, pointers, *others):
        self._own.call = prepared, pointers
        self._real_queue(prepared, pointers, *others)

    def take_tensors(self, monkeypatch):
        """CPU tensors pass for the card's, whose memory is the host's."""
        view = _library.TORCH.view

        def pretending(name, source):
            array = view(name, source)
            array.device = 0
            return array

        monkeypatch.setattr(_library.TORCH, "view", pretending)
        monkeypatch.setattr(_library, "_device", lambda index: torch.device("cpu"))
        monkeypatch.setattr(_compat, "current_stream", lambda device: 2**45 + 8)

    def _ranges(self):
        """Of the memory that this thread's launch may touch. Scratch memory comes last."""
        prepared, pointers = self._own.call
        views = _views(prepared, pointers)
        ends = [end for view in views for end in np.lib.array_utils.byte_bounds(view)]
        if size := prepared.launches[0].scratch_bytes:
            ends += pointers[-1], pointers[-1] + size
        return (ctypes.c_void_p * (len(ends) + 1))(*ends)

    def _function_of(self, kernel, device, card):
        with self.lock:
            self._kernels.append(kernel)
            return SimpleNamespace(kernel=SimpleNamespace(ptr=len(self._kernels) << 40))

    def _start(self, configs, function, parameters, extra):
        config = configs[0]
        (blocks, *grid), (threads, *block) = config.grid, config.block
        attributes = {each.id: each.value[0] for each in config.attributes[: config.count]}
        cooperative, cluster, early = (attributes.pop(kind, 0) for kind in (2, 4, 6))
        valid = {*grid, *block} == {1} and not attributes and not extra
        if self.status or not self.has_context or not valid:
            return self.status or 1
        kernel = self._kernels[(function >> 40) - 1]
        arguments = ctypes.string_at(parameters[0], kernel.argument_layout.size)
        if early and not kernel.starts_early:
            return 1
        how = config.shared_bytes, bool(cooperative), config.stream or 0
        launch = Started(kernel, blocks, threads, *how, arguments, cluster or 1)
        with self.lock:
            self.started.append(launch)
            if self._emulates:
                emulator._launch(launch, arguments, self._ranges(), self._card)
        return 0


def foreign(function, *parameters):
    """As a function of a CDLL, it does not tell its caller's side what it takes."""
    callback = ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(function)
    return ctypes.cast(callback, ctypes.CFUNCTYPE(ctypes.c_int))
