"""Forwards whose Python a graph could misrepresent."""

import os
import random
from collections import OrderedDict, namedtuple
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import BOUNDS
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from twins import (
    BLOCK,
    IMAGES,
    Net,
    Residual,
    assert_same,
    compare,
    compare_training,
    data,
    jit,
    randomized,
    totals,
    twins,
)

from cupy_fused.torch import fuse, fusion_report
from cupy_fused.torch._graph import capture

pytestmark = pytest.mark.usefixtures("numpy_unless_asked")

SEEN = []
Pair = namedtuple("Pair", "first second")


class Settings:
    seen = []  # noqa: RUF012


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Nothing(nn.Module):
    def forward(self, x):
        return None if x.sum() < np.inf else x


class Keeper(nn.Module):
    kept = None

    def forward(self, x, into=None):
        self.kept = x.mean().item()
        if into is not None:
            into.append(x)
        return x


def data_dependent(self, x):
    return self.block(x) if x.mean() > 0 else -self.block(x)


def counts(self, x):
    self.count += 1
    return self.block(x) * self.count


def keeps_a_list(self, x):
    self.history.append(x)
    return self.block(x) * len(self.history)


def keeps_a_dict(self, x):
    self.cache[len(self.cache)] = x
    return self.block(x) * len(self.cache)


def draws_in_python(self, x):
    return self.block(x) * random.random()


def draws_in_numpy(self, x):
    return self.block(x) * np.random.rand()


def draws_in_torch(self, x):
    return self.block(x) * torch.rand(()).item()


def asks_about_its_setting(self, x):
    facts = isinstance(x.shape, tuple), hasattr(x, "logits"), torch.is_grad_enabled()
    facts += x.dtype is torch.float64, f"{x.device}" == "cpu"
    return self.block(x) * sum(2**place for place, fact in enumerate(facts) if fact)


def catches(self, x):
    try:
        scale = float(x.sum())
    except TypeError:
        scale = 1
    return self.block(x) * scale


def compares_with_none(self, x):
    extra = self.nothing(x)
    return self.block(x) if extra is None else extra


def reads_what_a_child_wrote(self, x):
    return self.block(self.keeper(x)) * (self.keeper.kept or 1)


def lends_a_list(self, x):
    found = []
    return self.block(self.keeper(x, found)) * len(found)


def stops_gradients(self, x):
    with torch.no_grad():
        gate = self.conv(x)
    return self.block(x) * gate


def reverses_gradients(self, x):
    return self.block(Reversed.apply(x))


def recomputes(self, x):
    return checkpoint(self.block, x, use_reentrant=False)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


def untraceable(function):
    members = {"count": 0, "history": [], "cache": {}, "nothing": Nothing(), "keeper": Keeper()}
    return Net(function, block=Residual(), **members)


@pytest.mark.parametrize(
    "function",
    [
        data_dependent,
        counts,
        keeps_a_list,
        keeps_a_dict,
        draws_in_python,
        draws_in_numpy,
        draws_in_torch,
        asks_about_its_setting,
        catches,
        compares_with_none,
        reads_what_a_child_wrote,
        lends_a_list,
    ],
)
def test_python_keeps_its_meaning(calls, function):
    model = untraceable(function)
    ours, plain = twins(model)
    for seed, sign in enumerate((1, -1)):
        x, results = data(*IMAGES) + sign, []
        for each in (ours, plain):
            random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
            with torch.no_grad():
                results.append(each(x))
        assert_same(*results)
    assert [call[: len(BLOCK)] for call in calls] == [BLOCK] * 2
    assert (model.count, ours.count) == (0, plain.count)


@pytest.mark.parametrize("function", [stops_gradients, reverses_gradients, recomputes])
def test_training_keeps_what_forward_tells_autograd(function):
    compare_training(*twins(untraceable(function)), data(*IMAGES))


def test_a_function_of_the_users_keeps_its_second_derivative():
    x, outcomes = data(*IMAGES).requires_grad_(), []
    models = twins(Net(lambda self, x: Cube.apply(self.conv(x)) + x * x))
    for model in models:
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        outcomes.append(torch.autograd.grad(slope.square().sum(), x))
    assert_same(*outcomes, bound=2 * BOUNDS["float64"])
    assert totals(models[0]) == (1, 0, 0, 0)


