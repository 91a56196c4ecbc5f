"""The parameters of a user's kernel, and what each of them takes."""

import math
import numbers
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._call.arguments import check_writable
from .._problem.layout import COMPLEX_TYPES, FLOAT_TYPES, ITEM_SIZES
from .._runtime import Array, view_of

# What common/parameters.cuh leaves in a cubin.
_LINE = re.compile(
    rb"cupy_fused_parameters::parameter\(\) \[with kPlace = (\d+), kUse = (\d), "
    rb"kBytes = (\d+), kAlignment = (\d+), Element = ([^\0]+)\]\0"
)
_VALUE, _READ, _WRITTEN = range(3)

_PAIRS = {"float32": "complex64", "float64": "complex128"}
_LONG = f"int{8 * struct.calcsize('l')}"
_INTEGERS = {"char": "int8", "short": "int16", "int": "int32", "long": _LONG, "long long": "int64"}
_SCALARS = {
    **_INTEGERS,
    **{f"unsigned {name}": f"u{dtype}" for name, dtype in _INTEGERS.items()},
    "signed char": "int8",
    "float": "float32",
    "double": "float64",
    **dict.fromkeys(("bool", "Bool"), "bool"),
    **dict.fromkeys(("__half", "Half"), "float16"),
    **dict.fromkeys(("__nv_bfloat16", "Bfloat"), "bfloat16"),
    **{
        f"{template}<{part}>": dtype
        for template in ("complex", "Complex")
        for part, dtype in (("float", "complex64"), ("double", "complex128"))
    },
}
# Each type, with that of its lanes and their number.
_TYPES = {
    **{name: (dtype, 1) for name, dtype in _SCALARS.items()},
    **{
        f"{name.replace('unsigned ', 'u').replace(' ', '')}{suffix}": (dtype, int(suffix[0]))
        for name, dtype in _SCALARS.items()
        for suffix in ("1", "2", "3", "4", "4_16a")
    },
    "dim3": ("uint32", 3),
}

# For `struct`, which refuses a number that does not fit.
_CODES = {
    **dict(zip(("int8", "int16", "int32", "int64"), "bhiq", strict=True)),
    **dict(zip(("uint8", "uint16", "uint32", "uint64"), "BHIQ", strict=True)),
    **dict(zip(("float16", "float32", "float64"), "efd", strict=True)),
}


class Pointer(NamedTuple):
    label: str
    """As in "x (const float*)"."""
    dtypes: tuple[str, ...]
    """Of the arrays that it takes."""
    alignment: int
    is_written: bool

    def view(self, source: object) -> Array:
        array = view_of(self.label, source)
        if array.dtype not in self.dtypes:
            wanted = " or ".join(self.dtypes)
            raise TypeError(f"{self.label} takes an array of {wanted}, got {array.dtype}")
        if array.tracked:
            raise TypeError(
                f"{self.label} requires gradients, which a Kernel does not record; "
                "pass its .detach(), or call the kernel under torch.no_grad()"
            )
        if self.is_written:
            check_writable(self.label, array)
        return array


class Value(NamedTuple):
    label: str
    dtype: str
    lanes: int
    alignment: int

    def code_for(self, kind: type) -> str | None:
        """That with which `struct` takes any number of this type as `packed` does."""
        takes = numbers.Real if self.dtype in FLOAT_TYPES else numbers.Integral
        return _CODES.get(self.dtype) if self.lanes == 1 and issubclass(kind, takes) else None

    def packed(self, value: Any) -> bytes:
        if self.lanes == 1:
            return self._lane(value)
        if not isinstance(value, tuple | list) or len(value) != self.lanes:
            raise TypeError(
                f"{self.label} takes a tuple of {self.lanes} numbers, got {value!r:.80}"
            )
        return b"".join(map(self._lane, value))

    def _lane(self, value: Any) -> bytes:
        is_complex = self.dtype in COMPLEX_TYPES
        if not isinstance(value, (numbers.Complex if is_complex else numbers.Real, np.bool_)):
            wanted = "number" if is_complex else "real number"
            raise TypeError(f"{self.label} takes a {wanted}, got {type(value).__name__}")
        try:
            return _packed(self.dtype, value)
        except (OverflowError, ValueError, struct.error):
            raise ValueError(f"{self.label} cannot hold {value!r:.80}") from None


