"""A filter's weights, and the correlation that several kernels compute with them."""

from typing import Any, NamedTuple

import numpy as np

from ..._problem.filters import Taps
from ..._problem.filters.correlation import LEAST_WEIGHT
from ..arguments import Arguments
from ..builder import Builder
from ..views import View
from .frames import Ends, parts_of


class Weights(NamedTuple):
    view: View
    conjugated: bool = False
    skips_zeros: bool = False
    conjugates_value: bool = False

    @classmethod
    def of_taps(cls, builder: Builder, taps: Taps) -> "Weights":
        address = builder.constant(np.array(taps, builder.real_type).tobytes())
        return cls(View(address, (len(taps),), (1,), builder.real_type))

    def configuration(self) -> dict[str, Any]:
        """The further fields of `kernels.Weighted`."""
        return {"weight": self.view.element, "weight_parts": parts_of(self.view)}

    def arguments(self) -> Arguments:
        return {
            "data": self.view.address,
            "imaginary_sign": -1.0 if self.conjugated else 1.0,
            "least": LEAST_WEIGHT if self.skips_zeros else -1.0,
        }

    def correlation(self, frame: Arguments, ends: Ends) -> Arguments:
        source = ends.source(self.conjugates_value)
        return {"frame": frame, "x": source, "weights": self.arguments()}


def in_float32(taps: Taps) -> list[float]:
    """Rounded so as to keep their sum, and with it a smoothed image's. Each moves by few places."""
    rounded, owed = list(taps), 0.0
    for at in sorted(range(len(taps)), key=lambda at: -abs(taps[at])):
        most = abs(taps[at]) * 2.0**-22
        rounded[at] = float(np.float32(taps[at] + min(max(owed, -most), most)))
        owed += taps[at] - rounded[at]
    return rounded


def flipped(view: View, axes: list[int]) -> View:
    strides = tuple(-step if axis in axes else step for axis, step in enumerate(view.strides))
    last = view.moved(sum((view.shape[axis] - 1) * view.strides[axis] for axis in axes))
    return last._replace(strides=strides, alignment=view.item_size)
