"""The pointwise work that complex values take. A complex number is two of the call's numbers."""

from typing import Any

import numpy as np

from .functions import add, bias, multiply, row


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

WITH_COMPLEX_NUMBER = (add_complex, multiply_complex)
SUMS = (add, bias, add_complex)
PRODUCTS = (multiply, multiply_complex)
