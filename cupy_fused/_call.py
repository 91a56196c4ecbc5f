"""One public call. The next with the same signature skips its checks and its planning."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from . import _runtime
from ._checks import Checked, Checker
from ._signature import Signature


def call(describe: Callable[..., None], x: Any, out: Any, *arguments: Any) -> Any:
    """Computes the operations that `describe(checker, *arguments)` lists."""
    signature = Signature((x, out, *arguments))
    arrays = signature.arrays
    known = (
        remembered((describe, arrays[0].library.habits(), *signature.key))
        if signature.complete and arrays
        else []
    )
    if not known:
        checker = Checker(signature, x)
        describe(checker, *arguments)
        known.append(checker.finish(out))

    job, hazards, written = known[0]
    for hazard in hazards:
        hazard.check(arrays)
    result = _runtime.compute(job, arrays)
    for index in written:
        arrays[index].library.mark_written(arrays[index].source)
    return arrays[0].library.finish(arrays[0], result) if out is None else out


@lru_cache(maxsize=1024)
def remembered(_key: object) -> list[Checked]:
    """Empty until a call with this key has passed its checks."""
    return []
