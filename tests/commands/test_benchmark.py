"""`cf.benchmark`. Without a card, its streams are played on clocks that only launches advance."""

import math
from collections import defaultdict, namedtuple
from functools import partial
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from fake_card import FakeDriver, Stream

import cupy_fused as cf
import cupy_fused.torch
from cupy_fused._bench import benchmark, distance, measuring, survey
from cupy_fused._plan import H100
from cupy_fused._runtime import gpu, watching

X = np.random.default_rng(0).standard_normal((6, 50))
FLUSH_MS, LAUNCH_MS = 100, 2

TWICE = """
__global__ void twice(const float* x, float* y, int count) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < count) y[at] = 2 * x[at];
}
"""


@pytest.fixture(autouse=True)
def _brief_rounds(monkeypatch):
    brief = partial(measuring.wall_milliseconds, rounds=1, round_seconds=0)
    monkeypatch.setattr(measuring, "wall_milliseconds", brief)
    yield
    assert not watching.watchers


def kernel_rows(timing):
    *tables, _ = ElementTree.fromstring(timing._repr_html_()).iter("table")
    header, *rows = [[cell.text for cell in row] for a in tables for row in a.iter("tr")] or [()]
    return [dict(zip(header, row, strict=True)) for row in rows]


def error_of(result, expected):
    return cf.benchmark(lambda: result, reference=lambda: expected).error


def test_host_arrays_are_timed_by_the_wall_clock(public_path):
    def reference(x, size, eps):
        return torch.nn.functional.layer_norm(torch.tensor(x), [size], eps=eps)

    timing = cf.benchmark(cf.layer_norm, X, 50, eps=0.5, reference=reference)
    assert timing.error < 1e-13
    assert timing.ms > 0 < timing.reference_ms
    assert repr(timing).startswith("layer_norm by the wall clock, since")
    assert ("no GPU is usable" in repr(timing)) == bool(gpu.why_no_gpu())
    names = [row["kernel"] for row in kernel_rows(timing)]
    assert names == ["norm_rows"] * (public_path.place == "gpu")


def test_any_function_will_do():
    timing = cf.benchmark(sorted, ["<b>", "a"], key=len)
    assert (timing.reference_ms, timing.error, kernel_rows(timing)) == (None, None, [])


@pytest.mark.parametrize(
    ("result", "expected", "error"),
    [
        (1.5 * X, X, 0.5),
        (X * (1e300 + 1e300j), X * 1e300, 1),
        (X.astype(">f8").T, torch.tensor(X, requires_grad=True).T, 0),
        (torch.ones(3, dtype=torch.bfloat16), np.full(3, 2, "uint8"), 0.5),
        ({"a": (X, None), "b": 3}, [X, 4.0], 0.25),
        (np.array([np.nan, np.inf, 3]), np.array([np.nan, np.inf, 2]), 0.5),
        ((X, np.array([np.nan, 1])), (X, np.ones(2)), math.inf),
        (np.ones(2), np.zeros(2), math.inf),
        (np.zeros(2), np.zeros(2), 0),
        (np.zeros((0, 3)), np.zeros((0, 3)), 0),
    ],
)
def test_the_error_is_that_of_the_worst_array(result, expected, error, monkeypatch):
    monkeypatch.setattr(distance, "_PIECE", 70)
    assert error_of(result, expected) == pytest.approx(error, abs=1e-15)


def test_neither_function_profits_from_the_others_writes():
    def double(x, y):
        y[...] = 2 * x

    def double_in_place(x):
        x *= 2
        return x

    assert cf.benchmark(double, X, np.zeros_like(X), reference=double).error == 0
    assert cf.benchmark(lambda x, y: None, X, np.zeros_like(X), reference=double).error == 1
    assert cf.benchmark(double_in_place, X.copy(), reference=double_in_place).error == 0
    shared = np.zeros(1)
    fill = partial(np.add, 0, out=shared)
    assert cf.benchmark(lambda: fill(3), reference=lambda: fill(2)).error == 0.5


def test_what_the_function_skips_is_not_filled_in_by_the_reference():
    def double(arrays):
        arrays.y[...] = 2 * arrays.x

    shared, arrays = np.zeros(1), namedtuple("Arrays", "x y")(X, np.zeros_like(X))
    assert cf.benchmark(lambda: shared, reference=lambda: np.add(0, 2, out=shared)).error == 1
    assert cf.benchmark(lambda arrays: None, arrays, reference=double).error == 1
    assert error_of({"a": X, "b": -X}, {"b": -X, "a": X}) == 0


def test_errors():
    with pytest.raises(TypeError, match=r"benchmark\(cf.conv2d, x, w\); got a ndarray"):
        cf.benchmark(X)
    with pytest.raises(TypeError, match="reference must be a function"):
        cf.benchmark(abs, X, reference=X)
    with pytest.raises(ValueError, match=r"shapes \[\(6, 50\)\], and reference \[\(50,\)\]"):
        error_of(X, X[0])
    with pytest.raises(ValueError, match="both must return"):
        error_of(None, None)
    with pytest.raises(TypeError, match="arrays or numbers; got a str"):
        error_of("a", "a")


