"""What `fuse` does only on a card: direct launches, compiling ahead, and replay."""

import threading

import pytest
import torch
import torch.nn.functional as F
from oracle import BOUNDS
from torch import nn
from twins import IMAGES, Net, Residual, assert_same, data, twins

from cupy_fused._plan import Fill
from cupy_fused._runtime import ahead, modules, series
from cupy_fused.torch import fusion_report
from cupy_fused.torch._graph import budget, replay

pytestmark = pytest.mark.usefixtures("gpu_path")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def on_the_card(model, **settings):
    ours, plain = twins(model.eval(), **settings)
    return ours.cuda(), plain.cuda()


def images(*shape):
    return data(*(shape or IMAGES)).cuda()


def graphs_of(model):
    return [each for each in model.forward.record.replayer._graphs.values() if each]


@pytest.mark.parametrize("replays", [False, True])
def test_any_layout_and_size(replays):
    ours, plain = on_the_card(Net(lambda self, x: self.conv(x[:, 1:]) + x[:, :4]), replay=replays)
    layouts = (
        lambda: images(2, 5, 4, 4),
        lambda: images(161)[1:].view(2, 5, 4, 4),
        lambda: images(3, 7, 6, 5).movedim(-1, 1),
        lambda: images(4, 5, 9, 16)[..., ::2],
        lambda: images(1, 5, 1, 6).expand(3, 5, 4, 6),
    )
    for layout in layouts:
        for _ in range(3):
            x = layout()
            result, expected = ours(x), plain(x)
            assert_same((result, result.stride()), (expected, expected.stride()))
    assert not replays or len(graphs_of(ours)) >= 4


def test_the_switch_for_tf32_is_followed(monkeypatch):
    ours, plain = on_the_card(nn.Sequential(nn.Conv2d(32, 64, 3), nn.ReLU()), replay=True)
    x, errors = images(2, 32, 16, 16), []
    ours.float()
    for allowed in (True, True, True, False, False, False):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        errors.append((ours(x.float()) - plain(x)).norm() / plain(x).norm())
    assert max(errors[3:]) < BOUNDS["float32"] < min(errors[:3])


@pytest.mark.parametrize("training", [False, True])
def test_kernels_compile_ahead_in_other_threads(monkeypatch, training):
    ours, _ = on_the_card(nn.Sequential(Residual(), nn.GroupNorm(2, 4), nn.Conv2d(4, 3, 2)))
    compile_ahead, misses = ahead.compile_ahead, []

    def spy(*arguments):
        compile_ahead(*arguments)
        misses.append(modules.function_of.cache_info().misses)

    monkeypatch.setattr("cupy_fused.torch._graph.warming.compile_ahead", spy)
    for shape in (IMAGES, (3, 4, 9, 7), (5, 4, 300, 200)):
        with torch.set_grad_enabled(training):
            y = ours.train(training)(images(*shape))
        if training:
            y.backward(torch.ones_like(y))
        assert misses.pop() == modules.function_of.cache_info().misses


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_only_we_see_the_layouts_within_a_graph(layout):
    def block(inputs, stride):
        return nn.Conv2d(inputs, 8, 3, stride, 1), nn.BatchNorm2d(8), nn.ReLU()

    def gated(self, x):
        mean = F.adaptive_avg_pool2d(y := self.blocks(x), 1)
        return self.last(y * self.gate(mean).sigmoid()), mean

    blocks = nn.Sequential(*block(4, 1), *block(8, 2), *block(8, 2))
    model = Net(gated, blocks=blocks, gate=nn.Conv2d(8, 8, 1), last=nn.Conv2d(8, 8, 1))
    models = on_the_card(model.to(memory_format=layout), replay=True)
    for size in (40, 40, 40, 44, 8):
        x = images(2, 4, size, size).contiguous(memory_format=layout)
        assert_same(*([(each, each.stride()) for each in model(x)] for model in models))


