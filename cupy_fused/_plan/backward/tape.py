"""Pointwise sections and norms as steps from one value in memory, and the way back through them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..._problem.layout import Shape
from ..._problem.operations import ChannelNorm, NormInputs, RowNorm, StoredNorm
from ..._problem.values import Argument, Nodes, leaves
from ..builder import Builder
from ..chains import Chain, Step, operands_of
from ..norm import functions, two_pass
from ..slots import Slots
from ..views import CHANNEL, CHANNELS_SECOND, View, fold_shape
from . import sums
from .derivation import Derivation
from .rows import Arrays, in_one_pass
from .sums import Pair, Reading

Terms = Callable[[Derivation], tuple[Any, Any]]
"""Picks a term to sum, and its factor in a second sum."""


class Tape:
    """A norm's statistics are measured again."""

    def __init__(self, builder: Builder, slots: Slots, targets: dict[int, int], x: View) -> None:
        self.x = x
        self.steps: list[Step] = []
        self.forward: list[Step] = []
        """Without the steps that only matter on the way back."""
        self._builder = builder
        self._slots = slots
        self._targets = targets
        self._corrections: list[Callable[[View], None]] = []
        self._reductions: list[tuple[Terms, Pair]] = []
        self._lone_norm: tuple[RowNorm, NormInputs] | None = None

    @property
    def has_duties(self) -> bool:
        return bool(self._corrections or self._reductions)

    def record(self, section: Nodes, passes: bool, ends: bool = False) -> None:
        """`passes` is whether the gradient is needed before the section too.

        Nothing needs the result of one that `ends` the call, so a norm there is measured in the
        pass that sums its gradient.
        """
        op, inputs = section[0]
        if op.pointwise:
            self._add(self._slots.step(section, self.x.shape))
            for array in leaves(section, Argument):
                operand = self._slots.operand(array, self.x.shape)
                self._reduce(partial(_share_of, operand), (self._target(array), None))
            return
        norms: dict[type, Callable[[Any, NormInputs, bool, bool], None]] = {
            StoredNorm: self._stored_norm,
            ChannelNorm: self._channel_norm,
            RowNorm: self._row_norm,
        }
        norms[type(op)](op, NormInputs(*inputs), passes, passes and ends)

    def recall_term(self, array: Argument) -> None:
        """Of an array that is already added to `x`."""
        self._reduce(partial(_at, 0, 0), (self._target(array), None))
        if self._target(array):
            self._lone_norm = None  # Its one pass has no room for this sum.

    def go_back(self, upstream: View, target: View | None = None, last: Chain = ()) -> None:
        """Writes the gradients of the steps' arrays, and to `target` that of `x`, after `last`."""
        if target and not last and self._in_one_pass(upstream, target):
            return
        for correct in reversed(self._corrections):
            correct(upstream)
        chain = self.backward(upstream)
        for index, (terms, targets) in enumerate(self._reductions, 1):
            # The target may be what the others read, so only the last can write it on its way.
            store = target if chain and not last and index == len(self._reductions) else None
            reading = self._reading(self.steps, upstream, terms, stores=store is not None)
            if sums.reduce_into(self._builder, reading, targets, store):
                return
        if target and (chain or last or target != upstream):
            source = self.x if chain else upstream
            two_pass.apply(self._builder, source, [*chain, *last], target)

    def backward(self, upstream: View) -> Chain:
        """From the value to its gradient. Empty if that is `upstream` itself."""
        derivation = Derivation(self.steps, upstream)
        step = derivation.step(derivation.gradient(0))
        return [] if step.results == (upstream,) else [step]

    def _in_one_pass(self, upstream: View, target: View) -> bool:
        if self._lone_norm is None:
            return False
        op, given = self._lone_norm
        weight = self._slots.operand(given.weight, self.x.shape)
        arrays = Arrays(self.x, upstream, target, weight, *self._affine_targets(given))
        return in_one_pass(self._builder, op, given.eps.slot, arrays)

    def _stored_norm(self, _op: StoredNorm, given: NormInputs, _passes: bool, _late: bool) -> None:
        table = self._builder.table(self.x.shape[1:2])
        mean, variance = map(self._slots.per_channel, (given.mean, given.variance))
        assert mean and variance
        two_pass.recall(self._builder, table, mean, variance, None, None, given.eps.slot)
        self._add(Step.of(functions.normalize, table.broadcast(self.x.shape, 1)))
        self._reduce(self._affine(given), self._affine_targets(given))

    def _channel_norm(self, op: ChannelNorm, given: NormInputs, passes: bool, late: bool) -> None:
        shape = self.x.shape
        rows = sums.Rows(CHANNELS_SECOND, op.pooled, op.groups, True, given.eps.slot)
        before = [*self.forward]
        tables = self._normalize(rows, (1 if op.pooled else shape[0], shape[1]), passes, late)
        terms, targets = self._affine(given), self._affine_targets(given)
        if not passes:
            self._reduce(terms, targets)
            return

        def correct(upstream: View) -> None:
            if late:
                reading = self._reading(before, upstream, partial(_at, len(before), len(before)))
            else:
                reading = self._reading(self.steps, upstream, terms)
            weight = self._slots.per_channel(given.weight)
            parts = sums.correct(self._builder, reading, rows, tables, late, weight)
            for part, target in zip(parts, targets, strict=True):
                if part and target:
                    sums.add_up(self._builder, part, target.as_dense((1, 1, shape[1])))

        self._corrections.append(correct)

    def _row_norm(self, op: RowNorm, given: NormInputs, passes: bool, late: bool) -> None:
        shape = self.x.shape
        first = len(shape) - op.axes
        cuts = two_pass.row_cuts(first, [self.x, *operands_of(self.steps)])
        groups = fold_shape(shape, cuts)[CHANNEL] if cuts[1] == first else 1
        rows = sums.Rows(cuts, False, groups, op.centred, given.eps.slot)
        before = [*self.forward]
        self._lone_norm = (op, given) if late and not before else None
        tables = self._normalize(rows, shape[: cuts[1]], passes, late)
        normalized = len(self.steps)
        self._reduce(self._affine(given), self._affine_targets(given))

        def correct(upstream: View) -> None:
            steps = [*before, *self.steps[normalized:]] if late else self.steps
            point = len(before) if late else normalized
            reading = self._reading(steps, upstream, partial(_at, point, point))
            sums.correct(self._builder, reading, rows, tables, late)

        if passes:
            self._corrections.append(correct)

    def _normalize(self, rows: sums.Rows, shape: Shape, passes: bool, late: bool) -> list[View]:
        """Records a norm without its weight and bias. Returns the tables of its steps."""
        builder = self._builder
        tables = [builder.table(shape) for _ in range(1 + passes)]
        if not late:
            x, pre = builder.fold(self.x, rows.cuts), builder.fold_chain(self.forward, rows.cuts)
            partials = two_pass.measure(builder, x, pre, rows.pooled, rows.centred)
            two_pass.finalize(builder, partials, rows.groups, tables[0], rows.eps)
        self._add(Step.of(functions.normalize, tables[0].broadcast(self.x.shape, 0)))
        if passes:
            self.steps.append(
                Step.of(functions.through_moments, tables[1].broadcast(self.x.shape, 0))
            )
        return tables

    def _affine(self, given: NormInputs) -> Terms:
        """Records a norm's weight and bias. Returns what their gradients are summed from."""
        before = len(self.steps)
        for section in functions.affine(given):
            self._add(self._slots.step(section, self.x.shape))
        return partial(_at, len(self.steps), before)

    def _affine_targets(self, given: NormInputs) -> Pair:
        return self._target(given.bias), self._target(given.weight)

    def _add(self, step: Step) -> None:
        self.steps.append(step)
        self.forward.append(step)

    def _target(self, array: Argument | None) -> View | None:
        if array is None or array.slot not in self._targets:
            return None
        return self._slots.view(self._targets[array.slot], self.x.shape, array.first_axis)

    def _reduce(self, terms: Terms, targets: Pair) -> None:
        if any(targets):
            self._reductions.append((terms, targets))

    def _reading(self, steps: Chain, upstream: View, terms: Terms, stores: bool = False) -> Reading:
        derivation = Derivation(steps, upstream)
        stored = derivation.gradient(0) if stores else 0.0
        return Reading(self.x, derivation.step(*terms(derivation), stored))


def _at(gradient_point: int, value_point: int, derivation: Derivation) -> tuple[Any, Any]:
    return derivation.gradient(gradient_point), derivation.value(value_point)


def _share_of(operand: View | None, derivation: Derivation) -> tuple[Any, Any]:
    return derivation.gradient_of(operand), 0.0
