"""Runs a prepared call: its plan on a GPU, or else the NumPy implementation."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .. import _host
from .._plan import Card, Plan, plan_for
from . import bus
from .arrays import Array, Library
from .contexts import enter_context, multiprocessors_of
from .gpu import card_of, is_current, stream_of, using
from .launches import PAIR, Launches, launches_of
from .libraries import CUPY
from .placement import device_for_host_arrays
from .prepared import Given, Prepared
from .rehearsal import present_rehearsal, rehearsals
from .transfer import DeviceCopy, Part
from .watching import tell_call, watchers


def _runner_of(prepared: Prepared) -> Callable[[Given], Any]:
    """`compute` for a call that does not wait. It looks up now whatever it can."""
    device, library = prepared.device, prepared.library
    allocate, pick, handle_of = prepared.allocate, prepared.pick, library.stream
    assert device is not None

    def run(given: Given) -> Any:
        if not is_current(device):
            with using(device):
                return run(given)
        result, pointer = allocate()
        _queue(prepared, [*pick(given.pointers), pointer], library, device, handle_of(device))
        return result

    return run


def compute(prepared: Prepared, given: Given) -> Any:
    """Returns the new array that holds the result, if the call asks for one."""
    if rehearsals and (rehearsal := present_rehearsal()):
        return rehearsal.take(prepared)
    if prepared.has_work and not prepared.waits:
        prepared.runner = prepared.runner or _runner_of(prepared)
        return prepared.runner(given)
    device = device_for_host_arrays() if prepared.device is None else prepared.device
    if device is not None and not is_current(device):
        with using(device):
            return compute(prepared, given)

    result, pointer = prepared.allocate()
    if not prepared.has_work:
        return result
    arrays = [*map(given.array, prepared.slots)]
    if result is not None:
        arrays.append(prepared.every_form[-1].at(result, pointer))
    if device is None:
        views, dtypes = [array.as_numpy() for array in arrays], [a.dtype for a in arrays]
        _host.compute(prepared.problem, views, dtypes, prepared.scalars)
    else:
        _run_and_wait(prepared, arrays, device)
    return result


def _run_and_wait(prepared: Prepared, arrays: list[Array], device: int) -> None:
    # The library of a host array may have no streams: PyTorch has builds without CUDA.
    library = CUPY if arrays[0].device is None else prepared.library
    handle = library.stream(device)
    stream = stream_of(device, handle)
    for other in {a.library.stream(device) for a in arrays if a.device is not None} - {handle}:
        stream_of(device, other).synchronize()
    with stream:
        copies = {i: DeviceCopy(a, device) for i, a in enumerate(arrays) if a.device is None}
        for slot in prepared.read.intersection(copies):
            bus.move(copies[slot].uploads(Part.whole(arrays[slot])), device)
        pointers = [(copies[i].array if i in copies else a).pointer for i, a in enumerate(arrays)]
        _queue(prepared, pointers, library, device, handle)
        stream.synchronize()
        for slot in prepared.written.intersection(copies):
            bus.move(copies[slot].downloads(Part.whole(arrays[slot])), device)


def _queue(
    prepared: Prepared, pointers: list[int], library: Library, device: int, stream: int
) -> None:
    """Scratch memory comes from `library`, whose allocator knows the stream."""
    enter_context(device)
    stages, scratch_bytes, needed = prepared.launches.get(device) or _plan(prepared, device)
    # Any other grid is right on any part of the card, so only these pay for asking.
    if needed and (present := multiprocessors_of(stream, device)) < needed:
        known = prepared.launches.get((device, present))
        stages, scratch_bytes, _ = known or _plan(prepared, device, present)
    if scratch_bytes:
        _scratch, pointer = library.scratch(scratch_bytes, device)
        pointers.append(pointer)
    if watchers:
        tell_call(prepared, plan_of(prepared, card_of(device)))
    for stage in stages:
        stage(pointers, stream)


def plan_of(prepared: Prepared, card: Card) -> Plan:
    if prepared.planner:
        return prepared.planner(card)
    return plan_for(prepared.problem, prepared.layouts, card)


def part_of_card(device: int, part: int | None) -> Card:
    """So many of its multiprocessors, or all."""
    card = card_of(device)
    return card if part is None else replace(card, multiprocessors=part, largest_cluster=PAIR)


def _plan(prepared: Prepared, device: int, part: int | None = None) -> Launches:
    card = part_of_card(device, part)
    launches = launches_of(plan_of(prepared, card), prepared.scalars, device, card)
    prepared.launches[device if part is None else (device, part)] = launches
    return launches
