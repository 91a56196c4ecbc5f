"""The gradients of steps that change the shape or look along axes."""

from typing import Any

from ..._problem.functions import divide, equal, exp, multiply, subtract
from ..._problem.operations import (
    AveragePooling,
    NormAlong,
    NormInputs,
    Pool,
    Reduction,
    SoftmaxAlong,
    Upsampling,
)
from ..._problem.operations.norms import RowNorm
from ..._problem.values import ENTRY, Node, Operation, Value
from ..builder import Builder
from ..chains import Step, operands_of
from ..norm import two_pass
from ..shapes import Pass, lines, windows
from ..shapes.passes import dense_like
from ..slots import Slots
from ..views import View
from .tape import Tape


def is_linear(op: Operation) -> bool:
    """Then its gradient needs nothing of the value."""
    if isinstance(op, Reduction):
        return op.kind in ("sum", "mean")
    return isinstance(op, AveragePooling | Upsampling)


def go_back(builder: Builder, node: Node, x: View, upstream: View, target: View) -> None:
    """Writes the gradient of `x` to `target`."""
    match op := node.op:
        case Pool():
            windows.pool_gradient(builder, op, x, upstream, target)
        case Upsampling():
            windows.upsampling_gradient(builder, op, upstream, target)
        case Reduction():
            _reduction(builder, op, x, lines.with_all_axes(op, target.shape, upstream), target)
        case SoftmaxAlong():
            result = dense_like(builder, x, x.shape, builder.real_type)
            lines.softmax(builder, op.axes, Pass(x, result))
            mean = lines.reduced(builder, "sum", op.axes, result, Step.of(multiply, upstream))
            chain = Step.of(subtract, mean), Step.of(multiply, result)
            two_pass.apply(builder, upstream, chain, target)
        case _:
            assert isinstance(op, NormAlong)
            _norm(builder, op, node.inputs[1], Pass(x, target, post=[Step.of(multiply, upstream)]))


def _reduction(builder: Builder, op: Reduction, x: View, upstream: View, target: View) -> None:
    shape, axes = target.shape, op.axes
    if op.kind == "sum":
        two_pass.apply(builder, upstream.broadcast(shape, 0), (), target)
        return
    if op.kind == "logsumexp":
        result = lines.reduced(builder, op.kind, axes, x)
        weights = Step.of(subtract, result), Step.of(exp)
        two_pass.apply(
            builder, x, [*weights, Step.of(multiply, upstream.broadcast(shape, 0))], target
        )
        return
    shares = lines.room_for_totals(builder, axes, target)
    if op.kind == "mean":  # As a step, the length would be compiled in.
        lines.reduce(builder, "sum", axes, Pass(upstream, shares), op.length(shape))
        two_pass.apply(builder, shares.broadcast(shape, 0), (), target)
        return
    wins = Step.of(equal, lines.reduced(builder, op.kind, axes, x))
    shared = Step((Node(divide, (upstream, ENTRY)),), (Value(1),))
    lines.reduce(builder, "sum", axes, Pass(x, shares, [wins], [shared]))
    two_pass.apply(builder, x, [wins, Step.of(multiply, shares.broadcast(shape, 0))], target)


def _norm(builder: Builder, op: NormAlong, eps: Any, given: Pass) -> None:
    """The result's gradient is the operand of `post`, and so is folded with the others."""
    with lines.as_lines(builder, op.axes, given) as work:
        tape = Tape(builder, Slots([]), {}, work.x, {})
        norm = Node(RowNorm(1, op.centred), NormInputs(ENTRY, None, None, eps))
        tape.record((norm,), passes=True, ends=True)
        tape.go_back(operands_of(work.post)[0], work.out)
