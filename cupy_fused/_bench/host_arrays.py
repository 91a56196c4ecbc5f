"""Times whole calls on NumPy arrays, beside the round trip that PyTorch users write."""

from functools import partial
from typing import Any

from . import measuring
from .workloads import Arrays, Workload

ROWS = ("conv_relu_hswish", "layer_norm_4m")
_REPEATS = 7


def compare(workload: Workload, peers: Any) -> dict[str, float]:
    """All our arguments start on the host. PyTorch's parameters are on the card already."""
    arrays = host_arguments(workload)
    ours = partial(workload.call, arrays)
    error = peers.host_error(workload, arrays, ours())
    if not error <= workload.error_bound:
        raise SystemExit(f"{workload.name} on host arrays is WRONG: its error is {error:.1e}")
    own_ms, peer_ms = map(wall_milliseconds, (ours, peers.round_trip(workload, arrays)))
    return {"our ms": own_ms, "PyTorch's ms": peer_ms, "speed-up": peer_ms / own_ms, "error": error}


def host_arguments(workload: Workload) -> Arrays:
    return workload.arrays(lambda shape: measuring.normal(shape).get())


def wall_milliseconds(call: measuring.Call) -> float:
    """Of single calls, so that every result is new and is freed off the clock."""
    return measuring.wall_milliseconds(call, _REPEATS, round_seconds=0)
