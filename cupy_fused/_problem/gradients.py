"""A request for a call's gradients, and the rules that both implementations follow."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from . import conv
from .functions import leaky_relu, relu, where
from .kept import Kept
from .layout import Shape
from .operations import Convolution, Expression
from .problem import Problem
from .terms import Function
from .values import Argument, Node

# These take their slopes from their result, which is their last input.
_KNOWN = {
    relu: Function(
        "relu",
        expression=lambda x, result: relu(x),
        derivatives=(lambda g, x, result: where(result <= 0, 0, g),),
    ),
    leaky_relu: Function(
        "leaky_relu",
        expression=lambda x, slope, result: leaky_relu(x, slope),
        derivatives=(lambda g, x, slope, result: where(result > 0, g, g * slope),),
    ),
}

added_bias = Function("bias", expression=lambda x, bias: x, derivatives=(lambda g, x, bias: g,) * 2)
"""Of a bias that the value already has."""

receives = Function(
    "other gradient",
    expression=lambda x, term: x,
    derivatives=(lambda g, x, term: g + term,),
    mixes=True,
)
"""Marks a value that was also used elsewhere, and adds the gradient from there."""


class Errand(NamedTuple):
    """An argument is the result of another call's norm. Kernels take the sums that this needs of
    the argument's gradient, as they make that. NumPy has no use for them."""

    argument: int
    x: int
    """The slot of that norm's input."""
    table: int
    sums: int
    """Of an array of [the sums, and their products with the normalised value][set][channel]."""


@dataclass(frozen=True, slots=True)
class Gradients:
    forward: Problem
    """Its `out` holds the gradient of the result. No array is used twice."""
    targets: tuple[tuple[int, int], ...]
    """The slot of each argument that needs a gradient, and that of a dense array for it."""
    terms: Shape = ()
    """The slots of other gradients of `x`, which are added to it."""
    errands: tuple[Errand, ...] = ()

    @property
    def results(self) -> Shape:
        return *(target for _, target in self.targets), *(each.sums for each in self.errands)

    @property
    def real(self) -> str:
        return self.forward.real


def with_kept(problem: Problem, kept: Sequence[tuple[Kept, int]]) -> Problem:
    """For its gradients. Each comes with its slot."""
    for slot in (slot for each, slot in kept if each.is_result):
        problem = with_known_result(problem, slot)
    return replace(problem, kept=tuple(each for each in kept if not each[0].is_result))


def with_known_result(problem: Problem, slot: int) -> Problem:
    """Its last operation, a plain or leaky ReLU, takes its slope from the result in this slot."""
    op, inputs = problem.nodes[-1]
    assert isinstance(op, Function)
    last = Node(_KNOWN[op], (*inputs, Argument(slot, None)))
    return replace(problem, nodes=(*problem.nodes[:-1], last))


def check_differentiable(problem: Problem, wanted: Container[int]) -> None:
    dependents = problem.dependents(wanted)
    if any(not dependents.isdisjoint(node.inputs) for _, node in problem.nodes_of(Expression)):
        raise NotImplementedError(
            "Elementwise has no gradient, but its input or an operand requires one; "
            "write the step as a Python function, or call under torch.no_grad()"
        )
    for op, node in problem.nodes_of(Convolution):
        if node.inputs[0] in dependents:
            conv.check_phases(op.stride, "the gradient of a convolution's input")
