"""Checks the cost model: prints the estimate of `explain` beside each time that `bench` measured.

Run from the checkout, with or without a GPU: `python -m tools.estimates FILE ...`, where each file
is from `python -m cupy_fused bench ROWS --json FILE` on an H100. `explain` plans no backward pass,
so training rows are left out.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import cupy_fused as cf
from cupy_fused._bench import filters
from cupy_fused._bench.workloads import workload_sets

explain = partial(cf.explain, card="H100")


def plan_of(name: str) -> Any:
    """None for a training row. The large arrays are never touched."""
    if row := (filters.FILTERS | filters.LARGE_FILTERS).get(name):
        arrays = {
            filters.X: np.zeros(row.x, row.dtype),
            filters.WEIGHTS: np.zeros(row.weights, row.weight_type),
        }
        call: Any = row.call.bound("cupy_fused", arrays)
        return explain(call.func, *call.args, **call.keywords)
    layer = next(each for rows in workload_sets().values() for each in rows if each.name == name)
    # NumPy has no bfloat16, which is planned as float16 is.
    zeros = partial(np.zeros, dtype=layer.dtype.replace("bfloat16", "float16"))
    return None if layer.backward else layer.call(layer.arrays(zeros), through=explain)


def report(files: Sequence[str]) -> Iterator[str]:
    yield f"{'row':28}{'estimate':>10}{'measured':>10}{'ratio':>7}"
    ratios = []
    for figures in (json.loads(Path(file).read_text("utf-8")) for file in files):
        for row in (*figures["rows"], *figures["filters"]):
            if row["ms"] and (plan := plan_of(row["name"])):
                ratios.append(plan.estimate_ms / row["ms"])
                yield f"{row['name']:28}{plan.estimate_ms:10.3f}{row['ms']:10.3f}{ratios[-1]:7.2f}"
    near = sum(1 / 2 <= ratio <= 2 for ratio in ratios)
    yield f"{near} of {len(ratios)} rows are within a factor of two"


if __name__ == "__main__":
    print(*report(sys.argv[1:]), sep="\n")
