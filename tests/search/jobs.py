"""What a worker does: the cases of one layer, or one case that is given as text."""

import traceback

import torch

from .cases import Case, Layer, cases_of_layer
from .kinds import kernels_in, kinds_of
from .places import attempt, entering
from .workers import Report

# So many are planned to learn what a layer reaches.
_SCOUTED_CASES = 3


def work(place, text=None, seed=0, index=0, count=1, degenerate=False, wanted=None):
    """With `wanted`, a layer runs only if it reaches one of those plan kinds."""
    torch.set_num_threads(1)
    if text:
        yield from run(place, [eval(text, {"Case": Case, "Layer": Layer})])
        return
    cases = cases_of_layer(index, seed, count, degenerate)
    scouts = list(run("planned", cases[:_SCOUTED_CASES])) if wanted else []
    if not wanted or any(report.failure or report.kinds & wanted for report in scouts):
        yield from run(place, cases)


def run(place, cases, bare=False):
    """Of one layer. Stops at the first failure."""
    with entering(place, cases[0].layer) as plans:
        for case in cases:
            yield Report(repr(case))
            try:
                attempt(place, case, bare)
            except Exception:
                yield Report(repr(case), True, traceback.format_exc(-3))
                return
            kernels = kernels_in(plans)
            names = frozenset((kernel.name, repr(kernel)) for kernel in kernels)
            yield Report(repr(case), True, "", names, frozenset(kinds_of(kernels)))
            plans.clear()
