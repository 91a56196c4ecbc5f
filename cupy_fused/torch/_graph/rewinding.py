"""Prepares both passes of a series that records gradients, for one set of sizes."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime import Prepared
from ..._runtime.series import Member, Place
from .._library import type_name
from .arranging import Arrangement, Dense, apart, prepare, shared_memory
from .course import Course
from .region import Form


def forward_of(course: Course, given: Sequence[Tensor]) -> Arrangement:
    """Its result leaves, then the inner values that are read, and then what the members make."""
    calls, layouts = apart(course.outline, given)
    arrays, steps = [*layouts], []
    for at, needs in enumerate(course.needs):
        inputs, first = course.outline.inputs[at], course.first + len(arrays)
        arrays += (Dense.of(calls[at].layout_of(each)) for each in needs.made)
        indices = [*inputs, *range(first, course.first + len(arrays)), course.first + at]
        steps.append((calls[at].keeping(needs.made, len(inputs)), indices))
    made = range(course.last + 1, course.first + len(arrays))
    return _arranged(steps, course.first, arrays, [course.last, *course.inner, *made])


def backward_of(course: Course, tensors: Sequence[Tensor]) -> Arrangement:
    """It is given what the course has saved, and the result's gradient. Those `computed` leave."""
    return _Rewinder(course, tensors).arranged()


def _arranged(
    steps: list[tuple[Prepared, list[int]]], given: int, arrays: list[Dense], leaving: list[int]
) -> Arrangement:
    """Indices count the given tensors, and then `arrays`."""
    inner = sorted({*range(given, given + len(arrays))} - {*leaving})
    numbers = {index: number for number, index in enumerate((*range(given), *leaving, *inner))}
    members = [Member(each, [Place(numbers[i], 0) for i in indices]) for each, indices in steps]
    return Arrangement(members, *([arrays[i - given] for i in a] for a in (leaving, inner)))


class _Rewinder:
    """A value's gradient is a list of terms, until a convolution's kernel or a pass adds them."""

    def __init__(self, course: Course, tensors: Sequence[Tensor]) -> None:
        self.course, self.tensors, self.given = course, [*tensors], len(tensors)
        self.places = {index: place for place, index in enumerate(course.read)}
        self.terms: dict[int, list[int]] = defaultdict(list, {course.last: [self.given - 1]})
        self.owners: dict[int, int] = {}
        """The value that each new array was made for."""
        self.steps: list[tuple[Prepared, list[int]]] = []
        self.fill = shared_memory()
        self.fill(max(each.nbytes for each in tensors), torch.uint8, tensors[0].device)

    def arranged(self) -> Arrangement:
        end = self.given - 1
        for at, needs in reversed(list(enumerate(self.course.needs))):
            self.go_back(at, range(end - len(needs.made), end))
            end -= len(needs.made)
        leaving = [self.total(index, owns=True) for index in self.course.computed]
        arrays = [Dense.like(each) for each in self.tensors[self.given :]]
        return _arranged(self.steps, self.given, arrays, leaving)

    def go_back(self, at: int, made: range) -> None:
        course, needs = self.course, self.course.needs[at]
        form, values = course.outline.forms[at], course.arrays_of(at)
        assert isinstance(form, Form)
        upstream = self.total(course.first + at)
        wanted = [i for i, a in enumerate(values) if a >= course.first or a in course.wanted]
        if needs.term in wanted:
            self.terms[values[needs.term]].append(upstream)
            wanted.remove(needs.term)
        if not wanted:
            return
        arrays = [self.places.get(index, upstream) for index in values]
        unused = iter(made)
        kept = [
            self.places[course.first + at] if each.kind == "result" else next(unused)
            for each in needs.kept
        ]
        terms = self.terms.pop(values[0], []) if 0 in wanted else []
        prepared, _ = form.call.prepare_gradients(
            self.of(arrays),
            self.tensors[upstream],
            wanted,
            [*zip(needs.kept, self.of(kept), strict=True)],
            self.of(terms),
        )
        targets = [self.new(values[i], arrays[i]) for i in wanted]
        self.steps.append((prepared, [*arrays, upstream, *kept, *terms, *targets]))

    def total(self, value: int, owns: bool = False) -> int:
        """One that the value `owns` is an array for it alone, in its layout."""
        terms = self.terms.pop(value)
        if len(terms) == 1 and (not owns or self.owners.get(terms[0]) == value):
            return terms[0]
        total = self.new(value, self.places.get(value, terms[0]))
        out = self.tensors[total]
        form = Form.adding(type_name(out.dtype), len(terms))
        self.steps.append((prepare(form, self.of(terms), out), [*terms, total]))
        return total

    def new(self, value: int, like: int) -> int:
        """An array for a term of the value's gradient."""
        model, index = self.tensors[like], len(self.tensors)
        shape, strides, dtype = Dense.like(torch.empty_like(model, device="meta"))
        self.tensors.append(
            self.fill(model.numel(), dtype, model.device).as_strided(shape, strides)
        )
        self.terms[value].append(index)
        self.owners[index] = value
        return index

    def of(self, indices: Sequence[int]) -> list[Tensor]:
        return [self.tensors[index] for index in indices]
