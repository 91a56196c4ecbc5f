"""Pools, upsampling, reductions and softmax in fused models, and as steps on tensors."""

import io
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from oracle import BOUNDS
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from twins import Each, Net, after_a_convolution, assert_same, compare_training, data, made, twins

from cupy_fused import apply, conv2d, conv_transpose2d, steps
from cupy_fused.torch import backend, fuse, fusion_report
from cupy_fused.torch._graph import private, rewriting

pytestmark = pytest.mark.usefixtures("numpy_unless_asked")

IMAGES = (2, 4, 6, 8)


def channel_norm(y, weight=None):
    return F.layer_norm(y.permute(0, 2, 3, 1), (4,), weight).permute(0, 3, 1, 2)


class ChannelNorm(nn.LayerNorm):
    def forward(self, y):
        return super().forward(y.movedim(1, -1)).movedim(-1, 1)


def overwritten_later(y):
    pooled = F.max_pool2d(y, 3, 1, 1)
    y[:, 0].zero_()
    return pooled + y


# Each follows a convolution. Beside it are the calls that the two make, as the report has them.
JOINED = [
    (nn.MaxPool2d(3, 2, 1), "max_pool2d"),
    (nn.MaxPool2d((2, 3), padding=(1, 0), dilation=(2, 1), ceil_mode=True), "max_pool2d"),
    (lambda y: F.max_pool2d(y, 2, return_indices=True)[0], "max_pool2d_with_indices"),
    (nn.AvgPool2d(3, 2, 1, ceil_mode=True), "avg_pool2d"),
    (nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), "avg_pool2d"),
    (lambda y: F.avg_pool2d(y.relu_(), 2).tanh_(), "relu + avg_pool2d + tanh"),
    (nn.AdaptiveAvgPool2d(1), "adaptive_avg_pool2d"),
    (nn.AdaptiveAvgPool2d((None, 1)), "adaptive_avg_pool2d"),
    (nn.AdaptiveAvgPool2d((3, 2)), "adaptive_avg_pool2d"),
    (nn.AdaptiveMaxPool2d(2), "adaptive_max_pool2d"),
    (lambda y: y.mean((-1, 2), keepdim=True), "mean"),
    (lambda y: y.sum(1).amin(2) * 2, "sum + amin + mul"),
    (lambda y: y.max(1, True).values.logsumexp(2), "max + logsumexp"),
    (lambda y: torch.min(y, dim=2)[0].softmax(1), "min + softmax"),
    (nn.Upsample(scale_factor=(2, 3)), "upsample_nearest2d"),
    (nn.Upsample((12, 16), mode="bilinear", align_corners=True), "upsample_bilinear2d"),
    (nn.Upsample(scale_factor=2, mode="bilinear"), "upsample_bilinear2d"),
    (ChannelNorm(4), "layer_norm"),
    (lambda y: y / ((y**2).mean(1, True) + 1e-5).sqrt(), "rms_norm"),
]
APART = [
    (lambda y: y * y.mean((2, 3), True).sigmoid(), "conv2d", "mean + sigmoid"),
    (lambda y: F.max_pool2d(torch.cat([y, -y], 1).relu(), 2), "conv2d", "relu + max_pool2d"),
    (overwritten_later, "conv2d", "max_pool2d"),
]
LEFT = [
    lambda y: F.max_pool2d(y, 2, return_indices=True),
    lambda y: tuple(y.max(1)),
    nn.AvgPool2d(2, divisor_override=3),
    nn.AdaptiveAvgPool2d(4),
    nn.Upsample(scale_factor=2.1),
    nn.Upsample(scale_factor=(1, 41)),
    nn.Upsample(scale_factor=2, mode="bicubic"),
    lambda y: y.mean(),
    lambda y: y.sum((0, 2)),
    lambda y: y.sum(1, dtype=torch.float32),
    lambda y: (y > 0).sum(1),
    lambda y: y.long().amax(1),
    lambda y: (y @ y.mT).softmax(-1),
]


