"""What a convolution's kernel can take over of the step that follows; see conv/shrink.cuh."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple, TypeVar

from ..._problem.layout import Shape
from ..._problem.operations import (
    AveragePooling,
    MaxPooling,
    NormAlong,
    Pool,
    Reduction,
    SoftmaxAlong,
)
from ..._problem.operations.taps import Window
from ..._problem.values import Operation
from ..arguments import Scalar
from ..chains import Chain
from ..launch import ceil_div
from ..views import CHANNEL, View

Each = TypeVar("Each")

NOTHING, POSITIONS, WINDOWS = "nothing", "all positions", "windows"
SOME_CHANNELS, ALL_CHANNELS = "some channels", "all channels"

WARP_CHANNELS = 16

# Along one axis, and in all. A thread holds a window's values at once.
_MOST_TAPS = 8
_MOST_WINDOW_TAPS = 64

# The windows with which a reduction begins, along a row or across rows. More rows would leave a
# tile too few columns.
_REDUCED_COLUMNS = 8
_REDUCED_ROWS = 4


class Pooled(NamedTuple):
    """The windows along one axis."""

    taps: int = 1
    stride: int = 1
    padding: int = 0

    @property
    def is_plain(self) -> bool:
        return self.taps == self.stride and not self.padding


class Shrinking(NamedTuple):
    """The same at all sizes of a layer, but for `ragged`."""

    scope: str = NOTHING
    kind: str = "sum"
    keeps: bool = True
    """Whether the result is stored at its full size."""
    windows: tuple[Pooled, ...] = (Pooled(),) * 3
    """For the axes of a pass."""
    ragged: bool = True
    """Whether a window may reach beyond the result."""
    swaps: bool = False
    """Whether the pass exchanges depth and height, so that a tile's rows lie along the depth."""

    @property
    def taps(self) -> int:
        return prod(each.taps for each in self.windows)

    def stored(self, bundle: int) -> float:
        """The share of the result's elements that reach memory."""
        if self.scope == WINDOWS:
            return 1 / prod(each.stride for each in self.windows)
        return bundle / WARP_CHANNELS if self.scope == SOME_CHANNELS else float(self.keeps)

    def along(self, rank: int) -> tuple[Pooled, ...]:
        """For the result's axes."""
        return swapped(self.windows) if self.swaps else self.windows[-rank:]


WHOLE = Shrinking()
MEASURING = Shrinking(keeps=False)
"""For a norm's statistics alone."""


class Shrunk(NamedTuple):
    """What takes the place of the result."""

    out: View
    after: Chain = ()
    share: float = 1.0
    """Of a window's total."""
    eps: Scalar | float = 0.0


def swapped(axes: tuple[Each, ...]) -> tuple[Each, ...]:
    return axes[1], axes[0], axes[2]


def shrinkings_of(op: Operation, shape: Shape) -> Iterator[Shrinking]:
    """The ways to begin or do `op` on a value of this shape. No kernel may have one of them."""
    if isinstance(op, Pool):
        yield from _of_pool(op, shape)
    elif isinstance(op, Reduction):
        yield from _of_reduction(op, shape)
    elif isinstance(op, SoftmaxAlong) and op.axes == (CHANNEL,):
        yield Shrinking(ALL_CHANNELS, "softmax")
    elif isinstance(op, NormAlong) and op.axes == (CHANNEL,):
        yield Shrinking(ALL_CHANNELS, "layer norm" if op.centred else "rms norm")


def over_positions(op: Operation, shape: Shape) -> Shrinking | None:
    if not isinstance(op, Reduction) or op.kind == "logsumexp":
        return None
    covers = {*range(2, len(shape))} <= {*op.axes}
    return Shrinking(POSITIONS, _kind_of(op), keeps=False) if covers else None


def _kind_of(op: Reduction) -> str:
    return "sum" if op.kind == "mean" else op.kind


def _of_reduction(op: Reduction, shape: Shape) -> Iterator[Shrinking]:
    if whole := over_positions(op, shape):
        yield whole
    if CHANNEL in op.axes and shape[CHANNEL] > 1:
        yield Shrinking(SOME_CHANNELS, _kind_of(op), keeps=False)
    for axis in (axis for axis in op.axes if axis > CHANNEL and op.kind != "logsumexp"):
        is_last = axis == len(shape) - 1
        taps = _REDUCED_COLUMNS if is_last else _REDUCED_ROWS
        one, other = Pooled(taps, taps), Pooled()
        windows = (other, other, one) if is_last else (other, one, other)
        if shape[axis] >= 2 * taps:
            yield Shrinking(WINDOWS, _kind_of(op), False, windows, swaps=axis == len(shape) - 3)


def _of_pool(op: Pool, shape: Shape) -> Iterator[Shrinking]:
    """Along the last axis, the last two, or all three."""
    windows: tuple[Pooled, ...] = ()
    ragged, is_max = False, isinstance(op, MaxPooling)
    axes = zip(op.windows, shape[2:], op.shape(shape)[2:], strict=True)
    for window, size, count in reversed(list(axes)):
        before = window.padding[0]
        ragged |= before > 0 or (count - 1) * window.stride + window.taps > size
        pooled = Pooled(window.taps, window.stride, before)
        fits = window.stride <= window.taps <= min(_MOST_TAPS, 2 * window.stride - 1)
        if not fits or window.dilation > 1 or (ragged and not is_max):
            return
        windows = pooled, *windows
        padded = (Pooled(),) * (3 - len(windows)) + windows
        found = Shrinking(WINDOWS, "max" if is_max else "sum", False, padded, ragged)
        if pooled.taps > 1 and found.taps <= _MOST_WINDOW_TAPS:
            yield found


def pooled_shape(op: Operation, shape: Shape, shrinking: Shrinking) -> Shape:
    """After the windows."""
    final = op.shape(shape) if isinstance(op, Pool) else None
    sizes = (
        size if each.taps == 1 else final[axis] if final else ceil_div(size, each.taps)
        for axis, (size, each) in enumerate(
            zip(shape[2:], shrinking.along(len(shape) - 2), strict=True), 2
        )
    )
    return *shape[:2], *sizes


def rest_of(op: Pool, shrinking: Shrinking) -> Pool | None:
    """The pool along the axes that the windows leave out. None if there is nothing to do."""
    idle = Window(1, 1, 1, (0, 0), op.windows[0].padding_mode)
    done = [each.taps > 1 for each in shrinking.along(len(op.windows))]
    windows = tuple(idle if a else window for a, window in zip(done, op.windows, strict=True))
    if all((each.taps, each.stride, each.padding) == (1, 1, (0, 0)) for each in windows):
        return None
    if isinstance(op, AveragePooling):
        counted = tuple((0, 0) if a else pair for a, pair in zip(done, op.counted, strict=True))
        return replace(op, windows=windows, counted=counted)
    return replace(op, windows=windows)
