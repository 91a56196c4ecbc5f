"""Sums of a gradient over some of its axes."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from ..._problem.layout import Shape, dense_strides
from ..._problem.values import ENTRY
from ..builder import Builder, copied_bytes
from ..chains import Step, chain_arguments, chain_code
from ..launch import ceil_div, divisor
from ..norm import two_pass
from ..norm.lines import lines_of
from ..norm.two_pass import Partials
from ..views import CHANNEL, CHANNELS_SECOND, INNER, Cuts, View, optional_arguments, optional_tensor
from . import kernels

# Of the value, for each thread. The gradient takes as many registers again.
_THREAD_BYTES = 64


class Reading(NamedTuple):
    x: View
    step: Step
    """Its results are a term to sum, a factor for a second sum, and what may be stored."""
    of_partials: bool = False

    def permuted(self, axes: Shape) -> "Reading":
        step = self.step.with_operands(lambda view: view.permuted(axes))
        return self._replace(x=self.x.permuted(axes), step=step)


Pair = tuple[View | None, View | None]
"""Of sums, and of products."""


class Rows(NamedTuple):
    """What shares a norm's statistics: one of `groups` of the channels, in one sample or in all."""

    cuts: Cuts
    pooled: bool
    groups: int
    centred: bool
    eps: int


class Norm(NamedTuple):
    rows: Rows
    tables: list[View]
    """Its own, and that of its `through_moments` step."""
    elements: int
    weight: View | None = None
    affine: Pair = (None, None)
    """For the gradients of a channel norm's bias and weight."""


def reduce_into(
    builder: Builder, reading: Reading, targets: Pair, store: View | None = None
) -> bool:
    """The targets are dense arrays, broadcast along the axes that are summed.

    Returns whether the same pass could `store` the reading's third result.
    """
    first = targets[0] or targets[1]
    assert first is not None
    if first.distinct == prod(first.shape) and not targets[1] and not reading.of_partials:
        term = replace(reading.step, results=reading.step.results[:1])
        two_pass.apply(builder, reading.x, [term], first)
        return False
    kept = tuple(axis for axis in first.axes_in_memory() if first.strides[axis])
    summed = tuple(axis for axis in reading.x.axes_in_memory() if axis not in kept)
    ways = [
        ((*summed[:i], *kept, *summed[i:]), (i, i + len(kept)), True)
        for i in range(len(summed) + 1)
    ]
    ways += [((*kept, *summed), (i, len(kept)), False) for i in range(1, len(kept))]
    views = [reading.x, *reading.step.operands]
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
    out = store and store.permuted(axes).fold(cuts)
    parts, _ = _in_parts(builder, reading.permuted(axes), cuts, pooled, (sums, products), out)
    for partial, total, target in zip(parts, (sums, products), ordered, strict=True):
        if partial and total and target:
            if partial.address != total.address:
                sets, _, channels = partial.shape
                add_up(builder, partial, total.as_dense((sets, 1, channels)))
            if total != target:
                builder.copy(total, target)
    return out is not None


def add_up(builder: Builder, terms: View, target: View) -> None:
    """`target` has size 1 along the axes that are summed."""
    reading = Reading(terms, Step((), (ENTRY, 0.0, 0.0)), of_partials=True)
    reduce_into(builder, reading, (target.broadcast(terms.shape, 0), None))


def add_up_channels(builder: Builder, targets: Pair, parts: Pair) -> None:
    """The targets vary along the channels, and at most along the samples too."""
    for part, target in zip(parts, targets, strict=True):
        if part and target:
            sets, _, channels = part.shape
            strides = target.strides[0], 0, target.strides[1]
            add_up(builder, part, target._replace(shape=(sets, 1, channels), strides=strides))


def over_channels(builder: Builder, x: View, per_sample: bool) -> View:
    """The sums of an array's channels, as [set][part][channel]."""
    reading = Reading(x, Step((), (ENTRY, 0.0, 0.0)))
    (sums, _), _ = _in_parts(builder, reading, CHANNELS_SECOND, not per_sample)
    assert sums
    return sums


