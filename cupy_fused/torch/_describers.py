"""The kinds of call, by the names that saved programs know them by."""

from collections.abc import Sequence
from typing import Any

from .. import conv, grad, norm, pointwise
from .._call.checks import Checker
from .._call.entry import Describe
from .._call.filters import resampling, separable, signals, weighted
from .._problem.layout import Shape, axis_order, dense_strides
from ..steps import Steps
from ._strides import pytorch_strides


def describe_layer(
    checker: Checker,
    pre: Steps,
    post: Steps,
    first: str,
    kind: str,
    *arguments: Any,
    formats: Sequence[str] = (),
) -> Shape:
    """A call of another kind that stands for PyTorch's layers, and so has their strides.

    `first` says which term the model wrote first in its sums and products: "value" or "operand".
    """
    DESCRIBERS[kind](checker, pre, (), *arguments)
    is_instance_norm = kind == "channel_norm" and arguments[0] == "instance_norm"
    instance_norm = len(checker.nodes) - 1 if is_instance_norm else None
    checker.steps("post", post)
    return pytorch_strides(checker, first == "operand", instance_norm, formats)


def describe_region(
    checker: Checker,
    pre: Steps,
    post: Steps,
    settled: Sequence[Any],
    kind: str,
    *arguments: Any,
) -> Shape:
    """A layer that was cut out of a graph, which has `settled` what autocast would decide.

    That is the type of a convolution's operands and that of the result. Then comes where the
    result's channels are, "first" or "last", or None to follow PyTorch. The rest are the `formats`
    of `pytorch_strides`.
    """
    operands, result, layout, *formats = settled
    checker.types = operands, result
    if layout is None:
        return describe_layer(checker, pre, post, "value", kind, *arguments, formats=formats)
    DESCRIBERS[kind](checker, pre, post, *arguments)
    return dense_strides(checker.shape, axis_order(len(checker.shape), layout == "last"))


FILTERS: dict[str, Describe] = {
    "copy": separable.copy,
    "gaussian": separable.gaussian,
    "gaussian1d": separable.gaussian1d,
    "gaussian_derivatives": separable.gaussian_derivatives,
    "uniform": separable.uniform,
    "uniform1d": separable.uniform1d,
    "edges": separable.edges,
    "laplace": separable.laplace,
    "correlate": weighted.over_axes,
    "correlate1d": weighted.along_axis,
    "signal": signals.any_rank,
    "signal2d": signals.planar,
    "spectral": signals.spectral,
    "upfirdn": resampling.upfirdn,
    "resample_poly": resampling.polyphase,
}

DESCRIBERS: dict[str, Describe] = {
    **FILTERS,
    "convolve": conv._convolve,
    "adjoint": grad._adjoint,
    "row_norm": norm._row_norm,
    "group_norm": norm._group_norm,
    "channel_norm": norm._channel_norm,
    "apply": pointwise._apply,
    "layer": describe_layer,
    "region": describe_region,
}
