"""Launches at fixed addresses as one CUDA graph.

It is built node by node. Capturing a stream would make other threads' synchronisation fail.
"""

import weakref
from collections.abc import Iterable, Sequence
from ctypes import addressof, byref, c_size_t, c_ulonglong, c_void_p
from struct import Struct
from typing import Any

from .._plan import Fill, Launch, Plan
from . import contexts
from .gpu import card_of, cupy
from .launches import attribute_of
from .modules import function_of
from .tensor_maps import encoded

# A CUDA_KERNEL_NODE_PARAMS_v2: function, grid, block, shared bytes, parameters, and three unused.
_KERNEL_NODE = Struct("P 3I 3I I P 3P")

# A CUDA_MEMSET_NODE_PARAMS: address, pitch, value, size of an element, width and height.
_FILL_NODE = Struct("P N I I N N")

# A CUgraphEdgeData: from the programmatic port to the default one, of the programmatic type.
_EARLY_EDGE = bytes((1, 0, 1, 0, 0, 0, 0, 0))

Call = tuple[Plan, Sequence[float], Sequence[int]]
"""With its scalars and its pointers."""


class DriverGraph:
    def __init__(self, calls: Iterable[Call], device: int) -> None:
        driver, graph = contexts.driver(), c_void_p()
        self._kernels: list[Any] = []
        """They keep their modules loaded."""
        self._ready = c_void_p()
        _check(driver.cuGraphCreate(byref(graph), 0))
        try:
            last, follows_kernel = c_void_p(), False
            for plan, scalars, pointers in calls:
                for stage in plan.stages:
                    node = c_void_p()
                    early = (
                        follows_kernel and isinstance(stage, Launch) and stage.kernel.starts_early
                    )
                    waits = bool(last) and not early
                    place = byref(node), graph, byref(last) if waits else None, c_size_t(waits)
                    if isinstance(stage, Fill):
                        _add_fill(place, stage, pointers)
                    else:
                        assert isinstance(stage, Launch), "a series has no filters"
                        words = stage.packer(scalars, encoded)(pointers)
                        self._add_launch(place, stage, words, device)
                        if attribute := attribute_of(stage):
                            kind, value = attribute[0], byref(attribute, 8)
                            _check(driver.cuGraphKernelNodeSetAttribute(node, kind, value))
                    if early:
                        edge = byref(last), byref(node), _EARLY_EDGE, c_size_t(1)
                        _check(driver.cuGraphAddDependencies_v2(graph, *edge))
                    last, follows_kernel = (
                        node,
                        isinstance(stage, Launch) and not stage.kernel.cooperative,
                    )
            _check(driver.cuGraphInstantiateWithFlags(byref(self._ready), graph, c_ulonglong(0)))
        finally:
            driver.cuGraphDestroy(graph)
        # The driver lets a launch that is under way finish first.
        weakref.finalize(self, driver.cuGraphExecDestroy, self._ready).atexit = False

    def launch(self, stream: int) -> None:
        _check(contexts.driver().cuGraphLaunch(self._ready, c_void_p(stream)))

    def _add_launch(self, place: tuple[Any, ...], launch: Launch, words: Any, device: int) -> None:
        self._kernels.append(function_of(launch.kernel, device, card_of(device)))
        parameters = (c_void_p * 1)(words.buffer_info()[0])
        geometry = max(launch.blocks, 1), 1, 1, launch.threads, 1, 1, launch.shared_bytes
        function = self._kernels[-1].kernel.ptr
        node = _KERNEL_NODE.pack(function, *geometry, addressof(parameters), 0, 0, 0)
        _check(contexts.driver().cuGraphAddKernelNode_v2(*place, node))


def _add_fill(place: tuple[Any, ...], fill: Fill, pointers: Sequence[int]) -> None:
    node = _FILL_NODE.pack(fill.address.resolve(pointers), fill.size, fill.byte, 1, fill.size, 1)
    context = c_void_p(cupy.cuda.driver.ctxGetCurrent())
    _check(contexts.driver().cuGraphAddMemsetNode(*place, node, context))


def _check(status: int) -> None:
    if status:
        raise cupy.cuda.driver.CUDADriverError(status)
