"""Every kernel family through NVRTC, which needs no GPU."""

from dataclasses import replace
from unittest import mock

import emulator
import pytest
import torch
from layers import MODES, channels_last, gapped
from planning import kernels_of, plan_of, workload_plan

import cupy_fused as cf
from cupy_fused import _host
from cupy_fused._cli.workloads import workload_sets
from cupy_fused._plan import FAMILIES, H100, Card, sources
from cupy_fused._runtime import modules, nvrtc
from cupy_fused._runtime.gpu import cupy

pytestmark = pytest.mark.skipif(cupy is None, reason="needs CuPy: the extra cuda12 or cuda13")

CARDS = {
    "sm_75": Card.of("T4", 75, 40, 65_536),
    "sm_80": Card.of("A100", 80, 108, 166_912),
    "sm_90a": H100,
    "sm_120": Card.of("RTX 5090", 120, 170, 101_376),
}


def calls(dtype, precision):
    x, weight = torch.empty(4, 32, 40, 40, dtype=dtype), torch.empty(32, 32, 3, 3)
    train, evaluate = (cf.BatchNorm(*torch.empty(2, 32), training=flag) for flag in (True, False))
    post = [evaluate, cf.Add(gapped(x)), "gelu", cf.GroupNorm(4)]
    steps = {"pre": [train, "silu"], "post": post}
    yield lambda: cf.conv2d(x, weight, padding=1, precision=precision, **steps)
    yield lambda: cf.conv2d(
        channels_last(x), weight, padding=1, padding_mode="reflect", precision=precision
    )
    yield lambda: cf.conv2d(x, weight[:, :1], groups=32, post=evaluate)
    yield lambda: cf.conv1d(x[..., 0], weight[..., 0], dilation=2**20, padding=2**20)
    yield lambda: cf.layer_norm(x, x.shape[1:], x[0], x[1])


def gradient_kernels(card, dtype, precision):
    """Those of grad/. The input's gradient runs on the forward kernels."""
    x = torch.empty(4, 32, 40, 40, dtype=dtype, requires_grad=True)
    weight = torch.empty(32, 32, 3, 3, requires_grad=True)
    plans = []
    with mock.patch.object(
        _host, "compute", lambda *task: plans.append(emulator.plan(card, *task))
    ):
        steps = {"post": ["gelu", cf.GroupNorm(4)], "padding_mode": "reflect"}
        y = cf.conv2d(x, weight, padding=1, precision=precision, **steps)
        y = cf.layer_norm(y, y.shape[1:], y[0], y[1])
        cf.conv2d(y, weight[:, :1], groups=32, precision=precision).backward(y[..., 2:, 2:])
    return [each for plan in plans for each in kernels_of(plan) if each.file.startswith("grad/")]


def test_import_loads_every_source_file():
    files = {path.relative_to(sources.ROOT).as_posix() for path in sources.ROOT.rglob("*.cu")}
    assert {family.file for family in FAMILIES} == files
    assert all(isinstance(modules.MODULES[family], cupy.RawModule) for family in FAMILIES)


def test_default_configurations_compile():
    for family in FAMILIES:
        assert nvrtc.compile_cubin(family().source(), "sm_80")[0].startswith(b"\x7fELF")


@pytest.mark.parametrize("target", CARDS)
def test_every_family_compiles(target, monkeypatch):
    if target == "sm_120" and nvrtc.version() < (12, 8):
        pytest.skip("sm_120 needs NVRTC 12.8")
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    card, kernels = CARDS[target], set()
    for mode, types in MODES.items():
        found = [kernel for call in calls(*types) for kernel in kernels_of(plan_of(call, card))]
        found += gradient_kernels(card, *types)
        kernels |= {replace(k, index="long long") if mode == "float16" else k for k in found}
    # sm_75 has no TF32 tensor cores.
    unused = {"Pack", "Tiled", "WeightTiled"} if target == "sm_75" else set()
    assert {type(kernel) for kernel in kernels} == {f for f in FAMILIES if f.__name__ not in unused}
    for kernel in kernels:
        cubin, log = nvrtc.compile_cubin(kernel.source(), target)
        assert kernel.name.encode() in cubin
        assert not log.strip("\0 \n"), kernel


@pytest.mark.parametrize("workload", workload_sets()["headline"], ids=lambda row: row.name)
def test_headline_kernels_keep_their_products_asynchronous(workload):
    """The assembler only remarks on serialising wgmma or ignoring setmaxnreg."""
    for kernel in kernels_of(workload_plan(workload)):
        _, log = nvrtc.compile_cubin(kernel.source(), "sm_90a", "--ptxas-options=-v")
        assert "Potential Performance Loss" not in log


def test_cubin_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "new"))
    path = nvrtc.cached_cubin(FAMILIES[0]().source(), "sm_90a")
    monkeypatch.delattr(nvrtc, "compile_cubin")
    assert nvrtc.cached_cubin(FAMILIES[0]().source(), "sm_90a") == path
    assert list(path.parent.iterdir()) == [path]
