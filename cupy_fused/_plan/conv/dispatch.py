"""Splits a convolution into passes, and launches the kernel that is chosen for each."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import accumulate

from ..._problem.layout import axis_order
from ..._problem.operations import ChannelNorm, Convolution
from ..arguments import Address, Arguments
from ..builder import Builder
from ..chains import Chain
from ..norm import two_pass
from ..norm.two_pass import Partials
from ..views import CHANNEL, CHANNELS_SECOND, SAMPLE, View
from . import direct, menu, rolling, sliding, tiled
from .boxes import Boxing
from .cost import Choice
from .passes import Bundle, Pass, axes_of_passes, bundles_of
from .shrinking import Shrinking
from .strips import Striping
from .tile_shapes import Tiling, reads_channels_last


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
        updates: bool = False,
        shrinking: Shrinking | None = None,
    ) -> None:
        """`updates` is whether the norm that follows has running statistics."""
        post, out = builder.fold_chain(post, CHANNELS_SECOND), builder.fold(result, CHANNELS_SECOND)
        per_sample = not norm.pooled if norm else bool(shrinking and shrinking.of_positions)
        may_normalize = (
            norm is not None
            and per_sample
            and not updates
            and (not op.transposed or max(op.stride) == 1)
            and not any(step.waits_for_patch for step in post)
        )
        # Bundles are measured in the sums, before any step that depends on the position.
        late = any(step.waits_for_patch or step.varies_along(SAMPLE) for step in post)
        bundles = [] if norm and late else bundles_of(op, weight, out, bool(norm or shrinking))
        target = menu.Target(builder.card, builder.index != "int", builder.real_bytes)
        group_channels = out.shape[CHANNEL] // norm.groups if norm and may_normalize else 1
        roles = norm is not None, per_sample, may_normalize, group_channels, shrinking

        def passes_for(
            x: View, pre: Chain, bundles: list[Bundle]
        ) -> tuple[list[Pass], Iterable[Choice]]:
            common = x, weight, builder.fold_chain(pre, CHANNELS_SECOND), post, out, *roles
            passes = [Pass(op, axes, *common) for axes in axes_of_passes(op, x, weight, bundles)]
            # Not yet chosen, since it takes time that is lost if `pre` gets a pass of its own.
            choices = (_choose(target, one, builder.rank) for one in passes)
            if all(one.bundle == 1 for one in passes):
                return passes, choices
            chosen = list(choices)
            pairs = zip(passes, chosen, strict=True)
            if all(isinstance(choice, Tiling) or one.bundle == 1 for one, choice in pairs):
                return passes, chosen
            return passes_for(x, pre, [])

        passes, choices = passes_for(x, pre, bundles)
        if menu.separates_pre(target, passes[0]):
            order = axis_order(len(x.shape), reads_channels_last(passes[0]))
            applied = builder.dense(x.shape, result.dtype, order)
            two_pass.apply(builder, x, pre, applied)
            passes, choices = passes_for(applied, [], bundles)
        self._builder, self._passes, self._choices = builder, passes, list(choices)
        self._target = target

    @property
    def normalizes(self) -> bool:
        return isinstance(self._choices[0], Tiling) and self._choices[0].normalizes

    @property
    def shrinks(self) -> bool:
        return all(isinstance(choice, Tiling) for choice in self._choices)

    def launch_shrinking(self, shrinking: Shrinking) -> View:
        """Returns what is left to reduce."""
        builder, first = self._builder, self._passes[0]
        counts = [shrinking.parts(choice.panel_parts, first.bundle) for choice in self._choices]
        shape = shrinking.shape(first.op.result_shape, sum(counts), first.bundle)
        left = builder.dense(shape, "float32")
        starts = accumulate(counts, initial=0)
        for one, tiling, start in zip(self._passes, self._choices, starts, strict=False):
            assert isinstance(tiling, Tiling)
            with self._costing(one, tiling), builder.temporaries():
                partials = _partials(left.address, 0, start, 0)
                tiled.launch(builder, one, tiling, partials, shrunk=left.fold(CHANNELS_SECOND))
        return left

    def launch_normalizing(self, norm: tiled.HeldNorm) -> None:
        (one,), (tiling,) = self._passes, self._choices
        assert isinstance(tiling, Tiling)
        channels = one.out.shape[CHANNEL]
        parts = 2 * tiling.panel_parts  # Each is answered with its channel's total.
        size = one.samples * parts * channels * self._builder.moments_bytes
        mailboxes = _partials(self._builder.allocate(size, fill=0xFF), channels, 0, parts)
        after = self._builder.fold_chain(norm.after, CHANNELS_SECOND)
        with self._costing(one, tiling):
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
            with self._costing(one, choice), builder.temporaries():
                if isinstance(choice, Tiling):
                    tiled.launch(builder, one, choice, partials)
                elif isinstance(choice, Boxing):
                    sliding.launch(builder, one, choice, partials)
                elif isinstance(choice, Striping):
                    rolling.launch(builder, one, choice, partials)
                else:
                    direct.launch(builder, one, choice, partials)
        return Partials(address, sets, parts, channels)

    def _costing(self, one: Pass, choice: Choice) -> AbstractContextManager[None]:
        return self._builder.costing(partial(menu.cost_of, self._target, one, choice))


def _choose(target: menu.Target, one: Pass, rank: int | None) -> Choice:
    if rank is None:
        return menu.choose(target, one)
    choices = menu.ranked(target, replace(one, pre=tuple(one.pre), post=tuple(one.post)))
    return choices[min(rank, len(choices) - 1)]


def _partials(address: Address, channels: int, first_part: int, panel_parts: int) -> Arguments:
    return {
        "data": address,
        "channels": channels,
        "first_part": first_part,
        "panel_parts": panel_parts,
    }
