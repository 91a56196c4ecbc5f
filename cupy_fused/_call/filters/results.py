"""The type of a filter's result."""

import numpy as np

from ..._problem.layout import COMPLEX_TYPES, ITEM_SIZES, Shape

Output = tuple[str, Shape | None] | None
"""The type that `output` asks for, and its shape if it is an array."""


def promoted(*dtypes: str) -> str:
    """As in NumPy, which knows no bfloat16. Beside another type, that counts as float32."""
    if len({*dtypes}) == 1:
        return dtypes[0]
    return np.result_type(*("float32" if each == "bfloat16" else each for each in dtypes)).name


def image_type(output: Output, shape: Shape, x: str, weights: str | None = None) -> str:
    """For `ndimage`, where the weights have no say unless they are complex."""
    is_complex = x in COMPLEX_TYPES or weights in COMPLEX_TYPES
    if output is None:
        return promoted(x, "complex64") if is_complex else x
    dtype, given = output
    if given is not None and tuple(given) != shape:
        raise RuntimeError(f"output must have the input's shape {shape}, got {given}")
    if dtype not in ITEM_SIZES:
        raise RuntimeError(f"output has type {dtype}, which is not supported")
    if is_complex and dtype not in COMPLEX_TYPES:
        raise RuntimeError(f"output must have a complex type, as the result has; got {dtype}")
    if not is_complex and dtype in COMPLEX_TYPES:
        raise RuntimeError(f"output must have a real type, as the result has; got {dtype}")
    return dtype
