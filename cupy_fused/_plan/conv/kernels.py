"""What is compiled into the families of conv/."""

from dataclasses import dataclass

from ..code import Code
from ..kernels import FLOATS, NO_STEPS, Enumerator, Kernel, Part

_ZEROS, _NOTHING, _SUM = map(Enumerator, ("zeros", "nothing", "sum"))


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
class Filtering(Kernel):
    """What a kernel must know to find its taps; see conv/phases.cuh."""

    rank: int = 2
    phased: int = 0
    uneven: int = 0


@dataclass(frozen=True, kw_only=True)
class Convolving(Filtering):
    """What the convolution kernels share."""

    input: str = "float"
    output: str = FLOATS
    pre: Code = NO_STEPS
    post: Code = NO_STEPS
    aside: Code = NO_STEPS
    padding: Enumerator = _ZEROS
    output_run: int = 1
    whole_patches: bool = True
    measures: bool = False
    sums: bool = False


@dataclass(frozen=True, kw_only=True)
class Direct(Convolving):
    file = "conv/direct.cu"
    weight: str = "float"
    channels: int = 4
    positions: int = 4


@dataclass(frozen=True, kw_only=True)
class Shrinker(Part):
    scope: Enumerator = _NOTHING
    kind: Enumerator = _SUM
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
class Rolling(Shrinkable):
    file = "conv/rolling.cu"
    threads: int = 128
    weight: str = "float"
    channels: int = 1
    columns: int = 4
    group_inputs: int = 1
    group_outputs: int = 1
    depth_taps: int = 1
    row_taps: int = 3
    column_taps: int = 3
    row_stride: int = 1
    column_stride: int = 1


@dataclass(frozen=True, kw_only=True)
class Narrow(Kernel):
    file = "conv/narrow.cu"


@dataclass(frozen=True, kw_only=True)
class Packing(Filtering):
    """What decides the order of packed weights."""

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
class Pack(Packing):
    file = "conv/pack.cu"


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
    has_long_steps: bool = False


@dataclass(frozen=True, kw_only=True)
class Tiled(Shrinkable, Packing):
    file = "conv/tiled.cu"
    threads: int = 384
    loader: Stager | Copier = Stager()
    core: MmaCore | WgmmaCore = MmaCore()
    epilogue: PatchEpilogue | BufferedEpilogue | PoolEpilogue | PlainEpilogue = PatchEpilogue()
    maps: str = "NoMaps"
    pack_rounds: int = 0
    early: Code = NO_STEPS
    measures_sums: bool = False
    normalizes: bool = False
    leaves_table: bool = False
    norm_weight: str = "Constant<1>"
    norm_bias: str = "Constant<0>"
    window_sizes: str = "SizeList<WindowSize<3, 3>>"
    width: int = 128
    least_width: int = 128
    splits: bool = False
    fetches_ahead: bool = False
    crews: int = 2
    position_blocks: int = 1
    spans_samples: bool = False
    flushes: bool = False
    unbroken_output: bool = False

    @property
    def needs_hopper(self) -> bool:
        return isinstance(self.core, WgmmaCore)

    @property
    def cooperative(self) -> bool:
        return self.normalizes


FAMILIES: tuple[type[Kernel], ...] = (Direct, Sliding, Rolling, Narrow, Pack, Tiled)
