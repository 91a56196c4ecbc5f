"""`upfirdn`, and `resample_poly`, which is the middle of one."""

from math import gcd
from typing import Any

from ..._problem import scalars
from ..._problem.filters import Resampling
from ..._problem.layout import Shape, is_integer_type, resized
from ...steps import Mul, Steps
from ..checks import Checker
from ..tracing import listed
from . import separable
from .lowering import add_weights, lower
from .results import promoted
from .settings import axis_index, fill_value

BACKGROUNDS = ("mean", "median", "minimum", "maximum")
"""The values of `padtype` that stand for a statistic of each line."""

_MODES = {
    "constant": "constant",
    "edge": "replicate",
    "wrap": "circular",
    "symmetric": "symmetric",
    "reflect": "reflect",
    "smooth": "smooth",
    "line": "line",
    "antisymmetric": "antisymmetric",
    "antireflect": "antireflect",
}

# The designed filter reaches this many periods of the lower rate to each side.
_PERIODS = 10


def upfirdn(checker: Checker, pre: Steps, post: Steps, _: None, h: Any, *settings: Any) -> Shape:
    up, down, axis, mode, cval = settings
    weights, x = add_weights(checker, "h", h), checker.x
    if len(weights.shape) != 1 or 0 in weights.shape:
        raise ValueError(f"h must be 1-D and not empty, got shape {weights.shape}")
    up, down, axis = _rate("up", up), _rate("down", down), axis_index(axis, len(x.shape))
    if not isinstance(mode, str):
        raise AttributeError(f"mode must be a string, got {mode!r}")
    if mode.lower() not in _MODES:
        raise ValueError(f"mode must be one of {list(_MODES)}, got {mode!r}")
    size = ((x.shape[axis] - 1) * up + weights.shape[0] - 1) // down + 1
    if size < 0 or (size and not x.shape[axis] and mode.lower() != "constant"):
        raise ValueError(f"x is empty along axis {axis}, so it cannot be extended")
    dtype = promoted(x.dtype, weights.dtype, "float32")
    op = Resampling(resized(x.shape, axis, size), axis, up, down, 0, _MODES[mode.lower()])
    return lower(checker, pre, post, op, dtype, _fill(op, cval, dtype), weights)


def polyphase(
    checker: Checker, pre: Steps, post: Steps, _: None, given: Any, *settings: Any
) -> Shape:
    """With a padtype in BACKGROUNDS, the caller takes that away and adds it again."""
    up, down, axis, window, padtype, cval = settings
    up, down = lowest_terms(up, down)
    if cval is not None and padtype != "constant":
        raise ValueError(f"cval has no effect unless padtype is 'constant', got {padtype!r}")
    if up == down:
        return separable.copy(checker, pre, post, None, None)
    x = checker.x
    axis = axis_index(axis, len(x.shape))
    if padtype not in (*_MODES, *BACKGROUNDS):
        raise ValueError(f"padtype must be one of {[*_MODES, *BACKGROUNDS]}, got {padtype!r}")

    weights, taps = None, None
    if given is None:
        taps = _designed(up, down, window)
        length, dtype = len(taps), "float64" if is_integer_type(x.dtype) else x.dtype
    else:
        weights = add_weights(checker, "window", given)
        if len(weights.shape) != 1 or 0 in weights.shape:
            raise ValueError(f"window must be 1-D and not empty, got shape {weights.shape}")
        length, dtype = weights.shape[0], weights.dtype
        post = (Mul(up), *listed(post)) if up > 1 else post
    averaged = padtype in ("mean", "median") and is_integer_type(x.dtype)
    dtype = promoted(x.dtype, dtype, "float64" if averaged else "float32")
    shape = resized(x.shape, axis, -(-x.shape[axis] * up // down))
    op = Resampling(shape, axis, up, down, (length - 1) // 2, _MODES.get(padtype, "constant"), taps)
    fill = _fill(op, 0.0 if cval is None else cval, dtype)
    return lower(checker, pre, post, op, dtype, fill, weights, taps or ())


def lowest_terms(up: Any, down: Any) -> tuple[int, int]:
    for name, value in ("up", up), ("down", down):
        if _rate(name, value) != value:
            raise ValueError(f"{name} must be an integer, got {value!r}")
    common = gcd(int(up), int(down))
    return int(up) // common, int(down) // common


def _rate(name: str, value: Any) -> int:
    try:
        rate = int(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise type(error)(f"{name} must be an integer, got {value!r}") from None
    return scalars.integer(name, rate, least=1)


def _designed(up: int, down: int, window: Any) -> tuple[float, ...]:
    from scipy.signal import firwin

    rate = max(up, down)
    window = tuple(window) if isinstance(window, list) else window
    return tuple((firwin(2 * _PERIODS * rate + 1, 1 / rate, window=window) * up).tolist())


def _fill(op: Resampling, cval: object, dtype: str) -> complex:
    fill = fill_value(cval, dtype)
    return fill if op.mode == "constant" else 0.0