Parameter = Pointer | Value


def _packed(dtype: str, value: Any) -> bytes:
    if dtype in COMPLEX_TYPES:
        return struct.pack("<2f" if dtype == "complex64" else "<2d", value.real, value.imag)
    if dtype == "bfloat16":
        fraction, exponent = math.frexp(value)
        return struct.pack("<f", math.ldexp(round(fraction * 256, 0), exponent - 8))[2:]
    if dtype in FLOAT_TYPES:
        return struct.pack(f"<{_CODES[dtype]}", float(value))
    if int(value) != value or (dtype == "bool" and value not in (0, 1)):
        raise ValueError
    return struct.pack(f"<{_CODES.get(dtype, '?')}", int(value))


def layout_of(parameters: Sequence[Parameter], codes: Sequence[str | None]) -> struct.Struct:
    """Packs addresses, numbers that have a code, and the bytes of the others, for the driver."""
    layout = "<"
    for each, code in zip(parameters, codes, strict=True):
        if isinstance(each, Pointer):
            code, alignment = "Q", 8
        else:
            code, alignment = code or f"{ITEM_SIZES[each.dtype] * each.lanes}s", each.alignment
        layout += f"{-struct.calcsize(layout) % alignment}x{code}"
    return struct.Struct(layout)


def parameters_in(cubin: bytes, source: str, name: str) -> list[Parameter]:
    lines = sorted(([*map(int, line[:4])], line[4].decode()) for line in _LINE.findall(cubin))
    names = _names_in(source, name, len(lines))
    return [_parameter(names[place], element, *facts) for (place, *facts), element in lines]


def _parameter(name: str, element: str, use: int, size: int, alignment: int) -> Parameter:
    element = re.sub(r"\b(thrust|cuda)::(\w+::)*", "", element).replace("__nv_bool", "bool")
    label = f"{name} ({'const ' * (use == _READ)}{element}{'*' * (use != _VALUE)})"
    if element == "void":
        return Pointer(label, tuple(ITEM_SIZES), 1, use == _WRITTEN)
    dtype, lanes = _lanes_of(element)
    if dtype is None or size != ITEM_SIZES[dtype] * lanes:
        advice = "pass its members one by one" if use == _VALUE else "declare it void*, and cast it"
        raise ValueError(f"{label} has a type that no number or array has; {advice}")
    if use == _VALUE:
        return Value(label, dtype, lanes, alignment)
    # cuComplex is float2.
    dtypes = (dtype, _PAIRS[dtype]) if lanes == 2 and dtype in _PAIRS else (dtype,)
    return Pointer(label, dtypes, alignment, use == _WRITTEN)


def _lanes_of(element: str) -> tuple[str | None, int]:
    if pack := re.fullmatch(r"Pack<(.+), (\d+)>", element):
        dtype, lanes = _lanes_of(pack[1])
        return dtype, lanes * int(pack[2])
    return _TYPES.get(element, (None, 0))


def _names_in(source: str, name: str, count: int) -> list[str]:
    """The compiler keeps no names. They only serve messages, so a macro may hide them."""
    code = re.sub(r"//[^\n]*|/\*.*?\*/", " ", source, flags=re.DOTALL)
    bare = re.escape(name.partition("<")[0].rpartition("::")[2].strip())
    found = re.search(rf"__global__[^;{{]*?\b{bare}\s*\(([^;{{]*)\)\s*{{", code)
    listed = re.sub(r"<[^<>]*>|\[[^]]*\]|=[^,]*", " ", found[1]) if found else ""
    words = [re.findall(r"\w+", each) for each in listed.split(",")]
    if len(words) != count:
        words = [[]] * count
    return [each[-1] if each[1:] else f"argument {at}" for at, each in enumerate(words, 1)]
