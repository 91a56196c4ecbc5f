"""What is compiled into the families of norm/."""

from dataclasses import dataclass

from ..code import Code
from ..kernels import FLOATS, NO_STEPS, PER_CHANNEL, Kernel


@dataclass(frozen=True, kw_only=True)
class Summing(Kernel):
    """What the kernels that follow norm/lines.cuh share."""

    input: str = FLOATS
    pooled: bool = True
    across_channels: bool = False
    lanes: int = 32
    run: int = 4
    runs: int = 8


@dataclass(frozen=True, kw_only=True)
class Statistics(Summing):
    file = "norm/statistics.cu"
    pre: Code = NO_STEPS
    centred: bool = True


@dataclass(frozen=True, kw_only=True)
class Finalize(Kernel):
    file = "norm/finalize.cu"
    weight: str = PER_CHANNEL
    bias: str = PER_CHANNEL
    updates: bool = False
    mean: str = PER_CHANNEL
    variance: str = PER_CHANNEL
    group_threads: int = 256


@dataclass(frozen=True, kw_only=True)
class Recall(Kernel):
    file = "norm/recall.cu"
    mean: str = PER_CHANNEL
    variance: str = PER_CHANNEL
    weight: str = PER_CHANNEL
    bias: str = PER_CHANNEL


@dataclass(frozen=True, kw_only=True)
class Update(Kernel):
    file = "norm/update.cu"
    in_place: bool = True
    mean: str = PER_CHANNEL
    variance: str = PER_CHANNEL


@dataclass(frozen=True, kw_only=True)
class Apply(Kernel):
    file = "norm/apply.cu"
    input: str = FLOATS
    output: str = FLOATS
    steps: Code = NO_STEPS
    across_channels: bool = False
    long_lines: bool = True
    run: int = 4
    runs: int = 4


@dataclass(frozen=True, kw_only=True)
class RowHolding(Kernel):
    """What the kernels that keep a row on chip share."""

    input: str = FLOATS
    output: str = FLOATS
    weight: str = "Constant<1>"
    centred: bool = True
    across_blocks: bool = False
    row_threads: int = 32
    run: int = 4
    runs: int = 8
    remembered_runs: int = 0
    prefetch_runs: int = 0

    @property
    def cooperative(self) -> bool:
        return self.across_blocks


@dataclass(frozen=True, kw_only=True)
class Rows(RowHolding):
    file = "norm/rows.cu"
    bias: str = "Constant<0>"
    pre: Code = NO_STEPS
    post: Code = NO_STEPS
    many_channels: bool = False
    across_warps: bool = False
    early_runs: int = 0


FAMILIES: tuple[type[Kernel], ...] = (Statistics, Finalize, Recall, Update, Apply, Rows)
