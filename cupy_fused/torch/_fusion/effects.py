"""What the nodes of a traced graph compute, and what they may write."""

import operator

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from .kinds import is_layer
from .tracing import Trace, augmented

_NEW_TENSORS = {
    *("add", "sub", "mul", "truediv", "div", "cat", "clone", "linear", "clamp", "hardtanh"),
    *("relu", "relu6", "leaky_relu", "gelu", "silu", "mish", "hardswish", "hardsigmoid"),
    *("sigmoid", "tanh"),
}
_VIEWS = {
    *("getitem", "view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "movedim", "narrow", "select", "chunk", "split", "unbind"),
    *("expand", "expand_as", "contiguous", "detach"),
}
# These write to an argument, and their names do not say so.
_HIDDEN_WRITERS = ("batch_norm", "instance_norm", "embedding", "setitem", "backward", "fused")


def operation(node: fx.Node) -> str:
    """The name of a known function or tensor method, ending in `_` if in place. Else empty."""
    if node.op == "call_method":
        name = str(node.target) if hasattr(Tensor, str(node.target)) else ""
    elif node.op != "call_function":
        return ""
    elif node.target is augmented:
        return f"{node.kwargs['operation']}_"
    else:
        name = getattr(node.target, "__name__", "")
        homes = (getattr(home, name, None) for home in (F, torch, operator))
        if node.target is not getattr and not any(node.target is found for found in homes):
            return ""
    return f"{name}_" if name and node.kwargs.get("inplace", False) is not False else name


def _shares_memory(node: fx.Node) -> bool:
    """With its first argument, at least for some shapes."""
    name = operation(node)
    return bool(node.args) and (name in _VIEWS or name.endswith("_"))


class Effects:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def module(self, node: fx.Node) -> nn.Module | None:
        """The module that a node calls, unless that is closed to us."""
        if node.op != "call_module" or node.target in self.trace.closed:
            return None
        return self.trace.modules[str(node.target)]

    def layer(self, node: fx.Node) -> nn.Module | None:
        module = self.module(node)
        plain_call = len(node.args) == 1 and isinstance(node.args[0], fx.Node) and not node.kwargs
        return module if module is not None and plain_call and is_layer(module) else None

    def is_private(self, value: object) -> bool:
        """A new tensor that only one operation sees, which may therefore overwrite it."""
        if not isinstance(value, fx.Node) or len(value.users) != 1:
            return False
        name = operation(value)
        if name.endswith("_"):
            return self.is_private(value.args[0])
        if name in _NEW_TENSORS:
            return "out" not in value.kwargs
        return self.layer(value) is not None or type(self.module(value)) is nn.Linear

    def is_overwritten(self, value: object, but_by: fx.Node) -> bool:
        """Directly, or through another view of its memory once `but_by` has read it."""
        if not isinstance(value, fx.Node):
            return False
        base = value
        while _shares_memory(base) and isinstance(base.args[0], fx.Node):
            base = base.args[0]
        aliases = [base]
        for alias in aliases:
            for user in alias.users:
                if user is but_by or user.args[:1] != (alias,):
                    continue
                writes = operation(user).endswith("_") or operation(user) == "setitem"
                if writes and (alias is value or user > but_by):
                    return True
                if _shares_memory(user):
                    aliases.append(user)
        return False

    def commutes(self, node: fx.Node, members: list[fx.Node]) -> bool:
        """Whether `members` may be computed after `node` instead of before."""
        moved = [module for member in members if (module := self.module(member)) is not None]
        if any(map(parametrize.is_parametrized, moved)):
            return node.op == "get_attr"  # A parametrization may draw random numbers.
        if node.op == "get_attr":
            return True
        if node.op == "call_module":
            module = self.module(node)
            if module is None or getattr(module, "max_norm", None) is not None:
                return False
            if getattr(module, "inplace", False):
                return self.is_private(node.args[0] if node.args else None)
            statistics = {id(buffer) for each in moved for buffer in each.buffers()}
            return not any(id(buffer) in statistics for buffer in module.buffers())
        name = operation(node)
        if not name or "out" in node.kwargs or any(word in name for word in _HIDDEN_WRITERS):
            return False
        return not name.endswith("_") or self.is_private(node.args[0] if node.args else None)

    def is_observed(self, node: fx.Node) -> bool:
        """Whether the graph itself reads a buffer that this module may update."""
        buffers = {id(buffer) for buffer in self.trace.modules[str(node.target)].buffers()}
        return any(
            id(getattr(self.trace.modules[path], name)) in buffers
            for path, attributes in self.trace.attributes.items()
            for name, value in attributes.items()
            if value is Tensor
        )
