"""Collects a plan's stages and scratch memory, and copies the views that kernels cannot index."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import prod

from .._problem.layout import WIDE_TYPES, Shape, dense_strides
from . import kernels
from .arguments import Address, ArgumentLayout, Arguments
from .batches import LARGEST_INT_OFFSET
from .card import Card
from .chains import Chain
from .launch import (
    CONSTANTS,
    SCRATCH,
    Allocation,
    Cost,
    Costing,
    Fill,
    Launch,
    Plan,
    Transform,
    ceil_div,
    divisor,
    round_up,
    writes_what_it_reads,
)
from .views import Cuts, View

_MOST_BLOCKS = 2**31 - 1


class Builder:
    def __init__(self, card: Card, index: str, real: str, rank: int | None = None) -> None:
        self.card = card
        self.rank = rank
        """For an alternative: which of their best few shapes the kernels take."""
        self.index = index
        self.real = real
        self.real_bytes = 8 if real == "double" else 4
        self.real_type = f"float{8 * self.real_bytes}"
        self.complex_type = f"complex{16 * self.real_bytes}"
        self.moments_bytes = 4 * self.real_bytes
        self.merge_bytes = 64 * self.moments_bytes  # kMergeBytes of norm/block_moments.cuh.
        self._stages: list[Launch | Fill | Transform] = []
        self._costings: list[Costing] = []
        self._allocations: list[Allocation] = []
        self._constants = b""
        self._scratch_used = 0
        self._scratch_bytes = 0

    def plan(self) -> Plan:
        notes = tuple(self._costings), tuple(self._allocations)
        return Plan(tuple(self._stages), self._scratch_bytes, self._constants, *notes)

    @contextmanager
    def costing(self, cost: Callable[[], Cost]) -> Iterator[None]:
        """For the stages that are added within. Any other is estimated by the bytes it moves."""
        first = len(self._stages)
        yield
        self._costings.append(Costing(range(first, len(self._stages)), cost))

    def launch(
        self,
        kernel: kernels.Kernel,
        blocks: int,
        arguments: Arguments,
        shared_bytes: int = 0,
        threads: int = 0,
        cluster: int = 1,
    ) -> None:
        """Without `threads`, a block has all that the kernel is compiled for."""
        if blocks > _MOST_BLOCKS:
            raise ValueError(
                f"x has too many samples, channels or positions: {kernel.name} would need "
                f"{blocks} blocks, and CUDA allows {_MOST_BLOCKS}; split the call"
            )
        in_place = kernel.in_place or writes_what_it_reads(arguments)
        kernel = replace(
            kernel,
            index=self.index,
            real=self.real,
            in_place=in_place,
            starts_early=kernel.starts_early and self.card.starts_early and not kernel.cooperative,
            argument_layout=ArgumentLayout(arguments, self.real_bytes),
        )
        self._stages.append(
            Launch(kernel, blocks, threads or kernel.threads, arguments, shared_bytes, cluster)
        )

    def allocate(self, size: int, fill: int | None = None) -> Address:
        address = Address(SCRATCH, self._scratch_used)
        self._allocations.append(Allocation(len(self._stages), address.offset, size))
        self._scratch_used += round_up(size, 256)
        self._scratch_bytes = max(self._scratch_bytes, self._scratch_used)
        if fill is not None:
            self.fill(address, size, fill)
        return address

    def fill(self, address: Address, size: int, byte: int) -> None:
        self._stages.append(Fill(address, size, byte))

    def transform(self, transform: Transform) -> None:
        self._stages.append(transform)

    def constant(self, data: bytes) -> Address:
        """Of bytes that stay on the card for as long as the plan is in use."""
        address = Address(CONSTANTS, len(self._constants))
        self._constants += data + bytes(-len(data) % 16)
        return address

    def widen_index(self, offset: int) -> None:
        """Lets the launches from here on count so far."""
        if offset > LARGEST_INT_OFFSET:
            self.index = "long long"

    @contextmanager
    def temporaries(self) -> Iterator[None]:
        """Later stages need nothing that is allocated within."""
        used = self._scratch_used
        yield
        self._scratch_used = used

    def trial(self) -> "Builder":
        """For stages that may come to nothing."""
        return Builder(self.card, self.index, self.real, self.rank)

    def reuse_scratch(self) -> None:
        """Later stages need nothing that earlier ones left in scratch memory."""
        self._scratch_used = 0

    def dense(self, shape: Shape, dtype: str, order: Sequence[int] | None = None) -> View:
        view = View(Address(SCRATCH), shape, dense_strides(shape, order), dtype)
        return view._replace(address=self.allocate(prod(shape) * view.item_size))

    def rounds(self, view: View) -> bool:
        """Whether the arithmetic's type would lose some of the view's values."""
        return self.real == "float" and view.dtype in WIDE_TYPES

    def table(self, shape: Shape) -> View:
        """Room for a norm's coefficients."""
        return self.dense(shape, f"coefficients of {self.real}")

    def fold(self, view: View, cuts: Cuts) -> View:
        """Folds a view, through a dense copy if it has no single stride on a folded axis."""
        folded = view.fold(cuts)
        if folded is None:
            shape = _unrepeated_shape(view, cuts)
            copy = self.dense(shape, view.dtype)
            self.copy(view._replace(shape=shape), copy)
            folded = copy.broadcast(view.shape, 0).fold(cuts)
            assert folded is not None
        return folded

    def fold_chain(self, chain: Chain, cuts: Cuts) -> Chain:
        return [step.with_operands(partial(self.fold, cuts=cuts)) for step in chain]

    def copy(self, source: View, target: View) -> None:
        axes = sorted(range(len(target.shape)), key=lambda axis: abs(target.strides[axis]))
        kernel = kernels.Copy(rank=len(axes), element_bytes=source.item_size)
        count = prod(target.shape)
        arguments = {
            "source": source.address,
            "target": target.address,
            "count": count,
            "axes": [
                copy_axis(target.shape[a], source.strides[a], target.strides[a]) for a in axes
            ],
        }
        self.launch(kernel, ceil_div(count, kernel.threads), arguments)


def copy_axis(size: int, source_stride: int, target_stride: int) -> Arguments:
    return {"size": divisor(size), "source_stride": source_stride, "target_stride": target_stride}


def cheapest_cuts(candidates: Iterable[Cuts], views: Sequence[View]) -> Cuts:
    """The first of the foldings that need the fewest bytes copied."""
    return min(candidates, key=partial(copied_bytes, views))


def copied_bytes(views: Sequence[View], cuts: Cuts) -> int:
    unfoldable = (view for view in views if view.fold(cuts) is None)
    return sum(prod(_unrepeated_shape(view, cuts)) * view.item_size for view in unfoldable)


def _unrepeated_shape(view: View, cuts: Cuts) -> Shape:
    """The view's shape, less the folded axes along which it is only broadcast."""
    shape: list[int] = []
    for start, end in zip((0, *cuts), (*cuts, len(view.shape)), strict=True):
        shape += view.shape[start:end] if any(view.strides[start:end]) else [1] * (end - start)
    return tuple(shape)
