"""Faults that others have had with captured or replayed models. `m` convolves with [1, 10]."""

import copy
import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from oracle import BOUNDS
from torch import nn
from torch.nn.utils import parametrizations, prune
from twins import IMAGES, Net, Residual, assert_same, data, totals, twins

from cupy_fused.torch import fuse, fusion_report

ON_A_CARD = pytest.mark.gpu
SCALE = 1


class Route:
    def __init__(self, device, replay):
        self.device, self.replay = device, replay

    def fuse(self, model):
        return fuse(model.to(self.device), replay=self.replay)

    def tensor(self, *values):
        return torch.tensor([[values]], dtype=torch.float32, device=self.device)

    def settled(self, model, *values):
        """The result of the third call, which is a replay where there are any."""
        with torch.no_grad():
            results = [model(self.tensor(*values)).flatten().tolist() for _ in range(3)]
        assert results[0] == results[1] == results[2]
        return results[2]


@pytest.fixture(
    params=[
        pytest.param(("cpu", False), id="numpy"),
        pytest.param(("cuda", False), id="gpu", marks=ON_A_CARD),
        pytest.param(("cuda", True), id="replay", marks=ON_A_CARD),
    ]
)
def route(request, monkeypatch):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu" if request.param[0] == "cpu" else "gpu")
    return Route(*request.param)


def convolution(*weights):
    layer = nn.Conv1d(1, 1, len(weights), bias=False)
    layer.weight.data = torch.tensor([[weights]], dtype=torch.float32)
    return layer


class Model(nn.Module):
    def __init__(self, function=lambda self, x: self.m(x), **members):
        super().__init__()
        self.m, self.function = convolution(1, 10), function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def test_no_graph_goes_stale(route, monkeypatch):
    class Settings:
        scale = 1

        def times(self, y):
            return y

        @classmethod
        def again(cls, y):
            return y

    class Part(nn.Module):
        def forward(self, y):
            return y

    class Base(Model):
        def last(self, y):
            return y

    class Scaled(Base):
        def forward(self, x):
            y = self.part(self.m(x)) * self.cfg.scale * factor * SCALE
            return self.last(self.helper.again(self.helper.times(function(y))))

    def function(y):
        return y

    def double(_, y):
        return 2 * y

    def change_closure():
        nonlocal factor
        factor = 2

    factor, model = 1, route.fuse(Scaled(cfg=Settings, helper=Settings(), part=Part()))
    changes = [
        lambda: None,
        partial(setattr, Settings, "scale", 2),
        change_closure,
        partial(monkeypatch.setitem, globals(), "SCALE", 2),
        partial(setattr, function, "__code__", (lambda y: 2 * y).__code__),
        partial(setattr, Settings, "times", double),
        partial(setattr, Settings, "again", classmethod(double)),
        partial(setattr, Part, "forward", double),
        partial(setattr, Base, "last", double),
        partial(setattr, model.part, "forward", lambda y: 4 * y),
        partial(model.m.register_forward_hook, lambda _, __, y: 2 * y),
    ]
    for doublings, change in enumerate(changes):
        change()
        assert route.settled(model, 1, 2) == [21 * 2**doublings]
    assert totals(model) == (1, 0, 0, 0)


def test_a_helper_that_holds_the_given_model(route):
    class Helper:
        def __init__(self, owner):
            self.owner = owner

    given = Model(lambda self, x: self.helper.owner.bn(x), bn=nn.BatchNorm1d(1, eps=0))
    given.helper = Helper(given)
    assert route.settled(route.fuse(given).eval(), 8, 12) == [8, 12]
    assert (given.bn.running_mean.item(), given.helper.owner) == (0, given)


def test_a_refused_batch_does_not_count(route):
    model = route.fuse(nn.Sequential(convolution(1), nn.BatchNorm1d(1, momentum=None)))
    with pytest.raises(RuntimeError, match="channels"):
        model(torch.ones(1, 2, 2, device=route.device))
    model(route.tensor(8, 12))
    assert (model[1].num_batches_tracked.item(), model[1].running_mean.item()) == (1, 10)
    assert totals(model) == (1, 0, 1, 0)


def both_modes(model, x):
    (model.eval()(x)[0] + model.train()(x)[0]).square().sum().backward()


def unused_head(model, x):
    model(x)[0].square().sum().backward()


def a_pass_for_each_head(model, x):
    first, second = model(x)
    first.square().sum().backward(retain_graph=True)
    second.square().sum().backward()


def retained_after_a_step(model, x):
    unused_head(model, x)
    loss = model(x)[1].square().sum()
    loss.backward(retain_graph=True)
    loss.backward()


def hooked_activation(model, x):
    kept = []
    with model.conv.register_forward_hook(lambda _, __, y: kept.append(y)):
        loss = model(x)[0].square().sum()
    kept[0].retain_grad()
    (slope,) = torch.autograd.grad(loss, kept[0], retain_graph=True)
    loss.backward()
    return slope, kept[0].grad


def retained_within(model, x):
    kept = []
    with model.conv.register_forward_hook(lambda _, __, y: kept.append(y) or y.retain_grad()):
        model(x)[0].square().sum().backward()
    return kept[0].grad


def input_changed_later(model, x):
    own = x * 1
    y = model(own)[0]
    own.to(y.dtype).sub_(1)
    y.square().sum().backward()


