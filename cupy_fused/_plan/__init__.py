"""From a Problem and a card's facts to kernels, grids and arguments. Pure Python: no CuPy."""

from functools import lru_cache

from .._problem.filters import Filter
from .._problem.gradients import Gradients
from .._problem.layout import Layout
from .._problem.problem import Problem
from . import batches, filters, kernels, planner, shapes
from .arguments import Address
from .backward import add_gradient_stages
from .backward import kernels as gradient_kernels
from .builder import Builder
from .card import H100, Card
from .conv import kernels as conv_kernels
from .kernels import Kernel
from .launch import Fill, Launch, Plan, Transform
from .norm import kernels as norm_kernels
from .slots import Slots
from .views import View

__all__ = ["FAMILIES", "H100", "Card", "Fill", "Kernel", "Launch", "Plan", "Transform", "plan_for"]

FAMILIES = (
    *kernels.FAMILIES,
    *norm_kernels.FAMILIES,
    *conv_kernels.FAMILIES,
    *gradient_kernels.FAMILIES,
    *filters.FAMILIES,
    *shapes.FAMILIES,
)


@lru_cache(maxsize=1024)
def plan_for(
    task: Problem | Gradients, layouts: tuple[Layout, ...], card: Card, rank: int | None = None
) -> Plan:
    """With a `rank`, an alternative to the planner's choice; see `Builder.rank`."""
    views = [View(Address(slot), *layout) for slot, layout in enumerate(layouts)]
    real = "double" if task.real == "float64" else "float"
    if isinstance(task, Gradients):
        builder = Builder(card, batches.gradient_index(task.forward, layouts), real, rank)
        add_gradient_stages(builder, views, task)
        return builder.plan()
    if any(isinstance(node.op, Filter) for node in task.nodes):
        builder = Builder(card, filters.index_of(layouts), real, rank)
        filters.add_filter_stages(builder, Slots(views), task)
        return builder.plan()
    index, pieces = batches.index_and_pieces(task, layouts)
    builder = Builder(card, index, real, rank)
    for problem, first_sample in pieces:
        builder.reuse_scratch()
        planner.add_stages(builder, Slots(views, first_sample), problem)
    return builder.plan()
