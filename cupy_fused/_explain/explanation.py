"""A plan as text, and as a table for notebooks."""

import html
from collections.abc import Sequence

from .._plan import Fill, Kernel, Launch, Plan, Transform
from . import launches
from .floor import Floor

_HEADER = ("", "kernel", "fuses", "core", "tile", "grid", "shared")


class Explanation:
    """What `explain` returns. Its wording may change between releases."""

    def __init__(self, title: str, plan: Plan, wording: launches.Wording, floor: Floor) -> None:
        self._title = title
        self._kernels: list[Kernel] = []
        self._rows: list[Sequence[str]] = []
        for stage in plan.stages:
            if isinstance(stage, Fill):
                self._rows.append(("", "memset", f"reset {_bytes(stage.size)}", "", "", "", ""))
            elif isinstance(stage, Transform):
                count, *sides = map(str, (stage.source.shape[0], *stage.sides))
                job = "inverse transform" if stage.inverse else "transform"
                self._rows.append(
                    ("", "cuFFT", job, stage.source.dtype, " x ".join(sides), count, "")
                )
            else:
                self._rows.append((str(len(self._kernels)), *_cells(stage, wording)))
                self._kernels.append(stage.kernel)
        self._totals = {
            "scratch": _bytes(plan.scratch_bytes),
            "bytes": _bytes(floor.bytes),
            "operations": _scaled(floor.operations, "FLOP"),
            "floor": f"{1000 * floor.seconds:.3g} ms on an H100, set by {floor.resource}",
        }

    @property
    def sources(self) -> tuple[str, ...]:
        """The complete CUDA source of each kernel, by its number in the table."""
        return tuple(kernel.source() for kernel in self._kernels)

    def __repr__(self) -> str:
        rows = [_HEADER, *self._rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        totals = [f"{name:<10}  {value}" for name, value in self._totals.items()]
        return "\n".join([self._title, *(table if self._rows else ["no launches"]), *totals])

    def _repr_html_(self) -> str:
        rows = "".join(_html_row("td", row) for row in self._rows)
        totals = _html_row("th", list(self._totals)) + _html_row("td", list(self._totals.values()))
        # The classes keep notebooks from reading dollar signs in an expression as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(self._title)}</p>'
            f"<table><thead>{_html_row('th', _HEADER)}</thead><tbody>{rows}</tbody></table>"
            f"<table>{totals}</table></div>"
        )


def _cells(launch: Launch, wording: launches.Wording) -> Sequence[str]:
    return (
        launch.kernel.name,
        ", ".join(wording.fused(launch)),
        launches.core(launch.kernel),
        launches.tile(launch),
        f"{launch.blocks} x {launch.threads}",
        _bytes(launch.shared_bytes),
    )


def _html_row(tag: str, cells: Sequence[str]) -> str:
    inner = (f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells)
    return f"<tr>{''.join(inner)}</tr>"


def _bytes(count: int) -> str:
    return _scaled(count, "B")


def _scaled(count: int, unit: str) -> str:
    rounded = float(f"{count:.3g}")
    power = sum(rounded >= 1000**each for each in range(1, 5))
    return f"{rounded / 1000**power:g} {('', 'k', 'M', 'G', 'T')[power]}{unit}"
