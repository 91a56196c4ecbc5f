"""Gives each pass of a convolution to the kernel that the cost model expects to be fastest."""

from functools import partial
from itertools import accumulate

from .._problem.ops import ChannelNorm, Convolution
from . import cost, direct, sliding, tiled
from .boxes import Boxing, boxings
from .builder import Builder
from .chains import Chain
from .cost import Choice
from .launch import Address, Arguments
from .passes import Pass, axes_of_passes, largest_bundle
from .tiling import Tiling, tilings
from .two_pass import Partials
from .views import CHANNEL, CHANNELS_SECOND, INNER, SAMPLE, View


class Convolver:
    """Chooses kernels when it is made, and launches them when the planner knows what follows."""

    def __init__(
        self,
        builder: Builder,
        op: Convolution,
        x: View,
        weight: View,
        pre: Chain,
        post: Chain,
        result: View,
        norm: ChannelNorm | None,
    ) -> None:
        pre, post = (builder.fold_chain(chain, CHANNELS_SECOND) for chain in (pre, post))
        out = builder.fold(result, CHANNELS_SECOND)
        per_sample = norm is not None and not norm.pooled
        may_normalize = (
            norm is not None
            and per_sample
            and norm.update is None
            and (not op.transposed or max(op.stride) == 1)
            and not any(step.varies_along(INNER) for step in post)
        )
        # Bundles are measured in the sums, before any step that depends on the position.
        late = any(step.varies_along(INNER) or step.varies_along(SAMPLE) for step in post)
        bundle = 1 if out.strides[CHANNEL] == 1 or (norm and late) else largest_bundle(op, weight)
        self._builder = builder
        for size in (bundle, 1):
            common = x, weight, pre, post, out, norm is not None, per_sample, may_normalize, size
            self._passes = [Pass(op, axes, *common) for axes in axes_of_passes(op, x, weight, size)]
            self._choices = [choose(builder, one) for one in self._passes]
            if size == 1 or all(isinstance(choice, Tiling) for choice in self._choices):
                break

    @property
    def normalizes(self) -> bool:
        return isinstance(self._choices[0], Tiling) and self._choices[0].normalizes

    def launch_normalizing(self, norm: tiled.HeldNorm) -> None:
        (one,), (tiling,) = self._passes, self._choices
        assert isinstance(tiling, Tiling)
        channels = one.out.shape[CHANNEL]
        parts = 2 * tiling.panel_parts  # Each is answered with its channel's total.
        size = one.samples * parts * channels * self._builder.moments_bytes
        mailboxes = _partials(self._builder.allocate(size, fill=0xFF), channels, 0, parts)
        after = self._builder.fold_chain(norm.after, CHANNELS_SECOND)
        tiled.launch(self._builder, one, tiling, mailboxes, norm._replace(after=after))

    def launch(self) -> Partials:
        """Also leaves the moments of the result, if a norm follows."""
        builder, first = self._builder, self._passes[0]
        channels = first.out.shape[CHANNEL]
        counts = [
            first.bundle * choice.panel_parts * (1 if first.per_sample else choice.panels)
            for choice in self._choices
        ]
        sets, parts = (first.samples if first.per_sample else 1), sum(counts)
        address = builder.allocate(sets * parts * channels * builder.moments_bytes * first.measures)
        for one, choice, start in zip(
            self._passes, self._choices, accumulate(counts, initial=0), strict=False
        ):
            partials = _partials(
                address,
                channels,
                start,
                parts if one.per_sample else one.bundle * choice.panel_parts,
            )
            if isinstance(choice, Tiling):
                tiled.launch(builder, one, choice, partials)
            elif isinstance(choice, Boxing):
                sliding.launch(builder, one, choice, partials)
            else:
                direct.launch(builder, one, choice, partials)
        return Partials(address, sets, parts, channels)


def _partials(address: Address, channels: int, first_part: int, panel_parts: int) -> Arguments:
    return {
        "data": address,
        "channels": channels,
        "first_part": first_part,
        "panel_parts": panel_parts,
    }


def choose(builder: Builder, one: Pass) -> Choice:
    return min(candidates(builder, one), key=partial(cost.cycles, one, builder.card))


def candidates(builder: Builder, one: Pass) -> list[Choice]:
    card = builder.card
    options: list[Choice] = [
        *tilings(one, card, wide=builder.index != "int"),
        *boxings(one, card, builder.real_bytes),
    ]
    return [*options, direct.blocking(one)] if "direct" in card.cores or not options else options
