"""A filter's arrays and axes, as cuda_src/filter/frame.cuh and elements.cuh take them."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from ..._problem.layout import COMPLEX_TYPES, Shape, dense_strides
from ..._problem.operations.taps import PERIODIC_MODES, period_of
from ..arguments import Address, Arguments, Scalar, Struct
from ..builder import Builder
from ..chains import Chain, chain_arguments, chain_code
from ..launch import SCRATCH, divisor
from ..views import INNER, View

# Lower ranks share the kernels of this one.
_LEAST_RANK = 4

# Each takes 176 bytes of a kernel's 4 KB of arguments.
MOST_AXES = 12


class Job(NamedTuple):
    """From `x` to `out`, which has its rank. Neither chain has a complex value."""

    x: View
    out: View
    pre: Chain
    post: Chain
    fill: tuple[Scalar | float, Scalar | float]

    @property
    def fills_with_zero(self) -> bool:
        return not any(isinstance(part, Scalar) or part for part in self.fill)

    @property
    def input_parts(self) -> int:
        return 2 if parts_of(self.out) == 2 and self.fill[1] != 0 else parts_of(self.x)

    @property
    def order(self) -> list[int]:
        """The axes from the slowest in `out` to the fastest. Those of one result come first."""
        moving = self.out.axes_in_memory()
        return [*(axis for axis in range(len(self.out.shape)) if axis not in moving), *moving]

    def temporary(self, shape: Shape, dtype: str) -> View:
        """Without its memory yet. It lies as `out` does."""
        return View(Address(SCRATCH), shape, dense_strides(shape, self.order), dtype)


class Line(NamedTuple):
    """See `Axis` of filter/frame.cuh."""

    axes: Shape = ()
    """Those of the job that it stands for."""
    size: int = 1
    length: int = 1
    first: int = 0
    taps: int = 1
    mode: str = ""
    """Empty where only the idle part of a tile lies outside."""
    x_stride: int = 0
    out_stride: int = 0
    tap_stride: int = 0
    paired_stride: int = 0

    @property
    def is_plain(self) -> bool:
        """Whether each result takes one element, which exists."""
        return self.taps == 1 and 0 <= self.first <= self.size - self.length

    def continued_by(self, inner: "Line") -> bool:
        whole = inner.is_plain and inner.size == inner.length
        strides = zip(self._strides, inner._strides, strict=True)
        return whole and all(own == other * inner.size for own, other in strides)

    def joined(self, inner: "Line") -> "Line":
        """With a line that continues it."""
        size, length, first = (inner.size * each for each in (self.size, self.length, self.first))
        return inner._replace(axes=self.axes + inner.axes, size=size, length=length, first=first)

    def arguments(self, parts: int, part_step: int) -> Arguments:
        period = period_of(self.size, self.mode) if self.mode in PERIODIC_MODES else 1
        return Struct(
            "Axis",
            size=self.size,
            length=self.length,
            first=self.first,
            taps=self.taps,
            x_stride=self.x_stride,
            out_stride=self.out_stride,
            tap_stride=self.tap_stride,
            paired_stride=self.paired_stride,
            fills=int(self.mode == "constant"),
            mirror=period - (self.mode == "symmetric"),
            period=divisor(period),
            parts=divisor(parts),
            part_step=divisor(part_step),
        )

    @property
    def _strides(self) -> Shape:
        return self.x_stride, self.out_stride, self.paired_stride


def parts_of(view: View) -> int:
    return 2 if view.dtype in COMPLEX_TYPES else 1


def allocated(builder: Builder, view: View) -> View:
    return view._replace(address=builder.allocate(prod(view.shape) * view.item_size))


def lines_of(job: Job, given: Mapping[int, Line], kept: Iterable[int] = ()) -> list[Line]:
    """In the job's order. Plain ones merge, but for the `kept` axes.

    `given` has what the arrays do not tell: `first`, the taps, the mode and the weights' strides.
    """
    lines: list[Line] = []
    apart = {(axis,) for axis in kept}
    for axis in job.order:
        line = given.get(axis, Line())._replace(
            axes=(axis,),
            size=job.x.shape[axis],
            length=job.out.shape[axis],
            x_stride=job.x.strides[axis],
            out_stride=job.out.strides[axis],
        )
        if line.axes in apart or not line.is_plain:
            lines.append(line)
        elif line.size > 1:
            merges = lines and lines[-1].is_plain and lines[-1].axes not in apart
            merges = merges and lines[-1].continued_by(line)
            lines.append(lines.pop().joined(line) if merges else line)
    if len(lines) > MOST_AXES:
        raise ValueError(
            f"on a GPU, a filter takes at most {MOST_AXES} axes that it filters or that have no "
            f"common stride, but this call has {len(lines)}"
        )
    return lines


class Frame:
    """Lines in the kernel's order, which ends with the depth, the rows and the columns."""

    def __init__(self, job: Job, lines: Sequence[Line]) -> None:
        self.job = job
        self.lines = [*[Line()] * (_LEAST_RANK - len(lines)), *lines]
        self.depth, self.rows, self.columns = self.lines[-3:]

    @classmethod
    def around(cls, job: Job, lines: Sequence[Line], *last: Line) -> "Frame":
        return cls(job, [*(line for line in lines if line not in last), *last])

    @property
    def stacks(self) -> int:
        return prod(line.length for line in self.lines[:-3])

    def arguments(self, *last_parts: int) -> Arguments:
        """Given the parts of the last lines. The others have one for each result.

        Neighbours in memory are neighbours in the count.
        """
        parts = [*(line.length for line in self.lines[: -len(last_parts) or None]), *last_parts]
        steps, step = {}, 1
        for at in sorted(range(len(parts)), key=lambda at: abs(self.lines[at].out_stride)):
            steps[at], step = step, step * parts[at]
        axes = [line.arguments(parts[at], steps[at]) for at, line in enumerate(self.lines)]
        return {"axes": axes}

    def folded(self, builder: Builder, view: View) -> View:
        """An operand, by the `Site`s that the kernel makes."""
        axes = tuple(axis for line in self.lines for axis in line.axes)
        inner = len(axes) - len(self.columns.axes)
        return builder.fold(view.permuted(axes), (inner - len(self.rows.axes), inner))

    def ends(self, builder: Builder) -> "Ends":
        pre, post = (
            [step.with_operands(lambda view: self.folded(builder, view)) for step in chain]
            for chain in (self.job.pre, self.job.post)
        )
        return Ends(self.job._replace(pre=pre, post=post), self.lines)


class Ends(NamedTuple):
    """The `Source` and the `Sink` of a job whose operands are folded."""

    job: Job
    lines: Sequence[Line]

    def configuration(self, run: int = 1) -> dict[str, Any]:
        """The fields of `kernels.Filtering`."""
        modes = {line.mode for line in self.lines if line.mode} or {"replicate"}
        return {
            "rank": len(self.lines),
            "fills": "constant" in modes,
            "repeats": modes != {"constant"},
            "input": self.job.x.element,
            "input_parts": self.job.input_parts,
            "output": self.job.out.element,
            "pre": chain_code(self.job.pre),
            "post": chain_code(self.job.post, INNER, run),
        }

    def source(self, conjugated: bool = False) -> Arguments:
        return {
            "data": self.job.x.address,
            "fill": list(self.job.fill),
            "imaginary_sign": -1.0 if conjugated else 1.0,
            "pre": chain_arguments(self.job.pre),
        }

    def sink(self) -> Arguments:
        return {"out": {"data": self.job.out.address}, "post": chain_arguments(self.job.post)}
