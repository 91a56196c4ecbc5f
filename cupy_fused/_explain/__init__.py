"""A call's plan, to read, to edit and to run."""

import inspect
from collections.abc import Callable
from typing import Any

from .. import blocks, conv, ndimage, norm, pointwise, signal
from .._plan import H100, Card
from .._runtime.gpu import card_of, cupy, why_no_gpu
from .calls import Call, Probe
from .explanation import Explanation

_CARDS = {H100.name: H100}


def explain(
    operator: Callable[..., Any], x: Any, /, *args: Any, card: str | None = None, **kwargs: Any
) -> Explanation:
    """The plan of `operator(x, *args, **kwargs)`. Nothing is compiled, launched or written.

    Args:
        operator: A convolution, a norm, a filter, `apply` or a named block of this package.
        card: `"H100"`, which needs no GPU, or None for the card that the call would use.

    Returns:
        A value that prints as text, shows as a table in a notebook, and has `kernels`, `sources`,
        `estimate_ms`, `alternatives` and `run`. It keeps the arguments, for `run`.

    Example:
        >>> x, w = np.empty((8, 64, 56, 56), "float32"), np.empty((64, 64, 3, 3), "float32")
        >>> print(cf.explain(cf.conv2d, x, w, padding=1, post="relu", card="H100"))
        conv2d on H100: float32[8, 64, 56, 56] -> float32[8, 64, 56, 56], in float32
        ...
    """
    if inspect.getmodule(operator) not in (blocks, conv, ndimage, norm, pointwise, signal):
        given = getattr(operator, "__name__", type(operator).__name__)
        raise TypeError(
            "explain takes a convolution, norm or block of cupy_fused, or one of its filters, and "
            f"then its arguments, as in explain(cf.conv2d, x, w); got {given}"
        )
    if card is not None and not isinstance(card, str):
        raise TypeError(f"card must be None or one of {list(_CARDS)}, got {card!r}")
    if card is not None and card not in _CARDS:
        raise ValueError(f"card must be None or one of {list(_CARDS)}, got {card!r}")

    call = Call(operator, (x, *args), kwargs)
    prepared = call.through(Probe)
    target = _present_card(prepared.device) if card is None else _CARDS[card]
    return Explanation(call, prepared, target)


def _present_card(device: int | None) -> Card:
    if reason := why_no_gpu():
        raise RuntimeError(f'explain needs card="H100" or a GPU, but {reason}')
    return card_of(cupy.cuda.runtime.getDevice() if device is None else device)
