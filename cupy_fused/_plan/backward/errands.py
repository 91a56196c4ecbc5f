"""The sums for the norm of a residual's branch, taken where the branch is added."""

from typing import Any, NamedTuple

from ..._problem.gradients import Errand
from ..norm import functions
from ..slots import Slots
from ..views import View
from .derivation import Derivation
from .sums import Pair


class BranchNorm(NamedTuple):
    x: View
    table: View
    targets: Pair
    """All of these have the shape of `x`."""

    def terms(self, point: int, derivation: Derivation) -> tuple[Any, Any]:
        """If the branch's gradient is that at this point."""
        normalized = functions.normalize(derivation.term(self.x), derivation.term(self.table))
        return derivation.gradient(point), normalized


def branch_norms(slots: Slots, errands: tuple[Errand, ...]) -> dict[int, BranchNorm]:
    """By the slot of the branch. A norm whose table has been moved is measured again."""
    found = {}
    for argument, *arrays in errands:
        x, table, sums = (slots.views[slot] for slot in arrays)
        if table.packs(0, 4):
            table = table.as_table(x.shape, sums.shape[1] > 1, 0).broadcast(x.shape, 0)
            first, second = (each.broadcast(x.shape, 0) for each in _halves(sums, sums.shape[1:]))
            found[argument] = BranchNorm(x, table, (first, second))
    return found


def parts_of(sums: View) -> Pair:
    """An errand's array, as sums in one part."""
    return _halves(sums, (sums.shape[1], 1, sums.shape[2]))


def _halves(sums: View, shape: tuple[int, ...]) -> tuple[View, View]:
    return sums.as_dense(shape), sums.moved(sums.strides[0]).as_dense(shape)
