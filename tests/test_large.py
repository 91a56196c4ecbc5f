"""Arrays past the reach of 32-bit offsets: for real on a card, and with that reach made small."""

import pytest
import torch
from layers import affine, batch_norm, layer
from oracle import check

import cupy_fused as cf
from cupy_fused._plan import batches, plan_for


@pytest.fixture(params=[3000, 1], ids=["pieces", "wide"])
def short_reach(request, monkeypatch):
    monkeypatch.setattr(batches, "LARGEST_INT_OFFSET", request.param)
    plan_for.cache_clear()
    yield
    plan_for.cache_clear()


def test_convolution(conv_path, short_reach):
    conv, x, weight, bias = layer(conv_path, (7, 5, 15, 17), 5, (3, 3))
    gate = cf.Mul(conv_path.random(7), axis=0)
    for norm in (cf.GroupNorm(5, *affine(conv_path, 5)), batch_norm(conv_path, 5, training=True)):
        check(
            conv, x, weight, bias, padding=1, pre=gate, post=[norm, cf.Add(x)], precision="float32"
        )


def test_norms(path, short_reach):
    x, residual = path.random(2, 7, 5, 255)
    check(cf.layer_norm, x, 255, *affine(path, 255), pre=cf.Add(residual))
    check(cf.group_norm, x, 5, pre=batch_norm(path, 5, training=True))


@pytest.fixture
def roomy_card():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB of free memory on the card")
    yield
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_past_2_to_the_32_elements(roomy_card):
    x = torch.tensor([1, -1], dtype=torch.float16, device="cuda").repeat(1_048_577, 2048)
    x[-1] *= -1
    assert torch.equal(cf.layer_norm(x, 4096), x)
    row = x.view(-1)
    assert torch.equal(cf.rms_norm(row, len(row)), row)
    assert torch.equal(cf.conv1d(row[None], x[:1, :1, None])[0], row)
    lines = x.view(1, 16, -1)
    assert torch.equal(cf.conv1d(lines, torch.eye(16, device="cuda")[..., None]), lines)


@pytest.mark.gpu
def test_only_the_result_is_huge(roomy_card):
    x = torch.ones(50_000, 8, 1, 3840, dtype=torch.float16, device="cuda")
    result = cf.conv2d(x, x.new_ones(16, 1, 1, 1), groups=8)
    assert result.min() == result.max() == 1
