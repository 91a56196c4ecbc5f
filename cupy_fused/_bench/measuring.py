"""Timing on the card and by the wall clock, and data to time with."""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from .._problem.layout import Shape
from .._runtime.gpu import cupy, stream_of, why_no_gpu
from .._runtime.libraries import numpy_type
from .._runtime.watching import Started, Watcher, watching

Call = Callable[[], object]

REPEATS = 15

# The wait outlasts the host's work on all repeats, within these bounds.
_LEAST_WAIT_SECONDS, _MOST_WAIT_SECONDS = 0.03, 0.3

_WAIT = """
extern "C" __global__ void wait(long long nanoseconds) {
  for (long long waited = 0; waited < nanoseconds; waited += 100000) {
    __nanosleep(100000);
  }
}
"""

# SplitMix64 and Box-Muller. CuPy's own generators need cuRAND, which the extras do not install.
_NORMAL = """
unsigned long long bits = ((seed << 40) + i) * 0x9e3779b97f4a7c15ull;
bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
bits ^= bits >> 31;
value = sqrtf(-2 * logf(((bits >> 40) + 1) / 16777216.0f)) * cospif((bits & 0xffffff) / 8388608.0f);
"""
_seeds = itertools.count(1)


def normal(shape: Shape) -> Any:
    """A new CuPy array of standard normal float32 values."""
    fill = cupy.ElementwiseKernel("uint64 seed", "float32 value", _NORMAL, "standard_normal")
    return fill(cupy.uint64(next(_seeds)), cupy.empty(shape, "float32"))


def converted(array: Any, dtype: str) -> Any:
    return array.astype(numpy_type(dtype), copy=False)


def current_streams() -> list[int]:
    """Of CuPy and of PyTorch, on the current device."""
    handles, torch = [cupy.cuda.get_current_stream().ptr], sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        handles.append(torch.cuda.current_stream(cupy.cuda.runtime.getDevice()).cuda_stream)
    return handles


def milliseconds(
    call: Call, streams: Sequence[int] = (), repeats: int = REPEATS, strays: bool = False
) -> float:
    """The median time on the card after three calls to warm up. See `queued_milliseconds`."""
    for _ in range(3):
        start = time.perf_counter()
        call()
    host_seconds = time.perf_counter() - start
    return statistics.median(queued_milliseconds(call, streams, repeats, strays, host_seconds))


def queued_milliseconds(
    call: Call, streams: Sequence[int], repeats: int, strays: bool, host_seconds: float
) -> list[float]:
    """Of each call, with L2 emptied before it.

    The calls queue up behind a wait, so that the host's time to launch them is not counted. The
    clock runs on the first stream, and waits for the others and for the current ones. With
    `strays`, the call also launches on streams that it picks itself.
    """
    fork = _Fork([*dict.fromkeys([*streams, *current_streams()])])
    events = [(cupy.cuda.Event(), cupy.cuda.Event()) for _ in range(repeats)]
    seconds = min(max(_LEAST_WAIT_SECONDS, 1.5 * repeats * host_seconds), _MOST_WAIT_SECONDS)
    with fork.main:
        evictor = cupy.cuda.alloc(size := 4 * cupy.cuda.Device().attributes["L2CacheSize"])
        cupy.RawKernel(_WAIT, "wait")((1,), (1,), (int(1e9 * seconds),))
    with watching(fork) if strays else nullcontext():
        for start, end in events:
            evictor.memset_async(0, size, fork.main)
            with fork.between(start, end):
                call()
    fork.main.synchronize()
    return [cupy.cuda.get_elapsed_time(*pair) for pair in events]


def wall_milliseconds(call: Call, rounds: int = 5, round_seconds: float = 0.05) -> float:
    """The median over rounds of a plain loop. A round's last result is freed off the clock."""
    wait = (lambda: None) if why_no_gpu() else cupy.cuda.runtime.deviceSynchronize

    def seconds_each(count: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(count - 1):
            call()
        _result = call()
        wait()
        return (time.perf_counter() - start) / count

    count, first = 1, seconds_each(1)
    if first < round_seconds:
        count += int(round_seconds / min(first, seconds_each(1), seconds_each(1)))
    return 1000 * statistics.median(seconds_each(count) for _ in range(rounds))


def copy_bytes_per_second() -> float:
    """Counts bytes read plus bytes written."""
    source = normal((2**28,))
    target = cupy.empty_like(source)
    copy = partial(target.data.copy_from_device_async, source.data, source.nbytes)
    return per_second(copy, 2 * source.nbytes)


def per_second(call: Callable[[], object], work: int) -> float:
    return work / milliseconds(call) * 1000


class _Fork(Watcher):
    """Holds the work of several streams between two events on the first."""

    def __init__(self, handles: Sequence[int]) -> None:
        self._handles, self._device = handles, cupy.cuda.runtime.getDevice()
        self.main, *self._others = (stream_of(self._device, each) for each in handles)
        self._start: Any = None
        self._ends: list[Any] = []

    @contextmanager
    def between(self, start: Any, end: Any) -> Iterator[None]:
        self._start, self._ends = start, []
        start.record(self.main)
        for stream in self._others:
            stream.wait_event(start)
        yield
        for event in [*self._ends, *(stream.record() for stream in self._others)]:
            self.main.wait_event(event)
        end.record(self.main)

    @contextmanager
    def around(self, started: Started, stream: int) -> Iterator[None]:
        if stream in self._handles or self._start is None:
            yield
            return
        stray = stream_of(self._device, stream)
        stray.wait_event(self._start)
        yield
        self._ends.append(stray.record())
