"""Runs what is in examples/."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import vision
from oracle import BOUNDS

from cupy_fused._runtime.gpu import cupy, why_no_gpu

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_notebook(name, monkeypatch, figures=2):
    """Returns its variables. It must show so many figures."""
    plt = pytest.importorskip("matplotlib.pyplot")
    plt.switch_backend("agg")
    shown = []
    monkeypatch.setattr(plt, "show", lambda: shown.append(plt.close()))
    names = {}
    for cell in json.loads((EXAMPLES / name).read_text("utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert len(shown) == figures
    return names


def test_gabor_bank(public_path, monkeypatch):
    pytest.importorskip("skimage")
    assert run_notebook("gabor_bank.ipynb", monkeypatch)["error"] < 1e-5


def test_blobs_3d(public_path, monkeypatch):
    names = run_notebook("blobs_3d.ipynb", monkeypatch)
    assert names["count"] == len(names["centres"])
    assert names["miss"] < 1
    assert names["error"] < BOUNDS["float32"]


@pytest.mark.skipif(not why_no_gpu(), reason="there is a GPU")
def test_own_kernel_compiles_and_explains_without_a_gpu(monkeypatch):
    names = run_notebook("own_kernel.ipynb", monkeypatch, figures=0)
    assert names["four_rows"].name == "blocked<4>"
    assert names["other"].sources != names["plan"].sources


@pytest.mark.gpu
def test_own_kernel(monkeypatch):
    names = run_notebook("own_kernel.ipynb", monkeypatch, figures=1)
    timings = [*names["timings"].values(), names["bare"], names["retiled"]]
    assert [each.error < BOUNDS["float32"] for each in timings] == [True] * 5
    assert "blocked<4>" in repr(timings[2])


def test_resnet18_knows_a_cat_without_torch(tmp_path, monkeypatch):
    vision.download("microsoft/resnet-50", "config.json")
    vision.download("timm/resnet18.a1_in1k", "model.safetensors")
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    script = (
        f"import runpy, sys; runpy.run_path({str(EXAMPLES / 'resnet18.py')!r}, run_name='__main__')"
        "; assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", script, "--chart", tmp_path / "cat.png"]
    printed = subprocess.check_output(command, cwd=EXAMPLES.parent, text=True)
    assert printed.splitlines()[0].endswith("Egyptian cat")
    assert (tmp_path / "cat.png").read_bytes().startswith(b"\x89PNG")


def test_resnet18_is_that_of_timm(public_path):
    pytest.importorskip("skimage")
    model = vision.package("timm").create_model("resnet18").double().eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            for positive in (layer.weight, layer.running_var):
                positive.uniform_(0.5, 1.5)
            for signed in (layer.bias, layer.running_mean):
                signed.normal_(std=0.1)
    xp = cupy if public_path.place == "gpu" else np
    weights = {name: xp.asarray(each.numpy()) for name, each in model.state_dict().items()}
    x = torch.randn(1, 3, 47, 50, dtype=torch.float64)
    resnet18 = runpy.run_path(str(EXAMPLES / "resnet18.py"))["resnet18"]
    result = torch.tensor(resnet18(xp.asarray(x.numpy()), weights).tolist(), dtype=x.dtype)
    expected = model(x)
    assert (result - expected).norm() < BOUNDS["float64"] * expected.norm()


def test_train_and_fuse(public_path, tmp_path, monkeypatch, capsys):
    vision.package("torchvision")
    # On a card both sides round to TF32, and the errors of 20 layers add up in squares.
    bound = 2 * BOUNDS["tf32"] * 20**0.5 if public_path.place == "gpu" else BOUNDS["float32"]
    chart = tmp_path / "chart.png"
    monkeypatch.setattr(sys, "argv", ["", "--device", public_path.device, "--chart", str(chart)])
    runpy.run_path(str(EXAMPLES / "train_and_fuse.py"), run_name="__main__")

    printed = capsys.readouterr().out
    ours, plain = np.array(re.findall(r"loss from (\S+) to (\S+),", printed), float)
    assert ours[0] == pytest.approx(plain[0], abs=1e-4 + bound)  # Four decimals are printed.
    assert ours[1] == pytest.approx(plain[1], rel=0.1)  # Training lets roundings grow apart.
    assert ours[1] < ours[0] / 5
    assert float(re.search(r"difference (\S+)", printed)[1]) < bound
    assert chart.read_bytes().startswith(b"\x89PNG")
