"""Looks for cliffs: times each headline workload 1 to 5% larger, along one axis at a time.

Run from the checkout, on a GPU: `python -m tools.cliffs [row ...]`.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from math import ceil, prod

from cupy_fused._bench.workloads import Workload, workload_sets

from .scaling import milliseconds

_GROWTHS = (1.01, 1.03, 1.05)


def larger(row: Workload) -> Iterator[Workload]:
    """Of the channels, a residual needs as many as the result has."""
    for axis, size in enumerate(row.x):
        for grown in sorted({ceil(size * growth) for growth in _GROWTHS}):
            if grown <= size * _GROWTHS[-1]:
                follows = axis == 1 and "add:x" in row.post
                x = (*row.x[:axis], grown, *row.x[axis + 1 :])
                yield replace(row, x=x, out_channels=grown if follows else row.out_channels)


def time_for_each_result(row: Workload) -> float:
    return milliseconds(row) / prod(row.result_shape)


if __name__ == "__main__":
    for row in workload_sets()["headline"]:
        if row.name in (sys.argv[1:] or [row.name]):
            base = time_for_each_result(row)
            for each in larger(row):
                print(f"{row.name:20} {list(each.x)} {time_for_each_result(each) / base:.2f}")
