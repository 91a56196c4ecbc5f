"""How far the result of a function is from that of its reference."""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._runtime import dlpack
from .._runtime.gpu import cupy

# Widened pieces of this many elements leave room for the results themselves.
_PIECE = 1 << 24


def leaves(value: Any) -> Iterator[Any]:
    """What tuples, lists and dictionaries hold, at any depth. The last go by their keys."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, tuple | list):
        for each in value:
            yield from leaves(each)
    elif value is not None:
        yield value


def plain(value: Any) -> Any:
    """As an array of CuPy or NumPy, wherever it is."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        value = value.detach().resolve_conj().resolve_neg()
        value = value.float() if value.dtype == torch.bfloat16 else value
    if cupy and isinstance(value, cupy.ndarray):
        return value
    on_card = hasattr(value, "__dlpack__") and value.__dlpack_device__()[0] in dlpack.CUDA_DEVICES
    array = cupy.from_dlpack(value) if on_card else np.asarray(value)
    if not np.can_cast(array.dtype, np.clongdouble):
        raise TypeError(
            f"to be compared with reference, a result must be arrays or numbers; got a "
            f"{type(value).__name__}"
        )
    return array


def relative_error(results: list[Any], expected: list[Any]) -> float:
    """‖result - expected‖ / ‖expected‖ of the worst pair of plain arrays."""
    own, other = ([each.shape for each in arrays] for arrays in (results, expected))
    if own != other or not own:
        raise ValueError(
            f"function gives arrays of shapes {own}, and reference {other}; both must return the "
            "same shapes, or both return None and write into their arguments"
        )
    return max(map(_error, results, expected))


@np.errstate(all="ignore")
def _error(result: Any, expected: Any) -> float:
    """A NaN or an infinity counts as right where both have it, and else as infinitely wrong."""
    xp = np if isinstance(result, np.ndarray) and isinstance(expected, np.ndarray) else cupy
    wide = "complex128" if "c" in (result.dtype.kind, expected.dtype.kind) else "float64"
    flat, gaps, sizes = (result.ravel(), expected.ravel()), [], []
    for start in range(0, result.size, _PIECE):
        own, other = (xp.asarray(each[start : start + _PIECE].astype(wide)) for each in flat)
        agrees = (own == other) | (xp.isnan(own) & xp.isnan(other))
        gaps.append(_length(xp.where(agrees, 0.0, abs(own - other))))
        sizes.append(_length(xp.where(xp.isfinite(other), abs(other), 0.0)))
    gap, size = math.hypot(*gaps), math.hypot(*sizes)
    return gap / size if size else gap and math.inf


def _length(magnitudes: Any) -> float:
    """Scaled, so that no square overflows."""
    largest = float(magnitudes.max())
    if not 0 < largest < math.inf:
        return largest and math.inf
    scaled = magnitudes / largest
    return largest * math.sqrt((scaled * scaled).sum())
