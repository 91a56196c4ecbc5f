"""How a filter's results become integers: truncated and wrapped, as in SciPy."""

import numpy as np

# A sum this close to a whole number, relative to its size, stands for it. Otherwise the rounding of
# weights that add up to one would darken a constant image.
SLACK = {"float32": 2.0**-18, "float64": 2.0**-46}
MOST_SLACK = {"float32": 2.0**-2, "float64": 2.0**-12}


def truncated(values: np.ndarray, dtype: str) -> np.ndarray:
    """From float64. NaN and whatever 64 bits cannot hold give zero. A bool is a byte's truth."""
    if values.size and values.min() > -(2.0**30) and values.max() < 2.0**30:
        signed = (values * (1 + SLACK["float64"])).astype(np.int32)
    else:
        signed = _wrapped(values)
    return signed.astype(np.uint8).astype(bool) if dtype == "bool" else signed.astype(dtype)


def _wrapped(values: np.ndarray) -> np.ndarray:
    nearest = np.rint(values)
    slack = np.minimum(abs(values) * SLACK["float64"], MOST_SLACK["float64"])
    whole = np.where(abs(values - nearest) <= slack, nearest, np.trunc(values))
    whole = np.where((whole >= -(2.0**63)) & (whole < 2.0**64), whole, 0)
    return np.where(whole >= 2.0**63, whole - 2.0**64, whole).astype(np.int64)
