"""Without a GPU, the way back goes piece by piece too. Each adds its share to the gradients."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from ..._large.pieces import Reads, Stage
from ..._large.streaming import cuts
from ..._large.streaming.local import gathered
from ..._large.streaming.roles import with_larger_value
from ..._large.streaming.sweeps import placed_runs
from ..._problem.problem import Problem
from ..._runtime import Array

Backward = Callable[[Problem, Sequence[Tensor], Tensor, Sequence[int]], dict[int, Tensor]]
"""From a problem, its arrays, its result's gradient and some slots, to the gradients of those."""


def in_pieces(
    backward: Backward, whole: Problem, given: list[Array], upstream: Tensor, wanted: Sequence[int]
) -> dict[int, Tensor] | None:
    """None if the problem is not cut."""
    problem, arrays = with_larger_value(whole, given)
    stages = cuts.cut_stages(problem, arrays, with_numpy=True)
    if not stages:
        return None
    (stage,), slots, backwards = stages, list(range(len(given))), []
    if problem is not whole:  # Its value is a view of the weights, which may be reversed.
        slots.insert(0, whole.nodes[0].inputs[-1].slot)
        steps = zip(arrays[0].strides, given[slots[0]].strides, strict=True)
        backwards = [axis for axis, (own, other) in enumerate(steps) if own != other]
    asked = [i for i, source in enumerate(stage.sources) if slots[source.slot] in wanted]
    totals = {slot: _zeros(given[slot], problem) for slot in wanted if slot in slots}
    for piece in np.ndindex(*map(len, stage.spans)):
        reads = [stage.reads(each, arrays[each.slot].shape, piece) for each in stage.sources]
        parts = [
            _tensor(gathered(arrays[s.slot], r)) for s, r in zip(stage.sources, reads, strict=True)
        ]
        found = backward(stage.problem(piece), parts, _part_of(upstream, stage, piece), asked)
        for index, share in found.items():
            if index in asked:
                total = totals[slots[stage.sources[index].slot]]
                share = (share if total.is_complex() else share.real).reshape(parts[index].shape)
                _add(total, share, reads[index], [] if index else backwards)
    return totals


def _zeros(array: Array, problem: Problem) -> Tensor:
    """What many pieces add to is wider than the array."""
    source, size = array.source, prod(array.shape)
    is_small, is_broadcast = size <= cuts.NUMPY_PIECE_ELEMENTS, array.shape not in problem.shapes
    least = torch.float64 if is_small else torch.float32 if is_broadcast else source.dtype
    return torch.zeros_like(source, dtype=torch.promote_types(source.dtype, least))


def _tensor(array: Array) -> Tensor:
    values = array.as_numpy()
    tensor = torch.from_numpy(values.astype(values.dtype.newbyteorder("="), "C"))
    return tensor.view(torch.bfloat16) if array.dtype == "bfloat16" else tensor


def _part_of(upstream: Tensor, stage: Stage, piece: Sequence[int]) -> Tensor:
    return upstream[tuple(span.result.as_slice for span in stage.spans_of(piece))]


def _add(total: Tensor, share: Tensor, reads: Reads, backwards: list[int]) -> None:
    """The reads count from the end on the axes that run `backwards`."""
    for corner, runs in placed_runs(reads):
        part, target = share, total
        for axis, (at, (first, length, _)) in enumerate(zip(corner, runs, strict=True)):
            first = total.shape[axis] - first - length if axis in backwards else first
            part, target = part.narrow(axis, at, length), target.narrow(axis, first, length)
        target.add_(part.flip(backwards) if backwards else part)
