"""A kernel of the user's own."""

import os
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._runtime import library_of
from .._runtime.contexts import enter_context
from .._runtime.gpu import cupy, is_current, require_gpu, using
from .._runtime.launches import packed_launch
from .._runtime.watching import Started
from .geometry import Request
from .parameters import Pointer, Value, layout_of
from .program import Program
from .staging import Arrays

_MOST_FORMS = 1024

Extent = int | Sequence[int] | None

Run = Callable[[list[Any], int], None]
"""Takes the arguments, with an address in place of each array, and a stream."""


class Kernel:
    """Compiles a `__global__` function, with or without a GPU. Calling it launches the kernel.

    Args:
        source: CUDA text, or the `pathlib.Path` of a file. It may include the headers of cuda_src/.
        name: The function's, with its arguments if it is a template: `"scale<float>"`.

    Example:
        >>> source = "__global__ void scale(float* x, int n, float by) { x[n - 1] *= by; }"
        >>> cf.Kernel(source, "scale")
        <Kernel scale: x (float*), n (int), by (float)>
    """

    def __init__(self, source: str | os.PathLike[str], name: str) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source must be CUDA text or a Path, got {type(source).__name__}")
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {type(name).__name__}")
        if isinstance(source, str) and source.endswith((".cu", ".cuh")) and "\n" not in source:
            raise ValueError(f"source is taken for CUDA text; pass pathlib.Path({source!r})")
        self.name = name
        self._program = Program(source, name)
        self._parameters = self._program.parameters
        self._pointers = {at: a for at, a in enumerate(self._parameters) if isinstance(a, Pointer)}
        self._known: dict[object, tuple[Any, ...]] = {}

    @property
    def module(self) -> Any:
        """Its `cupy.RawModule`, on the current device."""
        return self._program.module()

    def __repr__(self) -> str:
        listed = ", ".join(each.label for each in self._parameters)
        return f"<Kernel {self.name}: {listed or 'no parameters'}>"

    def __call__(
        self,
        /,
        *arguments: Any,
        threads: Extent = None,
        grid: Extent = None,
        block: Extent = None,
        shared_bytes: int = 0,
    ) -> None:
        """Launches on the stream of the first array that is on a card.

        Args:
            arguments: An array of any library for each pointer, and a number for each value.
            threads: An extent along x, y and z, which the grid covers and may exceed.
            grid: In its place, the number of blocks along x, y and z. It needs `block`.
            block: The threads of a block. With `threads` it may be left out.
            shared_bytes: Of dynamic shared memory, for each block.
        """
        if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
            settings = {"threads": threads, "grid": grid, "block": block}
            untraced = torch.compiler.disable(self.__call__)
            return untraced(*arguments, **settings, shared_bytes=shared_bytes)
        values = [*arguments]
        key = [threads, grid, block, shared_bytes, *map(type, arguments)]
        form: object = None
        try:
            for place in self._pointers:
                library: Any = library_of(key[4 + place])
                key[4 + place], values[place], _ = library.read_as_pointer(values[place])
            known = self._known.get(form := tuple(key))
        except (AttributeError, IndexError, TypeError, ValueError):
            known = form = None  # The checks will meet the same argument, and know its name.
        if known is None or not is_current(known[0]):
            request = Request.checked(threads, grid, block, shared_bytes)
            return self._check_and_run(arguments, request, form)
        device, run, stream_of, written = known
        enter_context(device)
        try:
            run(values, stream_of(device))
        except (OverflowError, struct.error):
            self._check_values(arguments)
            raise
        for place, mark in written:
            mark(arguments[place])

    def _check_and_run(self, arguments: Sequence[Any], request: Request, form: object) -> None:
        if len(arguments) != len(self._parameters):
            raise TypeError(f"{self} takes {len(self._parameters)} arguments, got {len(arguments)}")
        views = {place: each.view(arguments[place]) for place, each in self._pointers.items()}
        self._check_values(arguments)
        arrays = Arrays(self._pointers, views)
        require_gpu()
        device = cupy.cuda.runtime.getDevice() if arrays.device is None else arrays.device
        with using(device):
            enter_context(device)
            function = self._program.function(device)
            grid, block = request.geometry(function)
            if 0 in grid:
                return
            started = Started(self.name, grid, block, request.shared_bytes)
            run = self._runner([*map(type, arguments)], function, started)

            def launch(addresses: dict[int, int], stream: int) -> None:
                run([addresses.get(at, each) for at, each in enumerate(arguments)], stream)

            arrays.lend(launch, device)
        written = [(place, views[place].library.mark_written) for place in arrays.written]
        for place, mark in written:
            mark(arguments[place])
        if form and arrays.is_direct:
            if len(self._known) >= _MOST_FORMS:
                self._known.clear()
            self._known[form] = device, run, arrays.library.stream, written

    def _check_values(self, arguments: Sequence[Any]) -> None:
        for parameter, value in zip(self._parameters, arguments, strict=True):
            if isinstance(parameter, Value):
                parameter.packed(value)

    def _runner(self, kinds: Sequence[type], function: Any, started: Started) -> Run:
        """For arguments of these types. Only whether a number fits is left to check."""
        numbers = {at: a for at, a in enumerate(self._parameters) if isinstance(a, Value)}
        codes = {at: each.code_for(kinds[at]) for at, each in numbers.items()}
        converted = [(at, each.packed) for at, each in numbers.items() if not codes[at]]
        layout = layout_of(self._parameters, [*map(codes.get, range(len(kinds)))])
        queue = packed_launch(function, started, layout)

        def run(values: list[Any], stream: int) -> None:
            for place, packed in converted:
                values[place] = packed(values[place])
            queue(values, stream)

        return run if converted else queue
