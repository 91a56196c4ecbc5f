"""A layer at sizes other than the one that it was called with. For planning only."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from ..._problem.layout import Shape, axis_order, dense_strides
from ..chains import Chain
from ..launch import Address
from ..views import CHANNEL, INNER, SAMPLE, View
from .axes import Axis, Phasing
from .passes import Pass
from .tile_maps import has_rows


class Size(NamedTuple):
    extent: int
    """Of the result, along each spatial axis."""
    positions: int = 0
    """Of the whole batch, roughly. There is at least one sample."""
    general: bool = False
    """Whether to rule out the shortcuts that only some sizes can take."""


def resized(one: Pass, size: Size) -> Pass:
    """Every size of one layer gives an equal result."""
    op, rank = one.op, len(one.x.shape) - 2
    phased = op.transposed and max(op.stride) > 1
    axes = [
        _axis(axis, size.extent, pair, op.transposed, phased)
        for axis, pair in zip(one.axes[-rank:], op.padding, strict=True)
    ]
    samples = max(1, size.positions // size.extent**rank)
    x = _dense(one.x, (samples, one.x.shape[CHANNEL], *(axis.input_size for axis in axes)))
    gaps = size.general or one.x.strides[-1] > 1
    axes = [
        axis._replace(input_stride=stride * (1 + gaps))
        for axis, stride in zip(axes, x.strides[2:], strict=True)
    ]
    # One position more than the pass computes makes the output broken.
    positions = size.extent**rank * (prod(op.stride) if phased else 1) + size.general
    return replace(
        one,
        op=replace(op, result_shape=()),
        axes=(*one.axes[:-rank], *axes),
        x=x,
        out=_dense(one.out, (samples, one.out.shape[CHANNEL], positions)),
        pre=_outline(one.pre),
        post=_outline(one.post),
        may_normalize=one.may_normalize and not size.general,
    )


def with_channels_last(view: View) -> View:
    strides = dense_strides(view.shape, axis_order(len(view.shape), True))
    return View(Address(view.address.slot), view.shape, strides, view.dtype)


def _axis(axis: Axis, outputs: int, pair: tuple[int, int], transposed: bool, phased: bool) -> Axis:
    taps = max(axis.tap_counts)
    before, after = (0, 0) if phased else (axis.padding,) * 2 if transposed else pair
    inputs = max(2, (outputs - 1) * axis.stride + (taps - 1) * axis.dilation + 1 - before - after)
    plain = Axis(inputs, outputs, taps, axis.stride, axis.dilation, before)
    count, stride = axis.phasing[:2]
    return plain._replace(
        tap_counts=axis.tap_counts,
        bundle=axis.bundle,
        short_phases=axis.short_phases,
        phasing=Phasing(count, stride, long_phases=axis.phasing.long_phases),
    )


def _dense(view: View, shape: Shape) -> View:
    strides = dense_strides(shape, axis_order(len(shape), view.strides[CHANNEL] == 1))
    alignment = view.longest_run(CHANNEL, shape[CHANNEL]) * view.item_size
    if not has_rows(view):  # Then the copy engine must not take the other sizes either.
        alignment = min(alignment, 8)
    return View(Address(view.address.slot), shape, strides, view.dtype, alignment)


def _outline(chain: Chain) -> Chain:
    """Of each operand only its identity, its type, and which epilogues can take it."""

    def outlined(view: View) -> View:
        if view.strides[INNER]:
            strides = 0, int(has_rows(view)), 16
        else:
            strides = int(view.strides[SAMPLE] != 0), 0, 0
        return View(Address(view.address.slot), (1, 2, 2), strides, view.dtype)

    return tuple(step.with_operands(outlined) for step in chain)
