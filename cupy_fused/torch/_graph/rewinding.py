"""Prepares both passes of a series that records gradients, for one set of sizes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..._problem.gradients import Errand, Gradients, added_bias, check_differentiable, with_kept
from ..._problem.values import ENTRY, Argument, Node, Number, leaves, renumbered
from ..._runtime import Prepared, view_of
from ..._runtime.series import Member, Place
from .._library import type_name
from .._operator import checked
from .arranging import Arrangement, Dense, apart, prepare, shared_memory
from .course import Course
from .region import Form
from .stretches import Stretch

_Call = tuple[Prepared, list[int]]
"""With the indices of its arrays, which count the given tensors and then the new ones."""


def forward_of(course: Course, given: Sequence[Tensor]) -> Arrangement:
    """Its result leaves, then the inner values that are read, and then what the members make."""
    prepared, layouts = apart(course.outline, given)
    arrays, calls = [*layouts], []
    for at, needs in enumerate(course.needs):
        inputs, first = course.outline.inputs[at], course.first + len(arrays)
        arrays += (Dense.of(prepared[at].layout_of(each)) for each in needs.made)
        indices = [*inputs, *range(first, course.first + len(arrays)), course.first + at]
        calls.append((prepared[at].keeping(needs.made, len(inputs)), indices))
    made = range(course.last + 1, course.first + len(arrays))
    return _arranged(calls, course.first, arrays, [course.last, *course.inner, *made])


def backward_of(course: Course, tensors: Sequence[Tensor]) -> Arrangement:
    """It is given what the course has saved, and the result's gradient. Those `computed` leave."""
    return _Rewinder(course, tensors).arranged()


def _arranged(
    calls: list[_Call], given: int, arrays: list[Dense], leaving: list[int]
) -> Arrangement:
    inner = sorted({*range(given, given + len(arrays))} - {*leaving})
    numbers = {index: number for number, index in enumerate((*range(given), *leaving, *inner))}
    members = [Member(each, [Place(numbers[i], 0) for i in indices]) for each, indices in calls]
    return Arrangement(members, *([arrays[i - given] for i in a] for a in (leaving, inner)))


class _Use(NamedTuple):
    tensor: int
    value: int | None = None
    """The one that gets its gradient."""
    dtype: torch.dtype | None = None
    """Of that gradient, if not the tensor's."""


