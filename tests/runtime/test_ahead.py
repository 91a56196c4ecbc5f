"""Compiling the kernels of many calls side by side, on a mock driver."""

import io
import threading
from types import SimpleNamespace

import pytest
from fake_card import FakeDriver

from cupy_fused._plan import FAMILIES, H100, Launch, Plan
from cupy_fused._runtime import ahead, gpu, progress


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal


@pytest.mark.parametrize("place", ["terminal", "notebook", "file"])
def test_each_kernel_compiles_once_beside_the_others(monkeypatch, own_plans, place):
    FakeDriver(monkeypatch, H100)
    gpu.cupy.cuda.driver.ctxSetCurrent = lambda context: None
    together, compiled, screen = threading.Barrier(3), [], Screen(place == "terminal")

    def compile_kernel(kernel, *_):
        together.wait(timeout=30)
        compiled.append(kernel)

    kernels = [family() for family in list(FAMILIES)[:3]]
    plans = [Plan((Launch(kernel, 1, 1, {}),), 0) for kernel in kernels * 2]
    monkeypatch.setattr(ahead, "cupy", gpu.cupy)
    monkeypatch.setattr(ahead, "plan_of", lambda plan, card: plan)
    monkeypatch.setattr(ahead, "function_of", compile_kernel)
    monkeypatch.setattr(ahead, "os", SimpleNamespace(cpu_count=lambda: 3))
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    modules = ["ipykernel"] if place == "notebook" else []
    monkeypatch.setattr(progress, "sys", SimpleNamespace(modules=modules))
    monkeypatch.setattr("sys.stderr", screen)
    ahead.compile_ahead(plans, 0)
    assert sorted(compiled, key=kernels.index) == kernels
    assert ("compiling" in screen.getvalue()) == (place != "file")
