"""`cf.precompile` for a fused model, whose graphs then only list their calls.

Python between two graphs does run, so a twin of the model is called. A model that turns out to be
one graph is safe to call itself, and so keeps what Dynamo captures.
"""

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy, deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._call.rehearsing import strides_at
from ..._runtime import Prepared
from ..._runtime.placement import device_setting
from ..._runtime.rehearsal import rehearsing
from .._graph.warming import ModelRehearsal, Rehearsed, new_tensor
from .copying import copy_tree, is_sealed
from .forwards import Forward, is_on_a_card


def calls_of(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], sizes: Sequence[int] | None
) -> list[Prepared]:
    _check(model)
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    if sizes is not None and not (tensors and tensors[0].ndim):
        raise ValueError("batch_sizes are sizes of the first axis of x, which is no such tensor")
    if not is_on_a_card(model, args, kwargs) and not device_setting():
        return []

    twin, calls = _twin_of(model), list[Prepared]()

    def is_one_graph(module: Any, function: Callable[..., Any], size: int | None) -> bool:
        own, named = _stand_ins((args, kwargs), tensors, size)
        rehearsal = ModelRehearsal(None, _zeroed, calls, module.forward.record, module is twin)
        try:
            with rehearsing(rehearsal):
                function(*own, **named)
        except Rehearsed as end:
            return end.is_complete
        return False

    # A graph for all sizes fuses what pays at the one that it is captured at, so start large.
    order: Sequence[int | None] = sorted(sizes, reverse=True) if sizes else (None,)
    cards = {each.device for each in (*tensors, *model.parameters()) if each.is_cuda}
    with torch.random.fork_rng(cards), _other_generators_kept():
        is_safe = is_one_graph(twin, twin, order[0]) and not model._forward_pre_hooks
        for size in order if is_safe else order[1:]:
            if not (is_safe and is_one_graph(model, model.forward, size)):
                is_one_graph(twin, twin, size)
    return calls


@contextmanager
def _other_generators_kept() -> Iterator[None]:
    """Dynamo draws Python's random numbers before a graph, so even a whole one takes some."""
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def _check(model: nn.Module) -> None:
    if not isinstance(vars(model).get("forward"), Forward):
        raise TypeError(
            f"function is a {type(model).__name__} that is not fused; pass the result of "
            "cupy_fused.torch.fuse itself, before anything wraps or compiles it"
        )
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("the model has lazy parameters, which a call would create; call it first")
    for path, module in model.named_modules():
        if is_sealed(module) and module.training and [*module.buffers()]:
            raise ValueError(
                f"{path} is scripted or compiled, and might update its buffers while it trains; "
                "call .eval() on it"
            )


def _stand_ins(given: Any, tensors: Sequence[Any], size: int | None) -> Any:
    """Zeros for each tensor whose first axis is as long as that of the first, and else a copy."""

    def stand_in(tensor: Any) -> Tensor:
        if not tensor.ndim or tensor.shape[:1] != tensors[0].shape[:1] or tensor.is_sparse:
            return _cloned(tensor)
        shape = size or tensor.shape[0], *tensor.shape[1:]
        strides = strides_at(tensor.shape, tensor.stride(), size) if size else tensor.stride()
        place = tensor.storage_offset() % 16, tensor.dtype, tensor.device, tensor.requires_grad
        return new_tensor(torch.zeros, shape, strides, *place)

    made = {id(each): stand_in(each) for each in tensors}
    return tree_map_only(Tensor, lambda each: made[id(each)], given)


def _twin_of(model: nn.Module) -> nn.Module:
    """It has its own of all that a forward is likely to change. Some set parameters from data."""
    pairs, clones = copy_tree(model), dict[int, Tensor]()

    def own(value: Any) -> Any:
        if type(value) is nn.Parameter:
            with torch.inference_mode(value.is_inference()):
                return clones.setdefault(id(value), deepcopy(value))
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            return clones.setdefault(id(value), _cloned(value))
        return copy(value) if isinstance(value, list | dict | set | deque) else value

    for original, twin in pairs:
        vars(twin).update({name: own(value) for name, value in vars(twin).items()})
        for tensors in (twin._parameters, twin._buffers):
            tensors.update({name: own(value) for name, value in tensors.items()})
        if isinstance(vars(original).get("forward"), Forward):
            vars(twin)["forward"] = Forward(twin)
    return pairs[0][1]


def _cloned(tensor: Tensor) -> Tensor:
    """With all that Dynamo's guards look at."""
    with torch.inference_mode(tensor.is_inference()):
        leaf = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return leaf if tensor.is_leaf else leaf.clone()


def _zeroed(result: Any) -> None:
    """What the model does with it should not depend on stale memory."""
    result[...] = 0
