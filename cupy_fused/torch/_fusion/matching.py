"""Finds, around each convolution and norm of a graph, the operations that can be its steps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx, nn

from ...steps import Clamp, LeakyReLU, Step
from .._layers import CHANNEL_NORMS, INSTANCE_NORMS
from .chains import Activation, Arithmetic, Link, Norm, Written
from .effects import Effects, operation
from .tracing import Trace


def _clamp(min: float | None = None, max: float | None = None) -> Step:
    if min is not None and max is not None and min > max:
        raise ValueError("the bounds cross")
    return Clamp(min, max)


def _gelu(approximate: str = "none") -> Step:
    return {"none": "gelu", "tanh": "gelu_tanh"}[approximate]


def _leaky_relu(negative_slope: float = 0.01) -> Step:
    return LeakyReLU(negative_slope)


def _hardtanh(min_val: float = -1.0, max_val: float = 1.0) -> Step:
    return _clamp(min_val, max_val)


def _named(name: str) -> Callable[[], Step]:
    return lambda: name


# Each takes the arguments of PyTorch's function after the tensor, but for `inplace`.
_ACTIVATIONS: dict[str, Callable[..., Step]] = {
    **{
        name: _named(name)
        for name in ("relu", "silu", "mish", "hardswish", "hardsigmoid", "sigmoid", "tanh")
    },
    "gelu": _gelu,
    "leaky_relu": _leaky_relu,
    "relu6": lambda: Clamp(0, 6),
    "hardtanh": _hardtanh,
    "clamp": _clamp,
}
_DROPOUTS = {"dropout", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
_POOLS = ("mean", "sum", "amax", "adaptive_avg_pool", "adaptive_max_pool")
_POOL_MODULES = ("AdaptiveAvgPool", "AdaptiveMaxPool")


class Member(NamedTuple):
    node: fx.Node
    link: Link
    operand: Any
    """Of an add or multiply."""


@dataclass
class Match:
    layer: fx.Node
    x: fx.Node
    pre: list[Member] = field(default_factory=list)
    post: list[Member] = field(default_factory=list)
    left: list[tuple[fx.Node, str]] = field(default_factory=list)
    """Neighbours that are steps, and why they could not join."""

    @property
    def nodes(self) -> list[fx.Node]:
        return [*(m.node for m in self.pre), self.layer, *(m.node for m in self.post)]


def find_matches(trace: Trace) -> list[Match]:
    _remove_idle_dropout(trace.graph)
    return _Matcher(trace).matches()


def _remove_idle_dropout(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        idle = node.kwargs.get("training") is False or node.kwargs.get("p") == 0
        if idle and operation(node).rstrip("_") in _DROPOUTS:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


class _Matcher:
    def __init__(self, trace: Trace) -> None:
        self.effects = Effects(trace)
        self.nodes: list[fx.Node] = list(trace.graph.nodes)
        self.order = {node: index for index, node in enumerate(self.nodes)}
        self.taken: set[fx.Node] = set()
        self.pooled: set[fx.Node] = set()
        for node in self.nodes:
            if self._is_pooled(node):
                self.pooled.add(node)

    def matches(self) -> list[Match]:
        """A step is cheaper after a layer than before, and a channel norm is best a step itself."""
        layers = [node for node in self.nodes if self.effects.layer(node) is not None]
        norms = [node for node in layers if isinstance(self.effects.layer(node), CHANNEL_NORMS)]
        found = []
        for group in ([node for node in layers if node not in norms], norms):
            started = [self._extend_after(node) for node in group if node not in self.taken]
            found += [self._extend_before(match) for match in started]
        for match in found:
            match.left = [(node, why) for node, why in match.left if node not in self.taken]
        return sorted(found, key=lambda match: self.order[match.layer])

    def _extend_after(self, layer: fx.Node) -> Match:
        match = Match(layer, layer.all_input_nodes[0])
        self.taken.add(layer)
        while True:
            value = match.nodes[-1]
            members = [m for user in value.users if (m := self._member(user, value))]
            if len(value.users) > 1:
                match.left += [(m.node, "its input is also used elsewhere") for m in members]
            if len(value.users) > 1 or not members:
                return match
            member = members[0]
            why = self._obstacle([*match.nodes, member.node], member)
            if value in self.pooled and member.node not in self.pooled:
                why = "its other operand is larger"
            if why:
                match.left.append((member.node, why))
                return match
            match.post.append(member)
            self.taken.add(member.node)

    def _extend_before(self, match: Match) -> Match:
        while True:
            node = match.x
            inputs = sorted(node.all_input_nodes, key=lambda value: value in self.pooled)
            options = [(value, m) for value in inputs if (m := self._member(node, value))]
            if not options:
                return match
            value, member = options[0]
            why = self._obstacle([node, *match.nodes], member)
            if len(node.users) > 1:
                why = "its result is also used elsewhere"
            elif operation(node).endswith("_") and not self.effects.is_private(value):
                why = "it overwrites a tensor that may be used elsewhere"
            elif self.effects.is_overwritten(value, node):
                why = "its input is overwritten elsewhere"
            if why:
                match.left.append((node, why))
                return match
            match.pre.insert(0, member)
            match.x = value
            self.taken.add(node)

    def _member(self, node: fx.Node, value: fx.Node) -> Member | None:
        """`node` as a step that is applied to `value`."""
        if node in self.taken:
            return None
        layer = self.effects.layer(node)
        if layer is not None:
            tracks = isinstance(layer, INSTANCE_NORMS) and layer.running_mean is not None
            is_step = isinstance(layer, CHANNEL_NORMS) and not tracks
            return Member(node, Norm(), None) if is_step else None

        name = operation(node)
        base, kwargs = name.removesuffix("_"), dict(node.kwargs)
        if base in ("add", "mul") and len(node.args) == 2 and set(kwargs) <= {"operation"}:
            reflected = node.args[0] is not value
            operand = node.args[0 if reflected else 1]
            if operand is value or not isinstance(operand, fx.Node | int | float):
                return None
            written = Written(node.target, (), kwargs)
            return Member(
                node, Arithmetic(base == "add", written, reflected, name != base), operand
            )
        if base in _ACTIVATIONS and node.args[:1] == (value,) and len(node.all_input_nodes) == 1:
            settings = {key: given for key, given in kwargs.items() if key != "inplace"}
            try:
                step = _ACTIVATIONS[base](*node.args[1:], **settings)
            except (TypeError, ValueError, KeyError):
                return None
            return Member(node, Activation(step, Written(node.target, node.args[1:], kwargs)), None)
        return None

    def _obstacle(self, nodes: list[fx.Node], new: Member) -> str | None:
        """Why `nodes` cannot be computed together, where the last of them is."""
        if isinstance(new.link, Arithmetic):
            if new.link.in_place and new.link.reflected:
                return "it overwrites its other operand"
            # Our backward may need an operand that PyTorch's would not have kept.
            if self.effects.is_overwritten(new.operand, new.node):
                return "its other operand is overwritten elsewhere"
        if any(node.op == "call_module" and self.effects.is_observed(node) for node in nodes):
            return "forward also uses the running statistics"
        if isinstance(new.link, Norm) and [n.target for n in nodes].count(new.node.target) > 1:
            return "the call already has this norm"
        for node in self.nodes[self.order[nodes[0]] : self.order[nodes[-1]]]:
            earlier = [member for member in nodes if self.order[member] < self.order[node]]
            if node not in nodes and not self.effects.commutes(node, earlier):
                return f"{label(node)} runs in between, and the order may matter"
        return None

    def _is_pooled(self, node: fx.Node) -> bool:
        """A guess at which values are small, such as the gate of a squeeze-excitation block."""
        module: nn.Module | None = self.effects.module(node)
        if operation(node).startswith(_POOLS) or type(module).__name__.startswith(_POOL_MODULES):
            return True
        inputs = node.all_input_nodes
        if operation(node).rstrip("_") not in ("add", "mul", "sub", "cat"):
            inputs = inputs[:1]
        return bool(inputs) and all(value in self.pooled for value in inputs)


def label(node: fx.Node) -> str:
    if node.op == "call_module":
        return str(node.target)
    return operation(node).rstrip("_") or getattr(node.target, "__name__", str(node.target))
