"""Compiles with NVRTC directly, which needs neither a driver nor a card."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .._plan import Card
from .gpu import cupy

OPTIONS = ("--std=c++17",)

# The first NVRTC that knows each architecture, of those that 12.6 does not.
_FIRST_VERSIONS = {
    **dict.fromkeys((100, 101, 120), (12, 8)),
    **dict.fromkeys((103, 121), (12, 9)),
    **dict.fromkeys((88, 110), (13, 0)),
}


class CompileError(RuntimeError):
    """Holds the compiler's log."""


def version() -> tuple[int, int]:
    major, minor = cupy.cuda.nvrtc.getVersion()
    return major, minor


def why_too_old(card: Card) -> str | None:
    """None if this NVRTC compiles for the card. Otherwise the reason, and what to install."""
    major, minor = first = _FIRST_VERSIONS.get(card.architecture, (0, 0))
    if version() < first:
        package = "nvidia-cuda-nvrtc-cu12" if major == 12 else "nvidia-cuda-nvrtc"
        extra = "" if major == version()[0] else f" and the extra cupy-fused[cuda{major}]"
        advice = f'needs {major}.{minor} or newer; install "{package}>={major}.{minor}"{extra}'
    elif card.architecture > max(cupy.cuda.nvrtc.getSupportedArchs()):
        advice = "needs a newer one; install the latest nvidia-cuda-nvrtc, and a CuPy for its CUDA"
    else:
        return None
    return "NVRTC is {}.{}, but ".format(*version()) + (
        f"{card.name} is sm_{card.architecture} and {advice}"
    )


def compile_cubin(source: str, target: str, *options: str) -> tuple[bytes, str]:
    """The cubin for a target such as "sm_90a", and the compiler's log."""
    with _compiled(source, target, options) as program:
        return _cubin(program), cupy.cuda.nvrtc.getProgramLog(program)


def compile_named(source: str, target: str, name: str) -> tuple[str, bytes]:
    """The symbol of a kernel such as `scale<float>`, and the cubin that has it."""
    with _compiled(source, target, users_options(), name) as program:
        return cupy.cuda.nvrtc.getLoweredName(program, name), _cubin(program)


def users_options() -> tuple[str, ...]:
    """Those of a `RawModule`, whose source may include such headers as <cuda_fp16.h>."""
    headers = cupy._core.core.assemble_cupy_compiler_options(())
    return *headers, "--device-as-default-execution-space"


@contextmanager
def _compiled(source: str, target: str, options: Sequence[str], *names: str) -> Iterator[int]:
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        for name in names:
            nvrtc.addNameExpression(program, name)
        # CuPy always flushes subnormals, so kernels behave alike by either route.
        nvrtc.compileProgram(program, (*OPTIONS, "-ftz=true", f"-arch={target}", *options))
        yield program
    except nvrtc.NVRTCError as error:
        raise CompileError(nvrtc.getProgramLog(program).strip("\0 \n")) from error
    finally:
        nvrtc.destroyProgram(program)


def _cubin(program: int) -> bytes:
    """CuPy takes the last byte for the end of a string, and drops it."""
    return cupy.cuda.nvrtc.getCUBIN(program) + b"\0"
