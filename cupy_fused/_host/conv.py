"""Convolution as one matrix product for each filter tap."""

from math import prod
from typing import Any

import numpy as np

from .._problem.gradients import adjoint
from .._problem.layout import Shape
from .._problem.ops import Convolution

_NUMPY_MODES: dict[str, Any] = {
    "zeros": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
    "symmetric": "symmetric",
}


def convolve(op: Convolution, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    grouped = weight.reshape(op.groups, weight.shape[0] // op.groups, *weight.shape[1:])
    return _scatter(op, x, grouped) if op.transposed else _gather(op, x, grouped)


def input_gradient(
    op: Convolution, gradient: np.ndarray, weight: np.ndarray, shape: Shape
) -> np.ndarray:
    result = convolve(adjoint(op, shape), gradient, weight)
    for axis, pair in enumerate(op.padding if op.padding_mode != "zeros" else (), 2):
        sources = np.pad(np.arange(shape[axis]), pair, _NUMPY_MODES[op.padding_mode])
        gathered = np.zeros((*result.shape[:axis], shape[axis], *result.shape[axis + 1 :]))
        np.add.at(gathered.swapaxes(0, axis), sources, result.swapaxes(0, axis))
        result = gathered
    return result


def weight_gradient(
    op: Convolution, x: np.ndarray, gradient: np.ndarray, shape: Shape
) -> np.ndarray:
    dense, shifted = (x, gradient) if op.transposed else (gradient, x)
    padded = _padded(op, shifted)

    def by_group(array: np.ndarray) -> np.ndarray:
        columns = len(array) * prod(array.shape[2:])
        return array.swapaxes(0, 1).reshape(op.groups, array.shape[1] // op.groups, columns)

    rows, result = by_group(dense), np.empty(shape)
    for tap in np.ndindex(shape[2:]):
        columns = by_group(padded[_reach(op, tap, dense.shape[2:])])
        result[..., *tap] = (rows @ columns.swapaxes(1, 2)).reshape(shape[:2])
    return result


def _padded(op: Convolution, x: np.ndarray) -> np.ndarray:
    return np.pad(x, ((0, 0), (0, 0), *op.padding), _NUMPY_MODES[op.padding_mode])


def _gather(op: Convolution, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    padded = _padded(op, x)
    result = np.zeros(op.result_shape)
    for tap in np.ndindex(weight.shape[3:]):
        result += _mix(weight[..., *tap], padded[_reach(op, tap, op.result_shape[2:])])
    return result


def _scatter(op: Convolution, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    sizes = list(zip(op.result_shape[2:], op.padding, strict=True))
    uncropped = np.zeros((*op.result_shape[:2], *(size + sum(pair) for size, pair in sizes)))
    for tap in np.ndindex(weight.shape[3:]):
        uncropped[_reach(op, tap, x.shape[2:])] += _mix(weight[..., *tap].swapaxes(1, 2), x)
    kept: list[Any] = [slice(before, before + size) for size, (before, _) in sizes]
    return uncropped[:, :, *kept]


def _reach(op: Convolution, tap: Shape, sizes: Shape) -> tuple[Any, ...]:
    """The index of the elements that one tap meets."""
    axes = zip(tap, sizes, op.stride, op.dilation, strict=True)
    return (..., *(slice(t * d, t * d + (size - 1) * s + 1, s) for t, size, s, d in axes))


def _mix(matrices: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Multiplies each group's channels by its (out, in) matrix."""
    groups, outs, ins = matrices.shape
    columns = x.reshape(x.shape[0], groups, ins, prod(x.shape[2:]))
    product = matrices * columns if ins == 1 else np.ascontiguousarray(matrices) @ columns
    return product.reshape(x.shape[0], groups * outs, *x.shape[2:])
