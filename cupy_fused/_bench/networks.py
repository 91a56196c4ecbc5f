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

from ..torch import backend, fuse
from ..torch._graph.private import inductor
from . import measuring, models, peers
from .report import Timings

_IMAGES = (3, 224, 224)

# A model's result may be this many times as far from float64 as eager PyTorch's.
_MOST_ERROR = 3


class Network(NamedTuple):
    model: models.Model
    x: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    layout: torch.memory_format = torch.preserve_format


_HALF_LAST = torch.bfloat16, torch.channels_last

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
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True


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
    model = network.model.build().to("cuda", **place)
    x = torch.randn(network.x).to("cuda", **place)
    with _turn():
        exact = copy.deepcopy(model).double()(x.double())
        timings.errors["eager"] = peers.relative_error(model(x), exact.clone())
    calls = {}
    for way in ways:
        start = time.perf_counter() - _company.waited
        call = partial(_WAYS[way](model), x)
        call()
        timings.first_seconds[way] = time.perf_counter() - _company.waited - start
        torch.cuda.empty_cache()
        with _turn():
            call()  # The next replays a CUDA graph, where there is one.
            timings.errors[way] = peers.relative_error(call(), exact.clone())
        if timings.errors[way] <= _MOST_ERROR * timings.errors["eager"]:
            calls[way] = call
    return calls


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
