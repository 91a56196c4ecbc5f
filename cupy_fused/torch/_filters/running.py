"""Runs parts of a checked call on tensors, unseen by autograd and tracers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _runtime
from ..._call import entry
from ..._call.signature import Signature
from ..._large import streaming
from ..._problem.filters import Filter
from ..._problem.gradients import Gradients
from ..._problem.layout import COMPLEX_TYPES
from ..._problem.problem import Problem
from ..._problem.values import ENTRY, Argument, Node, Nodes, Number
from ..._runtime.placement import device_for_host_arrays

Fill = tuple[Number | float, Number | float]
"""The real and the imaginary part of what stands outside."""

NO_FILL: Fill = 0.0, 0.0


class Runner(NamedTuple):
    """Its results have the type of the call's arithmetic, or are pairs of that."""

    scalars: tuple[float, ...]
    wide: bool
    device: torch.device

    def type_name(self, is_complex: bool) -> str:
        return (COMPLEX_TYPES if is_complex else ("float32", "float64"))[self.wide]

    def dtype(self, is_complex: bool) -> torch.dtype:
        return getattr(torch, self.type_name(is_complex))

    def filter(
        self, op: Filter, value: Tensor, weights: Tensor | None = None, fill: Fill = NO_FILL
    ) -> Tensor:
        arrays = [value] if weights is None else [value, weights]
        node = Node(op, (ENTRY, *fill, None if weights is None else Argument(1, None)))
        return self.compute((node,), arrays, any(each.is_complex() for each in arrays))

    def compute(self, nodes: Nodes, arrays: Sequence[Any], is_complex: bool) -> Tensor:
        shape, dtype = tuple(arrays[0].shape), self.type_name(is_complex)
        problem = Problem(shape, nodes, dtype, len(arrays), self.wide)
        result = torch.empty(problem.result_shape, dtype=self.dtype(is_complex), device=self.device)
        self.run(problem, [*arrays, result])
        return result

    def run(self, task: Problem | Gradients, arrays: Sequence[Any]) -> None:
        """There is an array for each slot, those of the results included."""
        signature = Signature(arrays, every_use=True)
        known = entry.known_as(signature, (task, self.scalars))
        if not known:
            slots, written = range(len(arrays)), {*task.results}
            forms = [*map(signature.array, slots)]
            read = {*slots} - written
            known.append(_runtime.Prepared(task, self.scalars, slots, forms, read, written, None))
        in_pieces = known[0].device is None and device_for_host_arrays() is None
        (streaming if in_pieces and type(task) is Problem else _runtime).compute(
            known[0], signature
        )
