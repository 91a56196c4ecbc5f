"""What is compiled into each kernel family.

A configuration's fields become the `Config` struct of its .cu file, which explains them. The
defaults are the configurations that are loaded at import.
"""

from dataclasses import dataclass, field, fields
from typing import ClassVar

from .._problem.values import ENTRY
from . import sources
from .arguments import ArgumentLayout
from .code import Code, definition_of

FLOATS = "Tensor<float, kAny, kAny, kOne, kPacked>"
PER_CHANNEL = "Tensor<float, kZero, kOne, kZero, kPacked>"
NO_STEPS = Code()
_THREE_TIMES_THE_VALUE = Code(results=(ENTRY,) * 3)

_NOT_IN_CONFIG = ("index", "real", "resident_blocks", "in_place", "argument_layout")


@dataclass(frozen=True)
class Enumerator:
    name: str

    def __str__(self) -> str:
        return f"k{self.name.title().replace(' ', '')}"


@dataclass(frozen=True)
class MmaCore:
    def __str__(self) -> str:
        return "MmaCore"


@dataclass(frozen=True)
class WgmmaCore:
    loader_registers: int

    def __str__(self) -> str:
        return f"WgmmaCore<{self.loader_registers}>"


@dataclass(frozen=True, kw_only=True)
class Part:
    """Of a kernel: the class template of this name, with settings of its own."""


@dataclass(frozen=True, kw_only=True)
class Kernel:
    file: ClassVar[str]

    index: str = "int"
    real: str = "float"
    threads: int = 256
    resident_blocks: int = 1
    """Caps the registers, so that this many blocks fit on a multiprocessor."""
    in_place: bool = False
    """Whether it writes an array that it also reads."""
    argument_layout: ArgumentLayout | None = field(default=None, repr=False)
    """Of the launch's arguments, which the source checks against `Args`. Defaults have none."""

    @property
    def name(self) -> str:
        return self.file.removesuffix(".cu").replace("/", "_")

    @property
    def needs_hopper(self) -> bool:
        return False

    @property
    def cooperative(self) -> bool:
        return False

    @property
    def waits_by_itself(self) -> bool:
        """For the kernel before it to end. It may then be started sooner."""
        return False

    @property
    def definitions(self) -> str:
        """Of the user's expressions."""
        used = (each for code in self._codes().values() for each in code.expressions())
        return "".join(map(definition_of, dict.fromkeys(used)))

    def source(self) -> str:
        return self.around(sources.text_of(self.file))

    def preamble(self) -> str:
        """Stands first, so that the user's code cannot come to depend on the kernels' names."""
        return f"using Real = {self.real};\n{self.definitions}"

    def around(self, text: str) -> str:
        """The few lines that instantiate the family's text."""
        members = "".join(
            _member(each.name, getattr(self, each.name))
            for each in fields(self)
            if each.name not in _NOT_IN_CONFIG
        )
        formulas = "".join(code.formula(_formula(name)) for name, code in self._codes().items())
        checks = self.argument_layout.checks() if self.argument_layout else ""
        return (
            f"{self.preamble()}using Index = {self.index};\n"
            f"[[maybe_unused]] constexpr bool kInPlace = {str(self.in_place).lower()};\n{text}\n"
            f"{formulas}struct Config {{\n{members}}};\n{checks}"
            'extern "C" __global__ void '
            f"__launch_bounds__({self.threads}, {self.resident_blocks})\n"
            f"{self.name}(const __grid_constant__ Args<Config> args) {{\n  run(args);\n}}\n"
        )

    def _codes(self) -> dict[str, Code]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Code)}


def _camel(name: str) -> str:
    return name.title().replace("_", "")


def _formula(name: str) -> str:
    return f"{_camel(name)}Formula"


def _member(name: str, value: object) -> str:
    """Numbers and enumerators become constants. Anything else prints as a type."""
    camel = _camel(name)
    if isinstance(value, Code):
        return f"  using {camel} = ::Steps<{_formula(name)}>;\n"
    if isinstance(value, Part):
        members = "".join(f"  {_member(*each)}" for each in vars(value).items())
        return (
            f"  struct {camel}Settings {{\n{members}  }};\n"
            f"  using {camel} = {type(value).__name__}<Config>;\n"
        )
    if not isinstance(value, int | Enumerator):
        return f"  using {camel} = {value};\n"
    literal = str(value).lower() if isinstance(value, bool) else value
    return f"  static constexpr auto k{camel} = {literal};\n"


@dataclass(frozen=True, kw_only=True)
class Copy(Kernel):
    file = "common/copy.cu"
    rank: int = 4
    element_bytes: int = 4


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
class ComplexSteps(Kernel):
    file = "steps/complex.cu"
    input: str = "Array<float, kPaired>"
    output: str = "Array<float, kApart>"
    operations: str = "InTurn<>"
    value: str = "Real"
    rank: int = 3
    elements: int = 4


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


@dataclass(frozen=True, kw_only=True)
class Convolving(Kernel):
    """What the convolution kernels share."""

    input: str = "float"
    output: str = FLOATS
    pre: Code = NO_STEPS
    post: Code = NO_STEPS
    rank: int = 2
    padding: Enumerator = Enumerator("zeros")
    output_run: int = 1
    whole_patches: bool = True
    measures: bool = False


