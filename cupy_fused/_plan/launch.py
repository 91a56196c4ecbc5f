"""A plan: launches whose arguments are complete but for the call's pointers and scalars."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from .arguments import MAP_BYTES, Address, Arguments, Scalar, Struct, TensorMap, leaves
from .kernels import Kernel

SCRATCH = -1
"""The slot of the call's scratch memory, which comes after its arrays."""

CONSTANTS = -2
"""That of the plan's own data, whose address is the same in every call."""


Encode = Callable[[TensorMap, int], "array[int]"]
"""Gives the words of a map at an address."""


def ceil_div(number: int, by: int) -> int:
    return -(-number // by)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def power_of_two_from(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def divisor(value: int) -> Arguments:
    shift = (value - 1).bit_length()
    excess = (1 << shift) - value
    return Struct(
        "Divisor",
        value=value,
        multiplier=(excess << 32) // value + 1,
        wide_multiplier=(excess << 64) // value + 1,
        shift=shift,
    )


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: int
    threads: int
    arguments: Arguments
    shared_bytes: int = 0
    cluster: int = 1
    """So many neighbouring blocks run together."""

    def __repr__(self) -> str:
        return f"{self.kernel.name}<<<{self.blocks}, {self.threads}, {self.shared_bytes}>>>"

    def packer(
        self, scalars: Sequence[float], encode: Encode, constants: int = 0
    ) -> Callable[[Sequence[int]], "array[int]"]:
        """From pointers to the kernel's `Args`. `constants` is the address of the plan's."""
        template, addresses, values, maps = self._template
        template = template.copy()
        reals = template.view(np.float64 if self.kernel.real == "double" else np.float32)
        with np.errstate(over="ignore"):
            for offset, value in values:
                real = scalars[value.slot] if isinstance(value, Scalar) else value
                reals[offset // reals.itemsize] = real
        constant = array("Q", template.tobytes())
        places = [(at, slot, offset) for at, (slot, offset) in addresses if slot != CONSTANTS]
        for at, (slot, offset) in addresses:
            if slot == CONSTANTS:
                constant[at] = constants + offset
        # Allocators soon repeat their addresses.
        encoders = [
            (slice(at, at + MAP_BYTES // 8), *each.address, lru_cache(16)(partial(encode, each)))
            for at, each in maps
            if each.address
        ]

        def pack(pointers: Sequence[int]) -> "array[int]":
            words = constant[:]
            for at, slot, offset in places:
                words[at] = pointers[slot] + offset
            for span, slot, offset, encoded in encoders:
                words[span] = encoded(pointers[slot] + offset)
            return words

        return pack

    @cached_property
    def _template(self) -> "_Template":
        layout = self.kernel.argument_layout
        assert layout is not None
        words, addresses, values, maps = [0] * (layout.size // 8), [], [], []
        for offset, leaf in layout.places:
            if isinstance(leaf, int):
                words[offset // 8] = leaf % 2**64
            elif isinstance(leaf, Address):
                addresses.append((offset // 8, leaf))
            elif isinstance(leaf, TensorMap):
                maps.append((offset // 8, leaf))
            elif leaf is not None:
                values.append((offset, leaf))
        return _Template(np.array(words, np.uint64), addresses, values, maps)


class _Template(NamedTuple):
    """The integers in their words, addresses and maps after their word, reals after their byte."""

    words: np.ndarray
    addresses: list[tuple[int, Address]]
    values: list[tuple[int, Scalar | float]]
    maps: list[tuple[int, TensorMap]]


@dataclass(frozen=True)
class Fill:
    address: Address
    size: int
    byte: int

    def __repr__(self) -> str:
        return f"memset({self.size} bytes)"


class Blocks(NamedTuple):
    """A dense array whose first axis counts them."""

    address: Address
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Transform:
    """Unscaled Fourier transforms. A real block has the first half of a spectrum."""

    source: Blocks
    target: Blocks
    inverse: bool = False

    @property
    def sides(self) -> tuple[int, ...]:
        return (self.target if self.inverse else self.source).shape[1:]


class Cost(NamedTuple):
    seconds: float
    reason: str
    """Why these kernels serve the call."""
    counts_memory: bool = True
    """If not, `seconds` is only that of the instructions."""


def compared(name: str, seconds: float, others: Mapping[str, float]) -> str:
    """A reason: one way's time beside those of the others."""
    rivals = ", ".join(f"{way} {1000 * each:.3g}" for way, each in others.items())
    own = f"{name} takes about {1000 * seconds:.3g} ms"
    return f"{own}, against {rivals}" if rivals else own


class Costing(NamedTuple):
    """Stages with a model of their own. It is asked only by `explain`."""

    stages: range
    cost: Callable[[], Cost]


class Allocation(NamedTuple):
    """Of scratch memory, for this stage and later ones."""

    stage: int
    offset: int
    size: int


@dataclass(frozen=True)
class Plan:
    stages: tuple[Launch | Fill | Transform, ...]
    scratch_bytes: int
    constants: bytes = field(default=b"", repr=False)
    costings: tuple[Costing, ...] = field(default=(), repr=False, compare=False)
    allocations: tuple[Allocation, ...] = field(default=(), repr=False, compare=False)


def writes_what_it_reads(arguments: Arguments) -> bool:
    """An array that is both is exactly the same view, and so has the address of `out`."""
    out = arguments.get("sink", arguments).get("out")
    if out is None or not out["data"]:
        return False
    return sum(word == out["data"] for word in leaves(arguments) if type(word) is Address) > 1
