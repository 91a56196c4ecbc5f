"""Has the driver encode tensor maps, through the library that the launches use."""

from array import array
from ctypes import addressof, c_int, c_uint, c_uint64, c_void_p, create_string_buffer, string_at

from .._plan.arguments import MAP_ALIGNMENT, MAP_BYTES, TensorMap
from . import contexts
from .gpu import cupy

_TYPES = {"float16": 6, "float32": 7, "bfloat16": 9, "tf32": 11}  # CUtensorMapDataType
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes of a row

# No interleaving comes before the swizzle. After it: L2 fetches 128 bytes, and the fill is zero.
_PLAIN, _FETCH_128, _ZEROS = 0, 2, 0

# Drivers up to 13.1 set a bit that holds only for arrays from this size.
_LEAST_LARGE_BYTES = 128 * 1024
_LARGE_BIT = 1 << 21


def encoded(layout: TensorMap, address: int) -> "array[int]":
    rank, room = len(layout.sizes), create_string_buffer(MAP_BYTES + MAP_ALIGNMENT)
    target = c_void_p(addressof(room) + -addressof(room) % MAP_ALIGNMENT)
    sizes, strides = (c_uint64 * rank)(*layout.sizes), (c_uint64 * rank)(*layout.strides)
    head = target, _TYPES[layout.dtype], rank, c_void_p(address), sizes, strides
    steps = (1, *(each.step for each in layout.walks), 1) if layout.walks else (1,) * rank
    tail = (c_uint * rank)(*steps), _PLAIN, _SWIZZLES[layout.row_bytes], _FETCH_128, _ZEROS
    if layout.walks:
        lower = (c_int * rank)(*(each.before for each in layout.walks))
        upper = (c_int * rank)(*(each.after for each in layout.walks))
        extent = lower, upper, layout.channels, layout.rows
        status = contexts.driver().cuTensorMapEncodeIm2col(*head, *extent, *tail)
    else:
        box = (c_uint * rank)(layout.channels, *[1] * (rank - 2), layout.rows)
        status = contexts.driver().cuTensorMapEncodeTiled(*head, box, *tail)
    cupy.cuda.driver.check_status(status)
    words = array("Q", string_at(target, MAP_BYTES))
    if layout.spanned_bytes < _LEAST_LARGE_BYTES:
        words[1] &= ~_LARGE_BIT
    return words
