"""Adds the gradient of what stands beyond an axis to the elements that it was made from.

Slices and sums do that in a fixed order, which PyTorch's indexed additions would not.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

Share = tuple[bool, int, Tensor]
"""Whether it goes to the far end; how many elements it skips there; its terms, going inwards."""


def folded(
    gradient: Tensor, axis: int, before: int, size: int, mode: str, line_length: int | None = None
) -> Tensor:
    """A view of the `size` elements after `before`, which are changed in place."""
    lines = gradient.movedim(axis, 0)
    inside = lines[before : before + size]
    for is_last, outside in (False, lines[:before].flip(0)), (True, lines[before + size :]):
        shares = _shares(outside, size, mode, line_length or size) if len(outside) else ()
        for is_far, skipped, terms in shares:
            if is_far == is_last:
                inside[skipped : skipped + len(terms)].add_(terms)
            else:
                inside[size - skipped - len(terms) : size - skipped].add_(terms.flip(0))
    return inside.movedim(0, axis)


def _shares(outside: Tensor, size: int, mode: str, line_length: int) -> Iterator[Share]:
    """`outside` starts beside the axis, and leads away from it."""
    if mode == "replicate" or (size == 1 and mode != "antisymmetric"):
        yield False, 0, _total(outside)
    elif mode == "circular":
        yield True, 0, _wrapped(outside, size)
    elif mode in ("smooth", "line"):
        slope = _total(outside * _distances(outside)) / (line_length - 1 if mode == "line" else 1)
        yield False, 0, _total(outside) + slope
        yield mode == "line", int(mode == "smooth"), -slope
    else:
        skipped = int(mode in ("reflect", "antireflect"))
        period = _wrapped(outside, 2 * (size - skipped))
        near, far = period[: size - skipped], period[size - skipped :]
        yield False, skipped, -near if mode.startswith("anti") else near
        yield True, skipped, far
        if mode == "antireflect":  # Each turn adds twice the end that it is mirrored in.
            turns = (_distances(outside) + size - 2) // (size - 1)
            yield False, 0, _total(outside * ((turns + 1) // 2 * 2))
            yield True, 0, -_total(outside * (turns // 2 * 2))


def _total(lines: Tensor) -> Tensor:
    return lines.sum(0, keepdim=True)


def _distances(outside: Tensor) -> Tensor:
    count = len(outside)
    return torch.arange(1, count + 1, device=outside.device).view(count, *[1] * (outside.ndim - 1))


def _wrapped(lines: Tensor, period: int) -> Tensor:
    """The sums of those that are whole periods apart."""
    whole = len(lines) // period * period
    if not whole:
        return lines
    sums = lines[:whole].unflatten(0, (-1, period)).sum(0)
    sums[: len(lines) - whole].add_(lines[whole:])
    return sums
