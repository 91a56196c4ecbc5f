"""What a call costs beside its time on the card: the host's time, planning and compiling."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .._explain.calls import Probe
from .._plan import Card, plan_for
from .._plan.chains import in_primitives
from .._plan.conv import menu
from .._runtime.gpu import cupy
from ..blocks import conv2d_relu_hardswish
from . import measuring
from .workloads import Workload, workload_sets

# Few enough calls that the driver's queue never fills.
_CALLS = 50
_ROUNDS = 81

_PLANS = 3


def host_microseconds(peers: Any) -> dict[str, float]:
    """Of a warm Conv2d+ReLU+HardSwish call, so small that the card keeps up."""
    arrays = [measuring.normal(shape) for shape in ((1, 8, 32, 32), (64, 8, 3, 3), (64,))]
    calls: dict[str, Callable[[], object]] = {"CuPy arrays": lambda: conv2d_relu_hardswish(*arrays)}
    if not peers:
        return _in_turn(calls)
    tensors = [peers.tensor(array, "float32") for array in arrays]
    calls["tensors"] = lambda: conv2d_relu_hardswish(*tensors)
    calls["unfused PyTorch"] = lambda: peers.conv2d_relu_hardswish(*tensors)
    # In rounds of their own: whichever call follows a backward pass takes about 150 µs longer.
    training = {
        "forward and backward": peers.with_backward(conv2d_relu_hardswish, tensors),
        "PyTorch's forward and backward": peers.with_backward(peers.conv2d_relu_hardswish, tensors),
    }
    return _in_turn(calls) | _in_turn(training)


def planning_milliseconds(card: Card) -> dict[str, float]:
    """Over the breadth layers, each planned as if it were the process's first."""
    times = [1000 * _planning_seconds(layer, card) for layer in workload_sets()["breadth"]]
    return {"median": statistics.median(times), "slowest": max(times)}


def first_call_seconds() -> dict[str, float]:
    """Of the same block at full size, in two processes that share a cache that starts empty."""
    command = [sys.executable, "-c", f"import {__name__} as own; print(own.time_first_call())"]
    with tempfile.TemporaryDirectory() as cache:
        # NVRTC keeps a cache of its own.
        environment = os.environ | {"CUPY_CACHE_DIR": cache, "CUDA_CACHE_PATH": cache}
        beside_package = Path(__file__).parents[2]
        return {
            name: float(subprocess.check_output(command, env=environment, cwd=beside_package))
            for name in ("empty cache", "second process")
        }


def time_first_call() -> float:
    arrays = [cupy.empty(shape, "float32") for shape in ((128, 8, 128, 128), (64, 8, 3, 3), (64,))]
    start = time.perf_counter()
    conv2d_relu_hardswish(*arrays)
    cupy.cuda.get_current_stream().synchronize()
    return time.perf_counter() - start


def _planning_seconds(layer: Workload, card: Card) -> float:
    # NumPy has no bfloat16, which is planned as float16 is. The large arrays are never touched.
    arrays = layer.arrays(partial(np.zeros, dtype=layer.dtype.replace("bfloat16", "float16")))
    prepared = layer.call(arrays | {"x": Probe(arrays["x"])})

    def forget() -> None:
        plan_for.cache_clear()
        in_primitives.cache_clear()
        menu.forget()

    plan = partial(plan_for, prepared.problem, prepared.layouts, card)
    return statistics.median(timeit.repeat(plan, forget, repeat=_PLANS, number=1))


def _in_turn(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    rounds = [[_per_call(call) for call in calls.values()] for _ in range(_ROUNDS)]
    return dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def _per_call(call: Callable[[], object]) -> float:
    cupy.cuda.Device().synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    return (time.perf_counter() - start) / _CALLS * 1e6
