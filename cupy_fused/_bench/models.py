"""Models that others wrote, with random weights. Their packages are imported when one is built."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import nn


class Model(NamedTuple):
    package: str
    make: Callable[[Any], nn.Module]
    """Takes the package."""
    damped: str | None = None
    """The name of the norms that end its residual branches. With a tenth of their weights, a deep
    untrained network no longer amplifies rounding, and its gradients can be checked."""

    def build(self) -> nn.Module:
        """For inference. Norms start as the identity, which would hide a missing weight."""
        model = self.make(import_module(self.package)).eval()
        for name, module in model.named_modules():
            if "Norm" in type(module).__name__:
                _randomize(module, 0.1 if name.rpartition(".")[2] == self.damped else 1)
        return model


def vision(name: str, **settings: Any) -> Model:
    return Model("torchvision", lambda package: package.models.get_model(name, **settings))


def timm(name: str) -> Model:
    return Model("timm", lambda package: package.create_model(name))


def audio(name: str, **settings: Any) -> Model:
    return Model("torchaudio", lambda package: getattr(package.models, name)(**settings))


def transformers(name: str, part: str = "", **settings: Any) -> Model:
    def make(package: Any) -> nn.Module:
        kind = getattr(package, name)
        return kind(kind.config_class(**settings)).get_submodule(part)

    return Model("transformers", make)


@torch.no_grad()
def _randomize(norm: nn.Module, gain: float) -> None:
    for name, each in (*norm.named_parameters(recurse=False), *norm.named_buffers(recurse=False)):
        if name in ("weight", "running_var"):
            each.uniform_(0.5, 1.5).mul_(gain if name == "weight" else 1)
        elif each.is_floating_point():
            each.normal_(0, 0.1)
