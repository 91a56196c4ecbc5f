"""A call's arrays, as the views and steps that its nodes refer to."""

from typing import NamedTuple

from .._problem.layout import Shape
from .._problem.problem import Problem
from .._problem.values import Argument, Nodes, Value, leaves
from .chains import Step
from .views import View


class Slots(NamedTuple):
    views: list[View]
    first_sample: int = 0

    def view(self, slot: int, shape: Shape, first_axis: int | None = None) -> View:
        view = self.views[slot]
        if first_axis is None:
            first_axis = len(shape) - len(view.shape)
        return view.broadcast(shape, first_axis).from_sample(self.first_sample)

    def operand(self, array: Argument | None, shape: Shape) -> View | None:
        return self.view(array.slot, shape, array.first_axis) if array else None

    def per_channel(self, array: Argument | None) -> View | None:
        return self.view(array.slot, (1, *self.views[array.slot].shape, 1), 1) if array else None

    def kept(self, problem: Problem) -> tuple[dict[int, View], dict[int, View]]:
        """The values that it keeps and the tables of its norms, each by the value's index."""
        values, tables = {}, {}
        for kept, slot in problem.kept:
            view, shape = self.views[slot], problem.shapes[kept.value]
            if kept.kind == "elements":
                values[kept.value] = self.view(slot, shape)
            elif kept.is_table and view.packs(0, 4):  # A hook on saved tensors may have moved it.
                tables[kept.value] = view.as_table(shape, kept.kind == "sample", self.first_sample)
        return values, tables

    def step(self, section: Nodes, shape: Shape) -> Step:
        views = {array: self.operand(array, shape) for array in leaves(section, Argument)}
        return Step(section, (Value(len(section)),)).renamed(views)
