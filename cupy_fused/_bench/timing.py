"""What `benchmark` found, as text and as a table for notebooks."""

from collections.abc import Sequence
from dataclasses import dataclass

from .._explain.floor import Floor
from .._explain.tables import Tabular, scaled
from .survey import KernelTime


@dataclass(frozen=True)
class Times:
    wall_ms: float
    card_ms: float | None = None

    @property
    def ms(self) -> float:
        return self.wall_ms if self.card_ms is None else self.card_ms

    def __str__(self) -> str:
        on_card = "" if self.card_ms is None else f"{self.card_ms:.3g} ms on the card, "
        return f"{on_card}{self.wall_ms:.3g} ms by the wall clock"


class Timing(Tabular):
    """What `benchmark` returns. Its wording may change between releases.

    Attributes:
        ms: The time on the card, or by the wall clock if the text gives only that.
        reference_ms: The reference's. None without one.
        error: ‖result - reference‖ / ‖reference‖, of the worst array. None without a reference.
    """

    _header = ("kernel", "launches", "grid", "block", "shared", "ms")

    def __init__(
        self,
        title: str,
        times: Times,
        kernels: Sequence[KernelTime],
        floor: Floor | None,
        reference: Times | None,
        error: float | None,
    ) -> None:
        self.ms, self.error = times.ms, error
        self.reference_ms = None if reference is None else reference.ms
        self._title, self._rows = title, [*map(_cells, kernels)]
        self._totals = {"time": str(times)}
        if floor and floor.seconds and self.ms:
            self._totals["floor"] = f"{floor}: {1000 * floor.seconds / self.ms:.0%} of the time"
        if reference:
            ratio = f": {reference.ms / self.ms:.3g} times as long" if self.ms else ""
            self._totals |= {"reference": f"{reference}{ratio}", "error": f"{error:.1e}"}


def _cells(kernel: KernelTime) -> Sequence[str]:
    name, grid, block, shared_bytes = kernel.started
    shared = scaled(shared_bytes, "B") if grid else ""
    return name, str(kernel.launches), _extent(grid), _extent(block), shared, f"{kernel.ms:.3g}"


def _extent(sizes: Sequence[int]) -> str:
    while len(sizes) > 1 and sizes[-1] == 1:
        sizes = sizes[:-1]
    return " x ".join(map(str, sizes))
