"""Watches a forward while it is traced, and stops it before it does what a graph cannot hold.

On its own, torch.fx silently drops `with torch.no_grad()`, the backward of an autograd function and
writes to Python objects, and silently fixes a random draw or the answer of `isinstance`.
"""

import dis
import enum
import functools
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

_SCALARS = (type(None), bool, int, float, str, torch.dtype, torch.device, enum.Enum, np.number)
_ROUTINES = (types.FunctionType, type, functools.partial, np.ufunc)

# Code that only hands its arguments to the tracer, or whose effect does not reach the result.
_TRUSTED_MODULES = (__package__, "torch.fx.proxy", "torch.nn.functional", "torch.functional")
_TRUSTED_FUNCTIONS = {
    ("torch", "_assert"),
    ("torch._jit_internal", "fn"),
    ("torch._jit_internal", "is_scripting"),
    ("torch.jit._trace", "is_tracing"),
    ("torch.nn.modules.module", "__getattr__"),
    ("torchvision.utils", "_log_api_usage_once"),
}
_QUESTIONS = (isinstance, hasattr, getattr)
_PURE_BUILTINS = (abs, all, any, divmod, issubclass, iter, len, max, min, next, round, sorted, sum)
_PURE_MODULES = ("math", "_operator", "_functools")
_STATELESS_PACKAGES = ("torch", "math", "operator", "itertools", "builtins", "collections")
_CONTAINERS = (list, tuple, dict, set, str)

_REFUSED_INSTRUCTIONS = {
    "PUSH_EXC_INFO": "has a `with` or `try` block",
    "STORE_ATTR": "sets an attribute",
    "DELETE_ATTR": "deletes an attribute",
    "STORE_GLOBAL": "sets a global variable",
    "MATCH_CLASS": "matches on a type",
    "MATCH_SEQUENCE": "matches on a type",
    "MATCH_MAPPING": "matches on a type",
}
# These reach types, randomness or the environment by calls that a profile function is not shown.
_REFUSED_NAMES = {"type", "random", "environ", "backends"}

# A namespace, a name in it, and the constant that was there.
Binding = tuple[Mapping[str, Any], str, object]


class Untraceable(Exception):
    """Says why, as a clause for the report."""


def is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return isinstance(value, _SCALARS)


def is_routine(value: object) -> bool:
    """Callable, and watched when it is called."""
    return isinstance(value, (*_ROUTINES, types.BuiltinFunctionType)) and isinstance(
        getattr(value, "__self__", None), types.ModuleType | None
    )


