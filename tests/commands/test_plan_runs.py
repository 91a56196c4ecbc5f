"""What a plan offers beside its text: the estimate, the floor, alternatives, and running it."""

import json
import runpy
from functools import partial
from pathlib import Path

import emulator
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import torch
import torch.nn.functional as F
from fake_card import FakeDriver
from oracle import BOUNDS

import cupy_fused as cf
from cupy_fused._plan import H100
from cupy_fused._runtime import gpu

explain = partial(cf.explain, card="H100")
normal = np.random.default_rng(0).standard_normal


def empty(*shape, dtype="float32"):
    return np.empty(shape, dtype)


def total(plan, name):
    return next(a for a in str(plan).splitlines() if a.startswith(f"{name}  "))[12:]


def layer(dtype="float32", weight=None):
    return cf.conv1d, empty(10, 100, 1001, dtype=dtype), empty(100, 100, 2, dtype=weight or dtype)


IMAGE = empty(1000, 1000)


@pytest.mark.parametrize(
    ("call", "operations", "resource"),
    [
        (layer(), "400 MFLOP", "memory"),
        (layer("float64"), "400 MFLOP", "the float64 units"),
        (layer("complex64"), "1.6 GFLOP", "memory"),
        (layer("float32", "complex64"), "800 MFLOP", "memory"),
        ((cf.conv2d, empty(4, 1, 510, 510), empty(4, 1, 11, 11)), "968 MFLOP", "the float32 units"),
        ((cf.ndimage.gaussian_filter, IMAGE, 12), "388 MFLOP", "the float32 units"),
        ((cf.ndimage.correlate, IMAGE, empty(50, 50)), "5 GFLOP", "tensor cores"),
        ((cf.ndimage.correlate, IMAGE, empty(2, 2, dtype="complex64")), "16 MFLOP", "memory"),
        ((cf.signal.upfirdn, empty(30), empty(999_991), 3, 1), "60 MFLOP", "memory"),
    ],
)
def test_the_floor_counts_operations_on_the_units_that_do_them(call, operations, resource):
    plan = explain(*call)
    assert total(plan, "operations") == operations
    assert total(plan, "floor").endswith(f"set by {resource}")
    assert plan.estimate_ms > float(total(plan, "floor").split()[0])
    assert total(plan, "estimate") == f"{plan.estimate_ms:.3g} ms"
    assert total(plan, "why").startswith(plan.kernels[-1].name) or "steps_complex" in str(plan)


def test_an_fft_is_held_to_its_own_operations():
    arrays = empty(4096, 4096), empty(129, 129)
    direct, by_fft = explain(cf.ndimage.convolve, *arrays), explain(cf.signal.fftconvolve, *arrays)
    assert by_fft.estimate_ms < float(total(direct, "floor").split()[0])
    assert total(by_fft, "why").startswith("cuFFT takes about")
    assert "filter_dense" in [each.kernels[0].name for each in by_fft.alternatives]


def test_a_kernel_without_a_model_is_estimated_by_its_bytes():
    x, other = empty(1 << 26), empty(1 << 26)
    alone, adding = (explain(cf.apply, x, step).estimate_ms for step in ("relu", cf.Add(other)))
    assert adding / alone == pytest.approx(3 / 2, rel=0.02)
    twice_read = explain(cf.batch_norm, x.reshape(64, 16, -1), None, None, training=True)
    assert twice_read.estimate_ms / alone == pytest.approx(3 / 2, rel=0.05)
    assert explain(cf.apply, empty(0), "relu").estimate_ms == 0


def test_the_tool_compares_estimates_with_what_bench_wrote(tmp_path):
    own = explain(cf.ndimage.sobel, empty(8192, 8192)).estimate_ms
    times = {"layer_norm_8k_bf16": 1e3, "layer_norm_768_backward": 1, "dilation_1": None}
    figures = {
        "rows": [{"name": name, "ms": ms} for name, ms in times.items()],
        "filters": [{"name": "sobel_2d", "ms": own / 1.5}],
    }
    (tmp_path / "bench.json").write_text(json.dumps(figures))
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "estimates.py"))
    _, *rows, summary = tool["report"]([tmp_path / "bench.json"])
    assert [row.split()[::3] for row in rows] == [
        ["layer_norm_8k_bf16", "0.00"],
        ["sobel_2d", "1.50"],
    ]
    assert summary.startswith("1 of 2 rows")


@pytest.mark.parametrize(
    "call",
    [
        layer(),
        (cf.conv_transpose2d, empty(2, 8, 30, 30), empty(8, 4, 3, 3), None, 2),
        (cf.ndimage.gaussian_filter, IMAGE, 2),
    ],
)
def test_alternatives_differ_and_leave_the_planners_choice_alone(call):
    plan = explain(*call)
    others = plan.alternatives
    estimates = [each.estimate_ms for each in others]
    assert len(others) > 2 and estimates == sorted(estimates)
    launches = [(each.sources, repr(each.kernels)) for each in (plan, *others)]
    assert len({*launches}) > len(launches) // 2 and launches.count(launches[0]) == 1
    assert explain(*call).sources == plan.sources
    assert plan.sources in [each.sources for each in others[-1].alternatives]


