"""The stages of a call's gradients: forward again as far as needed, and then back.

Only the values around the convolution wait in memory. Every other is computed again from them, or
from `x`, by the kernel that needs it.
"""

from functools import partial
from itertools import accumulate, pairwise, takewhile
from math import prod

from ..._problem.functions import add, bias
from ..._problem.gradients import Gradients
from ..._problem.layout import COMPLEX_TYPES, Shape, axis_order, is_channels_last
from ..._problem.operations import Convolution
from ..._problem.problem import Problem
from ..._problem.values import (
    ENTRY,
    Argument,
    Nodes,
    Value,
    leaves,
    part_of,
    renumbered,
    sections,
)
from ..adjoint import input_gradient
from ..builder import Builder
from ..chains import MOST_FUSED_STEPS, Chain, Step, length_of, operands_of, size_of
from ..complex_conv import real_start
from ..conv.dispatch import Convolver
from ..norm import two_pass
from ..planner import computed, is_step
from ..slots import Slots
from ..views import CHANNEL, CHANNELS_SECOND, View
from .carrying import summed_convolution, summed_input_gradient
from .complex_values import ComplexBackward
from .derivation import Derivation
from .errands import branch_norms, parts_of
from .keeping import is_bias, needs_value, only_adds, summed_type
from .shapes import go_back, is_linear
from .sums import Reading, add_up_channels, reduce_into
from .tape import Produce, Tape
from .weights import weight_gradient

# A norm takes up to four steps, and the upstream gradient one.
_MOST_TAPED_STEPS = MOST_FUSED_STEPS - 5

# So many always fit on one tape, and can follow the convolution in its own kernel.
_MOST_FUSED_OPERATIONS = 4


def add_gradient_stages(builder: Builder, views: list[View], gradients: Gradients) -> None:
    backward = _Backward(builder, Slots(views), gradients)
    backward.add_stages()
    backward.run_errands()


