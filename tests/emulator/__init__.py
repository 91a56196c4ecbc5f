"""Runs the real kernels, plans and argument packing on the host.

cuda_src/ is compiled by the host's C++ compiler, with the ptx/ folder here in place of its own.
"""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from cupy_fused._plan import Card, Fill, plan_for, sources
from cupy_fused._problem.layout import Layout

HERE = Path(__file__).parent
CACHE = Path(tempfile.gettempdir()) / f"cupy_fused_emulator_{os.getuid()}"
COMPILER = [
    *("g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-w"),
    # Kernels share their symbols' names, and fibers jump between stacks.
    *("-fno-gnu-unique", "-Wl,-Bsymbolic", "-U_FORTIFY_SOURCE"),
    *(f"-I{HERE}", f"-I{sources.ROOT}", "-include", "machine.h"),
]
ENTRY = """
extern "C" void enter(const void* args) {{ {name}(*static_cast<const Args<Config>*>(args)); }}
extern "C" int argument_bytes() {{ return sizeof(Args<Config>); }}
"""


def card_with(core):
    """Three multiprocessors make blocks loop over tiles even in small problems."""
    return Card("emulated", 90, 3, 232_448 if core == "wgmma" else 101_376, (core,))


def compute(card, problem, arrays, dtypes, scalars):
    """Stands in for the NumPy implementation."""
    layouts = tuple(map(_layout, arrays, dtypes))
    plan = plan_for(problem, layouts, card)
    memory = np.full(plan.scratch_bytes + 256, 0xFF, np.uint8)
    scratch = memory[-memory.ctypes.data % 256 :][: plan.scratch_bytes]
    buffers = [*arrays, scratch]
    pointers = [buffer.ctypes.data for buffer in buffers]
    bounds = [end for buffer in buffers for end in np.lib.array_utils.byte_bounds(buffer)]
    ranges = (ctypes.c_void_p * (len(bounds) + 1))(*bounds)
    for stage in plan.stages:
        if isinstance(stage, Fill):
            ctypes.memset(stage.address.resolve(pointers), stage.byte, stage.size)
        else:
            _launch(stage, stage.packer(scalars)(pointers), ranges, card)


def _layout(array, dtype):
    address = array.ctypes.data | 16
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Layout(array.shape, strides, dtype, address & -address)


def _launch(launch, arguments, ranges, card):
    machine, kernel = _machine(), launch.kernel
    library = _kernel_library(kernel)
    assert library.argument_bytes() == arguments.nbytes <= 4096, kernel
    assert launch.shared_bytes <= card.shared_bytes
    assert launch.blocks <= card.multiprocessors or not kernel.cooperative
    geometry = launch.blocks, launch.threads, launch.shared_bytes, kernel.cooperative
    failure = machine.emulate(library.enter, arguments.ctypes, *geometry, ranges)
    assert failure is None, f"{failure.decode()} in {kernel}"


@cache
def _machine():
    library = ctypes.CDLL(_build((HERE / "machine.cpp").read_text()), ctypes.RTLD_GLOBAL)
    library.emulate.restype = ctypes.c_char_p
    return library


@cache
def _kernel_library(kernel):
    source = kernel.around(f'#include "{kernel.file}"') + ENTRY.format(name=kernel.name)
    return ctypes.CDLL(_build(source, sources.text_of(kernel.file)))


def _build(source, included=""):
    headers = [path.read_text() for path in (HERE / "machine.h", *sorted(HERE.glob("ptx/*")))]
    key = hashlib.sha256(repr((source, included, headers, COMPILER)).encode()).hexdigest()
    path = CACHE / f"{key}.so"
    if not path.exists():
        CACHE.mkdir(mode=0o700, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        subprocess.run([*COMPILER, "-xc++", "-", "-o", partial], input=source.encode(), check=True)
        partial.replace(path)
    return str(path)
