"""The inputs of a graph's nodes as float64 or complex128, and what is to be written back."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from .._problem.filters import Correlation, Filter
from .._problem.integers import truncated
from .._problem.layout import COMPLEX_TYPES, Shape, is_integer_type
from .._problem.values import ENTRY, Argument, Node, Number, Value, leaves

_TEMPORARY_BYTES = 16 << 20


class Memory(dict[Any, Any]):
    """Holds the values. Arrays are read anew at each use, and so show earlier updates."""

    def __init__(
        self,
        arrays: Sequence[np.ndarray],
        dtypes: Sequence[str],
        scalars: Sequence[float],
        shape: Shape,
    ) -> None:
        self._arrays, self._dtypes, self._scalars = arrays, dtypes, scalars
        self._ranks: dict[Argument, int] = {}
        # Held back until everything is computed, so that a failure leaves the arguments untouched.
        self._written: dict[int, np.ndarray] = {}
        self._shape = shape

    def __missing__(self, leaf: Any) -> Any:
        if type(leaf) is Value and leaf != ENTRY:
            raise KeyError(leaf)
        found = self.unconverted(leaf)
        if leaf == ENTRY:
            self[leaf] = widened(found, copy=True)
            return self[leaf]
        return widened(found, copy=True) if isinstance(leaf, Argument) else found

    def expect(self, node: Node, shape: Shape) -> None:
        """Its arrays broadcast to a value of this shape."""
        self._ranks |= dict.fromkeys(leaves([node], Argument), len(shape))

    def unconverted(self, leaf: Any) -> Any:
        """An array keeps its type, and must not be changed."""
        kind = type(leaf)
        if kind is Value:
            return self[leaf] if leaf.index or leaf in self else self.read(0).reshape(self._shape)
        if kind is Number:
            return np.float64(self._scalars[leaf.slot])
        if kind is not Argument:
            return leaf
        return decoded(*self.stored(leaf))

    def stored(self, leaf: Any) -> tuple[np.ndarray, str]:
        """`x` or an argument as it lies in memory, and its type."""
        slot = leaf.slot if type(leaf) is Argument else 0
        array, dtype = self._written.get(slot, self._arrays[slot]), self._dtypes[slot]
        if type(leaf) is not Argument:
            return array.reshape(self._shape), dtype
        after = 0 if leaf.first_axis is None else self._ranks[leaf] - leaf.first_axis - array.ndim
        return array.reshape(array.shape + (1,) * after), dtype

    def part(self, leaf: Any, shape: Shape, index: Any) -> np.ndarray:
        """As `unconverted`, of `x` or an argument that is broadcast to the shape."""
        array, dtype = self.stored(leaf)
        return decoded(np.broadcast_to(array, shape)[index], dtype)

    def shape_of(self, slot: int) -> Shape:
        return self._arrays[slot].shape

    def read(self, slot: int) -> np.ndarray:
        return decoded(self._written.get(slot, self._arrays[slot]), self._dtypes[slot])

    def write(self, slot: int, value: np.ndarray) -> None:
        target = self._arrays[slot]
        value = value.reshape(target.shape)
        self._written[slot] = storable(value, self._dtypes[slot]).astype(target.dtype)

    def write_last(self, slot: int, value: np.ndarray) -> None:
        """Nothing reads it back."""
        self._written[slot] = storable(value.reshape(self._arrays[slot].shape), self._dtypes[slot])

    def commit(self) -> None:
        for slot, stored in self._written.items():
            self._arrays[slot][...] = stored


@cache
def keep_freed_memory() -> None:
    """glibc gives freed memory back to the system unless it has once seen a larger block freed.

    Each temporary would then touch new pages, which doubled the time of a Gaussian.
    """
    np.empty(_TEMPORARY_BYTES, np.uint8)


def widened(array: Any, copy: bool | None = None) -> np.ndarray:
    return np.array(array, np.complex128 if np.iscomplexobj(array) else np.float64, copy=copy)


def for_filter(op: Filter, inputs: list[Any], wide: bool) -> list[Any]:
    """A filter converts its arrays bit by bit, but an FFT of two single ones would stay so."""
    if wide and isinstance(op, Correlation) and op.method != "direct":
        x, *fill, weights = inputs
        if _is_single(x) and _is_single(weights):
            is_larger = x.size > weights.size
            return [x, *fill, widened(weights)] if is_larger else [widened(x), *fill, weights]
    return inputs


def _is_single(array: np.ndarray) -> bool:
    return array.dtype.char in "efF"


def decoded(array: np.ndarray, dtype: str) -> np.ndarray:
    if dtype != "bfloat16":
        return array
    return np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)


def storable(value: np.ndarray, dtype: str) -> np.ndarray:
    """The rest of the conversion happens when it is assigned to an array of this type."""
    if dtype not in COMPLEX_TYPES:
        value = value.real  # As the gradient of a real array is.
    if dtype == "bfloat16":
        return _bfloat_bits(value)
    if is_integer_type(dtype) and value.dtype.kind == "f":
        return truncated(value, dtype)
    return value


def _bfloat_bits(value: np.ndarray) -> np.ndarray:
    bits = value.astype(np.float32).view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(value), 0x7FC0, nearest_even).astype(np.uint16)
