"""Sums of a tape's gradient over some of its axes."""

from math import prod
from typing import NamedTuple

from ..._problem.layout import Shape, dense_strides
from .. import kernels
from ..builder import Builder, copied_bytes
from ..chains import Chain, chain_arguments, operands_of, rewound, step_types
from ..launch import ceil_div, divisor
from ..lines import lines_of
from ..views import Cuts, View, optional_arguments, optional_tensor

# Of the value, for each thread. The gradient takes as many registers again.
_THREAD_BYTES = 64


class Reading(NamedTuple):
    """What to sum: the gradient at one point of a tape, and that times the value at another."""

    x: View
    tape: Chain
    gradient_point: int = 0
    value_point: int = 0

    @classmethod
    def of_gradient(cls, gradient: View) -> "Reading":
        return cls(gradient, rewound([], gradient))

    def permuted(self, axes: Shape) -> "Reading":
        tape = [
            step._replace(operand=step.operand and step.operand.permuted(axes))
            for step in self.tape
        ]
        return self._replace(x=self.x.permuted(axes), tape=tape)


Pair = tuple[View | None, View | None]
"""Of sums, and of products."""


def reduce_into(builder: Builder, reading: Reading, targets: Pair) -> None:
    """The targets are dense arrays, broadcast along the axes that are summed."""
    first = targets[0] or targets[1]
    assert first is not None
    kept = tuple(axis for axis in first.axes_in_memory() if first.strides[axis])
    summed = tuple(axis for axis in reading.x.axes_in_memory() if axis not in kept)
    ways = [
        ((*summed[:i], *kept, *summed[i:]), (i, i + len(kept)), True)
        for i in range(len(summed) + 1)
    ]
    ways += [((*kept, *summed), (i, len(kept)), False) for i in range(1, len(kept))]
    views = [reading.x, *operands_of(reading.tape)]
    axes, cuts, pooled = min(
        ways, key=lambda way: copied_bytes([view.permuted(way[0]) for view in views], way[1])
    )

    ordered = [target and target.permuted(kept) for target in targets]
    sums, products = (
        view
        if view is None or view.strides == dense_strides(view.shape)
        else builder.dense(view.shape, view.dtype)
        for view in ordered
    )
    parts = in_parts(builder, reading.permuted(axes), cuts, pooled, (sums, products))
    for partial, total, target in zip(parts, (sums, products), ordered, strict=True):
        if partial and total and target:
            if partial.address != total.address:
                sets, _, channels = partial.shape
                add_up(builder, partial, total.as_dense((sets, 1, channels)))
            if total != target:
                builder.copy(total, target)


def add_up(builder: Builder, terms: View, target: View) -> None:
    """`target` has size 1 along the axes that are summed."""
    reduce_into(builder, Reading.of_gradient(terms), (target.broadcast(terms.shape, 0), None))


def in_parts(
    builder: Builder, reading: Reading, cuts: Cuts, pooled: bool, totals: Pair | None = None
) -> Pair:
    """Arrays of [set][part][channel]. Given `totals`, only those, and there if in one part."""
    x, tape = builder.fold(reading.x, cuts), builder.fold_chain(reading.tape, cuts)
    lines = lines_of(builder, x, pooled, _THREAD_BYTES)
    shape = lines.sets, lines.parts, x.shape[1]

    def place(which: int) -> View | None:
        if totals is None or (totals[which] and lines.parts > 1):
            return builder.dense(shape, builder.real_type)
        total = totals[which]
        return total and total.as_dense(shape)

    sums, products = place(0), place(1)
    (tape_type,) = step_types(tape, lines.axis, lines.run)
    kernel = kernels.Sums(
        **lines.configuration,
        steps=tape_type,
        gradient_point=reading.gradient_point,
        value_point=reading.value_point,
        sum=sums.element if sums else "Real",
        product=products.element if products else "Real",
        stores_sums=sums is not None,
        stores_products=products is not None,
    )
    arguments = {
        "x": x.arguments(),
        "tape": chain_arguments(tape),
        "sums": sums.address if sums else 0,
        "products": products.address if products else 0,
        "lines": lines.arguments,
    }
    builder.launch(kernel, lines.blocks, arguments)
    return sums, products


def correct(
    builder: Builder,
    parts: Pair,
    groups: int,
    shape: Shape,
    table: View,
    weight: View | None = None,
    centred: bool = True,
) -> None:
    """Fills the table of a ThroughMoments step, for a value of `shape`."""
    sums, products = parts
    assert sums and products
    sets, count, channels = sums.shape
    kernel = kernels.Correction(
        weight=optional_tensor(weight, 1),
        centred=centred,
        group_threads=1 if count * channels // groups <= 4 else 32,
    )
    arguments = {
        "sums": sums.address,
        "products": products.address,
        "table": table.address,
        "weight": optional_arguments(weight),
        "count": prod(shape) // (sets * groups),
        "total_groups": sets * groups,
        "channels": channels,
        "parts": count,
        "groups": divisor(groups),
        "group_channels": divisor(channels // groups),
    }
    builder.launch(
        kernel, ceil_div(sets * groups * kernel.group_threads, kernel.threads), arguments
    )
