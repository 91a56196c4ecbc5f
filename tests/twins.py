"""Compares a model of ours with the plain PyTorch model, in float64."""

import copy
import re

import pytest
import torch
from oracle import BOUNDS
from torch import nn
from torch.utils._pytree import tree_flatten

from cupy_fused.torch import fuse, fusion_report

IMAGES = (2, 4, 5, 6)
BLOCK = "conv batch add relu"


def jit(name):
    """A function of `torch.jit`, which PyTorch is removing, or the test is skipped."""
    function = getattr(getattr(torch, "jit", None), name, None)
    return function or pytest.skip(f"this PyTorch has no torch.jit.{name}")


def randomized(model):
    """Norms start as the identity, which would hide a missing weight or statistic."""
    model.double()
    with torch.no_grad():
        for module in model.modules():
            if "Norm" not in type(module).__name__:
                continue
            for name, tensor in (*module.named_parameters("", 0), *module.named_buffers("", 0)):
                if name == "running_var":
                    tensor.uniform_(0.5, 2)
                elif name == "weight":
                    tensor.uniform_(0.5, 1.5).mul_(torch.randn_like(tensor).sign())
                elif tensor.is_floating_point():
                    tensor.normal_(0, 0.5)
    return model


def data(*shape):
    return torch.randn(shape, dtype=torch.float64)


def assert_same(result, expected, bound=BOUNDS["float64"]):
    """Each element is within the bound, relative to the largest or to 1."""
    (results, structure), (wanted, expected_structure) = (
        tree_flatten(result),
        tree_flatten(expected),
    )
    assert structure == expected_structure
    for found, value in zip(results, wanted, strict=True):
        if not isinstance(value, torch.Tensor):
            assert found == value
            continue
        scale = max(1, (value.detach() * 1.0).abs().max().item())
        torch.testing.assert_close(found, value, rtol=0, atol=bound * scale, check_device=False)


def twins(model, **settings):
    """A fused model, and a plain one with the same values in other tensors."""
    plain = copy.deepcopy(randomized(model))
    return fuse(model, **settings), plain


def totals(model):
    """Convolutions fused and left, then norms fused and left."""
    return tuple(map(int, re.findall(r"\d+", " ".join(fusion_report(model).splitlines()[:2]))))


def made(model):
    """The operations of each call, as the report has them."""
    lines = fusion_report(model).splitlines()[2:]
    return [line.partition(": ")[2] for line in lines if not line.startswith("not seen")]


def compare(ours, plain, *args, **kwargs):
    """The results, what happened to the arguments, and the state afterwards."""
    outcomes = []
    for model in (ours, plain):
        given, named = copy.deepcopy((args, kwargs))
        torch.manual_seed(1)
        with torch.no_grad():
            outcomes.append((model(*given, **named), given, named, dict(model.state_dict())))
    assert_same(*outcomes)


def compare_training(ours, plain, x, device="cpu", call=None):
    """The result, every gradient and the state afterwards. `call` runs `ours`."""
    outcomes = []
    for model, run, place in (
        (ours, ours if call is None else call, device),
        (plain, plain, "cpu"),
    ):
        given = x.to(place, copy=True).requires_grad_()
        model.zero_grad()
        torch.manual_seed(1)
        y = run(given)
        y.backward(data(*y.shape).to(y))
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        outcomes.append((y, given.grad, gradients, dict(model.state_dict())))
    assert_same(*outcomes, bound=2 * BOUNDS["float64"])


class Net(nn.Module):
    """A forward given as a function, with two convolutions and two norms at hand."""

    def __init__(self, function, **members):
        super().__init__()
        self.conv, self.other = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.bn, self.bn2 = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x, *args, **kwargs):
        return self.function(self, x, *args, **kwargs)


class Each(nn.ModuleList):
    """Many cases in one graph, since a capture takes longer than all else in a test."""

    def forward(self, *arguments):
        return [each(*given) for each, given in zip(self, arguments, strict=True)]


def after_a_convolution(*functions):
    return Each(Net(lambda self, x: self.last(self.conv(x)), last=each) for each in functions)


class Residual(nn.Module):
    def __init__(self, **norm):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1, bias=False)
        self.bn = nn.BatchNorm2d(4, **norm)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.bn(self.conv(x))
        out += x
        return self.relu(out)