class _Rewinder:
    """A value's gradient is a list of terms, until a convolution's kernel or a pass adds them."""

    def __init__(self, course: Course, tensors: Sequence[Tensor]) -> None:
        self.course, self.tensors, self.given = course, [*tensors], len(tensors)
        self.places = {index: place for place, index in enumerate(course.read)}
        self.terms: dict[int, list[int]] = defaultdict(list, {course.last: [self.given - 1]})
        self.owners: dict[int, int] = {}
        """The value that each new array was made for."""
        self.uses: list[_Use] = []
        self.numbers: list[float] = []
        self.stretches: dict[int, Stretch] = {}
        self.calls: list[_Call] = []
        members = range(len(course.needs))
        self.readers = Counter(value for at in members for value in course.arrays_of(at))
        self.fill = shared_memory()
        self.fill(max(each.nbytes for each in tensors), torch.uint8, tensors[0].device)

    def arranged(self) -> Arrangement:
        for at in reversed(range(len(self.course.needs))):
            self.go_back(at)
        leaving = [self.total(index, owns=True) for index in self.course.computed]
        arrays = [Dense.like(each) for each in self.tensors[self.given :]]
        return _arranged(self.calls, self.given, arrays, leaving)

    def go_back(self, at: int) -> None:
        own = self.course.first + at
        upstream = self.total(self.stretches[at].end if at in self.stretches else own)
        stretch = self.stretches.pop(at, None) or self.stretch_of(at, upstream)
        if stretch.end == own and self.course.needs[at].term is not None:
            (term,) = leaves(stretch.problem.nodes[-1:], Argument)
            if (value := self.disown(term.slot).value) is not None:
                self.terms[value].append(upstream)
        self.differentiate(self.lengthened(stretch, at), upstream)

    def stretch_of(self, at: int, stand_in: int) -> Stretch:
        """A member as it ran. `stand_in` takes the place of tensors that were not saved."""
        course, first = self.course, len(self.uses)
        form, values, needs = course.outline.forms[at], course.arrays_of(at), course.needs[at]
        assert isinstance(form, Form)
        places = [self.places.get(index, stand_in) for index in values]
        arrays = [self.tensors[place].detach() for place in places]
        checker, _ = checked(form.call, arrays)
        positions = {id(each): position for position, each in enumerate(arrays)}
        for position in (positions[id(each.source)] for each in checker.arguments.arrays):
            value = values[position]
            is_wanted = value >= course.first or value in course.wanted
            self.uses.append(_Use(places[position], value if is_wanted else None))
        problem = checker.problem(backward=True)
        nodes = renumbered(problem.nodes, first.__add__, len(self.numbers).__add__)
        self.numbers += checker.numbers()
        made = iter(course.made_by(at))
        kept = [
            (each, self.use(self.places[course.first + at] if each.is_result else next(made)))
            for each in needs.kept
        ]
        return Stretch(with_kept(replace(problem, nodes=nodes), kept), first, course.first + at)

    def lengthened(self, stretch: Stretch, at: int) -> Stretch:
        """By the steps that made its `x`, if no other gradient of that is still to come."""
        course, x = self.course, self.uses[stretch.x]
        if x.value is None or x.value < course.first or not stretch.is_plain:
            return stretch
        operands = {self.uses[a.slot].value for a in leaves(stretch.problem.nodes, Argument)}
        if x.value in operands or any(x.value in each for each in course.outline.inputs[:at]):
            return stretch
        maker = x.value - course.first
        earlier = self.stretches[maker] = self.stretch_of(maker, x.tensor)
        if not earlier.is_plain or earlier.problem.wide != stretch.problem.wide:
            return stretch
        if earlier.only_adds():
            if (bias := earlier.bias()) is None:
                return stretch
            self.uses.append(self.disown(bias.slot))
            start = Node(added_bias, (ENTRY, replace(bias, slot=len(self.uses) - 1)))
            return stretch.after((start,), self.arrivals(x.value))
        wanted = {slot for slot, each in enumerate(self.uses) if each.value is not None}
        if stretch.convolution != 0 or not earlier.may_cut(wanted):
            return stretch
        sums, kept = -1 - maker, earlier.sums()
        tensor = x.tensor if kept is None else self.uses[kept].tensor
        self.uses.append(_Use(tensor, sums, getattr(torch, earlier.sums_type)))
        self.stretches[maker], tail = earlier.cut(sums, len(self.uses) - 1)
        self.disown(stretch.x)
        return stretch.joined(tail, self.arrivals(x.value))

    def differentiate(self, stretch: Stretch, upstream: int) -> None:
        problem, x = stretch.problem, self.uses[stretch.x]
        read = [stretch.x, *(each.slot for each in leaves(problem.nodes, Argument))]
        slots = {a: i for i, a in enumerate(dict.fromkeys([*read, *(a for _, a in problem.kept)]))}
        uses = [self.uses[slot] for slot in slots]
        wanted = {slot: each for slot, each in enumerate(uses) if each.value is not None}
        if not wanted:
            return
        terms = [] if x.value is None else self.terms.pop(x.value, [])
        indices = [*(each.tensor for each in uses), upstream, *terms]
        numbers = {each.slot: i for i, each in enumerate(leaves(problem.nodes, Number))}
        problem = replace(
            problem,
            nodes=renumbered(problem.nodes, slots.__getitem__, numbers.__getitem__),
            out=len(uses),
            kept=tuple((each, slots[slot]) for each, slot in problem.kept),
        )
        check_differentiable(problem, wanted)
        targets = tuple((slot, place) for place, slot in enumerate(wanted, len(indices)))
        task = Gradients(problem, targets, tuple(range(len(uses) + 1, len(indices))))
        indices += map(self.new, wanted.values())
        for slot, use in wanted.items():
            if slot and (arrays := self.errand_for(use)):
                errand = Errand(slot, *range(len(indices), len(indices) + len(arrays)))
                task = replace(task, errands=(*task.errands, errand))
                indices += arrays
        forms = [view_of("a saved tensor", self.tensors[index].detach()) for index in indices]
        scalars, every = [self.numbers[slot] for slot in numbers], range(len(indices))
        self.calls.append((Prepared(task, scalars, every, forms, set(), set(), None), indices))

    def errand_for(self, use: _Use) -> list[int]:
        """If an operand is a norm's result and has no other gradient: the arrays of an `Errand`."""
        course, value = self.course, use.value
        if value is None or value < course.first or self.readers[value] > 1:
            return []
        if len(self.terms[value]) > 1 or sum(each.value == value for each in self.uses) > 1:
            return []
        maker = value - course.first
        stretch = self.stretches[maker] = self.stretch_of(maker, use.tensor)
        if not (norm := stretch.last_norm()):
            return []
        x, table, place = norm
        like = self.tensors[self.uses[place].tensor]
        channels = stretch.problem.result_shape[1]
        sums = self.fill(len(like) // 2, like.dtype, like.device).view(2, -1, channels)
        self.tensors.append(sums)
        slot = self.use(len(self.tensors) - 1)
        self.stretches[maker] = stretch.keeping(table._replace(kind="sums"), slot)
        return [self.uses[each].tensor for each in (x, place, slot)]

    def total(self, value: int, owns: bool = False) -> int:
        """One that the value `owns` is an array for it alone, in its layout."""
        terms = self.terms.pop(value)
        if len(terms) == 1 and (not owns or self.owners.get(terms[0]) == value):
            return terms[0]
        total = self.new(_Use(self.places.get(value, terms[0]), value))
        out, given = self.tensors[total], [self.tensors[index] for index in terms]
        form = Form.adding(type_name(out.dtype), len(terms))
        self.calls.append((prepare(form, given, out), [*terms, total]))
        return total

    def new(self, use: _Use) -> int:
        """An array for a term of its gradient."""
        assert use.value is not None
        like, index = self.tensors[use.tensor], len(self.tensors)
        shape, strides, dtype = Dense.like(torch.empty_like(like, dtype=use.dtype, device="meta"))
        self.tensors.append(self.fill(like.numel(), dtype, like.device).as_strided(shape, strides))
        self.terms[use.value].append(index)
        self.owners[index] = use.value
        return index

    def use(self, tensor: int) -> int:
        """A slot for a tensor that is only read."""
        self.uses.append(_Use(tensor))
        return len(self.uses) - 1

    def disown(self, slot: int) -> _Use:
        """Leaves a slot without a gradient, and returns what it was."""
        use = self.uses[slot]
        self.uses[slot] = _Use(use.tensor)
        return use

    def arrivals(self, value: int) -> list[int]:
        return [self.use(each) for each in self.terms.pop(value, [])]
