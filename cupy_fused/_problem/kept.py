"""An array that a recorded call leaves for its gradients."""

from typing import NamedTuple

from .layout import Layout, Shape, axis_order, dense_strides


class Kept(NamedTuple):
    value: int
    """Its index in the problem's graph."""
    kind: str
    """Its "elements", the call's "result", or a norm's table for the "batch" or each "sample".

    Or the "sums" that a norm's gradient needs, which a later call's `Errand` has taken."""
    follows_result: bool
    """Whether the value has the shape and layout of the result, or else those of `x`."""
    dtype: str

    @property
    def is_result(self) -> bool:
        return self.kind == "result"

    @property
    def is_table(self) -> bool:
        return self.kind in ("batch", "sample")

    def layout(self, shape: Shape, channels_last: bool) -> Layout:
        """Given those of what it follows. A table has four numbers for each channel."""
        if self.is_table:
            sets = shape[0] if self.kind == "sample" else 1
            return Layout((4 * sets * shape[1],), (1,), self.dtype)
        strides = dense_strides(shape, axis_order(len(shape), channels_last))
        return Layout(shape, strides, self.dtype)
