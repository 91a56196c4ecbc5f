"""Gradients of a convolution, as in `torch.nn.grad`, for arrays of any library."""

from collections.abc import Sequence
from typing import Any

from ._call.checks import Checker
from ._call.entry import call, compute_gradients
from ._call.numbers import with_plain_numbers
from ._problem.conv import Settings
from ._runtime import Prepared
from .conv import Padding, Sizes

__all__ = [
    "conv1d_input",
    "conv1d_weight",
    "conv2d_input",
    "conv2d_weight",
    "conv3d_input",
    "conv3d_weight",
]


def conv1d_input(
    input_size: Sequence[int],
    weight: Any,
    grad_output: Any,
    stride: Sizes = 1,
    padding: Padding | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    precision: str | None = None,
) -> Any:
    """As `conv2d_input`, for an `input_size` of `(batch, in_channels, length)`.

    Example:
        >>> w, dy = np.array([[[1.0, 10.0]]]), np.array([[1.0, 2.0, 3.0]])
        >>> cf.grad.conv1d_input((1, 3), w, dy, padding="same", padding_mode="circular")
        array([[31., 12., 23.]])
    """
    settings = stride, padding, dilation, groups, padding_mode
    return call(_adjoint, (grad_output, None, (), (), 1, weight, input_size, precision, *settings))


def conv2d_input(
    input_size: Sequence[int],
    weight: Any,
    grad_output: Any,
    stride: Sizes = 1,
    padding: Padding | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    precision: str | None = None,
) -> Any:
    """The gradient of `conv2d`'s input, given that of its result: the convolution's adjoint.

    Args:
        input_size: `(batch, in_channels, height, width)`, or the same without the batch.
        weight: As for `conv2d`. A complex one is conjugated.
        grad_output: Of the shape of the convolution's result.

    Returns:
        An array of `input_size`, of the library, type and layout of `grad_output`.

    Example:
        >>> w, dy = np.ones((4, 8, 3, 3)), np.ones((2, 4, 8, 8))
        >>> cf.grad.conv2d_input((2, 8, 16, 16), w, dy, 2, 1, padding_mode="reflect").shape
        (2, 8, 16, 16)
    """
    settings = stride, padding, dilation, groups, padding_mode
    return call(_adjoint, (grad_output, None, (), (), 2, weight, input_size, precision, *settings))


def conv3d_input(
    input_size: Sequence[int],
    weight: Any,
    grad_output: Any,
    stride: Sizes = 1,
    padding: Padding | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    precision: str | None = None,
) -> Any:
    """As `conv2d_input`, for an `input_size` of `(batch, in_channels, depth, height, width)`.

    Example:
        >>> w, dy = np.ones((4, 2, 3, 3, 3)), np.ones((1, 4, 6, 6, 6))
        >>> cf.grad.conv3d_input((1, 2, 8, 8, 8), w, dy).shape
        (1, 2, 8, 8, 8)
    """
    settings = stride, padding, dilation, groups, padding_mode
    return call(_adjoint, (grad_output, None, (), (), 3, weight, input_size, precision, *settings))


def conv1d_weight(
    input: Any,
    weight_size: Sequence[int],
    grad_output: Any,
    stride: Sizes = 1,
    padding: Padding | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    precision: str | None = None,
) -> Any:
    """As `conv2d_weight`, for `input` of shape `(batch, in_channels, length)`.

    Example:
        >>> cf.grad.conv1d_weight(np.array([[1.0, 2.0, 3.0]]), (1, 1, 2), np.ones((1, 2)))
        array([[[3., 5.]]])
    """
    settings = stride, padding, dilation, groups
    return _compute(input, 1, weight_size, grad_output, precision, *settings)


def conv2d_weight(
    input: Any,
    weight_size: Sequence[int],
    grad_output: Any,
    stride: Sizes = 1,
    padding: Padding | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    precision: str | None = None,
) -> Any:
    """The gradient of `conv2d`'s weight, given that of its result.

    Args:
        input: `(batch, in_channels, height, width)`, or the same without the batch.
        weight_size: `(out_channels, in_channels / groups, filter height, filter width)`.
        grad_output: Of the shape of the convolution's result.

    Returns:
        A contiguous array of `weight_size`, of the library and type of `input`.

    Example:
        >>> x, dy = np.ones((2, 8, 16, 16)), np.ones((2, 4, 16, 16))
        >>> cf.grad.conv2d_weight(x, (4, 8, 3, 3), dy, padding=1).shape
        (4, 8, 3, 3)
    """
    settings = stride, padding, dilation, groups
    return _compute(input, 2, weight_size, grad_output, precision, *settings)


def conv3d_weight(
    input: Any,
    weight_size: Sequence[int],
    grad_output: Any,
    stride: Sizes = 1,
    padding: Padding | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    precision: str | None = None,
) -> Any:
    """As `conv2d_weight`, for `input` of shape `(batch, in_channels, depth, height, width)`.

    Example:
        >>> x, dy = np.ones((1, 2, 8, 8, 8)), np.ones((1, 4, 6, 6, 6))
        >>> cf.grad.conv3d_weight(x, (4, 2, 3, 3, 3), dy).shape
        (4, 2, 3, 3, 3)
    """
    settings = stride, padding, dilation, groups
    return _compute(input, 3, weight_size, grad_output, precision, *settings)


def _adjoint(
    checker: Checker,
    _pre: object,
    _post: object,
    rank: int,
    weight: Any,
    size: Any,
    precision: str | None,
    *settings: Any,
) -> None:
    checker.adjoint(rank, size, weight, precision, Settings(*settings))


def _compute(
    x: Any, rank: int, size: Any, upstream: Any, precision: str | None, *settings: Any
) -> Any:
    size, *plain = with_plain_numbers((size, *settings))

    def check(checker: Checker) -> Prepared:
        checker.expect_convolution(rank)
        stride, padding, dilation, groups = plain
        return checker.finish_weight_gradient(
            size, upstream, precision, Settings(stride, padding, dilation, groups, "zeros")
        )

    return compute_gradients(_compute, check, x, rank, size, upstream, precision, *plain)
