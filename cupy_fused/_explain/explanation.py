"""What `explain` returns."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from .._plan import Card, Fill, Launch, Plan, Transform, plan_for
from .._problem.operations import Convolution
from .._problem.problem import Problem
from .._runtime import Prepared
from .._runtime.gpu import require_gpu
from .._runtime.modules import usable_module
from . import launches
from .calls import Call
from .estimate import Estimate, estimate_of
from .floor import floor_of
from .running import Choice, Runner, edits_of
from .tables import Tabular, scaled

# How far down the cost model's order the alternatives go.
_RANKS = 9


class PlannedKernel:
    """One launch of a plan. `grid` and `block` are as `cupy.RawKernel` takes them."""

    def __init__(self, launch: Launch) -> None:
        self._kernel = launch.kernel
        self.name, self.shared_bytes = launch.kernel.name, launch.shared_bytes
        self.grid, self.block = (launch.blocks,), (launch.threads,)

    @property
    def source(self) -> str:
        """The complete CUDA text."""
        return self._kernel.source()

    @property
    def module(self) -> Any:
        """Its `cupy.RawModule`. That of a `wgmma` kernel is loaded at once, and so needs a GPU."""
        if self._kernel.needs_hopper:
            require_gpu()
        return usable_module(self._kernel)

    def __repr__(self) -> str:
        return f"{self.name}<<<{self.grid[0]}, {self.block[0]}, {self.shared_bytes}>>>"


class Explanation(Tabular):
    """A call's plan. Its wording may change between releases."""

    _header = ("", "kernel", "fuses", "core", "tile", "grid", "shared")
    _without_rows = ("no launches",)

    def __init__(self, call: Call, prepared: Prepared, card: Card, rank: int | None = None) -> None:
        problem, layouts = prepared.problem, prepared.layouts
        assert isinstance(problem, Problem)
        self._call, self._prepared, self._card, self._rank = call, prepared, card, rank
        first, result = layouts[0], layouts[problem.out]
        self._plan = Plan((), 0) if 0 in result.shape else plan_for(problem, layouts, card, rank)
        self._launches = [stage for stage in self._plan.stages if isinstance(stage, Launch)]
        self.kernels = tuple(map(PlannedKernel, self._launches))
        """By their number in the table."""
        precision = "".join(f", in {op.precision}" for op, _ in problem.nodes_of(Convolution))
        self._title = (
            f"{call.operator.__name__} on {card.name}: {first.dtype}{list(first.shape)} -> "
            f"{result.dtype}{list(result.shape)}{precision}"
        )

    @property
    def sources(self) -> tuple[str, ...]:
        """The complete CUDA source of each kernel, by its number in the table."""
        return tuple(kernel.source for kernel in self.kernels)

    @property
    def estimate_ms(self) -> float:
        """The cost model's time on the card."""
        return 1000 * self._estimate.seconds

    @cached_property
    def alternatives(self) -> tuple["Explanation", ...]:
        """Plans with other tiles and grids for the same call, cheapest first."""
        found = [self]
        for rank in (None, *range(_RANKS)):
            other = Explanation(self._call, self._prepared, self._card, rank)
            if all(other._plan != each._plan for each in found):
                found.append(other)
        return tuple(sorted(found[1:], key=lambda each: each.estimate_ms))

    def run(self, sources: Mapping[int, str] | None = None) -> Any:
        """Makes the call by this plan, on the present values of its arguments.

        Args:
            sources: From a kernel's number to CUDA text that runs in its place. That gets the same
                arguments and grid, and so must keep the kernel's name and its `Args`.
        """
        originals = [launch.kernel for launch in self._launches]
        choice = Choice(self._rank, () if sources is None else edits_of(sources, originals))
        return self._call.through(partial(Runner, choice=choice, card=self._card))

    @cached_property
    def _estimate(self) -> Estimate:
        return estimate_of(self._plan, self._prepared.layouts, self._card)

    @property
    def _rows(self) -> list[Sequence[str]]:  # type: ignore[override]
        wording, numbers = launches.Wording(self._prepared.scalars), iter(range(len(self.kernels)))
        return [
            (str(next(numbers)), *_cells(stage, wording))
            if isinstance(stage, Launch)
            else ("", *_library_cells(stage))
            for stage in self._plan.stages
        ]

    @property
    def _totals(self) -> dict[str, str]:  # type: ignore[override]
        floor = floor_of(self._prepared, self._plan)
        totals = {
            "scratch": scaled(self._plan.scratch_bytes, "B"),
            "bytes": scaled(floor.bytes, "B"),
            "operations": scaled(floor.operations, "FLOP"),
            "floor": str(floor),
            "estimate": f"{self.estimate_ms:.3g} ms",
        }
        reasons = self._estimate.reasons
        return totals | {"why": "; ".join(reasons)} if reasons else totals


def _cells(launch: Launch, wording: launches.Wording) -> Sequence[str]:
    return (
        launch.kernel.name,
        ", ".join(wording.fused(launch)),
        launches.core(launch.kernel),
        launches.tile(launch),
        f"{launch.blocks} x {launch.threads}",
        scaled(launch.shared_bytes, "B"),
    )


def _library_cells(stage: Fill | Transform) -> Sequence[str]:
    if isinstance(stage, Fill):
        return "memset", f"reset {scaled(stage.size, 'B')}", "", "", "", ""
    count, *sides = map(str, (stage.source.shape[0], *stage.sides))
    job = "inverse transform" if stage.inverse else "transform"
    return "cuFFT", job, stage.source.dtype, " x ".join(sides), count, ""
