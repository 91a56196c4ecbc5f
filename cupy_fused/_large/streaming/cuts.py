"""Where to cut a call on host arrays. Free memory plays no part, so the bits never depend on it."""

from collections.abc import Sequence
from math import ceil, prod
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..._host.boxed import needs_no_pieces
from ..._problem.filters import Resampling, Separable
from ..._problem.layout import ITEM_SIZES, Shape, axis_order, is_channels_last
from ..._problem.problem import Problem
from ..._problem.values import Argument
from ..._runtime import Array, Prepared
from ..pieces import Stage, filter_shapes, stages_of, whole_axes

# Of a piece's arguments and result: enough bands to keep every thread of the bus busy.
PIECE_BYTES = 128 << 20

# Pieces may grow to this if that saves a norm its second pass. The card holds three at a time.
LARGEST_PIECE_BYTES = 256 << 20

# The same two for NumPy, in elements, whatever their type. Its temporaries are float64.
NUMPY_PIECE_ELEMENTS = 1 << 19
LARGEST_NUMPY_PIECE_ELEMENTS = 1 << 20

# A piece is at least this many times as long as its halo, which travels twice.
_HALOS = 4

_WIDEST = max(ITEM_SIZES.values())


class _Budget(NamedTuple):
    piece: int
    largest: int
    counts_bytes: bool
    share_read: float = 1
    """Of `x`."""

    def load(self, shape: Shape, dtype: str) -> int:
        return prod(shape) * (ITEM_SIZES[dtype] if self.counts_bytes else 1)

    def load_of(self, arrays: Sequence[Array], slot: int) -> int:
        load = self.load(arrays[slot].shape, arrays[slot].dtype)
        return load if slot else ceil(load * self.share_read)


class _Kept(NamedTuple):
    elements: int
    """Of the arguments, and of the largest value."""
    stages: dict[_Budget, list[Stage]]


_KEPT: WeakKeyDictionary[Prepared, _Kept] = WeakKeyDictionary()


