"""Mock drivers on which a fused model runs its series, with CPU tensors."""

import ctypes
from dataclasses import replace
from types import SimpleNamespace

import emulator
import torch
from fake_card import FakeDriver, Started, _views, foreign

from cupy_fused import _host
from cupy_fused._problem.gradients import Gradients
from cupy_fused._problem.terms import Function
from cupy_fused._problem.values import Argument, Node, Value, moved
from cupy_fused._runtime import driver_graphs, launches, series
from cupy_fused.torch._graph import gathering, launcher, private, warming

POINTER, SIZE, UNSIGNED = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint


class KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", POINTER),
        ("grid", UNSIGNED * 3),
        ("block", UNSIGNED * 3),
        ("shared_bytes", UNSIGNED),
        ("parameters", ctypes.POINTER(POINTER)),
        ("unused", POINTER * 3),
    )


class GraphDriver(FakeDriver):
    """CPU tensors pass for the card's. New ones come from a pool, poisoned, as the test says."""

    def __init__(self, monkeypatch, core="direct"):
        super().__init__(monkeypatch, emulator.card_with(core), emulates=True)
        self.given, self._lacks_edge = (), False
        self.graphs, self.launched, self.pool, self.taken = [], 0, {}, 0
        place = ctypes.POINTER(POINTER), POINTER, ctypes.POINTER(POINTER), SIZE
        self.cuGraphAddKernelNode_v2 = foreign(self._add, *place, ctypes.POINTER(KernelNode))
        self.cuGraphDestroy = self.cuGraphExecDestroy = lambda graph: 0
        self.take_tensors(monkeypatch)
        monkeypatch.setattr(driver_graphs, "function_of", self._function_of)
        monkeypatch.setattr(driver_graphs, "encoded", emulator.tensor_maps.encoded)
        monkeypatch.setattr(gathering, "is_on_a_card", lambda value: True)
        monkeypatch.setattr(warming.Warmer, "warm", lambda *_: None)
        monkeypatch.setattr(private, "empty_on_card", self._empty)
        monkeypatch.setattr(private, "current_device", lambda: None)
        monkeypatch.setattr(private, "is_capturing", lambda: False)
        monkeypatch.setattr(launcher, "current_stream", lambda device: 0)

    def _empty(self, shape, strides, dtype):
        self.taken += 1
        new = torch.empty_strided(shape, strides, dtype=dtype)
        kept = self.pool.setdefault((self.taken, shape), new)
        return kept.fill_(255 if dtype == torch.uint8 else torch.nan).detach()

    def _ranges(self):
        tensors = (*self.given, *self.pool.values())
        ends = [a.data_ptr() + size for a in tensors if a.nbytes for size in (0, a.nbytes)]
        return (POINTER * (len(ends) + 1))(*ends)

    def cuGraphCreate(self, graph, flags):
        self.graphs.append([])
        graph._obj.value = len(self.graphs)
        return 0

    def _add(self, node, graph, earlier, count, settings):
        nodes, settings = self.graphs[graph - 1], settings[0]
        kernel = self._kernels[(settings.function >> 40) - 1]
        self._lacks_edge = bool(nodes) and not count and kernel.starts_early
        follows = self._lacks_edge or earlier[:count] == [len(nodes)][: len(nodes)]
        if not follows or any(settings.unused):
            return 1
        arguments = ctypes.string_at(settings.parameters[0], kernel.argument_layout.size)
        geometry = settings.grid[0], settings.block[0], settings.shared_bytes
        nodes.append(Started(kernel, *geometry, False, 0, arguments))
        node[0] = len(nodes)
        return 0

    def cuGraphAddDependencies_v2(self, graph, earlier, later, edge, count):
        self._lacks_edge &= later._obj.value != earlier._obj.value + 1
        return self._lacks_edge

    def cuGraphKernelNodeSetAttribute(self, node, kind, value):
        nodes, number = self.graphs[-1], ctypes.cast(value, ctypes.POINTER(ctypes.c_int))[0]
        nodes[-1] = nodes[-1]._replace(**{{2: "cooperative", 4: "cluster"}[kind]: number})
        return 0

    def cuGraphInstantiateWithFlags(self, ready, graph, flags):
        ready._obj.value = graph.value
        return self._lacks_edge

    def cuGraphLaunch(self, ready, stream):
        self.launched += 1
        for launch in self.graphs[ready.value - 1]:
            emulator._launch(launch, launch.arguments, self._ranges(), self._card)
        return 0


class NumPyDriver(GraphDriver):
    """NumPy computes each call, at the addresses that its kernels would get. Nothing compiles."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        self.series = []
        """Each that has run, as a list of its prepared calls."""
        queue = series.Series.queue

        def noting(own, *others):
            self.series.append(own._prepared)
            queue(own, *others)

        monkeypatch.setattr(series.Series, "queue", noting)
        monkeypatch.setattr(series, "plan_of", self._plan_of)
        monkeypatch.setattr(series, "launches_of", self._launches_of)

    @property
    def counts(self):
        """For each series, its calls that compute and those that only copy."""
        copies = [sum(not each.problem.nodes for each in calls) for calls in self.series]
        return [(len(calls) - own, own) for calls, own in zip(self.series, copies, strict=True)]

    def _plan_of(self, prepared, card):
        return SimpleNamespace(prepared=prepared, stages=[], scratch_bytes=0)

    def _launches_of(self, plan, *_):
        return launches.Launches([lambda pointers, _: self._queue(plan.prepared, pointers)], 0, 0)

    def _queue(self, prepared, pointers, *_):
        layouts = prepared.layouts
        assert not any(a % each.alignment for a, each in zip(pointers, layouts, strict=False))
        dtypes = [each.dtype for each in layouts]
        task, given = prepared.problem, (_views(prepared, pointers), dtypes, prepared.scalars)
        if isinstance(task, Gradients):
            _host.compute(replace(task, forward=_reading_kept(task.forward)), *given)
            return
        for value, slot in _kept_values(task):
            nodes = tuple(map(_without_updates, task.nodes[:value]))
            _host.compute(replace(task, nodes=nodes, out=slot, kept=()), *given)
        _host.compute(task, *given)


_REPLACED = Function("kept", expression=lambda x, kept: kept, derivatives=(lambda g, x, kept: g,))


def _kept_values(problem):
    """NumPy itself neither writes nor reads them."""
    return sorted((each.value, slot) for each, slot in problem.kept if not each.is_table)


def _without_updates(node):
    """The momentum follows the running statistics."""
    read = node.inputs[: min(node.op.updated, default=None)]
    return node._replace(inputs=(*read, *[None] * (len(node.inputs) - len(read))))


def _reading_kept(problem):
    nodes = problem.nodes
    for value, slot in reversed(_kept_values(problem)):
        reading = Node(_REPLACED, (Value(value), Argument(slot, None)))
        nodes = (*nodes[:value], reading, *moved(nodes[value:], 1))
    return replace(problem, nodes=nodes)
