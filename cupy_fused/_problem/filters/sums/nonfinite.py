"""Keeps NaN and infinity where adding the products one by one would put them."""

from collections.abc import Callable

import numpy as np

Sums = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Of products of values and weights, in a new array. It is linear in both."""


def is_finite(x: np.ndarray) -> bool:
    return x.dtype.kind in "biu" or bool(np.isfinite(x).all())


def contained(
    sums: Sums, x: np.ndarray, weights: np.ndarray, skips_zeros: bool = False
) -> np.ndarray:
    """`sums` gets only finite data. Further calls count the other products, and their signs."""
    if is_finite(x) and is_finite(weights):
        return sums(x, weights)
    if np.iscomplexobj(x) or np.iscomplexobj(weights):
        return _by_parts(lambda a, b: contained(sums, a, b, skips_zeros), x, weights)

    good_x, good_weights = np.isfinite(x), np.isfinite(weights)
    finite_weights = np.where(good_weights, weights, 0.0)
    result = sums(np.where(good_x, x, 0.0), finite_weights)
    counted = finite_weights != 0 if skips_zeros else good_weights

    def tally(*pairs: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        counts = (sums(a.astype(float), b.astype(float)) for a, b in pairs if a.any() and b.any())
        return np.rint(sum(counts, np.zeros(())))

    products = tally((~good_x, counted), (np.ones(x.shape, bool), ~good_weights))
    signs: np.ndarray = np.zeros(())
    if np.isinf(x).any() or np.isinf(weights).any():
        of_x, of_weights = _signs(x), _signs(weights)
        signs = tally(
            (of_x * ~good_x, of_weights * good_weights), (of_x, of_weights * ~good_weights)
        )
    np.copyto(result, np.where(abs(signs) == products, signs * np.inf, np.nan), where=products > 0)
    return result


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
