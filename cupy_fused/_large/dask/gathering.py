"""Tasks that make what each piece reads of an array, halo included, out of its chunks.

Parts are cut in tasks of their own, so that only halos travel between workers.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np
from dask.array.chunk import getitem
from dask.task_spec import DataNode, Task, TaskRef

from ..._problem.layout import Shape
from ..._problem.spans import Run
from ..pieces import Source, Stage
from .layers import Grid, Input, Layers


class Gathered(NamedTuple):
    inputs: dict[Shape, Input]
    """By a piece's index along `axes`."""
    axes: Shape
    """Those of the stage along which pieces read different things."""

    def input_of(self, piece: Shape) -> Input:
        return self.inputs[tuple(piece[axis] for axis in self.axes)]


class _Cut(NamedTuple):
    """Along one axis: elements of one chunk."""

    chunk: int
    run: Run


def gather(layers: Layers, token: str, stage: Stage, source: Source, array: Any) -> Gathered:
    """`array` is a Grid, or an array in memory. Pieces that read the same share their tasks."""
    in_graph = isinstance(array, Grid)
    chunks = array.chunks if in_graph else [(size,) for size in array.shape]
    axes: dict[int, int] = {}
    reads = []
    for own, (axis, sizes) in enumerate(zip(source.axes, chunks, strict=True)):
        if stage.cuts(axis, sum(sizes)):
            axes[axis] = own
            reads.append(_cuts(sizes, [source.runs(span) for span in stage.spans[axis]]))
        else:
            reads.append(_cuts(sizes, [[Run(0, sum(sizes))]]))

    parts: dict[tuple[_Cut, ...], Input] = {}
    part_name, joined_name = f"fused_part-{token}", f"fused_joined-{token}"

    def part(cuts: tuple[_Cut, ...]) -> Input:
        key = part_name, len(parts)
        index = tuple(cut.run.as_slice for cut in cuts)
        whole = all(run == (0, n[i], 1) for (i, run), n in zip(cuts, chunks, strict=True))
        if not in_graph:
            # Made by no task, which the scheduler might leave for last while chunks pile up.
            return TaskRef(layers.add(DataNode(key, array if whole else array[index])))
        place = tuple(cut.chunk for cut in cuts)
        taken = TaskRef((array.name, *place))
        if not whole:
            taken = TaskRef(layers.add(Task(key, getitem, taken, index)))
        return array.guard(place, taken) if array.guard else taken

    gathered = Gathered({}, tuple(axes))
    for place in np.ndindex(*map(len, reads)):
        read = [of_axis[index] for of_axis, index in zip(reads, place, strict=True)]
        parts.update((cuts, part(cuts)) for cuts in product(*read) if cuts not in parts)
        inputs = [parts[cuts] for cuts in product(*read)]
        if len(inputs) > 1:
            lengths = [tuple(cut.run.length for cut in cuts) for cuts in read]
            inputs = [TaskRef(layers.add(Task((joined_name, *place), _joined, lengths, *inputs)))]
        gathered.inputs[tuple(place[own] for own in axes.values())] = inputs[0]
    return gathered


def _cuts(sizes: Shape, reads: Sequence[Sequence[Run]]) -> list[list[_Cut]]:
    """For each read of an axis with chunks of these sizes."""
    starts = list(accumulate(sizes, initial=0))
    found = [[cut for run in runs for cut in _split(run, starts)] for runs in reads]
    # A chunk that is empty, or that a stride steps over, still has to pass its check.
    readers = {cut.chunk: cuts for cuts in found for cut in cuts}
    reader = found[0]
    for chunk in range(len(sizes)):
        reader = readers.get(chunk, reader)
        if chunk not in readers:
            reader.append(_Cut(chunk, Run(0, 0)))
    return found


def _split(run: Run, starts: Sequence[int]) -> Iterator[_Cut]:
    at, left, step = run
    while left:
        chunk = bisect_right(starts, at) - 1
        first = at - starts[chunk]
        length = min(left, starts[chunk + 1] - at if step > 0 else first + 1)
        yield _Cut(chunk, Run(first, length, step))
        at, left = at + step * length, left - length


def _joined(lengths: Sequence[Shape], *parts: Any) -> Any:
    """A table has one more axis than `lengths`."""
    shape = *map(sum, lengths), *parts[0].shape[len(lengths) :]
    whole = np.empty_like(parts[0], order="C", shape=shape)
    sides = (
        [slice(stop - length, stop) for length, stop in zip(each, accumulate(each), strict=True)]
        for each in lengths
    )
    for box, part in zip(product(*sides), parts, strict=True):
        whole[box] = part
    return whole
