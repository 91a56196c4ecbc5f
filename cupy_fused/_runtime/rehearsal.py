"""While a thread rehearses, its calls are checked and listed, and none of them runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

from .prepared import Prepared


@dataclass
class Rehearsal:
    batch_sizes: Sequence[int] | None = None
    """At which each call is listed, in place of its own."""
    blank: Callable[[Any], object] = id
    """Fills a new result, if something is going to read it."""
    calls: list[Prepared] = field(default_factory=list)

    def take(self, prepared: Prepared) -> Any:
        """In place of `compute`."""
        self.calls.append(prepared)
        return self.result_of(prepared)

    def result_of(self, prepared: Prepared) -> Any:
        result, _ = prepared.allocate()
        if result is not None:
            self.blank(result)
        return result


rehearsals: dict[int, Rehearsal] = {}
"""By thread. A warm call asks only whether there is any."""


def present_rehearsal() -> Rehearsal | None:
    return rehearsals.get(get_ident())


@contextmanager
def rehearsing(rehearsal: Rehearsal) -> Iterator[None]:
    rehearsals[get_ident()] = rehearsal
    try:
        yield
    finally:
        del rehearsals[get_ident()]