def assert_alike(results, expected, bound=BOUNDS["float64"]):
    torch.testing.assert_close(results, expected, rtol=bound, atol=bound, equal_nan=True)
    found, wanted = (tree_leaves(each) for each in (results, expected))
    assert [each.stride() for each in found] == [each.stride() for each in wanted]


@torch.no_grad()
def test_what_follows_a_convolution(public_path):
    cases = [
        *((function, f"conv2d + {name}") for function, name in JOINED),
        *APART,
        *((function, "conv2d") for function in LEFT),
    ]
    models = twins(after_a_convolution(*(function for function, *_ in cases)))
    ours, plain = (each.to(public_path.device) for each in models)
    x = data(*IMAGES).to(public_path.device)
    results, expected = (each(*[[x]] * len(cases)) for each in (ours, plain))
    assert_alike(results, expected)
    assert made(ours) == [call for _, *calls in cases for call in calls]


@torch.no_grad()
def test_channels_last_and_nan(public_path):
    """After a norm, since on a card a convolution in float64 puts the channels first."""
    functions = [function for function, *_ in (*JOINED, *APART)]
    models = twins(
        Each(Net(lambda self, x: self.last(self.bn(x)), last=each) for each in functions).eval()
    )
    ours, plain = (each.to(public_path.device) for each in models)
    x = data(*IMAGES).to(public_path.device, memory_format=torch.channels_last)
    x[0, 1, 2, 3] = nan
    assert_alike(*(each(*[[x]] * len(functions)) for each in (ours, plain)))
    assert "batch_norm + adaptive_avg_pool2d" in made(ours)


@torch.no_grad()
def test_writes_in_place_keep_the_strides_that_decide_a_later_layout():
    def spread(self, x):
        y = F.adaptive_avg_pool2d(self.bn(x), 1).relu_()
        return F.interpolate(y, size=x.shape[2:], mode="bilinear"), y

    def gated(self, x):
        y = self.bn(x)
        return y * self.other(self.other(F.adaptive_avg_pool2d(y, 1)).relu_()).sigmoid()

    ours, plain = twins(Each(Net(each) for each in (spread, gated)).eval())
    x = data(*IMAGES).to(memory_format=torch.channels_last)
    assert_alike(ours([x], [x]), plain([x], [x]))
    assert "conv2d + relu" in made(ours)


@torch.no_grad()
def test_other_ranks_and_no_batch_or_no_elements(public_path):
    def pools(rank):
        names = "Conv", "MaxPool", "AvgPool", "AdaptiveAvgPool"
        conv, *others = (getattr(nn, f"{name}{rank}d") for name in names)
        return [
            nn.Sequential(conv(4, 4, 1), pool(size))
            for pool, size in zip(others, (2, 2, 1), strict=True)
        ]

    inputs = [
        data(2, 6, 4).movedim(-1, 1),
        data(2, 2, 4, 6, 4).movedim(-1, 1),
        data(4, 4, 6),
        data(0, 4, 4, 6),
    ]
    models = twins(Each(each for rank in (1, 3, 2, 2) for each in pools(rank)))
    ours, plain = (each.to(public_path.device) for each in models)
    given = [[x.to(public_path.device)] for x in inputs for _ in range(3)]
    results, expected = ours(*given), plain(*given)
    assert_alike(results[:9], expected[:9])
    assert [each.shape for each in results] == [each.shape for each in expected]
    assert ["+" in call for call in made(ours)] == [True] * 6 + [False] * 6


@torch.no_grad()
def test_what_others_have_got_wrong():
    cases = [
        (lambda y: F.max_pool1d(F.pad(y, (1, 1)), 2), [-4, -3, -2, -1], [0, -2, 0]),
        (nn.MaxPool1d(2, padding=1), [-4, -3, -2, -1], [-4, -2, -1]),
        (nn.MaxPool1d(2), [nan, 1, 2, nan, -inf, -inf], [nan, nan, -inf]),
        (nn.AdaptiveAvgPool1d(3), [1, 2, 4, 8, 16], [1.5, 14 / 3, 12]),
        (nn.Upsample(scale_factor=2.5, mode="linear"), [0, 10, 20], [0, 1, 5, 9, 13, 17, 20]),
        (nn.AvgPool1d(2, padding=1, ceil_mode=True), range(1, 8), [0.5, 2.5, 4.5, 6.5]),
        (lambda y: y.logsumexp(2, True), [-inf, -inf], [-inf]),
    ]
    one = torch.ones(1, 1, 1).double()
    model = Each(Net(lambda self, x: self.last(F.conv1d(x, one)), last=a) for a, _, _ in cases)
    results = fuse(model)(*([one.new_tensor([[x]])] for _, x, _ in cases))
    assert_alike(results, [one.new_tensor([[wanted]]) for _, _, wanted in cases])


