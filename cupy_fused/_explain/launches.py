"""Puts into words what a launch computes, and how it divides the work."""

from collections.abc import Sequence
from typing import Any

from .._plan import Launch, kernels
from .._plan.conv import kernels as convs
from .._plan.conv.boxes import COLUMNS
from .._plan.conv.shrinking import ALL_CHANNELS, NOTHING, POSITIONS, WINDOWS
from .._plan.filters import kernels as filters
from .._plan.norm import kernels as norms
from .._plan.shapes import kernels as shapes
from .._problem.terms import Function
from .._problem.values import Number

_JOBS: dict[type[kernels.Kernel], str] = {
    kernels.Copy: "copy",
    norms.Statistics: "statistics",
    norms.Finalize: "merge statistics",
    norms.Recall: "read running statistics",
    norms.Update: "update running statistics",
    norms.Rows: "norm",
    convs.Narrow: "round weights to float32",
    convs.Pack: "pack weights",
    kernels.ComplexSteps: "complex parts and steps",
    filters.Separable: "separable filter",
    filters.Direct: "correlation",
    filters.Dense: "correlation",
    filters.Cut: "cut into blocks",
    filters.Products: "multiply spectra",
    filters.Join: "join blocks",
    filters.Resample: "resampling",
}

_SHAPING = {
    shapes.Pool: {"max": "max pool", "mean": "average pool", "sum": "sum windows"},
    shapes.Spread: {"nearest": "upsample", "linear": "linear upsample"},
}


class Wording:
    """Reads the steps from what is compiled into a kernel, so that it cannot tell another story."""

    def __init__(self, scalars: Sequence[float]) -> None:
        self._scalars = scalars

    def fused(self, launch: Launch) -> list[str]:
        kernel = launch.kernel
        if isinstance(kernel, filters.Cut):
            return (
                ["pad weights"]
                if kernel.of_weights
                else [*self._chain(launch, "pre"), _JOBS[filters.Cut]]
            )
        words = [] if isinstance(kernel, filters.Join) else self._chain(launch, "pre")
        if isinstance(kernel, convs.Convolving):
            words.append("convolution")
        elif isinstance(kernel, shapes.Shaping):
            words.append(_shaping(launch, kernel))
        elif type(kernel) in _JOBS:
            words.append(_JOBS[type(kernel)])
        if isinstance(kernel, norms.Finalize) and kernel.updates:
            words.append(_JOBS[norms.Update])
        words += self._chain(launch, "early") + self._chain(launch, "steps")
        if isinstance(kernel, convs.Tiled) and kernel.normalizes:
            return [*words, "norm", *self._chain(launch, "post")]
        shrink = kernel.shrink if isinstance(kernel, convs.Shrinkable) else convs.Shrinker()
        if shrink.scope.name == ALL_CHANNELS:
            return [*words, shrink.kind.name, *self._chain(launch, "post")]
        words += self._chain(launch, "post")
        if shrink.scope.name != NOTHING:
            words += [_shrinking(launch, shrink), *self._chain(launch, "after")]
        if getattr(kernel, "measures", False) or getattr(kernel, "measures_sums", False):
            words.append("statistics")
        return words or ["copy"]

    def _chain(self, launch: Launch, name: str) -> list[str]:
        words = []
        nodes: Any = getattr(launch.kernel, name, kernels.NO_STEPS).as_written
        for op, inputs in nodes:
            values = [f"{self._scalars[each.slot]:g}" for each in inputs if type(each) is Number]
            words.append(
                f"{op.name}({', '.join(values)})" if values and type(op) is Function else op.name
            )
        return words


def uses_tensor_cores(kernel: kernels.Kernel) -> bool:
    """An edited kernel counts as its original."""
    kernel = getattr(kernel, "original", kernel)
    return isinstance(kernel, convs.Tiled) or getattr(kernel, "tensor_cores", False)


def _shaping(launch: Launch, kernel: shapes.Shaping) -> str:
    kind = "mean" if launch.arguments.get("sum_divisor", 1) != 1 else kernel.kind.name
    return _SHAPING.get(type(kernel), {}).get(kind, kind)


def _shrinking(launch: Launch, shrink: convs.Shrinker) -> str:
    kind = "mean" if launch.arguments["shrink"]["share"] != 1 else shrink.kind.name
    if shrink.scope.name == WINDOWS:
        taps = shrink.planes, shrink.rows, shrink.columns
        return f"{kind} of {' x '.join(str(each) for each in taps if each > 1)}"
    return f"{kind} of a tile's {'positions' if shrink.scope.name == POSITIONS else 'channels'}"


def core(kernel: kernels.Kernel) -> str:
    if uses_tensor_cores(kernel):
        return "wgmma" if kernel.needs_hopper else "mma.sync"
    return kernel.real if isinstance(kernel, convs.Convolving | filters.Filtering) else ""


def tile(launch: Launch) -> str:
    match kernel := launch.kernel:
        case convs.Tiled():
            positions = launch.arguments["tiling"]["width"] * kernel.position_blocks
            return f"{64 * kernel.channel_blocks} ch x {positions} positions"
        case convs.Sliding():
            return f"{kernel.channels} ch x {kernel.rows} x {COLUMNS} a thread"
        case convs.Rolling():
            return f"{kernel.channels} ch x {kernel.columns} columns a thread"
        case convs.Direct():
            return f"{kernel.channels} ch x {kernel.positions} a thread"
        case filters.Separable() | filters.Dense():
            return f"{kernel.tile_rows} x {kernel.tile_columns}"
        case norms.Rows() if kernel.across_blocks:
            return f"{launch.arguments['team_blocks']['value']} blocks a row"
        case norms.Rows():
            return f"{launch.threads if kernel.across_warps else kernel.row_threads} threads a row"
    return ""
