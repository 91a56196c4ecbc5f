"""Compiles with NVRTC directly, which needs neither a driver nor a card."""

import hashlib
import os
import tempfile
from pathlib import Path

from .gpu import cupy

OPTIONS = ("--std=c++17",)


class CompileError(RuntimeError):
    """Holds the compiler's log."""


def version() -> tuple[int, int]:
    major, minor = cupy.cuda.nvrtc.getVersion()
    return major, minor


def compile_cubin(source: str, target: str, *options: str) -> tuple[bytes, str]:
    """The cubin for a target such as "sm_90a", and the compiler's log."""
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        # CuPy always flushes subnormals, so kernels behave alike by either route.
        nvrtc.compileProgram(program, (*OPTIONS, "-ftz=true", f"-arch={target}", *options))
        # CuPy takes the last byte for the end of a string, and drops it.
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise CompileError(nvrtc.getProgramLog(program).strip("\0 \n")) from error
    finally:
        nvrtc.destroyProgram(program)


def cached_cubin(source: str, target: str) -> Path:
    """The cubin's file in CuPy's kernel cache, which processes may share."""
    folder = Path(os.environ.get("CUPY_CACHE_DIR") or Path.home() / ".cupy" / "kernel_cache")
    key = hashlib.sha256(repr((source, target, OPTIONS, version())).encode()).hexdigest()
    path = folder / f"cupy_fused_{key}.cubin"
    if not path.exists():
        cubin, _ = compile_cubin(source, target)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as partial:
            partial.write(cubin)
        os.replace(partial.name, path)
    return path
