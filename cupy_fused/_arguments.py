"""The arrays of one call, and the rules on which may be written and which may overlap."""

import enum
from typing import NamedTuple

from ._problem.layout import FLOAT_TYPES, Shape
from ._problem.ops import Parameter
from ._runtime import Array, Bound, overlap, view_of


class Role(enum.Enum):
    INPUT = enum.auto()
    PARAMETER = enum.auto()
    OPERAND = enum.auto()
    POST_OPERAND = enum.auto()
    """Of an Add or Mul, which `out` may be."""
    STATISTIC = enum.auto()
    UPDATED = enum.auto()
    OUT = enum.auto()


class Use(NamedTuple):
    name: str
    role: Role
    slot: int
    array: Array


class Arguments:
    """Gives each distinct view of memory one slot, however often and as what it was passed."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self._uses: list[Use] = []
        self._slots: dict[object, int] = {}
        self._written: list[int] = []

    @property
    def given(self) -> list[tuple[str, Array]]:
        return [(use.name, use.array) for use in self._uses]

    def add(self, name: str, source: object, role: Role) -> Parameter:
        array = view_of(name, source)
        slot = self._slots.setdefault(array.identity(), len(self.arrays))
        if slot == len(self.arrays):
            self.arrays.append(array)
        self._uses.append(Use(name, role, slot, array))
        if role in (Role.UPDATED, Role.OUT):
            _check_writable(name, array)
            self._written.append(slot)
        return Parameter(name, slot, array.shape)

    def add_out(self, out: object, shape: Shape, dtype: str, convolves: bool) -> int:
        slot = self.add("out", out, Role.OUT).slot
        array = self.arrays[slot]
        if array.shape != shape:
            raise ValueError(f"out must have the result's shape {shape}, got {array.shape}")
        if array.dtype != dtype:
            raise TypeError(f"out must have the result's type {dtype}, got {array.dtype}")

        # Overwriting is safe where each element is read only by the thread that then writes it.
        roles = {use.role for use in self._uses if use.slot == slot}
        allowed = {Role.OUT, Role.POST_OPERAND}
        if not convolves and roles & {Role.INPUT, Role.POST_OPERAND}:
            allowed |= {Role.INPUT, Role.OPERAND}
        clash = self._first_clash(slot, allowed)
        if clash is not None:
            raise ValueError(
                f"out overlaps {clash}; it may only be exactly a norm's x, or exactly the operand "
                "of a post Add or Mul that is not also the convolution's input"
            )
        return slot

    def add_result(self, result: object) -> int:
        self.arrays.append(view_of("the result", result))
        self._written.append(len(self.arrays) - 1)
        return len(self.arrays) - 1

    def check(self) -> None:
        for use in self._uses:
            if use.role is Role.UPDATED:
                clash = self._first_clash(use.slot, {Role.UPDATED, Role.STATISTIC})
                if clash is not None:
                    raise ValueError(f"{use.name} is updated in place, but overlaps {clash}")
        tracked = next((use.name for use in self._uses if use.array.tracked), None)
        if tracked is None:
            return
        if any(use.role is Role.OUT for use in self._uses):
            raise ValueError(f"out= cannot be used while autograd is recording {tracked}")
        raise NotImplementedError(
            f"{tracked} requires gradients, and cupy_fused does not compute them for autograd; "
            "call under torch.no_grad() or torch.inference_mode(), or pass detached tensors"
        )

    def bound(self) -> Bound:
        read = {use.slot for use in self._uses if use.role is not Role.OUT}
        return Bound(self.arrays, [use.array for use in self._uses], read, set(self._written))

    def mark_written(self) -> None:
        for use in self._uses:
            if use.role in (Role.UPDATED, Role.OUT):
                use.array.library.mark_written(use.array.source)

    def _first_clash(self, slot: int, allowed: set[Role]) -> str | None:
        """An argument that shares memory with a slot, other than exactly and in an allowed role."""
        array = self.arrays[slot]
        for use in self._uses:
            excused = use.slot == slot and use.role in allowed
            if not excused and overlap.between(array, use.array):
                return use.name
        return None


def _check_writable(name: str, array: Array) -> None:
    if not array.writable:
        raise ValueError(f"{name} is written in place, but is read-only or immutable")
    if array.dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} is written in place and must have a float type, got {array.dtype}")
    if overlap.within(array):
        raise ValueError(
            f"{name} is written in place, but its elements share memory (strides {array.strides}); "
            "pass a copy"
        )
