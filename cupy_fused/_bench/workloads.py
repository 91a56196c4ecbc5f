"""The timed workloads of workloads.json: their arrays, their call, and the work they need."""

import json
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from .. import conv, norm
from .._problem.layout import ITEM_SIZES, Shape
from ..steps import Add, BatchNorm, Elementwise, GroupNorm, InstanceNorm, Step

# The most that ‖result - float64‖ / ‖float64‖ may be.
ERROR_BOUNDS = {"float32": 1e-5, "tf32": 5e-4, "float16": 1.5e-3, "bfloat16": 1e-2}

Arrays = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """Every norm has a weight and a bias."""

    name: str
    op: str
    x: Sequence[int]
    out_channels: int = 0
    kernel: Sequence[int] = ()
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1
    padding_mode: str = "zeros"
    bias: bool = True
    normalized_dims: int = 0
    num_groups: int = 0
    training: bool = False
    pre: Sequence[str] = ()
    post: Sequence[str] = ()
    precision: str = "tf32"
    dtype: str = "float32"
    channels_last: bool = False
    backward: bool = False
    """Whether the gradients of `x` and of all parameters are computed too."""

    @property
    def error_bound(self) -> float:
        rounds = self.kernel and self.dtype == "float32"
        return ERROR_BOUNDS[self.precision if rounds else self.dtype]

    @property
    def transposed(self) -> bool:
        return "transpose" in self.op

    @property
    def result_shape(self) -> Shape:
        if not self.kernel:
            return tuple(self.x)
        reaches = (self.dilation * (taps - 1) - 2 * self.padding for taps in self.kernel)
        sizes = (
            (size - 1) * self.stride + reach
            if self.transposed
            else (size - 1 - reach) // self.stride
            for size, reach in zip(self.x[2:], reaches, strict=True)
        )
        return self.x[0], self.out_channels, *(last + 1 for last in sizes)

    @property
    def operations(self) -> int:
        positions = self.x[0] * prod((self.x if self.transposed else self.result_shape)[2:])
        return 2 * positions * self.out_channels * self._fan_in * (3 if self.backward else 1)

    def bytes_moved(self, arrays: Arrays) -> int:
        """Arguments are read and the result written. Backward reads as much, and writes more."""
        given, result = sum(prod(a.shape) for a in arrays.values()), prod(self.result_shape)
        elements = 3 * given + 2 * result if self.backward else given + result
        return ITEM_SIZES[self.dtype] * elements

    def arrays(self, normal: Callable[[Shape], Any]) -> Arrays:
        """Arguments made from a source of standard normal arrays."""
        arrays = {"x": self._laid_out(normal, tuple(self.x))}
        if self.kernel:
            inner, outer = (self.out_channels, self.x[1])[:: 1 if self.transposed else -1]
            shape = (outer, inner // self.groups, *self.kernel)
            arrays["weight"] = self._laid_out(normal, shape)
            arrays["weight"] *= self._fan_in**-0.5
            if self.bias:
                arrays["bias"] = normal((self.out_channels,))
        elif self.normalized_dims:
            names = ("weight", "bias") if self.op == "layer_norm" else ("weight",)
            arrays |= {name: normal(tuple(self.x[-self.normalized_dims :])) for name in names}

        own = [] if self.kernel or self.normalized_dims else [self.op]
        for steps, shape in (([*self.pre, *own], tuple(self.x)), (self.post, self.result_shape)):
            if any("norm" in step for step in steps):
                arrays |= {name: normal(shape[1:2]) for name in ("gamma", "beta", "mean")}
                arrays["variance"] = abs(normal(shape[1:2])) + 0.5
            if "add:other" in steps:
                arrays["other"] = self._laid_out(normal, shape)
            if any("snake" in step for step in steps):
                arrays["alpha"] = abs(normal((shape[1], *[1] * (len(shape) - 2)))) + 0.5
        return arrays

    def call(self, arrays: Arrays, through: Callable[..., Any] = operator.call) -> Any:
        """`through` takes the function and then its arguments, as `explain` does."""
        options: dict[str, Any] = {
            "pre": [_step(text, arrays) for text in self.pre],
            "post": [_step(text, arrays) for text in self.post],
        }
        if self.kernel:
            options["precision"] = self.precision
        if self.padding_mode != "zeros":
            options["padding_mode"] = self.padding_mode
        function = getattr(conv if self.kernel else norm, self.op)
        return through(function, arrays["x"], **self.arguments(arrays), **options)

    def arguments(self, arrays: Arrays) -> dict[str, Any]:
        """Those that the operator shares with its namesake in `torch.nn.functional`."""
        given = {name: arrays[name] for name in ("weight", "bias") if name in arrays}
        if self.kernel:
            settings = ("stride", "padding", "dilation", "groups")
            return given | {name: getattr(self, name) for name in settings}
        if self.normalized_dims:
            return given | {"normalized_shape": arrays["weight"].shape}
        given = {"weight": arrays["gamma"], "bias": arrays["beta"]}
        if self.op == "group_norm":
            return given | {"num_groups": self.num_groups}
        running = {"running_mean": arrays["mean"], "running_var": arrays["variance"]}
        return given | running | {"training": self.training}

    @property
    def _fan_in(self) -> int:
        return self.x[1] // self.groups * prod(self.kernel)

    def _laid_out(self, normal: Callable[[Shape], Any], shape: Shape) -> Any:
        if not self.channels_last:
            return normal(shape)
        array = normal((shape[0], *shape[2:], shape[1]))
        for axis in range(len(shape) - 1, 1, -1):
            array = array.swapaxes(axis, axis - 1)
        return array


def _step(text: str, arrays: Arrays) -> Step | Callable[[Any], Any]:
    match text.split(":"):
        case ["add", operand]:
            return Add(arrays[operand])
        case ["group_norm", groups]:
            return GroupNorm(int(groups), arrays["gamma"], arrays["beta"])
        case ["instance_norm"]:
            return InstanceNorm(arrays["gamma"], arrays["beta"])
        case ["batch_norm", mode]:
            parameters = (arrays[name] for name in ("mean", "variance", "gamma", "beta"))
            return BatchNorm(*parameters, training=mode == "train")
        case ["snake"]:
            return Elementwise("x + sin(a * x) * sin(a * x) / a", a=arrays["alpha"])
        case ["snake", "function"]:
            return lambda y: y + np.sin(arrays["alpha"] * y) ** 2 / arrays["alpha"]
        case ["hardswish", "function"]:
            return lambda y: y * np.clip((y + 3) / 6, 0, 1)
    return text


def workload_sets() -> dict[str, list[Workload]]:
    sets = json.loads(Path(__file__).with_name("workloads.json").read_text(encoding="utf-8"))
    return {name: [Workload(**row) for row in rows] for name, rows in sets.items()}
