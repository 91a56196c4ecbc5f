"""Element types, and the arithmetic of shapes and strides."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, NoReturn

Shape = tuple[int, ...]

FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
COMPLEX_TYPES = ("complex64", "complex128")
ITEM_SIZES = {
    "bool": 1,
    "bfloat16": 2,
    **{f"float{8 * size}": size for size in (2, 4, 8)},
    **{f"complex{8 * size}": size for size in (8, 16)},
    **{f"{kind}{8 * size}": size for kind in ("int", "uint") for size in (1, 2, 4, 8)},
}

WIDE_INTEGERS = ("int32", "uint32", "int64", "uint64")
WIDE_TYPES = (*WIDE_INTEGERS, "float64", "complex128")
"""Those with values that float32 cannot hold."""


class Layout(NamedTuple):
    """How an array lies in device memory. Strides count elements."""

    shape: Shape
    strides: Shape
    dtype: str
    alignment: int = 16
    """The largest power of two, up to 16, that divides the first element's address."""


class Parameter(NamedTuple):
    """An array argument, as far as shape rules care."""

    name: str
    slot: int
    shape: Shape


@lru_cache(maxsize=1024)
def in_bytes(strides: Shape, dtype: str) -> Shape:
    return tuple(stride * ITEM_SIZES[dtype] for stride in strides)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    """With another entry for this axis. It serves strides too."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def refuse_dtype(name: str, dtype: str) -> NoReturn:
    known = ", ".join((*FLOAT_TYPES, *COMPLEX_TYPES))
    raise TypeError(f"{name} has type {dtype}; expected {known}, an integer type or bool")


def part_type(dtype: str) -> str:
    """Of a complex type's real part. Any other type is its own."""
    return {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)


def is_integer_type(dtype: str) -> bool:
    """A bool is one."""
    return dtype not in FLOAT_TYPES and dtype not in COMPLEX_TYPES


def float_type(dtype: str) -> str:
    """The type of the result for an `x` of this type."""
    return dtype if dtype in FLOAT_TYPES else "float32"


def axis_order(rank: int, channels_last: bool) -> Shape:
    """The axes from slowest to fastest."""
    return (0, *range(2, rank), 1) if channels_last else tuple(range(rank))


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def is_channels_last(shape: Shape, strides: Shape) -> bool:
    """Whether channels are the fastest axis and the others are in order, gaps allowed.

    An array that fits both layouts, having one channel or one position, is not.
    """
    if len(shape) < 3 or shape[1] <= 1 or all(size <= 1 for size in shape[2:]):
        return False
    steps = [abs(strides[axis]) for axis in axis_order(len(shape), True) if shape[axis] > 1]
    moving = [step for step in steps if step]
    falling = all(slower > faster for slower, faster in pairwise(moving))
    return steps[-1] > 0 and any(strides[2:]) and falling
