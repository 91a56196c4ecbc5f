"""Sums along one axis as products with a banded matrix, which BLAS does at its full speed.

    | a b c . . . |
    | . a b c . . |  @  six neighbours  =  four results
    | . . a b c . |
    | . . . a b c |

The zeros would spread a NaN, so the data must be finite.
"""

import numpy as np

from .views import SHORT, windows

# A block of results moves on by so many inputs. Fewer starve BLAS, and more multiply zeros.
_LEAST_ADVANCE, _MOST_ADVANCE = 16, 64
_MOST_ROWS, _MOST_ENTRIES = 4096, 1 << 18


def block_rows(taps: int, up: int = 1, down: int = 1) -> int:
    reach = -(-taps // up)
    advance = min(max(reach // 2 // 8 * 8, _LEAST_ADVANCE), _MOST_ADVANCE)
    return max(min(advance * up // down, _MOST_ROWS, _MOST_ENTRIES // (reach + advance)), 1)


def banded_nanoseconds(taps: int) -> float:
    """For each result, on one core of a 2.6 GHz Xeon."""
    return 0.8 + 0.04 * (taps + block_rows(taps))


def banded_sums(
    x: np.ndarray,
    axis: int,
    taps: np.ndarray,
    out: np.ndarray,
    up: int = 1,
    down: int = 1,
    first: int = 0,
) -> np.ndarray:
    """out[i] is the sum of x[j] * taps[j * up - first - i * down]. `x` has every such j."""
    count, rows = out.shape[axis], block_rows(len(taps), up, down)
    across = _partner(out, axis)
    # BLAS takes no matrix whose rows overlap, so blocks that form one must lie a window apart.
    apart = (rows * down + len(taps)) // up + 1 if across == axis else 0
    cycles = max(rows // up, -(-apart // down), 1)
    if up == 1:
        cycles = -(-cycles // rows) * rows
    period, step = cycles * up, cycles * down
    margin = (min(rows, count) - 1) * down
    spaced = np.zeros(len(taps) + 2 * margin, out.dtype)
    spaced[margin : margin + len(taps)] = taps

    bands: dict[tuple[int, int, int], np.ndarray] = {}

    def band(phase: int, results: int, inputs: int) -> np.ndarray:
        if (key := (phase, results, inputs)) not in bands:
            bands.clear()
            size = spaced.itemsize
            place = (margin + phase) * size, (up * size, -down * size)
            bands[key] = np.ndarray((inputs, results), spaced.dtype, spaced, *place).copy()
        return bands[key]

    def multiply(start: int, results: int, blocks: int) -> None:
        at = first + start * down
        oldest = -(-at // up)
        inputs = (at + (results - 1) * down + len(taps) - 1) // up - oldest + 1
        target = windows(out, axis, blocks, period, results, start)
        if inputs <= 0:
            target[...] = 0
            return
        source = windows(x, axis, blocks, step, inputs, oldest)
        matrix = band(oldest * up - at, results, inputs)
        np.matmul(source.swapaxes(across, -2), matrix, out=target.swapaxes(across, -2))

    for start in range(0, min(period, count), rows):
        results = min(rows, period - start)
        blocks = (count - start - results) // period + 1
        if blocks:
            multiply(start, results, blocks)
        if (rest := start + blocks * period) < count:
            multiply(rest, count - rest, 1)
    return out


def _partner(out: np.ndarray, axis: int) -> int:
    """The axis that makes a matrix with a window. `axis` itself stands for its blocks."""
    if axis < out.ndim - 1:
        return out.ndim - 1
    others = (other for other in reversed(range(axis)) if out.shape[other] >= SHORT)
    return next(others, axis)
