"""Ways to write a model that hide its work behind constants, copies and reshapes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twins import Net, after_a_convolution, assert_same, compare_training, data, made, twins

from cupy_fused.torch import fusion_report
from cupy_fused.torch._graph import partition, program, spotting

pytestmark = pytest.mark.usefixtures("numpy_unless_asked")

IMAGES = (2, 4, 6, 8)


def with_a_copy(y):
    copy = y.clone().detach()
    return (y + 1 + copy) * copy + copy


def constant_overwritten(y):
    bound = torch.tensor(0.5, device=y.device)
    bound[None].sub_(1)
    return y.minimum(bound)


def copy_kept(y):
    copy = y.clone()
    y[:, 0].zero_()
    return copy + y


def flat_softmax(y):
    samples, channels, rows, columns = y.shape
    return y.view(samples, channels, -1).softmax(2).view(samples, channels, rows, columns) * 2


# Each follows a convolution, and joins it whole.
JOINED = [
    (with_a_copy, "clone + add + add + mul + add"),
    (lambda y: y.clone().relu_(), "clone + relu"),
    (lambda y: y.contiguous().relu(), "relu"),
    (lambda y: torch.min(y, torch.tensor(0.1)), "min"),
    (lambda y: torch.max(torch.tensor(0, device=y.device), y), "max"),
    (lambda y: y.minimum(torch.tensor(0.1).to(y.device, y.dtype)), "minimum"),
    (lambda y: torch.where(y > 0, y, torch.tensor(0.3, dtype=y.dtype)), "gt + where"),
    (lambda y: torch.as_tensor(2.0) - y + torch.tensor(0.7), "sub + add"),
    (flat_softmax, "softmax + mul"),
    (lambda y: y.flatten(2).mean(-1), "mean"),
    (lambda y: y.reshape(y.size(0), -1).max(1)[0], "max"),
]
APART = [
    (constant_overwritten, "conv2d + minimum"),
    (copy_kept, "conv2d"),
    (lambda y: y.clone(memory_format=torch.channels_last), "conv2d"),
    (lambda y: (y, y.clone(), y.detach()), "conv2d"),
    (lambda y: y.flatten(2).mean(-1, True), "conv2d"),
    (lambda y: y.view(2, 8, -1).mean(-1), "conv2d"),
    (lambda y: y.flatten(2).softmax(2).view(2, 4, 8, 6), "conv2d"),
]


@pytest.fixture
def left(monkeypatch):
    """The names of the calls that the latest program leaves to PyTorch."""
    names, finish = [], program._with_habits

    def spy(captured, series):
        nodes = (each for each in captured.graph.nodes if each.op.startswith("call"))
        names[:] = [getattr(each.target, "__name__", each.target) for each in nodes]
        names[:] = [name for name in names if name not in ("region", "series", "getitem")]
        return finish(captured, series)

    monkeypatch.setattr(program, "_with_habits", spy)
    return names


def compare_each(cases, device, shape=IMAGES, models=None):
    models = models or twins(after_a_convolution(*(function for function, _ in cases)))
    ours, plain = (each.to(device) for each in models)
    given = [[data(*shape).to(device)]] * len(cases)
    results, expected = ours(*given), plain(*given)
    assert_same(results, expected)
    pairs = zip(results, expected, strict=True)
    assert all(a.stride() == b.stride() for a, b in pairs if torch.is_tensor(a))
    return ours, plain


@torch.no_grad()
def test_nothing_is_left_to_pytorch(public_path, left):
    models = compare_each(JOINED, public_path.device)
    assert made(models[0]) == [f"conv2d + {call}" for _, call in JOINED]
    assert not left
    compare_each(JOINED, public_path.device, (3, 4, 5, 7), models)
    assert not left


@torch.no_grad()
def test_what_looks_alike_keeps_its_meaning():
    ours, _ = compare_each(APART, "cpu")
    assert made(ours) == [call for _, call in APART]


@torch.no_grad()
def test_a_channels_last_value_is_made_contiguous(public_path):
    models = twins(Net(lambda self, x: self.bn(x).contiguous().relu()).eval())
    x = data(*IMAGES).to(public_path.device, memory_format=torch.channels_last)
    assert_same(*((y := each.to(x.device)(x), y.stride()) for each in models))


@pytest.mark.parametrize("function", [with_a_copy, JOINED[3][0], JOINED[7][0], flat_softmax])
def test_gradients(function):
    compare_training(*twins(Net(lambda self, x: function(self.conv(x)))), data(*IMAGES))


@torch.no_grad()
def test_a_reduction_takes_the_pointwise_work_before_it(monkeypatch):
    for module in (partition, spotting):
        monkeypatch.setattr(module, "LEAST_APPLIED", 100)
    ours, plain = twins(Net(lambda self, x: (x / x.abs().mean(1, True), x.sum(1))))
    x = data(8, 20)
    assert_same(ours(x), plain(x))
    assert made(ours) == ["abs + mean"]


def test_the_counters_of_batch_norms_advance_in_one_call(left):
    norms = nn.Sequential(*(nn.BatchNorm2d(4) for _ in range(3)))
    model = Net(lambda self, x: self.bn(self.norms(self.bn(x))), norms=norms)
    compare_training(*twins(model), data(*IMAGES))
    assert sorted(left) == ["_foreach_add_", "add_.Tensor", "add_.Tensor"]


@torch.no_grad()
def test_a_constant_on_the_cpu_does_not_stop_a_replay(gpu_path):
    model = Net(lambda self, x: F.relu(self.conv(x).minimum(torch.tensor(0.5))))
    ours, plain = (each.cuda() for each in twins(model, replay=True))
    for _ in range(3):
        assert_same(ours(x := data(*IMAGES).cuda()), plain(x))
    assert "not replayed" not in fusion_report(ours)