class _Backward:
    def __init__(self, builder: Builder, slots: Slots, gradients: Gradients) -> None:
        self.builder = builder
        self.slots = slots
        self.problem = problem = gradients.forward
        self.targets = {
            slot: target for slot, target in gradients.targets if 0 not in slots.views[target].shape
        }
        self.residual = [Step.of(add, slots.view(a, problem.shape)) for a in gradients.terms]
        self.sections = sections(problem.nodes)
        self.ends = list(accumulate(map(len, self.sections)))
        """The index of each section's value."""
        self.kept, self.tables = slots.kept(problem)
        self.errands = branch_norms(slots, gradients.errands)
        self.taken = {
            a.value: parts_of(slots.views[b]) for a, b in problem.kept if a.kind == "sums"
        }
        users = (index for index in range(len(self.sections)) if self.wanted_arrays(index))
        self.first = -1 if 0 in self.targets else next(users, len(self.sections))
        """The first section with an array that needs a gradient, or -1 for `x`."""
        self.x = slots.view(0, problem.shape)

    def add_stages(self) -> None:
        problem = self.problem
        upstream = self.slots.view(problem.out, problem.result_shape)
        if 0 in upstream.shape or 0 in self.x.shape:
            for target in (self.slots.views[slot] for slot in self.targets.values()):
                self.builder.fill(target.address, prod(target.shape) * target.item_size, 0)
        if 0 in upstream.shape:
            return
        if problem.dtype in COMPLEX_TYPES:
            self.through_complex(upstream)
            return
        if any(node.op.stands_alone for node in problem.nodes):
            self.through_parts(upstream)
            return
        places = range(len(self.sections))
        at = next((i for i in places if isinstance(self.sections[i][0].op, Convolution)), None)
        if at is None:
            self.finish(self.record(self.x, places), upstream)
            return

        self.through_convolution(at, upstream)

    def run_errands(self) -> None:
        """Those that no tape has taken on."""
        for slot, norm in self.errands.items():
            gradient = self.slots.views[self.targets[slot]]
            derivation = Derivation([], ENTRY)
            step = derivation.step(*norm.terms(0, derivation), 0.0)
            reduce_into(self.builder, Reading(gradient, step), norm.targets)

    def through_convolution(self, at: int, upstream: View) -> None:
        op, (_, weight) = self.sections[at][0]
        assert isinstance(op, Convolution)
        self.weight, places = self.slots.views[weight.slot], range(len(self.sections))
        kept = self.kept.get(self.ends[at] - 1)
        is_skipped = 0 in self.x.shape or (kept and self.first >= at)
        head = self.record(self.x, places[: 0 if is_skipped else at])
        x, pre = (kept, []) if kept else (head[-1].x, head[-1].forward)
        gradient, terms = self.through_post(op, x, pre, places[at + 1 :], upstream)
        if weight.slot in self.targets and 0 not in self.x.shape:
            terms = self.through_weight(op, x, pre, gradient, self.targets[weight.slot], terms)
        for i in terms:
            self.record(gradient, range(i, i + 1))[0].go_back(gradient)
        if self.first < at and 0 not in self.x.shape:
            self.through_pre(op, head, gradient)

    def through_weight(
        self, op: Convolution, x: View, pre: Chain, gradient: View, target: int, terms: range
    ) -> range:
        """Its kernel may also sum for a bias. Returns the other `terms`."""
        biases = self.wanted_arrays(terms[0]) if terms and is_bias(self.sections[terms[0]]) else []
        arguments = op, x, pre, gradient, self.slots.views[target], summed_type(self.problem, op)
        parts = weight_gradient(self.builder, *arguments, sums=bool(biases))
        if parts is None:
            return terms
        total = self.slots.view(self.targets[biases[0].slot], gradient.shape, CHANNEL)
        add_up_channels(self.builder, (total, None), (parts, None))
        return terms[1:]

    def through_pre(self, op: Convolution, head: list[Tape], gradient: View) -> None:
        """The convolution's kernel goes back through as many of the steps as it can."""
        target = self.x_target()
        target = target if target and target.fold(CHANNELS_SECOND) else None
        if target and len(head) == 1 and not head[0].has_duties:
            post = [*head[0].slopes(), *self.residual]
            if length_of(post) <= MOST_FUSED_STEPS:
                input_gradient(self.builder, op, gradient, self.weight, target, post)
                return
        dtype = summed_type(self.problem, op)
        inner = target if target and target.dtype == dtype else self.temporary(self.x, dtype)
        produce = partial(summed_input_gradient, self.builder, op, gradient, self.weight)
        if (found := head[-1].start_in(produce, inner)) is None:
            input_gradient(self.builder, op, gradient, self.weight, inner)
        self.finish(head, found or inner)

    def through_complex(self, upstream: View) -> None:
        """What comes before anything is complex is a call of its own."""
        builder, slots = self.builder, self.slots
        start, parts = real_start(slots, self.problem)
        own = {0, *(array.slot for array in leaves(start.nodes, Argument))}
        targets = tuple(pair for pair in self.targets.items() if pair[0] in own)
        x, target = computed(builder, slots, start), self.x_target()
        if start.nodes and targets:
            target = builder.dense(x.shape, start.dtype)
        way = ComplexBackward(builder, slots, self.targets)
        way.go_back(parts, x, upstream, target, operands_of(self.residual))
        if start.nodes and target:
            add_gradient_stages(builder, [*slots.views, target], Gradients(start, targets))

    def through_parts(self, gradient: View) -> None:
        """Each step that takes a pass of its own is a part, and what lies between is a call."""
        nodes, shapes = self.problem.nodes, self.problem.shapes
        wanted = self.problem.dependents(self.targets)
        parts = [(start, end) for start, end in pairwise(_edges(nodes)) if Value(end) in wanted]
        if self.residual:
            parts.insert(0, (0, 0))
        values, last = {0: self.x}, 0
        for start, _ in parts:
            if start and not is_linear(nodes[start].op):
                values[start] = computed(self.builder, *self.as_call(last, start, values[last]))
                last = start
        for start, end in reversed(parts):
            target = None
            if end == parts[0][1] and ENTRY in wanted:
                target = self.x_target()
            elif Value(start) in wanted:
                target = self.temporary(self.x, shape=shapes[start])
            if start == end or not nodes[start].op.stands_alone:
                self.through_call(start, end, values[start], gradient, target)
            elif target and 0 not in target.shape:
                go_back(self.builder, nodes[start], values.get(start, target), gradient, target)
            gradient = target or gradient

    def through_call(
        self, start: int, end: int, x: View, upstream: View, target: View | None
    ) -> None:
        slots, problem = self.as_call(start, end, x)
        own = {array.slot for array in leaves(problem.nodes, Argument)}
        targets = [pair for pair in self.targets.items() if pair[0] in own]
        views = [*slots.views, upstream]
        if target:
            targets.append((0, len(views)))
            views.append(target)
        call = _Backward(self.builder, Slots(views), Gradients(problem, tuple(targets)))
        call.residual = self.residual if end == 0 else []
        call.add_stages()

    def as_call(self, start: int, end: int, x: View) -> tuple[Slots, Problem]:
        """Of some sections. Its `out` is the slot after the last."""
        views = [x, *self.slots.views[1:], self.slots.views[0]]
        nodes = renumbered(
            part_of(self.problem.nodes, start, end), lambda a: a or len(views) - 1, int
        )
        dtype, wide = self.problem.temporary_type, self.problem.wide
        return Slots(views), Problem(x.shape, nodes, dtype, len(views), wide)

    def through_post(
        self, op: Convolution, x: View, pre: Chain, post: range, upstream: View
    ) -> tuple[View, range]:
        """The gradient at the convolution's own result, and the sections that are yet to sum it."""
        dtype, needed = summed_type(self.problem, op), self.first < post.start
        biases = post[: len(list(takewhile(lambda i: only_adds(self.sections[i]), post)))]
        own_bias = post[: bool(post) and is_bias(self.sections[post.start])]
        if not any(map(self.needs_value, post)):
            left = own_bias if needed and biases == post else post[:0]
            tapes = self.record(upstream, post[max(len(left), self.first - post.start) :])
            return self.pull_back(tapes, upstream, needed, dtype), left
        if result := self.kept.get(self.ends[own_bias.stop - 1]):
            biases = own_bias
        added = [self.slots.step(self.sections[index], op.result_shape) for index in biases]
        if length_of(added) > _MOST_TAPED_STEPS:
            added, biases = [], post[:0]
        rest = post[len(biases) :]
        size = sum(size_of(self.sections[index]) for index in post)
        like = upstream if upstream.distinct == prod(upstream.shape) else self.x
        if not result and size <= _MOST_FUSED_OPERATIONS and all(map(self.only_passes, rest)):
            gradient = self.temporary(like, dtype, op.result_shape)
            (tape,) = self.record(gradient, rest)
            steps = [*added, *tape.backward(upstream)]
            produce = partial(summed_convolution, self.builder, op, x, self.weight, pre, steps)
            if biases and self.sums_in(produce, biases[0], gradient):
                biases = biases[1:]
            else:
                self.convolve(op, x, pre, steps, gradient)
        else:
            if result:
                tapes = self.record(result, rest)
            else:
                result = self.temporary(like, shape=op.result_shape)
                is_blind = size <= _MOST_FUSED_OPERATIONS and all(map(self.is_known, rest))
                tapes = self.record(result, rest) if is_blind else []
                produce = partial(summed_convolution, self.builder, op, x, self.weight, pre, added)
                sums_bias = bool(biases and self.wanted_arrays(biases[0]))
                if not (tapes and tapes[0].make_in(produce, upstream, sums_bias)):
                    self.convolve(op, x, pre, added, result)
                tapes = tapes or self.record(result, rest)
            if biases and (terms := leaves(self.sections[biases[0]], Argument)):
                tapes[0].recall_term(*terms)
                biases = biases[1:]
            gradient = self.pull_back(tapes, upstream, self.first < rest.start, dtype)
        return gradient, biases

    def sums_in(self, produce: Produce, index: int, gradient: View) -> bool:
        """Whether the kernel that makes the gradient has summed it for that section's array.

        Otherwise this tape is dropped, and so it takes on no errand.
        """
        tape = Tape(self.builder, self.slots, self.targets, gradient, {})
        tape.record(self.sections[index], passes=True)
        return tape.start_in(produce, gradient) is not None

    def wanted_arrays(self, index: int) -> list[Argument]:
        return [
            each for each in leaves(self.sections[index], Argument) if each.slot in self.targets
        ]

    def needs_value(self, index: int) -> bool:
        return index >= self.first and needs_value(self.sections[index], self.targets)

    def is_known(self, index: int) -> bool:
        """Whether a tape can record the section before its value is in memory."""
        return is_step(self.sections[index]) or self.ends[index] in self.tables

    def only_passes(self, index: int) -> bool:
        """Whether a section is a step, and none of its arrays needs a gradient."""
        return (
            index > self.first and is_step(self.sections[index]) and not self.wanted_arrays(index)
        )

    def record(self, x: View, places: range) -> list[Tape]:
        tapes = [Tape(self.builder, self.slots, self.targets, x, self.errands)]
        for index in places:
            section, last = self.sections[index], tapes[-1]
            if last.steps and length_of(last.steps) + size_of(section) > _MOST_TAPED_STEPS + 1:
                value = self.temporary(x)
                two_pass.apply(self.builder, last.x, last.forward, value)
                tapes.append(Tape(self.builder, self.slots, self.targets, value, self.errands))
            ends = index == len(self.sections) - 1
            table, taken = self.tables.get(self.ends[index]), self.taken.get(self.ends[index])
            tapes[-1].record(section, index > self.first, ends, table, taken)
        return tapes

    def pull_back(
        self, tapes: list[Tape], gradient: View, needed: bool, place: View | str | None
    ) -> View:
        """Returns the gradient at the first tape's value, if that is `needed`.

        Its `place` is the target on the way back to `x`, and otherwise a type for it to wait in.
        """
        for index, tape in reversed(list(enumerate(tapes))):
            gradient = tape.hand_over(gradient)
            if not needed and not any(earlier.has_duties for earlier in tapes[:index]):
                tape.go_back(gradient)
                break
            if isinstance(place, View) and index == 0:
                tape.go_back(gradient, place, self.residual)
                return place
            dtype = place if isinstance(place, str) and index == 0 else self.problem.temporary_type
            found = (
                self.overwritable(dtype, tape.x, gradient) if tape.backward(gradient) else gradient
            )
            tape.go_back(gradient, found)
            gradient = found
        return gradient

    def finish(self, tapes: list[Tape], gradient: View) -> None:
        target = self.x_target()
        self.pull_back(tapes, gradient, target is not None, target)

    def convolve(self, op: Convolution, x: View, pre: Chain, post: Chain, result: View) -> None:
        Convolver(self.builder, op, x, self.weight, pre, post, result, None).launch()

    def x_target(self) -> View | None:
        return self.slots.view(self.targets[0], self.x.shape) if 0 in self.targets else None

    def overwritable(self, dtype: str, *views: View) -> View:
        own = (view for view in views if view.in_scratch and view.dtype == dtype)
        return next(own, None) or self.temporary(views[0], dtype)

    def temporary(self, like: View, dtype: str | None = None, shape: Shape | None = None) -> View:
        shape = shape or like.shape
        channels_last = len(shape) == len(like.shape) and is_channels_last(like.shape, like.strides)
        order = axis_order(len(shape), channels_last)
        return self.builder.dense(shape, dtype or self.problem.temporary_type, order)


def _edges(nodes: Nodes) -> list[int]:
    """A convolution's result is an edge too if a pass follows, so that it is computed once."""
    alone = [at for at, node in enumerate(nodes) if node.op.stands_alone]
    edges = {0, *alone, *(at + 1 for at in alone), len(nodes)}
    for at, node in enumerate(nodes[: alone[-1]], 1):
        if isinstance(node.op, Convolution):
            edges.add(at + (nodes[at].op is bias))
    return sorted(edges)
