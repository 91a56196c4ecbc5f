"""Builds shared libraries with g++, with the sanitizers if this process runs under them."""

import ctypes
import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

from cupy_fused._plan import sources

HERE = Path(__file__).parent
# Its libraries are loaded, so it must be no folder that others could have filled. conftest.py names
# one in pytest's cache, which other programs find where pytest keeps it by default.
CACHE_VARIABLE = "CUPY_FUSED_EMULATOR_CACHE"
_DEFAULT_CACHE = HERE.parents[1] / ".pytest_cache" / "d" / "emulator"
SANITIZING = hasattr(ctypes.CDLL(None), "__asan_init")
COMPILER = [
    *("g++", "-std=c++17", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-w", "-pipe"),
    # Kernels share their symbols' names, and fibers jump between stacks.
    *("-fno-gnu-unique", "-U_FORTIFY_SOURCE"),
    # C++17's special functions, which NVRTC lacks, are half of math.h.
    "-D_GLIBCXX_BITS_SPECFUN_H",
]
_LEAN = ["-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fvisibility-inlines-hidden"]
SANITIZERS = ["-fsanitize=address,alignment", "-fno-sanitize-recover=all", "-g1"]


def sanitizing_environment():
    """For a new Python process. Only a preloaded AddressSanitizer sees NumPy's allocations."""
    runtimes = (
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    # It cannot follow a frame that moves off a fiber's stack.
    options = "detect_leaks=0:detect_stack_use_after_return=0"
    return os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": options}


def build_machine():
    """Never instrumented: before each jump the sanitizer would forget the fiber's red zones."""
    source = "".join(path.read_text() for path in sorted(HERE.glob("*.cpp")))
    optimising = [*COMPILER, "-O3", "-fno-semantic-interposition"]
    return _build(
        source, [sources.text_of(f"common/{a}.cuh") for a in ("bits", "tensor_map")], optimising
    )


def build_kernel(source, included, optimised=False):
    """Most kernels run for less time than they take to compile."""
    # The C++ library is slow to link, and kernels use none of it.
    needs = SANITIZERS if SANITIZING else ["-nodefaultlibs"]
    return _build(source, included, [*COMPILER, "-O1" if optimised else "-O0", *_LEAN, *needs])


def _build(source, included, compiler):
    headers = [path.read_text() for path in (HERE / "machine.h", *sorted(HERE.glob("ptx/*")))]
    path = _place((source, included, headers, compiler), ".so")
    if not path.exists():
        includes = f"-I{HERE}", f"-I{sources.ROOT}", "-include", _prelude(*compiler)
        linking = "-shared", "-Wl,-Bsymbolic", "-lm", "-lgcc"
        _compile(
            [*compiler, *includes, "-include", "machine.h", "-xc++", "-", *linking], path, source
        )
    return str(path)


@cache
def _prelude(*compiler):
    """Precompiled, since reading math.h takes longer than compiling a small kernel."""
    path = _place((compiler, subprocess.check_output(["g++", "--version"])), ".h.gch")
    if not path.exists():
        _compile([*compiler, "-xc++-header", "-include", "math.h", os.devnull], path)
    return path.with_suffix("")


def _place(contents, suffix):
    folder = Path(os.environ.get(CACHE_VARIABLE, _DEFAULT_CACHE))
    folder.mkdir(parents=True, exist_ok=True)
    return folder / (hashlib.sha256(repr(contents).encode()).hexdigest() + suffix)


def _compile(command, path, source=""):
    partial = path.with_suffix(f".{os.getpid()}")
    plain = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    subprocess.run([*command, "-o", partial], input=source.encode(), env=plain, check=True)
    partial.replace(path)
