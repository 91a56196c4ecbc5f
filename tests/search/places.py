"""Where a layer's cases run: by NumPy, emulated, on a card, or only as far as their plans."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import emulator
import numpy as np
import torch
from planning import forget_plans

from cupy_fused import _host
from cupy_fused._large.streaming import cuts
from cupy_fused._plan import H100, batches
from cupy_fused._plan.builder import Builder
from cupy_fused._plan.conv import cost
from cupy_fused._plan.conv import layer as layers
from cupy_fused._runtime import gpu
from cupy_fused.torch import _autograd

from .checking import Trial


def attempt(place, case, bare=False):
    """Within `entering`."""
    trial = Trial(case, "cuda" if place == "gpu" else "cpu", bare)
    trial.run()
    if place != "planned":
        trial.check()


@contextmanager
def entering(place, layer):
    """Gives a list that collects the plans."""
    patches = [
        mock.patch.dict(os.environ, CUPY_FUSED_DEVICE="gpu" if place == "gpu" else "cpu"),
        mock.patch.object(batches, "LARGEST_INT_OFFSET", layer.reach or batches.LARGEST_INT_OFFSET),
        torch.autograd.set_multithreading_enabled(False),
    ]
    if layer.holds_norm:
        patches.append(mock.patch.object(cost, "cycles", partial(_favouring_held, cost.cycles)))
    if layer.shrinks:
        patches.append(mock.patch.object(layers, "moving_cycles", lambda _, size: 1e6 * size))
        patches.append(mock.patch.object(layers, "CACHED_BYTES", 0))
    if place == "gpu":
        card = _adapted(gpu.card_of(0), layer)
        patches.append(mock.patch.object(gpu, "_read_card", lambda _: card))
    elif place != "numpy":
        compute = emulator.compute if place == "emulated" else emulator.plan
        patches.append(mock.patch.object(_host, "compute", partial(compute, _adapted(H100, layer))))
        patches.append(mock.patch.object(cuts, "NUMPY_PIECE_ELEMENTS", 1 << 62))
        patches.append(mock.patch.object(_autograd, "_is_whole", lambda prepared: True))
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield stack.enter_context(recording_plans())


@contextmanager
def recording_plans():
    plans, finish = [], Builder.plan

    def recording(builder):
        plans.append(finish(builder))
        return plans[-1]

    forget_plans()
    try:
        with mock.patch.object(Builder, "plan", recording):
            yield plans
    finally:
        forget_plans()


def _adapted(card, layer):
    if layer.core in card.cores or (layer.core and "wgmma" in card.cores):
        card = replace(card, cores=(layer.core,))
    return replace(card, multiprocessors=3) if layer.small_card else card


def _favouring_held(cycles, one, card, choice):
    return cycles(one, card, choice) / np.where(getattr(choice, "normalizes", False), 1000, 1)
