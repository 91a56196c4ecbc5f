"""A kernel's arguments by name: where each is packed, and C++ that checks this against `Args`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from .._problem.layout import ITEM_SIZES
from . import sources


class Address(NamedTuple):
    slot: int
    offset: int = 0

    def resolve(self, pointers: Sequence[int]) -> int:
        return pointers[self.slot] + self.offset


class Scalar(NamedTuple):
    slot: int


class Walk(NamedTuple):
    """Along one axis of pixels: from `before`, in steps, to `after` past the last one."""

    before: int
    after: int
    step: int


class TensorMap(NamedTuple):
    """An array for the tensor copy engine. Axes are listed from the fastest, which is the channels.

    A copy takes `rows` runs of `channels`: pixels by `walks`, or without those along the last axis.
    """

    address: Address | None = None
    """None for a map that the kernel does not use."""
    dtype: str = ""
    """A "tf32" is a float32 that is rounded on its way."""
    sizes: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    """In bytes, from the second axis."""
    channels: int = 0
    rows: int = 0
    walks: tuple[Walk, ...] = ()

    @property
    def row_bytes(self) -> int:
        return self.channels * ITEM_SIZES.get(self.dtype, 4)

    @property
    def spanned_bytes(self) -> int:
        steps = zip(self.sizes[1:], self.strides, strict=True)
        row = self.sizes[0] * self.row_bytes // self.channels
        return row + sum((size - 1) * stride for size, stride in steps)


MAP_BYTES, MAP_ALIGNMENT = 128, 64

Leaf = int | Address | None | Scalar | float | TensorMap
"""An integer; a pointer, which None leaves null; a `Real`, of the call or fixed; or a map."""

Arguments = dict[str, Any]
"""A struct of cuda_src/, by its fields' names and in their order: leaves, structs and lists."""


class Struct(Arguments):
    """Arguments of a type that many fields have. Their check is printed under its name."""

    def __init__(self, name: str, /, **fields: Any) -> None:
        super().__init__(fields)
        self.name = name


def leaves(value: Any) -> Iterator[Leaf]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from leaves(each)
    else:
        yield value


class ArgumentLayout:
    """Each field starts an 8-byte word, and so does each element but those of an array of `Real`.

    Nothing is worked out until it is asked for. Two are equal if they fit the same `Args`.
    """

    def __init__(self, arguments: Arguments, real_bytes: int) -> None:
        self._arguments = arguments
        self._real_bytes = real_bytes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ArgumentLayout) and self._walk.structs == other._walk.structs

    def __hash__(self) -> int:
        return self.size

    @property
    def size(self) -> int:
        return self._walk.size

    @property
    def places(self) -> list[tuple[int, Leaf]]:
        """Each leaf, after its offset in bytes."""
        return self._walk.places

    def checks(self) -> str:
        structs = "".join(
            f"template <class S>\nstruct {name} {{\n{body}}};\n"
            for body, name in self._walk.structs.items()
        )
        return (
            f"{sources.text_of('common/packed.cuh')}namespace packed {{\n{structs}"
            "static_assert(sizeof(Arguments<Args<Config>>) > 0);\n}\n"
        )

    @cached_property
    def _walk(self) -> "_Walk":
        return _Walk(self._arguments, self._real_bytes)


class _Walk:
    def __init__(self, arguments: Arguments, real_bytes: int) -> None:
        self._real_bytes = real_bytes
        self.size = self._maps = 0
        self.places: list[tuple[int, Leaf]] = []
        self.structs: dict[str, str] = {}
        """From the checks of a struct to their name. Those of its fields come before."""
        self._add("arguments", arguments)

    def _add(self, name: str, value: Any) -> str:
        """Returns its kind, which is a template of common/packed.cuh or one of `structs`."""
        if isinstance(value, dict):
            return self._add_struct(name, value)
        if not isinstance(value, Leaf):
            raise TypeError(f"{name} cannot be packed: {value!r}")
        self.places.append((self.size, value))
        if isinstance(value, TensorMap):
            self.size += MAP_BYTES
            self._maps += 1
            return "Map"
        real = isinstance(value, Scalar | float)
        self.size += self._real_bytes if real else 8
        return "Scalar" if real else "Integer" if isinstance(value, int) else "Pointer"

    def _add_struct(self, name: str, fields: Arguments) -> str:
        start, body, maps = self.size, "", self._maps
        for field, value in fields.items():
            offset = self.size - start
            if isinstance(value, list):
                kinds = dict.fromkeys([self._add(field, each) for each in value])
                extent = f"{len(value)}, {self.size - start - offset}"
                body += "".join(f"  ARRAY({offset}, {field}, {k}, {extent});\n" for k in kinds)
            else:
                body += f"  FIELD({offset}, {field}, {self._add(field, value)});\n"
            self.size += -self.size % 8
        if self._maps > maps:
            self.size += -self.size % MAP_ALIGNMENT
        body += f"  SIZE({self.size - start});\n"
        if body not in self.structs:
            name = fields.name if isinstance(fields, Struct) else name.title().replace("_", "")
            taken = name in self.structs.values()
            self.structs[body] = f"{name}{len(self.structs)}" if taken else name
        return self.structs[body]
