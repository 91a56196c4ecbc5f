"""The arrays of one call, and the rules on which may be written and which may overlap."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from .._problem.gradients import Gradients
from .._problem.layout import COMPLEX_TYPES, FLOAT_TYPES, Layout, Parameter
from .._problem.problem import Problem
from .._runtime import Array, Prepared, overlap
from .signature import Signature


class Role(enum.Enum):
    INPUT = enum.auto()
    PARAMETER = enum.auto()
    OPERAND = enum.auto()
    POST_OPERAND = enum.auto()
    """Of an Add, a Mul or a function, which `out` may be."""
    STATISTIC = enum.auto()
    UPDATED = enum.auto()
    OUT = enum.auto()


_WRITTEN = (Role.UPDATED, Role.OUT)


class Use(NamedTuple):
    name: str
    role: Role
    slot: int
    index_given: int
    array: Array


class Arguments:
    """Gives each array one slot, which with `merges_views` all equal views of its memory share."""

    def __init__(self, signature: Signature, merges_views: bool) -> None:
        self._merges_views = merges_views
        self.arrays: list[Array] = []
        self.hazards: list[overlap.Hazard] = []
        """What depends on addresses, and so is left for each call to check."""
        self.takes_complex = False
        self._signature = signature
        self._uses: list[Use] = []
        self._slots: dict[object, int] = {}

    def add(self, name: str, source: object, role: Role) -> Parameter:
        index = self._signature.index_of(name, source)
        array = self._signature.arrays[index]
        if array.dtype in COMPLEX_TYPES and not self.takes_complex and role is not Role.INPUT:
            _refuse_complex(name, array)
        key = array.identity() if self._merges_views else index
        slot = self._slots.setdefault(key, len(self.arrays))
        if slot == len(self.arrays):
            self.arrays.append(array)
        self._uses.append(Use(name, role, slot, index, array))
        if role in _WRITTEN:
            check_writable(name, array)
        if role is Role.UPDATED and array.dtype not in FLOAT_TYPES:
            raise TypeError(
                f"{name} is written in place and must have a float type, got {array.dtype}"
            )
        return Parameter(name, slot, array.shape)

    def slot_of(self, source: object) -> int:
        return next(use.slot for use in self._uses if use.array.source is source)

    def add_out(self, out: object, result: Layout, convolves: bool, filters: bool) -> int:
        shape, dtype = result.shape, result.dtype
        slot = self.add("out", out, Role.OUT).slot
        array = self.arrays[slot]
        if array.shape != shape:
            raise ValueError(f"out must have the result's shape {shape}, got {array.shape}")
        if array.dtype != dtype:
            raise TypeError(f"out must have the result's type {dtype}, got {array.dtype}")

        # Overwriting is safe where each element is read only by the thread that then writes it.
        roles = {use.role for use in self._uses if use.slot == slot}
        allowed = {Role.OUT, Role.POST_OPERAND}
        # A filter's plan sees to that for `x`.
        own_values = {Role.INPUT} if filters else {Role.INPUT, Role.POST_OPERAND}
        if not convolves and roles & own_values:
            allowed |= {Role.INPUT, Role.OPERAND}
        rule = (
            "; it may only be exactly the x of a norm, a filter or apply, or exactly the operand "
            "of a post Add, Mul or function that is not also the convolution's input"
        )
        self._forbid_overlap(self._uses[-1], allowed, "out overlaps ", rule)
        return slot

    def check(self) -> None:
        if self.arrays[0].dtype in COMPLEX_TYPES and not self.takes_complex:
            _refuse_complex("x", self.arrays[0])
        for use in self._uses:
            if use.role is Role.UPDATED:
                start = f"{use.name} is updated in place, but overlaps "
                self._forbid_overlap(use, {Role.UPDATED, Role.STATISTIC}, start)
        devices = {use.array.device: use.name for use in self._uses if use.array.device is not None}
        if len(devices) > 1:
            places = " and ".join(f"{name} is on device {each}" for each, name in devices.items())
            raise ValueError(f"device arrays must be on one device, but {places}")

    def tracked_slots(self) -> set[int]:
        """Of the arrays that autograd follows, if it can follow them through this call."""
        tracked = [use for use in self._uses if use.array.tracked]
        if not tracked:
            return set()
        name, roles = tracked[0].name, {use.role for use in self._uses}
        if Role.OUT in roles:
            raise ValueError(f"out= cannot be used while autograd is recording {name}")
        if tracked[0].array.library is not self.arrays[0].library:
            raise TypeError(
                f"{name} requires gradients, which only reach it if x is a tensor too; pass a "
                "tensor, or call under torch.no_grad()"
            )
        updated = {use.slot for use in self._uses if use.role is Role.UPDATED}
        for use in self._uses:
            if use.role in (Role.STATISTIC, Role.UPDATED) and use.array.tracked:
                raise ValueError(f"{use.name} requires gradients, but running statistics have none")
            if use.role is Role.STATISTIC and use.slot in updated:
                raise ValueError(f"{use.name} is needed for gradients, but another step updates it")
        return {use.slot for use in tracked}

    def prepare(
        self,
        problem: Problem | Gradients,
        scalars: Sequence[float],
        result: Layout | None,
        recorded: bool = False,
    ) -> Prepared:
        firsts = {use.slot: use.index_given for use in reversed(self._uses)}
        written = [use for use in self._uses if use.role in _WRITTEN]
        libraries = {use.array.library for use in self._uses if use.array.device is not None}
        # Gradients go into arrays that nobody has seen yet.
        modified = [] if isinstance(problem, Gradients) else written
        return Prepared(
            problem,
            scalars,
            slots=[firsts[slot] for slot in range(len(self.arrays))],
            forms=self.arrays,
            read={use.slot for use in self._uses if use.role is not Role.OUT},
            written={*problem.results, *(use.slot for use in written)},
            result=result,
            foreign=len(libraries) > 1,
            hazards=self.hazards,
            modified=[(use.index_given, use.array.library) for use in modified],
            recorded=recorded,
        )

    def _forbid_overlap(self, written: Use, allowed: set[Role], start: str, end: str = "") -> None:
        """With any other argument, unless that is exactly the same view, in an allowed role."""
        rivals = [
            overlap.Rival(
                use.index_given,
                overlap.distances(written.array, use.array),
                f"{start}{use.name}{end}",
            )
            for use in self._uses
            if use.slot != written.slot or use.role not in allowed
        ]
        self.hazards.append(overlap.Hazard(written.index_given, rivals))


def _refuse_complex(name: str, array: Array) -> None:
    raise TypeError(
        f"{name} is {array.dtype}, but only convolutions and filters take complex arrays; "
        "pass the real and imaginary parts as separate channels"
    )


def check_writable(name: str, array: Array) -> None:
    if not array.writable:
        raise ValueError(f"{name} is written in place, but is read-only or immutable")
    if overlap.within(array):
        raise ValueError(
            f"{name} is written in place, but its elements share memory (strides {array.strides}); "
            "pass a copy"
        )