def test_kernels_describe_their_launches():
    plan = explain(cf.layer_norm, empty(64, 100), 100)
    (kernel,), (launch,) = plan.kernels, plan._plan.stages
    assert (kernel.name, kernel.source) == ("norm_rows", plan.sources[0])
    assert (kernel.grid, kernel.block) == ((launch.blocks,), (launch.threads,))
    assert kernel.shared_bytes == launch.shared_bytes
    assert kernel.module.code == kernel.source
    assert plan.alternatives == ()


def test_run_makes_the_call_on_present_values(public_path):
    x, scale = normal((3, 40)), [2.0]
    plan = explain(cf.apply, x, lambda y: y * scale[0])
    np.testing.assert_array_equal(plan.run(), 2 * x)
    x[0], scale[0] = 1, 3.0
    np.testing.assert_array_equal(plan.run(), 3 * x)

    out, mean, variance = np.full_like(x, np.nan), np.zeros(40), np.ones(40)
    assert explain(cf.batch_norm, x, mean, variance, training=True, out=out).run() is out
    np.testing.assert_allclose(out, (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5), atol=1e-12)
    np.testing.assert_allclose(mean, 0.1 * x.mean(0), atol=1e-14)

    resampled = explain(cf.signal.resample_poly, x, 3, 2, axis=1, padtype="mean").run()
    expected = scipy.signal.resample_poly(x, 3, 2, axis=1, padtype="mean")
    np.testing.assert_allclose(resampled, expected, atol=1e-12)


def test_run_records_no_gradients(numpy_unless_asked):
    x = torch.randn(2, 5, requires_grad=True)
    plan = explain(cf.apply, x, "relu")
    with pytest.raises(NotImplementedError, match=r"torch\.no_grad"):
        plan.run()
    with torch.no_grad():
        assert torch.equal(plan.run(), x.relu())


def test_run_launches_the_alternative_and_the_edit_and_only_then(monkeypatch, own_plans):
    card = FakeDriver(monkeypatch, H100)
    monkeypatch.setattr("cupy_fused._explain.running._check_compiles", lambda *_: None)
    arrays = [card.asarray(each) for each in (empty(2, 16, 500), empty(16, 16, 3))]
    plan = explain(cf.conv1d, *arrays)

    def launched(call):
        card.started.clear()
        call()
        return [(each.kernel.source(), (each.blocks,)) for each in card.started]

    for each in (plan.alternatives[0], plan):
        assert launched(each.run) == [(kernel.source, kernel.grid) for kernel in each.kernels]
    *earlier, (_, grid) = usual = launched(plan.run)
    assert launched(partial(plan.run, {len(earlier): "text"})) == [*earlier, ("text", grid)]
    assert launched(partial(cf.conv1d, *arrays)) == launched(plan.run) == usual

    monkeypatch.setattr(gpu, "_read_card", lambda device: emulator.card_with("direct"))
    with pytest.raises(ValueError, match="does not use on emulated"):
        plan.run({0: "other text"})


def test_edited_sources_are_checked_before_anything_is_written(monkeypatch):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    out = np.zeros(4)
    run = explain(cf.apply, np.ones(4), "relu", out=out).run
    with pytest.raises(TypeError, match=r"as in \{0: text\}; got a str"):
        run("text")
    with pytest.raises(ValueError, match=r"key 1, but the plan's kernels are numbered \[0\]"):
        run({1: "text"})
    with pytest.raises(TypeError, match=r"sources\[0\] must be CUDA text"):
        run({0: b"text"})
    with pytest.raises(ValueError, match=r"(?s)sources\[0\] does not compile.*\(2\).*\"oops\""):
        run({0: "\nint a = oops;"})
    with pytest.raises(ValueError, match=r"must keep its .* function norm_apply"):
        run({0: "__global__ void norm_apply() {}"})
    with pytest.raises(RuntimeError, match="sources compile, but"):
        run({0: 'extern "C" __global__ void norm_apply() {}'})
    assert not out.any()


@pytest.mark.gpu
def test_an_edited_kernel_runs_in_place_of_ours():
    x = gpu.cupy.asarray(normal((5, 300)))
    plan = cf.explain(cf.apply, x, "tanh")
    (kernel,) = plan.kernels
    assert kernel.source.count("Real(v1)") == 1
    edited = plan.run({0: kernel.source.replace("Real(v1)", "Real(v1 + v0)")})
    np.testing.assert_allclose(edited.get(), np.tanh(x.get()) + x.get(), atol=1e-13)
    np.testing.assert_allclose(plan.run().get(), np.tanh(x.get()), atol=1e-13)
    assert kernel.module.get_function(kernel.name).max_threads_per_block >= kernel.block[0]


@pytest.mark.gpu
def test_alternatives_give_the_calls_result():
    x, w, image = (normal(a, "float32") for a in ((2, 16, 40, 40), (32, 16, 3, 3), (300, 500)))
    conv = cf.explain(cf.conv2d, gpu.cupy.asarray(x), gpu.cupy.asarray(w))
    smooth = cf.explain(cf.ndimage.gaussian_filter, gpu.cupy.asarray(image), 2)
    for plan, expected in (
        (conv, F.conv2d(torch.tensor(x).double(), torch.tensor(w).double()).numpy()),
        (smooth, scipy.ndimage.gaussian_filter(image.astype(float), 2)),
    ):
        for other in (plan.alternatives[0], plan.alternatives[-1]):
            gap = np.linalg.norm(other.run().get() - expected)
            assert gap < BOUNDS["float32"] * np.linalg.norm(expected)
    last = conv.kernels[-1]
    assert last.module.get_function(last.name).max_threads_per_block >= last.block[0]
