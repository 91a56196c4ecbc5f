import re
from functools import partial
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from planning import kernels_of, plan_of

import cupy_fused as cf
from cupy_fused import _runtime
from cupy_fused._bench.workloads import workload_sets
from cupy_fused._runtime import gpu

explain = partial(cf.explain, card="H100")
HEADLINE = {workload.name: workload for workload in workload_sets()["headline"]}


def empty(*shape, dtype="float32"):
    return np.empty(shape, dtype)


def tables(explanation):
    """The rows of the kernels' table, and the totals, from the notebook's form."""
    kernels, totals = (
        [[cell.text or "" for cell in row] for row in table.iter("tr")]
        for table in ElementTree.fromstring(explanation._repr_html_()).iter("table")
    )
    rows = [dict(zip(kernels[0], row, strict=True)) for row in kernels[1:]]
    return [row for row in rows if row["kernel"] != "memset"], dict(zip(*totals, strict=True))


def fused(explanation):
    return [row["fuses"] for row in tables(explanation)[0] if row["kernel"] != "conv_pack"]


@pytest.mark.parametrize(
    ("name", "milliseconds", "resource"),
    [  # The floors at the rates in _explain/floor.py.
        ("deconv_gelu_gn", 1.531, "tensor cores"),
        ("conv_relu_hswish", 0.194, "memory"),
        ("conv3d_3x5x7", 0.169, "tensor cores"),
        ("layer_norm_4m", 0.189, "memory"),
        ("tcn_block_train", 0.178, "memory"),
    ],
)
def test_shows_the_launches_of_the_call_and_the_benchmarks_floor(name, milliseconds, resource):
    workload = HEADLINE[name]
    arrays = workload.arrays(torch.empty)
    operator = getattr(cf, workload.op)
    with mock.patch(f"{operator.__module__}.{workload.op}", partial(explain, operator)):
        explanation = workload.call(arrays)
    plan = plan_of(lambda: workload.call(arrays))
    rows, totals = tables(explanation)

    assert explanation.sources == tuple(kernel.source() for kernel in kernels_of(plan))
    grids = [f"{each.blocks} x {each.threads}" for each in plan.stages if hasattr(each, "blocks")]
    assert [row["grid"] for row in rows] == grids
    assert all(cell in repr(explanation) for row in (*rows, totals) for cell in row.values())
    assert float(totals["floor"].split()[0]) == pytest.approx(milliseconds, rel=0.015)
    assert totals["floor"].endswith(resource)
    assert all(row["kernel"] + "<<<" in repr(plan) for row in rows)
    assert len(repr(plan)) < 400


def test_named_blocks():
    x, line, weight = empty(8, 64, 64, 64), empty(8, 64, 4096), empty(64, 64, 3, 3)
    b, mean, variance, gamma, beta = (empty(64) for _ in range(5))
    activated = explain(cf.conv2d_relu_hardswish, x, weight, b, precision="tf32")
    assert fused(activated) == ["convolution, bias, relu, hardswish"]
    assert tables(activated)[0][-1]["core"] == "wgmma"
    assert re.fullmatch(r"\d+ ch x \d+ positions", tables(activated)[0][-1]["tile"])

    normed = explain(cf.conv_transpose2d_gelu_group_norm, x, weight, b, 8, gamma, beta)
    assert re.match("convolution, bias, gelu, (norm|statistics)", fused(normed)[0])

    arguments = line, mean, variance, gamma, beta, weight[..., 0].copy(), b
    assert fused(explain(cf.batch_norm_relu_conv1d_residual, *arguments, training=True)) == [
        "statistics",
        "merge statistics, update running statistics",
        "normalize, relu, convolution, bias, add",
    ]


def test_counts_each_array_once_and_a_broadcast_by_its_memory():
    x, weight = empty(10, 5, 1000), empty(5, 5, 2)
    gate = np.broadcast_to(empty(1000), x.shape)
    steps = [cf.Add(x), cf.Mul(gate)]
    _, totals = tables(explain(cf.conv1d, x, weight, padding="same", post=steps))
    assert totals["bytes"] == "404 kB"
    assert totals["operations"] == "1 MFLOP"


