"""The linear filters of `scipy.ndimage`, with SciPy's arguments and results.

Each also takes `pre` and `post`: pointwise steps for the input, and for the result before it is
converted to its type. The result belongs to the input's library.
"""

from collections.abc import Sequence
from typing import Any

from ._call.filters import separable, weighted
from ._call.filters.entry import as_weights, filtered
from .steps import Steps

__all__ = [
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "laplace",
    "prewitt",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
]

Ints = int | Sequence[int]
Floats = float | Sequence[float]
Modes = str | Sequence[str]


def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """Weighted sums of each element's neighbours. Complex weights are conjugated.

    Example:
        >>> cf.ndimage.correlate([1, 2, 3], [1, 10, 100], mode="constant")
        array([210, 321,  32])
    """
    given, settings = as_weights(weights, "weights"), (False, mode, cval, origin, axes)
    return filtered(weighted.over_axes, input, given, settings, pre, post, output, promotes=True)


def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """As `correlate`, with the weights reversed and not conjugated."""
    given, settings = as_weights(weights, "weights"), (True, mode, cval, origin, axes)
    return filtered(weighted.over_axes, input, given, settings, pre, post, output, promotes=True)


def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """As `correlate`, with 1-D weights along one axis."""
    given, settings = as_weights(weights, "weights"), (False, axis, mode, cval, origin)
    return filtered(weighted.along_axis, input, given, settings, pre, post, output, promotes=True)


def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """As `convolve`, with 1-D weights along one axis."""
    given, settings = as_weights(weights, "weights"), (True, axis, mode, cval, origin)
    return filtered(weighted.along_axis, input, given, settings, pre, post, output, promotes=True)


def gaussian_filter(
    input: Any,
    sigma: Floats,
    order: Ints = 0,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: Ints | None = None,
    axes: Ints | None = None,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """Smooths with a Gaussian, or with its derivative of some `order`.

    The filter ends at `radius`, which by default is `truncate` times `sigma`.

    Example:
        >>> cf.ndimage.gaussian_filter(np.array([0, 0, 100, 0, 0], "uint8"), 1)
        array([ 5, 24, 39, 24,  5], dtype=uint8)
    """
    settings = sigma, order, mode, cval, truncate, radius, axes
    return filtered(separable.gaussian, input, None, settings, pre, post, output)


def gaussian_filter1d(
    input: Any,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """As `gaussian_filter`, along one axis."""
    settings = sigma, axis, order, mode, cval, truncate, radius
    return filtered(separable.gaussian1d, input, None, settings, pre, post, output, promotes=True)


def gaussian_laplace(
    input: Any,
    sigma: Floats,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
    truncate: float = 4.0,
    radius: Ints | None = None,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """The sum of the Gaussian's second derivatives. Bright blobs are its minima."""
    settings = 2, sigma, mode, cval, truncate, radius, axes
    return filtered(separable.gaussian_derivatives, input, None, settings, pre, post, output)


def gaussian_gradient_magnitude(
    input: Any,
    sigma: Floats,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
    truncate: float = 4.0,
    radius: Ints | None = None,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """The length of the vector of the Gaussian's first derivatives."""
    settings = 1, sigma, mode, cval, truncate, radius, axes
    return filtered(separable.gaussian_derivatives, input, None, settings, pre, post, output)


def uniform_filter(
    input: Any,
    size: Ints = 3,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """The mean of a box around each element.

    Example:
        >>> cf.ndimage.uniform_filter([0.0, 3.0, 0.0, 0.0], 3, pre=np.square)
        array([3., 3., 3., 0.])
    """
    settings = size, mode, cval, origin, axes
    return filtered(separable.uniform, input, None, settings, pre, post, output, promotes=True)


def uniform_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """As `uniform_filter`, along one axis."""
    settings = size, axis, mode, cval, origin
    return filtered(separable.uniform1d, input, None, settings, pre, post, output, promotes=True)


def sobel(
    input: Any,
    axis: int = -1,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """Correlates with [-1, 0, 1] along `axis`, and with [1, 2, 1] along the others."""
    settings = 2.0, axis, mode, cval
    return filtered(separable.edges, input, None, settings, pre, post, output)


def prewitt(
    input: Any,
    axis: int = -1,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """Correlates with [-1, 0, 1] along `axis`, and with [1, 1, 1] along the others."""
    settings = 1.0, axis, mode, cval
    return filtered(separable.edges, input, None, settings, pre, post, output)


def laplace(
    input: Any,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
    pre: Steps = (),
    post: Steps = (),
) -> Any:
    """The sum of the second differences along the axes."""
    settings = mode, cval, axes
    return filtered(separable.laplace, input, None, settings, pre, post, output)
