"""Compiles a graph's kernels side by side, whenever it meets new sizes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..._runtime import Prepared
from ..._runtime.ahead import compile_ahead
from ..._runtime.rehearsal import Rehearsal
from ..._runtime.series import Member
from .. import _operator
from .._autograd import keeper_of
from .._recipe import last_term
from .._record import Record, running
from .arranging import Dense, arrange, prepare, shared_memory
from .course import Course
from .outline import Outline
from .region import Form
from .rewinding import backward_of, forward_of
from .values import is_ordinary, tensors_in, value_of

_MOST_SIZES = 1024


class _Sketch(NamedTuple):
    """A tensor whose sizes are numbers or SymPy's expressions."""

    shape: list[Any]
    strides: list[Any]
    offset: Any
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


class _Job(NamedTuple):
    work: Form | Outline | Course
    inputs: list[tuple[int, Any]]
    """The `id` of each fake value, with its sketch or expression."""
    results: list[int]
    records: bool


@dataclass
class ModelRehearsal(Rehearsal):
    record: Record | None = None
    """Of the module that is called."""
    is_of_a_twin: bool = True
    """If not, Python must not go on after a graph."""


class Rehearsed(BaseException):
    """Ends a call after a graph, before Dynamo replays what that does to Python's objects."""

    def __init__(self, is_complete: bool) -> None:
        self.is_complete = is_complete


class Warmer:
    """It keeps neither fake tensors nor real ones. A wrong guess costs only time."""

    def __init__(self, graph: fx.Graph, keeps: bool) -> None:
        """If it `keeps`, a region outside a series is a public call, and not an operator."""
        self._keeps = keeps
        values = map(value_of, graph.find_nodes(op="placeholder"))
        self._symbols = {
            place: value.node.expr
            for place, value in enumerate(values)
            if isinstance(value, torch.SymInt)
        }
        own_calls = graph.find_nodes(op="call_function", target=_operator.forward)
        self._own_calls = [_sketches(node.args) for node in own_calls]
        self._outputs = _sketches(graph.output_node().args[0])
        self._jobs: list[_Job] = []
        self._added: dict[fx.Node, _Job] = {}
        self._card: int | None = None
        self._warm: set[object] = set()

    def add(
        self, work: Form | Outline | Course, inputs: Sequence[fx.Node], result: fx.Node
    ) -> None:
        given, made = list(map(value_of, inputs)), tensors_in(value_of(result))
        sketches = [(id(each), _sketch(each)) for each in given]
        records = any(each.requires_grad for each in made)
        self._added[result] = _Job(work, sketches, list(map(id, made)), records)
        if given[0].is_cuda and self._card is None:
            self._card = given[0].device.index

    def finish(self) -> None:
        self._jobs = [self._added[node] for node in sorted(self._added)]
        self._added.clear()

    def warm(self, arguments: Sequence[Any], habits: object) -> None:
        key = habits, *[arguments[place] for place in self._symbols]
        if key in self._warm or self._card is None:
            return
        if len(self._warm) >= _MOST_SIZES:
            self._warm.clear()
        calls = self._calls(self._sizes(arguments))
        compile_ahead((each for each in calls if each.device == self._card), self._card)
        self._warm.add(key)

    def rehearse(self, arguments: Sequence[Any], rehearsal: Rehearsal, is_whole: bool) -> Any:
        """Lists the graph's calls. If more is to come, returns zeros in place of its results."""
        sizes = self._sizes(arguments)
        rehearsal.calls += self._calls(sizes)
        with torch.no_grad():
            for given in self._own_calls:
                _operator.forward(*_made(given, sizes, torch.empty))
        assert isinstance(rehearsal, ModelRehearsal)
        is_complete = is_whole and running.record is rehearsal.record
        if is_complete or not rehearsal.is_of_a_twin:
            raise Rehearsed(is_complete)
        # Autograd would refuse to overwrite a leaf.
        results = _made(self._outputs, sizes, torch.zeros)
        return tuple(a.clone() if getattr(a, "requires_grad", False) else a for a in results)

    def _sizes(self, arguments: Sequence[Any]) -> "_Sizes":
        return _Sizes({symbol: arguments[place] for place, symbol in self._symbols.items()})

    def _calls(self, sizes: "_Sizes") -> Iterator[Prepared]:
        strides: dict[int, Sequence[int]] = {}
        for work, inputs, results, records in self._jobs:
            fill = torch.empty if isinstance(work, Form) else shared_memory()
            try:
                given = [_made(each, sizes, fill, strides.get(key)) for key, each in inputs]
            except TypeError:  # A size or setting depends on more than the inputs' sizes.
                continue
            if isinstance(work, Form):
                prepared = prepare(work, given)
                assert prepared.result is not None
                strides[results[0]] = prepared.result.strides
                if prepared.has_work and records:
                    yield from _recorded(work, given, prepared, self._keeps)
                elif prepared.has_work:
                    yield prepared
            else:
                members, leaving = _members_of(work, given, fill)
                strides.update(zip(results, (each.strides for each in leaving), strict=False))
                yield from (each.prepared for each in members if each.prepared.has_work)
            del given


