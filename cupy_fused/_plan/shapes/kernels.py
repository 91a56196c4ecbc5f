"""What is compiled into the families of cuda_src/shapes/."""

from dataclasses import dataclass

from ..code import Code
from ..kernels import FLOATS, NO_STEPS, Enumerator, Kernel


@dataclass(frozen=True)
class PerAxis:
    values: tuple[int, ...]

    def __str__(self) -> str:
        return f"PerAxis<{', '.join(map(str, self.values))}>"


_ZEROS, _ONES, _TWOS = (PerAxis((value, value)) for value in range(3))
_MAX, _NEAREST, _SUM = map(Enumerator, ("max", "nearest", "sum"))


@dataclass(frozen=True, kw_only=True)
class Shaping(Kernel):
    kind: Enumerator
    input: str = FLOATS
    output: str = FLOATS
    pre: Code = NO_STEPS
    post: Code = NO_STEPS
    across_channels: bool = False


@dataclass(frozen=True, kw_only=True)
class Windowed(Shaping):
    """What the kernels that follow shapes/places.cuh share."""

    rank: int = 2
    results: int = 4
    rounds: int = 2
    taps: PerAxis = _TWOS
    strides: PerAxis = _TWOS
    dilations: PerAxis = _ONES
    paddings: PerAxis = _ZEROS


@dataclass(frozen=True, kw_only=True)
class Pool(Windowed):
    file = "shapes/pool.cu"
    kind: Enumerator = _MAX
    overhangs: PerAxis = _ZEROS
    slides: bool = True
    run: int = 4
    loads: int = 2
    rows_at_once: int = 2


@dataclass(frozen=True, kw_only=True)
class Spread(Windowed):
    file = "shapes/spread.cu"
    kind: Enumerator = _NEAREST
    winners: str = "Constant<0>"
    aligns_corners: bool = False
    terms: PerAxis = _ONES
    terms_at_once: int = 1


@dataclass(frozen=True, kw_only=True)
class Lines(Shaping):
    file = "shapes/lines.cu"
    kind: Enumerator = _SUM
    turns: bool = False
    sharers: int = 32
    run: int = 4
    runs: int = 8


FAMILIES: tuple[type[Kernel], ...] = (Pool, Spread, Lines)
