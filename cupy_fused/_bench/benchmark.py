"""Times and checks any function, with the timers of `bench`."""

import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np

from .._explain.floor import Floor, distinct_bytes, floor_of_all
from .._kernel import Kernel
from .._runtime import Array, library_of, view_of
from .._runtime.gpu import card_of, cupy, using, why_no_gpu
from .._runtime.watching import watching
from . import measuring
from .distance import leaves, plain, relative_error
from .survey import KernelTime, Survey
from .timing import Times, Timing

# A slow function is repeated less, so that each timer takes about this long.
_PATIENCE_MS = 750

_FEWEST_REPEATS = 3


def benchmark(
    function: Callable[..., Any],
    /,
    *args: Any,
    reference: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> Timing:
    """Times `function(*args, **kwargs)`, which it calls many times.

    With arrays on a card the time is the card's, with L2 emptied before each call and without the
    host's share. Otherwise it is the wall clock's.

    Args:
        reference: A function of the same arguments, to be timed and compared with. It gets copies
            of the arrays. If both return None, what they leave in their arrays is compared.

    Returns:
        A value that prints as text, shows as a table in a notebook, and has `ms`, `reference_ms`
        and `error`.

    Example:
        >>> x = np.random.default_rng(0).standard_normal((8, 256))
        >>> cf.benchmark(cf.apply, x, "tanh", reference=lambda x, _: np.tanh(x)).error < 1e-14
        True
    """
    if not callable(function):
        raise TypeError(
            "benchmark takes a function and then its arguments, as in benchmark(cf.conv2d, x, w); "
            f"got a {type(function).__name__}"
        )
    if reference is not None and not callable(reference):
        raise TypeError(
            f"reference must be a function of the same arguments, got a {type(reference).__name__}"
        )
    own, other, error = _Subject(function, args, kwargs), None, None
    if reference is None:
        own.first_call()
    else:
        other = _Subject(reference, *_copied((args, kwargs), {}))
        # The function goes first, or memory that it fails to write may hold the reference's result.
        error = relative_error([each.copy() for each in own.first_results()], other.first_results())
    times, kernels, floor = own.measure()
    name = function.name if isinstance(function, Kernel) else type(function).__name__
    name = getattr(function, "__name__", name)
    title = f"{name} {own.place(times)}"
    return Timing(title, times, kernels, floor, other.measure()[0] if other else None, error)


class _Subject:
    """A function with its arguments."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._call: measuring.Call = partial(function, *args, **kwargs)
        self._given = [each for each in leaves((args, kwargs)) if library_of(type(each))]  # type: ignore[arg-type]
        self._arrays: list[Array] = []
        """Arguments and results, without their memory."""

    def first_call(self) -> Any:
        """It compiles, and shows where the function works."""
        _wait()
        result = self._call()
        if any(hasattr(each, "block_until_ready") for each in leaves(result)):
            wait, call = sys.modules["jax"].block_until_ready, self._call
            self._call, result = lambda: wait(call()), wait(result)
        _wait()
        arrays = {each.identity(): each for each in _views([*self._given, *leaves(result)])}
        self._arrays = [each.without_memory() for each in arrays.values()]
        return result

    def first_results(self) -> list[Any]:
        result = self.first_call()
        return [*map(plain, self._given if result is None else leaves(result))]

    def measure(self) -> tuple[Times, list[KernelTime], Floor | None]:
        with nullcontext() if self._device is None else using(self._device):
            wall_ms = measuring.wall_milliseconds(self._call)
            return (Times(wall_ms), [], None) if why_no_gpu() else self._on_card(wall_ms)

    def place(self, times: Times) -> str:
        if reason := why_no_gpu():
            return f"by the wall clock, since no GPU is usable: {reason}"
        if times.card_ms is None:
            return "by the wall clock, since it has no CuPy array or tensor on a card"
        device = cupy.cuda.runtime.getDevice() if self._device is None else self._device
        return f"on {card_of(device).name}"

    @property
    def _device(self) -> int | None:
        return next((each.device for each in self._arrays if each.device is not None), None)

    def _on_card(self, wall_ms: float) -> tuple[Times, list[KernelTime], Floor | None]:
        with watching(survey := Survey()):
            start = time.perf_counter()
            self._call()
            host_seconds = time.perf_counter() - start
        # Only the libraries that order their memory by a stream say which one they use.
        streams = [
            array.library.stream(array.device)
            for array in self._arrays
            if array.device is not None and array.device == self._device
            if array.library.orders_frees
        ]
        if not streams and (self._arrays or not survey.streams):
            return Times(wall_ms), survey.kernels(1), None

        current = measuring.current_streams()
        streams = [each for each in survey.streams if each in current] + streams
        strays = not {*survey.streams} <= {*current}
        repeats = int(np.clip(_PATIENCE_MS / wall_ms, _FEWEST_REPEATS, measuring.REPEATS))
        times = Times(wall_ms, measuring.milliseconds(self._call, streams, repeats, strays))
        moved = sum(distinct_bytes(each.layout()) for each in self._arrays)
        floor = floor_of_all(survey.floors, moved)
        if not survey.streams:
            return times, [], floor
        # Events around each kernel lengthen the call, and so get a run of their own.
        with watching(survey := Survey()):
            measuring.queued_milliseconds(
                self._call, streams, _FEWEST_REPEATS, strays, host_seconds
            )
        return times, survey.kernels(_FEWEST_REPEATS), floor


def _wait() -> None:
    if not why_no_gpu():
        cupy.cuda.runtime.deviceSynchronize()


def _views(values: list[Any]) -> Iterator[Array]:
    for value in values:
        with suppress(TypeError, ValueError):  # It is no array that we know.
            yield view_of("an array", value)


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """With a copy of each array, also in tuples, lists and dicts. Anything else is shared."""
    if type(value) in (tuple, list):
        return type(value)(_copied(each, copies) for each in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_copied(each, copies) for each in value)
    if type(value) in (dict, OrderedDict):
        return type(value)((name, _copied(each, copies)) for name, each in value.items())
    if id(value) not in copies:
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            copies[id(value)] = value.detach().clone().requires_grad_(value.requires_grad)
        elif isinstance(value, np.ndarray) or (cupy and isinstance(value, cupy.ndarray)):
            copies[id(value)] = value.copy(order="K")
    return copies.get(id(value), value)
