"""Splits a convolution into passes, and launches the kernel that is chosen for each."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import accumulate

from ..._problem.layout import axis_order
from ..._problem.operations import ChannelNorm, Convolution
from ..arguments import Address
from ..builder import Builder
from ..card import CYCLES_PER_SECOND
from ..chains import Chain, Step, operands_of
from ..norm import two_pass
from ..norm.two_pass import Partials
from ..views import CHANNEL, CHANNELS_SECOND, SAMPLE, View
from . import cost, direct, menu, rolling, sliding, tiled
from .boxes import Boxing
from .cost import Choice
from .passes import Pass, for_shrinking, partials_arguments
from .phases import Bundles, axes_of_passes, bundles_of
from .shrinking import POSITIONS, WHOLE, Shrinking, Shrunk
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
        shrinking: Shrinking = WHOLE,
        sums_samples: bool = False,
    ) -> None:
        """`updates` is whether the norm that follows has running statistics."""
        post, out = builder.fold_chain(post, CHANNELS_SECOND), builder.fold(result, CHANNELS_SECOND)
        shrinks = shrinking != WHOLE
        per_sample = not norm.pooled if norm else sums_samples or shrinking.scope == POSITIONS
        may_normalize = (
            norm is not None
            and per_sample
            and not (updates or shrinks)
            and (not op.transposed or max(op.stride) == 1)
            and not any(step.waits_for_patch for step in post)
        )
        # Bundles are measured in the sums, before any step that depends on the position.
        late = any(step.waits_for_patch or step.varies_along(SAMPLE) for step in post)
        bundles = [] if norm and late else bundles_of(op, weight, out, bool(norm) or shrinks)
        target = menu.Target(builder.card, builder.index != "int", builder.real_bytes)
        group_channels = out.shape[CHANNEL] // norm.groups if norm and may_normalize else 1
        roles = norm is not None, per_sample, may_normalize, group_channels, shrinking

        def passes_for(
            x: View, pre: Chain, bundles: list[Bundles]
        ) -> tuple[list[Pass], Iterable[Choice]]:
            common = x, weight, builder.fold_chain(pre, CHANNELS_SECOND), post, out, *roles
            each = axes_of_passes(op, x, weight, bundles)
            passes = [Pass(op, for_shrinking(axes, shrinking), *common) for axes in each]
            # Not yet chosen, since it takes time that is lost if `pre` gets a pass of its own.
            choices = (_choose(target, one, builder.rank) for one in passes)
            if all(one.bundle == 1 for one in passes):
                return passes, choices
            chosen = list(choices)
            pairs = zip(passes, chosen, strict=True)
            if all(isinstance(choice, Tiling) or one.bundle == 1 for one, choice in pairs):
                return passes, chosen
            return passes_for(x, pre, [])

        self._builder, self._target, self._preparing = builder, target, 0.0
        passes, choices = passes_for(x, pre, bundles)
        reading = [one for one in passes if one.taps] or passes
        turns = menu.turns_input(target, reading[0], len(reading))
        if turns or menu.separates_pre(target, reading[0]):
            self._preparing = cost.pre_pass_cycles(passes[0], builder.card)
            order = axis_order(len(x.shape), turns or reads_channels_last(passes[0]))
            applied = builder.dense(x.shape, x.dtype if turns else result.dtype, order)
            two_pass.apply(builder, x, pre, applied)
            passes, choices = passes_for(applied, [], bundles)
        self._passes, self._choices = passes, list(choices)

    @property
    def normalizes(self) -> bool:
        return isinstance(self._choices[0], Tiling) and self._choices[0].normalizes

    @property
    def may_normalize(self) -> bool:
        return self._passes[0].may_normalize

    @property
    def shrinks(self) -> bool:
        """Whether its kernels can do the shrinking. The direct one does none."""
        return not any(isinstance(choice, direct.Blocking) for choice in self._choices)

    @property
    def bundle(self) -> int:
        return self._passes[0].bundle

    @property
    def cycles(self) -> float:
        """Without any later pass of a norm."""
        pairs = zip(self._passes, self._choices, strict=True)
        seconds = sum(cost.own_seconds(one, self._builder.card, choice) for one, choice in pairs)
        return self._preparing + seconds * CYCLES_PER_SECOND

    @property
    def parts(self) -> list[int]:
        """For each pass, how many moments or totals it leaves of a set."""
        return [
            _panel_parts(one, choice) * (1 if one.per_sample else choice.panels)
            for one, choice in zip(self._passes, self._choices, strict=True)
        ]

    def launch_normalizing(self, norm: tiled.HeldNorm) -> None:
        (one,), (tiling,) = self._passes, self._choices
        assert isinstance(tiling, Tiling)
        channels = one.out.shape[CHANNEL]
        parts = 2 * tiling.panel_parts  # Each is answered with its channel's total.
        size = one.samples * parts * channels * self._builder.moments_bytes
        mailboxes = partials_arguments(self._builder.allocate(size, fill=0xFF), channels, 0, parts)
        after = self._builder.fold_chain(norm.after, CHANNELS_SECOND)
        with self._costing(one, tiling):
            tiled.launch(self._builder, one, tiling, mailboxes, norm._replace(after=after))

    def launch(self) -> Partials:
        """Also leaves the moments of the result, if a norm follows."""
        builder, first = self._builder, self._passes[0]
        channels = first.out.shape[CHANNEL]
        sets, parts = (first.samples if first.per_sample else 1), sum(self.parts)
        address = builder.allocate(sets * parts * channels * builder.moments_bytes * first.measures)
        self._launch(address)
        return Partials(address, sets, parts, channels)

    def launch_totalling(self) -> View:
        """Returns the totals of the parts, which lie along its last axis."""
        samples, channels, *sizes = self._passes[0].op.result_shape
        shape = samples, channels, *[1] * (len(sizes) - 1), sum(self.parts)
        totals = self._builder.dense(shape, "float32", axis_order(len(shape), True))
        self._launch(totals.address)
        return totals

    def launch_summing(self) -> View:
        """Returns [set][part][the sums of all channels, and then their products]."""
        first = self._passes[0]
        sets, width = first.samples if first.per_sample else 1, 2 * first.out.shape[CHANNEL]
        parts = self._builder.dense((sets, sum(self.parts), width), self._builder.real_type)
        self._launch(parts.address, width=width)
        return parts

    def launch_shrinking(self, shrunk: Shrunk) -> None:
        after = self._builder.fold_chain(shrunk.after, CHANNELS_SECOND)
        self._launch(None, shrunk._replace(after=after))

    def _launch(
        self, address: Address | None, shrunk: Shrunk | None = None, width: int = 0
    ) -> None:
        builder, counts, filled = self._builder, self.parts, self._fill_untouched()
        starts = accumulate(counts, initial=0)
        for chosen_for, choice, start in zip(self._passes, self._choices, starts, strict=False):
            if filled and not chosen_for.taps:
                continue
            one = replace(chosen_for, shrunk=shrunk)
            panel_parts = sum(counts) if one.per_sample else _panel_parts(one, choice)
            partials = partials_arguments(
                address, width or one.out.shape[CHANNEL], start, panel_parts
            )
            with self._costing(chosen_for, choice), builder.temporaries():
                if isinstance(choice, Tiling):
                    tiled.launch(builder, one, choice, partials)
                elif isinstance(choice, Boxing):
                    sliding.launch(builder, one, choice, partials)
                elif isinstance(choice, Striping):
                    rolling.launch(builder, one, choice, partials)
                else:
                    direct.launch(builder, one, choice, partials)

    def _fill_untouched(self) -> bool:
        """With the channels last, one pass over the whole result is quicker than strided ones over
        the phases that no tap reaches. The others then overwrite theirs."""
        first = self._passes[0]
        if all(one.taps for one in self._passes) or first.measures or first.shrinks or first.sums:
            return False
        is_read = any(each.address == first.out.address for each in operands_of(first.post))
        if is_read or first.out.strides[CHANNEL] != 1:
            return False
        two_pass.apply(self._builder, first.out, [Step((), (0.0,)), *first.post], first.out)
        return True

    def _costing(self, one: Pass, choice: Choice) -> AbstractContextManager[None]:
        return self._builder.costing(partial(menu.cost_of, self._target, one, choice))


def _choose(target: menu.Target, one: Pass, rank: int | None) -> Choice:
    if rank is None:
        return menu.choose(target, one)
    choices = menu.ranked(target, replace(one, pre=tuple(one.pre), post=tuple(one.post)))
    return choices[min(rank, len(choices) - 1)]


def _panel_parts(one: Pass, choice: Choice) -> int:
    return one.bundle * one.phases * choice.panel_parts