def test_a_checkpoint_keeps_only_its_input():
    model, kept = fuse(randomized(untraceable(recomputes))), []
    x = data(*IMAGES).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, abs):
        model(x)
    assert [each.shape for each in kept if each.numel()] == [IMAGES]


def test_a_layer_that_dynamo_skips_is_reported():
    def function(self, x):
        for _ in range(2):
            x = F.conv2d(x, self.other.weight) if x.mean() > -9 else x
        return x

    ours, plain = twins(Net(function))
    compare(ours, plain, data(*IMAGES))
    assert "Dynamo skips it, with its conv2d" in fusion_report(ours)


def test_bad_inputs_use_up_no_captures(monkeypatch, calls):
    monkeypatch.setattr(capture, "MOST_CAPTURES", 2)
    ours, plain = twins(Residual())
    for channels in (1, 2, 3):
        with pytest.raises(RuntimeError, match="channels"):
            ours(data(2, channels, 5, 6))
    compare(ours, plain, data(*IMAGES))
    assert calls == [BLOCK]


def test_torch_func_within_a_forward():
    def function(self, x):
        return torch.func.grad(lambda y: F.conv2d(y + self.conv(x), self.other.weight).sin().sum())(
            x
        )

    compare(*twins(Net(function)), data(*IMAGES))


def test_lists_outside_the_model_get_tensors_only():
    local = []
    functions = (
        lambda self, x: SEEN.append(x) or self.conv(x),
        lambda self, x: Settings.seen.append(x) or self.conv(x),
        lambda self, x: local.append(x) or self.conv(x),
    )
    for function, seen in zip(functions, (SEEN, Settings.seen, local), strict=True):
        x = torch.randn(IMAGES)
        with torch.no_grad():
            fuse(Net(function))(x)
        assert seen.pop() is x
        assert not seen


def test_the_environment_is_followed(monkeypatch):
    ours, plain = twins(Net(lambda self, x: self.conv(x) * int(os.getenv("A_TESTS_SCALE", "1"))))
    for scale in ("2", "3", "4"):
        compare(ours, plain, data(*IMAGES))
        monkeypatch.setenv("A_TESTS_SCALE", scale)


def test_forward_may_depend_on_the_mode(calls):
    def function(self, x):
        y = F.dropout(self.conv(x), 0.5, self.training).relu()
        return Pair(y, [self.other(y)]) if self.training else OrderedDict(y=y)

    ours, plain = twins(Net(function))
    for training in (False, True, False):
        compare(ours.train(training), plain.train(training), data(*IMAGES))
    assert calls == ["conv relu", "conv", "conv", "conv relu"]


