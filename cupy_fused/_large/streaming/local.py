"""Computes the pieces with NumPy, one after the other, so that its temporaries stay small."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..._problem.layout import Shape
from ..._runtime import Array, view_of
from ..._runtime.transfer import Part
from ..pieces import Reads, Stage, compute_piece
from .destination import Destination
from .sweeps import Sweeps, parts_of


class Local(Sweeps):
    def _pieces(self, stage: Stage) -> Iterator[tuple[Shape, list[Array]]]:
        wholes = [(source, self._arrays[source.slot]) for source in stage.sources]
        for piece in np.ndindex(*map(len, stage.spans)):
            yield piece, [gathered(a, stage.reads(source, a.shape, piece)) for source, a in wholes]

    def _write(self, stage: Stage, destination: Destination) -> None:
        for piece, arrays in self._pieces(stage):
            parts = destination.parts(piece)
            result = parts[0].values
            if len(parts) > 1:
                shape = [span.result.length for span in stage.spans_of(piece)]
                result = np.empty_like(result, shape=shape)
            compute_piece(stage, self._scalars, piece, arrays, _like(destination.out, result))
            if len(parts) > 1:
                for part in parts:
                    part.values[...] = _place_of(part, result)
            destination.release(piece)
            self._advance()


def gathered(array: Array, reads: Reads) -> Array:
    """A view, unless the runs lie apart."""
    parts = list(parts_of(array, reads))
    values = parts[0].values
    if len(parts) > 1:
        values = np.empty_like(values, shape=[sum(run.length for run in runs) for runs in reads])
        for part in parts:
            _place_of(part, values)[...] = part.values
    return _like(array, values)


def _place_of(part: Part, piece: np.ndarray) -> np.ndarray:
    sides = zip(part.corner, part.values.shape, strict=True)
    return piece[tuple(slice(first, first + length) for first, length in sides)]


def _like(array: Array, values: np.ndarray) -> Array:
    """NumPy holds bfloat16 as uint16."""
    return replace(view_of("a piece", values), dtype=array.dtype)
