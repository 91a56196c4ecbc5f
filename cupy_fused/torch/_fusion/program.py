"""One trace of a forward, turned into a function that calls its chains."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from .chains import Chain, Norm
from .guard import Guard, Place
from .kinds import is_intercepted
from .matching import Match, Member, find_matches, label
from .purity import is_routine
from .tracing import Trace, Variable, trace

# The arguments, and the names of the last few. A type stands for a variable; the rest are fixed.
Pattern = tuple[tuple[Any, ...], tuple[str, ...]]


@dataclass(frozen=True)
class Summary:
    """Modules are named by their paths from the traced one."""

    refusal: str | None
    calls: tuple[tuple[tuple[str, bool], ...], ...] = ()
    """The label of each operation of each chain, and whether that is a path."""
    left: tuple[tuple[str, str, str], ...] = ()
    """A layer, an operation beside it, and why they are apart."""
    others: tuple[tuple[str, str | None], ...] = ()
    """The modules that are called outside chains, and why if they were not looked into."""


@dataclass(frozen=True)
class Program:
    """Holds no module, so copies of a model share it."""

    pattern: Pattern
    guard: Guard
    function: Callable[..., Any] | None
    """Of the guard's modules, the chains and the variables. None if forward must run as written."""
    chains: tuple[Chain, ...]
    summary: Summary


def compile_forward(root: nn.Module, pattern: Pattern) -> Program:
    kinds, names = pattern
    values = [Variable(kind) if isinstance(kind, type) else kind for kind in kinds]
    count = len(values) - len(names)
    traced = trace(root, tuple(values[:count]), dict(zip(names, values[count:], strict=True)))
    if traced.refusal is not None:
        # Running forward as written is always right. This guard only says when to try again.
        hooked = [path for path, module in traced.modules.items() if is_intercepted(module)]
        guard, _ = _guard(traced, _with_ancestors([*hooked, *traced.attributes]))
        return Program(pattern, guard, None, (), Summary(traced.refusal))

    matches = find_matches(traced)
    called = [str(node.target) for node in traced.graph.nodes if node.op == "call_module"]
    guard, indices = _guard(traced, _with_ancestors([*called, *traced.attributes]))
    chains = tuple(
        Chain(tuple(m.link for m in match.pre), tuple(m.link for m in match.post))
        for match in matches
    )
    function = _Writer(indices).function(traced.graph, matches)
    return Program(pattern, guard, function, chains, _summary(traced, matches))


def _with_ancestors(paths: list[str]) -> set[str]:
    parts = [path.split(".") for path in paths]
    return {".".join(names[:end]) for names in parts for end in range(len(names) + 1)}


def _guard(traced: Trace, paths: set[str]) -> tuple[Guard, dict[str, int]]:
    """Covers these paths and, if the trace succeeded, whatever is not inside a closed module."""
    places: list[Place] = []
    indices: dict[str, int] = {}
    firsts: dict[int, int] = {}

    def visit(module: Any, path: str, parent: int, hidden: bool) -> None:
        if hidden and path not in paths:
            return
        index = indices[path] = len(places)
        first = -1 if module is None else firsts.get(id(module), -1)
        firsts.setdefault(id(module), index)
        read = traced.attributes.get(path, {}).items()
        children = {} if module is None else module._modules
        places.append(
            Place(
                parent,
                path.rpartition(".")[2],
                type(module),
                module is not None and is_intercepted(module),
                tuple(children.keys()),  # A scripted module's table cannot be iterated.
                first,
                constants=tuple((name, value) for name, value in read if not is_routine(value)),
                objects=tuple((n, v) for n, v in read if is_routine(v) and v is not Tensor),
                tensors=tuple(name for name, value in read if value is Tensor),
            )
        )
        for name, child in children.items() if first < 0 else ():
            visit(child, f"{path}.{name}".lstrip("."), index, hidden or path in traced.closed)

    visit(traced.modules[""], "", -1, hidden=traced.refusal is not None)
    return Guard(tuple(places), traced.variables), indices


class _Writer:
    """Copies a graph, with each chain in the place of its last operation."""

    def __init__(self, indices: dict[str, int]) -> None:
        self.indices = indices
        self.graph = fx.Graph()
        self.modules = self.graph.placeholder("modules")
        self.chains = self.graph.placeholder("chains")
        self.copies: dict[fx.Node, fx.Node] = {}

    def function(self, graph: fx.Graph, matches: list[Match]) -> Callable[..., Any]:
        ends = {match.nodes[-1]: index for index, match in enumerate(matches)}
        members = {node for match in matches for node in match.nodes}
        for node in graph.nodes:
            if node in ends:
                self.copies[node] = self._chain(ends[node], matches[ends[node]])
            elif node not in members:
                self.copies[node] = self._copy(node)
        return fx.GraphModule(nn.Module(), self.graph).forward.__func__  # type: ignore[attr-defined]

    def _copy(self, node: fx.Node) -> fx.Node:
        if node.op == "get_attr":
            path, _, name = str(node.target).rpartition(".")
            return self.graph.call_function(getattr, (self._module(path), name))
        if node.op == "call_module":
            args = self._module(node.target), self._copied(node.args), self._copied(node.kwargs)
            return self.graph.call_function(_call, args)
        return self.graph.node_copy(node, self.copies.__getitem__)

    def _chain(self, index: int, match: Match) -> fx.Node:
        chain = self.graph.call_function(operator.getitem, (self.chains, index))
        before, after = tuple(map(self._operand, match.pre)), tuple(map(self._operand, match.post))
        layer = self._module(match.layer.target)
        return self.graph.call_method("run", (chain, self.copies[match.x], before, layer, after))

    def _operand(self, member: Member) -> Any:
        if isinstance(member.link, Norm):
            return self._module(member.node.target)
        return self._copied(member.operand)

    def _module(self, path: object) -> fx.Node:
        return self.graph.call_function(operator.getitem, (self.modules, self.indices[str(path)]))

    def _copied(self, argument: Any) -> Any:
        return fx.map_arg(argument, self.copies.__getitem__)


def _call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module(*args, **kwargs)


def _summary(traced: Trace, matches: list[Match]) -> Summary:
    members = {node for match in matches for node in match.nodes}
    others = [n for n in traced.graph.nodes if n.op == "call_module" and n not in members]
    left = {node: (label(m.layer), label(node), why) for m in matches for node, why in m.left}
    return Summary(
        None,
        tuple(tuple((label(n), n.op == "call_module") for n in match.nodes) for match in matches),
        tuple(left.values()),
        tuple({node.target: traced.closed.get(node.target) for node in others}.items()),
    )
