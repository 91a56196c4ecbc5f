"""What is compiled into the kernel families of cuda_src/filter/."""

from dataclasses import dataclass

from ..code import Code
from ..kernels import NO_STEPS, Enumerator, Kernel

_PLAIN = Enumerator("plain")
_THREE_TAPS = "PassOf<0, 3, 0, false, false>"


@dataclass(frozen=True, kw_only=True)
class Filtering(Kernel):
    """What the kernels that follow filter/elements.cuh share."""

    rank: int = 4
    fills: bool = True
    repeats: bool = True
    input: str = "float"
    input_parts: int = 1
    output: str = "float"
    pre: Code = NO_STEPS
    post: Code = NO_STEPS


@dataclass(frozen=True, kw_only=True)
class Separable(Filtering):
    file = "filter/separable.cu"
    sheets: str = f"List<{_THREE_TAPS}>"
    terms: str = f"List<TermOf<0, {_THREE_TAPS}, {_THREE_TAPS}>>"
    tap_count: int = 3
    depth_window: int = 3
    row_window: int = 3
    column_window: int = 3
    lanes: int = 1
    parts: int = 1
    tile_rows: int = 16
    tile_columns: int = 64
    groups: int = 3
    group_rows: int = 6
    loads_ahead: int = 8
    stores_runs: bool = True
    rounded: str = "Real"
    earlier: str = "Constant<0>"
    continues: bool = False
    squares: bool = False
    takes_root: bool = False


@dataclass(frozen=True, kw_only=True)
class Weighted(Filtering):
    """What the kernels that follow filter/correlation.cuh share."""

    weight: str = "float"
    weight_parts: int = 1


@dataclass(frozen=True, kw_only=True)
class Direct(Weighted):
    file = "filter/direct.cu"
    integral: bool = False


@dataclass(frozen=True, kw_only=True)
class Dense(Weighted):
    file = "filter/dense.cu"
    tensor_cores: bool = False
    folded: bool = False
    shifts_stacks: bool = False
    flushes: bool = False
    tile_rows: int = 64
    tile_columns: int = 64
    window_rows: int = 3
    window_columns: int = 3
    chunk_rows: int = 3
    halo: int = 4
    table_pitch: int = 4


@dataclass(frozen=True, kw_only=True)
class Cut(Weighted):
    file = "filter/cut.cu"
    resident_blocks: int = 3
    of_weights: bool = False
    pairs: bool = False
    halves: bool = False


@dataclass(frozen=True, kw_only=True)
class Products(Kernel):
    file = "filter/products.cu"
    rounds: int = 4


@dataclass(frozen=True, kw_only=True)
class Join(Weighted):
    file = "filter/join.cu"
    pairs: bool = False
    halves: bool = False
    repairs: bool = False


@dataclass(frozen=True, kw_only=True)
class Resample(Weighted):
    file = "filter/resample.cu"
    extension: Enumerator = _PLAIN
    staged: bool = True
    results: int = 4


FAMILIES: tuple[type[Kernel], ...] = (Separable, Direct, Dense, Cut, Products, Join, Resample)