def test_autograd_sees_a_fused_model_as_the_plain_one(route):
    def heads(self, x):
        y = self.bn(self.conv(x.relu())).tanh()
        return y + x, self.other(y)

    ours, plain = twins(Net(heads), replay=route.replay)
    ours.to(route.device)
    uses = both_modes, unused_head, a_pass_for_each_head, retained_after_a_step
    for use in (*uses, input_changed_later, hooked_activation, retained_within):
        outcomes, x = [], data(*IMAGES)
        for model, device in ((ours, route.device), (plain, "cpu")):
            model.zero_grad()
            given = x.to(device, copy=True).requires_grad_()
            found = use(model, given), given.grad, [each.grad for each in model.parameters()]
            outcomes.append((use.__name__, found, dict(model.state_dict())))
        assert_same(*outcomes, bound=2 * BOUNDS["float64"])
    assert totals(ours) == (2, 0, 1, 0)


def test_many_modes_and_sizes_all_stay_fused(route):
    ours, plain = twins(Residual(), replay=route.replay)
    ours.to(route.device, torch.float32)
    casting = partial(torch.autocast, route.device, torch.bfloat16)
    modes = nullcontext, nullcontext, torch.no_grad, torch.inference_mode, casting
    for training, mode in zip((True, False, False, False, False), modes, strict=True):
        for samples, size in ((2, 6), (3, 6), (1, 9), (4, 7), (5, 12)):
            x = data(samples, 4, 5, size)
            expected = plain.train(training)(x)
            with mode():
                result = ours.train(training)(x.to(route.device, torch.float32))
            assert (result.cpu() - expected).norm() <= BOUNDS["bfloat16"] * expected.norm()
    assert fusion_report(ours).count("\nfused") == 1
    assert "\nleft" not in fusion_report(ours)
    assert len(ours.forward.record.summaries) <= 13


def test_the_gradient_at_a_bound(route):
    x = route.tensor(-1, 0, 3, 6, 7).requires_grad_()
    route.fuse(nn.Sequential(convolution(1), nn.ReLU6()))(x).sum().backward()
    assert x.grad.flatten().tolist() == [0, 0, 1, 0, 0]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("side", ["given", "fused"])
def test_a_change_to_one_side_leaves_the_other_whole(route, side):
    changes = (
        lambda layer: prune.l1_unstructured(layer, "weight", 1),
        nn.utils.weight_norm,
        parametrizations.weight_norm,
    )
    given = nn.Sequential(*(convolution(1, 10) for _ in changes))
    models = {"given": given, "fused": route.fuse(given)}
    for change, layer in zip(changes, models[side], strict=True):
        change(layer)
    for name, model in models.items():
        expected = [1210 if name == side else 1331]
        assert route.settled(model, 1, 1, 1, 1) == pytest.approx(expected)
        assert name == side or list(model.state_dict()) == ["0.weight", "1.weight", "2.weight"]


def test_models_are_freed_without_the_cycle_collector(route):
    gc.disable()
    try:
        given = nn.Sequential(Residual()).eval()
        model = route.fuse(given)
        with torch.no_grad():
            for _ in range(3):
                model(torch.randn(IMAGES, device=route.device))
        references = [weakref.ref(each) for each in (given, model, model[0], model[0].conv.weight)]
        del given, model
        assert [each() for each in references] == [None] * 4
    finally:
        gc.enable()


def test_a_forward_outlives_its_model(route):
    forward = route.fuse(Model(lambda self, x: self.m(x) + self.training)).eval().forward
    assert route.settled(forward, 1, 2) == [21]


def test_each_call_reads_its_input_and_keeps_its_result(route):
    model = route.fuse(Model(lambda self, x: 2 * F.relu(self.m(x))))
    with torch.no_grad():
        results = [model(route.tensor(k, k + 1, k + 2)) for k in (1, 2, 3, 4)]
    assert torch.cat(results).flatten().tolist() == [42, 64, 64, 86, 86, 108, 108, 130]


@pytest.mark.parametrize(("momentum", "mean", "variance"), [(0.1, 2.71, 2.897), (None, 10, 8)])
def test_each_call_counts_once(route, momentum, mean, variance):
    model = route.fuse(nn.Sequential(nn.BatchNorm1d(1, momentum=momentum)))
    route.settled(model, 8, 12)
    found = [each.item() for each in model.buffers()]
    assert found == pytest.approx([mean, variance, 3])


def test_random_numbers_follow_the_seed(route):
    model, masks = route.fuse(Model(lambda self, x: F.dropout(self.m(x)))), []
    for seed in (1, None, 2, 1):
        if seed:
            torch.manual_seed(seed)
        with torch.no_grad():
            masks.append(model(route.tensor(*[1] * 65)).tolist())
    assert [mask == masks[0] for mask in masks] == [True, False, False, True]


def test_gradients_add_up(route):
    model = route.fuse(Model())
    for k in (1, 2, 3):
        model(route.tensor(k, 2 * k, 3 * k)).sum().backward()
    assert model.m.weight.grad.flatten().tolist() == [18, 30]


@pytest.mark.parametrize("side", ["given", "fused"])
def test_weights_may_change_or_move(route, side):
    given = Model()
    model = route.fuse(given)
    layer = (given if side == "given" else model).m
    assert route.settled(model, 1, 2, 3) == [21, 32]
    layer.weight.data.mul_(2)
    assert route.settled(model, 1, 2, 3) == [42, 64]
    layer.weight.data = route.tensor(1, 1)
    assert route.settled(model, 1, 2, 3) == [3, 5]
    layer.weight = nn.Parameter(route.tensor(0, -1))
    assert route.settled(model, 1, 2, 3) == route.settled(given, 1, 2, 3) == [-2, -3]
    layer.weight.data = route.tensor(9, 2, 1)[..., 1:]
    assert route.settled(model, 1, 2, 3) == [4, 7]
    layer.weight.data = route.tensor(1, 1, 1)
    assert route.settled(model, 1, 2, 3) == [6]
    assert route.settled(copy.deepcopy(model), 1, 2, 3) == [6]
