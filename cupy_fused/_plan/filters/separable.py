"""Decides which passes of a separable filter share a launch. Mostly that is all of them."""

from collections.abc import Sequence
from math import isclose

from ..._problem.filters import Pass, Separable
from ..._problem.functions import multiply
from ..._problem.layout import Shape, is_integer_type
from ..builder import Builder
from ..chains import Step
from .correlation import correlate
from .frames import Job, Line, allocated, parts_of
from .sheets import Combining, Group, sheets_of, sums_first
from .weights import Weights


def add_separable(builder: Builder, job: Job, op: Separable) -> None:
    _Planner(builder, job, op).add_stages()


class _Planner:
    def __init__(self, builder: Builder, job: Job, op: Separable) -> None:
        self.builder, self.job, self.op = builder, job, op
        self.rounding = "uint8" if op.rounding == "bool" else op.rounding
        self.between = self.rounding or (
            builder.complex_type if parts_of(job.out) == 2 else builder.real_type
        )

    def add_stages(self) -> None:
        job, terms, squares = self.job, self.op.terms, self.op.combination == "magnitude"
        whole = Combining(self.rounding, len(terms) > 1 or squares, squares, squares)
        ordered = not all(map(self._commutes, terms))
        if launch := sheets_of(self.builder, job, Group(terms, self.op.first, ordered, whole)):
            launch()
            return
        total = None
        if len(terms) > 1:
            total = allocated(self.builder, job.temporary(job.out.shape, self.between))
        for at, term in enumerate(terms):
            last = at == len(terms) - 1
            own = job if last or total is None else job._replace(out=total, post=())
            combining = whole._replace(takes_root=squares and last, earlier=total if at else None)
            commutes = self._commutes(term)
            passes = sorted(term, key=lambda a: job.order.index(a.axis)) if commutes else term
            with self.builder.temporaries():
                self._add_term(own, passes, self.op.first, not commutes, combining)

    def _add_term(
        self, job: Job, passes: Sequence[Pass], first: Shape, ordered: bool, combining: Combining
    ) -> None:
        """As many of the last passes as share a launch, after those before them."""
        for count in range(min(3, len(passes)), -1, -1):
            earlier, later = passes[: len(passes) - count], passes[len(passes) - count :]
            if not later and earlier and not combining.combines:
                earlier, later = passes[:-1], passes[-1:]
            own, own_first = job, first
            if earlier:
                left = {each.axis for each in later}
                shape = tuple((job.x if a in left else job.out).shape[a] for a in range(len(first)))
                own = job._replace(x=job.temporary(shape, self.between), pre=())
                own_first = tuple(start * (axis in left) for axis, start in enumerate(first))
            group = Group((tuple(later),), own_first, ordered, combining)
            if count and not sheets_of(self.builder, own, group):
                continue
            if earlier:
                own = own._replace(x=allocated(self.builder, own.x))
                rest = tuple(whole - part for whole, part in zip(first, own_first, strict=True))
                before = job._replace(out=own.x, post=())
                self._add_term(before, earlier, rest, ordered, Combining(self.rounding))
            if launch := sheets_of(self.builder, own, group):
                launch()
            else:
                self._add_long_pass(own, later[0], own_first)
            return

    def _add_long_pass(self, job: Job, long: Pass, first: Shape) -> None:
        lines = {axis: Line(first=start) for axis, start in enumerate(first)}
        start = first[long.axis] - long.before
        lines[long.axis] = Line(first=start, taps=len(long.taps), mode=long.mode, tap_stride=1)
        taps = long.taps
        if sums_first(taps, self.rounding):
            scale = Step.of(multiply, float(taps[0]))
            job, taps = job._replace(post=[scale, *job.post]), (1.0,) * len(taps)
        correlate(self.builder, job, lines, Weights.of_taps(self.builder, taps))

    def _commutes(self, passes: Sequence[Pass]) -> bool:
        """Whether another order gives the same, or integers that are still within one an axis."""
        job, every = self.job, [each.taps for each in passes]
        averages = all(isclose(sum(taps), 1, rel_tol=1e-14) for taps in every)
        fills = not job.fills_with_zero and any(each.mode == "constant" for each in passes)
        if len(passes) < 2 or self.rounding is None:
            return len(passes) < 2 or averages or not fills
        if fills or job.pre or not is_integer_type(job.x.dtype):
            return False
        # Whole numbers wrap alike in any order. SciPy's sums of equal taps are exact.
        whole = all(float(tap).is_integer() for taps in every for tap in taps)
        whole &= self.rounding != "uint64"  # Float64 does not hold its wrapped negative numbers.
        smooths = averages and all(0 <= min(taps) < max(taps) for taps in every)
        return whole or (smooths and job.x.dtype == self.rounding)
