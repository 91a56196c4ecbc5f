"""Sums and products of complex values; see steps/complex.cu."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from .._problem.complex_numbers import PRODUCTS, SUMS
from .._problem.layout import Shape
from .._problem.values import ENTRY, Argument, Nodes, Number, Value
from . import kernels
from .arguments import Arguments, Scalar, Struct
from .builder import Builder
from .complex_parts import Parts
from .launch import ceil_div, divisor
from .norm import two_pass
from .slots import Slots
from .views import View

# Of one launch, whose arguments then fit 4 KB at any rank.
_MOST_STEPS = 4

# Lower ranks share the kernels of this one.
_LEAST_RANK = 3


class Arithmetic(NamedTuple):
    multiplies: bool
    array: Parts | None
    number: tuple[Number, ...] = ()
    """Without an array: its real part, and any imaginary one."""
    conjugated: bool = False
    """Whether the number is."""

    @classmethod
    def of(cls, slots: Slots, section: Nodes, shape: Shape) -> "Arithmetic":
        ((op, (_, *operand)),) = section
        if type(operand[0]) is not Argument:
            return cls(op in PRODUCTS, None, tuple(operand))
        view = slots.view(operand[0].slot, shape, operand[0].first_axis)
        return cls(op in PRODUCTS, Parts.of(view))

    def conjugate(self) -> "Arithmetic":
        array = self.array and self.array.conjugate()
        return self._replace(array=array, conjugated=not self.conjugated)


def apply(
    builder: Builder, slots: Slots, sections: Sequence[Nodes], value: View, target: View
) -> None:
    """Pointwise sections, from a value of any type into `target`, which may be it or an operand.

    Until the value is complex they may hold any function.
    """
    shape = value.shape
    start = max((at for at, each in enumerate(sections, 1) if not _is_arithmetic(each)), default=0)
    for section in sections[:start]:
        before, value = value, builder.dense(shape, builder.real_type)
        two_pass.apply(builder, before, [slots.step(section, shape)], value)
    steps = [Arithmetic.of(slots, section, shape) for section in sections[start:]]
    launch(builder, Parts.of(value), steps, Parts.of(target))


def launch(builder: Builder, x: Parts, steps: Sequence[Arithmetic], out: Parts) -> None:
    """A real `out` gets the real part."""
    count = prod(out.real.shape)
    if not count:
        return
    while len(steps) > _MOST_STEPS:
        between = temporary(builder, out.real.shape)
        launch(builder, x, steps[:_MOST_STEPS], between)
        x, steps = between, steps[_MOST_STEPS:]

    views = [each.real for each in (out, x, *(step.array for step in steps)) if each]
    widen_index(builder, views)
    axes = _merged_axes(views)
    kernel = kernels.ComplexSteps(
        input=_array(x),
        output=_array(out),
        operations=f"InTurn<{', '.join(map(_operation, steps))}>",
        value="double" if any(map(builder.rounds, views)) else "Real",
        rank=len(axes),
    )
    arguments = {
        "x": _place(x, axes, x.conjugated),
        "out": _place(out, axes),
        "operands": [_operand(step, axes) for step in steps or [Arithmetic(False, None)]],
        "sizes": [divisor(size) for _, size in axes],
        "count": count,
    }
    builder.launch(kernel, ceil_div(count, kernel.threads * kernel.elements), arguments)


def temporary(builder: Builder, shape: Shape) -> Parts:
    return Parts.of(builder.dense(shape, builder.complex_type))


def widen_index(builder: Builder, views: Sequence[View]) -> None:
    """The plan's index was chosen for whole elements, and parts are twice as many."""
    for _, shape, strides, *_ in views:
        extent = sum((size - 1) * abs(step) for size, step in zip(shape, strides, strict=True))
        builder.widen_index(max(extent, prod(shape)))


def _is_arithmetic(section: Nodes) -> bool:
    (op, (value, *operand)), *others = section
    plain = not others and op in (*SUMS, *PRODUCTS) and value == ENTRY
    return plain and type(operand[0]) not in (Value, float)


def _merged_axes(views: Sequence[View]) -> list[tuple[int | None, int]]:
    """Axes and sizes, the first view's fastest first. Each takes in those that continue it."""
    axes: list[tuple[Any, int]] = []
    for axis in reversed(views[0].axes_in_memory()):
        size = views[0].shape[axis]
        if axes and all(v.strides[axis] == v.strides[axes[-1][0]] * axes[-1][1] for v in views):
            axes[-1] = axes[-1][0], axes[-1][1] * size
        else:
            axes.append((axis, size))
    return axes + [(None, 1)] * (_LEAST_RANK - len(axes))


def _array(parts: Parts) -> str:
    kind = "kPaired" if parts.is_paired else "kApart" if parts.is_complex else "kOnlyReal"
    return f"Array<{parts.real.element}, {kind}>"


def _operation(step: Arithmetic) -> str:
    number = f"Number<{'kPaired' if step.number[1:] else 'kOnlyReal'}>"
    operand = _array(step.array) if step.array else number
    return f"{'Times' if step.multiplies else 'Plus'}<{operand}>"


def _place(
    parts: Parts | None, axes: list[tuple[int | None, int]], conjugated: bool = False
) -> Arguments:
    return Struct(
        "Place",
        data=parts and parts.real.address,
        imaginary=(parts and parts.offset) or 0,
        sign=-1.0 if conjugated else 1.0,
        strides=[0 if parts is None or a is None else parts.real.strides[a] for a, _ in axes],
    )


def _operand(step: Arithmetic, axes: list[tuple[int | None, int]]) -> Arguments:
    number: list[Any] = [*(Scalar(part.slot) for part in step.number), 0.0, 0.0]
    conjugated = step.array.conjugated if step.array else step.conjugated
    return Struct("Operand", array=_place(step.array, axes, conjugated), number=number[:2])
