"""What the search generates. A layer settles which kernels are compiled; its cases share them."""

from dataclasses import dataclass, fields, replace

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from layers import MODES
from oracle import ACTIVATIONS

PADDING_MODES = ("reflect", "replicate", "circular", "symmetric")
NORM_STEPS = ("batch_norm", "stored_norm", "group_norm", "instance_norm")
OPERANDS = ("scalar", "whole", "channel", "sample", "row", "gate", "plane", "x")
VIEWS = ("dense", "channels_last", "misaligned", "gapped", "cropped", "reversed", "flipped")
# After these a filter still fits, and meets the same channels.
GROWING_STEPS = (
    *(f"{kind} same" for kind in ("max_pool", "avg_pool")),
    *(f"upsample {mode}" for mode in ("nearest", "linear", "aligned")),
    *(f"{kind} {axes}" for kind in ("softmax", "layer", "rms") for axes in ("channels", "planes")),
)
SHRINKING_STEPS = (
    *(f"{kind} {window}" for kind in ("max_pool", "avg_pool") for window in ("halves", "overlaps")),
    *(
        f"{kind} {axes}"
        for kind in ("sum", "mean", "max", "min", "logsumexp")
        for axes in ("channels", "planes", "ends")
    ),
)
NORMS = ("layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm")


@dataclass(frozen=True)
class Layer:
    operator: str
    rank: int
    channels: int
    mode: str = "float32"
    core: str | None = None
    small_card: bool = False
    """Three multiprocessors, so that blocks loop over tiles."""
    reach: int | None = None
    """Stands in for that of 32-bit offsets."""
    holds_norm: bool = False
    """Normalises in the convolution's sums if it can, which pays only in large samples."""
    shrinks: bool = False
    """Takes over what it can of a pool or a reduction, which pays only in large results."""
    out_channels: int = 0
    groups: int = 1
    taps: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] = ()
    output_padding: tuple[int, ...] = ()
    padding_mode: str = "zeros"
    row: tuple[int, ...] = ()
    """The last axes, which a layer or RMS norm normalises."""
    measures: bool = True
    affine: tuple[bool, bool] = (True, True)
    pre: tuple[str, ...] = ()
    post: tuple[str, ...] = ()
    x_view: str = "dense"
    other_view: str = "dense"
    result_view: str = "dense"
    """Of `out`, or of the result's gradient."""
    parameter_type: str | None = None
    integers: str | None = None
    """The type of an x whose values differ by less than float32 can tell."""
    exponent: int = 0
    """Of the power of two that x is scaled by."""
    out: str = "new"
    gradients: str = "none"
    grain: int = 1
    """Divides the last axis, which lets kernels move it in packs."""
    positions: int = 300
    """The most in a sample, roughly."""

    def __repr__(self):
        given = ((each, getattr(self, each.name)) for each in fields(self))
        return f"Layer({', '.join(f'{f.name}={v!r}' for f, v in given if v != f.default)})"


@dataclass(frozen=True)
class Case:
    layer: Layer
    batch: int
    sizes: tuple[int, ...]
    seed: int = 0
    nan: bool = False
    """Whether x holds one, which must reach exactly the results that depend on it."""

    @property
    def shape(self):
        return self.batch, self.layer.channels, *self.sizes, *self.layer.row


def one_of(*values):
    return st.sampled_from(values)


def chains(most):
    step = st.one_of(
        one_of(*ACTIVATIONS, "clamp", "steep_leaky_relu"),
        st.builds("{} {}".format, one_of("add", "mul"), one_of(*OPERANDS)),
        one_of(*NORM_STEPS),
        one_of("function hardswish", "function elu"),
        st.builds("{} {}".format, one_of("wave", "shift_and_scale"), one_of(*OPERANDS)),
    )
    return st.lists(step, max_size=most, unique=True).map(tuple)


