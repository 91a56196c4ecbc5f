"""Makes one call of a convolution and the next call's reduction of its result."""

from collections.abc import Iterable
from typing import Any

from .._plan import joining
from .._problem.problem import Problem
from .prepared import Prepared
from .series import Member, Place


def joined(members: Iterable[Member]) -> list[Member]:
    """The kernel then takes totals as it stores, which spares squeeze-and-excitation a pass."""
    found: list[Member] = []
    for member in members:
        both = _pair(found[-1], member) if found else None
        found[len(found) - bool(both) :] = [both or member]
    return found


def _pair(first: Member, second: Member) -> Member | None:
    one, other = first.prepared, second.prepared
    if not isinstance(one.problem, Problem) or not isinstance(other.problem, Problem):
        return None
    places, later, out = _by_slot(first), _by_slot(second), one.problem.out
    reads_result = (places[out], one.layouts[out]) == (later[0], other.layouts[0])
    if not (reads_result and one.has_work and joining.may_join(one.problem, other.problem)):
        return None
    problem = joining.joined(one.problem, other.problem, len(places), len(one.scalars))
    forms = [*one.every_form, *other.every_form[1:]]
    slots, written = range(len(forms)), {problem.out, *problem.updated_slots()}
    scalars = *one.scalars, *other.scalars
    read = {*slots} - {out, problem.out}
    prepared = Prepared(problem, scalars, slots, forms, read, written, None)
    return Member(prepared, [*places, *later[1:]])


def _by_slot(member: Member) -> list[Place]:
    prepared, places = member
    picked: Any = prepared.pick(places)
    return [*picked, *([] if prepared.result is None else places[-1:])]