class Clocked(FakeDriver):
    """Each stream has a clock, which a launch, a flush of L2 or a wait for an event moves on."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch, H100)
        self.clocks = clocks = defaultdict(float)

        class Event:
            def record(self, stream):
                self.time = clocks[stream.ptr]
                return self

            def synchronize(self):
                assert hasattr(self, "time")

        def wait_event(stream, event):
            clocks[stream.ptr] = max(clocks[stream.ptr], event.time)

        def flush(memory, value, size, stream):
            clocks[stream.ptr] += FLUSH_MS

        cuda, add = gpu.cupy.cuda, partial(monkeypatch.setattr, raising=False)
        add(Stream, "record", lambda stream: Event().record(stream))
        add(Stream, "wait_event", wait_event)
        add(Stream, "is_capturing", lambda stream: False)
        add(cuda.alloc.func, "memset_async", flush)
        add(cuda.Device, "attributes", {"L2CacheSize": 64})
        cuda.Event, cuda.get_elapsed_time = Event, lambda start, end: end.time - start.time
        cuda.runtime.deviceSynchronize = lambda: None
        cupy = SimpleNamespace(cuda=cuda, RawKernel=lambda *_: lambda *_: None)
        for module in (benchmark, measuring, survey):
            add(module, "cupy", cupy)
            add(module, "why_no_gpu", lambda: None)
            add(module, "stream_of", lambda device, handle: self.streams[handle])
        add(measuring, "current_streams", lambda: [self.current.ptr])

    def _start(self, configs, *others):
        self.clocks[configs[0].stream or 0] += LAUNCH_MS
        return super()._start(configs, *others)


@pytest.mark.parametrize("strays", [False, True], ids=["current stream", "new streams"])
def test_the_cards_time_is_that_of_the_launches(monkeypatch, own_plans, strays):
    card = Clocked(monkeypatch)
    x, usual = card.asarray(np.ones((4, 1000), "float32")), card.current

    def thrice(x):
        card.current = gpu.cupy.cuda.Stream() if strays else usual
        result = cf.apply(cf.layer_norm(cf.layer_norm(x, 1000), 1000), "relu")
        card.current = usual
        return result

    timing = cf.benchmark(thrice, x)
    assert timing.ms == 3 * LAUNCH_MS
    rows = [(row["kernel"], row["launches"], row["ms"]) for row in kernel_rows(timing)]
    assert rows == [("norm_rows", "2", "4"), ("norm_apply", "1", "2")]
    assert repr(timing).startswith("thrice on H100")
    assert f"{3 * 32_000 / 3.02e9:.3g} ms on an H100, set by memory: 0% of" in repr(timing)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
@pytest.mark.parametrize("where", ["default", "around", "within"])
def test_follows_the_stream_of_the_function(library, where):
    x = torch.randn(1 << 20, device="cuda")
    torch.cuda.synchronize()
    x = gpu.cupy.from_dlpack(x) if library == "cupy" else x
    kernel, y, count = cf.Kernel(TWICE, "twice"), x * 0, len(x)
    stream = gpu.cupy.cuda.Stream(non_blocking=True) if library == "cupy" else torch.cuda.Stream()

    def entered(function, *args, **kwargs):
        with stream if library == "cupy" else torch.cuda.stream(stream):
            return function(*args, **kwargs)

    def both(x):
        kernel(x, y, count, threads=count)
        return cf.apply(y, "relu")

    function = partial(entered, both) if where == "within" else both
    run = partial(entered, cf.benchmark) if where == "around" else cf.benchmark
    timing = run(function, x, reference=lambda x: x + abs(x))
    assert timing.error == 0
    assert [(a["kernel"], a["launches"]) for a in kernel_rows(timing)] == [
        ("twice", "1"),
        ("norm_apply", "1"),
    ]
    assert repr(timing).count("ms on the card") == 2
    assert "set by memory" in repr(timing)


@pytest.mark.gpu
def test_a_kernel_is_compared_by_what_it_writes():
    def half_as_much(x, y, count, threads):
        y[...] = x

    x = measuring.normal((1000,))
    kernel = cf.Kernel(TWICE, "twice")
    timing = cf.benchmark(kernel, x, x * 0, 1000, threads=1000, reference=half_as_much)
    assert timing.error == pytest.approx(1)
    assert repr(timing).startswith("twice on ")


@pytest.mark.gpu
def test_sees_into_a_fused_model():
    layers = [each for _ in range(4) for each in (torch.nn.Conv1d(4, 4, 1), torch.nn.ReLU())]
    fused = cupy_fused.torch.fuse(torch.nn.Sequential(*layers).cuda())
    with torch.no_grad():
        timing = cf.benchmark(fused, torch.randn(2, 4, 64, device="cuda"))
    families = ("conv_tiled", "conv_sliding", "conv_direct")
    rows = (row for row in kernel_rows(timing) if row["kernel"] in families)
    assert sum(int(row["launches"]) for row in rows) == 4
