"""Records a forward, and the forwards that it calls, as one torch.fx graph.

A module is a `call_module` node whose target is its path. Its tensors are `get_attr` nodes, read
anew in each run. Its other attributes are fixed in the graph, and remembered for the guard.
"""

import gc
import inspect
import operator
import sys
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from .guard import Absent
from .kinds import Forward, is_intercepted, is_layer, why_closed
from .purity import Binding, Untraceable, Watch, is_constant, is_routine

# Looked into, so that a module and its function are the same node, and `Identity` is none.
_TRANSPARENT = ("activation", "container", "dropout")
_AUGMENTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_LITERALS = (type(None), bool, int, float, str, type(...), torch.dtype, torch.device)

_patching = threading.Lock()


class Variable(NamedTuple):
    """An argument of which only the type is fixed."""

    kind: type


class Trace(NamedTuple):
    graph: fx.Graph
    refusal: str | None
    modules: dict[str, nn.Module]
    """By path. A shared module is there under its first path."""
    closed: dict[str, str]
    """Why each module that is called without being looked into was not."""
    attributes: dict[str, dict[str, Any]]
    """What was read of each module. A tensor is there as the class `Tensor`."""
    variables: tuple[Binding, ...]


def trace(root: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
    """Each `Variable` among the arguments becomes an input of the graph."""
    tracer = _Tracer(root)
    # A new thread has none of the caller's profiler, torch modes and compiler.
    with _patching, _no_collection(), _patched_modules(tracer), ThreadPoolExecutor(1) as thread:
        refusal = thread.submit(tracer.trace_root, args, kwargs).result()
    variables = tuple(tracer.watch.variables.values())
    return Trace(tracer.graph, refusal, tracer.modules, tracer.closed, tracer.attributes, variables)


def augmented(target: Any, value: Any, operation: str) -> Any:
    """`target += value` and its like, which torch.fx would record as `target + value`."""
    return getattr(operator, f"i{operation}")(target, value)


class _Value(fx.Proxy):
    """Refuses the questions that a `Proxy` answers for itself instead of for its value."""

    tracer: "_Tracer"

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        if self.tracer.watch.question is not isinstance:
            return _Value
        if "kind" not in self.node.meta:
            raise Untraceable("it asks for the type of a computed value")
        return self.node.meta["kind"]

    def __getattr__(self, name: str) -> Any:
        if self.tracer.watch.question in (hasattr, getattr) or name.startswith("grad"):
            raise Untraceable(f"it looks for `{name}` on a computed value")
        if name.startswith("__"):
            raise AttributeError(name)
        if inspect.isdatadescriptor(getattr(Tensor, name, None)):
            return self.tracer.create_proxy("call_function", getattr, (self, name), {})
        return _Attribute(self, name)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, key, value), {})

    def __rpow__(self, base: Any) -> fx.Proxy:
        # Generated code would read `-2 ** x`.
        return self.tracer.create_proxy("call_function", pow, (base, self), {})

    def __hash__(self) -> int:
        raise Untraceable("it uses a computed value as a key")

    def __str__(self) -> str:
        raise Untraceable("it turns a computed value into text")


class _Attribute(fx.proxy.Attribute, _Value):  # type: ignore[misc]
    pass


def _record_augmented(operation: str) -> Callable[[_Value, Any], fx.Proxy]:
    return lambda self, value: self.tracer.create_proxy(
        "call_function", augmented, (self, value), {"operation": operation}
    )


for _operation in _AUGMENTED:
    setattr(_Value, f"__i{_operation}__", _record_augmented(_operation))


