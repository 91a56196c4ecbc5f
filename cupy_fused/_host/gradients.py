"""Runs a Problem's operations forward, keeping each input, and then backward."""

import numpy as np

from .._problem import ops
from .._problem.gradients import Gradients, first_wanted
from .conv import input_gradient, weight_gradient
from .interpreter import Interpreter
from .slopes import BACK_THROUGH


class Differentiator(Interpreter):
    def differentiate(self, gradients: Gradients) -> None:
        problem = gradients.forward
        self.targets = dict(gradients.targets)
        for target in self.targets.values():
            self.write(target, np.zeros(self.arrays[target].shape))
        gradient = self.read(problem.out).reshape(problem.result_shape)
        values = [self.read(0).reshape(problem.shape)]
        if not gradient.size:
            return
        for op in problem.ops[:-1]:
            values.append(self.apply(op, values[-1]))
        first = first_wanted(problem, self.targets)
        for index in reversed(range(max(0, first), len(problem.ops))):
            if not gradient.size:
                return
            gradient = self.back(problem.ops[index], values[index], gradient, index > first)
        self.deliver(0, gradient, gradient.ndim - self.arrays[0].ndim)

    def back(self, op: ops.Op, x: np.ndarray, gradient: np.ndarray, passes: bool) -> np.ndarray:
        """The gradient at the operation's input `x`, which only counts if it `passes`."""
        match op:
            case ops.Map():
                parameters = (self.scalars[i] for i in op.scalars)
                return BACK_THROUGH[op.function](gradient, x, *parameters)
            case ops.Combine(function="mul_scalar"):
                return self.back_through_affine(op.operand, None, x, gradient, op.first_axis)
            case ops.Combine():
                return self.back_through_affine(None, op.operand, x, gradient, op.first_axis)
            case ops.Convolution():
                if op.weight in self.targets:
                    shape = self.arrays[op.weight].shape
                    self.write(self.targets[op.weight], weight_gradient(op, x, gradient, shape))
                return input_gradient(op, gradient, self.read(op.weight), x.shape) if passes else x
            case ops.StoredNorm() | ops.RowNorm() | ops.ChannelNorm():
                return self.back_through_norm(op, x, gradient)
        raise AssertionError(op)

    def back_through_norm(self, op: ops.Norm, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        scaled, deviation, axes = self.standardize(op, x)
        gradient = self.back_through_affine(
            op.weight, op.bias, scaled.reshape(x.shape), gradient, self.affine_axis(op, x)
        ).reshape(scaled.shape)
        if axes:
            centred = not isinstance(op, ops.RowNorm) or op.centred
            drift = gradient.mean(axes, keepdims=True) if centred else 0
            gradient = gradient - drift - scaled * (gradient * scaled).mean(axes, keepdims=True)
        return (gradient / deviation).reshape(x.shape)

    def back_through_affine(
        self, factor: int | None, term: int | None, x: np.ndarray, gradient: np.ndarray, axis: int
    ) -> np.ndarray:
        self.deliver(term, gradient, axis)
        if factor is None:
            return gradient
        self.deliver(factor, gradient * x, axis)
        return gradient * self.along(factor, axis, x)

    def deliver(self, slot: int | None, gradient: np.ndarray, first_axis: int) -> None:
        """Sums over the axes along which the array was broadcast."""
        if slot in self.targets:
            sizes = enumerate(self.arrays[slot].shape, first_axis)
            kept = {axis for axis, size in sizes if size != 1}
            summed = tuple(axis for axis in range(gradient.ndim) if axis not in kept)
            target = self.targets[slot]
            earlier = self.read(target)
            self.write(target, np.asarray(earlier + gradient.sum(summed).reshape(earlier.shape)))
