"""Keeps NaN and infinity where adding the products one by one would put them."""

from collections.abc import Callable
from functools import reduce

import numpy as np

Sums = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Of products of values and weights, in a new array. It is linear in both."""


def is_finite(x: np.ndarray) -> bool:
    return x.dtype.kind in "biu" or np.count_nonzero(np.isfinite(x)) == x.size


def contained(
    sums: Sums, x: np.ndarray, weights: np.ndarray, skips_zeros: bool = False
) -> np.ndarray:
    """`sums` gets only finite data. Further calls count the other products, and their signs."""
    if is_finite(x) and is_finite(weights):
        return sums(x, weights)
    if np.iscomplexobj(x) or np.iscomplexobj(weights):
        return _by_parts(lambda a, b: contained(sums, a, b, skips_zeros), x, weights)

    bad_x, bad_weights = ~np.isfinite(x), ~np.isfinite(weights)
    finite_x, finite_weights = x.astype(float), np.where(bad_weights, 0.0, weights)
    has_infinity = np.isinf(finite_x[bad_x]).any() or np.isinf(weights).any()
    finite_x[bad_x] = 0
    result = sums(finite_x, finite_weights)

    def tally(*pairs: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        counts = [sums(a.astype(float), b.astype(float)) for a, b in pairs if b.any() and a.any()]
        return reduce(np.add, counts) if counts else np.zeros(())

    counted = finite_weights != 0 if skips_zeros else ~bad_weights
    products = tally((bad_x, counted), (np.broadcast_to(True, x.shape), bad_weights))
    spoilt: float | np.ndarray = np.nan
    if has_infinity:
        of_x, of_weights = _signs(x), _signs(weights)
        signs = tally((of_x * bad_x, of_weights * ~bad_weights), (of_x, of_weights * bad_weights))
        spoilt = np.where(abs(signs) > products - 0.5, signs * np.inf, np.nan)
    np.copyto(result, spoilt, where=products > 0.5)
    return result


def contained_in_few(sums: Sums, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The same for far fewer results than values, by looking at those first."""
    # BLAS may leave out the products with a zero.
    if np.count_nonzero(weights) == weights.size and is_finite(result := sums(x, weights)):
        return result
    return contained(sums, x, weights)


def _signs(x: np.ndarray) -> np.ndarray:
    """NaN has none."""
    return (x > 0).astype(np.int8) - (x < 0)


def _by_parts(sums: Sums, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    result = sums(x.real, weights.real).astype(complex)
    if np.iscomplexobj(x):
        result.imag += sums(x.imag, weights.real)
    if np.iscomplexobj(weights):
        result.imag += sums(x.real, weights.imag)
    if np.iscomplexobj(x) and np.iscomplexobj(weights):
        result.real -= sums(x.imag, weights.imag)
    return result
