"""The gradients of a chain of steps, by the chain rule, as further steps."""

from typing import Any

from ..._problem.terms import Graph, Term, backpropagate
from ..._problem.values import ENTRY, Node, Number, Value
from ..chains import Chain, Step


class Derivation:
    """Point `p` is the input of step `p`. `upstream` holds the gradient at the last point."""

    def __init__(self, chain: Chain, upstream: Any) -> None:
        # The chain's own nodes, one after another. Each step's result stays a value of its own.
        nodes: list[Node] = []
        self._points = [ENTRY]
        for step in chain:
            names = {Value(i): Value(len(nodes) + i) for i in range(len(step.nodes) + 1)}
            nodes += step.renamed(names).nodes
            self._points.append(Value(len(nodes)))
        self._graph = graph = Graph()
        self._values = graph.include(nodes, graph.entry)
        self._gradients = backpropagate(nodes, self._values, graph.term(upstream), _may_be_wanted)

    def value(self, point: int) -> Term:
        return self._values[self._points[point]]

    def term(self, operand: Any) -> Term:
        return self._graph.term(operand)

    def gradient(self, point: int) -> Any:
        return self._gradients.get(self._points[point], 0.0)

    def gradient_of(self, operand: Any) -> Any:
        """Each element's share, which is still to be summed."""
        return self._gradients.get(operand, 0.0)

    def step(self, *results: Any) -> Step:
        """From the value at point 0 to these."""
        return Step(*self._graph.needed_for(results))


def _may_be_wanted(input: Any) -> bool:
    return not isinstance(input, Number | float)
