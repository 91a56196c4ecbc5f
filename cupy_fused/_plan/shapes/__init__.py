"""The passes of steps that change the shape or look along axes."""

from typing import Any

from ..._problem.operations import NormAlong, Pool, Reduction, SoftmaxAlong, Upsampling
from ..._problem.values import Operation
from ..builder import Builder
from . import lines, windows
from .kernels import FAMILIES
from .lines import reduction
from .passes import Pass

__all__ = ["FAMILIES", "Pass", "add_pass", "reduction"]


def add_pass(builder: Builder, op: Operation, inputs: tuple[Any, ...], work: Pass) -> None:
    match op:
        case Pool():
            windows.pool(builder, op, work)
        case Upsampling():
            windows.upsample(builder, op, work)
        case Reduction():
            reduction(builder, op, work, work.x.shape)
        case SoftmaxAlong():
            lines.softmax(builder, op.axes, work)
        case _:
            assert isinstance(op, NormAlong)
            lines.normalize(builder, op, inputs[1].slot, work)