def _in_parts(
    builder: Builder,
    reading: Reading,
    cuts: Cuts,
    pooled: bool,
    totals: Pair | None = None,
    out: View | None = None,
    measured: Rows | None = None,
) -> tuple[Pair, Partials]:
    """Arrays of [set][part][channel]. Given `totals`, only those, and there if in one part."""
    x, steps = builder.fold(reading.x, cuts), builder.fold_chain([reading.step], cuts)
    # Storing takes more registers than three blocks leave. Without it, four fill whole waves.
    resident = 2 if out else 4 if measured and x.fast_axis() == INNER else 3
    lines = lines_of(builder, x, pooled, _THREAD_BYTES, reading.of_partials, resident)
    shape = lines.sets, lines.parts, x.shape[CHANNEL]
    partials = builder.allocate(prod(shape) * builder.moments_bytes if measured else 0)

    def place(which: int) -> View | None:
        if totals is None or (totals[which] and lines.parts > 1):
            return builder.dense(shape, builder.real_type)
        total = totals[which]
        return total and total.as_dense(shape)

    sums, products = place(0), place(1)
    kernel = kernels.Sums(
        **lines.configuration,
        steps=chain_code(steps, lines.axis, lines.run),
        sum=sums.element if sums else "Real",
        product=products.element if products else "Real",
        stores_sums=sums is not None,
        stores_products=products is not None,
        measures=measured is not None,
        centred=measured is None or measured.centred,
        stores_gradient=out is not None,
        output=(out or x).tensor(lines.axis, lines.run),
    )
    arguments = {
        "x": x.arguments(),
        "steps": chain_arguments(steps),
        "sums": sums.address if sums else None,
        "products": products.address if products else None,
        "partials": partials,
        "out": optional_arguments(out),
        "lines": lines.arguments,
    }
    builder.launch(kernel, lines.blocks, arguments, lines.shared_totals * 2 * builder.moments_bytes)
    return (sums, products), Partials(partials, *shape)


def correct(
    builder: Builder, reading: Reading, norm: Norm, late: bool, store: View | None = None
) -> bool:
    """Fills the table of a `through_moments` step, and if `late` that of the norm before it.

    Returns whether the same pass could `store` the reading's third result.
    """
    rows, out = norm.rows, store and store.fold(norm.rows.cuts)
    parts, moments = _in_parts(builder, reading, *rows[:2], None, out, rows if late else None)
    if late:
        two_pass.finalize(builder, moments, rows.groups, norm.tables[0], rows.eps)
    correct_from(builder, norm, parts, moments if late else None)
    return out is not None


def correct_from(
    builder: Builder, norm: Norm, parts: Pair, moments: Partials | None = None
) -> None:
    """With `moments`, the products are those with the distance from each part's own mean."""
    rows, (own_table, table), elements, weight, affine = norm
    (sums, products), groups, late = parts, rows.groups, moments is not None
    assert sums and products
    sets, count, channels = sums.shape
    bias_gradient, weight_gradient = affine if rows.pooled else (None, None)
    kernel = kernels.Correction(
        weight=optional_tensor(weight, 1),
        centred=rows.centred,
        late=late,
        rewrites=late and weight is not None and not rows.pooled,
        pooled=rows.pooled,
        sum=bias_gradient.element if bias_gradient else "Real",
        product=weight_gradient.element if weight_gradient else "Real",
        group_threads=1 if count * channels // groups <= 4 else 32,
    )
    arguments = {
        "sums": sums.address,
        "products": products.address,
        "partials": moments and moments.address,
        "norm": own_table.address,
        "table": table.address,
        "bias_gradient": bias_gradient and bias_gradient.address,
        "weight_gradient": weight_gradient and weight_gradient.address,
        "weight": optional_arguments(weight),
        "count": elements // (sets * groups),
        "total_groups": sets * groups,
        "channels": channels,
        "pitch": sums.strides[1],
        "parts": count,
        "groups": divisor(groups),
        "group_channels": divisor(channels // groups),
    }
    builder.launch(
        kernel, ceil_div(sets * groups * kernel.group_threads, kernel.threads), arguments
    )
    if not rows.pooled:
        add_up_channels(builder, affine, parts)
