"""An edit of cuda_src/ takes effect after `cf.reload`. The files stay as they are."""

import pytest
import torch
from fake_card import FakeDriver
from torch import nn

import cupy_fused as cf
from cupy_fused._plan import H100, sources
from cupy_fused._plan.norm import kernels
from cupy_fused._runtime import modules
from cupy_fused.torch import fuse


@pytest.fixture
def edit(monkeypatch):
    """Makes `multiply` add."""
    read = sources.read

    def edited(file):
        text = read(file)
        return text.replace("return a * b;", "return a + b;") if "functions" in file else text

    yield lambda: monkeypatch.setattr(sources, "read", edited)
    monkeypatch.setattr(sources, "read", read)
    cf.reload()


def test_modules_and_prepared_calls_are_made_again(edit, monkeypatch, own_plans):
    driver, x = FakeDriver(monkeypatch, H100), torch.ones(8)
    driver.take_tensors(monkeypatch)
    cf.apply(x, cf.Mul(2))
    before = sources.text_of(kernels.Apply.file).count("return a * b;")
    edit()
    cf.apply(x, cf.Mul(2))
    assert "return a * b;" in modules.MODULES[kernels.Apply].code and len(driver._kernels) == 1
    cf.reload()
    cf.apply(x, cf.Mul(2))
    assert len(driver._kernels) == 2
    edited = modules.MODULES[kernels.Apply], modules.module_of(driver.started[0].kernel)
    assert all(each.code.count("return a * b;") < before for each in edited)


class Scaled(nn.Conv1d):
    def forward(self, x):
        return super().forward(x) * x


def test_an_operator_and_a_replayed_model_run_the_edit(gpu_path, edit):
    layer, x = Scaled(1, 1, 1, bias=False).cuda(), torch.full((1, 1, 8), 3.0, device="cuda")
    nn.init.constant_(layer.weight, 2)
    model = fuse(layer, replay=True)

    @torch.no_grad()
    def results():
        return {(cf.apply(x, cf.Mul(2)).max().item(), model(x).max().item()) for _ in range(3)}

    assert results() == {(6, 18)}
    edit()
    cf.reload()
    assert results() == {(5, 9)}
