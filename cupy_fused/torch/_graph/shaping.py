"""ATen's pools, upsampling, reductions and softmax as the steps that change a value's shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ... import steps
from .._strides import FOLLOWS, PACKED
from .layers import Convert, given_to, per_axis
from .values import hint, name_of, value_of

# ATen finds the nearest element in float32, and from a factor of 41 it misses some.
_MOST_FACTOR = 32


@dataclass(frozen=True, eq=False)
class Shaping:
    """The target of a node that some region is sure to take, and that thus never runs."""

    name: str
    step: Any
    format: str
    """ATen's rule for the result's strides, from _strides.py."""
    arrays: tuple[str, ...] = ()
    """The step's fields that the node's arguments fill, after the value."""

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *_: object) -> None: ...


def is_step(node: fx.Node) -> bool:
    return isinstance(node.target, Shaping)


def step_of(node: Any, convert: Convert) -> steps.Step:
    arrays = zip(node.target.arrays, map(convert, node.args[1:]), strict=True)
    return replace(node.target.step, **dict(arrays))


def shaping_of(node: fx.Node, result: Tensor) -> Shaping | None:
    """None unless the node is an ATen call that a step computes, at all sizes that it may meet."""
    name = name_of(node)
    if name not in _READERS:
        return None
    x, (read, rank, format) = value_of(node.args[0]), _READERS[name]
    step = read(x, result, given_to(node)) if rank in (None, x.ndim - 2) else None
    if not step:
        return None
    if name.startswith("adaptive_avg") and all(hint(size) == 1 for size in result.shape[2:]):
        format = FOLLOWS  # At any rank, it is a mean that ATen gives other strides.
    is_own_kernel = name == "max_pool1d" and result.is_cpu
    return Shaping(name, step, PACKED if is_own_kernel else format)


Given = dict[str, Any]
Reader = Callable[[Tensor, Tensor, Given], Any]
"""Gives the step or None, from the input, the result and the operator's arguments."""


def _constants(given: Given, *names: str) -> list[Any] | None:
    """None if one of them may vary from call to call."""
    varying: list[fx.Node] = []
    fx.map_arg([given[name] for name in names], varying.append)
    return None if varying else [given[name] for name in names]


def _windows(x: Tensor, given: Given, *more: str) -> list[tuple[int, ...]] | None:
    given = given | {"stride": given["stride"] or given["kernel_size"]}
    settings = _constants(given, "kernel_size", "stride", "padding", *more, "ceil_mode")
    return settings and [tuple(per_axis(each, x.ndim - 2)) for each in settings[:-1]]


def _max_pool(x: Tensor, _: Tensor, given: Given) -> Any:
    windows = _windows(x, given, "dilation")
    return windows and steps.MaxPool(*windows, ceil_mode=bool(given["ceil_mode"]))


def _avg_pool(x: Tensor, _: Tensor, given: Given) -> Any:
    windows, counts = _windows(x, given), _constants(given, "count_include_pad")
    if not windows or not counts or given.get("divisor_override") is not None:
        return None
    return steps.AvgPool(
        *windows, ceil_mode=bool(given["ceil_mode"]), count_include_pad=bool(counts[0])
    )


def _adaptive(kind: str, pool: Callable[..., Any]) -> Reader:
    def read(x: Tensor, result: Tensor, _: Given) -> Any:
        pairs = dict(enumerate(zip(x.shape[2:], result.shape[2:], strict=True), 2))
        whole = tuple(axis for axis, (_, new) in pairs.items() if statically_known_true(new == 1))
        kept = [axis for axis, (old, new) in pairs.items() if statically_known_true(old == new)]
        if whole and {*whole, *kept} == pairs.keys():
            return steps.Reduce(kind, whole, keepdims=True)
        windows = _factors(result.shape[2:], x.shape[2:])
        return windows and pool(windows)

    return read


def _factors(small: Sequence[Any], large: Sequence[Any]) -> tuple[int, ...] | None:
    """None unless they are whole, and the same at all sizes."""
    factors = tuple(hint(a) // hint(b) for a, b in zip(large, small, strict=True))
    axes = zip(small, factors, large, strict=True)
    return factors if all(statically_known_true(a * by == b) for a, by, b in axes) else None


def _upsample(mode: str) -> Reader:
    def read(x: Tensor, result: Tensor, given: Given) -> Any:
        if "scale_factors" not in given or not _constants(given, "scale_factors"):
            return None
        # ATen computes with a given factor, and not with the ratio of the sizes.
        asked = given["scale_factors"] or _factors(x.shape[2:], result.shape[2:])
        aligns = given.get("align_corners", False)
        if not asked or type(aligns) is not bool or any(a % 1 or a > _MOST_FACTOR for a in asked):
            return None
        return steps.Upsample(tuple(map(int, asked)), mode=mode, align_corners=aligns)

    return read


def _axes(x: Tensor, given: Given) -> tuple[int, ...] | None:
    """None if they include the first. What is summed over a batch is a loss or a statistic."""
    if "dim" not in given or not _constants(given, "dim") or given["dim"] is None:
        return None
    axes = sorted(axis % x.ndim for axis in per_axis(given["dim"], 1))
    return tuple(axes) if axes and axes[0] else None


def _reduce(kind: str) -> Reader:
    def read(x: Tensor, result: Tensor, given: Given) -> Any:
        axes = _axes(x, given)
        return axes and steps.Reduce(kind, axes, keepdims=result.ndim == x.ndim)

    return read


def _softmax(x: Tensor, _: Tensor, given: Given) -> Any:
    axes = _axes(x, given)
    return axes and steps.Softmax(*axes)


def _ranks(name: str, read: Reader, packed: int = 0) -> dict[str, tuple[Reader, int, str]]:
    """At the rank `packed`, the result is contiguous whatever the input."""
    return {name.format(a): (read, a, PACKED if a == packed else FOLLOWS) for a in (1, 2, 3)}


_READERS: dict[str, tuple[Reader, int | None, str]] = {
    **{name: (_reduce(name), None, PACKED) for name in ("sum", "mean", "max", "min", "logsumexp")},
    **{f"a{kind}": (_reduce(kind), None, PACKED) for kind in ("max", "min")},
    "special_logsumexp": (_reduce("logsumexp"), None, PACKED),
    **dict.fromkeys(("softmax", "special_softmax"), (_softmax, None, PACKED)),
    **_ranks("max_pool{}d", _max_pool),
    **_ranks("max_pool{}d_with_indices", _max_pool),
    **_ranks("avg_pool{}d", _avg_pool, packed=3),
    **_ranks("adaptive_max_pool{}d", _adaptive("max", steps.MaxPool), packed=3),
    **_ranks("adaptive_avg_pool{}d", _adaptive("mean", steps.AvgPool), packed=3),
    **_ranks("upsample_nearest{}d", _upsample("nearest"), packed=1),
    **_ranks("_upsample_nearest_exact{}d", _upsample("nearest"), packed=1),
    "upsample_linear1d": (_upsample("linear"), 1, PACKED),
    "upsample_bilinear2d": (_upsample("linear"), 2, FOLLOWS),
    "upsample_trilinear3d": (_upsample("linear"), 3, FOLLOWS),
}
"""By an operator's name: its reader, the number of axes after the channels, and its format."""

NAMES = frozenset(_READERS)
