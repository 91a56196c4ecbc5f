"""Checks the planner: times its choice beside the plans that the cost model ranks next.

Run from the checkout, on a GPU: `python -m tools.sweep [row ...]`.
"""

import sys

import cupy_fused as cf
from cupy_fused._bench import measuring
from cupy_fused._bench.workloads import Workload, workload_sets


def sweep(workload: Workload) -> list[float]:
    """The planner's own choice comes first."""
    arrays = workload.arrays(
        lambda shape: measuring.converted(measuring.normal(shape), workload.dtype)
    )
    plan = workload.call(arrays, through=cf.explain)
    return [cf.benchmark(each.run).ms for each in (plan, *plan.alternatives)]


if __name__ == "__main__":
    for row in (row for rows in workload_sets().values() for row in rows):
        if row.kernel and not row.backward and row.name in (sys.argv[1:] or [row.name]):
            times = sweep(row)
            chosen, best = times[0], min(times)
            print(
                f"{row.name:24} chosen {chosen:.3f} ms, best {best:.3f}, +{chosen / best - 1:.1%}"
            )
