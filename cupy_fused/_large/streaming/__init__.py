"""Large host arrays go in pieces: the card never has to hold them, nor NumPy to widen them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

from ... import _runtime
from ..._host import boxed
from ..._problem.problem import Problem
from ..._runtime import Given, Prepared
from ..._runtime.bus import Bus
from ..._runtime.placement import device_for_host_arrays
from ..._runtime.progress import progress_bar
from .cuts import is_small, kept_stages
from .local import Local
from .pipeline import Pipeline
from .roles import with_larger_value


def compute(prepared: Prepared, given: Given, shows_progress: bool = True) -> Any:
    """As `_runtime.compute`, which gets the calls that are not worth cutting."""
    if is_small(prepared):
        return _runtime.compute(prepared, given)
    problem, arrays = prepared.problem, [given.array(index) for index in prepared.slots]
    assert isinstance(problem, Problem)
    device = device_for_host_arrays() if prepared.device is None else prepared.device
    problem, arrays = with_larger_value(problem, arrays)
    stages = kept_stages(prepared, problem, arrays, with_numpy=device is None)
    if not stages:
        with watched(shows_progress):
            return _runtime.compute(prepared, given)

    if prepared.result is None:
        out = arrays[problem.out]
    else:
        out = prepared.every_form[-1].at(*prepared.allocate())
    total = sum(prod(map(len, stage.spans)) for stage in stages)
    with progress_bar("computing", "pieces", total, shows_progress) as bar:
        if device is None:
            Local(arrays, prepared.scalars, bar.update).run(stages, out, problem.out)
        else:
            with Bus(device) as bus:
                Pipeline(bus, arrays, prepared.scalars, bar.update).run(stages, out, problem.out)
    return out.source


@contextmanager
def watched(shows_progress: bool) -> Iterator[None]:
    """Shows the progress of what NumPy computes box by box."""

    def watch(parts: Sequence[Any]) -> Iterator[Any]:
        with progress_bar("computing", "pieces", len(parts), shows_progress) as bar:
            for part in parts:
                yield part
                bar.update()

    token = boxed.watcher.set(watch)
    try:
        yield
    finally:
        boxed.watcher.reset(token)
