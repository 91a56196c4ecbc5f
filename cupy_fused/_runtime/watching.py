"""Lets a timer see calls and launches, those of autograd's threads too.

A launch asks only whether `watchers` is empty.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple


class Started(NamedTuple):
    name: str
    grid: tuple[int, ...] = ()
    block: tuple[int, ...] = ()
    shared_bytes: int = 0


class Watcher(ABC):
    @abstractmethod
    def around(self, started: Started, stream: int) -> AbstractContextManager[None]:
        """The launch is queued within. The stream may be gone afterwards."""

    def called(self, prepared: Any, plan: Any) -> None:
        return None


watchers: list[Watcher] = []


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    watchers.append(watcher)
    try:
        yield
    finally:
        watchers.remove(watcher)


def observed(start: Callable[..., Any], started: Started, stream: int) -> Callable[..., Any]:
    """`start`, in sight of the watchers. The latest to come is the first to act."""

    def start_in_sight(*arguments: Any) -> Any:
        with ExitStack() as stack:
            for watcher in watchers[::-1]:
                stack.enter_context(watcher.around(started, stream))
            return start(*arguments)

    return start_in_sight


def tell_call(prepared: Any, plan: Any) -> None:
    for watcher in tuple(watchers):
        watcher.called(prepared, plan)
