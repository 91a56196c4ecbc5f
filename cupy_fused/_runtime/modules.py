"""The table of RawModules: every kernel family at import, further configurations on first use."""

from functools import lru_cache
from typing import Any

from .._plan import FAMILIES, Card, Kernel
from . import nvrtc
from .gpu import cupy


@lru_cache(maxsize=1024)
def module_of(kernel: Kernel) -> Any:
    """Making a RawModule from text compiles nothing and needs no driver."""
    if kernel.needs_hopper:
        # NVRTC before 12.9 refuses sm_90a beside the architecture option that CuPy adds.
        path = nvrtc.cached_cubin(kernel.source(), "sm_90a")
        return cupy.RawModule(path=str(path), enable_cooperative_groups=kernel.cooperative)
    return cupy.RawModule(
        code=kernel.source(), options=nvrtc.OPTIONS, enable_cooperative_groups=kernel.cooperative
    )


def check_expressions(kernel: Kernel, card: Card) -> None:
    """Compiles the user's code alone, so that the compiler's words are only about that."""
    if kernel.definitions:
        try:
            nvrtc.cached_cubin(kernel.preamble(), f"sm_{card.architecture}")
        except nvrtc.CompileError as error:
            raise ValueError(f"Elementwise's expression does not compile:\n{error}") from None


@lru_cache(maxsize=1024)
def function_of(kernel: Kernel, device: int, card: Card) -> Any:
    """The compiled kernel, ready to launch on `device`, which must be current."""
    check_expressions(kernel, card)
    function = module_of(kernel).get_function(kernel.name)
    function.max_dynamic_shared_size_bytes = card.shared_bytes
    return function


MODULES = {family: module_of(family()) for family in FAMILIES} if cupy else {}