def _members_of(
    work: Outline | Course, given: list[Tensor], fill: Any
) -> tuple[list[Member], list[Dense]]:
    """With the results that leave. The result's gradient is taken to lie as the result does."""
    if isinstance(work, Outline):
        return arrange(work, given)[:2]
    members, leaving, _ = forward_of(work, given)
    made = [new_tensor(fill, *a[:2], 0, a.dtype, given[0].device, False) for a in leaving]
    return members + backward_of(work, [*work.saver()(given, made), made[0]]).members, leaving


def _made(sketch: Any, sizes: "_Sizes", fill: Any, strides: Sequence[int] | None = None) -> Any:
    """What a sketch, or a list of them, stands for at these sizes."""
    if type(sketch) is list:
        return [_made(each, sizes, fill) for each in sketch]
    if type(sketch) is not _Sketch:
        return sizes[sketch] if hasattr(sketch, "xreplace") else sketch
    shape, offset = [sizes[each] for each in sketch.shape], sizes[sketch.offset] % 16
    strides = strides or [sizes[each] for each in sketch.strides]
    return new_tensor(fill, shape, strides, offset, *sketch[3:])


def new_tensor(
    fill: Callable[..., Tensor],
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
    requires_grad: bool,
) -> Tensor:
    """`fill` is like `torch.empty` or `torch.zeros`."""
    last = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    memory = fill(offset + last + 1, dtype=dtype, device=device)
    return memory.as_strided(shape, strides, offset).detach().requires_grad_(requires_grad)


class _Sizes(dict[Any, int]):
    def __missing__(self, size: Any) -> int:
        self[size] = size if isinstance(size, int) else int(size.xreplace(self))
        return self[size]


def _sketch(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value.node.expr if isinstance(value, torch.SymInt | torch.SymFloat) else value
    shape, strides = list(map(_sketch, value.shape)), list(map(_sketch, value.stride()))
    offset = _sketch(value.storage_offset())
    return _Sketch(shape, strides, offset, value.dtype, value.device, value.requires_grad)


def _sketches(given: Any) -> Any:
    """Of nodes and constants, in lists. None stands for a value that cannot be made up."""
    value = value_of(given)
    if isinstance(value, tuple | list):
        return list(map(_sketches, value))
    if isinstance(value, torch.SymFloat | torch.SymBool):
        return value.node.hint
    is_known = isinstance(value, int | float | str | torch.dtype | torch.SymInt)
    return _sketch(value) if is_known or is_ordinary(value) else None


def _recorded(form: Form, given: Sequence[Any], forward: Prepared, keeps: bool) -> list[Prepared]:
    """Both passes, for a gradient that is laid out as the result."""
    if not all(isinstance(each, Tensor) for each in given):
        return [forward]
    arrays, upstream = [given[place] for place in form.arrays], forward.allocate()[0]
    wanted = [index for index, each in enumerate(arrays) if each.requires_grad]
    terms, term = [], last_term(form.tree)
    result = upstream.shape, upstream.dtype
    if term is not None and term in wanted and (arrays[term].shape, arrays[term].dtype) == result:
        wanted.remove(term)
        terms = [upstream] * (keeps and arrays[term] is arrays[0])
    kinds, keeper = keeper_of(forward, [a.requires_grad for a in given]) if keeps else ((), forward)
    calls = [keeper]
    if wanted:
        kept = [(each, forward.allocator_of(each)()[0]) for each in kinds]
        calls.append(form.call.prepare_gradients(arrays, upstream, wanted, kept, terms)[0])
    return calls
