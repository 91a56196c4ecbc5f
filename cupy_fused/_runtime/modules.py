"""The table of RawModules: every kernel family at import, further configurations on first use."""

import tempfile
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

from .._plan import FAMILIES, Card, Kernel
from . import nvrtc
from .cubins import cubin_of, is_in_memory, log_compilation
from .gpu import cupy

FORGETTERS: list[Callable[[], None]] = []

Cached = TypeVar("Cached", bound=Any)


def until_reload(cached: Cached) -> Cached:
    """For a cached function whose results hold compiled kernels, or lead to them."""
    FORGETTERS.append(cached.cache_clear)
    return cached


@until_reload
@lru_cache(maxsize=1024)
def module_of(kernel: Kernel) -> Any:
    """Making a RawModule from text compiles nothing and needs no driver."""
    return cupy.RawModule(
        code=kernel.source(), options=nvrtc.OPTIONS, enable_cooperative_groups=kernel.cooperative
    )


def check_expressions(kernel: Kernel, card: Card) -> None:
    """Compiles the user's code alone, so that the compiler's words are only about that."""
    if kernel.definitions:
        try:
            cubin_of(kernel.preamble(), f"sm_{card.architecture}", "Elementwise's expression")
        except nvrtc.CompileError as error:
            raise ValueError(f"Elementwise's expression does not compile:\n{error}") from None


@until_reload
@lru_cache(maxsize=1024)
def function_of(kernel: Kernel, device: int, card: Card) -> Any:
    """The compiled kernel, ready to launch on `device`, which must be current."""
    check_compiler(card)
    check_expressions(kernel, card)
    if kernel.needs_hopper:
        function = usable_module(kernel).get_function(kernel.name)
    else:
        function = _compiled_by_cupy(kernel, card)
    function.max_dynamic_shared_size_bytes = card.shared_bytes
    return function


def usable_module(kernel: Kernel) -> Any:
    """NVRTC before 12.9 refuses sm_90a beside the architecture option that CuPy adds.

    So a kernel that needs Hopper is compiled here, and loaded on the current device.
    """
    if not kernel.needs_hopper:
        return module_of(kernel)
    return loaded_module(cubin_of(kernel.source(), "sm_90a", kernel.name), kernel.cooperative)


def check_compiler(card: Card) -> None:
    if reason := nvrtc.why_too_old(card):
        raise RuntimeError(f"the kernels cannot be compiled: {reason}")


def loaded_module(cubin: bytes, cooperative: bool = False) -> Any:
    """On the current device. A RawModule takes a cubin only as a file."""
    with tempfile.TemporaryDirectory(prefix="cupy_fused_") as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        module = cupy.RawModule(path=str(path), enable_cooperative_groups=cooperative)
        module.compile()
        return module


class _Listener:
    """CuPy writes the compiler's log, even an empty one, unless its cache had the kernel."""

    has_heard = False

    def write(self, _log: str) -> None:
        self.has_heard = True


def _compiled_by_cupy(kernel: Kernel, card: Card) -> Any:
    module, listener, start = module_of(kernel), _Listener(), perf_counter()
    # `get_function` takes what `compile` has left on disk, and else would compile it again.
    if not (in_memory := is_in_memory()):
        module.compile(log_stream=listener)
    function = module.get_function(kernel.name)
    if in_memory or listener.has_heard:
        log_compilation(kernel.name, f"sm_{card.architecture}", start)
    return function


def load_families() -> None:
    if cupy:
        MODULES.update({family: module_of(family()) for family in FAMILIES})


MODULES: dict[type[Kernel], Any] = {}
load_families()