@dataclass(frozen=True, kw_only=True)
class Direct(Convolving):
    file = "conv/direct.cu"
    weight: str = "float"
    channels: int = 4
    positions: int = 4


@dataclass(frozen=True, kw_only=True)
class Shrinker(Part):
    scope: Enumerator = Enumerator("nothing")
    kind: Enumerator = Enumerator("sum")
    keeps: bool = True
    planes: int = 1
    rows: int = 1
    columns: int = 1
    stride: int = 1
    padding: int = 0
    lead: int = 0
    ragged: bool = True


@dataclass(frozen=True, kw_only=True)
class Shrinkable(Convolving):
    """What the kernels that follow conv/shrink.cuh share."""

    after: Code = NO_STEPS
    shrink: Shrinker = Shrinker()


@dataclass(frozen=True, kw_only=True)
class Sliding(Shrinkable):
    file = "conv/sliding.cu"
    weight: str = "float"
    loads: str = "Move<1, 1, 1, 4, 4>"
    stores: str = "Move<1, 1, 1, 4, 4>"
    channels: int = 1
    rows: int = 4
    window_rows: int = 3
    window_columns: int = 3
    row_stride: int = 1
    column_stride: int = 1
    row_dilation: int = 1
    column_dilation: int = 1
    skew: int = 0
    flushes: bool = False


@dataclass(frozen=True, kw_only=True)
class Narrow(Kernel):
    file = "conv/narrow.cu"


@dataclass(frozen=True, kw_only=True)
class Pack(Kernel):
    file = "conv/pack.cu"
    weight: str = "float"
    bundle: int = 1
    long_phases: int = 1
    phase_spacing: int = 1
    last_phase: int = 0
    phases_outermost: bool = False
    staggers: bool = False
    operands: str = "Tf32Operands"
    slab_chunks: int = 2
    channel_blocks: int = 1
    resident_weights: bool = False


@dataclass(frozen=True, kw_only=True)
class Stager(Part):
    chunk_pitch: int = 256
    ways: int = 1
    positions: int = 2
    batch: int = 4
    run: int = 1
    whole_slabs: bool = True
    unbroken: bool = False
    channels_last: bool = False


@dataclass(frozen=True, kw_only=True)
class Copier(Part):
    maps_weights: bool


@dataclass(frozen=True, kw_only=True)
class PatchEpilogue(Part):
    channels_last: bool = False
    transpose_bytes: int = 2176
    channel_warps: int = 0


@dataclass(frozen=True, kw_only=True)
class PoolEpilogue(Part):
    channels_last: bool
    transpose_bytes: int
    lane_channels: int


@dataclass(frozen=True, kw_only=True)
class PlainEpilogue(Part):
    pass


@dataclass(frozen=True, kw_only=True)
class BufferedEpilogue(Part):
    operands: int
    sums: bool = False
    has_long_steps: bool = False


@dataclass(frozen=True, kw_only=True)
class Tiled(Shrinkable):
    file = "conv/tiled.cu"
    threads: int = 384
    loader: Stager | Copier = Stager()
    core: MmaCore | WgmmaCore = MmaCore()
    epilogue: PatchEpilogue | BufferedEpilogue | PoolEpilogue | PlainEpilogue = PatchEpilogue()
    maps: str = "NoMaps"
    weight: str = "float"
    bundle: int = 1
    long_phases: int = 1
    phase_spacing: int = 1
    last_phase: int = 0
    phases_outermost: bool = False
    staggers: bool = False
    pack_rounds: int = 0
    operands: str = "Tf32Operands"
    early: Code = NO_STEPS
    measures_sums: bool = False
    normalizes: bool = False
    norm_weight: str = "Constant<1>"
    norm_bias: str = "Constant<0>"
    window_sizes: str = "SizeList<WindowSize<3, 3>>"
    width: int = 128
    least_width: int = 128
    splits: bool = False
    starts_early: bool = False
    fetches_ahead: bool = False
    crews: int = 2
    channel_blocks: int = 1
    position_blocks: int = 1
    spans_samples: bool = False
    resident_weights: bool = False
    flushes: bool = False
    slab_chunks: int = 2
    unbroken_output: bool = False

    @property
    def needs_hopper(self) -> bool:
        return isinstance(self.core, WgmmaCore)

    @property
    def cooperative(self) -> bool:
        return self.normalizes

    @property
    def waits_by_itself(self) -> bool:
        return self.starts_early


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
class Gather(Kernel):
    file = "grad/gather.cu"
    input: str = FLOATS
    output: str = FLOATS
    padding: Enumerator = Enumerator("reflect")
    across_channels: bool = False


FAMILIES: tuple[type[Kernel], ...] = (
    Copy,
    Statistics,
    Finalize,
    Recall,
    Update,
    Apply,
    ComplexSteps,
    Rows,
    Direct,
    Sliding,
    Narrow,
    Pack,
    Tiled,
    Sums,
    Correction,
    RowGradients,
    Gather,
)
