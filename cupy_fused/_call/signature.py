"""All that a call's checks and plan depend on, as one hashable value."""

import numbers
from collections.abc import Iterable
from typing import Any, get_args

from .._runtime import Given, library_of, view_of
from .._runtime.arrays import Library
from ..steps import Step, Traced

_STEP_TYPES = frozenset(get_args(Step)) - {str}
_OWN_KEYS = frozenset((int, str, type(None)))

# A list may hold itself.
_MOST_VALUES = 10_000


class Signature(Given):
    """Reads each array once. Addresses count only by alignment, and by being equal.

    With `every_use`, an array that comes twice gets two indices.
    """

    __slots__ = ("indices", "key", "library")

    def __init__(self, arguments: Iterable[object], every_use: bool = False) -> None:
        key: list[Any] = [*arguments]
        indices: dict[int, int] = {}
        sources: list[Any] = []
        pointers: list[int] = []
        arrays: list[Any] = []
        self.key = key
        """Whatever is not its own key gives way to a tuple, and its parts go to the end."""
        self.indices = indices
        """By the array's `id`."""
        self.library: Library | None = None
        """Of the first array. None also if the key leaves out something unusual or wrong."""
        self.sources, self.pointers, self.arrays = sources, pointers, arrays

        # One loop without recursion, since this is a quarter of a warm call.
        place = -1
        first: Library | None = None
        try:
            for value in key:
                place += 1
                kind: type = type(value)
                if kind in _OWN_KEYS:
                    continue
                if kind is tuple:
                    if value and not _OWN_KEYS.issuperset(map(type, value)):
                        key[place] = tuple, len(value)
                        key += value
                elif (library := library_of(kind)) is None:
                    key[place], parts = _split(value)
                    key += parts
                    if len(key) > _MOST_VALUES:
                        raise OverflowError
                elif (identity := id(value)) in indices and not every_use:
                    key[place] = Given, indices[identity]
                else:
                    key[place], pointer, array = library.read(value)
                    first = first or library
                    indices[identity] = len(sources)
                    sources.append(value)
                    pointers.append(pointer)
                    arrays.append(array)
        except (TypeError, ValueError, OverflowError):
            return  # The checks will meet the same argument, and know its name.
        if len({*pointers}) < len(pointers):
            key.append((Signature, *map(pointers.index, pointers)))
        self.library = first

    def index_of(self, name: str, source: object) -> int:
        """Refuses what is no usable array. From now on it is among `arrays`."""
        index = self.indices.get(id(source))
        if index is None:
            array = view_of(name, source)
            index = self.indices[id(source)] = len(self.arrays)
            self.add(source, array.pointer, array)
        self.array(index, name)
        return index


def _split(value: Any) -> tuple[object, Iterable[object]]:
    """Its key, which starts with its type so that no two calls read alike, and its parts."""
    kind = type(value)
    if kind is Traced:
        return (kind, value.code, len(value.operands)), value.operands
    if kind in _STEP_TYPES:
        parts = vars(value).values()
        return (kind, len(parts)), parts
    if kind is bool:
        return (bool, value), ()
    if isinstance(value, float):
        return (float, value.hex()), ()  # Unlike floats, this tells 0.0 from -0.0.
    if isinstance(value, (tuple, list)):
        return (tuple, len(value)), value
    if kind is dict:
        return (dict, len(value)), value.items()
    if isinstance(value, numbers.Real):
        return (kind, repr(value), float(value)), ()
    if isinstance(value, numbers.Complex):
        return (kind, repr(value), complex(value)), ()
    raise TypeError(f"a {kind.__name__} has no key")
