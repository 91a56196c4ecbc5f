"""Has Dynamo capture the forwards of fused modules, and says what happens where it cannot."""

import gc
import itertools
import logging
import threading
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import fx
from torch.utils.weak import WeakIdKeyDictionary

from .._record import Part, Summary, running
from . import private
from .operators import with_operators
from .program import Program

_LOG = logging.getLogger("cupy_fused")

# Captured, the first would have wrong second derivatives, and the others would keep their values.
_LEFT_TO_AUTOGRAD = {
    "autograd_function_apply": "it calls an autograd.Function",
    "tag_activation_checkpoint": "it has a checkpoint",
    "wrap_activation_checkpoint": "it has a checkpoint",
}

MOST_CAPTURES = 32
"""Of one function for one module. Five modes need up to four classes of shapes each."""

_numbers = itertools.count()

_given_up = WeakIdKeyDictionary()
"""For a function's code, and then for whether gradients are on, the summary that says why."""

never_captured: set[CodeType] = set()


class _Declined(Exception):
    """The frame is to run as it is written."""


class _Thread(threading.local):
    has_captured = False
    failures: list[tuple[CodeType, bool, Summary]] | None = None
    """Where fake tensors were refused in this call. If it raises too, its input was bad."""


_thread = _Thread()


def _compile(graph: fx.GraphModule, inputs: list[Any]) -> Program:
    for node in graph.graph.nodes:
        if reason := _LEFT_TO_AUTOGRAD.get(getattr(node.target, "__name__", "")):
            raise _Declined(reason)
    return Program(graph, inputs)


def _may_capture(code: CodeType) -> bool:
    if code in never_captured or _thread.failures:
        return False
    if summary := _given_up.get(code, {}).get(torch.is_grad_enabled()):
        _note(summary)
        return False
    if running.record is not None and not private.is_skipped(code):
        running.record.captures[code] += 1
        if running.record.captures[code] > MOST_CAPTURES:
            _note(_as_written(code.co_name, f"it has changed {MOST_CAPTURES} times"))
            return False
        _thread.has_captured = True
    return True


@lru_cache(maxsize=256)
def _as_written(function: str, reason: str) -> Summary:
    text = f"{function.partition('#')[0]} runs as written, since {reason}"
    _LOG.info(text)
    return Summary((Part("", text, False),))


def _failed(code: CodeType, error: BaseException) -> None:
    declined = isinstance(error, _Declined)
    reason = str(error) if declined else f"capturing it failed with {error!r:.200}"
    _LOG.debug("capturing %s failed", code.co_qualname, exc_info=True)
    summary = _as_written(code.co_name, reason)
    _note(summary)
    if not isinstance(error, private.TorchRuntimeError) or _thread.failures is None:
        _given_up.setdefault(code, {})[torch.is_grad_enabled()] = summary
    else:
        _thread.failures.append((code, torch.is_grad_enabled(), summary))


def _note(summary: Summary) -> None:
    if running.record is not None:
        running.record.note(summary)


_CAPTURER = private.Capturer(_compile, _may_capture, _failed)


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
        if _thread.failures is not None:
            return function(module, args, kwargs)
        _thread.failures, _thread.has_captured = [], False
        try:
            result = function(module, args, kwargs)
            for failed, recording, summary in _thread.failures:
                _given_up.setdefault(failed, {})[recording] = summary
            return result
        finally:
            _thread.failures = None
            if _thread.has_captured:
                gc.collect()  # Dynamo leaves cycles that hold the model and its arguments.

    return run


def rewrite_enclosing_graph() -> None:
    """Traced by an outer `torch.compile` or `torch.export`, whose graph then gets our operator."""
    private.comptime(_when_traced)


def _when_traced(context: Any) -> None:
    if not _CAPTURER.is_at_work():
        private.before_compiler(context, with_operators)
