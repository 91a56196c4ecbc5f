"""One axis of a pass, with the phases that it has of a transposed convolution."""

from typing import NamedTuple

from ..arguments import Arguments, Struct
from ..launch import divisor


class Phasing(NamedTuple):
    """The phases or bundles of an axis that share a launch; see `PhaseAxis` of conv/phases.cuh."""

    phases: int = 1
    stride: int = 1
    first_place: int = 0
    place_step: int = 0
    long_phases: int = 1
    full_places: int = 1
    first_skip: int = 0
    most_skip: int = 0
    tap_step: int = 0


class Axis(NamedTuple):
    """See `Axis` of conv/geometry.cuh."""

    input_size: int = 1
    output_size: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    input_stride: int = 0
    output_step: int = 0
    tap_stride: int = 0
    first_tap_offset: int = 0
    first_output_offset: int = 0
    tap_counts: tuple[int, ...] = (1,)
    """Those that occur in the phases of the axis, which share their kernels."""
    bundle: int = 1
    """So many phases are computed at once; see conv/tiled/bundles.cuh."""
    short_phases: int = 0
    """Those of them that lack the first tap."""
    phasing: Phasing = Phasing()

    @property
    def least_padding(self) -> int:
        return self.padding - self.phasing.most_skip

    @property
    def mean_taps(self) -> float:
        return self.taps - 1 + self.phasing.long_phases / self.phasing.phases

    @property
    def place_stride(self) -> int:
        """In the result's inner index, between neighbouring outputs of all its phases."""
        return self.output_step // self.phasing.stride

    @property
    def places(self) -> int:
        """From the first output of its phases to the end of the result."""
        return (self.output_size - 1) * self.phasing.stride + self.phasing.full_places

    def phase_arguments(self) -> Arguments:
        phasing = self.phasing
        return Struct(
            "PhaseAxis",
            count=divisor(phasing.phases),
            stride=divisor(phasing.stride),
            first_place=phasing.first_place,
            place_step=phasing.place_step,
            long_phases=phasing.long_phases,
            full_places=phasing.full_places,
            first_skip=phasing.first_skip,
            tap_step=phasing.tap_step,
            tap_stride=self.tap_stride,
            place_stride=self.place_stride,
        )

    def arguments(self) -> Arguments:
        return Struct(
            "Axis",
            input_size=self.input_size,
            output_size=self.output_size,
            taps=self.taps,
            stride=self.stride,
            dilation=self.dilation,
            padding=self.padding,
            input_stride=self.input_stride,
            output_step=self.output_step,
        )
