"""A call's plan, without running it."""

import inspect
from collections.abc import Callable
from typing import Any

from .. import blocks, conv, ndimage, norm, pointwise, signal
from .._call.checks import Checker
from .._call.entry import Diversion
from .._call.filters.entry import as_array
from .._call.signature import Signature
from .._plan import H100, Card, Plan, plan_for
from .._problem.operations import Convolution
from .._problem.problem import Problem
from .._runtime import Prepared
from .._runtime.gpu import card_of, cupy, why_no_gpu
from .explanation import Explanation
from .floor import floor_of
from .launches import Wording

_CARDS = {H100.name: H100}


def explain(
    operator: Callable[..., Any], x: Any, /, *args: Any, card: str | None = None, **kwargs: Any
) -> Explanation:
    """The plan of `operator(x, *args, **kwargs)`. Nothing is compiled, launched or written.

    Args:
        operator: A convolution, a norm, a filter, `apply` or a named block of this package.
        card: `"H100"`, which needs no GPU, or None for the card that the call would use.

    Returns:
        A value that prints as text, shows as a table in a notebook, and has the CUDA source of
        each kernel in `sources`.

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

    prepared = _probed(operator, x, *args, **kwargs)
    problem, layouts = prepared.problem, prepared.layouts
    assert isinstance(problem, Problem)
    target = _present_card(prepared.device) if card is None else _CARDS[card]
    first, result = layouts[0], layouts[problem.out]
    plan = Plan((), 0) if 0 in result.shape else plan_for(problem, layouts, target)
    precision = "".join(f", in {op.precision}" for op, _ in problem.nodes_of(Convolution))
    title = (
        f"{operator.__name__} on {target.name}: {first.dtype}{list(first.shape)} -> "
        f"{result.dtype}{list(result.shape)}{precision}"
    )
    floor = floor_of(prepared, problem, layouts)
    return Explanation(title, plan, Wording(prepared.scalars), floor)


def _probed(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Prepared:
    """The data come first, except in `upfirdn`."""
    given = inspect.signature(operator).bind(*args, **kwargs)
    name = "x" if operator is signal.upfirdn else next(iter(given.arguments))
    x = given.arguments[name]
    given.arguments[name] = Probe(
        as_array(x) if inspect.getmodule(operator) in (ndimage, signal) else x
    )
    return operator(*given.args, **given.kwargs)


class Probe(Diversion):
    def __init__(self, x: Any) -> None:
        self.x = x

    def take(self, check: Callable[[Checker], Prepared]) -> Prepared:
        signature = _Unwrapping(())
        prepared = check(Checker(signature, self.x))
        prepared.check_overlap(signature)
        return prepared


class _Unwrapping(Signature):
    """A block may pass its `x` on as an operand too."""

    def index_of(self, name: str, source: object) -> int:
        return super().index_of(name, source.x if isinstance(source, Probe) else source)


def _present_card(device: int | None) -> Card:
    if reason := why_no_gpu():
        raise RuntimeError(f'explain needs card="H100" or a GPU, but {reason}')
    return card_of(cupy.cuda.runtime.getDevice() if device is None else device)
