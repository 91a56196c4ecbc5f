"""Pointwise operations and norms as the steps of common/tape.cuh, and the way back through them."""

from collections.abc import Callable
from functools import partial

from ..._problem import ops
from .. import two_pass
from ..builder import Builder
from ..chains import Chain, Step, operands_of, rewound
from ..slots import Slots
from ..views import CHANNELS_SECOND, Cuts, View
from . import sums
from .sums import Pair, Reading

_THROUGH_MOMENTS = "ThroughMoments<{}>"


class Tape:
    """The steps from one value in memory. Recording a norm measures its statistics again."""

    def __init__(self, builder: Builder, slots: Slots, targets: dict[int, int], x: View) -> None:
        self.x = x
        self.steps: list[Step] = []
        self._builder = builder
        self._slots = slots
        self._targets = targets
        self._duties: list[Callable[[View], None]] = []

    @property
    def forward(self) -> Chain:
        return [step for step in self.steps if step.template != _THROUGH_MOMENTS]

    @property
    def has_duties(self) -> bool:
        return bool(self._duties)

    def record(self, op: ops.Pointwise | ops.Norm, passes: bool) -> None:
        """`passes` is whether the gradient is needed before the operation too."""
        if isinstance(op, ops.StoredNorm):
            self._stored_norm(op)
        elif isinstance(op, ops.ChannelNorm):
            self._channel_norm(op, passes)
        elif isinstance(op, ops.RowNorm):
            self._row_norm(op, passes)
        elif isinstance(op, ops.Combine) and op.function != ops.BIND:
            factor, term = (op.operand, None) if op.function == "mul_scalar" else (None, op.operand)
            self._reduce(*self._affine(factor, term, op.first_axis))
        else:
            self.steps.append(self._slots.step(self._builder, op, self.x.shape))

    def sum_operands(self, upstream: View) -> None:
        """Writes the gradients of the steps' arrays, and prepares `backward`."""
        for duty in reversed(self._duties):
            duty(upstream)

    def backward(self, upstream: View) -> Chain | None:
        """From the value to its gradient. None if that is `upstream` itself."""
        kept = [i for i, step in enumerate(self.steps) if "add_scalar" not in step.template]
        if not kept:
            return None
        return [*self.steps[: kept[0]], *rewound(self.steps[kept[0] : kept[-1] + 1], upstream)]

    def _stored_norm(self, op: ops.StoredNorm) -> None:
        table = self._builder.table(self.x.shape[1:2])
        mean, variance = map(self._slots.per_channel, (op.mean, op.variance))
        assert mean and variance
        two_pass.recall(self._builder, table, mean, variance, None, None, op.eps)
        self.steps.append(Step("Normalize<{}>", table.broadcast(self.x.shape, 1)))
        self._reduce(*self._affine(op.weight, op.bias, 1))

    def _channel_norm(self, op: ops.ChannelNorm, passes: bool) -> None:
        builder = self._builder
        partials = self._measure(CHANNELS_SECOND, op.pooled)
        table = self._table("Normalize<{}>", (partials.sets, partials.channels))
        two_pass.finalize(builder, partials, op.groups, table, op.eps)
        if not passes:
            self._reduce(*self._affine(op.weight, op.bias, 1))
            return
        correction = self._table(_THROUGH_MOMENTS, table.shape)
        points, targets = self._affine(op.weight, op.bias, 1)

        def duty(upstream: View) -> None:
            reading = self._reading(upstream, points)
            parts = sums.in_parts(builder, reading, CHANNELS_SECOND, op.pooled)
            weight = self._slots.per_channel(op.weight)
            sums.correct(builder, parts, op.groups, self.x.shape, correction, weight)
            for part, target in zip(parts, targets, strict=True):
                if part and target:
                    sums.add_up(builder, part, target.as_dense((1, 1, partials.channels)))

        self._duties.append(duty)

    def _row_norm(self, op: ops.RowNorm, passes: bool) -> None:
        builder, shape = self._builder, self.x.shape
        first = len(shape) - op.axes
        cuts = two_pass.row_cuts(first, [self.x, *operands_of(self.steps)])
        partials = self._measure(cuts, pooled=False, centred=op.centred)
        groups = partials.channels if cuts[1] == first else 1
        table = self._table("Normalize<{}>", shape[: cuts[1]])
        two_pass.finalize(builder, partials, groups, table, op.eps)
        if passes:
            correction = self._table(_THROUGH_MOMENTS, table.shape)
            points = len(self.steps), len(self.steps)

            def duty(upstream: View) -> None:
                parts = sums.in_parts(builder, self._reading(upstream, points), cuts, pooled=False)
                sums.correct(builder, parts, groups, shape, correction, centred=op.centred)

            self._duties.append(duty)
        self._reduce(*self._affine(op.weight, op.bias, first))

    def _measure(self, cuts: Cuts, pooled: bool, centred: bool = True) -> two_pass.Partials:
        x, pre = self._builder.fold(self.x, cuts), self._builder.fold_chain(self.forward, cuts)
        return two_pass.measure(self._builder, x, pre, pooled, centred)

    def _table(self, template: str, shape: tuple[int, ...]) -> View:
        table = self._builder.table(shape)
        self.steps.append(Step(template, table.broadcast(self.x.shape, 0)))
        return table

    def _affine(
        self, factor: int | None, term: int | None, first_axis: int
    ) -> tuple[tuple[int, int], Pair]:
        """Records a product and a sum. Returns where their gradients are read, and written."""
        view = partial(self._slots.view, shape=self.x.shape, first_axis=first_axis)
        before = len(self.steps)
        for function, slot in (("mul_scalar", factor), ("add_scalar", term)):
            if slot is not None:
                self.steps.append(Step(f"Combine<{function}, {{}}>", view(slot)))
        of_term, of_factor = (
            view(self._targets[slot]) if slot in self._targets else None for slot in (term, factor)
        )
        return (len(self.steps), before), (of_term, of_factor)

    def _reduce(self, points: tuple[int, int], targets: Pair) -> None:
        def duty(upstream: View) -> None:
            sums.reduce_into(self._builder, self._reading(upstream, points), targets)

        if any(targets):
            self._duties.append(duty)

    def _reading(self, upstream: View, points: tuple[int, int]) -> Reading:
        return Reading(self.x, rewound(self.steps, upstream), *points)
