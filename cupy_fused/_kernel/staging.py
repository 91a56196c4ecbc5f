"""Gives a user's kernel dense arrays on the card, whatever it was called with."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import combinations
from math import prod

from .._plan import Card
from .._plan.arguments import Address
from .._plan.builder import Builder
from .._plan.views import View
from .._problem.layout import ITEM_SIZES, Layout, dense_strides, in_bytes
from .._runtime import Array, bus, overlap
from .._runtime.gpu import card_of, stream_of
from .._runtime.launches import Queue, launches_of
from .._runtime.libraries import CUPY
from .._runtime.modules import until_reload
from .._runtime.transfer import DeviceCopy, Part
from .parameters import Pointer


class Arrays:
    """Those of one call, by their places among its arguments."""

    def __init__(self, pointers: Mapping[int, Pointer], views: Mapping[int, Array]) -> None:
        self._views = views
        self.written = [place for place, each in pointers.items() if each.is_written]
        on_device = {place: each for place, each in views.items() if each.device is not None}
        first = next(iter(on_device.values()), None)
        self.device, self.library = (first.device, first.library) if first else (None, CUPY)
        for place, array in on_device.items():
            if array.device != self.device:
                raise ValueError(
                    f"{pointers[place].label} is on device {array.device}, but an earlier array "
                    f"is on device {self.device}"
                )
        # Equal views share their copy, so that a kernel may work in place.
        unusable = {a.identity() for at, a in views.items() if not _is_usable(a, pointers[at])}
        self._copied = {at: a.identity() for at, a in views.items() if a.identity() in unusable}
        foreign = any(each.library is not self.library for each in on_device.values())
        self._waits = foreign or len(on_device) < len(views) or not self.library.orders_frees
        # A read-only view may be of a temporary, as that of a lazily conjugated tensor is.
        lasting = all(each.writable for each in views.values())
        self.is_direct = lasting and not self._waits and not self._copied
        """Whether the arrays' own addresses are all that a launch needs."""
        for a, b in combinations(self.written, 2):
            if self._copied.get(a) != self._copied.get(b) and overlap.between(views[a], views[b]):
                raise ValueError(
                    f"{pointers[a].label} and {pointers[b].label} are both written and share "
                    "memory, so they must be the same view, or both be contiguous on the card"
                )

    def lend(self, launch: Callable[[dict[int, int], int], None], device: int) -> None:
        """`launch` gets the addresses by place, and the stream. `device` must be current."""
        handle, views = self.library.stream(device), self._views
        stream = stream_of(device, handle)
        others = {a.library.stream(device) for a in views.values() if a.device is not None}
        for other in others - {handle}:
            stream_of(device, other).synchronize()
        distinct = {identity: views[place] for place, identity in self._copied.items()}
        written = {self._copied.get(place) for place in self.written}
        with stream:
            copies = {
                identity: (_OfHostArray if a.device is None else _OfView)(a, self, device, handle)
                for identity, a in distinct.items()
            }
            addresses = {place: array.pointer for place, array in views.items()}
            addresses |= {place: copies[each].pointer for place, each in self._copied.items()}
            launch(addresses, handle)
            for identity, copy in copies.items():
                if identity in written:
                    copy.write_back()
            if self._waits:
                stream.synchronize()


def _is_usable(array: Array, parameter: Pointer) -> bool:
    if array.device is None:
        return False
    axes = zip(array.shape, array.strides, _dense(array).strides, strict=True)
    is_dense = 0 in array.shape or all(size == 1 or given == dense for size, given, dense in axes)
    return is_dense and array.pointer % parameter.alignment == 0


def _dense(array: Array) -> Array:
    return replace(array, strides=in_bytes(dense_strides(array.shape), array.dtype))


class _OfHostArray:
    """A written array is uploaded too, since the kernel may read it, or leave a part of it."""

    def __init__(self, array: Array, _: Arrays, device: int, stream: int) -> None:
        self._copy, self._device = DeviceCopy(_dense(array), device), device
        self._whole, self.pointer = Part.whole(array), self._copy.array.pointer
        bus.move(self._copy.uploads(self._whole), device)

    def write_back(self) -> None:
        bus.move(self._copy.downloads(self._whole), self._device)


class _OfView:
    def __init__(self, array: Array, arrays: Arrays, device: int, stream: int) -> None:
        size = prod(array.shape) * ITEM_SIZES[array.dtype]
        self._memory, self.pointer = arrays.library.scratch(size, device)
        self._ends, self._stream = (array.pointer, self.pointer), stream
        self._form = array.layout(), device, card_of(device)
        self._copy(back=False)

    def write_back(self) -> None:
        self._copy(back=True)

    def _copy(self, back: bool) -> None:
        if 0 not in self._form[0].shape:
            copier_of(*self._form, back)(self._ends, self._stream)


@until_reload
@lru_cache(maxsize=256)
def copier_of(layout: Layout, device: int, card: Card, back: bool) -> Queue:
    """From a view in slot 0 to dense memory in slot 1, or back."""
    view = View(Address(0), layout.shape or (1,), layout.strides or (1,), layout.dtype)
    dense = view._replace(address=Address(1)).as_dense(view.shape)
    builder = Builder(card, "long long", "float")
    builder.copy(*((dense, view) if back else (view, dense)))
    return launches_of(builder.plan(), (), device, card).stages[0]