def classifier(self, x):
    y = F.max_pool2d(self.conv(x), 3, 2, ceil_mode=True)
    y = self.conv(y * self.other(F.adaptive_avg_pool2d(y, 1)).sigmoid())
    y = F.interpolate(y, size=(2 * y.shape[2], 2 * y.shape[3]))
    return F.adaptive_avg_pool2d(y, 2), channel_norm(y).mean((2, 3))


@pytest.mark.parametrize("route", ["fuse", "backend"])
@torch.no_grad()
def test_sizes_that_vary_take_no_more_captures_than_pytorchs(route, monkeypatch):
    model = Net(classifier)
    ours, plain = twins(model)
    graphs, find = [], rewriting.lower
    monkeypatch.setattr(rewriting, "lower", lambda graph: graphs.append(graph) or find(graph))
    torch.compiler.reset()
    needed = []
    plain = torch.compile(plain, backend=lambda graph, _: needed.append(graph) or graph.forward)
    if route == "backend":
        monkeypatch.setattr(private, "inductor", lambda graph, inputs, *_: aot_eager(graph, inputs))
        ours = torch.compile(model, backend=backend)
    for size in (8, 9, 10, 11, 12, 15, 16):
        x = data(size - 6, 4, size, 2 * size + size // 2)
        assert_alike(ours(x), plain(x))
    assert len(graphs) <= len(needed) < 7
    assert "conv2d + max_pool2d" in made(ours)
    assert "mul + conv2d + upsample_nearest2d" in made(ours)


@torch.no_grad()
def test_a_compiler_keeps_what_it_fuses_with_its_neighbours(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(private, "inductor", lambda graph, *_: graph.forward)
    model = after_a_convolution(*(function for function, *_ in APART[:2])).double()
    compiled, given = torch.compile(model, backend=backend), [[data(*IMAGES)]] * 2
    assert_alike(compiled(*given), model(*given))
    assert made(compiled) == ["conv2d", "conv2d"]


def test_a_recorded_maximum_with_indices_is_left_to_autograd():
    """Unlike `amax`, `max` gives a tie's gradient to one element."""
    model = Net(
        lambda self, x: F.max_pool2d(self.conv(x).clamp(max=0), 2).max(1).values + x[0, 0, 0, 0]
    )
    ours, plain = twins(model)
    compare_training(ours, plain, data(*IMAGES))
    assert made(ours) == ["conv2d + clamp", "max_pool2d"]


@torch.no_grad()
def test_types_under_autocast(public_path):
    functions = nn.MaxPool2d(2), nn.Upsample(scale_factor=2), nn.Softmax(1), lambda y: y.sum(1)
    models = twins(after_a_convolution(*functions, lambda y: y.mean(2, dtype=torch.float32)))
    ours, plain = (each.to(public_path.device, torch.float32) for each in models)
    given = [[data(*IMAGES).to(public_path.device, torch.float32)]] * len(plain)
    with torch.autocast(public_path.device, torch.bfloat16):
        assert_same(ours(*given), plain(*given), BOUNDS["bfloat16"])
    assert sum("+" in call for call in made(ours)) == 4 + (public_path.device == "cpu")


@torch.no_grad()
def test_what_follows_an_upsampling_under_autocast_has_eagers_type(gpu_path):
    def function(self, x):
        y = self.conv(x)
        large = F.interpolate(y, scale_factor=2)
        merged = self.other(F.interpolate(y, scale_factor=2).relu()) + large
        skipped = self.other(merged).relu()
        return merged, skipped, torch.cat([skipped, large], 1)

    models = twins(Net(function))
    ours, plain = (each.to("cuda", torch.float32) for each in models)
    x = data(*IMAGES).to("cuda", torch.float32)
    with torch.autocast("cuda", torch.bfloat16):
        assert_same(ours(x), plain(x), 2 * BOUNDS["bfloat16"])
    assert fusion_report(ours).startswith("convolutions: 3 fused")


def test_an_exported_region_has_second_derivatives():
    chosen = [JOINED[place][0] for place in (1, 4, 8, 11, 14, 15, 17, 18)]
    chosen.append(lambda y: y.softmax(1).logsumexp(2))
    chosen.append(lambda y: y.flatten(2).softmax(2).view(IMAGES))
    ours, plain = twins(after_a_convolution(*chosen))
    x, stored = data(*IMAGES), io.BytesIO()
    with torch.no_grad():
        torch.export.save(
            torch.export.export(ours, tuple([x] for _ in chosen), strict=True), stored
        )
    loaded, outcomes = torch.export.load(stored).module(), []
    assert all(name in loaded.code for name in ("MaxPool", "Upsample", "Softmax", "LayerNorm"))
    for model in (loaded, plain):
        loss = sum(y.sin().sum() for y in model(*([x.requires_grad_()] for _ in chosen)))
        first = torch.autograd.grad(loss, x, retain_graph=True)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        outcomes.append((first, torch.autograd.grad(slope.square().sum(), x)))
    assert_same(*outcomes, bound=2 * BOUNDS["float64"])


# As steps of our functions


def stepped(x, weight, scale):
    pre = steps.Upsample(2, mode="linear")
    post = steps.MaxPool(2), steps.LayerNorm(1, scale), steps.Softmax(2), steps.Reduce("sum", -1)
    return conv_transpose2d(x, weight, pre=pre, post=[*post, steps.Mul(scale, axis=1)])


def unstepped(x, weight, scale):
    y = F.conv_transpose2d(F.interpolate(x, scale_factor=2, mode="bilinear"), weight)
    return channel_norm(F.max_pool2d(y, 2), scale).softmax(2).sum(-1) * scale[:, None]


@pytest.mark.parametrize("compiles", [False, True])
def test_steps_have_gradients_at_any_size(compiles):
    torch.compiler.reset()
    ours = torch.compile(stepped, backend="aot_eager", fullgraph=True) if compiles else stepped
    for size in (4, 5, 7):
        given = [each.requires_grad_() for each in (data(2, 3, size, 6), data(3, 4, 2, 2), data(4))]
        results = ours(*given), unstepped(*given)
        outcomes = ((y, torch.autograd.grad(y.sin().sum(), given)) for y in results)
        assert_same(*outcomes, bound=2 * BOUNDS["float64"])


def test_flops_are_counted_at_the_size_that_is_convolved():
    counts = []
    for function in (stepped, unstepped):
        with FlopCounterMode(display=False) as counter:
            function(data(2, 3, 4, 6), data(3, 4, 2, 2), data(4))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("axis", [0, (1, -1), -4])
def test_a_compiled_call_without_a_batch_may_lose_axes(axis):
    def call(x, weight):
        return conv2d(x, weight, post=[lambda y: y * y, steps.Reduce("mean", axis)])

    torch.compiler.reset()
    given = data(3, 5, 6), data(4, 3, 2, 2)
    assert_same(torch.compile(call, backend="eager")(*given), call(*given))


def test_steps_have_the_types_of_autocast(public_path):
    x = data(2, 3, 4, 4, 4).to(public_path.device, torch.bfloat16)
    pairs = [
        (steps.MaxPool(2), nn.MaxPool3d(2)),
        (steps.Upsample(2), nn.Upsample(scale_factor=2)),
        (steps.Reduce("sum", 1), lambda y: y.sum(1)),
        (steps.Reduce("mean", 1), lambda y: y.mean(1)),
        (steps.Softmax(1), nn.Softmax(1)),
    ]
    with torch.autocast(public_path.device, torch.bfloat16):
        assert [apply(x, step).dtype for step, _ in pairs] == [own(x).dtype for _, own in pairs]
