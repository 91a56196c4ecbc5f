"""Cuts a filter's problem into the steps that its kernels can carry, and those that they cannot."""

from collections.abc import Sequence
from math import prod
from typing import Any

from ..._problem.complex_numbers import is_complex_work
from ..._problem.filters import Correlation, Filter, FilterInputs, Resampling, Separable
from ..._problem.layout import COMPLEX_TYPES, Layout
from ..._problem.problem import Problem
from ..._problem.values import Argument, Nodes, Number, leaves, sections
from .. import complex_steps
from ..arguments import Scalar
from ..batches import LARGEST_INT_OFFSET
from ..builder import Builder
from ..chains import MOST_FUSED_STEPS, size_of
from ..norm import two_pass
from ..slots import Slots
from ..views import View
from .correlation import add_correlation
from .frames import Job, allocated, parts_of
from .resampling import add_resampling
from .separable import add_separable


def index_of(layouts: Sequence[Layout]) -> str:
    """A place beyond an axis may lie a period and the filter's reach away."""
    extents = (
        max(sum(size * abs(step) for size, step in zip(shape, strides, strict=True)), prod(shape))
        * (2 if dtype in COMPLEX_TYPES else 1)
        for shape, strides, dtype, _ in layouts
    )
    longest = max(size for layout in layouts for size in (1, *layout.shape))
    return "int" if max(*extents, 4 * longest) <= LARGEST_INT_OFFSET else "long long"


def add_filter_stages(builder: Builder, slots: Slots, problem: Problem) -> None:
    parts = sections(problem.nodes)
    at = next(at for at, part in enumerate(parts) if isinstance(part[0].op, Filter))
    (op, inputs), pre, post = parts[at][0], parts[:at], parts[at + 1 :]
    given = FilterInputs(*inputs)
    x, out = slots.view(0, problem.shape), slots.view(problem.out, problem.result_shape)
    fill: Any = tuple(Scalar(a.slot) if type(a) is Number else float(a) for a in given[1:3])
    weights = slots.views[given.weights.slot] if given.weights else None
    steps = _Steps(builder, slots)

    x, pre = steps.ahead(x, pre)
    job = Job(x, out, [slots.step(each, x.shape) for each in pre], (), fill)
    is_complex = job.input_parts == 2 or (weights is not None and parts_of(weights) == 2)
    real = builder.complex_type if is_complex else builder.real_type
    apart = parts_of(out) == 2 and (post or not is_complex)
    fused = [] if apart else post[-_fitting(post[::-1]) :] if post else []
    early = post[: len(post) - len(fused)]
    # Other blocks still read what one overwrites.
    in_place = x.address == out.address or any(a.slot == problem.out for a in _arrays(pre))
    target = allocated(builder, job.temporary(out.shape, out.dtype)) if in_place else out
    value = allocated(builder, job.temporary(out.shape, real)) if apart or early else target
    chain = [slots.step(each, out.shape) for each in fused]

    filtering = job._replace(out=value, post=() if early else chain)
    match op:
        case Separable():
            add_separable(builder, filtering, op)
        case Correlation() if weights is not None:
            add_correlation(builder, filtering, op, weights)
        case Resampling():
            add_resampling(builder, filtering, op, weights)
    if apart:
        complex_steps.apply(builder, slots, post, value, out)
        return
    if early:
        steps.apply(value, early, value)
        nothing = Separable(out.shape, ((),), "sum", None, (0,) * len(out.shape))
        add_separable(builder, Job(value, target, (), chain, (0.0, 0.0)), nothing)
    if in_place:
        builder.copy(target, out)


class _Steps:
    """Passes of their own, for steps that are complex or too many."""

    def __init__(self, builder: Builder, slots: Slots) -> None:
        self.builder, self.slots = builder, slots

    def ahead(self, x: View, pre: list[Nodes]) -> tuple[View, list[Nodes]]:
        """Applies what the filter cannot. Returns the value, and the steps that are left."""
        builder, dtypes = self.builder, [view.dtype for view in self.slots.views]
        if pre and (parts_of(x) == 2 or any(is_complex_work(each, dtypes) for each in pre)):
            value = builder.dense(x.shape, builder.complex_type)
            complex_steps.apply(builder, self.slots, pre, x, value)
            return value, []
        early = pre[: len(pre) - _fitting(pre[::-1])]
        if not early:
            return x, pre
        value = builder.dense(x.shape, builder.real_type)
        self.apply(x, early, value)
        return value, pre[len(early) :]

    def apply(self, value: View, parts: list[Nodes], target: View) -> None:
        while parts:
            count = _fitting(parts)
            chain = [self.slots.step(each, value.shape) for each in parts[:count]]
            two_pass.apply(self.builder, value, chain, target)
            value, parts = target, parts[count:]


def _fitting(parts: Sequence[Nodes]) -> int:
    """How many of the first sections make one chain."""
    count, total = 0, 0
    for part in parts:
        total += size_of(part)
        if count and total > MOST_FUSED_STEPS:
            break
        count += 1
    return count


def _arrays(parts: Sequence[Nodes]) -> list[Argument]:
    return [array for part in parts for array in leaves(part, Argument)]
