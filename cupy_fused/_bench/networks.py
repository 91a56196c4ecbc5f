"""Times whole models in a plain loop by the wall clock, so that the host's time counts.

Each has a process. All compile side by side, and then they are timed one at a time.
"""

import copy
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing import get_context
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..torch import backend, fuse
from ..torch._graph.private import inductor
from . import measuring, models, peers
from .report import Timings
from .unet import UNet

_IMAGES = (3, 224, 224)

# A model's result may be this many times as far from float64 as eager PyTorch's.
_MOST_ERROR = 3


class Network(NamedTuple):
    model: models.Model
    x: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    layout: torch.memory_format = torch.preserve_format
    trains: bool = False
    """Then a call is a forward and a backward pass."""
    autocast: bool = False


_HALF_LAST = torch.bfloat16, torch.channels_last
_MIXED = torch.float32, torch.channels_last, True, True

NETWORKS = {
    "resnet50": Network(models.vision("resnet50"), (128, *_IMAGES)),
    "resnet50_batch1": Network(models.vision("resnet50"), (1, *_IMAGES)),
    "resnet50_bf16": Network(models.vision("resnet50"), (128, *_IMAGES), *_HALF_LAST),
    "mobilenet_v3": Network(models.vision("mobilenet_v3_large"), (32, *_IMAGES)),
    "efficientnet_b0_bf16": Network(models.timm("efficientnet_b0"), (128, *_IMAGES), *_HALF_LAST),
    "resnet50_gn": Network(models.timm("resnet50_gn"), (64, *_IMAGES)),
    "image_decoder_fp16": Network(
        models.transformers("JanusVQVAE", "decoder"), (4, 256, 32, 32), torch.float16
    ),
    "hifigan": Network(models.transformers("SpeechT5HifiGan"), (8, 800, 80)),
    "dac_decoder": Network(models.transformers("DacModel", "decoder"), (4, 1024, 400)),
    "conv_tasnet": Network(models.audio("ConvTasNet"), (8, 1, 32000)),
    "r3d_18": Network(models.vision("r3d_18"), (16, 3, 16, 112, 112)),
    "resnet50_train_amp": Network(
        models.vision("resnet50")._replace(damped="bn3"), (128, *_IMAGES), *_MIXED
    ),
    "mobilenet_v3_train_amp": Network(
        models.vision("mobilenet_v3_large", dropout=0.0), (128, *_IMAGES), *_MIXED
    ),
    "unet_train_amp": Network(models.Model("torch", lambda _: UNet()), (16, 3, 256, 256), *_MIXED),
    "hifigan_train": Network(models.transformers("SpeechT5HifiGan"), (16, 64, 80), trains=True),
}


_company = SimpleNamespace()
"""The processes share the lock `card` and the `barrier`. Each has `waited`."""


def measure(names: Sequence[str], ways: Sequence[str]) -> Iterator[Timings]:
    context = get_context("spawn")
    shared = context.RLock(), context.Barrier(len(names))
    with ProcessPoolExecutor(len(names), context, _join, shared) as pool:
        yield from pool.map(partial(_measure, ways=ways), names)


def _join(card: Any, barrier: Any) -> None:
    _company.card, _company.barrier, _company.waited = card, barrier, 0.0
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The other cores have other models.
    torch.set_num_threads(1)


@contextmanager
def _turn() -> Iterator[None]:
    """Alone on the card, as timing and tuning need."""
    asked = time.perf_counter()
    with _company.card:
        _company.waited += time.perf_counter() - asked
        yield
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def _measure(name: str, ways: Sequence[str]) -> Timings:
    timings = Timings(name)
    try:
        try:
            calls = _warm_up(NETWORKS[name], ways, timings)
        finally:
            _company.barrier.wait()
        with _turn():
            for way, call in calls.items():
                timings.ms[way] = measuring.wall_milliseconds(call)
                if way in ("fuse", "eager"):
                    timings.peak_bytes[way] = peers.peak_bytes(call)
    finally:
        _company.barrier.wait()  # Freeing its models would disturb the others' timing.
    return timings


