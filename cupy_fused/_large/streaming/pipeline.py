"""Keeps the pieces moving: while one is computed, the next goes up and earlier ones come down.

The calling thread launches every kernel, on its current stream. The threads of the bus only copy.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._problem.layout import Shape
from ..._runtime import Array
from ..._runtime.bus import Band, Bus, finish
from ..._runtime.transfer import DeviceCopy
from ..pieces import Reads, Stage, compute_piece
from .destination import Destination
from .sweeps import Sweeps, parts_of

# With fewer downloads under way, threads would idle while the last bands of one are copied.
_DOWNLOADS = 2


class _Upload(NamedTuple):
    piece: Shape
    arrays: list[Array]
    moves: list[Future[None]]


class Pipeline(Sweeps):
    def __init__(
        self,
        bus: Bus,
        arrays: Sequence[Array],
        scalars: Sequence[float],
        advance: Callable[[], object],
    ) -> None:
        super().__init__(arrays, scalars, advance)
        self._bus = bus
        self._latest: dict[tuple[int, Reads], Array] = {}
        """The copies of the last piece, since the next may read the same."""

    def _write(self, stage: Stage, destination: Destination) -> None:
        downloads: deque[tuple[Shape, list[Future[None]]]] = deque()

        def finish_oldest() -> None:
            piece, moves = downloads.popleft()
            finish(moves)
            destination.release(piece)
            self._advance()

        for piece, arrays in self._pieces(stage):
            reads = tuple((span.result,) for span in stage.spans_of(piece))
            result = self._room(destination.out, reads)
            compute_piece(stage, self._scalars, piece, arrays, result.array)
            downloads.append((piece, self._bus.start(result.downloads(*destination.parts(piece)))))
            if len(downloads) > _DOWNLOADS:
                finish_oldest()
        while downloads:
            finish_oldest()

    def _pieces(self, stage: Stage) -> Iterator[tuple[Shape, list[Array]]]:
        """Each piece with its arrays on the card, while those of the next are on their way."""
        uploads = (self._upload(stage, piece) for piece in np.ndindex(*map(len, stage.spans)))
        current: _Upload | None = next(uploads)
        while current is not None:
            following = next(uploads, None)
            finish(current.moves)
            yield current.piece, current.arrays
            current = following

    def _upload(self, stage: Stage, piece: Shape) -> _Upload:
        bands: list[Band] = []
        copies, arrays = {}, []
        for source in stage.sources:
            array = self._arrays[source.slot]
            if array.device is None:
                reads = stage.reads(source, array.shape, piece)
                key = source.slot, reads
                if key not in self._latest:
                    copy = self._room(array, reads)
                    bands += copy.uploads(*parts_of(array, reads))
                    self._latest[key] = copy.array
                array = copies[key] = self._latest[key]
            arrays.append(array)
        self._latest = copies
        return _Upload(piece, arrays, self._bus.start(bands))

    def _room(self, array: Array, reads: Reads) -> DeviceCopy:
        shape = tuple(sum(run.length for run in runs) for runs in reads)
        return DeviceCopy(replace(array, shape=shape), self._bus.device)
