"""The stages of a call's gradients: forward again as far as needed, and then back.

Only the convolution's result is kept in memory. Every other value is recomputed from it, or from
`x`, by the kernel that needs it.
"""

from dataclasses import replace
from itertools import pairwise, takewhile
from math import prod

from ..._problem.functions import add, bias
from ..._problem.gradients import Gradients
from ..._problem.layout import COMPLEX_TYPES, Shape, axis_order, is_channels_last
from ..._problem.operations import Convolution, NormInputs, StoredNorm
from ..._problem.problem import Problem
from ..._problem.values import ENTRY, Argument, Node, Nodes, Value, leaves, part_of, sections
from ..adjoint import input_gradient
from ..builder import Builder
from ..chains import MOST_FUSED_STEPS, Chain, Step, length_of, size_of
from ..complex_conv import real_start
from ..conv.dispatch import Convolver
from ..norm import two_pass
from ..planner import computed, is_step
from ..slots import Slots
from ..views import CHANNELS_SECOND, View
from .complex_values import ComplexBackward
from .derivation import Derivation
from .shapes import go_back, is_linear
from .tape import Tape
from .weights import weight_gradient

# A norm takes up to four steps, and the upstream gradient one.
_MOST_TAPED_STEPS = MOST_FUSED_STEPS - 5

# So many always fit on one tape, and can follow the convolution in its own kernel.
_MOST_FUSED_OPERATIONS = 4


def add_gradient_stages(builder: Builder, views: list[View], gradients: Gradients) -> None:
    _Backward(builder, Slots(views), gradients).add_stages()