class Watch:
    """A profile function. It must have a thread to itself."""

    def __init__(self, count_nodes: Callable[[], int]) -> None:
        self.trusted: types.FrameType | None = None
        """The frame through which the model's code has entered trusted code."""
        self.question: object = None
        """The built-in, such as `isinstance`, that the model's code is calling."""
        self.tests_for_none = False
        self.variables: dict[tuple[int, str], Binding] = {}
        self._count_nodes = count_nodes
        self._nodes_before: int | None = None
        self._inner_code: set[types.CodeType] = set()

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the model's code."""
        trusted, self.trusted = self.trusted, None
        sys.setprofile(self._observe)
        try:
            result = function(*args, **kwargs)
            if sys.getprofile() is None:
                raise Untraceable("it runs a finalizer")  # Which swallowed the refusal.
            return result
        finally:
            self.trusted, self.question, self._nodes_before = trusted, None, None
            # Python removes a profile function that raises.
            sys.setprofile(self._observe if trusted else None)

    def _observe(self, frame: types.FrameType, event: str, callee: Any) -> None:
        if self.trusted is not None:
            if event == "return" and frame is self.trusted:
                self.trusted = None
        elif _is_trusted(frame):
            if event == "call":
                self.trusted = frame
        elif event == "call":
            self._enter(frame)
        elif event == "c_call":
            self._call_builtin(frame, callee)
        elif event == "c_return":
            before, self.question, self._nodes_before = self._nodes_before, None, None
            if before == self._count_nodes():
                raise _refusal(frame, f"calls {callee.__name__}")

    def _enter(self, frame: types.FrameType) -> None:
        code = frame.f_code
        reading = _read(code)
        if reading.refusal:
            raise _refusal(frame, reading.refusal)
        self.tests_for_none |= reading.tests_for_none
        for name in reading.globals & frame.f_globals.keys():
            self._use(frame, name, frame.f_globals[name], frame.f_globals)
        if code not in self._inner_code:
            for name in code.co_freevars:
                self._use(frame, name, frame.f_locals.get(name), None)
        self._inner_code.update(c for c in code.co_consts if isinstance(c, types.CodeType))

    def _use(
        self, frame: types.FrameType, name: str, value: object, home: Mapping[str, Any] | None
    ) -> None:
        """The code may read a variable that is not its own."""
        if is_constant(value):
            if home is not None:
                self.variables[id(home), name] = home, name, value
        elif isinstance(value, types.ModuleType | type):
            if _package_of(value) in _STATELESS_PACKAGES:
                return
            members = vars(value)
            for member in members.keys() & _read(frame.f_code).members.get(name, ()):
                found = getattr(value, member)
                if found is not value and not isinstance(found, types.MethodType | property):
                    self._use(frame, member, found, members)
        elif not is_routine(value) and not isinstance(value, torch.nn.Module):
            raise _refusal(frame, f"uses `{name}`, which may change between calls")

    def _call_builtin(self, frame: types.FrameType, callee: Any) -> None:
        module = callee.__module__ or ""
        if callee in _QUESTIONS:
            self.question = callee
        elif module.partition(".")[0] == "torch":
            # An operation adds a node. Anything else, such as `is_grad_enabled`, reads a state.
            self._nodes_before = self._count_nodes()
        elif not (
            callee in _PURE_BUILTINS
            or module in _PURE_MODULES
            or isinstance(callee.__self__, _CONTAINERS)
            or callee.__self__ is tuple
        ):
            raise _refusal(frame, f"calls {callee.__name__}")


def _package_of(value: types.ModuleType | type) -> str:
    name = value.__module__ if isinstance(value, type) else value.__name__
    return name.partition(".")[0]


def _is_trusted(frame: types.FrameType) -> bool:
    module = frame.f_globals.get("__name__") or ""
    function = module, frame.f_code.co_name
    return module.startswith(_TRUSTED_MODULES) or function in _TRUSTED_FUNCTIONS


def _refusal(frame: types.FrameType, clause: str) -> Untraceable:
    return Untraceable(f"{frame.f_code.co_qualname} {clause}")


class _Reading(NamedTuple):
    refusal: str | None
    globals: frozenset[str]
    members: dict[str, set[str]]
    """The attributes that are read of each name."""
    tests_for_none: bool
    """Of something other than an attribute of `self`, so perhaps of a traced value."""


@functools.lru_cache(maxsize=1024)
def _read(code: types.CodeType) -> _Reading:
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    refusals = [f"uses `{name}`" for name in _REFUSED_NAMES.intersection(code.co_names)]
    members: dict[str, set[str]] = {}
    tests_for_none = False
    for index, instruction in enumerate(instructions):
        name = instruction.opname
        if name in _REFUSED_INSTRUCTIONS:
            refusals.append(_REFUSED_INSTRUCTIONS[name])
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            members.setdefault(str(instructions[index - 1].argval), set()).add(instruction.argval)
        elif name == "STORE_DEREF" and instruction.argval in code.co_freevars:
            refusals.append("sets a nonlocal variable")
        elif name == "IS_OP" and instructions[index - 1].opname != "LOAD_CONST":
            refusals.append("compares with `is`")
        elif name == "IS_OP":
            tests_for_none |= not _loads_from_self(instructions[: index - 1])
        elif name.endswith("_NONE"):
            tests_for_none |= not _loads_from_self(instructions[:index])
    names = frozenset(i.argval for i in instructions if i.opname == "LOAD_GLOBAL")
    return _Reading(min(refusals, default=None), names, members, tests_for_none)


def _loads_from_self(instructions: list[dis.Instruction]) -> bool:
    source = next(i for i in reversed(instructions) if i.opname != "LOAD_ATTR")
    return source.argval == "self"
