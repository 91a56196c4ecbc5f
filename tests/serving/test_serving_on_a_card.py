"""What a service's log shows, before and after `cf.precompile`."""

import logging
import subprocess
import sys
import uuid
from pathlib import Path

import cupy
import pytest
import torch
import vision

import cupy_fused as cf
from cupy_fused._runtime import modules
from cupy_fused.torch import fuse

pytestmark = pytest.mark.usefixtures("gpu_path")

SERVICE = """
import logging, torch, torchvision
from cupy_fused.torch import fuse
logging.getLogger("cupy_fused").setLevel(logging.INFO)
logging.getLogger("cupy_fused").addHandler(logging.StreamHandler())
model = fuse(torchvision.models.resnet18().cuda().eval())
with torch.inference_mode():
    print(sum(len(model(torch.ones(n, 3, 224, 224, device="cuda"))) for n in range(1, 65)))
"""


def compiled(caplog):
    return [each.kernel for each in caplog.records if hasattr(each, "seconds")]


def test_a_compilation_is_logged_and_a_cached_kernel_is_not(caplog, monkeypatch):
    monkeypatch.delenv("CUPY_CACHE_IN_MEMORY", raising=False)
    caplog.set_level(logging.INFO, "cupy_fused")
    step = cf.Elementwise(f"x + 0 * {uuid.uuid4().int % 10**15}.0f")  # Which no cache has.
    x = cupy.ones((4, 100), "float32")
    cf.precompile(cf.apply, x, step)
    assert compiled(caplog) == ["Elementwise's expression", "norm_apply"]
    cf.reload()
    assert cf.apply(x, step).get().sum() == 400 and len(compiled(caplog)) == 2


def test_resnet18_compiles_nothing_after_precompile(caplog, monkeypatch):
    monkeypatch.delenv("CUPY_CACHE_IN_MEMORY", raising=False)
    model = fuse(vision.package("torchvision").models.resnet18().cuda().eval())
    cf.reload()
    with torch.inference_mode():
        cf.precompile(model, torch.ones(1, 3, 224, 224, device="cuda"), batch_sizes=range(1, 65))
        loaded = modules.function_of.cache_info().misses
        caplog.clear()
        caplog.set_level(logging.INFO, "cupy_fused")
        for size in range(1, 65):
            assert model(torch.ones(size, 3, 224, 224, device="cuda")).isfinite().all()
    assert modules.function_of.cache_info().misses == loaded > 0 and not compiled(caplog)

    root = Path(cf.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", SERVICE], capture_output=True, text=True, cwd=root)
    assert done.stdout.split() == ["2080"] and "compiled " not in done.stderr, done.stderr
