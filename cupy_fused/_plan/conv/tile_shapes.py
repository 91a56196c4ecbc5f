"""One way for the tiled kernel to run a pass, in the terms of conv/tiled/tiles.cuh."""

from typing import NamedTuple

from ..views import CHANNEL
from .passes import Pass
from .shrinking import ALL_CHANNELS, SOME_CHANNELS, WINDOWS

_BARRIER_BYTES = 256

# What the copy engine swizzles must start on a multiple of this.
SWIZZLE_BYTES = 1024

BUFFER_BYTES = 8192

BLOCK_CHANNELS = 64

# L1 gets what shared memory leaves, in steps. This is the last of them.
CACHE_STEP_BYTES = 32 * 1024


class Operands(NamedTuple):
    """A type of conv/operands.cuh."""

    name: str
    channels: int
    limbs: int
    unflushed_terms: int
    """Tensor cores truncate as they add. Over this many terms that costs a third of the bound."""


OPERANDS = {
    "float32": Operands("SplitOperands", 4, 2, 768),
    "tf32": Operands("Tf32Operands", 4, 1, 16_384),
    "float16": Operands("HalfOperands<Format::kHalf>", 8, 1, 65_536),
    "bfloat16": Operands("HalfOperands<Format::kBfloat>", 8, 1, 262_144),
}


class Windowing(NamedTuple):
    """One axis's taps, cut into windows."""

    windows: int
    phases: int
    most_taps: int
    step: int
    """Staged coordinates from one tap of a window to the next."""
    sizes: tuple[int, ...]
    """The numbers of taps that occur in its windows."""

    @property
    def reach(self) -> int:
        return (self.most_taps - 1) * self.step


class Cutting(NamedTuple):
    """A pass's output, laid out on the position axis."""

    rows: Windowing
    columns: Windowing
    windows: int
    strips: int
    strip_width: int
    row_pitch: int
    plane_rows: int
    spans_samples: bool
    panel_positions: int
    unbroken: bool
    """Whether the outputs of a tile follow each other in the result."""
    buffered: bool = False
    """Whether the epilogue can be that of conv/tiled/buffers.cuh."""

    @property
    def halo(self) -> int:
        return self.rows.reach * self.row_pitch + self.columns.reach


class Seating(NamedTuple):
    """How the two multiplying warpgroups divide the work."""

    width: int
    crews: int = 1
    channel_blocks: int = 1
    position_blocks: int = 1
    spare: int = 0
    """Further positions that the kernel has registers for."""
    splits: int = 1
    """So many blocks share each tile, and sum some of its input channels each."""
    sharers: int = 1
    """So many blocks load their input together."""

    @property
    def inbox_bytes(self) -> int:
        return (self.splits > 1) * 512 * self.width

    @property
    def positions(self) -> int:
        return self.width * self.position_blocks


class Staging(NamedTuple):
    slab_chunks: int
    slabs: int
    """Of each window."""
    ways: int
    positions: int
    batch: int
    run: int
    """Channels in one load."""
    chunk_pitch: int
    unbroken: bool
    """Whether threads take elements in memory order; see conv/tiled/sources.cuh."""

    @property
    def loaded(self) -> int:
        """Positions that the threads load for one chunk, needed or not."""
        return self.positions * 128 // self.ways

    @property
    def capacity(self) -> int:
        """Unbroken staging needs a spare position."""
        return min(self.loaded, self.chunk_pitch - self.unbroken)


class Copying(NamedTuple):
    """In place of a staging, where the tensor copy engine loads the input."""

    slab_chunks: int
    slabs: int
    chunk_pitch: int
    """The positions of a slab."""
    maps_weights: bool


class Tiling(NamedTuple):
    core: str
    cutting: Cutting
    seating: Seating
    staging: Staging | Copying
    panels: int
    panel_tiles: int
    group_tiles: int
    tiles: int
    blocks: int
    slab_steps: int
    slab_weight_bytes: int
    slabs_per_flush: int
    """0 when the sum is short enough to stay in the tensor cores."""
    resident_bytes: int
    """0 when weights stream through the ring."""
    buffers: int
    """Of each warpgroup. 0 when the epilogue has no room for them."""
    epilogue_bytes: int
    slot_bytes: int
    slots: int
    pack_rounds: int
    """0 when the blocks do not pack their own weights."""
    normalizes: bool = False
    """Whether whole samples are held in the sums of the grid, and normalised there."""

    @property
    def weight_chunks(self) -> int:
        """Of one limb of a channel tile."""
        steps = self.cutting.windows * self.staging.slabs * self.slab_steps
        return steps * 128 * self.seating.channel_blocks

    @property
    def packs_ahead(self) -> bool:
        mapped = isinstance(self.staging, Copying) and self.staging.maps_weights
        return (self.pack_rounds == 0) & (mapped == 0)

    @property
    def shared_bytes(self) -> int:
        fixed = fixed_bytes(self.seating, self.staging, self.buffers, self.epilogue_bytes)
        return fixed + self.resident_bytes + self.slots * self.slot_bytes

    @property
    def panel_parts(self) -> int:
        return self.panel_tiles * self.cutting.strips * self.seating.position_blocks


def barrier_bytes(staging: Staging | Copying, buffers: int) -> int:
    swizzles = isinstance(staging, Copying) | (buffers > 0)
    return _BARRIER_BYTES + swizzles * (SWIZZLE_BYTES - _BARRIER_BYTES)


def fixed_bytes(seating: Seating, staging: Staging | Copying, buffers: int, epilogue: int) -> int:
    """Shared memory other than the weights and the ring."""
    zeros = 16 * seating.width * (staging.slab_chunks == 1)
    return barrier_bytes(staging, buffers) + epilogue + seating.inbox_bytes + zeros


def transpose_bytes(one: Pass, seating: Seating) -> int:
    """Of each warp that stores patches."""
    width, scope = seating.width + seating.spare, one.shrinking.scope
    if scope == ALL_CHANNELS:  # With three turns of totals; see conv/tiled/channels.cuh.
        return 20 * width + 3 * one.bundle * (width + (width == 64) * 64)
    if not one.stored:
        return 0
    if scope == WINDOWS and writes_channels_last(one):  # With room for the totals of 32 windows.
        return 16 * (width + 8) + (width < 160) * (32 * 80 - 16 * (width + 8))
    return 20 * width if turns_quarters(one) else 16 * (width + 8)


def reads_channels_last(one: Pass) -> bool:
    return one.x.strides[CHANNEL] == 1


def writes_channels_last(one: Pass) -> bool:
    return one.out.strides[CHANNEL] == 1


def turns_quarters(one: Pass) -> bool:
    """Whether a warp stores all its channels at a time; see conv/tiled/store.cuh."""
    if one.shrinking.scope == WINDOWS:
        return False
    across_channels = one.shrinking.scope in (SOME_CHANNELS, ALL_CHANNELS)
    return writes_channels_last(one) or one.bundle > 1 or across_channels
