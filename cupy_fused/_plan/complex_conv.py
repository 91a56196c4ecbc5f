"""A complex convolution as a real one, in which each channel becomes two.

A weight w = a + ib then becomes the matrix [[a, -b], [b, a]], or for a real input its first column.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from .._problem.complex_numbers import is_complex_work
from .._problem.functions import add
from .._problem.layout import COMPLEX_TYPES, WIDE_TYPES, Shape, axis_order, is_channels_last
from .._problem.operations import Convolution
from .._problem.operations.adjoint import Adjoint
from .._problem.problem import Problem
from .._problem.values import Nodes, sections
from . import complex_steps
from .adjoint import spread
from .builder import Builder
from .chains import Chain, Step, operands_of
from .complex_parts import Parts, every_other, with_parts
from .complex_steps import Arithmetic
from .conv.dispatch import Convolver
from .conv.narrowing import narrowed
from .slots import Slots
from .views import CHANNELS_SECOND, View

# A bias and a residual.
_MOST_FUSED_TERMS = 2


def real_start(slots: Slots, problem: Problem) -> tuple[Problem, list[Nodes]]:
    """What is computed before anything is complex, into a further slot, and the other sections."""
    parts, count = sections(problem.nodes), 0
    dtypes = [view.dtype for view in slots.views]
    if dtypes[0] not in COMPLEX_TYPES:
        count = next(at for at, part in enumerate(parts) if is_complex_work(part, dtypes))
    nodes = problem.nodes[: sum(map(len, parts[:count]))]
    return replace(problem, nodes=nodes, dtype=problem.real, out=len(slots.views)), parts[count:]


def add_stages(builder: Builder, slots: Slots, parts: Sequence[Nodes], x: View, out: View) -> None:
    at = place_of_convolution(parts)
    if at is None:
        complex_steps.apply(builder, slots, parts, x, out)
        return
    pre = [Arithmetic.of(slots, part, x.shape) for part in parts[:at]]
    post = [Arithmetic.of(slots, part, out.shape) for part in parts[at + 1 :]]
    convolution = RealConvolution(builder, slots, parts[at], x, pre)
    target = Parts.of(out).as_channels()
    terms = [step.array.as_channels() for step in post if step.array and not step.multiplies]
    fused = [Step.of(add, term) for term in terms if term]
    if target and target.fold(CHANNELS_SECOND) and len(post) == len(fused) <= _MOST_FUSED_TERMS:
        convolution.launch(fused, target)
    else:
        complex_steps.launch(builder, convolution.result(out), post, Parts.of(out))


def place_of_convolution(parts: Sequence[Nodes]) -> int | None:
    return next((at for at, part in enumerate(parts) if not part[0].op.pointwise), None)


def in_channels(builder: Builder, value: View, steps: Sequence[Arithmetic]) -> View:
    """The value after the steps, with its parts as channels."""
    view = None if steps else Parts.of(value).as_channels()
    if view is None:
        view = room_for_parts(builder, value.shape, value)
        complex_steps.launch(builder, Parts.of(value), steps, Parts.in_channels(view))
    complex_steps.widen_index(builder, [view])
    return view


def room_for_parts(builder: Builder, shape: Shape, like: View) -> View:
    order = axis_order(len(shape), is_channels_last(like.shape, like.strides))
    view = builder.dense(with_parts(shape), builder.real_type, order)
    complex_steps.widen_index(builder, [view])
    return view


class RealConvolution:
    """Each factor is made when it is first needed."""

    def __init__(
        self, builder: Builder, slots: Slots, section: Nodes, x: View, pre: Sequence[Arithmetic]
    ) -> None:
        op, (_, weight) = section[0]
        assert isinstance(op, Convolution)
        self.op = replace(op, result_shape=with_parts(op.result_shape))
        self.has_complex_input = bool(pre) or x.dtype in COMPLEX_TYPES
        self._builder, self._x, self._pre = builder, x, pre
        self._weight, self._shape = slots.views[weight.slot], op.result_shape
        self._out_axis = int(op.transposed)

    @cached_property
    def x(self) -> View:
        return in_channels(self._builder, self._x, self._pre) if self.has_complex_input else self._x

    @cached_property
    def matrix(self) -> View:
        matrix = self.new_matrix()
        for column in self.columns(matrix):
            weight = Parts.of(self._weight)._replace(conjugated=column.conjugated)
            complex_steps.launch(self._builder, weight, [], column)
        return matrix

    def new_matrix(self) -> View:
        shape = with_parts(self._weight.shape, self._out_axis)
        shape = with_parts(shape, 1 - self._out_axis) if self.has_complex_input else shape
        wide = self._weight.dtype in WIDE_TYPES
        matrix = self._builder.dense(shape, "float64" if wide else self._builder.real_type)
        complex_steps.widen_index(self._builder, [matrix])
        return matrix

    def columns(self, matrix: View) -> list[Parts]:
        """Where the matrix holds the weight: as (a, b) going down, and as (a, -b) going up."""
        down, right = matrix.strides[self._out_axis], matrix.strides[1 - self._out_axis]
        corner, conjugates = every_other(matrix, self._out_axis), isinstance(self.op, Adjoint)
        if not self.has_complex_input:
            return [Parts(corner, down, conjugates)]
        corner = every_other(corner, 1 - self._out_axis)
        opposite = corner.moved(down + right)
        return [Parts(corner, down, conjugates), Parts(opposite, -down, not conjugates)]

    def result(self, like: View) -> Parts:
        result = room_for_parts(self._builder, self._shape, like)
        self.launch([], result)
        return Parts.in_channels(result)

    def launch(self, post: Chain, result: View) -> None:
        builder, op = self._builder, self.op
        complex_steps.widen_index(builder, [result, *operands_of(post)])
        if isinstance(op, Adjoint):
            spread(builder, op, self.x, self.matrix, result)
            return
        weight, rescaling = narrowed(builder, op, self.matrix)
        Convolver(builder, op, self.x, weight, [], [*rescaling, *post], result, None).launch()
