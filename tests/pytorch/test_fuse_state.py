"""A fused model as a module: its state, its copies, and changes made after fusing."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from oracle import BOUNDS
from torch import nn
from twins import BLOCK, IMAGES, Net, Residual, assert_same, compare, data, randomized, twins

from cupy_fused.torch import fuse, fusion_report
from cupy_fused.torch._graph import capture

pytestmark = pytest.mark.usefixtures("numpy_unless_asked")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.randn(3))
        self.first = self.again = Residual()
        self.second = Residual()
        self.drop = nn.Dropout()
        self.register_buffer("shift", torch.randn(4, 1, 1), persistent=False)
        self.mask = torch.ones(6)
        self.scale = 2.0

    def features(self, x):
        return self.again(self.first(x - self.shift * self.mask))

    def forward(self, x):
        return self.drop(self.second(self.features(x))) / self.scale


def test_state_is_shared_under_the_same_keys():
    model = Model()
    ours = fuse(model)
    mine, theirs = ours.state_dict(keep_vars=True), model.state_dict(keep_vars=True)
    assert list(mine) == list(theirs)
    assert all(mine[key] is theirs[key] for key in theirs)
    assert type(ours) is Model
    assert ours.first is ours.again
    assert repr(ours) == repr(model)
    assert inspect.signature(ours.forward) == inspect.signature(model.forward)


def test_the_given_model_is_unchanged(calls):
    model = randomized(Model())
    model.second.eval()
    plain = copy.deepcopy(model)
    before = [dict(vars(module)) for module in model.modules()]
    state = torch.get_rng_state()
    fuse(model).eval().first.register_forward_hook(lambda *_: 1 / 0)
    assert torch.equal(torch.get_rng_state(), state)
    for module, attributes in zip(model.modules(), before, strict=True):
        assert vars(module).keys() == attributes.keys()
        assert all(vars(module)[name] is value for name, value in attributes.items())
    compare(model, plain, data(*IMAGES))
    assert not calls


def test_other_methods_use_the_fused_parts(calls):
    ours, plain = twins(Model())
    x = data(*IMAGES)
    with torch.no_grad():
        assert_same(ours.features(x), plain.features(x))
    assert calls == [BLOCK] * 2


def move(tensor, change):
    tensor.data = change(tensor.data)


def halve_the_groups(model):
    move(model.first.conv.weight, lambda weight: weight[:, :2])
    model.first.conv.groups = 2


CHANGES = [
    lambda model: model.first.bn.eval(),
    lambda model: setattr(model, "mask", torch.arange(6)),
    lambda model: model.shift.add_(1),
    lambda model: setattr(model.second, "relu", nn.Tanh()),
    lambda model: setattr(model, "again", copy.deepcopy(model.second)),
    lambda model: setattr(model.second.conv, "padding_mode", "circular"),
    lambda model: vars(model.first.conv).update(dilation=(2, 2), padding=[2, 2]),
    lambda model: setattr(model.second.bn, "eps", 0.5),
    lambda model: setattr(model.second.bn, "eps", 0.25),
    lambda model: move(model.first.conv.weight, lambda weight: weight.transpose(2, 3)),
    halve_the_groups,
    lambda model: setattr(model.first.conv, "bias", nn.Parameter(model.first.bn.weight * 3)),
    lambda model: model.first.bn._buffers.update(running_mean=None, running_var=None),
    lambda model: nn.utils.parametrizations.weight_norm(model.second.conv),
]


def test_changes_after_fusing_are_followed(calls):
    ours, plain = twins(Model())
    for change in (lambda _: None, *CHANGES):
        change(ours), change(plain)
        calls.clear()
        compare(ours, plain, data(*IMAGES))
        assert sum(call.count("conv") + call.count("batch") for call in calls) == 6


def test_a_number_that_keeps_changing_is_captured_twice(calls):
    ours, plain = twins(Model())
    for step in range(6):
        ours.scale = plain.scale = 3.0 + step
        compare(ours, plain, data(*IMAGES))
    assert calls == [BLOCK] * 18
    assert len(ours.forward.record.summaries) == 2


def test_a_model_that_changes_without_end_is_fused_in_parts(calls, monkeypatch):
    monkeypatch.setattr(capture, "MOST_CAPTURES", 2)
    ours, plain = twins(Net(lambda self, x: self.block(x) * len(self.name), block=Residual()))
    for step in range(8):
        ours.name = plain.name = "a" * step
        compare(ours, plain, data(*IMAGES))
    assert [call.removesuffix(" multiply") for call in calls] == [BLOCK] * 8
    assert "runs as written, since it has changed" in fusion_report(ours)


def test_conversion_moves_both_models():
    model = randomized(Residual()).eval()
    x = data(*IMAGES)
    with torch.no_grad():
        expected = model(x)
        ours = fuse(model).float()
        result = ours(x.float())
    assert ours.bn.running_mean is model.bn.running_mean
    assert result.dtype == model.bn.running_mean.dtype == torch.float32
    assert (result - expected).norm() <= BOUNDS["tf32"] * expected.norm()


@pytest.mark.parametrize("assign", [False, True])
def test_loading_a_checkpoint(assign):
    model = Residual().double()
    model.register_load_state_dict_pre_hook(lambda *_: None)
    ours, plain = fuse(model), randomized(Residual())
    del model
    gc.collect()
    ours.load_state_dict(copy.deepcopy(plain.state_dict()), assign=assign)
    compare(ours, plain, data(*IMAGES))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_fused_and_independent(calls, clone):
    ours, plain = twins(Model())
    twin = clone(ours)
    with torch.no_grad():
        for parameter in ours.eval().parameters():
            parameter.zero_()
    compare(twin, plain, data(*IMAGES))
    assert calls == [BLOCK] * 3


def test_fusing_twice(calls):
    ours, plain = twins(Model())
    compare(fuse(ours).eval(), plain.eval(), data(*IMAGES))
    assert calls == [BLOCK, BLOCK, f"{BLOCK} divide"]


def test_functional_call():
    ours, plain = twins(Residual())
    state, x = randomized(Residual()).state_dict(), data(*IMAGES)
    with torch.no_grad():
        assert_same(*(torch.func.functional_call(model, state, x) for model in (ours, plain)))


@pytest.mark.parametrize("into", ["given", "fused"])
def test_assigned_weights_reach_both_models(into):
    given, plain = Residual().double(), randomized(Residual())
    models = {"given": given, "fused": fuse(given)}
    models.pop(into).load_state_dict(copy.deepcopy(plain.state_dict()), assign=True)
    (other,) = models.values()
    assert_same(dict(other.state_dict()), dict(plain.state_dict()))


def test_replaced_parameters_are_freed():
    ours, plain = twins(Residual().eval())
    compare(ours, plain, data(*IMAGES))
    weight = weakref.ref(ours.conv.weight)
    ours.conv.weight = nn.Parameter(data(4, 4, 3, 3))
    assert weight() is None
