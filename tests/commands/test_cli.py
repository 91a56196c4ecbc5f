import json
from dataclasses import replace
from functools import partial

import pytest
import torch

from cupy_fused._bench import contests, networks, report
from cupy_fused._bench.workloads import Workload, workload_sets
from cupy_fused._cli import bench, main
from cupy_fused._runtime.gpu import why_no_gpu

SMALL = Workload(
    "small",
    "conv2d",
    (8, 16, 40, 40),
    16,
    (3, 3),
    padding=1,
    pre=["batch_norm:train"],
    post=["add:x"],
)


def test_demo(public_path, capsys):
    assert main(["demo"]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if "  ok  " in line]
    assert len(rows) == 5
    assert all(("CPU" in row) == (public_path.place == "numpy") for row in rows)


def test_info(capsys):
    assert main(["info"]) == 0
    assert (why_no_gpu() or "direct") in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["tcn"], "unknown row 'tcn'.*tcn_block_eval"), (["--json", "no/such/file"], "cannot write")],
)
def test_bench_refuses_before_it_starts(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["bench", *arguments])


@pytest.mark.gpu
def test_bench_of_a_filter(capsys, tmp_path):
    assert main(["bench", "gaussian_2d_small", "--json", str(tmp_path / "rows.json")]) == 0
    (row,) = json.loads((tmp_path / "rows.json").read_text())["filters"]
    assert row["ms"] and 0 < row["error"] < row["error_bound"]
    assert "cupyx.scipy" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("with_torch", [True, False])
def test_bench(monkeypatch, capsys, tmp_path, with_torch):
    monkeypatch.setattr(bench, "workload_sets", lambda: {"headline": [SMALL]})
    if not with_torch:
        monkeypatch.setattr(bench, "_load_peers", lambda: None)
    arguments = ["bench", "--peers", "eager", "--json", str(tmp_path / "rows.json")]
    assert main(arguments) == 0
    (row,) = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert row["ms"] and 0 < row["error"] < row["error_bound"]
    assert list(row["peers_ms"]) == ["eager"] * with_torch
    assert ("peers were skipped" in capsys.readouterr().out) != with_torch

    monkeypatch.setattr(Workload, "error_bound", 1e-9)
    assert main(arguments) == 1
    assert "WRONG" in capsys.readouterr().out
    assert json.loads((tmp_path / "rows.json").read_text())["rows"][0]["ms"] is None


@pytest.mark.gpu
def test_bench_overheads(tmp_path):
    assert main(["bench", "overheads", "--json", str(tmp_path / "rows.json")]) == 0
    host, planning, first = json.loads((tmp_path / "rows.json").read_text())["overheads"].values()
    assert list(host) == [
        "CuPy arrays",
        "tensors",
        "unfused PyTorch",
        "forward and backward",
        "PyTorch's forward and backward",
    ]
    assert list(planning) == ["median", "slowest"]
    assert list(first) == ["empty cache", "second process"]


@pytest.mark.parametrize("row", workload_sets()["breadth"], ids=lambda row: row.name)
def test_peers_compute_what_we_do(row, monkeypatch):
    """On the same layers, cut down to a size that the host computes at once."""
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    row = replace(row, pre=[step for step in row.pre if step != "snake"])
    row = replace(row, x=(2, min(row.x[1], 512), *(min(size, 17) for size in row.x[2:])))
    arrays = row.arrays(lambda shape: torch.randn(shape, dtype=torch.float64))
    result = row.call(arrays)
    assert result.shape == row.result_shape
    assert result.stride(1) == 1 or not row.channels_last
    assert contests.contest(row, arrays).error < 1e-6


@pytest.mark.parametrize("row", workload_sets()["training"], ids=lambda row: row.name)
def test_peers_train_as_we_do(row, monkeypatch):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    row = replace(row, x=(2, row.x[1], *(min(size, 12) for size in row.x[2:])))
    contest = contests.contest(row, row.arrays(partial(torch.randn, dtype=torch.float64)))
    assert contest.error < 1e-10
    torch.testing.assert_close(contest.peer(None, row.op != "layer_norm")(), contest.ours())


def test_report(tmp_path):
    machine = {"card": "Card", "copy_bytes_per_second": 3e12}
    rows = [
        report.Row("right", 1e-7, 1e-5, 1.0, 2.0, {"eager": 9.0, "compile": 5.0}),
        report.Row("wrong", 0.1, 1e-5, 1.0),
    ]
    *_, right, wrong = report.table(rows, machine).splitlines()
    assert right.replace(" ", "") == "|right|1.0e-07|2.000|9.000|5.000|2.50x|1.000|50%|||"
    assert wrong.replace(" ", "") == "|wrong|1.0e-01|WRONG||||||||"
    report.draw(rows, machine, tmp_path / "chart.svg")
    assert "best PyTorch peer" in (tmp_path / "chart.svg").read_text()


def test_gradients_that_are_far_off_hide_no_wrong_result_of_a_network():
    of_eager = [1e-2, 0.9]  # Of the result, and of the gradients.
    assert networks._is_right([2e-2, 1.0], of_eager)
    for errors in ([0.5, 0.9], [1e-2, 3.0], [1e-2, float("nan")]):
        assert not networks._is_right(errors, of_eager)


def test_the_table_of_networks():
    ways, errors = ["fuse", "replay", "eager", "graphs"], {"fuse": 1e-3, "eager": 2e-3}
    rows = [
        report.Timings("right", dict(zip(ways, (2, 1, 8, 1.5), strict=True)), errors),
        report.Timings("wrong", {"replay": 1, "eager": 6, "graphs": 7}, errors),
    ]
    *_, right, wrong, _, plain, replayed = report.network_table(rows, ways).splitlines()
    assert right.replace(" ", "") == "|right|1.0e-03|2.0e-03|2.00|1.00|8.00|1.50|4.00x|1.50x|||"
    assert wrong.replace(" ", "") == "|wrong|1.0e-03|2.0e-03|WRONG|1.00|6.00|7.00||6.00x|||"
    assert plain == "fuse over the best of eager: geometric mean 4.00, least 4.00"
    assert replayed == "replay over the best of eager, graphs: geometric mean 3.00, least 1.50"
