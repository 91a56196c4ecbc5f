"""An array of any library, and what each library has to supply."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._problem.layout import ITEM_SIZES, Layout, Shape, refuse_dtype
from .._problem.values import Node

Allocate = Callable[[], tuple[Any, int]]
"""Makes a new array, and returns it with its address."""

# `os.environ.get` raises and catches two errors for a name that is unset: a twentieth of a call.
_ENVIRONMENT: Any = os.environ
_TF32_KEY = _ENVIRONMENT.encodekey("CUPY_TF32")


@dataclass(slots=True)
class Array:
    source: Any
    library: "Library"
    pointer: int
    shape: Shape
    strides: Shape
    """In bytes."""
    dtype: str
    device: int | None
    """None on the host."""
    writable: bool = True
    tracked: bool = False
    """Whether autograd would record a call on it."""
    swapped: bool = False
    """Whether its bytes are in the other order than this machine's."""
    owner: object = None
    """Keeps the memory alive, where `source` does not."""

    def identity(self) -> object:
        """Equal for exactly the same view of the same memory."""
        steps = [step for size, step in zip(self.shape, self.strides, strict=True) if size > 1]
        return self.device, self.pointer, self.dtype, self.swapped, self.shape, *steps

    def form(self) -> object:
        """Everything but its address and its data."""
        flags = self.writable, self.tracked, self.swapped
        place = self.device, self.pointer % 16
        return self.library, self.shape, self.strides, self.dtype, place, flags

    def at(self, source: Any, pointer: int) -> "Array":
        """Another array that lies in the same way."""
        form = self.shape, self.strides, self.dtype, self.device
        return Array(source, self.library, pointer, *form)

    def without_memory(self) -> "Array":
        return self.at(None, self.pointer)

    def layout(self) -> Layout:
        size = ITEM_SIZES[self.dtype]
        strides = tuple(stride // size for stride in self.strides)
        address = self.pointer | 16
        return Layout(self.shape, strides, self.dtype, address & -address)

    def as_numpy(self) -> np.ndarray:
        """A view with bfloat16 as uint16. Of a device array, only its addresses may be used."""
        dtype = np.dtype("uint16" if self.dtype == "bfloat16" else self.dtype)
        if 0 in self.shape:
            return np.empty(self.shape, dtype)
        interface = {
            "version": 3,
            "data": (self.pointer, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": (dtype.newbyteorder() if self.swapped else dtype).str,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self))


class Library(ABC):
    """Adapts one array library."""

    orders_frees = False
    """Whether memory freed after a launch on the library's stream is safe until that has run."""

    @abstractmethod
    def view(self, name: str, source: Any) -> Array: ...

    def read(self, source: Any) -> tuple[object, int, Array | None]:
        """Its form, its address, and its view unless the two could be had without one.

        A form is a tuple that starts with the library. Two arrays of one form must pass or fail
        `checked_view` alike, and differ only in their addresses.
        """
        array = self.checked_view("", source)
        return array.form(), array.pointer, array

    def read_as_pointer(self, source: Any) -> tuple[object, int, Array | None]:
        """As `read`, for a user's kernel. To that, all contiguous arrays of one type are alike."""
        return self.read(source)

    def checked_view(self, name: str, source: Any) -> Array:
        array = self.view(name, source)
        if array.dtype not in ITEM_SIZES:
            refuse_dtype(name, array.dtype)
        if array.device is not None and array.pointer % ITEM_SIZES[array.dtype]:
            raise ValueError(f"{name} starts in the middle of a {array.dtype} element; pass a copy")
        return array

    @abstractmethod
    def allocator(self, like: Array, layout: Layout) -> Allocate:
        """Of dense arrays where `like` is. Its device, if any, must be current when it is used."""

    @abstractmethod
    def scratch(self, size: int, device: int) -> tuple[object, int]:
        """What owns so many new bytes on the current device, and their address."""

    @abstractmethod
    def stream(self, device: int) -> int:
        """The handle of the stream on which the library's arrays are ready."""

    def finish(self, x: Any, result: Any) -> Any:
        """Hands a filled array from `allocator` over to the library."""
        return result

    def precision(self, x: Array) -> str:
        """The library's habit for float32 convolution."""
        return "tf32" if _is_positive(os.environ.get("CUPY_TF32", "0")) else "float32"

    def habits(self) -> object:
        """The switches that `precision` and `autocast` depend on."""
        return _ENVIRONMENT._data.get(_TF32_KEY)

    def autocast(self, nodes: Sequence[Node], arrays: Sequence[Array]) -> tuple[str, str] | None:
        """The types of the convolution's operands and of the result, if autocast is on."""
        return None

    def record(
        self, prepared: Any, signature: Any, describe: Callable[..., Any], arguments: Sequence[Any]
    ) -> Any:
        """Runs a prepared call on tracked arrays."""
        raise NotImplementedError

    def as_recorded(self, prepared: Any, signature: Any) -> Any:
        """The call that `record` would run."""
        raise NotImplementedError

    def mark_written(self, source: Any) -> None:
        """Tells the library that an array changed behind its back."""
        return None

    def may_be_mapped(self, source: Any) -> bool:
        """Whether a host array may lie in a file. Asking the system costs more than a call."""
        return True


def _is_positive(setting: str) -> bool:
    """As CuPy reads `CUPY_TF32`."""
    try:
        return int(setting) > 0
    except ValueError:
        return False