class _OnlyTracedValues(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found: list[Any] = []
        fx.node.map_aggregate((args, kwargs), found.append)
        if not any(isinstance(value, fx.Proxy) for value in found):
            raise Untraceable(f"it calls {func.__name__} on nothing that is traced")
        return func(*args, **(kwargs or {}))


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, root: nn.Module) -> None:
        super().__init__(fx.Graph())
        self.root = root
        self.modules = dict(root.named_modules())
        self.paths = {id(module): path for path, module in self.modules.items()}
        self.closed: dict[str, str] = {}
        self.attributes: dict[str, dict[str, Any]] = defaultdict(dict)
        self.watch = Watch(lambda: len(self.graph.nodes))
        self.lent: list[tuple[str, list[Any], list[Any]]] = []

    def trace_root(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        try:
            with _OnlyTracedValues():
                inputs = tuple(map(self._input, args))
                named = {name: self._input(value) for name, value in kwargs.items()}
                self.graph.output(self.create_arg(self._look_into(self.root, inputs, named)))
        except Exception as error:
            return _reason(error)
        return None

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Value(node, self)

    def to_bool(self, obj: fx.Proxy) -> bool:
        raise Untraceable("its control flow depends on a computed value")

    def iter(self, obj: fx.Proxy) -> Iterator[Any]:
        raise Untraceable("it loops over a computed value")

    def create_arg(self, a: Any) -> Any:
        kind = type(a)
        if isinstance(a, np.number):
            return a.item()
        if kind is OrderedDict:
            return self.create_proxy("call_function", OrderedDict, (list(a.items()),), {}).node
        if isinstance(a, tuple) and hasattr(a, "_fields"):
            return self.create_proxy("call_function", kind, tuple(a), {}).node
        if isinstance(a, fx.Proxy) or kind in (tuple, list, dict, slice, *_LITERALS):
            return super().create_arg(a)
        if kind in (torch.memory_format, torch.layout):
            return a
        raise Untraceable(f"it passes on a {kind.__name__} that is not traced")

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        path = self._path(module)
        if type(module).__call__ is not nn.Module.__call__:
            raise Untraceable(f"{type(module).__name__} has its own __call__")
        reason = why_closed(module)
        if reason is None and (is_layer(module) or _is_primitive(module)):
            if hasattr(module, "inplace"):
                self.read(module, "inplace")
            value = self.create_proxy("call_module", path, args, kwargs)
            if is_layer(module):
                value.node.meta["kind"] = Tensor
            return value

        given: list[Any] = []
        fx.node.map_aggregate((args, kwargs), given.append)
        for value in given:
            if isinstance(value, fx.Proxy):
                _ = value.node  # An attribute makes its node when first asked.
        if reason is None:
            count, closed, lent = len(self.graph.nodes), dict(self.closed), len(self.lent)
            try:
                return self._look_into(module, args, kwargs)
            except Exception as error:
                reason = _reason(error)
            for node in reversed(list(self.graph.nodes)[count:]):
                self.graph.erase_node(node)
            self.closed, self.lent = closed, self.lent[:lent]
        if _holds_mutable((*args, *kwargs.values())):
            raise Untraceable(f"it passes a list or dict to `{path}`, which may change it")
        self.closed[path] = reason
        return self.create_proxy("call_module", path, args, kwargs)

    def read(self, module: nn.Module, name: str) -> Any:
        if name in ("__class__", "_modules"):
            return object.__getattribute__(module, name)
        path = self._path(module)
        if type(module).__getattr__ is not nn.Module.__getattr__:
            raise Untraceable(f"{type(module).__name__} has its own __getattr__")
        static = inspect.getattr_static(module, name, Absent)
        if isinstance(static, Forward):
            return type(module).forward.__get__(module)
        if name not in vars(module) and hasattr(type(static), "__get__"):
            if not isinstance(static, property | staticmethod | classmethod) and not is_routine(
                static
            ):
                raise Untraceable(f"it reads `{name}`, which may change between calls")
            return self.watch.run(object.__getattribute__, module, name)

        value = getattr(module, name, Absent)
        if module._modules.get(name) is not None:
            return value
        if isinstance(value, Tensor):
            self.attributes[path][name] = Tensor
            tensor = self.create_proxy("get_attr", f"{path}.{name}".lstrip("."), (), {})
            tensor.node.meta["kind"] = Tensor
            return tensor
        self._check_not_rewritten(module, name)
        if type(value) is list and is_constant(tuple(value)):
            self.attributes[path][name] = list(value)
            self.lent.append((name, list(value), value))
            return self.lent[-1][1]
        if not is_constant(value) and not is_routine(value):
            raise Untraceable(f"it reads `{name}`, which may change between calls")
        self.attributes[path][name] = value
        if value is Absent:
            raise AttributeError(name)
        return value

    def _look_into(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, self.watch.tests_for_none = self.watch.tests_for_none, False
        try:
            result = self.watch.run(type(module).forward, module, *args, **kwargs)
            if self.watch.tests_for_none and self.closed:
                raise Untraceable("it tests for None, which a part that is not traced may return")
        finally:
            self.watch.tests_for_none = outer
        for name, copy, original in self.lent:
            if len(copy) != len(original) or not all(map(operator.is_, copy, original)):
                raise Untraceable(f"it changes the list `{name}`")
        return result

    def _check_not_rewritten(self, module: nn.Module, name: str) -> None:
        """The guard checks a value before the run, but code that is not traced runs in between."""
        for path in self.closed:
            inner = list(self.modules[path].modules())
            hooked = any(map(is_intercepted, inner)) and not _is_pytorchs(module)
            if (hooked and name != "training") or any(each is module for each in inner):
                raise Untraceable(f"it reads `{name}`, which calling `{path}` may have changed")

    def _input(self, argument: Any) -> Any:
        if not isinstance(argument, Variable):
            return argument
        value = self.create_proxy("placeholder", f"input_{len(self.graph.nodes)}", (), {})
        value.node.meta["kind"] = argument.kind
        return value

    def _path(self, module: nn.Module) -> str:
        if id(module) not in self.paths:
            raise Untraceable(f"it uses a {type(module).__name__} that is not a submodule")
        return self.paths[id(module)]


@contextmanager
def _no_collection() -> Iterator[None]:
    """The finalizers of unrelated objects would be taken for the model's code."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def _patched_modules(tracer: _Tracer) -> Iterator[None]:
    """Only the model's code, on the tracing thread, meets the tracer."""
    plain_call = nn.Module.__call__

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if tracer.watch.trusted is sys._getframe():
            return tracer.call(module, args, kwargs)
        return plain_call(module, *args, **kwargs)

    def read(module: nn.Module, name: str) -> Any:
        if tracer.watch.trusted is sys._getframe():
            return tracer.read(module, name)
        return object.__getattribute__(module, name)

    base: Any = nn.Module
    base.__call__, base.__getattribute__ = call, read
    try:
        yield
    finally:
        base.__call__ = plain_call
        del base.__getattribute__


def _is_pytorchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.modules.")


def _is_primitive(module: nn.Module) -> bool:
    """One of PyTorch's own operations, such as pooling, which stays one node."""
    family = type(module).__module__.rpartition(".")[2]
    transparent = family in _TRANSPARENT or type(module) is nn.Identity
    return _is_pytorchs(module) and not transparent and not module._modules


def _holds_mutable(values: tuple[Any, ...]) -> bool:
    return any(
        isinstance(value, list | dict) or (isinstance(value, tuple) and _holds_mutable(value))
        for value in values
    )


def _reason(error: Exception) -> str:
    if isinstance(error, Untraceable):
        return str(error)
    first_line = str(error).partition("\n")[0]
    return f"tracing it raised {type(error).__name__}: {first_line}"
