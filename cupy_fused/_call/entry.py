"""One public call. The next with the same signature skips its checks and its planning."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from .. import _runtime
from .._large import streaming
from .._runtime import Given, Prepared, adapters
from .._runtime.modules import until_reload
from .._runtime.rehearsal import present_rehearsal, rehearsals
from .checks import Checker
from .numbers import with_plain_numbers
from .rehearsing import enlist, enlist_batches
from .signature import Signature
from .tracing import with_traced_functions

Describe = Callable[..., Any]
"""Lists a call's operations, given a Checker and the arguments. Those start with pre and post.

It may return strides for a new result, in place of those that follow from `x`.
"""

_SIMPLIFIERS: tuple[Callable[[Any], Any], ...] = with_traced_functions, with_plain_numbers


class Diversion(ABC):
    """Given as `x`, takes a call over. It is no array, so such a call is never a known one."""

    x: Any
    """The array that it stands for."""
    computes = False
    """Whether the call's values matter, and not only its layouts."""

    @abstractmethod
    def take(self, check: Callable[[Checker], Prepared]) -> Any: ...


def call(describe: Describe, given: tuple[Any, ...]) -> Any:
    """`given` holds `x`, `out`, and the arguments of `describe`."""
    torch = sys.modules.get("torch")
    if torch is not None and is_traced(torch):
        return adapters.torch.traced(describe, given[0], given[1], given[2:])
    return compute(describe, given)


def is_traced(torch: Any) -> bool:
    """Whether PyTorch records operators. Of a plain call it would see only the empty result."""
    if torch.compiler.is_compiling():
        return True
    state = torch._C
    if state._is_tracing() or state._len_torch_dispatch_stack():
        return True
    modes = state._len_torch_function_stack()
    return modes > 0 and torch._ops._len_torch_dispatch_stack_pre_dispatch() > 0


def compute(describe: Describe, given: Sequence[Any]) -> Any:
    signature = Signature(given)
    known = known_as(signature, describe)
    if not known:
        x, out, *arguments = given
        # No call with functions or such numbers becomes a known one, since its key lacks them.
        for simplify in _SIMPLIFIERS:
            if (plain := simplify(arguments)) is not arguments:
                return compute(describe, (x, out, *plain))
        check = partial(_check, describe, out, arguments)
        if isinstance(x, Diversion):
            return x.take(check)
        lazy: Any = getattr(sys.modules.get("dask.array"), "Array", ())
        if isinstance(x, lazy):
            from .lazy import lazy_result

            return lazy_result(check, x, out)
        known.append(check(Checker(signature, x)))

    prepared = known[0]
    if rehearsals and (rehearsal := present_rehearsal()):
        enlist_batches(rehearsal, prepared, signature, partial(_check, describe), given)
        if not prepared.recorded:
            result = rehearsal.result_of(prepared)
            return given[1] if result is None else prepared.library.finish(given[0], result)
    if prepared.hazards:
        prepared.check_overlap(signature)
    if prepared.recorded:
        return prepared.library.record(prepared, signature, describe, given[2:])
    runner = prepared.runner
    result = runner(signature) if runner and not prepared.modified else run(prepared, signature)
    return given[1] if result is None else result


def run(prepared: Prepared, given: Given) -> Any:
    """Returns the new array that holds the result, if the call has one."""
    if rehearsals and (rehearsal := present_rehearsal()):
        enlist(rehearsal, prepared, given)
        return rehearsal.result_of(prepared)
    result = (_runtime if prepared.resident or prepared.planner else streaming).compute(
        prepared, given
    )
    for index, library in prepared.modified:
        library.mark_written(given.sources[index])
    return prepared.result and prepared.library.finish(given.sources[0], result)


def compute_gradients(kind: object, check: Callable[[Checker], Prepared], *given: Any) -> Any:
    """`given` starts with `x`. With `kind`, it holds all that `check` depends on."""
    signature = Signature(given)
    known = known_as(signature, kind)
    if not known:
        known.append(check(Checker(signature, given[0], merges_views=False)))
    return known[0].library.finish(given[0], _runtime.compute(known[0], signature))


def prepare(
    describe: Describe, signature: Signature, arguments: Sequence[Any], out: Any = None
) -> Prepared:
    """For a caller that keeps it. `x` is the signature's first array, and each has its own slot."""
    checker = Checker(signature, signature.sources[0], merges_views=False)
    return _check(describe, out, arguments, checker)


def _check(describe: Describe, out: Any, arguments: Sequence[Any], checker: Checker) -> Prepared:
    strides = describe(checker, *arguments)
    prepared = checker.finish(out)
    if strides is not None and prepared.result is not None:
        prepared.result = prepared.result._replace(strides=strides)
    return prepared


def known_as(signature: Signature, kind: object) -> list[Any]:
    """Where calls of this kind and signature keep what they have prepared."""
    if signature.library is None:
        return []
    return remembered((kind, signature.library.habits(), *signature.key))


@until_reload
@lru_cache(maxsize=1024)
def remembered(_key: object) -> list[Any]:
    """Empty until a call with this key has passed its checks."""
    return []
