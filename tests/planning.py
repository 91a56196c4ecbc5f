"""The plans of calls, without running them."""

from functools import partial
from unittest import mock

import torch

from cupy_fused import _runtime
from cupy_fused._call import entry
from cupy_fused._large import streaming
from cupy_fused._plan import H100, Launch, plan_for
from cupy_fused._plan.conv import menu


def forget_plans():
    plan_for.cache_clear()
    entry.remembered.cache_clear()
    menu.forget()


def plan_of(call, card=H100):
    with (
        mock.patch.object(_runtime, "compute") as compute,
        mock.patch.object(streaming, "compute", compute),
    ):
        call()
    prepared, _ = compute.call_args.args
    layouts = [array.layout() for array in prepared.forms]
    return plan_for(prepared.problem, (*layouts, *filter(None, [prepared.result])), card)


def workload_plan(workload, card=H100):
    """Only small arrays are filled; the large ones are address space that is never touched."""
    arrays = workload.arrays(partial(torch.empty, dtype=getattr(torch, workload.dtype)))
    return plan_of(lambda: workload.call(arrays), card)


def kernels_of(plan):
    return [stage.kernel for stage in plan.stages if isinstance(stage, Launch)]


def only_sums(kernel):
    """Whether it goes back through steps for nothing but sums. Merging parts takes no steps."""
    return kernel.name == "grad_sums" and bool(kernel.steps.loads) and not kernel.stores_gradient
