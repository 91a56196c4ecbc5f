"""A second tree of modules around the same parameters and buffers."""

import functools
import types
from collections import OrderedDict
from typing import Any

from torch import nn
from torch.nn.modules.module import _WrappedHook
from torch.utils.hooks import RemovableHandle

from .kinds import Forward, is_sealed

# The tables are shared, not only their tensors, because `.to()` replaces a buffer's table entry.
_SHARED = ("_parameters", "_buffers", "_non_persistent_buffers_set")
_OWN = tuple(name for name, value in vars(nn.Module()).items() if isinstance(value, dict))


def copy_tree(model: nn.Module) -> tuple[Any, list[nn.Module]]:
    """The copy of `model`, and every module that was copied."""
    copier = _Copier()
    copier.allocate(model)
    for original, copy in copier.pairs:
        copier.fill(original, copy)
    return copier.copies[id(model)], [copy for _, copy in copier.pairs]


class _Copier:
    def __init__(self) -> None:
        self.pairs: list[tuple[nn.Module, nn.Module]] = []
        self.copies: dict[int, Any] = {}
        self.open: set[int] = set()

    def allocate(self, module: nn.Module) -> None:
        if id(module) in self.copies or is_sealed(module):
            return
        copy = self.copies[id(module)] = object.__new__(type(module))
        self.pairs.append((module, copy))
        for name in _OWN:
            table = vars(module).get(name)
            if table is not None:
                self.copies[id(table)] = table if name in _SHARED else type(table)()
        for child in module.children():
            self.allocate(child)

    def fill(self, original: nn.Module, copy: nn.Module) -> None:
        for name, value in list(vars(original).items()):
            if isinstance(value, Forward) or name == "_compiled_call_impl":
                continue
            vars(copy)[name] = self.redirect(value)
            if name in _OWN and name not in _SHARED:
                vars(copy)[name].update({key: self.redirect(item) for key, item in value.items()})

    def redirect(self, value: Any) -> Any:
        """`value` itself, unless it refers to one of the modules: then a copy that refers to ours.

        A hook or a lambda that kept the given model would follow its mode and write its attributes.
        """
        if id(value) in self.copies:
            return self.copies[id(value)]
        if id(value) in self.open:
            return value
        self.open.add(id(value))
        result = self._rebuild(value)
        self.open.remove(id(value))
        if result is not value and isinstance(value, list | dict):
            self.copies[id(value)] = result
        return result

    def _rebuild(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple, set):
            items = self._changed(list(value))
            return value if items is None else kind(items)
        if kind in (dict, OrderedDict):
            items = self._changed(list(value.items()))
            return value if items is None else kind(items)
        if kind is types.MethodType:
            parts = self._changed([value.__func__, value.__self__])
            return value if parts is None else types.MethodType(*parts)
        if kind is functools.partial:
            parts = self._changed([value.func, value.args, value.keywords])
            return value if parts is None else functools.partial(parts[0], *parts[1], **parts[2])
        if kind is types.FunctionType:
            return self._function(value)
        if kind in (RemovableHandle, _WrappedHook):
            state = self._rebuild(value.__getstate__())
            copy = object.__new__(kind)
            copy.__setstate__(state)
            return copy
        return value

    def _function(self, function: Any) -> Any:
        cells = function.__closure__ or ()
        contents = [_contents(cell) for cell in cells]
        parts = self._changed([function.__defaults__, *contents])
        if parts is None:
            return function
        defaults, *redirected = parts
        closure = tuple(
            cell if new is old else types.CellType(new)
            for cell, old, new in zip(cells, contents, redirected, strict=True)
        )
        copy = types.FunctionType(function.__code__, function.__globals__, None, defaults, closure)
        copy.__kwdefaults__ = function.__kwdefaults__
        vars(copy).update(vars(function))
        return copy

    def _changed(self, items: list[Any]) -> list[Any] | None:
        redirected = [self.redirect(item) for item in items]
        same = all(new is old for new, old in zip(redirected, items, strict=True))
        return None if same else redirected


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Not assigned yet.
        return None
