"""Checks the cost model: times the tilings that it ranks highest against the one it chooses.

Run from the checkout, on a GPU: `python -m tools.sweep [row ...]`.
"""

import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

from cupy_fused._call import remembered
from cupy_fused._cli import measuring
from cupy_fused._cli.workloads import Workload, workload_sets
from cupy_fused._plan import convolution, cost, plan_for
from cupy_fused._plan.builder import Builder
from cupy_fused._plan.passes import Pass
from cupy_fused._plan.tiling import Tiling, tilings

CANDIDATES = 12
PER_SEATING = 3


def shortlist(builder: Builder, one: Pass) -> list[Tiling]:
    """In the model's order, but with room for the seatings that it does not favour."""
    options = tilings(one, builder.card, wide=builder.index != "int")
    seen: Counter[object] = Counter()
    kept = []
    for tiling in sorted(options, key=lambda tiling: cost.tiled_cycles(one, tiling, builder.card)):
        seen[tiling.seating, tiling.normalizes] += 1
        if seen[tiling.seating, tiling.normalizes] <= PER_SEATING:
            kept.append(tiling)
    return kept[:CANDIDATES]


def with_rank(rank: int, action: Callable[[], Any]) -> Any:
    def choose(builder: Builder, one: Pass) -> Tiling:
        options = shortlist(builder, one)
        return options[min(rank, len(options) - 1)]

    plan_for.cache_clear()
    remembered.cache_clear()
    with mock.patch.object(convolution, "choose", choose):
        return action()


def sweep(workload: Workload) -> list[float]:
    call = partial(workload.call, workload.arrays(measuring.normal))
    return [with_rank(rank, partial(measuring.milliseconds, call)) for rank in range(CANDIDATES)]


if __name__ == "__main__":
    for row in (row for rows in workload_sets().values() for row in rows):
        if row.kernel and row.name in (sys.argv[1:] or [row.name]):
            times = sweep(row)
            chosen, best = times[0], min(times)
            print(
                f"{row.name:24} chosen {chosen:.3f} ms, best {best:.3f}, +{chosen / best - 1:.1%}"
            )
