"""What is compiled into the families of grad/."""

from dataclasses import dataclass

from ..._problem.values import ENTRY
from ..code import Code
from ..kernels import FLOATS, NO_STEPS, PER_CHANNEL, Kernel
from ..norm.kernels import RowHolding, Summing

_THREE_TIMES_THE_VALUE = Code(results=(ENTRY,) * 3)


@dataclass(frozen=True, kw_only=True)
class Sums(Summing):
    file = "grad/sums.cu"
    steps: Code = _THREE_TIMES_THE_VALUE
    sum: str = "float"
    product: str = "float"
    stores_sums: bool = True
    stores_products: bool = True
    measures: bool = False
    centred: bool = True
    stores_gradient: bool = False
    output: str = FLOATS


@dataclass(frozen=True, kw_only=True)
class Correction(Kernel):
    file = "grad/correction.cu"
    weight: str = PER_CHANNEL
    centred: bool = True
    late: bool = False
    rewrites: bool = False
    pooled: bool = True
    sum: str = "float"
    product: str = "float"
    group_threads: int = 32


@dataclass(frozen=True, kw_only=True)
class RowGradients(RowHolding):
    file = "grad/rows.cu"
    upstream: str = FLOATS
    sums: str = FLOATS
    products: str = FLOATS
    stores_sums: bool = True
    stores_products: bool = True
    surplus: bool = False
    batch: int = 1


@dataclass(frozen=True, kw_only=True)
class WeightSumming(Kernel):
    """What the kernels that follow grad/factors.cuh share."""

    sums_dense: bool = False
    sums_shifted: bool = False


@dataclass(frozen=True, kw_only=True)
class Factoring(WeightSumming):
    """Those of them whose threads read the factors."""

    dense_pre: Code = NO_STEPS
    shifted_pre: Code = NO_STEPS
    dense: str = "Factor<float, DensePre, 2, kZeros, 1>"
    shifted: str = "Factor<float, ShiftedPre, 2, kZeros, 1>"


@dataclass(frozen=True, kw_only=True)
class WeightDirect(Factoring):
    file = "grad/weight_direct.cu"
    threads: int = 128
    lanes: int = 32
    taps: int = 9


@dataclass(frozen=True, kw_only=True)
class WeightTiled(Factoring):
    file = "grad/weight_tiled.cu"
    operands: str = "Tf32Operands"
    row_units: int = 2
    line_units: int = 1
    dense_batch: int = 4
    shifted_batch: int = 4


@dataclass(frozen=True, kw_only=True)
class WeightCopied(WeightSumming):
    file = "grad/weight_copied.cu"
    starts_early: bool = True
    threads: int = 288
    operands: str = "HalfOperands<Format::kHalf>"
    rank: int = 2
    panels: int = 4
    depth: int = 64

    @property
    def needs_hopper(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class WeightTurn(Kernel):
    file = "grad/weight_turn.cu"
    input: str = FLOATS
    output: str = "Tensor<Half, kAny, kOne, kAny, kPacked>"
    steps: Code = NO_STEPS
    run: int = 4


@dataclass(frozen=True, kw_only=True)
class WeightStaged(Factoring):
    file = "grad/weight_staged.cu"
    starts_early: bool = True
    threads: int = 512
    producers: int = 1
    producer_registers: int = 104
    consumer_registers: int = 136
    width: int = 64
    blocks: int = 3
    at_once: int = 1
    dense_load: str = "LoadShape<1, 8, 1, false, kCarefully>"
    shifted_load: str = "LoadShape<1, 8, 1, false, kCarefully>"

    @property
    def needs_hopper(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class WeightDepthwise(Factoring):
    file = "grad/weight_depthwise.cu"
    threads: int = 128
    row_taps: int = 3
    column_taps: int = 3
    row_stride: int = 1
    column_stride: int = 1
    columns: int = 4


@dataclass(frozen=True, kw_only=True)
class WeightMerge(Kernel):
    file = "grad/weight_merge.cu"
    output: str = "float"
    rank: int = 3
    run: int = 4
    packed: bool = False


FAMILIES: tuple[type[Kernel], ...] = (
    Sums,
    Correction,
    RowGradients,
    WeightDirect,
    WeightTiled,
    WeightCopied,
    WeightTurn,
    WeightStaged,
    WeightDepthwise,
    WeightMerge,
)
