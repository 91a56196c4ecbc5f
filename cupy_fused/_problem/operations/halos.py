"""Cuts one axis of a result into spans, and finds the input that each of them needs."""

from collections.abc import Sequence

from ..spans import Run, Span, plain_spans
from .taps import Window, period_of


def convolved_spans(
    window: Window, size: int, result_size: int, edges: Sequence[int], is_transposed: bool
) -> tuple[Span, ...]:
    """Cuts a spatial axis of the result in the proportions in which `edges` cut the input."""
    stride, reach, (before, _) = window.stride, window.reach, window.padding
    cuts = sorted({-(-edge * result_size // size) for edge in edges} - {result_size})
    if not is_transposed:
        # A piece that lay wholly in the padding would have no input.
        cuts = [cut for cut in cuts if stride - reach < cut * stride - before < size]
    if not cuts:
        return (Span(Run(0, result_size), (Run(0, size),), window.padding),)
    find = _transposed if is_transposed else _forward
    return tuple(find(window, size, span.result) for span in plain_spans(result_size, cuts))


def convolved_span(window: Window, size: int, result: Run, is_transposed: bool) -> Span | None:
    """None if the piece would lie wholly in the padding."""
    if is_transposed:
        return _transposed(window, size, result)
    start, stop = _covered(window, result)
    return _forward(window, size, result) if start < size and stop > 0 else None


def _covered(window: Window, result: Run) -> tuple[int, int]:
    start = result.first * window.stride - window.padding[0]
    return start, start + (result.length - 1) * window.stride + window.reach


def _forward(window: Window, size: int, result: Run) -> Span:
    start, stop = _covered(window, result)
    if window.padding_mode not in ("zeros", "replicate"):
        return _periodic(result, start, stop, size, window)
    # This padding needs nothing from afar, so it is left to the piece.
    first, end = max(start, 0), min(stop, size)
    return Span(result, (Run(first, end - first),), (first - start, stop - end))


def _transposed(window: Window, size: int, result: Run) -> Span:
    stride, reach = window.stride, window.reach
    start = result.first + window.padding[0]
    stop = start + result.length
    first = min(max(0, -((reach - 1 - start) // stride)), start // stride, size - 1)
    last = min((stop - 1) // stride, size - 1)
    cropped = start - first * stride, max(0, last * stride + reach - stop)
    return Span(result, (Run(first, last - first + 1),), cropped)


def _periodic(result: Run, start: int, stop: int, size: int, window: Window) -> Span:
    """Reads these coordinates of an axis that is padded without end. They overlap the axis."""
    period = period_of(size, window.padding_mode)
    for shift in (0, period, -period):
        # A piece that needs the whole axis reads it once and pads it, however often it repeats.
        if start + shift <= 0 and stop + shift >= size:
            return Span(result, (Run(0, size),), (-start - shift, stop + shift - size))
    return Span(result, periodic_runs(start, stop, size, window.padding_mode))


def periodic_runs(start: int, stop: int, size: int, mode: str) -> tuple[Run, ...]:
    """What stands at these coordinates of an axis that is mirrored or wrapped without end."""
    period, runs = period_of(size, mode), []
    while start < stop:
        at = start % period
        if at < size:
            runs.append(Run(at, min(size - at, stop - start)))
        else:
            runs.append(
                Run(period - at - (mode == "symmetric"), min(period - at, stop - start), -1)
            )
        start += runs[-1].length
    return tuple(runs)
