"""What a trace assumed about its modules, checked before every run.

Modules are named by their place in the tree, so a guard also serves a deep copy. The check is plain
Python that torch.compile can trace, and so becomes part of its guards.
"""

from typing import Any, NamedTuple

import torch

from .kinds import is_intercepted
from .purity import Binding


class Absent:
    """The value of an attribute that does not exist."""


class Place(NamedTuple):
    parent: int
    """Its index among the places, or -1 for the root."""
    name: str
    kind: Any
    intercepted: bool
    children: tuple[str, ...]
    same_as: int
    """The first place that holds the same module, or -1."""
    constants: tuple[tuple[str, Any], ...]
    objects: tuple[tuple[str, Any], ...]
    tensors: tuple[str, ...]


class Guard(NamedTuple):
    places: tuple[Place, ...]
    variables: tuple[Binding, ...] = ()

    def resolve(self, root: Any) -> list[Any] | None:
        """The module in each place, or None if an assumption no longer holds."""
        modules: list[Any] = []
        for place in self.places:
            parent, name, kind, intercepted, children, same_as, constants, objects, tensors = place
            module: Any = root if parent < 0 else modules[parent]._modules[name]
            modules.append(module)
            if type(module) is not kind:
                return None
            if module is None:
                continue
            if tuple(module._modules.keys()) != children:
                return None
            if parent >= 0 and is_intercepted(module) != intercepted:
                return None
            if same_as >= 0 and module is not modules[same_as]:
                return None
            for name, value in constants:
                if not _equal(getattr(module, name, Absent), value):
                    return None
            for name, value in objects:
                if getattr(module, name, Absent) is not value:
                    return None
            for name in tensors:
                if not isinstance(getattr(module, name, None), torch.Tensor):
                    return None
        if not torch.compiler.is_compiling():
            for namespace, name, value in self.variables:
                if not _equal(namespace.get(name, Absent), value):
                    return None
        return modules


def _equal(found: object, expected: object) -> bool:
    return type(found) is type(expected) and found == expected
