"""Time the workloads on the GPU beside PyTorch eager, torch.compile and the hardware's floor."""

import argparse
import importlib.util
import json
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .._bench import filters, host_arrays, measuring, overheads, report
from .._bench.report import Row
from .._bench.workloads import Arrays, Workload, workload_sets
from .._runtime.gpu import card_of, cupy, why_no_gpu
from . import info

# The modes of torch.compile that each choice of --peers times; None is eager. CUDA graphs are left
# out of max-autotune because host time is not counted, and they would add a copy of the input.
_PEERS: dict[str, dict[str, str | None]] = {
    "none": {},
    "eager": {"eager": None},
    "compile": {"eager": None, "compile": "default"},
    "all": {"eager": None, "compile": "default", "autotune": "max-autotune-no-cudagraphs"},
}
_OVERHEADS = "overheads"
_HOST = "host"
_NETWORKS = "networks"
_TRAINING = "training"
_FILTERS = "filters"
_APART = (_NETWORKS, _FILTERS, _HOST, _OVERHEADS)
_FILTERINGS = filters.FILTERS | filters.LARGE_FILTERS


def add_options(parser: argparse.ArgumentParser) -> None:
    sets = ", ".join([*workload_sets(), *_APART])
    parser.add_argument(
        "rows",
        nargs="*",
        default=["headline"],
        help=f"names of rows, or of the sets {sets} (default: headline)",
    )
    parser.add_argument(
        "--peers",
        choices=_PEERS,
        default="all",
        help="the slowest to set up that are still timed (default: all, which adds "
        "max-autotune and channels-last input)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="also draw them; needs matplotlib"
    )


def run(options: argparse.Namespace) -> int:
    filterings = filters.FILTERS if _FILTERS in options.rows else {}
    filterings = filterings | {
        name: _FILTERINGS[name] for name in options.rows if name in _FILTERINGS
    }
    names = [name for name in options.rows if name != _FILTERS and name not in filterings]
    models = _select_networks(names)
    workloads = _select([name for name in names if name not in (*_APART, *models)])
    on_host = _select(list(host_arrays.ROWS)) if _HOST in options.rows else []
    for path in filter(None, (options.json, options.chart)):
        if not path.parent.is_dir() or path.is_dir():
            raise SystemExit(f"cannot write {path}: it must be a file in a folder that exists")
    if options.chart and not importlib.util.find_spec("matplotlib"):
        raise SystemExit("--chart needs matplotlib: pip install matplotlib")
    if reason := why_no_gpu():
        raise SystemExit(f"bench needs a GPU, but {reason}")

    peers = _load_peers()
    if not peers and (needy := next((w for w in workloads if w.backward), None)):
        raise SystemExit(f"{needy.name} needs PyTorch with CUDA")
    if not peers and on_host:
        raise SystemExit(f"{_HOST} needs PyTorch with CUDA")
    if not peers and models:
        raise SystemExit(f"{_NETWORKS} needs PyTorch with CUDA")
    machine: dict[str, Any] = info.facts()
    machine["copy_bytes_per_second"] = measuring.copy_bytes_per_second()
    if peers:
        machine |= peers.versions()
        machine["operations_per_second"] = {
            dtype: measuring.per_second(*peers.large_product(dtype))
            for dtype in dict.fromkeys(workload.dtype for workload in workloads)
        }
    rows: list[Row] = []
    filtered: list[Row] = []
    timings: list[report.Timings] = []
    costs: dict[str, dict[str, float]] = {}

    def save() -> None:
        if options.json:
            figures = {"machine": machine, "rows": [asdict(row) for row in rows], _OVERHEADS: costs}
            figures[_FILTERS] = [asdict(row) for row in filtered]
            figures[_NETWORKS] = [asdict(each) for each in timings]
            options.json.write_text(json.dumps(figures, indent=1) + "\n")

    if _OVERHEADS in options.rows:
        costs["Host time of a warm call, µs"] = overheads.host_microseconds(peers)
        card = card_of(cupy.cuda.runtime.getDevice())
        costs["Planning a breadth layer, ms"] = overheads.planning_milliseconds(card)
        costs["First call, s"] = overheads.first_call_seconds()
        save()
    ways = ["fuse", "replay", *(["eager"] if options.peers != "none" else [])]
    ways += ["compile", "graphs", "backend"] if "compile" in _PEERS[options.peers] else []
    if models:
        from .._bench import networks

        for each in tqdm(networks.measure(models, ways), _NETWORKS, len(models), leave=False):
            timings.append(each)
            save()
    for name in tqdm(filterings, _FILTERS, leave=False, disable=not filterings):
        rate, with_peer = machine["copy_bytes_per_second"], options.peers != "none"
        filtered.append(filters.measure(name, filterings[name], rate, with_peer))
        cupy.get_default_memory_pool().free_all_blocks()
        save()
    for workload in on_host:
        costs[f"{workload.name} on host arrays"] = host_arrays.compare(workload, peers)
        save()
    with tqdm(workloads, unit="row", leave=False) as progress:
        for workload in progress:
            progress.set_description(workload.name)
            rows.append(_measure(workload, machine, peers, options.peers))
            cupy.get_default_memory_pool().free_all_blocks()
            if peers:
                peers.release_memory()
            save()  # After every row, since a full run takes many minutes.

    print(report.table(rows, machine))
    if filtered:
        print(report.filter_table(filtered))
    if timings:
        print(report.network_table(timings, ways))
    for title, figures in costs.items():
        print(f"{title}: " + ", ".join(f"{name} {value:.3g}" for name, value in figures.items()))
    if workloads and not peers:
        print(
            "The peers were skipped: PyTorch with CUDA is not installed. Results were checked "
            "against this package's float64 kernels, and the floor counts bytes only."
        )
    if options.chart and rows:
        report.draw(rows, machine, options.chart)
    right = all(row.ms for row in (*rows, *filtered)) and all(
        len(each.ms) == len(ways) for each in timings
    )
    return 0 if right else 1


