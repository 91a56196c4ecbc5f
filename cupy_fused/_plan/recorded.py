"""The forward stages of a call that leaves values and statistics for its gradients."""

from .._problem.layout import Shape
from .._problem.operations import ChannelNorm, Convolution, NormInputs
from .._problem.problem import Problem
from .._problem.values import Argument
from .builder import Builder
from .chains import Chain, Step
from .conv.dispatch import Convolver
from .norm import functions, one_pass, two_pass
from .planner import _Planner
from .slots import Slots
from .views import View


def add_stages(builder: Builder, slots: Slots, problem: Problem) -> None:
    x, out = slots.view(0, problem.shape), slots.view(problem.out, problem.result_shape)
    _Keeper(builder, slots, problem, x, out).add_stages()


class _Keeper(_Planner):
    def __init__(
        self, builder: Builder, slots: Slots, problem: Problem, x: View, out: View
    ) -> None:
        super().__init__(builder, slots, problem, x, out)
        self.waiting, self.tables = slots.kept(problem)

    @property
    def place(self) -> int:
        return len(self.problem.nodes) - sum(map(len, self.sections))

    def has_room(self, chain: Chain) -> bool:
        return self.place not in self.waiting and super().has_room(chain)

    def destination(self, shape: Shape, cuts: tuple[int, int] | None = None) -> View:
        return self.waiting.pop(self.place, None) or super().destination(shape, cuts)

    def convolve(self, op: Convolution, inputs: tuple[object, Argument]) -> None:
        if not self.waiting:
            super().convolve(op, inputs)
            return
        post = self.following_steps(op.result_shape)
        result, weight = self.destination(op.result_shape), self.slots.views[inputs[1].slot]
        arguments = self.builder, op, self.value, weight, self.pending, post, result
        self.value, self.pending = result, []
        if type(norm := self.sections[0][0].op) is not ChannelNorm:
            Convolver(*arguments, None).launch()
            return
        given = NormInputs(*self.sections.popleft()[0].inputs)
        self.finalize(norm, given, Convolver(*arguments, norm, updates=True).launch())

    def normalize_rows(
        self, x: View, row: one_pass.Row, given: NormInputs, fixed_length: bool
    ) -> bool:
        return self.place not in self.tables and super().normalize_rows(x, row, given, fixed_length)

    def finalize(self, op: ChannelNorm, given: NormInputs, partials: two_pass.Partials) -> None:
        table, builder = self.tables.pop(self.place, None), self.builder
        if table is None:
            super().finalize(op, given, partials)
            return
        _, _, mean, variance = self.per_channel(given)
        totals = mean and builder.allocate(partials.sets * op.groups * builder.moments_bytes)
        two_pass.finalize(builder, partials, op.groups, table, given.eps.slot, totals=totals)
        if totals and mean and variance:
            two_pass.update(builder, totals, partials.sets, mean, variance, given.momentum.slot)
        self.pending.append(Step.of(functions.normalize, table.broadcast(self.value.shape, 0)))
        self.sections.extendleft(reversed(functions.affine(given)))
