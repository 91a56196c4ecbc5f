"""A user's source, compiled for each card that it meets."""

import os
import re
from pathlib import Path
from typing import Any

from .._plan import H100, Card, sources
from .._runtime import nvrtc
from .._runtime.cubins import named_cubin_of
from .._runtime.gpu import card_of, cupy, why_no_gpu
from .._runtime.modules import check_compiler, loaded_module
from .parameters import parameters_in

# What the headers of cuda_src/ expect, for a source that does not say otherwise.
_DEFAULTS = {
    "Real": "using Real = float;",
    "Index": "using Index = int;",
    "kInPlace": "[[maybe_unused]] constexpr bool kInPlace = true;",
}

_LISTING = """#line 1 "name"
using cupy_fused_kernel = decltype(&{name});
extern "C" __global__ void cupy_fused_list(const char** lines) {{
  cupy_fused_parameters::list<0>(lines, cupy_fused_kernel());
}}
"""


class Program:
    def __init__(self, source: str | os.PathLike[str], name: str) -> None:
        if cupy is None:
            raise RuntimeError(f"a Kernel needs CuPy's compiler, but {why_no_gpu()}")
        self.name = name
        self.text = _with_headers(source)
        self._loaded: dict[int, tuple[Any, Any]] = {}
        card = H100 if why_no_gpu() else card_of(cupy.cuda.runtime.getDevice())
        self._cubins = {card.architecture: self._compile(card)}
        self.parameters = parameters_in(self._cubins[card.architecture][1], self.text, name)

    def module(self) -> Any:
        if why_no_gpu():
            return cupy.RawModule(code=self.text, options=nvrtc.OPTIONS)
        return self._load(cupy.cuda.runtime.getDevice())[0]

    def function(self, device: int) -> Any:
        """The RawKernel on `device`, which must be current."""
        return self._load(device)[1]

    def _load(self, device: int) -> tuple[Any, Any]:
        if device not in self._loaded:
            card = card_of(device)
            symbol, cubin = self._cubins.get(card.architecture) or self._compile(card)
            module = loaded_module(cubin)
            function = module.get_function(symbol)
            function.max_dynamic_shared_size_bytes = card.shared_bytes - function.shared_size_bytes
            self._loaded.setdefault(device, (module, function))
        return self._loaded[device]

    def _compile(self, card: Card) -> tuple[str, bytes]:
        check_compiler(card)
        target = "sm_90a" if card.architecture == 90 else f"sm_{card.architecture}"
        # The header stands first, out of the reach of the user's macros.
        parts = sources.text_of("common/parameters.cuh"), self.text, _LISTING.format(name=self.name)
        try:
            return named_cubin_of("".join(parts), target, self.name)
        except nvrtc.CompileError as error:
            raise ValueError(self._explained(str(error), target)) from None

    def _explained(self, log: str, target: str) -> str:
        """Errors in the lines that we add only follow from the user's, or from the name."""
        try:
            nvrtc.compile_cubin(self.text, target, *nvrtc.users_options())
        except nvrtc.CompileError as error:
            log = str(error)
        else:
            if re.search(r"(?m)^(name|__nv_name_map)\(\d+\): error", log):
                return (
                    "name must be one __global__ function of the source, with its arguments if it "
                    f"is a template, got {self.name!r}:\n{log.partition('^')[0].rstrip()}"
                )
        return f"{self.name} does not compile:\n{log}"


def _with_headers(source: str | os.PathLike[str]) -> str:
    if isinstance(source, str):
        own, text = source, sources.inlined("source", source)
    else:
        path = Path(source).absolute()
        own = path.read_text(encoding="utf-8-sig")
        text = sources.inlined(path.name, own, path.parent)
    if not re.search('#line 1 "(ptx|common)/', text):
        return text
    declared = r"\b{0}\s*=|\btypedef\b[^;]*\b{0}\s*;|#\s*define\s+{0}\b"
    missing = (
        line for name, line in _DEFAULTS.items() if not re.search(declared.format(name), own)
    )
    return "\n".join([*missing, text])
