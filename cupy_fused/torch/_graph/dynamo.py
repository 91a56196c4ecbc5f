"""Dynamo as `fuse` needs it: with other settings, and kept from what it gets wrong."""

import gc
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType
from typing import Any, Protocol
from unittest.mock import patch

import torch
import torch._dynamo
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import TorchRuntimeError, unimplemented
from torch._dynamo.source import AttrSource
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables import ConstantVariable, UserDefinedClassVariable, VariableTracker
from torch._dynamo.variables.higher_order_ops import (
    AutogradFunctionApplyVariable,
    CheckpointHigherOrderVariable,
)

_SETTINGS = {
    # These count by function, over all models. Ours count by module.
    "recompile_limit": 2**20,
    "accumulated_recompile_limit": 2**20,
    "use_lamba_guard_for_object_aliasing": False,
    # By default Dynamo misses a late hook, and `.data =` with another shape or type.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    # With this it loses what a hook appends to a list that is its default argument.
    "skip_guards_on_constant_func_defaults": False,
    # A counter in a module would else take a capture for each of its values.
    "allow_unspec_int_on_nn_module": True,
    "use_numpy_random_stream": True,
    # A series is an autograd node of a few layers, so DDP's reductions overlap as they are.
    "optimize_ddp": False,
    "suppress_errors": False,
    "run_gc_after_compile": False,
}


class Policy(Protocol):
    """It is asked and told about each frame that has no fitting graph."""

    def may_capture(self, code: CodeType) -> bool: ...

    def captured(self, code: CodeType) -> None: ...

    def failed(self, code: CodeType, error: BaseException, by_input: bool) -> None:
        """`by_input` is whether an operator refused its fake tensors."""

    def skipped(self, code: CodeType) -> bool:
        """Dynamo will not capture it. Returns whether to be told again the next time."""


class Capturer:
    """`torch.compile`, but a frame runs as it is written if capturing it fails.

    What we skip is not marked, since Dynamo's marks would hold for all its users.
    """

    def __init__(self, compiler: Callable[..., Any], policy: Policy) -> None:
        self._policy = policy
        context: Any = torch._dynamo.optimize(compiler)
        # Dynamo finds the backend by this name. There is none if Dynamo is switched off.
        self._torchdynamo_orig_backend: Any = getattr(context, "callback", None)
        self._context, context.callback = context, self
        self._thread = threading.local()

    def is_at_work(self) -> bool:
        return getattr(self._thread, "is_at_work", False)

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._context(function)

    def __call__(self, frame: Any, *others: Any) -> ConvertFrameReturn:
        code, policy = frame.f_code, self._policy
        if policy.may_capture(code):
            try:
                with self._at_work():
                    result = self._torchdynamo_orig_backend(frame, *others)
            except Exception as error:
                cause = getattr(error, "inner_exception", error)
                policy.failed(code, cause, isinstance(error, TorchRuntimeError))
            else:
                if result.guarded_code is not None:
                    policy.captured(code)
                    return result
                if not policy.skipped(code):
                    return result
        return ConvertFrameReturn(apply_to_code=False)

    @contextmanager
    def _at_work(self) -> Iterator[None]:
        with (
            compile_lock,
            _garbage_kept_young(),
            torch._dynamo.config.patch(_SETTINGS),
            patch.object(self._thread, "is_at_work", True, create=True),
            # Captured, the one has wrong second derivatives, and the other keeps all its values.
            patch.object(AutogradFunctionApplyVariable, "call_function", _break_the_graph),
            patch.object(CheckpointHigherOrderVariable, "call_function", _break_the_graph),
            _class_constants_guarded(),
        ):
            yield


@contextmanager
def _garbage_kept_young() -> Iterator[None]:
    """Dynamo leaves cycles that hold the model. So they go without a search of the whole heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if was_enabled:
            gc.enable()


def _break_the_graph(*_: Any, **__: Any) -> None:
    unimplemented(gb_type="Left to autograd", context="", explanation="By cupy_fused.", hints=[])


def _class_constants_guarded() -> AbstractContextManager[object]:
    """Dynamo 2.11 takes a class's numbers and lists for constants. It is mended by 2.13."""
    if torch.__version__ >= "2.13":
        return nullcontext()
    original = UserDefinedClassVariable.var_getattr  # type: ignore[attr-defined]

    def var_getattr(self: Any, tx: Any, name: str) -> Any:
        value = inspect.getattr_static(self.value, name, self)
        if self.source and not name.startswith("__") and ConstantVariable.is_literal(value):
            return VariableTracker.build(tx, value, AttrSource(self.source, name))
        return original(self, tx, name)

    return patch.object(UserDefinedClassVariable, "var_getattr", var_getattr)