def _warm_up(network: Network, ways: Sequence[str], timings: Timings) -> dict[str, Any]:
    """The call of each way whose result is right."""
    torch.manual_seed(0)
    place: dict[str, Any] = {"dtype": network.dtype, "memory_format": network.layout}
    torch.set_grad_enabled(network.trains)
    model = network.model.build().to("cuda", **place).train(network.trains)
    x = torch.randn(network.x).to("cuda", **place)
    with _turn():
        torch.backends.cudnn.benchmark = False  # In float64 its search would take most of the time.
        exact = _in_float64(network, model, x)
        torch.backends.cudnn.benchmark = True
        of_eager = _errors(model, _step(network, model, model, x), exact)
    timings.errors["eager"] = max(of_eager)
    calls = {}
    for way in ways:
        start = time.perf_counter() - _company.waited
        make = _REPLAYED_BACKEND if way == "replay" and network.trains else _WAYS[way]
        call = _step(network, model, make(model), x)
        call()
        timings.first_seconds[way] = time.perf_counter() - _company.waited - start
        torch.cuda.empty_cache()
        with _turn():
            call()  # The next replays a CUDA graph, where there is one.
            errors = _errors(model, call, exact)
        timings.errors[way] = max(errors)
        if _is_right(errors, of_eager):
            calls[way] = call
    return calls


def _in_float64(network: Network, model: Any, x: Tensor) -> list[Tensor]:
    double = copy.deepcopy(model).double()
    return _outcome(double, _step(network._replace(autocast=False), double, double, x.double()))


def _step(network: Network, model: Any, forward: Any, x: Tensor) -> Callable[..., Tensor]:
    def train(clears: bool = True) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=network.autocast):
            y = forward(x)
        y.to(x.dtype).square().mean().backward()
        if clears:
            model.zero_grad()
        return y.detach()

    return train if network.trains else partial(forward, x)


def _outcome(model: Any, call: Callable[..., Tensor]) -> list[Tensor]:
    """The result, and in training all gradients as one."""
    if not model.training:
        return [call()]
    outcome = [call(clears=False), torch.cat([a.grad.flatten() for a in model.parameters()])]
    model.zero_grad()
    return outcome


def _errors(model: Any, call: Callable[..., Tensor], exact: list[Tensor]) -> list[float]:
    pairs = zip(_outcome(model, call), exact, strict=True)
    return [peers.relative_error(found, right.clone()) for found, right in pairs]


def _is_right(errors: list[float], of_eager: list[float]) -> bool:
    """Each apart, since a deep network's gradients may be so far off as to hide a wrong result."""
    return all(own <= _MOST_ERROR * other for own, other in zip(errors, of_eager, strict=True))


def _compiled(model: Any, compiler: Callable[..., Any]) -> Any:
    """Inductor tunes its kernels in their first run, which therefore takes a turn."""

    def compile_graph(graph: Any, inputs: Any) -> Callable[..., Any]:
        compiled = compiler(graph, inputs)

        def first(*arguments: Any) -> Any:
            present[0] = compiled
            with _turn():
                return compiled(*arguments)

        present = [first]
        return lambda *arguments: present[0](*arguments)

    return torch.compile(model, dynamic=False, backend=compile_graph)


_WAYS: dict[str, Callable[[Any], Any]] = {
    "fuse": fuse,
    "replay": partial(fuse, replay=True),
    "eager": lambda model: model,
    "compile": partial(_compiled, compiler=partial(inductor, mode=None, options=None)),
    "graphs": partial(_compiled, compiler=partial(inductor, mode="reduce-overhead", options=None)),
    "backend": partial(_compiled, compiler=backend),
}
_REPLAYED_BACKEND = partial(_compiled, compiler=partial(backend, mode="reduce-overhead"))
