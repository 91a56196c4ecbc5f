"""Complex arrays as real views, which is all that kernels index."""

from typing import NamedTuple

from .._problem.layout import COMPLEX_TYPES, Shape, part_type, resized
from .views import CHANNEL, View


class Parts(NamedTuple):
    real: View
    offset: int | None = None
    """From a real part to its imaginary one. None if the array is real."""
    conjugated: bool = False
    """Whether it is read as its conjugate."""

    @classmethod
    def of(cls, view: View) -> "Parts":
        if view.dtype not in COMPLEX_TYPES:
            return cls(view)
        strides = tuple(2 * stride for stride in view.strides)
        return cls(view._replace(strides=strides, dtype=part_type(view.dtype)), 1)

    @classmethod
    def in_channels(cls, view: View) -> "Parts":
        """Of a real array in which two neighbouring channels make a complex one."""
        return cls(every_other(view, CHANNEL), view.strides[CHANNEL])

    @property
    def is_complex(self) -> bool:
        return self.offset is not None

    @property
    def is_paired(self) -> bool:
        """Whether both parts can move in one access."""
        real = self.real
        even = not any(stride % 2 for stride in real.strides)
        return self.offset == 1 and even and real.alignment >= 2 * real.item_size

    def views(self) -> list[View]:
        return [self.real] if self.offset is None else [self.real, self.real.moved(self.offset)]

    def conjugate(self) -> "Parts":
        return self._replace(conjugated=not self.conjugated)

    def as_channels(self) -> View | None:
        """The reverse of `in_channels`, if the layout allows it."""
        real, offset = self.real, self.offset
        if offset is None or (real.shape[CHANNEL] > 1 and real.strides[CHANNEL] != 2 * offset):
            return None
        return real._replace(
            shape=with_parts(real.shape), strides=resized(real.strides, CHANNEL, offset)
        )


def with_parts(shape: Shape, axis: int = CHANNEL) -> Shape:
    return resized(shape, axis, 2 * shape[axis])


def every_other(view: View, axis: int) -> View:
    shape = resized(view.shape, axis, view.shape[axis] // 2)
    return view._replace(shape=shape, strides=resized(view.strides, axis, 2 * view.strides[axis]))
