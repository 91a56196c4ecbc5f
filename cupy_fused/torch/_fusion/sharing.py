"""Keeps the tensors of a given model and its fused copy the same, when one side replaces them.

Each has its own tables of parameters, since `prune` or `weight_norm` on one side would else take
the other's weight away. Training, plain loading and `.to()` change a parameter in place.
"""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

TABLES = ("_parameters", "_buffers")


class Sharing:
    def __init__(self, pairs: Iterable[tuple[nn.Module, nn.Module]] = ()) -> None:
        self._entries: list[tuple[dict[str, Any], dict[str, Any], str]] = []
        self._shared: list[int] = []
        """For each entry, the `id` of the tensor that both last held."""
        self._watchers = []
        for given, fused in pairs:
            for table in TABLES:
                theirs, ours = vars(given)[table], vars(fused)[table]
                if theirs is not ours:
                    self._entries += [(theirs, ours, name) for name in theirs]
                    self._shared += map(id, theirs.values())
            self._watchers.append(weakref.ref(given, _Ending(self, given)))

    def update(self) -> None:
        """An entry that one side has removed, or both have replaced, stays apart."""
        for theirs, ours, name in self._entries:
            if theirs.get(name) is not ours.get(name):
                return self._hand_over()
        return None

    def _hand_over(self) -> None:
        entries, shared = [], []
        for (theirs, ours, name), old in zip(self._entries, self._shared, strict=True):
            if name not in theirs or name not in ours:
                continue
            if id(theirs[name]) == old:
                theirs[name] = ours[name]
            elif id(ours[name]) == old:
                ours[name] = theirs[name]
            if theirs[name] is ours[name]:
                entries.append((theirs, ours, name))
                shared.append(id(ours[name]))
        self._entries, self._shared = entries, shared

    def end(self, tables: set[int]) -> None:
        """For the tables of a given module that is gone, by their `id`."""
        self.update()
        kept = [place for place, entry in enumerate(self._entries) if id(entry[0]) not in tables]
        self._entries = [self._entries[place] for place in kept]
        self._shared = [self._shared[place] for place in kept]


class _Ending:
    def __init__(self, sharing: Sharing, given: nn.Module) -> None:
        self._sharing = weakref.ref(sharing)
        self._tables = {id(vars(given)[table]) for table in TABLES}

    def __call__(self, _: object) -> None:
        if sharing := self._sharing():
            sharing.end(self._tables)
