"""Steps that are fused into a kernel: pointwise graphs whose arrays are views."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from .._problem.terms import Graph
from .._problem.values import ENTRY, Argument, Node, Nodes, Number, Operation, Value, leaves
from .arguments import Arguments, Scalar, Struct
from .code import Code, Load
from .views import INNER, View, optional_arguments

# Longer chains take a pass of their own, which bounds code size and the 4 KB of kernel arguments.
MOST_FUSED_STEPS = 16


@dataclass(frozen=True)
class Step:
    nodes: Nodes
    results: tuple[Any, ...]
    """Only a step whose results are summed has more than one."""
    aside: bool = False
    """At the end of a convolution's `post`: it leads to what is measured, after the store."""

    @classmethod
    def of(cls, op: Operation, *operands: Any) -> "Step":
        return cls((Node(op, (ENTRY, *operands)),), (Value(1),))

    @cached_property
    def operands(self) -> list[View]:
        return self._leaves(View)

    @cached_property
    def numbers(self) -> list[Number]:
        return self._leaves(Number)

    @cached_property
    def instructions(self) -> int:
        return sum(op.instructions for op in self._operations)

    @cached_property
    def branches(self) -> int:
        return sum(op.branches for op in set(self._operations))

    @property
    def uses_entry(self) -> bool:
        return ENTRY in self._leaves(Value)

    @property
    def waits_for_patch(self) -> bool:
        """In `post`: whether it needs positions, or is too long to unroll over a tile's sums."""
        is_long = self.branches > 0 or len(self.nodes) > MOST_FUSED_STEPS
        return self.varies_along(INNER) or is_long or len(self.results) > 1

    def varies_along(self, axis: int) -> bool:
        return any(operand.strides[axis] for operand in self.operands)

    def with_operands(self, change: Callable[[View], Any]) -> "Step":
        return self.renamed({operand: change(operand) for operand in self.operands})

    def renamed(self, names: dict[Any, Any]) -> "Step":
        def each(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(names.get(one, one) for one in inputs)

        nodes = tuple(Node(op, each(inputs)) for op, inputs in self.nodes)
        return replace(self, nodes=nodes, results=each(self.results))

    @property
    def _operations(self) -> list[Any]:
        return [node.op for node in self.nodes]

    def _leaves(self, kind: type) -> list[Any]:
        return list(
            dict.fromkeys(
                [*leaves(self.nodes, kind), *(a for a in self.results if type(a) is kind)]
            )
        )


Chain = Sequence[Step]


def size_of(nodes: Nodes) -> int:
    """Of a section or a step, against MOST_FUSED_STEPS. Most have size 1."""
    arrays = len(leaves(nodes, View) or leaves(nodes, Argument)) if nodes[0].op.pointwise else 1
    return max(1, arrays + len(leaves(nodes, Number)) // 8 + len(nodes) // 8)


def length_of(chain: Chain) -> int:
    return sum(size_of(step.nodes) for step in chain if step.nodes)


def has_sums(chain: Chain) -> bool:
    """Whether it has terms to sum beside its result; see conv/patch.cuh."""
    return any(len(step.results) > 1 for step in chain)


def operands_of(chain: Chain) -> list[View]:
    return [operand for step in chain for operand in step.operands]


def chain_code(chain: Chain, axis: int = INNER, run: int = 1) -> Code:
    """For a kernel that takes its values in runs along `axis`. The operands must be folded."""
    whole = in_primitives(tuple(chain))
    names: dict[Any, Any] = {view: Argument(i, None) for i, view in enumerate(whole.operands)}
    names |= {number: Number(index) for index, number in enumerate(whole.numbers)}
    local = whole.renamed(names)
    loads = tuple(Load(view.tensor(axis, run), view.held_as) for view in whole.operands)
    written = tuple(node for step in chain for node in step.nodes)
    return Code(local.nodes, local.results, loads, len(whole.numbers), written)


def chain_arguments(chain: Chain) -> Arguments:
    """C has no empty arrays."""
    whole = in_primitives(tuple(chain))
    operands = [view.arguments() for view in whole.operands] or [optional_arguments(None)]
    numbers: list[Any] = [Scalar(number.slot) for number in whole.numbers] or [0.0]
    return Struct("Steps", operands=operands, numbers=numbers)


@lru_cache(maxsize=256)
def in_primitives(chain: tuple[Step, ...]) -> Step:
    """As one step, without whatever its results do not need."""
    graph = Graph(expands=True)
    results = [graph.entry]
    for step in chain:
        terms = graph.include(step.nodes, results[0])
        results = [graph.term(terms.get(each, each)) for each in step.results]
    return Step(*graph.needed_for(results))
