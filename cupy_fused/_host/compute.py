"""Runs a Problem's operations one after another."""

from collections.abc import Sequence
from math import prod

import numpy as np

from .._problem import ops
from .activations import FUNCTIONS
from .conv import convolve


def compute(
    problem: ops.Problem,
    arrays: Sequence[np.ndarray],
    dtypes: Sequence[str],
    scalars: Sequence[float],
) -> None:
    """Writes the result and any running statistics. bfloat16 arrays are given as uint16."""
    if any(isinstance(op, ops.Expression) for op in problem.ops):
        raise RuntimeError(
            "Elementwise is CUDA code and needs a GPU, but this call is computed with NumPy; "
            "`python -m cupy_fused info` says why"
        )
    with np.errstate(all="ignore"):
        _Interpreter(arrays, dtypes, scalars).run(problem)


class _Interpreter:
    def __init__(
        self, arrays: Sequence[np.ndarray], dtypes: Sequence[str], scalars: Sequence[float]
    ) -> None:
        self.arrays = arrays
        self.dtypes = dtypes
        self.scalars = scalars
        # Held back until everything is computed, so that a failure leaves the arguments untouched.
        self.written: dict[int, np.ndarray] = {}

    def run(self, problem: ops.Problem) -> None:
        value = self.read(0).reshape(problem.shape)
        for op in problem.ops:
            if value.size or isinstance(op, ops.Convolution):
                value = self.apply(op, value)
        self.write(problem.out, value)
        for slot, stored in self.written.items():
            self.arrays[slot][...] = stored

    def apply(self, op: ops.Op, value: np.ndarray) -> np.ndarray:
        match op:
            case ops.Map():
                return FUNCTIONS[op.function](value, *(self.scalars[i] for i in op.scalars))
            case ops.Combine():
                return FUNCTIONS[op.function](value, self.along(op.operand, op.first_axis, value))
            case ops.Convolution():
                return convolve(op, value, self.read(op.weight))
            case ops.StoredNorm():
                variance = self.along(op.variance, 1, value) + self.scalars[op.eps]
                scaled = (value - self.along(op.mean, 1, value)) / np.sqrt(variance)
                return self.affine(op, scaled, 1)
            case ops.RowNorm():
                rows = value.reshape(-1, prod(value.shape[-op.axes :]))
                centred = _centre(rows, (1,))[1] if op.centred else rows
                variance = np.square(centred).mean(1, keepdims=True)
                scaled = centred / np.sqrt(variance + self.scalars[op.eps])
                return self.affine(op, scaled.reshape(value.shape), value.ndim - op.axes)
            case ops.ChannelNorm():
                return self.affine(op, self.measure_and_scale(op, value), 1)
        raise AssertionError(op)

    def measure_and_scale(self, op: ops.ChannelNorm, value: np.ndarray) -> np.ndarray:
        axes = (0, 2) if op.pooled else (2,)
        mean, centred = _centre(value.reshape(len(value), op.groups, -1), axes)
        variance = np.square(centred).mean(axes, keepdims=True)
        if op.update is not None:
            count = value.size // mean.size
            momentum = self.scalars[op.update.momentum]
            unbiased = variance * count / (count - 1)
            for slot, measured in ((op.update.mean, mean), (op.update.variance, unbiased)):
                self.write(
                    slot, (1 - momentum) * self.read(slot) + momentum * measured.mean((0, 2))
                )
        return (centred / np.sqrt(variance + self.scalars[op.eps])).reshape(value.shape)

    def affine(
        self, op: ops.StoredNorm | ops.RowNorm | ops.ChannelNorm, value: np.ndarray, axis: int
    ) -> np.ndarray:
        if op.weight is not None:
            value *= self.along(op.weight, axis, value)
        if op.bias is not None:
            value += self.along(op.bias, axis, value)
        return value

    def along(self, slot: int, first_axis: int, value: np.ndarray) -> np.ndarray:
        operand = self.read(slot)
        return operand.reshape(operand.shape + (1,) * (value.ndim - first_axis - operand.ndim))

    def read(self, slot: int) -> np.ndarray:
        array = self.written.get(slot, self.arrays[slot])
        if self.dtypes[slot] == "bfloat16":
            array = np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)
        return array.astype(np.float64)

    def write(self, slot: int, value: np.ndarray) -> None:
        target = self.arrays[slot]
        value = value.reshape(target.shape)
        is_bfloat = self.dtypes[slot] == "bfloat16"
        self.written[slot] = _bfloat_bits(value) if is_bfloat else value.astype(target.dtype)


def _centre(sets: np.ndarray, axes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The means over `axes`, and the data less them. Constant data gives exact zeros."""
    pivot = sets[tuple(slice(1 if axis in axes else None) for axis in range(sets.ndim))]
    mean = pivot + (sets - pivot).mean(axes, keepdims=True)
    centred = sets - mean
    centred -= centred.mean(axes, keepdims=True)
    return mean, centred


def _bfloat_bits(value: np.ndarray) -> np.ndarray:
    bits = value.astype(np.float32).view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(value), 0x7FC0, nearest_even).astype(np.uint16)
