"""A prepared call, and the arrays that one run of it is given."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from typing import Any

from .._plan import Card, Plan
from .._problem.gradients import Gradients
from .._problem.kept import Kept
from .._problem.layout import Layout, in_bytes, is_channels_last
from .._problem.problem import Problem
from .arrays import Allocate, Array, Library
from .launches import Launches
from .libraries import view_of
from .overlap import Hazard
from .transfer import uploaded_layout


class Given:
    """A launch needs only pointers, so an `Array` is made when something asks for one."""

    __slots__ = ("arrays", "pointers", "sources")

    def __init__(self, arrays: Iterable[Array] = ()) -> None:
        self.sources: list[Any] = []
        self.pointers: list[int] = []
        self.arrays: list[Any] = []
        """None for each that has not been asked for."""
        for array in arrays:
            self.add(array.source, array.pointer, array)

    def add(self, source: Any, pointer: int, array: Array | None = None) -> None:
        self.sources.append(source)
        self.pointers.append(pointer)
        self.arrays.append(array)

    def array(self, index: int, name: str = "an argument") -> Array:
        array = self.arrays[index]
        if array is None:
            array = self.arrays[index] = view_of(name, self.sources[index])
        return array


@dataclass(eq=False)
class Prepared:
    """All that follows from a call's shapes, types and layouts. It keeps no array alive.

    Running it allocates, writes pointers and launches. An index is a place in `Given`.
    """

    problem: Problem | Gradients
    scalars: Sequence[float]
    slots: Sequence[int]
    """The index of the array in each of the problem's slots."""
    forms: Sequence[Array]
    """What was in each slot when the call was checked, without its memory."""
    read: set[int]
    written: set[int]
    result: Layout | None
    """Of a new array for one more slot, unless the call has `out`."""
    foreign: bool = False
    """Whether a device array is of another library than `x`, even one that shares its slot."""
    hazards: Sequence[Hazard] = ()
    """What depends on addresses, and so is left for each run to check."""
    modified: Sequence[tuple[int, Library]] = ()
    """The index of each argument that is written in place, and whom to tell."""
    recorded: bool = False
    """Whether autograd has to make the call."""
    recording: Any = None
    """What the library's `record` keeps from one run to the next."""
    runner: Callable[[Given], Any] | None = None
    """From its first run on, unless it `waits`: allocates and launches."""
    launches: dict[object, Launches] = field(default_factory=dict)
    """By device. For a part of one, by device and multiprocessors."""
    planner: Callable[[Card], Plan] | None = None
    """In place of the usual one, for a plan that the user picked or edited. It runs whole."""

    def __post_init__(self) -> None:
        self.forms = [array.without_memory() for array in self.forms]
        self.library = self.forms[0].library
        self.pick = itemgetter(*self.slots) if len(self.slots) > 1 else itemgetter(slice(1))
        """From what is listed by index to the same by slot. `x` is first in both."""
        on_device = [array for array in self.forms if array.device is not None]
        self.device = on_device[0].device if on_device else None
        self.resident = len(on_device) == len(self.forms)
        """Whether no array is on the host."""
        self.foreign |= any(array.library is not self.library for array in on_device)
        self.waits = self.foreign or not self.resident or not self.library.orders_frees
        """Whether the call must outlast its kernels, since nothing else keeps their memory."""

    @cached_property
    def every_form(self) -> list[Array]:
        """With that of a new result."""
        return [*self.forms, *([] if self.result is None else [self._form_of(self.result)])]

    def _form_of(self, layout: Layout) -> Array:
        shape, strides, dtype, _ = layout
        device = self.forms[0].device
        return Array(None, self.library, 0, shape, in_bytes(strides, dtype), dtype, device)

    @cached_property
    def layouts(self) -> tuple[Layout, ...]:
        """Of each slot, as the kernels find it."""
        forms = self.every_form
        return tuple(uploaded_layout(a) if a.device is None else a.layout() for a in forms)

    @cached_property
    def has_work(self) -> bool:
        return any(0 not in self.every_form[slot].shape for slot in self.problem.results)

    @cached_property
    def allocate(self) -> Allocate:
        """Gives None, and an address that no kernel asks for, if the call has `out`."""
        if self.result is None:
            return lambda: (None, 0)
        return self.library.allocator(self.forms[0], self.result)

    def layout_of(self, kept: Kept) -> Layout:
        assert isinstance(self.problem, Problem)
        shape, strides, *_ = self.layouts[-1 if kept.follows_result else 0]
        return kept.layout(self.problem.shapes[kept.value], is_channels_last(shape, strides))

    def allocator_of(self, kept: Kept) -> Allocate:
        return self.library.allocator(self.forms[0], self.layout_of(kept))

    def keeping(self, kept: Sequence[Kept], first: int) -> "Prepared":
        """The same call, which is also given a new array for each of these, from index `first`."""
        problem, slots = self.problem, range(len(self.forms), len(self.forms) + len(kept))
        assert isinstance(problem, Problem) and self.result is not None
        return replace(
            self,
            problem=replace(problem, out=slots.stop, kept=tuple(zip(kept, slots, strict=True))),
            slots=[*self.slots, *range(first, first + len(kept))],
            forms=[*self.forms, *(self._form_of(self.layout_of(each)) for each in kept)],
            written={*self.written, *slots, slots.stop},
            runner=None,
            launches={},
        )

    def check_overlap(self, given: Given) -> None:
        for hazard in self.hazards:
            if not self.resident or hazard.is_near(given.pointers):
                hazard.check(given.array)
