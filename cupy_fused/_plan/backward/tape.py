"""Pointwise sections and norms as steps from one value in memory, and the way back through them."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

from ..._problem.layout import Shape
from ..._problem.operations import ChannelNorm, NormInputs, RowNorm
from ..._problem.values import ENTRY, Argument, Nodes, leaves
from ..builder import Builder
from ..chains import Chain, Step, operands_of
from ..norm import functions, two_pass
from ..slots import Slots
from ..views import CHANNEL, CHANNELS_SECOND, View, fold_shape
from . import sums
from .derivation import Derivation
from .errands import BranchNorm
from .keeping import only_adds
from .rows import Arrays, in_one_pass
from .sums import Pair, Reading

Terms = Callable[[Derivation], tuple[Any, Any]]
"""Picks a term to sum, and its factor in a second sum."""


class _Store(NamedTuple):
    """The gradient at a point of the steps, and where it goes."""

    point: int
    target: View


_Duty = Callable[[View, _Store | None], bool]
"""A pass over the value and the given gradient. Returns whether it could store on its way."""


Produce = Callable[[Step, View, bool], Pair | None]
"""Makes a tape's value or its gradient, and passes it through a step as grad/sums.cu would. It
takes that, the place for what is stored, and whether samples are summed apart. It gives the sums in
parts, or None if it has done nothing."""

_PRODUCED = Argument(-1, None)


class _Portable(NamedTuple):
    """A duty that sums over each channel, and that another kernel could thus do."""

    duty: _Duty
    terms: Terms
    point: int
    """The steps from here on concern no other duty."""
    per_sample: bool
    finish: Callable[[Pair], None]


class Tape:
    def __init__(
        self,
        builder: Builder,
        slots: Slots,
        targets: dict[int, int],
        x: View,
        errands: dict[int, BranchNorm],
    ) -> None:
        """It removes those `errands` that it takes on."""
        self.x = x
        self.steps: list[Step] = []
        self.forward: list[Step] = []
        """Without the steps that only matter on the way back."""
        self._builder = builder
        self._slots = slots
        self._targets = targets
        self._errands = errands
        self._corrections: list[_Duty] = []
        self._reductions: list[_Duty] = []
        self._last_term: _Store | None = None
        """A term of the value's size, as long as the last reduction is the one for it."""
        self._latest: _Portable | None = None
        """The last correction or, without one, the last reduction. That term's does not count."""
        self._lone_norm: tuple[RowNorm, NormInputs] | None = None

    @property
    def has_duties(self) -> bool:
        return bool(self._corrections or self._reductions)

    def record(
        self,
        section: Nodes,
        passes: bool,
        ends: bool = False,
        table: View | None = None,
        taken: Pair | None = None,
    ) -> None:
        """`passes` is whether the gradient is needed before the section too.

        A norm without its `table` is measured again. Nothing needs the result of one that `ends`
        the call, so that is done in the pass that sums its gradient. Those sums may be `taken`.
        """
        op, inputs = section[0]
        if op.pointwise:
            self._pointwise(section)
            return
        given, late = NormInputs(*inputs), passes and ends
        self._last_term = self._latest = None
        if isinstance(op, ChannelNorm):
            self._channel_norm(op, given, passes, late and not table, table, taken)
        elif isinstance(op, RowNorm):
            self._row_norm(op, given, passes, late)
        else:
            self._stored_norm(given)

    def recall_term(self, array: Argument) -> None:
        """Of an array that is already added to `x`."""
        if target := self._target(array):
            last_term = self._last_term
            self._reduce(partial(_at, 0, 0), (target, None))
            if last_term:  # Its reduction stays the last.
                self._reductions[-2:], self._last_term = self._reductions[:-3:-1], last_term
            self._lone_norm = None  # Its one pass has no room for this sum.

    def start_in(self, produce: Produce, spare: View) -> View | None:
        """Leaves the last duty to the kernel that makes the gradient, if that can do it. Returns
        the gradient at the tape's end, which is then without the later steps."""
        latest, term = self._latest, self._last_term
        if latest is None or (term and term.target.item_size < spare.item_size):
            return None
        store, derivation = term or _Store(latest.point, spare), Derivation(self.steps, _PRODUCED)
        step = derivation.step(derivation.gradient(store.point), *latest.terms(derivation))
        parts = produce(self._from_gradient(step), store.target, latest.per_sample)
        if not self._leave(latest, parts):
            return None
        if term:
            self._reductions.pop()
        return self._cut_at(store)

    def make_in(self, produce: Produce, upstream: View, later_duties: bool) -> bool:
        """Leaves a duty to the kernel that makes `x`, unless a pass that stores can do each."""
        latest = self._latest
        has_room = not self._corrections and len(self._reductions) + later_duties <= 1
        if latest is None or self._last_term or has_room:
            return False
        derivation = Derivation(self.steps, upstream)
        step = derivation.step(derivation.value(0), *latest.terms(derivation))
        return self._leave(latest, produce(step, self.x, latest.per_sample))

    def hand_over(self, upstream: View) -> View:
        """A residual's gradient is the value's too. The first pass stores it, and the others start
        from there, without the later steps. Returns the gradient at the tape's end."""
        store = self._last_term
        if store is None or store.target.item_size < upstream.item_size:
            return upstream
        self._reductions.pop()
        duties = self._corrections or self._reductions
        if not (duties and duties.pop()(upstream, store)):
            derivation = Derivation(self.steps, upstream)
            step = derivation.step(derivation.gradient(store.point))
            two_pass.apply(self._builder, self.x, [step], store.target)
        return self._cut_at(store)

    def go_back(self, upstream: View, target: View | None = None, last: Chain = ()) -> None:
        """Writes the gradients of the steps' arrays, and to `target` that of `x`, after `last`."""
        if target and not last and self._in_one_pass(upstream, target):
            return
        for correct in reversed(self._corrections):
            correct(upstream, None)
        chain = self.backward(upstream)
        store = _Store(0, target) if target and chain and not last else None
        for reduce in self._reductions:
            # The target may be what the others read, so only the last can write it on its way.
            if reduce(upstream, store if reduce is self._reductions[-1] else None):
                return
        if target and (chain or last or target != upstream):
            source = self.x if chain else upstream
            two_pass.apply(self._builder, source, [*chain, *last], target)

    def slopes(self) -> Chain:
        """From the gradient at its end to that at its start, with the value as an operand."""
        return [self._from_gradient(step) for step in self.backward(_PRODUCED)]

    def backward(self, upstream: View | Argument) -> Chain:
        """From the value to its gradient. Empty if that is `upstream` itself."""
        derivation = Derivation(self.steps, upstream)
        step = derivation.step(derivation.gradient(0))
        return [] if step.results == (upstream,) else [step]

    def _leave(self, done: _Portable, parts: Pair | None) -> bool:
        """Finishes a duty from the `parts` that another kernel has summed, if it has."""
        if parts is not None:
            done.finish(parts)
            self._latest = None
            for duties in (self._corrections, self._reductions):
                duties[:] = (each for each in duties if each is not done.duty)
        return parts is not None

    def _from_gradient(self, step: Step) -> Step:
        return step.renamed({ENTRY: self.x, _PRODUCED: ENTRY})

    def _cut_at(self, store: _Store) -> View:
        del self.steps[store.point :]
        self._last_term = self._latest = None
        return store.target

    def _in_one_pass(self, upstream: View, target: View) -> bool:
        if self._lone_norm is None:
            return False
        op, given = self._lone_norm
        weight = self._slots.operand(given.weight, self.x.shape)
        arrays = Arrays(self.x, upstream, target, weight, *self._affine_targets(given))
        return in_one_pass(self._builder, op, given.eps.slot, arrays)

    def _pointwise(self, section: Nodes) -> None:
        point = len(self.steps)
        self._add(self._slots.step(section, self.x.shape))
        wanted = [each for each in leaves(section, Argument) if self._target(each)]
        for array in wanted:
            operand, target = self._slots.operand(array, self.x.shape), self._target(array)
            assert target
            is_term = only_adds(section) and target.distinct == prod(target.shape)
            if is_term and (norm := self._errands.get(array.slot)) and norm.x.shape == target.shape:
                self._reduce(partial(self._errands.pop(array.slot).terms, point), norm.targets)
            latest = self._latest
            self._reduce(partial(_share_of, operand), (target, None), point + (len(wanted) > 1))
            if is_term:
                self._last_term, self._latest = _Store(point, target), latest

    def _stored_norm(self, given: NormInputs) -> None:
        table = self._builder.table(self.x.shape[1:2])
        mean, variance = map(self._slots.per_channel, (given.mean, given.variance))
        assert mean and variance
        two_pass.recall(self._builder, table, mean, variance, None, None, given.eps.slot)
        self._add(Step.of(functions.normalize, table.broadcast(self.x.shape, 1)))
        self._reduce(self._affine(given), self._affine_targets(given))

    def _channel_norm(
        self,
        op: ChannelNorm,
        given: NormInputs,
        passes: bool,
        late: bool,
        table: View | None,
        taken: Pair | None,
    ) -> None:
        shape = self.x.shape
        rows = sums.Rows(CHANNELS_SECOND, op.pooled, op.groups, True, given.eps.slot)
        before = [*self.forward]
        sizes = 1 if op.pooled else shape[0], shape[1]
        tables = self._normalize(rows, sizes, passes, late, table)
        terms, targets = self._affine(given), self._affine_targets(given)
        if not passes:
            self._reduce(terms, targets)
            return
        norm = sums.Norm(rows, tables, prod(shape), self._slots.per_channel(given.weight), targets)
        if table and taken:
            sums.correct_from(self._builder, norm, taken)
            return

        def correct(upstream: View, store: _Store | None) -> bool:
            if late:
                reading = self._reading(before, upstream, partial(_at, len(before), len(before)))
            else:
                reading = self._reading(self.steps, upstream, terms, store)
            return sums.correct(self._builder, reading, norm, late, store and store.target)

        self._corrections.append(correct)
        finish = partial(sums.correct_from, self._builder, norm)
        self._latest = _Portable(correct, terms, len(self.steps), not op.pooled, finish)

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

        def correct(upstream: View, _store: _Store | None) -> bool:
            steps = [*before, *self.steps[normalized:]] if late else self.steps
            point = len(before) if late else normalized
            reading = self._reading(steps, upstream, partial(_at, point, point))
            return sums.correct(self._builder, reading, sums.Norm(rows, tables, prod(shape)), late)

        if passes:
            self._corrections.append(correct)
        self._latest = None

    def _normalize(
        self, rows: sums.Rows, shape: Shape, passes: bool, late: bool, kept: View | None = None
    ) -> list[View]:
        """Records a norm without its weight and bias. Returns the tables of its steps."""
        builder = self._builder
        tables = [kept or builder.table(shape), *(builder.table(shape) for _ in range(passes))]
        if not late and not kept:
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

    def _reduce(self, terms: Terms, targets: Pair, point: int | None = None) -> None:
        def reduce(upstream: View, store: _Store | None) -> bool:
            reading = self._reading(self.steps, upstream, terms, store)
            return sums.reduce_into(self._builder, reading, targets, store and store.target)

        if not (first := targets[0] or targets[1]):
            return
        self._reductions.append(reduce)
        latest, self._last_term, self._latest = self._latest, None, None
        if latest and latest.duty in self._corrections:  # No pass that stores could do that one.
            self._latest = latest._replace(point=len(self.steps))
        elif len(first.shape) > 2 and first.strides[1] and not any(first.strides[2:]):
            finish = partial(sums.add_up_channels, self._builder, targets)
            point = len(self.steps) if point is None else point
            self._latest = _Portable(reduce, terms, point, first.strides[0] != 0, finish)

    def _reading(
        self, steps: Chain, upstream: View, terms: Terms, store: _Store | None = None
    ) -> Reading:
        derivation = Derivation(steps, upstream)
        stored = derivation.gradient(store.point) if store else 0.0
        return Reading(self.x, derivation.step(*terms(derivation), stored))


def _at(gradient_point: int, value_point: int, derivation: Derivation) -> tuple[Any, Any]:
    return derivation.gradient(gradient_point), derivation.value(value_point)


def _share_of(operand: View | None, derivation: Derivation) -> tuple[Any, Any]:
    return derivation.gradient_of(operand), 0.0
