"""Decides which parts of a problem's graph share a kernel.

The graph is cut into sections. Pointwise ones wait in a chain until a kernel reads the value, or
join the kernel that made it. A measured norm becomes a table of coefficients, and is then pointwise
like the others.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from math import prod
from typing import Any

from .._problem.layout import COMPLEX_TYPES, Shape, axis_order, is_channels_last
from .._problem.operations import (
    AlongAxes,
    AveragePooling,
    ChannelNorm,
    Convolution,
    NormAlong,
    NormInputs,
    Pool,
    Reduction,
    RowNorm,
    StoredNorm,
)
from .._problem.operations.adjoint import Adjoint
from .._problem.problem import Problem
from .._problem.values import Argument, Nodes, Operation, leaves, sections
from . import adjoint, complex_conv, shapes
from .arguments import Scalar
from .builder import Builder
from .chains import MOST_FUSED_STEPS, Chain, Step, length_of, operands_of, size_of
from .conv.layer import Layer, finishes
from .conv.narrowing import narrowed
from .conv.rates import CACHED_BYTES
from .conv.shrinking import MEASURING, POSITIONS, WINDOWS, Shrunk, over_positions, rest_of
from .conv.tiled import HeldNorm
from .joining import Storing
from .norm import functions, one_pass, two_pass
from .norm.two_pass import Partials
from .slots import Slots
from .views import CHANNEL, CHANNELS_SECOND, View


def add_stages(builder: Builder, slots: Slots, problem: Problem) -> None:
    x, out = slots.view(0, problem.shape), slots.view(problem.out, problem.result_shape)
    if problem.dtype not in COMPLEX_TYPES:
        _Planner(builder, slots, problem, x, out).add_stages()
        return
    start, parts = complex_conv.real_start(slots, problem)
    complex_conv.add_stages(builder, slots, parts, computed(builder, slots, start), out)


def computed(builder: Builder, slots: Slots, problem: Problem) -> View:
    """A real problem's result, in scratch memory unless it is `x`."""
    x = slots.view(0, problem.shape)
    if not problem.nodes:
        return x
    shape = problem.result_shape
    channels_last = len(shape) == len(x.shape) and is_channels_last(x.shape, x.strides)
    result = builder.dense(shape, problem.dtype, axis_order(len(shape), channels_last))
    if 0 not in result.shape:
        _Planner(builder, slots, problem, x, result).add_stages()
    return result


def is_step(section: Nodes) -> bool:
    """Whether it runs within any kernel, needing nothing but its own element."""
    return section[0].op.pointwise or type(section[0].op) is StoredNorm


def _keeps_shape(section: Nodes) -> bool:
    return not section[0].op.stands_alone and type(section[0].op) is not Convolution