def is_small(prepared: Prepared) -> bool:
    """Whether it runs whole wherever it is computed. Asking takes far less than `stages_for`."""
    return _kept(prepared).elements <= min(NUMPY_PIECE_ELEMENTS, PIECE_BYTES // _WIDEST)


def kept_stages(
    prepared: Prepared, problem: Problem, arrays: Sequence[Array], with_numpy: bool
) -> list[Stage]:
    """`stages_for`, from the first run of a prepared call."""
    stages, budget = _kept(prepared).stages, _budget(with_numpy)
    if budget not in stages:
        stages[budget] = stages_for(problem, arrays, with_numpy)
    return stages[budget]


def _kept(prepared: Prepared) -> _Kept:
    if (kept := _KEPT.get(prepared)) is None:
        assert isinstance(prepared.problem, Problem)
        shapes = _largest_value(prepared.problem), *(form.shape for form in prepared.forms)
        kept = _KEPT[prepared] = _Kept(sum(map(prod, shapes)), {})
    return kept


def _budget(with_numpy: bool) -> _Budget:
    if with_numpy:
        return _Budget(NUMPY_PIECE_ELEMENTS, LARGEST_NUMPY_PIECE_ELEMENTS, False)
    return _Budget(PIECE_BYTES, LARGEST_PIECE_BYTES, True)


def stages_for(problem: Problem, arrays: Sequence[Array], with_numpy: bool) -> list[Stage]:
    """Empty for a call that runs whole."""
    shapes = [array.shape for array in arrays]
    if with_numpy and (_is_copy(problem, arrays) or needs_no_pieces(problem, shapes, _HALOS)):
        return []
    return cut_stages(problem, arrays, with_numpy)


def cut_stages(problem: Problem, arrays: Sequence[Array], with_numpy: bool) -> list[Stage]:
    """Empty for a call that is small, or cannot be cut."""
    ends = arrays[0], *arrays[problem.out : problem.out + 1]  # Without `out=` there is only x.
    if any(array.device is not None for array in ends):
        return []
    budget = _budget(with_numpy)
    if with_numpy:
        budget = budget._replace(share_read=_share_read(problem, arrays))
    result = budget.load(_largest_value(problem), problem.dtype)
    if (
        0 in problem.result_shape
        or result + sum(budget.load_of(arrays, slot) for slot in range(len(arrays))) <= budget.piece
    ):
        return []
    if 0 in problem.shape or _shares_updated_statistics(problem):
        return []
    shapes = [array.shape for array in arrays]
    stages = list(stages_of(problem, shapes, _edges(problem, arrays, budget)))
    return stages if any(len(spans) > 1 for spans in stages[-1].spans) else []


def _edges(problem: Problem, arrays: Sequence[Array], budget: _Budget) -> list[range]:
    """Cuts the slowest axis, and the next only if the shortest pieces are still too large."""
    shape, rank = problem.shape, len(problem.shape)
    (whole,) = stages_of(problem, [array.shape for array in arrays], [()] * rank)
    shortest = _shortest_lengths(problem, arrays)
    loads = [(float(budget.load(_largest_value(problem), problem.dtype)), set(range(rank)))]
    piece, largest = budget.piece, budget.largest
    for slot, own in {(source.slot, source.axes) for source in whole.sources}:
        array, load = arrays[slot], budget.load_of(arrays, slot)
        axes = {i for i, size in zip(own, array.shape, strict=True) if i is not None and size > 1}
        if array.device is not None:  # What is on the card already is used as it is.
            shortest.update((axis, shape[axis]) for axis in axes)
        elif axes:
            loads.append((load, axes))
        elif not budget.counts_bytes:  # NumPy widens the weights again for each piece.
            piece, largest = max(piece, load), max(largest, load)

    edges, spanned = [range(0)] * rank, _spanned_axes(problem)
    strides = (0,) * (rank - len(arrays[0].shape)) + arrays[0].strides
    for axis in axis_order(rank, is_channels_last(shape, strides)):
        size, least = sum(size for size, _ in loads), shortest.get(axis, 1)
        if least >= shape[axis]:
            continue
        if size <= (largest if axis in spanned else piece):
            break
        if axis in spanned:
            spanned = set()  # There are two passes now, whatever else is cut.
        wanted = int(shape[axis] * piece / size)
        length = max(wanted, least)
        edges[axis] = range(length, shape[axis], length)
        if wanted >= least:
            break
        loads = [(n * length / shape[axis] if axis in axes else n, axes) for n, axes in loads]
    return edges


def _is_copy(problem: Problem, arrays: Sequence[Array]) -> bool:
    """NumPy then needs no temporary."""
    op, dtype = problem.nodes[0].op if len(problem.nodes) == 1 else None, arrays[0].dtype
    is_native = "bfloat16" not in (dtype, problem.dtype)
    return type(op) is Separable and is_native and op.is_copy(problem.shape, dtype)


def _share_read(problem: Problem, arrays: Sequence[Array]) -> float:
    """Resampling may skip most of an axis, or pad a short one to many times its length."""
    for op, node in problem.nodes_of(Resampling):
        taps = op.tap_count(*filter_shapes(node, [array.shape for array in arrays]))
        # A piece that reads both ends of an axis is a copy, and NumPy converts all of a bfloat16.
        is_view = node is problem.nodes[0] and op.mode not in ("circular", "line")
        share = op.share_read(taps) if is_view and arrays[0].dtype != "bfloat16" else 1
        return share * max(op.extended_size(taps) / max(problem.shape[op.axis], 1), 1)
    return 1


def _shortest_lengths(problem: Problem, arrays: Sequence[Array]) -> dict[int, int]:
    shapes = [array.shape for array in arrays]
    shortest: dict[int, int] = {}
    for node, shape in zip(problem.nodes, problem.shapes, strict=False):
        if len(shape) < len(problem.shape) or 0 in shape:
            break
        for axis, own in node.op.shortest_pieces(
            shape, _HALOS, *filter_shapes(node, shapes)
        ).items():
            length = -(-own * problem.shape[axis] // shape[axis])
            shortest[axis] = max(length, shortest.get(axis, 1))
    return shortest | {axis: problem.shape[axis] for axis in whole_axes(problem)}


def _largest_value(problem: Problem) -> Shape:
    """Of the result, and those that a step with a pass of its own takes or makes."""
    places = (at for at, node in enumerate(problem.nodes) if node.op.stands_alone)
    shapes = (shape for at in places for shape in problem.shapes[at : at + 2])
    return max([problem.result_shape, *shapes], key=prod)


def _spanned_axes(problem: Problem) -> set[int]:
    """Those that cannot be cut without a second pass."""
    spanned = {0, 1} if problem.updated_slots() else set()
    for node, shape in zip(problem.nodes, problem.shapes, strict=False):
        if measure := node.op.measure(shape):
            spanned.update(measure.axes, (1,) * ((measure.group_channels or 1) > 1))
    return spanned


def _shares_updated_statistics(problem: Problem) -> bool:
    """Whether one step reads what another updates. Pieces update last, which it would miss."""
    read = (
        each.slot
        for op, inputs in problem.nodes
        for place, each in enumerate(inputs)
        if type(each) is Argument and place not in op.updated
    )
    return not problem.updated_slots().isdisjoint(read)
