"""The bar that a long call shows, on a terminal or in a notebook."""

import sys
from typing import Any

from tqdm import tqdm

# A shorter wait needs no explaining.
_QUIET_SECONDS = 2


class _Bar(tqdm):
    monitor_interval = 0  # No thread of tqdm's outlives the call.


def progress_bar(doing: str, unit: str, total: int | None = None, shown: bool = True) -> Any:
    return _Bar(
        desc=f"cupy_fused: {doing}",
        total=total,
        unit=f" {unit}",
        leave=False,
        miniters=1,
        delay=_QUIET_SECONDS,
        disable=not shown
        or (False if "ipykernel" in sys.modules else None),  # None: off terminals.
    )
