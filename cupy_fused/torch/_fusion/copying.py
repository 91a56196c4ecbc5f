"""A second tree of modules around the same parameters and buffers."""

import functools
import types
import weakref
from collections import OrderedDict
from copy import copy as shallow_copy
from typing import Any

from torch import nn
from torch.nn.modules.module import _WrappedHook
from torch.utils.hooks import RemovableHandle

from .forwards import Forward

_OWN = tuple(name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set))
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)

# An object that is further than this from the modules, such as a trainer, is not theirs.
_MOST_OBJECTS_BETWEEN = 2


def is_sealed(module: nn.Module) -> bool:
    """Scripted, compiled and parallel modules keep state that a copy of their tree would miss."""
    scripted = any(kind.__name__ == "ScriptModule" for kind in type(module).__mro__)
    return scripted or isinstance(module, _WRAPPERS) or "_orig_mod" in module._modules


def copy_tree(model: nn.Module) -> list[tuple[Any, Any]]:
    """Each module that was copied, with its copy. `model` is the first."""
    copier = _Copier()
    copier.allocate(model)
    for original, copy in copier.pairs:
        copier.fill(original, copy)
    return copier.pairs


def _shared_tables(module: nn.Module) -> tuple[str, ...]:
    """`.to()` replaces a buffer's entry. But a hook's buffers, as in `prune`, go with the hook."""
    shares = module._buffers and not module._forward_pre_hooks
    return ("_buffers", "_non_persistent_buffers_set") if shares else ()


class _Copier:
    def __init__(self) -> None:
        self.pairs: list[tuple[nn.Module, nn.Module]] = []
        self.copies: dict[int, Any] = {}
        self.open: set[int] = set()
        self.objects_between = 0

    def allocate(self, module: nn.Module) -> None:
        if id(module) in self.copies or is_sealed(module):
            return
        copy = self.copies[id(module)] = object.__new__(type(module))
        self.pairs.append((module, copy))
        for name in _OWN:
            table = vars(module).get(name)
            if table is not None:
                self.copies[id(table)] = table if name in _shared_tables(module) else type(table)()
        for child in module.children():
            self.allocate(child)

    def fill(self, original: nn.Module, copy: nn.Module) -> None:
        for name, value in list(vars(original).items()):
            if isinstance(value, Forward) or name == "_compiled_call_impl":
                continue
            vars(copy)[name] = self.redirect(value)
            if name in _OWN and isinstance(value, set):
                vars(copy)[name].update(value)
            elif name in _OWN and name not in _shared_tables(original):
                vars(copy)[name].update({key: self.redirect(item) for key, item in value.items()})

    def redirect(self, value: Any) -> Any:
        """`value` itself, unless it refers to one of the modules: then a copy that refers to ours.

        A hook or a helper that kept the given model would follow its mode and write its attributes.
        """
        if id(value) in self.copies:
            return self.copies[id(value)]
        if id(value) in self.open:
            return value
        self.open.add(id(value))
        result = self._rebuild(value)
        self.open.remove(id(value))
        if result is not value and (isinstance(value, list | dict) or _is_helper(value)):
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
        if kind is weakref.ref and isinstance(target := self.copies.get(id(value())), nn.Module):
            return weakref.ref(target)
        return self._helper(value) if _is_helper(value) else value

    def _helper(self, helper: Any) -> Any:
        if self.objects_between == _MOST_OBJECTS_BETWEEN:
            return helper
        attributes = _attributes(helper)
        self.objects_between += 1
        values = self._changed(list(attributes.values()))
        self.objects_between -= 1
        if values is None:
            return helper
        copy = shallow_copy(helper)
        for name, value in zip(attributes, values, strict=True):
            object.__setattr__(copy, name, value)
        return copy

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


def _is_helper(value: Any) -> bool:
    """An object of the user's own, which is no more than its attributes."""
    kind = type(value)
    plain = kind is types.SimpleNamespace or kind.__new__ is object.__new__
    return plain and not isinstance(value, Forward | nn.Module) and "__del__" not in dir(kind)


def _attributes(helper: Any) -> dict[str, Any]:
    state = object.__getstate__(helper)
    named, slots = state if isinstance(state, tuple) else (state, None)
    return {**(named or {}), **(slots or {})}


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Not assigned yet.
        return None