class Conditioned(nn.Module):
    """As in a diffusion model."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleDict({"before": nn.GroupNorm(2, 4), "after": nn.GroupNorm(1, 4)})
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(2))
        self.time = nn.Linear(3, 4)
        self.gain = nn.Parameter(torch.randn(4, 1, 1))

    def forward(self, x, time=None, *, scale=1.0, residual=True):
        y = self.convs[0](F.silu(self.norms["before"](x)))
        if isinstance(time, torch.Tensor):
            y = y + self.time(time)[:, :, None, None]
        elif time is not None:
            y = y + sum(time)
        y = self.convs[-1].forward(F.silu(self.norms["after"](y))) * self.gain
        return (x + y if residual else y) * scale / np.sqrt(2)


def test_optional_and_keyword_arguments(calls):
    ours, plain = twins(Conditioned())
    x, time = data(*IMAGES), data(2, 3)
    compare(ours, plain, x)
    compare(ours, plain, x, time)
    assert calls == [
        "group silu conv group silu",
        "conv multiply add multiply",
        "group silu conv add group silu",
        "conv multiply add multiply",
    ]
    compare(ours, plain, time=time, x=x, scale=0.5)
    compare(ours, plain, time=time, x=x, scale=0.25)
    compare(ours, plain, x, None, residual=False)
    compare(ours, plain, x, [1, 2])
    with pytest.raises(TypeError, match="unknown"):
        ours(x, unknown=1)


def test_subclasses_of_layers(calls):
    class NormAct(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).tanh()

    class Standardized(nn.Conv2d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, weight - weight.mean(), bias)

    class Renamed(nn.Conv2d):
        pass

    layers = Standardized(4, 4, 1), nn.ReLU(), Renamed(4, 4, 1), NormAct(4)
    ours, plain = twins(nn.Sequential(*layers))
    compare(ours, plain, data(*IMAGES))
    compare(ours[0], plain[0], data(*IMAGES))
    assert calls == ["conv relu", "conv batch tanh", "conv"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_computed_weights(calls):
    def build():
        torch.manual_seed(0)
        wraps = [(each.weight_norm, each.spectral_norm) for each in (parametrizations, nn.utils)]
        layers = [wrap(nn.Conv1d(4, 4, 3).double()) for pair in wraps for wrap in pair]
        return nn.Sequential(*(nn.Sequential(layer, nn.ReLU()) for layer in layers))

    ours, plain = fuse(build()), build()
    for _ in range(2):
        compare(ours, plain, data(2, 4, 12))
    assert calls == ["conv relu"] * 8


@pytest.mark.parametrize(
    ("path", "late"),
    [("", False), ("0", True), ("0.conv", False), ("0.bn", True), ("0.relu", True)],
)
def test_hooks_see_and_change_what_they_would(path, late):
    model = nn.Sequential(Residual(), Residual())
    ours, plain = twins(model)
    seen = [], []
    if late:
        compare(ours, plain, data(*IMAGES))
    for each, record in zip((ours if late else model, plain), seen, strict=True):
        module = each.get_submodule(path)
        module.register_forward_pre_hook(lambda _, args: args[0] * 2)
        module.register_forward_hook(lambda _, __, y, to=record: to.append(y.clone()) or y - 1)
    compare(ours if late else fuse(model), plain, data(*IMAGES))
    assert len(seen[0]) == 1
    assert_same(*seen)


def test_global_hooks_see_every_module():
    ours, seen = fuse(Residual()), []
    hook = nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m))
    with hook, torch.no_grad():
        ours(torch.randn(IMAGES))
    assert seen == [ours.conv, ours.bn, ours.relu, ours]


def test_hooks_and_lambdas_refer_to_the_fused_model():
    class Tapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.drop, self.tap = Residual(), nn.Dropout(), None
            self.block.bn.register_forward_hook(
                lambda _, __, y: setattr(self, "tap", y.sum().item())
            )
            self.stages = [self.block, lambda x: self.drop(x)]

        def forward(self, x):
            for stage in self.stages:
                x = stage(x)
            return x * self.tap

    model, x = randomized(Tapped()), data(*IMAGES)
    with torch.no_grad():
        result = fuse(model).eval()(x)
        assert model.tap is None
        assert_same(result, model.eval()(x))


def test_a_replaced_forward_is_kept():
    ours, plain = twins(nn.Sequential(Residual()))
    for each in (ours, plain):
        each[0].bn.forward = torch.sin
    compare(ours, plain, data(*IMAGES))
    compare(fuse(ours), plain, data(*IMAGES))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [lambda layer: jit("script")(layer), partial(torch.compile, backend="eager")]
)
def test_scripted_and_compiled_parts_keep_working(calls, wrap):
    ours, plain = twins(nn.Sequential(wrap(nn.Conv2d(4, 4, 1).double()), Residual()))
    compare(ours, plain, data(*IMAGES))
    assert calls[-1] == BLOCK


def test_a_graph_module_is_fused_and_its_hooks_run_only_in_calls(calls):
    ours, plain = twins(nn.Sequential(torch.fx.symbolic_trace(Residual())))
    seen = []
    ours[0].register_forward_pre_hook(lambda _, args: seen.append(type(args[0])))
    compare(fuse(ours), plain, data(*IMAGES))
    assert (calls, seen) == ([BLOCK], [torch.Tensor])


def test_lazy_modules_are_fused_once_they_have_run(calls):
    model = nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.ReLU()).double()
    ours, x = fuse(model), data(*IMAGES)
    with torch.no_grad():
        assert_same(ours(x), model(x))
        calls.clear()
        assert_same(ours(x), model(x))
    assert calls == ["conv batch relu"]


def test_a_transformer(calls):
    layer = nn.TransformerEncoderLayer(8, 2, 16, norm_first=True)
    ours, plain = twins(nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), False))
    mask = nn.Transformer.generate_square_subsequent_mask(5, dtype=torch.float64)
    for training in (True, False):
        compare(ours.train(training), plain.train(training), data(5, 2, 8), mask=mask)
    assert len(calls) == 10
