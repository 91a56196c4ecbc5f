"""The strides that eager PyTorch would give a call's result, so that the kernels write those.

Models call `view` on results, and each layer picks its format from the strides that reach it,
even those of axes of size one. So the strides are followed through one operation after another.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._call.checks import Checker
from .._problem import functions
from .._problem.layout import ITEM_SIZES, Shape, axis_order, dense_strides, float_type
from .._problem.operations import ChannelNorm, Convolution, NormInputs, RowNorm, StoredNorm
from .._problem.values import Argument, Value
from .._runtime import Array
from . import _compat

# How one of ATen's pools, reductions and the like lays out its result.
PACKED = "packed"
FOLLOWS = "follows"
"""Channels last if the input suggests that."""
LAST = "last"
SCALED = "scaled"
"""As a product of the input and a contiguous array with one channel."""


class _Value(NamedTuple):
    """A tensor without its data. Strides count elements."""

    shape: Shape
    strides: Shape
    dtype: str

    def packed(self, channels_last: bool = False) -> "_Value":
        order = axis_order(len(self.shape), channels_last)
        return self._replace(strides=dense_strides(self.shape, order))

    def is_packed(self, channels_last: bool = False) -> bool:
        """As `Tensor.is_contiguous`."""
        if channels_last and len(self.shape) not in (4, 5):
            return False
        axes = zip(self.shape, self.strides, self.packed(channels_last).strides, strict=True)
        return all(size == 1 or own == packed for size, own, packed in axes)

    def contiguous(self) -> "_Value":
        return self if self.is_packed() else self.packed()

    def is_dense(self) -> bool:
        """Packed in some order of its axes."""
        order = sorted(range(len(self.shape)), key=self.strides.__getitem__, reverse=True)
        axes = [axis for axis in order if self.shape[axis] != 1]
        packed = dense_strides(self.shape, axes)
        return all(self.strides[axis] == packed[axis] for axis in axes)

    def suggests_channels_last(self) -> bool:
        """As ATen's `suggest_memory_format`."""
        if len(self.shape) not in (4, 5) or self.strides[1] == 0:
            return False
        reach = 0
        for axis in reversed(axis_order(len(self.shape), True)):
            if self.strides[axis] < reach or (axis == 0 and reach == self.strides[1]):
                return False
            reach = self.strides[axis] * self.shape[axis]
        return True

    def with_axis(self, axis: int) -> "_Value":
        """As `Tensor.unsqueeze`."""
        shape, strides = list(self.shape), list(self.strides)
        strides.insert(axis, shape[axis] * strides[axis])
        shape.insert(axis, 1)
        return _Value(tuple(shape), tuple(strides), self.dtype)

    def without_axis(self, axis: int) -> "_Value":
        shape, strides = (each[:axis] + each[axis + 1 :] for each in (self.shape, self.strides))
        return _Value(shape, strides, self.dtype)

    def on(self, like: torch.Tensor) -> torch.Tensor:
        """For PyTorch to pick a backend by. It is never filled."""
        return like.new_empty_strided(self.shape, self.strides, dtype=getattr(torch, self.dtype))


