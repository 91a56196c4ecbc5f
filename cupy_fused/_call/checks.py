"""Turns the arguments of a public call into a checked Problem."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Number as AnyNumber
from typing import Any

from .._problem import complex_numbers, conv, functions, jumps, norm, precision, scalars, shapes
from .._problem import steps as step_rules
from .._problem.gradients import Gradients, check_differentiable, with_kept
from .._problem.kept import Kept
from .._problem.layout import (
    COMPLEX_TYPES,
    WIDE_INTEGERS,
    WIDE_TYPES,
    Layout,
    Parameter,
    Shape,
    axis_order,
    dense_strides,
    float_type,
    is_channels_last,
    part_type,
)
from .._problem.operations import (
    ChannelNorm,
    Convolution,
    Expression,
    MaxPooling,
    NormAlong,
    NormInputs,
    RowNorm,
    SoftmaxAlong,
    StoredNorm,
)
from .._problem.operations.adjoint import Adjoint
from .._problem.problem import Problem
from .._problem.terms import FUNCTIONS
from .._problem.values import Argument, Node, Number, Operation, Value, leaves
from .._runtime import Prepared
from ..steps import (
    Add,
    AvgPool,
    BatchNorm,
    Clamp,
    Elementwise,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    LeakyReLU,
    MaxPool,
    Mul,
    Reduce,
    RMSNorm,
    Softmax,
    Traced,
    Upsample,
)
from .arguments import Arguments, Role
from .signature import Signature
from .tracing import listed


class Checker:
    """Builds the graph. Each operation takes the last value, and makes the next."""

    def __init__(self, signature: Signature, x: object, merges_views: bool = True) -> None:
        self.arguments = Arguments(signature, merges_views)
        self.arguments.add("x", x, Role.INPUT)
        self.x = self.arguments.arrays[0]
        self.convolves = False
        self.filters = False
        """Then `out` may have any type, and may be exactly `x`."""
        self.result_type: str | None = None
        """In place of the one that follows from `x`. Autocast then has no say."""
        self.input_shape = self.shape = self.x.shape
        self.lost_axes = 0
        """How many fewer the result has than `x`."""
        self.nodes: list[Node] = []
        self.scalars: list[float] = []
        self.is_complex = self.x.dtype in COMPLEX_TYPES
        """Whether the last value is."""
        self.wide = self.x.dtype in WIDE_TYPES
        """Whether something that is known by now needs arithmetic in float64."""
        self.types: tuple[str, str] | None = None
        """Of a convolution's operands and of the result, if they do not follow from the arrays."""

    def expect_convolution(self, rank: int) -> None:
        self.convolves = self.arguments.takes_complex = True
        self.input_shape = self.shape = conv.batched_shape(self.x.shape, rank)

    def expect_any_rank(self) -> None:
        self.input_shape = self.shape = self.x.shape or (1,)

    def then(self, op: Operation, *others: object) -> None:
        self._append(Node(op, (Value(len(self.nodes)), *others)))

    def number(self, value: float) -> Number:
        self.scalars.append(float(value))
        return Number(len(self.scalars) - 1)

    def steps(self, where: str, steps: object) -> None:
        for step in listed(steps):
            self._step(where, step)
            if self.is_complex and not isinstance(step, Add | Mul):
                kind = "a function" if isinstance(step, Traced) else repr(step)
                raise TypeError(
                    f"{where} has {kind}, which takes no complex value or operand; of the steps, "
                    "only Add and Mul do, in a convolution or a filter"
                )

    def convolve(
        self, weight: object, bias: object, asked: object, settings: conv.Settings
    ) -> None:
        self._convolution(self.arguments.add("weight", weight, Role.PARAMETER), asked, settings)
        if term := self._per_channel("bias", bias):
            self.then(functions.bias, term)

    def adjoint(
        self, rank: int, size: object, weight: object, asked: object, settings: conv.Settings
    ) -> None:
        """Of the convolution of an input of this size. `x` has the shape of its result."""
        sizes = scalars.sizes("input_size", size)
        unbatched = rank + 2 - len(sizes)
        if unbatched not in (0, 1) or len(sizes) != len(self.x.shape):
            raise ValueError(
                f"input_size and grad_output must both have {rank + 2} axes, or {rank + 1} without "
                f"a batch; got {sizes} and shape {self.x.shape}"
            )
        self.expect_convolution(rank)
        self.shape = shape = (1,) * unbatched + sizes
        try:
            self.convolve(weight, None, asked, settings)
        except ValueError as error:
            raise ValueError(f"for an x of input_size {sizes}: {error}") from None
        upstream = Parameter("grad_output", 0, self.x.shape)
        norm.check_shape(upstream, self.shape[unbatched:], "that of the convolution's result")
        forward, inputs = self.nodes[-1]
        assert isinstance(forward, Convolution)
        conv.check_phases(forward.stride, "the gradient of a convolution's input")
        self.nodes[-1], self.shape = Node(Adjoint.of(forward, shape), inputs), shape

    def row_norm(
        self, normalized_shape: object, weight: object, bias: object, eps: object, centred: bool
    ) -> None:
        if eps is None and not centred:
            eps = self._machine_eps()
        row = norm.row_shape(self.shape, normalized_shape)
        place = len(self.shape) - len(row), row, "that of normalized_shape"
        affine = self._optional("weight", weight, *place), self._optional("bias", bias, *place)
        self._norm(RowNorm(len(row), centred), *affine, self._eps(eps))

    def group_norm(self, name: str, step: GroupNorm) -> None:
        norm.channel_count(name, self.shape)
        groups = norm.group_count(step.num_groups, self.shape)
        self._norm(ChannelNorm("group", groups), *self._affine(name, step), self._eps(step.eps))

    def channel_norm(self, name: str, step: BatchNorm, pooled: bool) -> None:
        """Batch norm when `pooled`, else instance norm."""
        if pooled and self.shape == (0,):  # As in PyTorch, which then looks at nothing else.
            for field in ("running_mean", "running_var", "weight", "bias"):
                if (array := getattr(step, field)) is not None:
                    self.arguments.add(f"{name}'s {field}", array, Role.PARAMETER)
            return
        channels = norm.channel_count(name, self.shape)
        switch = "training" if pooled else "use_input_stats"
        measures = scalars.flag(switch, step.training)
        has_mean, has_variance = step.running_mean is not None, step.running_var is not None
        norm.check_running_pair(has_mean, has_variance, measures, switch)
        role = Role.UPDATED if measures else Role.STATISTIC
        mean = self._per_channel(f"{name}'s running_mean", step.running_mean, role)
        variance = self._per_channel(f"{name}'s running_var", step.running_var, role)
        inputs = *self._affine(name, step), self._eps(step.eps, measures), mean, variance
        if not measures:
            self._norm(StoredNorm(), *inputs)
            return
        if mean and mean == variance and channels:
            raise ValueError("running_mean and running_var are the same array; pass two")
        momentum = mean and self.number(scalars.real("momentum", step.momentum))
        norm.check_measurable(name, self.shape, pooled)
        self._norm(ChannelNorm("batch" if pooled else "instance", channels), *inputs, momentum)

    def result_layout(self) -> Layout:
        x_strides = (0,) * (len(self.input_shape) - len(self.x.shape)) + self.x.strides
        keeps_rank = len(self.shape) == len(self.input_shape)
        channels_last = keeps_rank and is_channels_last(self.input_shape, x_strides)
        unbatched = self._hidden_axes()
        strides = dense_strides(self.shape, axis_order(len(self.shape), channels_last))
        return Layout(self.shape[unbatched:], strides[unbatched:], self._settle_types())

    def problem(self, backward: bool = False) -> Problem:
        """For a caller that only looks at the graph."""
        return self._problem(self._settle_types(), len(self.arguments.arrays), backward)

    def finish(self, out: object) -> Prepared:
        arguments, layout = self.arguments, self.result_layout()
        target = len(arguments.arrays)
        if out is not None:
            target = arguments.add_out(out, layout, self.convolves, self.filters)
        arguments.check()
        problem = self._problem(layout.dtype, target)
        tracked = arguments.tracked_slots()
        check_differentiable(problem, tracked)
        result = layout if out is None else None
        return arguments.prepare(problem, self.numbers(), result, recorded=bool(tracked))

    def finish_gradients(
        self,
        upstream: object,
        pairs: Sequence[tuple[object, object]],
        kept: Sequence[tuple[Kept, object]] = (),
        terms: Sequence[object] = (),
    ) -> Prepared:
        arguments = self.arguments

        def slot_of(name: str, array: object) -> int:
            return arguments.add(name, array, Role.OPERAND).slot

        slot = slot_of("the result's gradient", upstream)
        targets = tuple(
            (arguments.slot_of(source), arguments.add("a gradient", target, Role.OUT).slot)
            for source, target in pairs
        )
        problem = self._problem(self._settle_types(), slot, backward=True)
        check_differentiable(problem, dict(targets))
        problem = with_kept(problem, [(each, slot_of("a saved tensor", a)) for each, a in kept])
        task = Gradients(problem, targets, tuple(slot_of("a gradient", each) for each in terms))
        return arguments.prepare(task, self.numbers(), None)

    def finish_weight_gradient(
        self, size: object, upstream: object, asked: object, settings: conv.Settings
    ) -> Prepared:
        """The new array stands in for the weight too, whose values do not matter."""
        arguments = self.arguments
        gradient = arguments.add("grad_output", upstream, Role.OPERAND)
        self.is_complex |= arguments.arrays[gradient.slot].dtype in COMPLEX_TYPES
        shape = scalars.sizes("weight_size", size)
        weight = Parameter("weight_size", len(arguments.arrays), shape)
        self._convolution(weight, asked, settings, other_factor=gradient.slot)
        expected, _, dtype, _ = self.result_layout()
        norm.check_shape(gradient, expected, "that of the convolution's result")
        arguments.check()
        if arguments.tracked_slots():
            raise NotImplementedError(
                "the weight gradients of cupy_fused.grad have none of their own; call under "
                "torch.no_grad(), or pass detached tensors"
            )
        problem = self._problem(dtype, gradient.slot, backward=True)
        task = Gradients(problem, ((weight.slot, weight.slot),))
        result = Layout(shape, dense_strides(shape), dtype)
        return arguments.prepare(task, self.numbers(), result)

    def _problem(self, dtype: str, out: int, backward: bool = False) -> Problem:
        """Only the forward kernels can use a wide parameter in float32 arithmetic."""
        given = (array.dtype for array in self.arguments.arrays)
        wide = self.wide or (backward and any(each in WIDE_TYPES for each in given))
        if wide:
            self._round_operands_to("float64")
        return Problem(self.input_shape, jumps.with_exact_quotients(self.nodes), dtype, out, wide)

    def numbers(self) -> list[float]:
        return jumps.as_compared(self.scalars, self.nodes, self.x.dtype, self.wide)

    def _convolution(
        self,
        weight: Parameter,
        asked: object,
        settings: conv.Settings,
        other_factor: int | None = None,
    ) -> None:
        conv.check_precision(asked)
        if len(self.shape) < len(self.input_shape):
            raise ValueError(
                f"pre leaves a value of shape {self.shape}, but the convolution needs "
                f"{len(self.input_shape)} axes; pass keepdims=True to Reduce"
            )
        factor = self.arguments.arrays[weight.slot if other_factor is None else other_factor]
        value = "complex64" if self.is_complex else self.x.dtype
        operands = "float64" if self.wide else precision.product_type(value, factor.dtype)
        if self.types is not None:
            operands = self.types[0]
        if operands == "float32" and (asked or self.x.library.precision(self.x)) == "tf32":
            operands = "tf32"
        convolution = conv.convolution(self.shape, weight, operands, settings)
        self.then(convolution, Argument(weight.slot, None))
        self.shape = convolution.result_shape

    def _settle_types(self) -> str:
        """The result's type. Under autocast, also lowers the convolution's precision."""
        if self.result_type is not None:
            return self.result_type
        if self.types is not None:
            return self.types[1]
        if self.is_complex:  # Which autocast leaves alone.
            return "complex128" if part_type(self.x.dtype) == "float64" else "complex64"
        types = self.x.library.autocast(self.nodes, self.arguments.arrays)
        if types is None:
            return float_type(self.x.dtype)
        operands, result = types
        self._round_operands_to(operands)
        return result

    def _round_operands_to(self, operands: str) -> None:
        for index, (op, inputs) in enumerate(self.nodes):
            if isinstance(op, Convolution):
                self.nodes[index] = Node(replace(op, precision=operands), inputs)

    def _step(self, where: str, step: object) -> None:
        name = f"{where}={type(step).__name__}"
        role = Role.OPERAND if where == "pre" else Role.POST_OPERAND
        match step:
            case str():
                settings = step_rules.activation(where, step)
                self.then(FUNCTIONS[step], *map(self.number, settings))
            case LeakyReLU():
                slope = scalars.real("negative_slope", step.negative_slope)
                self.then(functions.leaky_relu, self._factor(slope))
            case Clamp():
                low = -math.inf if step.min is None else scalars.real("min", step.min)
                high = math.inf if step.max is None else scalars.real("max", step.max)
                self.then(functions.clamp, self.number(low), self.number(high))
            case Add() | Mul():
                self._arithmetic(f"{name}'s value", step, role)
            case Traced():
                self._function(f"the function in {where}", step, role)
            case Elementwise():
                operands = [
                    self._operand(f"{name}'s {key}", value, Role.OPERAND)
                    for key, value in step.operands.items()
                ]
                self.then(Expression(step.expression, tuple(step.operands)), *operands)
            case BatchNorm():
                self.channel_norm(name, step, pooled=True)
            case GroupNorm():
                self.group_norm(name, step)
            case InstanceNorm():
                measured = BatchNorm(
                    None, None, step.weight, step.bias, training=True, eps=step.eps
                )
                self.channel_norm(name, measured, pooled=False)
            case MaxPool() | AvgPool():
                self._pool(name, step)
            case Upsample():
                scaling = step.scale_factor, step.mode, step.align_corners
                self._reshape(shapes.upsampling(name, self.shape, *scaling))
            case Reduce():
                self._reduce(name, step)
            case Softmax():
                self.then(SoftmaxAlong(shapes.axes_of(name, self.shape, step.axis)))
            case LayerNorm() | RMSNorm():
                self._norm_along(name, step)
            case _:
                raise TypeError(
                    f"{where} takes steps, such as 'relu', Add(residual) or a function of the "
                    f"value, or a sequence of them; got {type(step).__name__}"
                )

    def _pool(self, name: str, step: MaxPool | AvgPool) -> None:
        dilation = step.dilation if isinstance(step, MaxPool) else 1
        settings = step.kernel_size, step.stride, step.padding, dilation, step.ceil_mode
        windows = shapes.pool_windows(name, self.shape, *settings)
        if isinstance(step, MaxPool):
            self._reshape(MaxPooling(windows))
        else:
            self._reshape(shapes.average_pooling(name, windows, step.count_include_pad))

    def _reduce(self, name: str, step: Reduce) -> None:
        op = shapes.reduction(name, self.shape, step.kind, step.axis, step.keepdims)
        if not op.keepdims:
            self.lost_axes += sum(axis >= self._hidden_axes() for axis in op.axes)
        self._reshape(op)

    def _reshape(self, op: Operation) -> None:
        self.then(op)
        self.shape = op.shape(self.shape)

    def _hidden_axes(self) -> int:
        """1 if the value has a first axis that the result lacks, as an unbatched call's does."""
        return len(self.shape) + self.lost_axes - len(self.x.shape)

    def _norm_along(self, name: str, step: LayerNorm | RMSNorm) -> None:
        axes, centred = shapes.axes_of(name, self.shape, step.axis), isinstance(step, LayerNorm)
        sizes = tuple(self.shape[i] if i in axes else 1 for i in range(axes[0], axes[-1] + 1))
        place = axes[0], sizes, f"to lie along axis={step.axis} of {self.shape}"
        weight = self._optional(f"{name}'s weight", step.weight, *place)
        bias = self._optional(f"{name}'s bias", getattr(step, "bias", None), *place)
        eps = self._eps(self._machine_eps() if step.eps is None and not centred else step.eps)
        if axes[0] == len(self.shape) - len(axes):
            self._norm(RowNorm(len(axes), centred), weight, bias, eps)
            return
        self.then(NormAlong(axes, centred), eps)
        for function, array in ((functions.multiply, weight), (functions.add, bias)):
            if array:
                self.then(function, array)

    def _machine_eps(self) -> float:
        return 2.0**-52 if self.x.dtype == "float64" else 2.0**-23

    def _arithmetic(self, name: str, step: Add | Mul, role: Role) -> None:
        value, adds = step.value, isinstance(step, Add)
        if self.arguments.takes_complex and scalars.is_complex(value) and step.axis is None:
            op = complex_numbers.add_complex if adds else complex_numbers.multiply_complex
            self.then(op, self._factor(value.real), self._factor(value.imag))
            self.is_complex = True
        else:
            operand = self._operand(name, value, role, step.axis)
            self.then(functions.add if adds else functions.multiply, operand)

    def _function(self, name: str, step: Traced, role: Role) -> None:
        counted = sum(isinstance(each, AnyNumber) for each in step.operands)
        step_rules.check_function_size(name, len(step.code), len(step.operands) - counted, counted)
        start = len(self.nodes)
        inputs: dict[int, Any] = {i: Value(start + i) for i in range(len(step.code))}
        for function, *references in step.code:
            for place, each in enumerate(references):
                if each not in inputs:
                    operand = step.operands[~each]
                    has_axes = len(getattr(operand, "shape", ())) > 0
                    is_slope = has_axes and (function, place) == ("prelu", 1)
                    axis = min(1, len(self.shape) - 1) if is_slope else None
                    inputs[each] = self._operand(f"an operand of {name}", operand, role, axis)
            self._append(Node(FUNCTIONS[function], tuple(map(inputs.get, references))))

    def _append(self, node: Node) -> None:
        self.nodes.append(node)
        slots = {array.slot for array in leaves([node], Argument)}
        arrays = (array for slot, array in enumerate(self.arguments.arrays) if slot in slots)
        self.is_complex |= any(array.dtype in COMPLEX_TYPES for array in arrays)

    def _norm(self, op: Operation, *others: Any) -> None:
        self.then(op, *NormInputs(None, *others)[1:])

    def _operand(
        self, name: str, value: object, role: Role, axis: int | None = None
    ) -> Argument | Number:
        if isinstance(value, AnyNumber):
            if axis is not None:
                raise ValueError(f"{name} must be a 1-D array when axis is given, got {value}")
            return self._factor(scalars.real(name, value))
        operand = self.arguments.add(name, value, role)
        self.wide |= self.arguments.arrays[operand.slot].dtype in WIDE_INTEGERS
        return Argument(operand.slot, step_rules.first_axis(operand, axis, self.shape))

    def _factor(self, value: float) -> Number:
        """A number that is computed with, and so must keep its size."""
        self.wide |= precision.is_beyond_float32(value)
        return self.number(value)

    def _eps(self, given: object, measures: bool = True) -> Number:
        eps = scalars.epsilon("eps", given)
        self.wide |= measures and eps < precision.LEAST_FLOAT32_EPS
        return self._factor(eps)

    def _affine(self, name: str, step: BatchNorm | GroupNorm) -> tuple[Argument | None, ...]:
        weight = self._per_channel(f"{name}'s weight", step.weight)
        return weight, self._per_channel(f"{name}'s bias", step.bias)

    def _per_channel(
        self, name: str, array: object, role: Role = Role.PARAMETER
    ) -> Argument | None:
        return self._optional(name, array, 1, self.shape[1:2], "one value per channel", role)

    def _optional(
        self,
        name: str,
        array: object,
        first_axis: int,
        shape: Shape,
        meaning: str,
        role: Role = Role.PARAMETER,
    ) -> Argument | None:
        if array is None:
            return None
        parameter = self.arguments.add(name, array, role)
        norm.check_shape(parameter, shape, meaning)
        return Argument(parameter.slot, first_axis)
