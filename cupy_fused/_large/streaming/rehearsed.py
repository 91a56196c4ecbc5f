"""Takes a rehearsed call through its pieces, each of which may need kernels of its own."""

from collections.abc import Iterable
from concurrent.futures import Future

from ..._problem.problem import Problem
from ..._runtime import Given, Prepared
from ..._runtime.bus import Band, Bus
from ..._runtime.placement import device_for_host_arrays
from ..._runtime.transfer import uploaded_layout
from .cuts import stages_for
from .pipeline import Pipeline
from .roles import with_larger_value


class _IdleBus(Bus):
    def start(self, bands: Iterable[Band]) -> list[Future[None]]:
        return []


def rehearse_pieces(prepared: Prepared, given: Given) -> bool:
    """Whether the call is cut into pieces on a card. No array of it is read or written."""
    if prepared.resident or not isinstance(prepared.problem, Problem):
        return False
    device = device_for_host_arrays() if prepared.device is None else prepared.device
    problem, arrays = with_larger_value(prepared.problem, [*map(given.array, prepared.slots)])
    if device is None or not (stages := stages_for(problem, arrays, with_numpy=False)):
        return False
    # Memory that nothing touches, in place of an `out` that pieces might be held back for.
    out = prepared.every_form[prepared.problem.out]
    out = out.at(*out.library.allocator(out, uploaded_layout(out))())
    with _IdleBus(device) as bus:
        Pipeline(bus, arrays, prepared.scalars, int).run(stages, out, len(arrays))
    return True