def _select_networks(names: list[str]) -> list[str]:
    """The set has those whose packages are installed."""
    layers = {*workload_sets(), *(row.name for rows in workload_sets().values() for row in rows)}
    plain = {*layers, _HOST, _OVERHEADS} - {_TRAINING}
    if {*names} <= plain or not importlib.util.find_spec("torch"):
        return [_NETWORKS] if _NETWORKS in names else []
    from .._bench.networks import NETWORKS

    chosen = []
    for name, network in NETWORKS.items():
        lacking = not importlib.util.find_spec(package := network.model.package)
        if lacking and name in names:
            raise SystemExit(f"{name} needs {package}: pip install {package}")
        in_a_set = (_TRAINING if network.trains else _NETWORKS) in names
        if lacking and in_a_set:
            print(f"{name} is left out, since {package} is not installed.")
        elif name in names or in_a_set:
            chosen.append(name)
    return chosen


def _select(names: list[str]) -> list[Workload]:
    sets = workload_sets()
    known = {row.name: [row] for rows in sets.values() for row in rows} | sets
    if unknown := [name for name in names if name not in known]:
        raise SystemExit(
            f"unknown row {unknown[0]!r}; choose from {', '.join([*known, *_FILTERINGS, *_APART])}"
        )
    return [row for name in names for row in known[name]]


def _load_peers() -> Any:
    if not importlib.util.find_spec("torch"):
        return None
    from .._bench import peers

    return peers if peers.usable() else None


def _measure(workload: Workload, machine: dict[str, Any], peers: Any, choice: str) -> Row:
    convert = peers.tensor if peers else measuring.converted
    arrays = workload.arrays(lambda shape: convert(measuring.normal(shape), workload.dtype))
    seconds = max(
        workload.bytes_moved(arrays) / machine["copy_bytes_per_second"],
        workload.operations / machine["operations_per_second"][workload.dtype] if peers else 0,
    )
    floor_ms = 1000 * seconds
    if not peers:
        row = Row(workload.name, _own_error(workload, arrays), workload.error_bound, floor_ms)
        if row.error <= row.error_bound:
            row.ms = measuring.milliseconds(partial(workload.call, arrays))
        return row

    from .._bench.contests import contest

    ours, error, bound, peer = contest(workload, arrays)
    row = Row(workload.name, error, bound, floor_ms)
    if error <= bound:
        row.ms, row.peak_bytes = measuring.milliseconds(ours), peers.peak_bytes(ours)
        turns = choice == "all" and workload.kernel
        layouts = ["", " CL"] if turns and not workload.channels_last else [""]
        for (name, mode), layout in product(_PEERS[choice].items(), layouts):
            call = peer(mode, bool(layout))
            row.peers_ms[name + layout] = measuring.milliseconds(call)
            if mode is None and not layout:
                row.eager_peak_bytes = peers.peak_bytes(call)
    return row


def _own_error(workload: Workload, arrays: Arrays) -> float:
    expected = workload.call({name: array.astype("float64") for name, array in arrays.items()})
    squares = cupy.square(expected).sum()
    expected -= workload.call(arrays)
    return float(cupy.sqrt(cupy.square(expected).sum() / squares))