class _Planner:
    def __init__(
        self, builder: Builder, slots: Slots, problem: Problem, x: View, out: View
    ) -> None:
        self.builder = builder
        self.slots = slots
        self.problem = problem
        self.sections = deque(sections(problem.nodes))
        self.x = self.value = x
        self.pending: list[Step] = []
        self.out = out
        self.wanted, self.tables = slots.kept(problem)
        """What is still to be left for the gradients, by its place."""

    @property
    def place(self) -> int:
        """The index of the value that the sections taken so far have made."""
        return len(self.problem.nodes) - sum(map(len, self.sections))

    def add_stages(self) -> None:
        kernels: dict[type, Callable[[Any, Any], None]] = {
            Convolution: self.convolve,
            Adjoint: self.spread,
            ChannelNorm: self.channel_norm,
            RowNorm: self.row_norm,
            Storing: self.store,
        }
        while self.sections:
            if not self.has_room(self.pending):
                self.flush(self.destination(self.value.shape))
            section = self.sections.popleft()
            op, inputs = section[0]
            if 0 in (shape := op.shape(self.value.shape)):
                self.value, self.pending = self.value.as_dense(shape), []
            elif is_step(section):
                self.pending.append(self.step(section, shape))
            elif op.stands_alone:
                self.own_pass(op, inputs, shape)
            else:
                kernels[type(op)](op, inputs)
        if self.pending or self.value != self.out:
            self.flush(self.out)

    def convolve(self, op: Convolution, inputs: tuple[Any, Argument]) -> None:
        weight, rescaling = narrowed(self.builder, op, self.slots.views[inputs[1].slot])
        last = self.keeps_channels_last(op.result_shape)
        # Then a grouped layer's threads keep to their channels too.
        few_channels = op.groups == 1 or (
            last and is_channels_last(self.value.shape, self.value.strides)
        )
        post = self.following_steps(op.result_shape, few_channels, earlier=rescaling)
        dtype = self.problem.temporary_type
        layer = Layer(op, self.value, weight, self.pending, post, dtype, last)
        if isinstance(norm := self.next_operation(), ChannelNorm):
            self.convolve_and_measure(layer, norm, NormInputs(*self.sections[0][0].inputs))
        elif count := self.steps_before_norm(post):
            self.convolve_and_keep(layer, count)
        else:
            self.convolve_and_shrink(layer)

    def steps_before_norm(self, post: Chain) -> int:
        """After a result that is kept: how many sections lead to a norm, if its kernel has room."""
        between = list(takewhile(lambda section: section[0].op.pointwise, self.sections))
        later = (section[0].op for section in [*self.sections][len(between) :])
        fits = length_of(post) + sum(map(size_of, between)) <= MOST_FUSED_STEPS
        is_kept = self.place in self.wanted
        return len(between) * (is_kept and fits and isinstance(next(later, None), ChannelNorm))

    def convolve_and_keep(self, layer: Layer, count: int) -> None:
        """Its kernel stores the result, and goes on through so many steps to measure the norm."""
        shape = layer.op.result_shape
        self.value = self.destination(shape, CHANNELS_SECOND)
        self.pending = [self.step(self.sections.popleft(), shape) for _ in range(count)]
        ((norm, inputs),) = self.sections.popleft()
        assert isinstance(norm, ChannelNorm)
        post = [*layer.post, *(replace(step, aside=True) for step in self.pending)]
        convolver = layer._replace(post=post).convolver(self.builder, self.value, norm, True)
        self.finalize(norm, NormInputs(*inputs), convolver.launch())

    def convolve_and_measure(self, layer: Layer, norm: ChannelNorm, given: NormInputs) -> None:
        shape, is_kept = layer.op.result_shape, self.place in self.wanted
        updates = given.mean is not None or is_kept  # Either needs the statistics in memory.
        if not is_kept and self.convolves_twice(layer, norm, updates):
            self.sections.popleft()
            partials = layer.shrinker(self.builder, MEASURING, norm, updates).launch()
            self.value, self.pending = self.value.as_dense(shape), [*layer.post]
            self.finalize(norm, given, partials)
            post = self.following_steps(shape, earlier=self.pending)
            self.convolve_and_shrink(layer._replace(post=post))
            return
        self.value, self.pending = self.destination(shape, CHANNELS_SECOND), []
        self.sections.popleft()
        convolver = layer.convolver(self.builder, self.value, norm, updates)
        if convolver.normalizes:
            affine = self.slots.per_channel(given.weight), self.slots.per_channel(given.bias)
            table, after = self.tables.pop(self.place, None), self.following_steps(shape)
            held = HeldNorm(norm.groups, *affine, given.eps.slot, after, table)
            convolver.launch_normalizing(held)
        else:
            self.finalize(norm, given, convolver.launch())

    def convolves_twice(self, layer: Layer, norm: ChannelNorm, updates: bool) -> bool:
        """Not before another convolution, whose loader applies the norm without a pass."""
        read = {view.address.slot for view in operands_of([*layer.pre, *layer.post])}
        if self.builder.real != "float" or self.convolves_later():
            return False
        if read & self.problem.updated_slots():
            return False
        shape, later = layer.op.result_shape, [*self.sections][1:]
        table = self.builder.trial().table(shape[:2])
        table = table._replace(strides=(0, 1)) if norm.pooled else table
        pointwise = list(takewhile(lambda section: section[0].op.pointwise, later))
        after = [Step.of(functions.normalize, table.broadcast(shape, 0))]
        after += [self.slots.step(section, shape) for section in pointwise]
        step = next((section[0].op for section in later[len(pointwise) :]), None)
        if length_of([*layer.post, *after]) > MOST_FUSED_STEPS or (step and not step.stands_alone):
            return False
        return layer.pays_twice(self.builder, norm, updates, after, step)

    def convolve_and_shrink(self, layer: Layer) -> None:
        """Its kernel takes over as much of a step that follows as pays."""
        shape, step = layer.op.result_shape, self.next_operation()
        if isinstance(step, Storing):
            self.convolve_and_store(layer)
            return
        is_free = step and not self.wanted and self.builder.real == "float"
        may_shrink = is_free and 0 not in step.shape(shape)
        way = layer.best_way(self.builder, step) if may_shrink else None
        if not way or not way.shrinking:
            if way and way.turns:
                self.value = self.builder.dense(shape, layer.dtype, axis_order(len(shape), True))
            else:
                self.value = self.destination(shape, CHANNELS_SECOND)
            self.pending = []
            layer.convolver(self.builder, self.value).launch()
            return
        shrinking, inputs = way.shrinking, self.sections.popleft()[0].inputs
        convolver, self.pending = layer.shrinker(self.builder, shrinking), []
        if shrinking.scope == POSITIONS:
            self.finish_reduction(step, convolver.launch_totalling(), shape)
            return
        left_shape = layer.left_shape(step, shrinking, convolver)
        share = 1 / shrinking.taps if isinstance(step, AveragePooling) else 1.0
        if finishes(step, shrinking):
            after = self.following_steps(left_shape)
            self.value = self.destination(left_shape, CHANNELS_SECOND)
            if any(view.address == self.value.address for view in operands_of(layer.post)):
                self.value = self.temporary(left_shape, self.value.dtype)
            eps = Scalar(inputs[1].slot) if isinstance(step, NormAlong) else 0.0
            convolver.launch_shrinking(Shrunk(self.value, after, share, eps))
            return
        order = axis_order(len(shape), layer.channels_last and shrinking.scope == WINDOWS)
        self.value = self.builder.dense(left_shape, layer.left_type(shrinking), order)
        convolver.launch_shrinking(Shrunk(self.value, share=share))
        if isinstance(step, Pool) and (rest := rest_of(step, shrinking)):
            self.own_pass(rest, inputs, step.shape(shape))
        else:
            self.finish_reduction(step, self.value, shape)

    def convolve_and_store(self, layer: Layer) -> None:
        """Stores the result, and on its way takes the totals for the reduction that follows."""
        shape, reduction = layer.op.result_shape, self.sections[1][0].op
        self.value, self.pending = self.array_of(self.sections[0][0].inputs, shape), []
        totalling = over_positions(reduction, shape)
        assert totalling
        if not self.value.fold(CHANNELS_SECOND):
            self.value = self.temporary(shape, self.value.dtype)
        elif layer.pays_to_total(self.builder, self.value, totalling._replace(keeps=True)):
            self.sections = deque([*self.sections][2:])
            roles = {"shrinking": totalling._replace(keeps=True)}
            totals = layer.convolver(self.builder, self.value, **roles).launch_totalling()
            self.finish_reduction(reduction, totals, shape)
            return
        layer.convolver(self.builder, self.value).launch()

    def finish_reduction(self, op: Any, left: View, whole: Shape) -> None:
        after = self.following_steps(op.shape(whole))
        self.value = self.destination(op.shape(whole))
        shapes.reduction(self.builder, op, shapes.Pass(left, self.value, (), after), whole)

    def store(self, _: Storing, inputs: tuple[Any, ...]) -> None:
        target = self.array_of(inputs, self.value.shape)
        if self.pending or self.value != target:
            self.flush(target)

    def array_of(self, inputs: tuple[Any, ...], shape: Shape) -> View:
        return self.slots.view(inputs[1].slot, shape)

    def spread(self, op: Adjoint, inputs: tuple[Any, Argument]) -> None:
        """No steps come before it."""
        result = self.destination(op.result_shape, CHANNELS_SECOND)
        adjoint.spread(self.builder, op, self.value, self.slots.views[inputs[1].slot], result)
        self.value = result

    def own_pass(self, op: Operation, inputs: tuple[Any, ...], shape: Shape) -> None:
        post = self.following_steps(shape)
        work = shapes.Pass(self.value, self.destination(shape), self.pending, post)
        overwrites = any(view.address == work.out.address for view in work.sources())
        if overwrites and not isinstance(op, AlongAxes):  # Windows read what other threads write.
            work = work._replace(out=self.temporary(shape, work.out.dtype))
        shapes.add_pass(self.builder, op, inputs, work)
        self.value, self.pending = work.out, []

    def channel_norm(self, op: ChannelNorm, inputs: tuple[Any, ...]) -> None:
        given, x = NormInputs(*inputs), self.builder.fold(self.value, CHANNELS_SECOND)
        row = one_pass.Row(CHANNELS_SECOND, x.shape[1] // op.groups, True, given.eps.slot)
        # Such a step can apply the norm as it reads, which saves storing the normalised value.
        rereads = self.shrinks_next() and prod(x.shape) * x.item_size >= CACHED_BYTES
        has_rows = (
            not op.pooled and given.mean is None and not (rereads or self.place in self.tables)
        )
        if has_rows and self.normalize_rows(x, row, given, fixed_length=False):
            return
        pre = self.builder.fold_chain(self.pending, CHANNELS_SECOND)
        self.finalize(op, given, two_pass.measure(self.builder, x, pre, op.pooled))
        # At sizes whose rows fit, the convolution gets a finished value. It does here too, or the
        # layer would compile two sets of kernels.
        if has_rows and self.convolves_later() and x.fast_axis() != CHANNEL:
            shape = self.value.shape
            self.pending = self.following_steps(shape, earlier=self.pending)
            self.flush(self.destination(shape, CHANNELS_SECOND))

    def row_norm(self, op: RowNorm, inputs: tuple[Any, ...]) -> None:
        given, shape = NormInputs(*inputs), self.value.shape
        first = len(shape) - op.axes
        affine = functions.affine(given)
        near = list(takewhile(_keeps_shape, self.sections))
        later = (self.slots.step(each, shape) for each in (*affine, *near) if each[0].op.pointwise)
        ends = [self.value, self.out] if len(near) == len(self.sections) else [self.value]
        cuts = two_pass.row_cuts(first, [*ends, *operands_of([*self.pending, *later])])

        x = self.builder.fold(self.value, cuts)
        row = one_pass.Row(cuts, 1 if cuts[1] == first else x.shape[1], op.centred, given.eps.slot)
        if not self.normalize_rows(x, row, given, fixed_length=True):
            pre = self.builder.fold_chain(self.pending, cuts)
            partials = two_pass.measure(self.builder, x, pre, pooled=False, centred=op.centred)
            table = self.builder.table(shape[: cuts[1]])
            two_pass.finalize(self.builder, partials, x.shape[1] // row.channels, table, row.eps)
            self.pending.append(Step.of(functions.normalize, table.broadcast(shape, 0)))
            self.sections.extendleft(reversed(affine))

    def normalize_rows(
        self, x: View, row: one_pass.Row, given: NormInputs, fixed_length: bool
    ) -> bool:
        """Normalises in one pass, if the rows allow it."""
        sharing = one_pass.share_rows(self.builder, x, row, fixed_length)
        if sharing is None:
            return False
        shape = self.value.shape
        weight, bias = (
            self.slots.operand(given.weight, shape),
            self.slots.operand(given.bias, shape),
        )
        post = self.following_steps(shape)
        result = self.destination(shape, row.cuts)
        one_pass.normalize(self.builder, x, row, sharing, weight, bias, self.pending, post, result)
        self.value, self.pending = result, []
        return True

    def finalize(self, op: ChannelNorm, given: NormInputs, partials: Partials) -> None:
        builder, kept = self.builder, self.tables.pop(self.place, None)
        table = builder.table((partials.sets, partials.channels)) if kept is None else kept
        weight, bias, mean, variance = self.per_channel(given)
        if kept:  # The gradients need the norm without its weight and bias.
            weight = bias = None
            self.sections.extendleft(reversed(functions.affine(given)))
        running = mean and variance and two_pass.Running(mean, variance, given.momentum.slot)
        arguments = builder, partials, op.groups, table, given.eps.slot, weight, bias
        if running and not op.pooled:
            totals = builder.allocate(partials.sets * op.groups * builder.moments_bytes)
            two_pass.finalize(*arguments, totals)
            two_pass.update(builder, totals, partials.sets, running)
        else:
            two_pass.finalize(*arguments, running=running)
        table = table._replace(batched=not op.pooled)
        self.pending.append(Step.of(functions.normalize, table.broadcast(self.value.shape, 0)))

    def flush(self, target: View) -> None:
        two_pass.apply(self.builder, self.value, self.pending, target)
        self.value, self.pending = target, []

    def following_steps(
        self, shape: Shape, few_channels: bool = False, earlier: Chain = ()
    ) -> list[Step]:
        """A thread that keeps to few channels can work from stored statistics, without a table."""
        steps = [*earlier]
        while self.sections and is_step(self.sections[0]) and self.has_room(steps):
            section = self.sections.popleft()
            plain = (
                few_channels and not section[0].op.pointwise and self.without_table(section, shape)
            )
            steps += plain or [self.step(section, shape)]
        return steps

    def without_table(self, stored_norm: Nodes, shape: Shape) -> list[Step]:
        """No steps if the norm has arrays that only the table's float64 arithmetic keeps whole."""
        given = NormInputs(*stored_norm[0].inputs)
        mean, variance = (self.slots.operand(each, shape) for each in (given.mean, given.variance))
        steps = [
            Step.of(functions.less_mean, mean),
            Step.of(functions.over_deviation, variance, given.eps),
            *(self.slots.step(section, shape) for section in functions.affine(given)),
        ]
        return [] if any(map(self.builder.rounds, operands_of(steps))) else steps

    def has_room(self, chain: Chain) -> bool:
        """For the next section."""
        fits = not chain or length_of(chain) + size_of(self.sections[0]) <= MOST_FUSED_STEPS
        return fits and not (self.wanted and self.place in self.wanted)

    def step(self, section: Nodes, shape: Shape) -> Step:
        if section[0].op.pointwise:
            return self.slots.step(section, shape)
        given, table = NormInputs(*section[0].inputs), self.builder.table(shape[1:2])
        weight, bias, mean, variance = self.per_channel(given)
        assert mean and variance
        two_pass.recall(self.builder, table, mean, variance, weight, bias, given.eps.slot)
        return Step.of(functions.normalize, table.broadcast(shape, 1))

    def per_channel(self, given: NormInputs) -> list[View | None]:
        arrays = given.weight, given.bias, given.mean, given.variance
        return [self.slots.per_channel(array) for array in arrays]

    def next_operation(self) -> Any:
        return self.sections[0][0].op if self.sections else None

    def shrinks_next(self) -> bool:
        """Whether a pool or a reduction is the first thing to follow that is no step."""
        others = (section[0].op for section in self.sections if not is_step(section))
        return isinstance(next(others, None), Pool | Reduction)

    def convolves_later(self) -> bool:
        return any(type(section[0].op) is Convolution for section in self.sections)

    def passes_later(self) -> bool:
        return any(section[0].op.stands_alone for section in self.sections)

    def destination(self, shape: Shape, cuts: tuple[int, int] | None = None) -> View:
        """Where a kernel puts a value: in the result, unless a later step has to read that.

        A value that later steps take up again must also keep its digits.
        """
        if self.wanted and self.place in self.wanted:
            return self.wanted.pop(self.place)
        dtype = self.problem.temporary_type if self.sections else self.problem.dtype
        read = {array.slot for section in self.sections for array in leaves(section, Argument)}
        needed = dtype != self.problem.dtype or self.convolves_later() or self.problem.out in read
        if not (needed or self.passes_later()) and (cuts is None or self.out.fold(cuts)):
            return self.out
        if cuts in (None, CHANNELS_SECOND):
            return self.temporary(shape, dtype)
        return self.builder.dense(shape, dtype)

    def temporary(self, shape: Shape, dtype: str) -> View:
        order = axis_order(len(shape), self.keeps_channels_last(shape))
        return self.builder.dense(shape, dtype, order)

    def keeps_channels_last(self, shape: Shape) -> bool:
        """As the result does, or as `x` does if later steps leave the result no layout."""
        out = self.out.shape
        has_layout = len(out) == len(shape) > 2 and min(out[1], prod(out[2:])) > 1
        model = self.x if not has_layout and self.passes_later() else self.out
        return len(shape) == len(model.shape) and is_channels_last(model.shape, model.strides)
