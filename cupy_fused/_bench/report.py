"""The benchmark's figures as a Markdown table and as a chart."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any


@dataclass
class Row:
    name: str
    error: float
    error_bound: float
    floor_ms: float
    ms: float | None = None
    """None for a wrong result."""
    peers_ms: dict[str, float] = field(default_factory=dict)
    peak_bytes: int | None = None
    eager_peak_bytes: int | None = None

    @property
    def best_peer_ms(self) -> float | None:
        return min(self.peers_ms.values(), default=None)

    @property
    def speed_up(self) -> float | None:
        return self.best_peer_ms / self.ms if self.best_peer_ms and self.ms else None


@dataclass
class Timings:
    """Of a whole network, by the way it was run. One with a wrong result has no time."""

    name: str
    ms: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    first_seconds: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)

    def speed_up(self, way: str) -> float | None:
        best = min((self.ms[each] for each in _RIVALS[way] if each in self.ms), default=None)
        return best / self.ms[way] if best and way in self.ms else None


_RIVALS = {
    "fuse": ("eager", "compile"),
    "replay": ("eager", "compile", "graphs"),
    "backend": ("compile",),
}


def network_table(rows: Sequence[Timings], ways: Sequence[str]) -> str:
    gains = {way: [row.speed_up(way) for row in rows] for way in _RIVALS if way in ways}
    gains = {way: each for way, each in gains.items() if any(each)}
    header = ["network", "error", "eager error", *ways, *(f"{way} speed-up" for way in gains)]
    lines = [[*header, "MB", "eager MB"]]
    for place, row in enumerate(rows):
        peaks = map(row.peak_bytes.get, ("fuse", "eager"))
        lines.append(
            [
                row.name,
                *(f"{row.errors[way]:.1e}" for way in ("fuse", "eager")),
                *(f"{row.ms[way]:.2f}" if way in row.ms else "WRONG" for way in ways),
                *(f"{gain:.2f}x" if (gain := each[place]) else "" for each in gains.values()),
                *(f"{peak / 1e6:.0f}" if peak else "" for peak in peaks),
            ]
        )
    means = [
        f"{way} over the best of {', '.join(a for a in _RIVALS[way] if a in ways)}: geometric mean "
        f"{geometric_mean(filter(None, each)):.2f}, least {min(filter(None, each)):.2f}"
        for way, each in gains.items()
    ]
    legend = "Times in ms by the wall clock. graphs: torch.compile with CUDA graphs."
    return "\n".join([legend, "", *_aligned(lines), "", *means])


def _aligned(lines: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    ruled = lines[0], ["-" * width for width in widths], *lines[1:]
    return ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in ruled]


def table(rows: Sequence[Row], machine: dict[str, Any]) -> str:
    rates = f"copy {machine['copy_bytes_per_second'] / 1e12:.2f} TB/s"
    for dtype, rate in machine.get("operations_per_second", {}).items():
        rates += f", {dtype.replace('float32', 'TF32')} product {rate / 1e12:.0f} TFLOP/s"
    legend = (
        "Times in ms. CL: given channels-last input. Speed-up: over the best peer. MB: peak memory."
    )
    return "\n".join([f"{machine['card']}; {rates}", *([legend, "", *_body(rows)] if rows else [])])


def filter_table(rows: Sequence[Row]) -> str:
    return "\n".join(["Times in ms by the wall clock.", "", *_body(rows, slice(-2))])


def _body(rows: Sequence[Row], columns: slice = slice(None)) -> list[str]:
    peers = list(dict.fromkeys(name for row in rows for name in row.peers_ms))
    header = ["row", "error", "ours", *peers, "speed-up", "floor", "of floor", "MB", "eager MB"]
    body = _aligned([line[columns] for line in (header, *(_cells(row, peers) for row in rows))])
    if len(gains := [row.speed_up for row in rows if row.speed_up]) > 1:
        body += [
            "",
            f"Speed-up: geometric mean {geometric_mean(gains):.2f}, least {min(gains):.2f}",
        ]
    return body


def _cells(row: Row, peers: Sequence[str]) -> list[str]:
    if row.ms is None:
        return [row.name, f"{row.error:.1e}", "WRONG", *[""] * (len(peers) + 5)]
    return [
        row.name,
        f"{row.error:.1e}",
        f"{row.ms:.3f}",
        *(f"{row.peers_ms[name]:.3f}" if name in row.peers_ms else "" for name in peers),
        f"{row.speed_up:.2f}x" if row.speed_up else "",
        f"{row.floor_ms:.3f}",
        f"{row.floor_ms / row.ms:.0%}",
        *(f"{peak / 1e6:.0f}" if peak else "" for peak in (row.peak_bytes, row.eager_peak_bytes)),
    ]


def draw(rows: Sequence[Row], machine: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.4 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    series = {
        "cupy_fused": ([row.ms for row in rows], "#1f6fb2"),
        "best PyTorch peer": ([row.best_peer_ms for row in rows], "#e08a2e"),
        "PyTorch eager": ([row.peers_ms.get("eager") for row in rows], "#b8b8b8"),
    }
    for index, (label, (times, colour)) in enumerate(series.items()):
        shares = [100 * row.floor_ms / ms if ms else 0 for row, ms in zip(rows, times, strict=True)]
        places = [place + 0.28 * (index - 1) for place in range(len(rows))]
        bars = axes.barh(places, shares, 0.28, label=label, color=colour)
        axes.bar_label(bars, [f"{ms:.3g} ms" if ms else "" for ms in times], padding=2, fontsize=7)
    axes.set_yticks(range(len(rows)), [row.name for row in rows])
    axes.set(xlim=(0, 100), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel(f"speed, % of the floor's ({machine['card'].split(',')[0]})")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path)