@st.composite
def common(draw, backward, modes):
    views = [view for view in VIEWS if not backward or view != "flipped"]
    usual = st.one_of(one_of("dense", "channels_last"), one_of(*views))
    long = draw(st.integers(0, 19)) == 19
    drawn = {
        "mode": draw(one_of(*modes)),
        "small_card": draw(st.booleans()),
        "reach": draw(one_of(*[None] * 8, 1, 3000)),
        "affine": draw(st.tuples(one_of(True, True, False), one_of(True, True, False))),
        "pre": draw(st.one_of(st.just(()), chains(2))),
        "post": draw(chains(3)) + ("add channel", "tanh", "mul scalar") * 6 * long,
        "x_view": draw(st.one_of(usual, usual, one_of(*views, "broadcast"))),
        "other_view": draw(one_of("dense", "dense", *views)),
        "parameter_type": draw(one_of(*[None] * 5, "float32", "float32", "float64", "float16")),
        "grain": draw(one_of(1, 8)),
    }
    drawn["result_view"] = draw(st.one_of(st.just(drawn["x_view"]), usual))
    if backward:
        return drawn | {"gradients": draw(one_of("all", "all", "x", "parameters", "some"))}
    return drawn | {"out": draw(one_of("new", "given", "in place"))}


@st.composite
def convolutions(draw, core, transposed, backward):
    rank = draw(one_of(1, 2, 2, 3))
    modes = [mode for mode in MODES if mode != "float64" or core not in ("wgmma", "mma")]
    if core == "sliding":
        groups, sides = draw(one_of(1, 3, 8, 16)), [one_of(1, 1, 2), one_of(1, 1, 2, 4)]
    else:
        groups = draw(one_of(1, 1, 1, 2, 3))
        sides = [one_of(1, 3, 8, 16, 20, 40, 104), one_of(1, 5, 8, 24, 64, 72, 130)]
    channels, out_channels = (groups * draw(side) for side in sides)

    def each(*values):
        return draw(st.tuples(*[one_of(*values)] * rank))

    taps = each(*(1, 2, 3, 3, 4, 5, 7, 16)[: (8, 7, 4)[rank - 1]])
    stride = each(*(1, 1, 1, 2, 2, 3, 4)[: (7, 6, 5)[rank - 1]])
    dilation = each(*(1, 1, 1, 1, 2, 3, 40)[: (7, 6, 5)[rank - 1]])
    if draw(st.booleans()):
        stride, dilation = each(1, 2) if transposed else (1,) * rank, (1,) * rank
    sides = (0, 0, 1, 1, 2, 3, 9)[: 7 if rank < 3 else 5]
    extra = (draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True))
    return Layer(
        f"conv{'_transpose' * transposed}{rank}d",
        rank,
        channels,
        core=core,
        out_channels=out_channels,
        groups=groups,
        taps=taps,
        stride=stride,
        dilation=dilation,
        padding=tuple(zip(each(*sides), each(*sides), strict=True)),
        output_padding=tuple(extra) if transposed else (),
        padding_mode="zeros" if transposed else draw(one_of(*["zeros"] * 4, *PADDING_MODES)),
        positions=_affordable_positions(channels * out_channels // groups, taps),
        **draw(common(backward, modes)),
    )


def _affordable_positions(pairs, taps):
    for count in taps:
        pairs *= count
    return max(20, min(900, 3_000_000 // pairs))


@st.composite
def norms(draw, operator, backward):
    drawn = draw(common(backward, [mode for mode in MODES if mode != "tf32"]))
    if operator in ("layer_norm", "rms_norm"):
        rows = (1,), (5,), (64,), (3, 7), (200,), (2, 3, 8), (1000,), (4099,), (20_000,), (9, 4096)
        row = draw(one_of(*rows))
        long = max(row) > 900
        rank, channels = (0, draw(one_of(1, 2))) if long else (draw(one_of(0, 1)), 6)
        return Layer(operator, rank, channels, row=row, positions=12, **drawn)
    groups, members = draw(one_of(1, 2, 3, 8)), draw(one_of(1, 2, 4, 5))
    return Layer(
        operator,
        draw(one_of(0, 1, 1, 2, 2, 3)),
        groups * members,
        groups=groups,
        measures=draw(one_of(True, True, False)),
        positions=draw(one_of(1000, 10_000, 60_000)) // (groups * members),
        **drawn,
    )


def _alone(layer):
    """Without steps its bounds are tightest."""
    return replace(layer, pre=(), post=())


def _before_a_norm(layer):
    return replace(layer, post=("gelu", "group_norm", *layer.post), holds_norm=True)


def _upsampling(layer, stride):
    """Phases with equally many taps are computed as a bundle."""
    return replace(
        layer,
        taps=(*layer.taps[:-1], stride * min(2, layer.taps[-1])),
        stride=(*layer.stride[:-1], stride),
        dilation=(*layer.dilation[:-1], 1),
        output_padding=(*layer.output_padding[:-1], layer.output_padding[-1] % stride),
    )


def _in_phases(layer, stride):
    """Along every axis, several phases have equally many taps."""
    stride = min(stride, 3) if layer.rank == 3 else stride
    taps = tuple(stride + each % (stride + 1) for each in layer.taps)
    few = {"channels": min(layer.channels, 8 * layer.groups), "positions": 300}
    extra = tuple(each % stride for each in layer.output_padding)
    return replace(layer, taps=taps, stride=(stride,) * layer.rank, output_padding=extra, **few)


def _wide_halves(layer):
    """A transposed layer whose taps reach all its results."""
    plain = {"dilation": (1,) * layer.rank, "output_padding": (0,) * layer.rank, "post": ()}
    types = {"mode": "bfloat16", "parameter_type": None, "affine": (True, True), "gradients": "all"}
    wide = replace(layer, groups=1, out_channels=128, taps=(2,) * layer.rank, **plain, **types)
    return _copied(replace(wide, stride=(2,) * layer.rank), 128, "channels_last")


def _cheap_before_a_norm(layer):
    """Its result is not kept, and so may stay on chip."""
    few = {"channels": min(layer.channels, 2 * layer.groups), "taps": (2,) * layer.rank}
    return replace(layer, post=("group_norm", "silu"), holds_norm=True, gradients="all", **few)


def _dear_before_a_norm(layer):
    """Its result is kept, and measured after the activation."""
    many = {"channels": 8 * layer.groups, "out_channels": 2 * layer.groups}
    return replace(layer, post=("gelu", "group_norm"), gradients="all", **many)


def _after_a_norm(layer):
    return replace(layer, pre=("batch_norm", *layer.pre[:1]), gradients="all", padding_mode="zeros")


def _rows_in_one_pass(layer, row):
    """The longest are more than the small card holds."""
    long = {"rank": 0, "channels": 1, "small_card": True} if row[0] > 900 else {}
    dense = dict.fromkeys(("x_view", "other_view", "result_view"), "dense")
    return replace(_alone(layer), row=row, gradients="all", **dense, **long)


def _long_filter(layer):
    """Sums that the sliding kernel has to flush."""
    taps = ((65,), (13, 13), (7, 7, 7))[layer.rank - 1]
    ones = (1,) * layer.rank
    few = {"groups": 2, "channels": 8, "out_channels": 4, "positions": 200}
    return replace(layer, taps=taps, stride=ones, dilation=ones, **few)


def _rolled(layer, members):
    """Few weights for each result and the channels last, as the rolling kernel needs."""
    inputs, outputs = members if layer.rank < 3 else (1, 1)
    groups = max(2, layer.groups)
    return replace(
        layer,
        groups=groups,
        channels=groups * inputs,
        out_channels=groups * outputs,
        taps=tuple(min(taps, 3 if inputs > 1 or layer.rank == 3 else 7) for taps in layer.taps),
        mode="bfloat16" if layer.mode == "float64" else layer.mode,
        x_view="channels_last",
        result_view="channels_last",
    )


def _copied(layer, members, other_view):
    """The channels last, in whole rows and with nothing before, as the tensor copy engine needs."""
    return replace(
        layer,
        channels=layer.groups * members,
        out_channels=layer.groups * (layer.out_channels // layer.groups + 7 & -8),
        mode="tf32" if layer.mode == "float32" else layer.mode,
        padding_mode="zeros",
        pre=(),
        x_view="channels_last",
        other_view=other_view,
        result_view="channels_last",
        positions=min(layer.positions, 200),
    )


def _shrunk(layer, step, after_norm):
    """The step follows the convolution closely enough for its kernel to take it over."""
    few = {"out_channels": min(layer.out_channels, layer.groups * 72)}
    first = ("group_norm",) if after_norm else layer.post[:1]
    mode = "tf32" if layer.mode == "float64" else layer.mode
    return replace(layer, post=(*first, step, *layer.post[1:2]), shrinks=True, mode=mode, **few)


def _of_integers(layer, name):
    gradients = "none" if layer.gradients == "none" else "parameters"
    out = "given" if layer.out == "in place" else layer.out
    return replace(layer, integers=name, mode="float32", gradients=gradients, out=out)


def _scaled(layer, exponent):
    """Nothing squares x, and a tiny one goes straight into a norm with an eps to match."""
    pre, post = (tuple(s for s in steps if s != "mul x") for steps in (layer.pre, layer.post))
    mode = "bfloat16" if layer.mode == "float16" else layer.mode
    if exponent < 0:
        layer, pre = replace(layer, measures=True), ()
    return replace(layer, exponent=exponent, mode=mode, pre=pre, post=post)


@st.composite
def _with_shape_steps(draw, layers):
    layer = draw(layers.filter(lambda layer: layer.rank))
    pre, post = list(layer.pre), list(layer.post[:2])
    post.insert(draw(st.integers(0, len(post))), draw(one_of(*SHRINKING_STEPS, *GROWING_STEPS)))
    if draw(st.booleans()):
        pre.insert(draw(st.integers(0, len(pre))), draw(one_of(*GROWING_STEPS)))
    return replace(layer, pre=tuple(pre), post=tuple(post), positions=layer.positions // 2 + 2)


def any_norm(backward):
    return one_of(*NORMS).flatmap(lambda operator: norms(operator, backward))


def any_convolution(backward):
    cores = one_of("wgmma", "mma", "sliding", "direct")
    return st.tuples(cores, st.booleans()).flatmap(lambda way: convolutions(*way, backward))


# A search takes these in turn, so that even a short one has layers of each sort.
SORTS = [
    strategy
    for backward in (True, False)
    for strategy in (
        *(
            convolutions(core, transposed, backward)
            for core in ("wgmma", "mma", "sliding", "direct")
            for transposed in (False, True)
        ),
        convolutions("wgmma", False, backward).map(_alone),
        convolutions(None, False, backward),
        *(norms(operator, backward) for operator in NORMS),
    )
]
SORTS += [
    *(convolutions(core, False, False).map(_before_a_norm) for core in ("wgmma", "mma")),
    st.builds(_upsampling, convolutions("wgmma", True, False), one_of(2, 3, 4)),
    convolutions("sliding", False, False).map(_long_filter),
    *(
        st.builds(_rows_in_one_pass, norms(operator, True), one_of(*rows))
        for operator, rows in (
            ("layer_norm", [(70_000,), (25_001,)]),
            ("rms_norm", [(24,), (3, 7), (200,)]),
        )
    ),
]
SORTS += [
    strategy
    for backward in (True, False)
    for strategy in (
        st.builds(
            _of_integers, any_convolution(backward) | any_norm(backward), one_of("int32", "int64")
        ),
        st.builds(_scaled, any_norm(backward), one_of(62, 100, -100)),
        st.builds(_scaled, any_convolution(backward).map(_before_a_norm), one_of(62, 100)),
    )
]
SORTS += [
    _with_shape_steps(layers)
    for backward in (True, False)
    for layers in (any_convolution(backward), norms("group_norm", backward))
]
SORTS += [
    st.builds(
        _rolled, convolutions("sliding", *way), one_of((1, 1), (1, 1), (1, 2), (2, 2), (4, 4))
    )
    for way in ((False, False), (False, True), (True, False))
]
SORTS += [
    st.builds(
        _in_phases,
        one_of("wgmma", "mma", "sliding", "direct").flatmap(lambda a: convolutions(a, True, False)),
        one_of(3, 4, 6),
    ),
    convolutions("wgmma", False, True).map(_after_a_norm),
]


@st.composite
def cases_of(draw, layer, degenerate):
    """An axis of one element compiles kernels of its own, and so is only drawn if `degenerate`."""
    least = 1 if degenerate else 2
    room, sizes, oblong = layer.positions, [], draw(one_of(False, False, True))
    for axis in draw(st.permutations(range(layer.rank))):
        left = layer.rank - len(sizes) - 1
        most = room // 3**left if oblong or not left else int(1.5 * room ** (1 / (left + 1)))
        extent = draw(st.integers(least, max(3, most)))
        room //= extent
        sizes.append((axis, _fitting(layer, axis, extent)))
    sizes = [size for _, size in sorted(sizes)]
    if sizes:
        sizes[-1] += -sizes[-1] % layer.grain
    batch = draw(st.integers(least, 5 if layer.rank or layer.row else 300))
    nan = (
        layer.gradients == "none" and not layer.integers and draw(one_of(False, False, False, True))
    )
    # PyTorch's linear upsampling lets a NaN through a weight of zero at the start of an axis.
    nan &= "upsample linear" not in layer.pre + layer.post
    return Case(layer, batch, tuple(sizes), draw(st.integers(0, 999)), nan)


def _fitting(layer, axis, extent):
    """The size of x's axis that gives a result of about `extent`, or the least that gives any."""
    if not layer.taps:
        return extent
    stride, span = layer.stride[axis], (layer.taps[axis] - 1) * layer.dilation[axis] + 1
    padding = sum(layer.padding[axis])
    if layer.output_padding:
        return max(min(extent, 2), 1 - (span - padding - extent) // stride)
    return max(min(extent, 2), (extent - 1) * stride + span - padding + extent % stride)


def examples(strategy, count, number):
    """Hypothesis starts with the simplest, and follows each with its near relations."""
    found = []

    @seed(number)
    @settings(
        max_examples=3 * count + 12,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def collect(example):
        found.append(example)

    collect()
    distinct = list(dict.fromkeys(found))
    return distinct[:: -max(1, len(distinct) // (count + 1))][:count]


def cases_of_layer(index, search_seed, count, degenerate=False):
    number = search_seed * 100_000 + index
    (layer,) = examples(SORTS[index % len(SORTS)], 1, number)
    return examples(cases_of(layer, degenerate), count, number)


SORTS += [
    st.builds(
        _copied, convolutions("wgmma", *way), one_of(16, 24, 64), one_of("channels_last", "dense")
    )
    for way in ((False, False), (False, True), (True, False))
]
_ACROSS_CHANNELS = [f"{kind} channels" for kind in ("softmax", "layer", "rms", "min", "logsumexp")]
_ALONG_POSITIONS = [
    *(f"{kind} {window}" for kind in ("max_pool", "avg_pool") for window in ("halves", "overlaps")),
    *(f"{kind} {axes}" for kind in ("mean", "max") for axes in ("planes", "first", "ends")),
]
_SLIDING = convolutions("sliding", False, False)
SORTS += [
    st.builds(_shrunk, layers, one_of(*steps), one_of(False, False, False, True))
    for layers, steps in (
        (convolutions("wgmma", False, False), _ACROSS_CHANNELS + _ALONG_POSITIONS),
        (convolutions("wgmma", True, False), _ACROSS_CHANNELS + _ALONG_POSITIONS),
        (_SLIDING | st.builds(_rolled, _SLIDING, st.just((1, 1))), _ALONG_POSITIONS),
    )
]
SORTS.append(
    st.builds(
        _in_phases,
        st.builds(_rolled, convolutions("sliding", True, False), one_of((1, 1), (2, 2))),
        one_of(4, 6),
    )
)
# Gradients of strided layers, whose kernels also take the sums.
_DEPTHWISE = {way: convolutions("sliding", way, True) for way in (False, True)}
SORTS += [
    convolutions("wgmma", True, True).map(_wide_halves),
    st.builds(_rolled, _DEPTHWISE[True], st.just((1, 1))),
    convolutions("wgmma", False, True).map(_cheap_before_a_norm),
    any_convolution(True).map(_dear_before_a_norm),
    (_DEPTHWISE[False] | st.builds(_rolled, _DEPTHWISE[False], st.just((1, 1)))).map(_after_a_norm),
]