def pytorch_strides(
    checker: Checker, operands_lead: bool, instance_norm: int | None, formats: Sequence[str] = ()
) -> Shape:
    """With `operands_lead`, an `Add(other)` stands for `other + value`, not `value + other`.

    `instance_norm` is the index of one among the operations, where it may look like a batch norm.
    `formats` has an entry for each step that changes the shape or looks along axes.
    """
    result = checker.result_layout().shape
    arrays = [_value_of(array) for array in checker.arguments.arrays]
    all_packed = LAST not in formats and all(each == each.packed() for each in arrays)
    if 0 in result or 0 in arrays[0].shape or all_packed:
        return dense_strides(result)

    x, values, remaining = checker.x.source, [arrays[0]], iter(formats)

    def strided(input: Any) -> Any:
        """None for a number."""
        if type(input) is Value:
            return values[input.index]
        return arrays[input.slot] if type(input) is Argument else None

    for place, (op, inputs) in enumerate(checker.nodes):
        given = list(map(strided, inputs))
        value = next(strided(each) for each in inputs if type(each) is Value)
        match op:
            case Convolution():
                value = _convolved(op, value, given[1], x)
            case functions.bias:
                pass
            case _ if op.stands_alone:
                shape = op.shape(value.shape)
                strides = shaped_strides(value.shape, value.strides, shape, next(remaining))
                value = _Value(shape, strides, value.dtype)
            case functions.add | functions.multiply if _is_per_channel(inputs[1], given[1], value):
                pass  # It is part of the norm before it.
            case functions.add | functions.multiply:
                pair = given[::-1] if operands_lead and all(given) else given
                value = _elementwise(value, [each or _Value((), (), value.dtype) for each in pair])
            case RowNorm(centred=False) if x.is_cpu or value.suggests_channels_last():
                value = _composite_rms_norm(op, NormInputs(*given))
            case RowNorm() | ChannelNorm(kind="instance"):
                value = value.packed()
            case ChannelNorm(kind="group"):
                value = value.packed(x.is_cpu and value.suggests_channels_last())
            case StoredNorm() if place == instance_norm:
                value = value.packed()
            case ChannelNorm() | StoredNorm():
                value = _batch_normed(NormInputs(*given), isinstance(op, ChannelNorm), x)
            case _:
                value = _elementwise(value, [each for each in given if each])
        values.append(value)
    return values[-1].strides


def shaped_strides(shape: Shape, strides: Shape, result: Shape, format: str) -> Shape:
    """Of a result of this shape. A 1-D pool runs as a 2-D one."""
    value, channels_last = _Value(shape, strides, ""), format == LAST
    if format == SCALED:
        scales = value._replace(shape=(shape[0], 1, *shape[2:])).packed()
        return _elementwise(value, [value, scales]).strides
    if format == FOLLOWS:
        channels_last = (value.with_axis(2) if len(shape) == 3 else value).suggests_channels_last()
    return dense_strides(result, axis_order(len(result), channels_last))


def pointwise_strides(shape: Shape, strides: Shape) -> Shape:
    """Of a function of this tensor alone."""
    value = _Value(shape, strides, "")
    return _elementwise(value, [value]).strides


def joins_channels_last(pieces: Sequence[torch.Tensor]) -> bool:
    """Whether their `cat` has the channels last."""
    return all(_Value(each.shape, each.stride(), "").suggests_channels_last() for each in pieces)


def _is_per_channel(input: Any, array: Any, value: _Value) -> bool:
    is_vector = type(input) is Argument and len(array.shape) == 1
    return is_vector and input.first_axis < len(value.shape) - 1


