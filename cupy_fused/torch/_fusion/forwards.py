"""The forward that `fuse` gives to the modules of its copy. Pickles name this module."""

import inspect
import logging
import weakref
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..._call.entry import is_traced
from ..._runtime.placement import device_setting
from .. import _drop_ins, _layers
from .._compat import disable_dynamo
from .._record import ON_THE_CPU, Layer, Part, Record, Summary, running
from .._tensors import is_transformed
from .sharing import Sharing

_LOG = logging.getLogger("cupy_fused")

_DROP_INS = {
    getattr(_drop_ins, base.__name__).forward: base
    for base in _layers.LAYERS
    if hasattr(_drop_ins, base.__name__)
}

# Every method through which a layer's forward computes, and what PyTorch's layers have for each.
_COMPUTING = ("_conv_forward", "_output_padding", "_apply_instance_norm")
_FORWARDS = {*_DROP_INS, *(base.forward for base in _layers.LAYERS)}
_METHODS = {None, *(getattr(base, name, None) for base in _layers.LAYERS for name in _COMPUTING)}

_UNDER_A_TRANSFORM = "it was called under a tracer, a dispatch mode or torch.func"
_NOT_ORDINARY = "the kernels do not take its tensors"


class _Revived:
    def __init__(self, kind: type, attributes: dict[str, Any]) -> None:
        self._kind, self._attributes, self._module = kind, attributes, None

    def __call__(self) -> Any:
        if self._module is None:
            self._module = object.__new__(self._kind)
            object.__setattr__(self._module, "__dict__", self._attributes)
        return self._module


class Forward:
    """Stands in for the `forward` method of one module, as an attribute of it.

    It holds the module weakly, so that a model is freed without the cycle collector. Whoever holds
    it beyond that, as in `fuse(model).forward(x)`, gets a new module around the same attributes.
    """

    def __init__(
        self, module: nn.Module, replay: bool = False, sharing: Sharing | None = None
    ) -> None:
        self.record = Record(replays=replay)
        self.sharing = sharing or Sharing()
        self._module: Callable[[], Any] = weakref.ref(module, self._outlive)
        self._kind, self._attributes = type(module), vars(module)
        self._base = _DROP_INS.get(type(module).forward)
        self._captured: Callable[..., Any] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self._run(args, kwargs)
        from .._graph.capture import rewrite_enclosing_graph

        rewrite_enclosing_graph()
        module = self._module()
        return (self._base or type(module)).forward(module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._kind.forward.__get__(self._module()))

    @property
    def __code__(self) -> CodeType:
        """torch.export reads it."""
        return self._kind.forward.__code__

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self._module(), self.record.replays)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Of a `LayerForward` in format 1."""
        Forward.__init__(self, state["module"])

    @disable_dynamo
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, outer = self._module(), running.record
        self._kind, self._attributes = type(module), vars(module)
        if outer is None:
            self.sharing.update()
        running.record = self.record
        try:
            return self._compute(module, args, kwargs)
        finally:
            running.record = outer

    def _compute(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        reason = None if is_on_a_card(module, args, kwargs) or device_setting() else ON_THE_CPU
        if reason is None and len(args) == 1 and not kwargs and _is_plain_layer(module):
            if _layers.accepts(module, args[0]):  # On its own it needs no graph.
                self.record.note(_summary(type(module), None))
                return _layers.apply_or_leave(module, args[0])
            reason = _NOT_ORDINARY
        if reason is None and (is_traced(torch) or is_transformed()):
            reason = _UNDER_A_TRANSFORM
        if reason is not None:
            summary = _summary(type(module), reason)
            if summary not in self.record.summaries:
                _LOG.info("left %s to PyTorch: %s", type(module).__name__, reason)
            self.record.note(summary)
            return (self._base or type(module)).forward(module, *args, **kwargs)
        if self._captured is None:
            from .._graph import capture

            capture.never_captured.add(Forward.__call__.__code__)
            self._captured = capture.capturing_forward()
        return self._captured(module, args, kwargs)

    def _outlive(self, _: object, revived: type[_Revived] = _Revived) -> None:
        """It may run at exit, when this module's names are gone."""
        if self._attributes.get("forward") is self:
            del self._attributes["forward"]
        self._module = revived(self._kind, self._attributes)


TracedForward = LayerForward = Forward  # In pickles of format 1.


def install(module: nn.Module, replay: bool, sharing: Sharing, is_root: bool) -> None:
    """PyTorch's own modules without layers have nothing to fuse when they are called alone."""
    forward = type(module).forward
    if "forward" in vars(module) or forward is nn.Module.forward:
        return
    holds_layers = any(isinstance(each, _layers.LAYERS) for each in module.modules())
    if is_root or holds_layers or not forward.__module__.startswith("torch.nn."):
        vars(module)["forward"] = Forward(module, replay, sharing)


def update_sharing(module: nn.Module, *_: Any) -> None:
    """A hook of the root, around `state_dict` and `load_state_dict`."""
    if isinstance(forward := vars(module).get("forward"), Forward):
        forward.sharing.update()


def _is_plain_layer(module: nn.Module) -> bool:
    kind, own = type(module), vars(module)
    return (
        kind.forward in _FORWARDS
        and isinstance(module, _layers.LAYERS)
        and all(getattr(kind, name, None) in _METHODS and name not in own for name in _COMPUTING)
    )


def is_on_a_card(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if args and isinstance(args[0], Tensor) and args[0].is_cuda:
        return True
    given = tree_leaves((args, kwargs, next(module.parameters(), None)))
    return any(isinstance(each, Tensor) and each.is_cuda for each in given)


def _summary(kind: type, reason: str | None) -> Summary:
    """Of a call without a graph."""
    convolves = issubclass(kind, _layers.CONVOLUTIONS)
    name = "convolution" if convolves else "norm" if issubclass(kind, _layers.LAYERS) else None
    return _shared_summary(name, reason)


@cache
def _shared_summary(name: str | None, reason: str | None) -> Summary:
    layers = (Layer("", name),) if name else ()
    return Summary((Part("", reason or f"{name} alone", not reason, layers),))
