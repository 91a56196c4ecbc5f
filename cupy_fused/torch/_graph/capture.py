"""Has Dynamo capture the forwards of fused modules, and says what happens where it cannot."""

import itertools
import logging
import threading
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from .._record import Part, Record, Summary, running
from . import layers, private
from .dynamo import Capturer
from .operators import with_operators
from .program import Program

_LOG = logging.getLogger("cupy_fused")

MOST_CAPTURES = 32
"""Of one function for one module. Five modes need up to four classes of shapes each."""

_numbers = itertools.count()

never_captured: set[CodeType] = set()


class _Policy(threading.local):
    """What happens in a call counts only if that returns. Otherwise its input may be to blame."""

    is_in_a_call = False

    def begin(self) -> None:
        self.is_in_a_call, self.has_bad_input = True, False
        self.captures: list[tuple[Record, CodeType]] = []
        self.failures: dict[tuple[Record, CodeType], Summary] = {}

    def commit(self) -> None:
        for record, code in self.captures:
            record.captures[code] += 1
        for (record, code), summary in self.failures.items():
            record.given_up[code] = summary
            record.note(summary)

    def end(self) -> None:
        self.is_in_a_call, self.captures, self.failures = False, [], {}

    def may_capture(self, code: CodeType) -> bool:
        record = running.record
        if record is None or code in never_captured or self.has_bad_input:
            return False
        if record.captures[code] + self.captures.count((record, code)) >= MOST_CAPTURES:
            record.given_up[code] = _as_written(code, f"it has changed {MOST_CAPTURES} times")
        if code in record.given_up:
            record.note(record.given_up[code])
            return False
        return (record, code) not in self.failures

    def captured(self, code: CodeType) -> None:
        self.captures.append((_present_record(), code))

    def failed(self, code: CodeType, error: BaseException, by_input: bool) -> None:
        _LOG.debug("capturing %s failed", code.co_qualname, exc_info=True)
        summary = _as_written(code, f"capturing it failed with {error!r:.200}")
        self.failures[_present_record(), code] = summary
        self.has_bad_input |= by_input

    def skipped(self, code: CodeType) -> bool:
        names = [name for name in code.co_names if name in layers.NAMES]
        if names:
            summary = _as_written(code, f"Dynamo skips it, with its {names[0]}")
            _present_record().given_up[code] = summary
            _present_record().note(summary)
        return bool(names)


def _present_record() -> Record:
    assert running.record is not None
    return running.record


def _as_written(code: CodeType, reason: str) -> Summary:
    return _left(f"{code.co_name.partition('#')[0]} runs as written, since {reason}")


@lru_cache(maxsize=256)
def _left(text: str) -> Summary:
    _LOG.info(text)
    return Summary((Part("", text, False),))


_POLICY = _Policy()
_CAPTURER = Capturer(Program, _POLICY)


def _forward(module: Any, args: Any, kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def capturing_forward() -> Callable[[Any, Any, Any], Any]:
    """A `_forward` for one module.

    Dynamo keeps graphs with the code, what has varied with its name, and the rest in its globals.
    """
    code = _forward.__code__.replace(co_name=f"forward#{next(_numbers)}")
    function = _CAPTURER.wrap(
        FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__})
    )

    def run(module: Any, args: Any, kwargs: Any) -> Any:
        if _POLICY.is_in_a_call:
            return function(module, args, kwargs)
        _POLICY.begin()
        try:
            result = function(module, args, kwargs)
            _POLICY.commit()
            return result
        finally:
            _POLICY.end()

    return run


def rewrite_enclosing_graph() -> None:
    """Traced by an outer `torch.compile` or `torch.export`, whose graph then gets our operator."""
    private.comptime(_when_traced)


def _when_traced(context: Any) -> None:
    if not _CAPTURER.is_at_work():
        private.before_compiler(context, with_operators)