class _Backward:
    def __init__(self, builder: Builder, slots: Slots, gradients: Gradients) -> None:
        self.builder = builder
        self.slots = slots
        self.problem = problem = gradients.forward
        self.targets = {
            slot: target for slot, target in gradients.targets if 0 not in slots.views[target].shape
        }
        self.residual: Chain = []
        for slot, target in list(self.targets.items()):
            if slot and target == self.targets.get(0):
                del self.targets[slot]
                upstream = slots.view(problem.out, problem.result_shape)
                self.residual = [Step.of(add, upstream)]
        self.sections = sections(problem.nodes)
        users = (index for index in range(len(self.sections)) if self.wanted_arrays(index))
        self.first = -1 if 0 in self.targets else next(users, len(self.sections))
        """The first section with an array that needs a gradient, or -1 for `x`."""
        self.x = slots.view(0, problem.shape)
        self.channels_last = is_channels_last(self.x.shape, self.x.strides)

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

        op, (_, weight) = self.sections[at][0]
        assert isinstance(op, Convolution)
        self.weight = self.slots.views[weight.slot]
        head = self.record(self.x, places[:at] if 0 not in self.x.shape else range(0))
        gradient = self.through_post(op, head[-1], places[at + 1 :], upstream)
        if self.first > at or 0 in self.x.shape:
            return
        if weight.slot in self.targets:
            target = self.slots.views[self.targets[weight.slot]]
            x, pre = head[-1].x, head[-1].forward
            weight_gradient(self.builder, op, x, pre, gradient, target, problem.temporary_type)
        if self.first < at:
            x_target = self.x_target()
            rounds = at > 0 and problem.temporary_type != problem.dtype
            fits = x_target is not None and x_target.fold(CHANNELS_SECOND) and not rounds
            inner = x_target if x_target and fits else self.temporary(self.x.shape)
            input_gradient(self.builder, op, gradient, self.weight, inner)
            self.finish(head, inner)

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
        way.go_back(parts, x, upstream, target, adds_x=bool(self.residual))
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
                target = self.temporary(shapes[start])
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
        nodes = _with_slot(part_of(self.problem.nodes, start, end), 0, len(views) - 1)
        dtype, wide = self.problem.temporary_type, self.problem.wide
        return Slots(views), Problem(x.shape, nodes, dtype, len(views), wide)

    def through_post(self, op: Convolution, head: Tape, post: range, upstream: View) -> View:
        """The gradient at the convolution's own result."""
        biases = post[: len(list(takewhile(self.only_adds, post)))]
        rest = post[len(biases) :]
        added = [self.slots.step(self.sections[index], op.result_shape) for index in biases]
        if not any(map(self.needs_value, rest)):
            tapes = self.record(upstream, rest[max(0, self.first - rest.start) :])
            gradient = self.pull_back(tapes, upstream, needed=self.first < rest.start)
        else:
            result = self.temporary(op.result_shape)
            if length_of(added) > _MOST_TAPED_STEPS:
                added, biases, rest = [], post[:0], post
            size = sum(size_of(self.sections[index]) for index in post)
            if size <= _MOST_FUSED_OPERATIONS and all(map(self.only_passes, rest)):
                (tape,) = self.record(result, rest)
                self.convolve(op, head, [*added, *tape.backward(upstream)], result)
                gradient = result
            else:
                self.convolve(op, head, added, result)
                tapes = self.record(result, rest)
                if biases and (terms := leaves(self.sections[biases[0]], Argument)):
                    tapes[0].recall_term(*terms)
                    biases = biases[1:]
                gradient = self.pull_back(tapes, upstream, needed=self.first < rest.start)
        for i in biases:
            self.record(gradient, range(i, i + 1))[0].go_back(gradient)
        return gradient

    def wanted_arrays(self, index: int) -> list[Argument]:
        return [
            each for each in leaves(self.sections[index], Argument) if each.slot in self.targets
        ]

    def only_adds(self, index: int) -> bool:
        """Whether a section adds one array or number, whose gradient is then that of the result."""
        (op, inputs), *others = self.sections[index]
        return not others and op in (add, bias) and inputs[0] != inputs[1]

    def needs_value(self, index: int) -> bool:
        """Whether any gradient that a section must give depends on the value that enters it."""
        section, shape = self.sections[index], self.problem.result_shape
        if index < self.first:
            return False
        op, inputs = section[0]
        if type(op) is StoredNorm:
            return NormInputs(*inputs).weight in self.wanted_arrays(index)
        if not op.pointwise:
            return True
        derivation = Derivation(
            [self.slots.step(section, shape)], self.slots.view(self.problem.out, shape)
        )
        operands = (self.slots.operand(array, shape) for array in self.wanted_arrays(index))
        shares = map(derivation.gradient_of, operands)
        return derivation.step(derivation.gradient(0), *shares).uses_entry

    def only_passes(self, index: int) -> bool:
        """Whether a section is a step, and none of its arrays needs a gradient."""
        return (
            index > self.first and is_step(self.sections[index]) and not self.wanted_arrays(index)
        )

    def record(self, x: View, places: range) -> list[Tape]:
        tapes = [Tape(self.builder, self.slots, self.targets, x)]
        for index in places:
            section, last = self.sections[index], tapes[-1]
            if last.steps and length_of(last.steps) + size_of(section) > _MOST_TAPED_STEPS + 1:
                value = self.temporary(x.shape)
                two_pass.apply(self.builder, last.x, last.forward, value)
                tapes.append(Tape(self.builder, self.slots, self.targets, value))
            tapes[-1].record(section, index > self.first, ends=index == len(self.sections) - 1)
        return tapes

    def pull_back(
        self, tapes: list[Tape], gradient: View, needed: bool, target: View | None = None
    ) -> View:
        """Returns the gradient at the first tape's value, if that is `needed`.

        Only the way back to `x` has a `target`.
        """
        for index, tape in reversed(list(enumerate(tapes))):
            if not needed and not any(earlier.has_duties for earlier in tapes[:index]):
                tape.go_back(gradient)
                break
            if target and index == 0:
                tape.go_back(gradient, target, self.residual)
                return target
            place = self.overwritable(tape.x, gradient) if tape.backward(gradient) else gradient
            tape.go_back(gradient, place)
            gradient = place
        return gradient

    def finish(self, tapes: list[Tape], gradient: View) -> None:
        target = self.x_target()
        self.pull_back(tapes, gradient, target is not None, target)

    def convolve(self, op: Convolution, head: Tape, post: Chain, result: View) -> None:
        Convolver(self.builder, op, head.x, self.weight, head.forward, post, result, None).launch()

    def x_target(self) -> View | None:
        return self.slots.view(self.targets[0], self.x.shape) if 0 in self.targets else None

    def overwritable(self, *views: View) -> View:
        own = (view for view in views if view.in_scratch)
        return next(own, None) or self.temporary(views[0].shape)

    def temporary(self, shape: Shape) -> View:
        order = axis_order(len(shape), self.channels_last and len(shape) == len(self.x.shape))
        return self.builder.dense(shape, self.problem.temporary_type, order)


def _edges(nodes: Nodes) -> list[int]:
    """A convolution's result is an edge too if a pass follows, so that it is computed once."""
    alone = [at for at, node in enumerate(nodes) if node.op.stands_alone]
    edges = {0, *alone, *(at + 1 for at in alone), len(nodes)}
    for at, node in enumerate(nodes[: alone[-1]], 1):
        if isinstance(node.op, Convolution):
            edges.add(at + (nodes[at].op is bias))
    return sorted(edges)


def _with_slot(nodes: Nodes, old: int, new: int) -> Nodes:
    names = {a: replace(a, slot=new) for a in leaves(nodes, Argument) if a.slot == old}
    return tuple(Node(op, tuple(names.get(each, each) for each in inputs)) for op, inputs in nodes)
