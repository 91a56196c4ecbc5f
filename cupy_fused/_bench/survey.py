"""What a function does on the card: its calls of ours, its launches and their streams."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from .._explain.floor import Floor, floor_of
from .._runtime.gpu import cupy, stream_of
from .._runtime.watching import Started, Watcher


class KernelTime(NamedTuple):
    started: Started
    launches: int
    ms: float
    """Of all its launches in one call."""


class Survey(Watcher):
    def __init__(self) -> None:
        self.streams: dict[int, None] = {}
        self.floors: list[Floor] = []
        self._events: dict[Started, list[tuple[Any, Any]]] = defaultdict(list)

    @contextmanager
    def around(self, started: Started, stream: int) -> Iterator[None]:
        queue = stream_of(cupy.cuda.runtime.getDevice(), stream)
        if queue.is_capturing():  # Nothing runs now.
            yield
            return
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        start.record(queue)
        yield
        end.record(queue)
        self.streams[stream] = None
        self._events[started].append((start, end))

    def called(self, prepared: Any, plan: Any) -> None:
        self.floors.append(floor_of(prepared, plan))

    def kernels(self, calls: int) -> list[KernelTime]:
        """In the order of their first launch, after so many calls of the function."""
        return [
            KernelTime(started, max(1, len(pairs) // calls), _typical(pairs, calls))
            for started, pairs in self._events.items()
        ]


def _typical(pairs: list[tuple[Any, Any]], calls: int) -> float:
    """The median over the calls of the sum over the launches."""
    for _, end in pairs:
        end.synchronize()
    times, each = [cupy.cuda.get_elapsed_time(*a) for a in pairs], max(1, len(pairs) // calls)
    return statistics.median(sum(times[at : at + each]) for at in range(0, len(times), each))
