"""Shape rules of convolution."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from . import scalars
from .layout import Parameter, Shape
from .operations import Convolution

PADDING_MODES = ("zeros", "reflect", "replicate", "circular", "symmetric")
PRECISIONS = ("float32", "tf32")

# Kernels count taps, strides and dilations in 32 bits.
LARGEST_SETTING = 2**30

# The planner goes through the phases of a transposed convolution one by one.
MOST_PHASES = 2**16

Pairs = tuple[tuple[int, int], ...]


class Settings(NamedTuple):
    """As the caller gave them."""

    stride: object
    padding: object
    dilation: object
    groups: object
    padding_mode: object
    transposed: bool = False
    output_padding: object = 0


def batched_shape(shape: Shape, rank: int) -> Shape:
    if len(shape) in (rank + 1, rank + 2):
        return shape if len(shape) == rank + 2 else (1, *shape)
    axes = ", ".join(("depth", "height", "width")[-rank:]) if rank > 1 else "length"
    hint = "; for a single one-channel input pass x[None, None]" if len(shape) == rank else ""
    raise ValueError(
        f"x must have shape (batch, channels, {axes}) or (channels, {axes}), got {shape}{hint}"
    )


def check_precision(precision: object) -> None:
    if precision is not None and not isinstance(precision, str):
        raise TypeError(f"precision must be 'float32', 'tf32' or None, got {precision!r}")
    if precision is not None and precision not in PRECISIONS:
        raise ValueError(f"precision must be 'float32', 'tf32' or None, got {precision!r}")


def convolution(shape: Shape, weight: Parameter, precision: str, settings: Settings) -> Convolution:
    stride, padding, dilation, groups, padding_mode, transposed, output_padding = settings
    rank = len(shape) - 2
    strides = scalars.integers("stride", stride, rank, least=1)
    dilations = scalars.integers("dilation", dilation, rank, least=1)
    group_count = scalars.integer("groups", groups, least=1)
    channels = _out_channels(shape, weight, group_count, transposed)
    if 0 in shape[2:] and shape[0] > 0:
        raise ValueError(f"x has shape {shape}, but only its batch and channels may be empty")

    spans = tuple(d * (taps - 1) + 1 for d, taps in zip(dilations, weight.shape[2:], strict=True))
    if isinstance(padding, str):
        pairs = _named_padding(padding, spans, strides, transposed)
    else:
        pairs = _padding_pairs(padding, rank)
    for name, values in (
        ("stride", strides),
        ("dilation", dilations),
        ("dilation times the filter size", spans),
        ("padding", tuple(map(max, pairs))),
    ):
        if max(values) > LARGEST_SETTING:
            raise ValueError(f"{name} may be at most {LARGEST_SETTING}, got {values}")

    if transposed:
        check_phases(strides, "a transposed convolution")
        extra = scalars.integers("output_padding", output_padding, rank, least=0)
        sizes = _transposed_sizes(shape[2:], spans, strides, dilations, pairs, extra)
    else:
        sizes = _forward_sizes(shape[2:], spans, strides, pairs)
    return Convolution(
        transposed,
        strides,
        pairs,
        dilations,
        group_count,
        _padding_mode(padding_mode),
        precision,
        (shape[0], channels, *sizes),
    )


def check_phases(strides: Shape, purpose: str) -> None:
    if prod(strides) > MOST_PHASES:
        raise ValueError(
            f"for {purpose}, stride may be at most {MOST_PHASES} as a product over the axes, "
            f"got {strides}"
        )


def _out_channels(shape: Shape, weight: Parameter, groups: int, transposed: bool) -> int:
    rank = len(shape) - 2
    if len(weight.shape) != rank + 2:
        leading = "in_channels, out_channels" if transposed else "out_channels, in_channels"
        hint = "; for one filter pass weight[None, None]" if len(weight.shape) == rank else ""
        raise ValueError(
            f"weight must have {rank + 2} axes, ({leading} / groups) and then the filter's, "
            f"got shape {weight.shape}{hint}"
        )
    if 0 in weight.shape[2:]:
        raise ValueError(f"weight has shape {weight.shape}, but a filter needs at least one tap")
    if weight.shape[0] % groups:
        raise ValueError(
            f"groups={groups} must divide the first axis of weight, which has shape {weight.shape}"
        )
    expected = weight.shape[0] if transposed else weight.shape[1] * groups
    if shape[1] != expected:
        hint = "; channels come second, so pass moveaxis(x, -1, 1)" if shape[-1] == expected else ""
        raise ValueError(
            f"x has {shape[1]} channels (shape {shape}), but weight of shape {weight.shape} with "
            f"groups={groups} needs {expected}{hint}"
        )
    return weight.shape[1] * groups if transposed else weight.shape[0]


def _named_padding(name: str, spans: Shape, strides: Shape, transposed: bool) -> Pairs:
    if transposed:
        raise ValueError(f"padding of a transposed convolution must be numbers, got {name!r}")
    if name == "valid":
        return ((0, 0),) * len(spans)
    if name != "same":
        raise ValueError(f"padding must be numbers, 'valid' or 'same', got {name!r}")
    if max(strides) > 1:
        raise ValueError(f"padding='same' needs stride 1, got stride {strides}")
    return tuple(((span - 1) // 2, span // 2) for span in spans)


def _padding_pairs(padding: object, rank: int) -> Pairs:
    if rank == 1 and isinstance(padding, Sequence) and len(padding) == 2:
        raise ValueError(
            f"padding must have one entry for the one spatial axis, got {padding!r}; "
            f"for a (before, after) pair pass ({tuple(padding)!r},)"
        )
    pairs = []
    for entry in scalars.per_axis("padding", padding, rank):
        pair = entry if isinstance(entry, Sequence) and scalars.is_sequence(entry) else [entry] * 2
        if len(pair) != 2:
            raise ValueError(f"padding of an axis must be an int or (before, after), got {entry!r}")
        before, after = (scalars.integer("padding", side, least=0) for side in pair)
        pairs.append((before, after))
    return tuple(pairs)


def _padding_mode(mode: object) -> str:
    if not isinstance(mode, str):
        raise TypeError(f"padding_mode must be one of {PADDING_MODES}, got {mode!r}")
    if mode not in PADDING_MODES:
        raise ValueError(
            f"padding_mode must be one of {PADDING_MODES}, got {mode!r}; SciPy's reflect, mirror, "
            "nearest and wrap are symmetric, reflect, replicate and circular here"
        )
    return mode


def _forward_sizes(sizes: Shape, spans: Shape, strides: Shape, pairs: Pairs) -> Shape:
    padded = tuple(size + sum(pair) for size, pair in zip(sizes, pairs, strict=True))
    if any(size < span for size, span in zip(padded, spans, strict=True)):
        raise ValueError(
            f"weight spans {spans} with its dilation, more than x's padded size {padded}; "
            "add padding or use a smaller filter"
        )
    return tuple((n - span) // s + 1 for n, span, s in zip(padded, spans, strides, strict=True))


def _transposed_sizes(
    sizes: Shape, spans: Shape, strides: Shape, dilations: Shape, pairs: Pairs, extra: Shape
) -> Shape:
    if any(e >= max(s, d) for e, s, d in zip(extra, strides, dilations, strict=True)):
        raise ValueError(
            f"output_padding must be less than stride {strides} or dilation {dilations}, "
            f"got {extra}"
        )
    result = tuple(
        (size - 1) * stride + span + more - sum(pair)
        for size, stride, span, more, pair in zip(sizes, strides, spans, extra, pairs, strict=True)
    )
    if min(result) < 1:
        raise ValueError(f"padding {pairs} crops the whole result, leaving size {result}")
    return result
