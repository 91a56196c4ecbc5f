"""Steps for the `pre` and `post` arguments of every operator.

A step holds references to its arrays, so it can be built once and reused. Activations without
parameters are plain names, such as `"relu"`. A Python function of the value is a step too.
"""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, fields
from typing import Any

from ._problem import scalars
from ._problem.steps import check_expression

Ints = int | Sequence[int]


class _Readable:
    """Prints as the call that made it, without defaults, and with arrays by type and shape."""

    def __repr__(self: Any) -> str:
        arguments = []
        for field in fields(self):
            text = _shown(getattr(self, field.name))
            if field.default is MISSING:
                arguments.append(text)
            elif text != repr(field.default):
                arguments.append(f"{field.name}={text}")
        return f"{type(self).__name__}({', '.join(arguments)})"


def _shown(value: Any) -> str:
    if isinstance(value, numbers.Number) or not hasattr(value, "shape"):
        return repr(value)
    dtype = str(getattr(value, "dtype", "array")).removeprefix("torch.")
    return f"{dtype}{list(value.shape)}"


def _check(rule: Callable[[str, object], object], name: str, value: object) -> None:
    """An array that stands for a number is read, and so checked, at each call."""
    if getattr(value, "shape", None) != ():
        rule(name, value)


@dataclass(frozen=True, eq=False, repr=False)
class LeakyReLU(_Readable):
    """`x` where it is positive, else `negative_slope * x`."""

    negative_slope: float

    def __post_init__(self) -> None:
        _check(scalars.real, "negative_slope", self.negative_slope)


@dataclass(frozen=True, eq=False, repr=False)
class Clamp(_Readable):
    """Limits values to `[min, max]`. One bound may be left out; `Clamp(0, 6)` is ReLU6."""

    min: float | None = None
    max: float | None = None

    def __post_init__(self) -> None:
        if self.min is None and self.max is None:
            raise ValueError("Clamp needs min, max or both")
        for name, bound in (("min", self.min), ("max", self.max)):
            if bound is not None:
                _check(scalars.real, name, bound)


@dataclass(frozen=True, eq=False, repr=False)
class _Arithmetic(_Readable):
    value: Any
    _: KW_ONLY
    axis: int | None = None

    def __post_init__(self) -> None:
        if self.axis is not None:
            _check(scalars.integer, "axis", self.axis)


class Add(_Arithmetic):
    """Adds a scalar, or an array that broadcasts without enlarging the result.

    With `axis`, `value` is a 1-D array along that axis. `Add(x)` is a residual connection.
    """


class Mul(_Arithmetic):
    """Multiplies by a scalar, or an array that broadcasts without enlarging the result.

    With `axis`, `value` is a 1-D array along that axis: `Mul(scale, axis=1)` is per channel.
    """


@dataclass(frozen=True, eq=False, repr=False)
class BatchNorm(_Readable):
    """As `batch_norm`. With `training`, every call updates the running statistics in place."""

    running_mean: Any
    running_var: Any
    weight: Any = None
    bias: Any = None
    _: KW_ONLY
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


@dataclass(frozen=True, eq=False, repr=False)
class GroupNorm(_Readable):
    """As `group_norm`. `weight` and `bias` have one value per channel."""

    num_groups: int
    weight: Any = None
    bias: Any = None
    _: KW_ONLY
    eps: float = 1e-5


@dataclass(frozen=True, eq=False, repr=False)
class InstanceNorm(_Readable):
    """As `instance_norm` without running statistics."""

    weight: Any = None
    bias: Any = None
    _: KW_ONLY
    eps: float = 1e-5


@dataclass(frozen=True, eq=False, repr=False)
class MaxPool(_Readable):
    """The largest value in each window over the axes after the channels. A NaN wins.

    `stride` defaults to `kernel_size`. The gradient goes to a window's first maximum.
    """

    kernel_size: Ints
    stride: Ints | None = None
    padding: Ints = 0
    dilation: Ints = 1
    _: KW_ONLY
    ceil_mode: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class AvgPool(_Readable):
    """The mean of each window over the axes after the channels.

    `stride` defaults to `kernel_size`. `count_include_pad` counts the padding as zeros.
    """

    kernel_size: Ints
    stride: Ints | None = None
    padding: Ints = 0
    _: KW_ONLY
    ceil_mode: bool = False
    count_include_pad: bool = True


@dataclass(frozen=True, eq=False, repr=False)
class Upsample(_Readable):
    """Enlarges the axes after the channels by whole factors. `mode` is "nearest" or "linear"."""

    scale_factor: Ints
    _: KW_ONLY
    mode: str = "nearest"
    align_corners: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(_Readable):
    """The "sum", "mean", "max", "min" or "logsumexp" along one or more axes.

    A NaN wins a maximum or minimum, and equal extremes share the gradient.
    """

    kind: str
    axis: Ints
    _: KW_ONLY
    keepdims: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Softmax(_Readable):
    """`exp(x)`, divided by its sum along one or more axes."""

    axis: Ints


@dataclass(frozen=True, eq=False, repr=False)
class LayerNorm(_Readable):
    """As `layer_norm`, along any axes. `weight` and `bias` have the sizes of those axes."""

    axis: Ints
    weight: Any = None
    bias: Any = None
    _: KW_ONLY
    eps: float = 1e-5


@dataclass(frozen=True, eq=False, repr=False)
class RMSNorm(_Readable):
    """As `rms_norm`, along any axes. `weight` has the sizes of those axes."""

    axis: Ints
    weight: Any = None
    _: KW_ONLY
    eps: float | None = None


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Elementwise(_Readable):
    """A CUDA expression of `x` and of named operands, which is compiled into the kernel.

    Operands are scalars, whose values compile nothing, or arrays that broadcast as for `Add`. All
    of them and `x` have the type `T`: `double` for float64 data, else `float`. It needs a GPU.

    Example:
        >>> cf.Elementwise("x + sinf(a * x) * sinf(a * x) / a", a=np.ones((8, 1)))
        Elementwise('x + sinf(a * x) * sinf(a * x) / a', a=float64[8, 1])
    """

    expression: str
    operands: dict[str, Any]

    def __init__(self, expression: str, /, **operands: Any) -> None:
        check_expression(expression, list(operands))
        object.__setattr__(self, "expression", expression)
        object.__setattr__(self, "operands", operands)

    def __repr__(self) -> str:
        operands = "".join(f", {name}={_shown(value)}" for name, value in self.operands.items())
        return f"Elementwise({self.expression!r}{operands})"


@dataclass(frozen=True, eq=False)
class Traced:
    """What a Python function did with its argument. Calls make these, and recipes hold them."""

    code: tuple[tuple[Any, ...], ...]
    """A name from _problem/functions.py and its inputs. 0 is the argument, `i + 1` the result of
    line `i`, and `~i` operand `i`."""
    operands: Sequence[Any]


ShapeStep = MaxPool | AvgPool | Upsample | Reduce | Softmax | LayerNorm | RMSNorm
"""Those that change the shape or look along axes."""

Step = (
    str
    | LeakyReLU
    | Clamp
    | Add
    | Mul
    | BatchNorm
    | GroupNorm
    | InstanceNorm
    | ShapeStep
    | Elementwise
    | Traced
)
Steps = Step | Callable[[Any], Any] | Sequence[Step | Callable[[Any], Any]]