def test_a_series_with_waiting_blocks_becomes_a_graph(monkeypatch):
    monkeypatch.setattr(budget, "_SPARE_BYTES", 2**30)
    layers = nn.Conv2d(32, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.Conv2d(64, 8, 1)
    ours, plain = on_the_card(nn.Sequential(*layers))
    made, make = [], series.DriverGraph
    monkeypatch.setattr(series, "DriverGraph", lambda *a: made.append(a[0]) or make(*a))
    ours.float()
    x = images(8, 32, 128, 128).float()
    results, inputs = torch.empty(8, 8, 8, 128, 128, device="cuda"), images(8, *x.shape)
    for result, each in zip(results, inputs, strict=True):
        result.copy_(ours(x.copy_(each)))
    expected = torch.stack(list(map(plain, inputs)))
    assert (results - expected).norm() < 2 * BOUNDS["tf32"] * expected.norm()
    stages = [stage for calls in made for plan, _, _ in calls for stage in plan.stages]
    assert any(isinstance(stage, Fill) for stage in stages)


def test_replayed_results_may_be_views_of_each_other():
    def function(self, x):
        y = self.conv(x)
        return y, y[:, 1], y, x.shape[0]

    ours, plain = on_the_card(Net(function), replay=True)
    inputs = [images() for _ in range(4)]
    results = [ours(x) for x in inputs]
    assert_same(results, [plain(x) for x in inputs])
    whole, part, again, _ = results[-1]
    assert whole is again
    assert not whole.zero_().any() and not part.any()
    assert len(graphs_of(ours)) == 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda self, x: self.conv(x.mul_(2)), "overwrites an argument"),
        (lambda self, x: (self.conv(x), x[0]), "returns an argument"),
        (lambda self, x: self.conv(x) + torch.rand(6).to(x), "on the CPU"),
        (lambda self, x: self.conv(x)[:, [2, 0]], "on the CPU|waits for the card"),
        (lambda self, x: torch.linalg.inv(self.conv(x)[..., :5]), "waits for the card"),
    ],
)
def test_what_cannot_be_replayed_runs_without(function, reason):
    models = on_the_card(Net(function), replay=True)
    for seed in range(3):
        outcomes = []
        for model in models:
            torch.manual_seed(seed)
            outcomes.append((model(x := images()), x))
        assert_same(*outcomes, bound=1000 * BOUNDS["float64"])
    last = fusion_report(models[0]).splitlines()[-1]
    assert last.startswith("not replayed") and any(each in last for each in reason.split("|"))


def test_a_capture_that_fails_harms_nothing(monkeypatch):
    monkeypatch.setattr("cupy_fused.torch._graph.lowering._waits", lambda *_: False)
    other, _ = on_the_card(Residual(), replay=True)
    other(images()), other(images())
    model = Net(lambda self, x: torch.linalg.inv(self.conv(x)[..., :5]))
    ours, plain = on_the_card(model, replay=True)
    for _ in range(3):
        assert_same(ours(x := images()), plain(x), 1000 * BOUNDS["float64"])
    assert "capturing failed" in fusion_report(ours)
    assert torch.randn(3, device="cuda").isfinite().all()
    other(images(3, 4, 5, 6)), other(images(3, 4, 5, 6))
    assert len(graphs_of(other)) == 2


def test_graphs_are_bounded_and_share_a_pool(monkeypatch):
    monkeypatch.setattr(replay, "MOST_GRAPHS", 3)
    ours, plain = on_the_card(Residual(), replay=True)
    for samples in (2, 3, 4, 5, 6, 5, 2):
        for _ in range(3):
            assert_same(ours(x := images(samples, 4, 5, 6)), plain(x))
    assert len(graphs_of(ours)) == 3
    assert len({each.graph.pool() for each in graphs_of(ours)}) == 1


def test_replay_in_other_modes():
    model = Net(lambda self, x: self.head(F.dropout(self.conv(x), 1e-12)), head=nn.Linear(6, 3))
    ours, plain = on_the_card(model, replay=True)
    ours.float()
    for mode in (torch.inference_mode, torch.no_grad):
        for _ in range(3):
            with mode(), torch.autocast("cuda", torch.bfloat16):
                result, expected = ours((x := images()).float()), plain(x)
            assert (result - expected).norm() <= BOUNDS["bfloat16"] * expected.norm()
            for each in (ours, plain):
                each.head.weight.mul_(-2)
    assert len(graphs_of(ours)) == 2


def test_threads_on_their_own_streams_take_turns():
    ours, plain = on_the_card(Residual(), replay=True)
    inputs, results = images(4, 20, 2, 4, 64, 64), {}
    for _ in range(2):
        ours(inputs[0, 0])
    torch.cuda.synchronize()

    def serve(place):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            results[place] = [ours(x) for x in inputs[place]]

    threads = [threading.Thread(target=serve, args=(place,)) for place in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    torch.cuda.synchronize()
    assert_same([results[place] for place in range(4)], [list(map(plain, xs)) for xs in inputs])


@pytest.mark.parametrize("replays", [False, True])
def test_within_a_cuda_graph_of_the_users(replays):
    ours, plain = on_the_card(Residual(), replay=replays)
    x, graph = images(), torch.cuda.CUDAGraph()
    ours(x)
    with torch.cuda.graph(graph):
        result = ours(x)
    x.neg_()
    graph.replay()
    assert_same(result, plain(x))
