"""Which of a pass's arrays the tensor copy engine can move, and how it sees them."""

from typing import Any

from ..arguments import TensorMap, Walk
from ..chains import operands_of
from ..views import CHANNEL, INNER, SAMPLE, View
from .axes import Axis
from .passes import Pass
from .shrinking import ALL_CHANNELS
from .tile_shapes import BLOCK_CHANNELS, BUFFER_BYTES, OPERANDS, Cutting

# The engine rounds the largest float32 values up to infinity. From here cuDNN does too (measured on
# an H100), and rows of fewer channels would be mostly padding.
LEAST_CONVERTED_CHANNELS = 16

MOST_PIXELS = 1024

# Each takes 48 KB of shared memory, which a ring of staged slabs cannot spare more than once.
MOST_OPERANDS = 3

_MOST_STEP = 8

_COPIED_TYPES = {"tf32": "float32", "float16": "float16", "bfloat16": "bfloat16"}

# Of a corner and of a shift, by the number of spatial axes.
_COORDINATE_BITS = {1: 16, 2: 8, 3: 5}


def copies_input(one: Pass) -> bool:
    """A group's channels must fill whole slabs, or the next group's would meet zero weights."""
    axes = _axes(one)
    return (
        not one.pre
        and one.op.padding_mode == "zeros"
        and one.x.dtype == _COPIED_TYPES.get(one.op.precision)
        and one.in_channels >= LEAST_CONVERTED_CHANNELS
        and (one.op.groups == 1 or one.in_channels * one.x.item_size % 32 == 0)
        and has_rows(one.x)
        and all(axis.stride <= _MOST_STEP for axis in axes)
        and all(_longest_shift(axis) < 2 ** _COORDINATE_BITS[len(axes)] for axis in axes)
    )


def maps_weights(one: Pass) -> bool:
    """Whether the engine can take them from the filter, so that nothing has to pack them."""
    return not one.op.transposed and one.weight.dtype == one.x.dtype and has_rows(one.weight)


def suits_buffers(one: Pass) -> bool:
    """For the epilogue of conv/tiled/buffers.cuh. A late step would change what is measured."""
    out, whole = one.out, whole_operands(one)
    return (
        has_rows(out)
        and one.shrinking.keeps
        and one.shrinking.scope != ALL_CHANNELS
        and one.bundle == 1
        and not (whole and any(axis.phasing.stride > _MOST_STEP for axis in one.axes))
        and one.out_channels * out.item_size % 16 == 0
        and (one.op.groups == 1 or one.out_channels % BLOCK_CHANNELS == 0)
        and len(whole) <= (MOST_OPERANDS if copies_input(one) and not one.may_normalize else 1)
        and all(each.dtype == out.dtype and has_rows(each) for each in whole)
        and not (one.measures and any(step.waits_for_patch for step in one.post))
    )


def whole_operands(one: Pass) -> list[View]:
    return list(dict.fromkeys(each for each in operands_of(one.post) if each.strides[INNER]))


def follows_samples(one: Pass) -> bool:
    """Whether a tile is better kept to one sample."""
    per_sample = (a.strides[SAMPLE] and not a.strides[INNER] for a in operands_of(one.post))
    return one.per_sample or any(per_sample)


def can_walk_input(one: Pass, cutting: Cutting) -> bool:
    return _within_bits(_input_walks(one, cutting))


def can_buffer(one: Pass, cutting: Cutting) -> bool:
    return (
        cutting.strips == 1
        and suits_buffers(one)
        and not (cutting.spans_samples and follows_samples(one))
        and (not whole_operands(one) or _within_bits(_output_walks(one, cutting)))
    )


def input_map(one: Pass, cutting: Cutting, slab_chunks: int, pixels: int) -> TensorMap:
    axes = [(axis.input_size, axis.input_stride) for axis in _axes(one)]
    axes.append((one.samples, one.x.strides[SAMPLE]))
    return _map(one.x, axes, *_slab_row(one, slab_chunks), pixels, _input_walks(one, cutting))


def weight_map(one: Pass, slab_chunks: int, channel_blocks: int) -> TensorMap:
    weight = one.weight
    axes = [(axis.taps, axis.tap_stride) for axis in reversed(one.axes)]
    axes.append((weight.shape[0], weight.strides[0]))
    return _map(weight, axes, *_slab_row(one, slab_chunks), BLOCK_CHANNELS * channel_blocks, ())


def output_map(one: Pass, view: View, cutting: Cutting | None = None) -> TensorMap:
    """Of the result or an operand, as far as this pass has it. With a cutting, junk counts too."""
    first = sum(axis.first_output_offset for axis in one.axes) * view.strides[INNER]
    axes = [(axis.places, axis.place_stride * view.strides[INNER]) for axis in _axes(one)]
    axes.append((view.shape[SAMPLE], view.strides[SAMPLE]))
    walks = _output_walks(one, cutting) if cutting else (Walk(0, 0, 1),) * len(_axes(one))
    pixels = BUFFER_BYTES // (BLOCK_CHANNELS * view.item_size)
    return _map(view.moved(first), axes, view.dtype, 128 // view.item_size, pixels, walks)


def _map(view: View, axes: list[tuple[int, int]], dtype: str, *box: Any) -> TensorMap:
    sizes = view.shape[CHANNEL], *(size for size, _ in axes)
    strides = tuple(stride * view.item_size if size > 1 else 16 for size, stride in axes)
    return TensorMap(view.address, dtype, sizes, strides, *box)


def _slab_row(one: Pass, slab_chunks: int) -> tuple[str, int]:
    return one.op.precision, slab_chunks * OPERANDS[one.op.precision].channels


def has_rows(view: View) -> bool:
    """Whether channels lie in runs of 16 bytes, and all else at plain steps from there."""
    moving = (view.strides[axis] for axis in view.axes_in_memory() if axis != CHANNEL)
    return (
        view.strides[CHANNEL] == 1
        and view.alignment >= 16
        and max(view.shape) < 2**31
        and all(0 < stride < 2**36 and stride * view.item_size % 16 == 0 for stride in moving)
    )


def _axes(one: Pass) -> tuple[Axis, ...]:
    """From the fastest."""
    return one.axes[::-1][: len(one.x.shape) - 2]


def _extents(one: Pass, cutting: Cutting) -> list[tuple[Axis, int]]:
    extents = cutting.row_pitch, cutting.plane_rows, one.axes[0].output_size
    return list(zip(_axes(one), extents, strict=False))


def _input_walks(one: Pass, cutting: Cutting) -> tuple[Walk, ...]:
    return tuple(
        Walk(-a.padding, (count - 1) * a.stride + 1 - a.padding - a.input_size, a.stride)
        for a, count in _extents(one, cutting)
    )


def _output_walks(one: Pass, cutting: Cutting) -> tuple[Walk, ...]:
    return tuple(
        Walk(0, (count - 1) * axis.phasing.stride + 1 - axis.places, axis.phasing.stride)
        for axis, count in _extents(one, cutting)
    )


def _longest_shift(axis: Axis) -> int:
    return (axis.taps - 1) * axis.dilation + axis.phasing.most_skip


def _within_bits(walks: tuple[Walk, ...]) -> bool:
    limit = 2 ** (_COORDINATE_BITS[len(walks)] - 1)
    return all(-limit <= corner < limit for walk in walks for corner in walk[:2])
