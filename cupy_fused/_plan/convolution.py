"""Gives each pass of a convolution to the kernel that the cost model expects to be fastest."""

from .._problem.ops import ChannelNorm, Convolution
from . import cost, direct, tiled
from .builder import Builder
from .chains import Chain
from .direct import Blocking
from .passes import Pass, axes_of_passes
from .tiling import Tiling, tilings
from .two_pass import Partials
from .views import CHANNEL, CHANNELS_SECOND, View


def convolve(
    builder: Builder,
    op: Convolution,
    x: View,
    weight: View,
    pre: Chain,
    post: Chain,
    result: View,
    norm: ChannelNorm | None,
) -> Partials:
    """Also leaves the moments of the result for `norm`, if there is one."""
    pre, post = (builder.fold_chain(chain, CHANNELS_SECOND) for chain in (pre, post))
    out = builder.fold(result, CHANNELS_SECOND)
    per_sample = norm is not None and not norm.pooled
    passes = [
        Pass(op, axes, x, weight, pre, post, out, norm is not None, per_sample)
        for axes in axes_of_passes(op, x, weight)
    ]
    choices = [choose(builder, one) for one in passes]

    channels = out.shape[CHANNEL]
    counts = [choice.panel_parts * (1 if per_sample else choice.panels) for choice in choices]
    sets, parts = (x.shape[0] if per_sample else 1), sum(counts)
    address = builder.allocate(sets * parts * channels * builder.moments_bytes if norm else 0)
    first_part = 0
    for one, choice, count in zip(passes, choices, counts, strict=True):
        partials = {
            "data": address,
            "channels": channels,
            "first_part": first_part,
            "panel_parts": parts if per_sample else choice.panel_parts,
        }
        if isinstance(choice, Tiling):
            tiled.launch(builder, one, choice, partials)
        else:
            direct.launch(builder, one, choice, partials)
        first_part += count
    return Partials(address, sets, parts, channels)


def choose(builder: Builder, one: Pass) -> Tiling | Blocking:
    card = builder.card
    blocking = direct.blocking(one)
    candidates = tilings(one, card, wide=builder.index != "int")
    best = min(candidates, key=lambda tiling: cost.tiled_cycles(one, tiling, card), default=None)
    if best is None:
        return blocking
    slower = cost.tiled_cycles(one, best, card) > cost.direct_cycles(one, blocking, card)
    return blocking if slower and "direct" in card.cores else best
