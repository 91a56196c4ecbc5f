"""The timed workloads of workloads.json: their arrays, their call, and the work they need."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from .. import conv, norm
from .._problem.layout import Shape
from ..steps import Add, BatchNorm, GroupNorm, Step

# The most that ‖result - float64‖ / ‖float64‖ may be.
ERROR_BOUNDS = {"float32": 1e-5, "tf32": 5e-4}

Arrays = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """Float32, contiguous, and stride 1. Every norm has a weight and a bias."""

    name: str
    op: str
    x: Sequence[int]
    out_channels: int = 0
    kernel: Sequence[int] = ()
    padding: int = 0
    dilation: int = 1
    bias: bool = True
    normalized_dims: int = 0
    pre: Sequence[str] = ()
    post: Sequence[str] = ()
    precision: str = "tf32"

    @property
    def error_bound(self) -> float:
        return ERROR_BOUNDS[self.precision if self.kernel else "float32"]

    @property
    def transposed(self) -> bool:
        return "transpose" in self.op

    @property
    def result_shape(self) -> Shape:
        if not self.kernel:
            return tuple(self.x)
        sign = 1 if self.transposed else -1
        growth = (sign * (self.dilation * (taps - 1) - 2 * self.padding) for taps in self.kernel)
        return self.x[0], self.out_channels, *map(sum, zip(self.x[2:], growth, strict=True))

    @property
    def operations(self) -> int:
        positions = prod((self.x if self.transposed else self.result_shape)[2:])
        return 2 * self.x[0] * self.x[1] * self.out_channels * prod(self.kernel) * positions

    def bytes_moved(self, arrays: Arrays) -> int:
        """Each argument read once, and the result written once."""
        return 4 * (sum(prod(array.shape) for array in arrays.values()) + prod(self.result_shape))

    def arrays(self, normal: Callable[[Shape], Any]) -> Arrays:
        """Arguments made from a source of standard normal arrays."""
        arrays = {"x": normal(tuple(self.x))}
        if not self.kernel:
            row = tuple(self.x[-self.normalized_dims :])
            return {**arrays, "weight": normal(row), "bias": normal(row)}
        channels = (
            (self.x[1], self.out_channels) if self.transposed else (self.out_channels, self.x[1])
        )
        arrays["weight"] = (
            normal((*channels, *self.kernel)) * (self.x[1] * prod(self.kernel)) ** -0.5
        )
        if self.bias:
            arrays["bias"] = normal((self.out_channels,))
        for steps, size in ((self.pre, self.x[1]), (self.post, self.out_channels)):
            if any("norm" in step for step in steps):
                arrays.update({name: normal((size,)) for name in ("gamma", "beta", "mean")})
                arrays["variance"] = abs(normal((size,))) + 0.5
        return arrays

    def call(self, arrays: Arrays) -> Any:
        x, weight, bias = arrays["x"], arrays["weight"], arrays.get("bias")
        if not self.kernel:
            return norm.layer_norm(x, weight.shape, weight, bias)
        return getattr(conv, self.op)(
            x,
            weight,
            bias,
            padding=self.padding,
            dilation=self.dilation,
            pre=[_step(text, arrays) for text in self.pre],
            post=[_step(text, arrays) for text in self.post],
            precision=self.precision,
        )


def _step(text: str, arrays: Arrays) -> Step:
    match text.split(":"):
        case ["add", operand]:
            return Add(arrays[operand])
        case ["group_norm", groups]:
            return GroupNorm(int(groups), arrays["gamma"], arrays["beta"])
        case ["batch_norm", mode]:
            parameters = (arrays[name] for name in ("mean", "variance", "gamma", "beta"))
            return BatchNorm(*parameters, training=mode == "train")
    return text


def workload_sets() -> dict[str, list[Workload]]:
    sets = json.loads(Path(__file__).with_name("workloads.json").read_text(encoding="utf-8"))
    return {name: [Workload(**row) for row in rows] for name, rows in sets.items()}
