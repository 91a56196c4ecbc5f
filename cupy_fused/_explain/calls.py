"""A public call, taken over after its checks."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import ndimage, signal
from .._call.checks import Checker
from .._call.entry import Diversion
from .._call.filters.entry import as_array
from .._call.signature import Signature
from .._runtime import Prepared


class Probe(Diversion):
    """Makes the call return itself, prepared."""

    def __init__(self, x: Any) -> None:
        self.x = x

    def take(self, check: Callable[[Checker], Prepared]) -> Any:
        signature = _Unwrapping(())
        prepared = check(Checker(signature, self.x))
        prepared.check_overlap(signature)
        return self.finish(prepared, signature)

    def finish(self, prepared: Prepared, signature: Signature) -> Any:
        return prepared


class Call(NamedTuple):
    operator: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def through(self, probe_of: Callable[[Any], Probe]) -> Any:
        """The data come first, except in `upfirdn`."""
        given = inspect.signature(self.operator).bind(*self.args, **self.kwargs)
        name = "x" if self.operator is signal.upfirdn else next(iter(given.arguments))
        x = given.arguments[name]
        is_filter = inspect.getmodule(self.operator) in (ndimage, signal)
        given.arguments[name] = probe_of(as_array(x) if is_filter else x)
        return self.operator(*given.args, **given.kwargs)


class _Unwrapping(Signature):
    """A block may pass its `x` on as an operand too."""

    def index_of(self, name: str, source: object) -> int:
        return super().index_of(name, source.x if isinstance(source, Probe) else source)