def test_plans_for_the_uploaded_copy_of_a_host_view():
    view = empty(8, 2048)[:, 1::2]
    assert (
        explain(cf.layer_norm, view, 1024).sources
        == explain(cf.layer_norm, view.copy(), 1024).sources
    )


def test_runs_nothing_even_when_the_call_is_known(monkeypatch):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    x, out, mean, variance = np.ones((4, 3)), np.zeros((4, 3)), np.zeros(3), np.ones(3)
    cf.batch_norm(x, mean.copy(), variance.copy(), training=True, out=out.copy())
    with mock.patch.object(_runtime, "compute", side_effect=AssertionError):
        explanation = explain(cf.batch_norm, x, mean, variance, training=True, out=out)
    assert "merge statistics, update running statistics" in fused(explanation)
    assert not mean.any()
    assert "no launches" in repr(explain(cf.layer_norm, empty(0, 4), 4))


def test_user_text_is_escaped_and_reaches_the_source():
    text = "x <b ? x : a /* </td><script>&amp; */"
    steps = [cf.Elementwise(text, a=1, b=empty(8)), cf.Clamp(0, 6), cf.Elementwise("-x"), "tanh"]
    explanation = explain(cf.layer_norm, empty(4, 8), 8, post=steps)
    assert "<script>" not in explanation._repr_html_()
    assert fused(explanation) == [
        f"norm, Elementwise({text!r}), clamp(0, 6), Elementwise('-x'), tanh"
    ]
    assert text in explanation.sources[0]


def test_errors():
    x, weight = empty(1, 2, 8), empty(3, 2, 3)
    with pytest.raises(TypeError, match=r"explain\(cf.conv2d, x, w\); got sum"):
        explain(sum, x)
    with pytest.raises(ValueError, match=r"card must be None or one of \['H100'\]"):
        cf.explain(cf.conv1d, x, weight, card="A100")
    with pytest.raises(TypeError, match="card must be"):
        cf.explain(cf.conv1d, x, weight, card=0)
    with pytest.raises(TypeError, match=r"x must be a CuPy.* got list"):
        explain(cf.conv1d, [1.0], weight)
    with pytest.raises(ValueError, match="x has 1 channels"):
        explain(cf.conv1d, x[:, :1], weight)
    with pytest.raises(ValueError, match="out overlaps x"):
        explain(cf.layer_norm, x[..., :4], 4, out=x[..., 1:5])


@pytest.mark.skipif(not gpu.why_no_gpu(), reason="there is a GPU")
def test_without_a_gpu_it_asks_for_a_card():
    with pytest.raises(RuntimeError, match='card="H100"'):
        cf.explain(cf.layer_norm, empty(4, 8), 8)


def test_the_present_card_is_the_default(gpu_path):
    x, weight = gpu_path.random(2, 16, 32, 32), gpu_path.random(16, 16, 3, 3)
    card = gpu.card_of(0)
    explanation = cf.explain(cf.conv2d, x, weight)
    plan = plan_of(lambda: cf.conv2d(x, weight), card)
    assert card.name in repr(explanation)
    assert explanation.sources == tuple(kernel.source() for kernel in kernels_of(plan))


def test_steps_print_as_their_calls():
    vector, tensor = empty(64), torch.empty(2, 3, dtype=torch.bfloat16)
    assert [
        repr(step)
        for step in (
            cf.LeakyReLU(0.2),
            cf.Clamp(max=6),
            cf.Add(tensor),
            cf.Mul(vector, axis=1),
            cf.BatchNorm(None, None, vector, training=True),
            cf.GroupNorm(8, eps=0.001),
            cf.InstanceNorm(),
            cf.Elementwise("a * x + b", a=0.5, b=vector),
        )
    ] == [
        "LeakyReLU(0.2)",
        "Clamp(max=6)",
        "Add(bfloat16[2, 3])",
        "Mul(float32[64], axis=1)",
        "BatchNorm(None, None, weight=float32[64], training=True)",
        "GroupNorm(8, eps=0.001)",
        "InstanceNorm()",
        "Elementwise('a * x + b', a=0.5, b=float32[64])",
    ]
