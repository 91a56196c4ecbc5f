"""The time of a plan: by the model of a kernel's family, or else by the bytes that it moves."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from .._plan import Card, Fill, Launch, Plan, kernels
from .._plan.arguments import Address, leaves
from .._plan.conv.rates import overlapped
from .._plan.filters.rates import moving_seconds
from .._plan.launch import CONSTANTS, SCRATCH
from .._plan.norm import kernels as norms
from .._problem.layout import ITEM_SIZES, Layout
from .floor import distinct_bytes

# What an H100 takes for a kernel that has next to nothing to do, with L2 empty.
_LAUNCH_SECONDS = 3e-6

_PASSES = {
    norms.Rows: "norm_rows holds each row on chip, and so reads it once",
    norms.Statistics: "norm_statistics takes a pass of its own, as no kernel holds all of a set",
    kernels.Copy: "common_copy moves an array whose layout the other kernels cannot use",
}


class Estimate(NamedTuple):
    seconds: float
    reasons: list[str]
    """Why the kernels serve the call."""


def estimate_of(plan: Plan, layouts: Sequence[Layout], card: Card) -> Estimate:
    moving = [moving_seconds(card, size) for size in _moved(plan, layouts)]
    left, total, reasons = {*range(len(moving))}, 0.0, []
    for stages, cost_of in plan.costings:
        # No model counts the copy that makes an operand usable.
        own = {at for at in stages if not _is_copy(plan.stages[at])} & left
        seconds, reason, counts_memory = cost_of()
        if not counts_memory:
            seconds = float(overlapped(seconds, sum(moving[at] for at in own)))
        total += seconds + _LAUNCH_SECONDS
        left -= own
        reasons.append(reason)
    total += sum(moving[at] + _LAUNCH_SECONDS for at in left)
    families = (type(each.kernel) for each in plan.stages if isinstance(each, Launch))
    reasons += [_PASSES[family] for family in families if family in _PASSES]
    if plan.stages and not reasons:
        reasons = ["each kernel is one pass over its arrays"]
    # Phases and batches repeat a family. Its first reason stands for them all.
    firsts: dict[str, str] = {}
    for reason in reasons:
        firsts.setdefault(reason.split()[0], reason)
    return Estimate(total, [*firsts.values()])


def _is_copy(stage: object) -> bool:
    return isinstance(stage, Launch) and isinstance(stage.kernel, kernels.Copy)


def _moved(plan: Plan, layouts: Sequence[Layout]) -> list[float]:
    """By each stage: every array that it points to, or its share of one that is in pieces."""
    pointed = [
        [each for each in leaves(stage.arguments) if type(each) is Address]
        if isinstance(stage, Launch)
        else []
        for stage in plan.stages
    ]
    pieces: dict[int, set[int]] = defaultdict(set)
    for slot, offset in (address for addresses in pointed for address in addresses):
        pieces[slot].add(offset)

    def size(at: int, slot: int, offset: int) -> float:
        if slot == SCRATCH:
            made = (each for each in reversed(plan.allocations) if each.stage <= at)
            return next((a.size for a in made if a.offset <= offset < a.offset + a.size), 0)
        return 0 if slot == CONSTANTS else distinct_bytes(layouts[slot]) / len(pieces[slot])

    def moved(at: int) -> float:
        if isinstance(stage := plan.stages[at], Launch):
            return sum(size(at, *address) for address in pointed[at])
        if isinstance(stage, Fill):
            return stage.size
        return sum(prod(a.shape) * ITEM_SIZES[a.dtype] for a in (stage.source, stage.target))

    return [*map(moved, range(len(plan.stages)))]
