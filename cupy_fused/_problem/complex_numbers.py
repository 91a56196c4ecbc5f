"""The pointwise work that complex values take. A complex number is two of the call's numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .functions import add, bias, multiply, row
from .layout import COMPLEX_TYPES
from .values import Argument, Nodes, leaves


def _joined(real: Any, imaginary: Any) -> np.complex128:
    return np.complex128(real, imaginary)


add_complex = row(
    "add_complex", host=lambda x, *parts: x + _joined(*parts), derivatives=(lambda g, *_: g,)
)
multiply_complex = row(
    "multiply_complex",
    host=lambda x, *parts: x * _joined(*parts),
    derivatives=(lambda g, x, *parts: g * _joined(*parts),),
)

SUMS = (add, bias, add_complex)
PRODUCTS = (multiply, multiply_complex)


def is_complex_work(nodes: Nodes, dtypes: Sequence[str]) -> bool:
    """Whether they use a complex number or array. `dtypes` are those of the call's slots."""
    has_number = any(node.op in (add_complex, multiply_complex) for node in nodes)
    return has_number or any(dtypes[a.slot] in COMPLEX_TYPES for a in leaves(nodes, Argument))
