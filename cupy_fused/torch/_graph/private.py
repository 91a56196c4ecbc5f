"""The private names of Dynamo, Inductor and the dispatcher that the rewriter uses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch._dynamo
from torch import fx, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.comptime import comptime
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "comptime"]

# This skips the dispatcher, and takes less than half as long as `torch.empty_strided`.
empty_on_card = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
current_device = torch._C._cuda_getDevice if torch.backends.cuda.is_built() else int
is_capturing = torch._C._cuda_isCurrentStreamCapturing
add_to_each = torch._foreach_add_


def copies_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """In one launch."""
    return list(torch._foreach_mul(tensors, 1)) if tensors else []


def stop_allocating(pool: Any) -> None:
    torch._C._cuda_endAllocateToPool(current_device(), pool)


# Operators and fake tensors


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def only_logs(target: Any) -> bool:
    return target is torch._C._log_api_usage_once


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


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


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


def captured_module() -> nn.Module | None:
    """The frame's `self`, or else its first module."""
    named = InstructionTranslator.current_tx().f_locals
    given = named.get("self"), *named.values()
    return next((each for each in given if isinstance(each, nn.Module)), None)


def is_whole_forward(captured: fx.GraphModule) -> bool:
    """Whether this graph is all of a fused module's forward. See `capturing_forward`."""
    reason: Any = captured.compile_subgraph_reason
    return (
        InstructionTranslator.current_tx().f_code.co_name.startswith("forward#")
        and not reason.graph_break
    )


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
