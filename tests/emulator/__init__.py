"""Runs the real kernels, plans and argument packing on the host.

cuda_src/ is compiled by the host's C++ compiler, with the ptx/ folder here in place of its own.
"""

import ctypes
from functools import cache

import numpy as np

from cupy_fused._plan import Card, Fill, Transform, plan_for, sources
from cupy_fused._problem.layout import Layout

from . import compiler, tensor_maps

# NaN in every float type, yet not the all-ones word that marks an empty mailbox.
POISON = 0x7FFF

# AddressSanitizer has bands of its own, which also notice loads.
_BAND = 0 if compiler.SANITIZING else 512

ENTRY = """
extern "C" void enter(const void* packed) {{
  Args<Config> args;
  memcpy(&args, packed, sizeof(args));  // Maps need more alignment than Python's bytes have.
  {name}(args);
}}
"""


def card_with(core):
    """Three multiprocessors make blocks loop over tiles even in small problems."""
    return Card("emulated", 90, 3, 232_448 if core == "wgmma" else 101_376, (core,))


def plan(card, problem, arrays, dtypes, _=None):
    return plan_for(problem, tuple(map(_layout, arrays, dtypes)), card)


def compute(card, problem, arrays, dtypes, scalars):
    """Stands in for the NumPy implementation."""
    planned = plan(card, problem, arrays, dtypes)
    scratch, band = np.split(_poisoned(planned.scratch_bytes + _BAND), [planned.scratch_bytes // 2])
    constants = np.frombuffer(planned.constants, np.uint8).copy()
    buffers = [*arrays, constants, scratch]
    pointers = [buffer.ctypes.data for buffer in buffers]
    bounds = [end for buffer in buffers for end in np.lib.array_utils.byte_bounds(buffer)]
    ranges = (ctypes.c_void_p * (len(bounds) + 1))(*bounds)
    for stage in planned.stages:
        if isinstance(stage, Fill):
            ctypes.memset(stage.address.resolve(pointers), stage.byte, stage.size)
        elif isinstance(stage, Transform):
            _transform(stage, scratch)
        else:
            pack = stage.packer(scalars, tensor_maps.encoded, constants.ctypes.data)
            _launch(stage, bytes(pack(pointers)), ranges, card)
    assert (band == POISON).all(), "a store past the end of scratch memory"


@np.errstate(all="ignore")
def _transform(stage, scratch):
    source, target = (
        np.ndarray(each.shape, each.dtype, scratch, each.address.offset)
        for each in (stage.source, stage.target)
    )
    name = "i" * stage.inverse + "r" * (source.dtype != target.dtype) + "fftn"
    norm = "forward" if stage.inverse else "backward"
    target[...] = getattr(np.fft, name)(source, stage.sides, range(1, source.ndim), norm)


def _poisoned(size):
    memory = np.full(size // 2, POISON, np.uint16)
    assert memory.ctypes.data % 16 == 0
    return memory


def _layout(array, dtype):
    address = array.ctypes.data | 16
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Layout(array.shape, strides, dtype, address & -address)


def _launch(launch, arguments, ranges, card):
    machine, kernel = _machine(), launch.kernel
    library = _kernel_library(kernel, _repays_optimising(kernel, ranges))
    assert len(arguments) <= 4096, kernel
    assert launch.shared_bytes <= card.shared_bytes
    assert launch.blocks <= card.multiprocessors or not kernel.cooperative
    geometry = launch.blocks, launch.threads, launch.shared_bytes, kernel.cooperative
    assert launch.blocks % launch.cluster == 0
    failure = machine.emulate(library.enter, arguments, *geometry, launch.cluster, ranges)
    assert failure is None, f"{failure.decode()} in {kernel}"


def _repays_optimising(kernel, ranges):
    """Tiled kernels spend their time in the machine, and instrumented ones compile slowly."""
    largest = max(end - start for start, end in zip(ranges[:-1:2], ranges[1::2], strict=True))
    return largest >= 2**16 and "tiled" not in kernel.name and not compiler.SANITIZING


@cache
def _machine():
    library = ctypes.CDLL(compiler.build_machine(), ctypes.RTLD_GLOBAL)
    library.emulate.restype = ctypes.c_char_p
    return library


@cache
def _kernel_library(kernel, optimised):
    source = kernel.around(f'#include "{kernel.file}"') + ENTRY.format(name=kernel.name)
    return ctypes.CDLL(compiler.build_kernel(source, sources.text_of(kernel.file), optimised))
