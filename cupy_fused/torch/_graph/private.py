"""Every private name of Dynamo, Inductor and the dispatcher that the rewriter uses."""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType, FunctionType
from typing import Any
from unittest.mock import patch

import torch
import torch._dynamo
from torch import fx, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.comptime import comptime
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import TorchRuntimeError
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, TypeSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables import (
    ConstantVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "TorchRuntimeError", "comptime"]

Compiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]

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
    # Each region is an autograd node of its own, so DDP's reductions overlap as they are.
    "optimize_ddp": False,
    "suppress_errors": False,
}

# This skips the dispatcher, and takes less than half as long as `torch.empty_strided`.
empty_on_card = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
current_device = torch._C._cuda_getDevice if torch.backends.cuda.is_built() else int


# Operators and fake tensors


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def is_overload(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def packet_name(op: Any) -> str:
    return str(op.overloadpacket.__name__) if is_overload(op) else ""


def without_writing(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`, or None if there is no such operator."""
    packet = getattr(torch.ops.aten, packet_name(op).removesuffix("_"), None)
    return getattr(packet, op._overloadname, None)


def bound(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        each.name: args[place] if place < len(args) else kwargs.get(each.name, each.default_value)
        for place, each in enumerate(op._schema.arguments)
    }


def written_names(op: Any) -> list[str]:
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


def is_plain_fake(value: Any) -> bool:
    return type(value) is FakeTensor


def is_module_state(placeholder: fx.Node) -> bool:
    """Whether it is a parameter or a buffer, and so likely to stay where it is."""
    marks = placeholder.meta.get("tensor_dict", {})
    is_parameter = isinstance(placeholder.meta.get("example_value"), nn.Parameter)
    return is_parameter or "_dynamo_static_input_type" in marks


@contextmanager
def faking(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Lets operators run on these fake tensors, and leaves no trace in their mode."""
    mode: Any = tensors[0].fake_mode if tensors else detect_fake_mode()  # type: ignore[attr-defined]
    with mode, mode.shape_env.ignore_fresh_unbacked_symbols(), enable_python_dispatcher():
        yield


def below_autograd() -> AbstractContextManager[object]:
    """There a dispatch mode sees `batch_norm` or `conv2d` whole, and autocast's casts."""
    return torch._C._AutoDispatchBelowAutograd()


# The frame that Dynamo is capturing


def is_skipped(code: CodeType) -> bool:
    """Whether it is of a library whose frames Dynamo never captures."""
    return bool(torch._dynamo.trace_rules.check(code))


def captured_module() -> nn.Module | None:
    """The frame's `self`, or else its first module."""
    named = InstructionTranslator.current_tx().f_locals
    given = named.get("self"), *named.values()
    return next((each for each in given if isinstance(each, nn.Module)), None)


def guard_classes() -> None:
    """Dynamo guards an object's class, but neither its methods nor what it inherits."""
    output = InstructionTranslator.current_tx().output
    codes = output.tracing_context.traced_code
    traced, names = set(map(id, codes)), {name for code in codes for name in code.co_names}
    sources = {
        type(each.value): source
        for each in list(output.side_effects.id_to_variable.values())
        if isinstance(each, UserDefinedObjectVariable) and (source := _class_source(each))
    }
    for kind, source in sources.items():
        members = {name: each for base in kind.__mro__[::-1] for name, each in vars(base).items()}
        for name, member in members.items():
            function = member.__func__ if type(member) is classmethod else member
            found = AttrSource(source, name)
            if type(function) is FunctionType and id(function.__code__) in traced:
                install_guard(AttrSource(found, "__code__").make_guard(GuardBuilder.ID_MATCH))
            elif (
                type(member) in (bool, int, float, str) and name in names and name not in vars(kind)
            ):
                install_guard(found.make_guard(GuardBuilder.CONSTANT_MATCH))


def _class_source(variable: Any) -> Any:
    """An object that the frame makes has no source of its own."""
    if hasattr(variable.mutation_type, "cls_source"):
        return variable.mutation_type.cls_source
    return variable.source and TypeSource(variable.source)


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


def before_compiler(context: Any, change: Callable[[fx.GraphModule, list[Any]], object]) -> None:
    """Has the graph that is being traced changed before its backend sees it. For `comptime`."""
    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    compiler = output.compiler_fn
    if getattr(compiler, "changes_first", None) is change:
        return

    def changing(graph: fx.GraphModule, inputs: list[Any]) -> Any:
        change(graph, inputs)
        return compiler(graph, inputs)

    changing.changes_first = change  # type: ignore[attr-defined]
    output.compiler_fn = changing


# Compilers


def inductor(graph: fx.GraphModule, inputs: list[Any], mode: str | None, options: Any) -> Any:
    """As `torch.compile` calls it."""
    return torch._TorchCompileInductorWrapper(mode, options, None)(graph, inputs)


class Capturer:
    """`torch.compile` with our settings, which runs a frame as it is written if capturing fails.

    `may_capture` is asked for each frame that has no fitting graph, and `failed` is told why one
    stays without. Nothing that it skips is marked, since Dynamo's marks would hold for all users.
    """

    def __init__(
        self,
        compiler: Compiler,
        may_capture: Callable[[CodeType], bool],
        failed: Callable[[CodeType, BaseException], None],
    ) -> None:
        self._may_capture, self._failed = may_capture, failed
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
        code = frame.f_code
        if self._may_capture(code):
            self._thread.is_at_work = True
            try:
                with (
                    compile_lock,
                    torch._dynamo.config.patch(_SETTINGS),
                    _class_constants_guarded(),
                ):
                    return self._torchdynamo_orig_backend(frame, *others)
            except Exception as error:
                self._failed(code, getattr(error, "inner_exception", error))
            finally:
                self._thread.is_at_work = False
        return ConvertFrameReturn(apply_to_code=False)