def _value_of(array: Array) -> _Value:
    strides = tuple(stride // ITEM_SIZES[array.dtype] for stride in array.strides)
    return _Value(array.shape, strides, float_type(array.dtype))


def _convolved(op: Convolution, value: _Value, weight: _Value, x: torch.Tensor) -> _Value:
    rank, unbatched = len(op.stride), len(value.shape) < len(op.result_shape)
    padding = [before if op.padding_mode == "zeros" else 0 for before, _ in op.padding]
    extras = [sum(pair) - 2 * own for pair, own in zip(op.padding, padding, strict=True)]
    if op.padding_mode != "zeros" or any(extras):  # PyTorch pads these in a pass of their own.
        keeps = op.padding_mode == "zeros" or (x.is_cpu and op.padding_mode != "circular")
        sizes = (size + extra for size, extra in zip(value.shape[-rank:], extras, strict=True))
        channels_last = keeps and not unbatched and value.suggests_channels_last()
        value = value._replace(shape=(*value.shape[:-rank], *sizes)).packed(channels_last)
    if unbatched:
        value = value.with_axis(0)

    dtype = "float32" if op.precision == "tf32" else op.precision
    result = _Value(op.result_shape, (), dtype).packed()
    stride, dilation = op.stride, op.dilation
    if rank == 1:  # It runs as a 2-D one, on a contiguous input.
        value, weight, result = (each.with_axis(2) for each in (value.contiguous(), weight, result))
        stride, padding, dilation = (1, *stride), [0, *padding], (1, *dilation)
    if value.suggests_channels_last() or weight.suggests_channels_last():
        pair = [each._replace(dtype=dtype).on(x) for each in (value, weight)]
        # Where only the output padding leaves a result, the backend's own check would refuse.
        padding = [0] * len(stride) if op.transposed else padding
        settings = stride, padding, dilation, op.transposed, [0] * len(stride), op.groups
        backend = _compat.select_conv_backend(*pair, None, *settings)
        chosen = _compat.conv_memory_format(pair[0], pair[1], backend)
        result = result.packed(chosen != torch.contiguous_format)
    result = result.without_axis(2) if rank == 1 else result
    return result.without_axis(0) if unbatched else result


def _composite_rms_norm(op: RowNorm, given: NormInputs) -> _Value:
    value = given.x
    scales = value._replace(shape=value.shape[: -op.axes] + (1,) * op.axes).packed()
    widened = _copied(value) if ITEM_SIZES[value.dtype] == 2 else value
    result = _elementwise(value, [widened, scales])
    if given.weight is not None:
        result = _elementwise(result, [result, given.weight])
    return result if value.suggests_channels_last() else result.contiguous()


def _batch_normed(given: NormInputs, training: bool, x: torch.Tensor) -> _Value:
    value = given.x
    if x.is_cpu:
        last = value.is_packed(channels_last=True) or value.suggests_channels_last()
        return value.packed(last and not value.is_packed())
    if _cudnn_takes(given, training, x):
        return value.packed(value.suggests_channels_last())
    return _copied(value)


def _cudnn_takes(given: NormInputs, training: bool, x: torch.Tensor) -> bool:
    if given.weight is None or given.bias is None:
        return False
    per_channel = [given.weight.on(x)] * 4
    backend = _compat.select_batch_norm_backend(given.x.on(x), *per_channel, training, 1e-5)
    return backend.name == "Cudnn"


def _copied(value: _Value) -> _Value:
    """As `torch.empty_like`."""
    return value if value.is_dense() else _interleaved(value, [value])


def _elementwise(value: _Value, operands: Sequence[_Value]) -> _Value:
    """As ATen's `TensorIterator`."""
    if all(each.shape == value.shape for each in operands):
        if all(each.is_packed() for each in operands):
            return value.packed()
        if len(value.shape) == 4 and all(each.is_packed(channels_last=True) for each in operands):
            return value.packed(channels_last=True)
        if value.is_dense() and all(each.strides == value.strides for each in operands):
            return value
    return _interleaved(value, operands)


def _interleaved(value: _Value, operands: Sequence[_Value]) -> _Value:
    """Dense. The first operand that moves along both of two axes says which is the faster."""
    shape = value.shape

    def step(operand: _Value, axis: int) -> int:
        there = -axis <= len(operand.shape) and operand.shape[axis] == shape[axis]
        return operand.strides[axis] if there else 0

    def is_faster(axis: int, other: int) -> bool | None:
        for operand in operands:
            own, others = step(operand, axis), step(operand, other)
            if own != 0 and others != 0 and (own != others or shape[axis] < shape[other]):
                return own <= others
        return None

    order: list[int] = []  # From the fastest axis, and counted from the end as in broadcasting.
    for axis in range(-1, -len(shape) - 1, -1):
        place = len(order)
        order.append(axis)
        for earlier in reversed(range(place)):
            faster = is_faster(axis, order[earlier])
            if faster is None:
                continue
            if not faster:
                break
            order[earlier], order[place], place = axis, order[earlier], earlier
    return value._replace(strides=dense_strides(shape, order[::-1]))
