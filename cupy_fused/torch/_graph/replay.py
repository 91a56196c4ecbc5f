"""Replays a program from CUDA graphs, so that nothing but time and memory show it.

A kind of call first runs as usual, which compiles its kernels. The second is captured, which
computes nothing, and then replayed like all later ones. Parameters and buffers are read where they
are, other inputs are copied in, and results are copied out.
"""

import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._record import running
from . import private
from .effects import Effects
from .values import is_ordinary, storages_in, tensors_in, value_of

MOST_GRAPHS = 32
"""Of one module. The one that was used longest ago gives way."""


class Replayable(NamedTuple):
    """What a replay must know of a program. Numbers are places among its arguments."""

    obstacle: str | None
    staying: Sequence[int] = ()
    copied: Sequence[int] = ()
    numbers: Sequence[int] = ()
    written: Sequence[int] = ()
    device: Any = None

    @classmethod
    def of(cls, effects: Effects) -> "Replayable":
        given = effects.graph.find_nodes(op="placeholder")
        values, results = list(map(value_of, given)), effects.order[-1].all_input_nodes
        tensors = tensors_in([value_of(node) for node in effects.order])
        if any(each.requires_grad for each in tensors_in(list(map(value_of, results)))):
            return cls("it records gradients")
        if effects.needs_host:
            return cls(next(iter(effects.needs_host.values())))
        devices = {each.device for each in tensors}
        if [each.type for each in devices] != ["cuda"] or not all(map(is_ordinary, tensors)):
            return cls("its tensors are not all ordinary ones on one card")
        if not all(isinstance(each, Tensor | torch.SymInt) for each in values):
            return cls("it takes an argument that is neither a tensor nor a size")
        if not storages_in(values).isdisjoint(storages_in(list(map(value_of, results)))):
            return cls("it returns an argument, or a view of one")
        changed = set().union(*effects.writes.values())
        staying = [place for place, node in enumerate(given) if private.is_module_state(node)]
        written = [place for place, each in enumerate(values) if storages_in(each) & changed]
        if not {*written} <= {*staying}:
            return cls("it overwrites an argument")
        numbers = [place for place, each in enumerate(values) if not isinstance(each, Tensor)]
        copied = [place for place in range(len(given)) if place not in (*staying, *numbers)]
        return cls(None, staying, copied, numbers, written, *devices)


@dataclass(eq=False)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    results: Any


@dataclass
class _Pool:
    """One card's graphs share their memory, and so take turns."""

    lock: threading.RLock = field(default_factory=threading.RLock)
    graphs: "weakref.WeakSet[_Graph]" = field(default_factory=weakref.WeakSet)
    abandoned: list[torch.cuda.CUDAGraph] = field(default_factory=list)
    """PyTorch's allocators may still point to these."""
    capturing_stream: Any = None
    last_stream: Any = None


_POOLS: dict[torch.device, _Pool] = defaultdict(_Pool)


class Replayer:
    def __init__(self) -> None:
        self._graphs: OrderedDict[object, _Graph | None] = OrderedDict()
        """None for a kind of call that has run once."""
        self._failed: dict[object, str] = {}

    def run(
        self,
        forward: Callable[..., Any],
        plan: Replayable,
        habits: object,
        arguments: Sequence[Any],
    ) -> Any:
        if forward in self._failed or torch.cuda.is_current_stream_capturing():
            return forward(habits, *arguments)
        addresses = [arguments[place].data_ptr() for place in plan.staying]
        copied = [arguments[place] for place in plan.copied]
        layouts = [(each.shape, each.stride()) for each in copied]
        key = forward, habits, *addresses, *layouts, *[arguments[place] for place in plan.numbers]
        pool = _POOLS[plan.device]
        with pool.lock, torch.cuda.device(plan.device):
            if key not in self._graphs:
                results = forward(habits, *arguments)
                self._graphs[key] = None
                if len(self._graphs) > MOST_GRAPHS:
                    self._graphs.popitem(last=False)
                return results
            self._graphs.move_to_end(key)
            if (graph := self._graphs[key]) is None:
                try:
                    graph = self._graphs[key] = _capture(pool, forward, plan, habits, arguments)
                except RuntimeError as error:
                    self._failed[forward] = reason = f"capturing failed ({error})".splitlines()[0]
                    running.record.unreplayed[reason] = None  # type: ignore[union-attr]
                    return forward(habits, *arguments)
            results = _replay(pool, graph, copied)
        if plan.written:
            torch.autograd.graph.increment_version([arguments[place] for place in plan.written])
        return results


def _capture(
    pool: _Pool,
    forward: Callable[..., Any],
    plan: Replayable,
    habits: object,
    arguments: Sequence[Any],
) -> _Graph:
    graph, own = torch.cuda.CUDAGraph(), list(arguments)
    sibling = next(iter(pool.graphs), None)  # A pool ends with its last graph.
    pool.capturing_stream = pool.capturing_stream or torch.cuda.Stream()
    # Autocast's cached weights would outlive the pool's memory, or the other way round.
    caches = torch.is_autocast_cache_enabled()
    memory = sibling.graph.pool() if sibling else torch.cuda.graph_pool_handle()
    with torch.cuda.stream(pool.capturing_stream):
        try:
            torch.set_autocast_cache_enabled(False)
            _begin(graph, memory)
            for place in plan.copied:
                own[place] = own[place].new_empty_strided(own[place].shape, own[place].stride())
            results = forward(habits, *own)
            graph.capture_end()
        except BaseException:
            _abandon(graph, memory)
            pool.graphs.clear()  # No later capture can use that memory.
            pool.abandoned.append(graph)
            raise
        finally:
            torch.set_autocast_cache_enabled(caches)
    captured = _Graph(graph, [_unrepeated(own[place]) for place in plan.copied], results)
    pool.graphs.add(captured)
    return captured


def _begin(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    with torch.inference_mode(False):  # This makes the tensors that hold the generator's state.
        graph.capture_begin(pool, capture_error_mode="thread_local")


def _abandon(graph: torch.cuda.CUDAGraph, memory: Any) -> None:
    """After a capture that failed, PyTorch's generator works again only once another has ended."""
    with suppress(RuntimeError):
        graph.capture_end()
    with suppress(RuntimeError):  # Later versions have done this by now.
        private.stop_allocating(memory)
    _begin(other := torch.cuda.CUDAGraph(), None)
    torch.zeros(1, device="cuda")
    other.capture_end()


def _replay(pool: _Pool, graph: _Graph, copied: Sequence[Tensor]) -> list[Any]:
    stream = torch.cuda.current_stream()
    if pool.last_stream is not None and pool.last_stream != stream:
        stream.wait_stream(pool.last_stream)
    pool.last_stream = stream
    for own, given in zip(graph.inputs, copied, strict=True):
        own.copy_(_unrepeated(given))
    graph.graph.replay()

    # Results that are views of each other stay so.
    storages = {each.untyped_storage() for each in graph.results if isinstance(each, Tensor)}
    copies = {each: each.clone() for each in storages}
    fresh = {
        id(each): each.new_empty(0).set_(
            copies[each.untyped_storage()], each.storage_offset(), each.shape, each.stride()
        )
        for each in graph.results
        if isinstance(each, Tensor)
    }
    return [fresh.get(id(each), each) for each in graph.results]


def _unrepeated(tensor: Tensor) -> Tensor:
    """An expanded tensor cannot be written."""
    strides = tensor.stride()
    if 0 in strides:
        return tensor[tuple(slice(None if stride else 1) for stride in strides)].detach()
    return tensor.detach()
