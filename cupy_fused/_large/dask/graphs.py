"""Builds the graph of a call: one task for each piece of each stage."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.task_spec import Task, TaskRef

from ... import _runtime
from ..._problem.layout import Shape
from ..._problem.problem import Problem
from ..._runtime import Array, Prepared, view_of
from ..._runtime.libraries import numpy_type
from .. import streaming
from ..pieces import TABLE_ARRAYS, Source, Stage, compute_piece, measure_piece, stages_of
from .gathering import Gathered, gather
from .layers import Grid, Input, Key, Layers
from .readings import Given, Readings
from .rereading import GATE
from .tables import table_of

Fields = Sequence[int | None]
"""For each source of a stage: which of a table's arrays it is, or None for an argument."""


def graph_of(
    problem: Problem, scalars: Sequence[float], arguments: Sequence[Given], rank: int
) -> da.Array:
    """`arguments` are those in the problem's slots, and `rank` is the result's."""
    x = arguments[0].array
    unbatched = len(problem.shape) - x.ndim
    edges = [()] * unbatched + [_edges(sizes) for sizes in x.chunks]
    *measuring, last = stages_of(problem, [each.array.shape for each in arguments], edges)

    token = tokenize(repr(problem), scalars, [each.token for each in arguments])
    builder = _Builder(token, scalars, arguments)
    for stage in measuring:
        builder.measure(stage)
    result = builder.compute(last, len(last.axes) - rank)
    meta = meta_from_array(x, ndim=rank, dtype=numpy_type(last.dtype))
    return builder.layers.as_array(result, meta)


class _Builder:
    def __init__(self, token: str, scalars: Sequence[float], arguments: Sequence[Given]) -> None:
        self.layers = Layers()
        self._token, self._scalars, self._arguments = token, scalars, arguments
        self._tables: list[Grid] = []
        self._readings: dict[str, Readings] = {}
        for each in arguments:
            if isinstance(each.array, da.Array) and each.token not in self._readings:
                self._readings[each.token] = Readings(self.layers, each, self._named(each.token))

    def measure(self, stage: Stage) -> None:
        assert stage.measurement is not None
        measured = self._pieces(stage, "fused_moments", _measure, 0)
        eps = self._scalars[stage.measurement.given.eps.slot]
        self._tables.append(table_of(self.layers, self._named(), measured, stage.measurement, eps))

    def compute(self, stage: Stage, unbatched: int) -> Grid:
        return self._pieces(stage, "fused", partial(_compute, unbatched), unbatched)

    def _named(self, *what: object) -> str:
        """A token for something of the stage at hand."""
        return tokenize(self._token, len(self._tables), *what)

    def _pieces(
        self, stage: Stage, kind: str, function: Callable[..., Any], unbatched: int
    ) -> Grid:
        axes, chunks = stage.axes[unbatched:], stage.chunks()
        grid = Grid(f"{kind}-{self._named()}", [chunks[axis] for axis in axes])
        sources = self._sources(stage)
        fields = [self._in_table(source)[1] for source in stage.sources]
        for piece in np.ndindex(*map(len, stage.spans)):
            key = grid.name, *(piece[axis] for axis in axes)
            blocks = (each.input_of(piece) for each in sources)
            self.layers.add(Task(key, function, stage.only(piece), self._scalars, fields, *blocks))
        return grid

    def _in_table(self, source: Source) -> tuple[int, int | None]:
        """The slot of the table's first array and the source's place after it, if it is in one."""
        if source.slot < len(self._arguments):
            return source.slot, None
        field = (source.slot - len(self._arguments)) % TABLE_ARRAYS
        return source.slot - field, field

    def _sources(self, stage: Stage) -> list[Gathered]:
        """After a norm, chunks wait for all that is not in chunks, or they would pile up."""
        wanted = [source._replace(slot=self._in_table(source)[0]) for source in stage.sources]
        gate = (f"{GATE}-{self._named()}", 0) if self._tables else None
        gathered: dict[Source, Gathered] = {}
        awaited: list[Input] = []
        for source in dict.fromkeys(wanted):
            array, waits = self._array(source, gate)
            gathered[source] = gather(self.layers, self._named(*source), stage, source, array)
            if not waits:
                awaited += gathered[source].inputs.values()
        if gate:
            self._add_gate(gate, awaited)
        return [gathered[source] for source in wanted]

    def _array(self, source: Source, gate: Key | None) -> tuple[Any, bool]:
        """What `gather` takes, and whether it is of the kind that waits for gates."""
        if source.slot >= len(self._arguments):
            return self._tables[(source.slot - len(self._arguments)) // TABLE_ARRAYS], False
        _, array, token = self._arguments[source.slot]
        if not isinstance(array, da.Array):
            return array, False
        waits = None not in source.axes and prod(array.numblocks) > 1
        return self._readings[token].read(gate if waits else None), waits

    def _add_gate(self, gate: Key, awaited: Sequence[Input]) -> None:
        """One task, since the distributed scheduler only paces tasks that depend on very few."""
        name = f"fused_ready-{self._named()}"
        # Each value is dropped where it is, so that none travels to the gate.
        ready = [
            self.layers.add(Task((name, index), _nothing, each))
            for index, each in enumerate(awaited)
        ]
        # Dask starts with a task's largest input. Starting with the checksums, it would read all
        # chunks of one argument before any of the next. So the rest has to be one input.
        inputs = [self.layers.reduce((f"fused_all_ready-{self._named()}", 0), _nothing, ready)]
        inputs += (each.checksums for each in self._readings.values() if each.checksums)
        self.layers.add(Task(gate, _nothing, *map(TaskRef, inputs)))


def _edges(sizes: Shape) -> Shape:
    return tuple(accumulate(filter(None, sizes)))[:-1]


def _nothing(*_: object) -> None:
    return None


def _measure(stage: Stage, scalars: Sequence[float], fields: Fields, *blocks: Any) -> np.ndarray:
    return measure_piece(stage, scalars, (0,) * len(stage.spans), _views(fields, blocks))


def _compute(
    unbatched: int, stage: Stage, scalars: Sequence[float], fields: Fields, *blocks: Any
) -> Any:
    piece, arrays = (0,) * len(stage.spans), _views(fields, blocks)
    result = compute_piece(stage, scalars, piece, arrays, runner=_in_pieces)
    return result[0] if unbatched else result


def _in_pieces(prepared: Prepared, given: _runtime.Given) -> Any:
    """A large chunk is cut as any host array is. Progress is Dask's to show."""
    return streaming.compute(prepared, given, shows_progress=False)


def _views(fields: Fields, blocks: Sequence[Any]) -> list[Array]:
    return [
        view_of("a chunk", block if field is None else block[..., field])
        for field, block in zip(fields, blocks, strict=True)
    ]
