"""The passes of a transposed axis hold each of its terms once, at strides too many to emulate."""

import itertools
import random

import pytest

from cupy_fused._plan.arguments import Address
from cupy_fused._plan.conv.phases import axes_of_passes, bundles_of
from cupy_fused._plan.views import View
from cupy_fused._problem.layout import dense_strides
from cupy_fused._problem.operations import Convolution

CHANNELS = 16


def view(shape, last=False):
    strides = (shape[1] * shape[2], 1, shape[1]) if last else dense_strides(shape)
    return View(Address(0, 0), shape, strides, "float32")


def drawn_layer(draw):
    stride = draw.choice([*range(2, 18), 24, 64, 441])
    taps = draw.choice([stride, 2 * stride, draw.randint(1, 4), draw.randint(1, 3 * stride)])
    dilation, inputs = draw.choice([1, 1, 1, 2, 3, 4, 6]), draw.randint(1, 5)
    whole = (inputs - 1) * stride + (taps - 1) * dilation + 1
    before = draw.randint(0, min(whole - 1, 2 * stride))
    after = draw.randint(0, min(whole - 1 - before, 2 * stride))
    shape = 2, CHANNELS, whole - before - after + draw.randrange(max(stride, dilation))
    op = Convolution(True, (stride,), ((before, after),), (dilation,), 1, "zeros", "tf32", shape)
    return op, view((2, CHANNELS, inputs)), view((CHANNELS, CHANNELS, taps))


def defined_terms(op, inputs, taps):
    """For each output, the pairs of an input and a tap that it sums."""
    terms = {output: [] for output in range(op.result_shape[2])}
    for source, tap in itertools.product(range(inputs), range(taps)):
        output = source * op.stride[0] + tap * op.dilation[0] - op.padding[0][0]
        terms.get(output, []).append((source, tap))
    return list(terms.items())


def phases_of(axis):
    """As conv/phases.cuh reads an axis: each phase as one of its own."""
    phasing = axis.phasing
    for index in range(phasing.phases):
        rounds, place = divmod(phasing.first_place + index * phasing.place_step, phasing.stride)
        lacks_tap = index >= phasing.long_phases
        skip = phasing.first_skip - rounds + lacks_tap * axis.dilation
        assert 0 <= skip <= phasing.most_skip or not axis.taps
        first_tap = index * phasing.tap_step + lacks_tap * axis.tap_stride
        yield axis._replace(
            taps=axis.taps - lacks_tap,
            padding=axis.padding - skip,
            output_size=axis.output_size - (place >= phasing.full_places),
            first_tap_offset=axis.first_tap_offset + first_tap,
            first_output_offset=axis.first_output_offset + place,
        )


def computed_terms(op, axis, taps):
    """As conv/tiled/bundles.cuh reads one phase or bundle."""
    spacing, last = op.dilation[0], axis.output_size - 1
    for column, member in itertools.product(range(axis.output_size), range(axis.bundle)):
        output = axis.first_output_offset + column * axis.output_step + member
        is_outside = (column == 0 and output < 0) or (
            column == last and output >= op.result_shape[2]
        )
        if axis.bundle > 1 and is_outside:
            continue
        first_tap = axis.first_tap_offset + member // spacing
        is_short = member >= axis.bundle - axis.short_phases
        is_empty = member % spacing or member > (taps - 1) * spacing
        pairs = [
            (column + step * axis.dilation - axis.padding, first_tap + step * axis.tap_stride)
            for step in range(is_short, 0 if is_empty else axis.taps)
        ]
        yield output, sorted(pair for pair in pairs if 0 <= pair[0] < axis.input_size)


@pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize("way", ["unbundled", "bundled", "measuring"])
def test_each_output_is_stored_once_with_all_its_terms(last, way):
    draw = random.Random(0)
    for _ in range(600):
        op, x, weight = drawn_layer(draw)
        out, taps = view(op.result_shape, last), weight.shape[2]
        bundles = [] if way == "unbundled" else bundles_of(op, weight, out, way == "measuring")
        passes = list(axes_of_passes(op, x, weight, bundles))
        phases = [phase for *_, axis in passes for phase in phases_of(axis)]
        found = [each for phase in phases for each in computed_terms(op, phase, taps)]
        assert sorted(found) == defined_terms(op, x.shape[2], taps), (op, x.shape, taps)


def test_one_pass_has_all_the_taps_and_a_few_fill_the_gaps():
    draw = random.Random(1)
    for _ in range(2000):
        op, x, weight = drawn_layer(draw)
        reading = [axes[2].taps > 0 for axes in axes_of_passes(op, x, weight, [])]
        assert sum(reading) <= 1, (op, x.shape, weight.shape)
        assert len(reading) <= 1 + 2 * op.dilation[0], (op, x.shape, weight.shape)
