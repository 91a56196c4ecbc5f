"""Compiles a graph's kernels side by side, whenever it meets new sizes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..._runtime import Prepared
from ..._runtime.ahead import compile_ahead
from .._autograd import Call
from .._describers import describe_region
from .._recipe import Recipe
from .launcher import prepare
from .region import Form, Region, inputs_of
from .values import value_of

_MOST_SIZES = 1024


class _Sketch(NamedTuple):
    """A tensor whose sizes are numbers or SymPy's expressions."""

    shape: list[Any]
    strides: list[Any]
    offset: Any
    dtype: torch.dtype
    requires_grad: bool


class _Job(NamedTuple):
    form: Form
    inputs: list[Any]
    """Sketches, expressions, and for the result of an earlier job its place in a list."""
    records: bool


class Warmer:
    """It keeps neither fake tensors nor real ones. A wrong guess costs only time."""

    def __init__(self, graph: fx.Graph) -> None:
        values = map(value_of, graph.find_nodes(op="placeholder"))
        self._symbols = {
            place: value.node.expr
            for place, value in enumerate(values)
            if isinstance(value, torch.SymInt)
        }
        self._jobs: list[_Job] = []
        self._results: dict[fx.Node, int] = {}
        self._device = torch.device("cpu")
        self._warm: set[object] = set()

    def add(self, recipe: Recipe, region: Region, result: fx.Node) -> None:
        value = value_of(region.result)
        if value.is_cuda and (not self._jobs or value.device == self._device):
            inputs = [(self._results.get(a), _sketch(value_of(a))) for a in inputs_of(recipe)]
            self._results[result] = len(self._jobs)
            self._jobs.append(_Job(Form.of(recipe), inputs, value.requires_grad))
            self._device = value.device

    def finish(self) -> None:
        self._results.clear()

    def warm(self, arguments: Sequence[Any], habits: object) -> None:
        key = habits, *[arguments[place] for place in self._symbols]
        if key in self._warm or not self._jobs:
            return
        if len(self._warm) >= _MOST_SIZES:
            self._warm.clear()
        sizes = {symbol: arguments[place] for place, symbol in self._symbols.items()}
        compile_ahead(self._calls(_Sizes(sizes)), self._device.index)
        self._warm.add(key)

    def _calls(self, sizes: "_Sizes") -> Iterator[Prepared]:
        strides: dict[int, Sequence[int]] = {}
        for place, job in enumerate(self._jobs):
            try:
                given = [self._empty(each, sizes, strides.get(at)) for at, each in job.inputs]
            except TypeError:  # A size or setting depends on more than the inputs' sizes.
                continue
            prepared = prepare(job.form, given)
            assert prepared.result is not None
            strides[place] = prepared.result.strides
            if prepared.has_work:
                yield prepared
                yield from _gradients(job.form, given, prepared) if job.records else ()
            del given

    def _empty(self, sketch: Any, sizes: "_Sizes", strides: Sequence[int] | None) -> Any:
        if type(sketch) is not _Sketch:
            return sizes[sketch]
        shape, offset = [sizes[each] for each in sketch.shape], sizes[sketch.offset] % 16
        strides = strides or [sizes[each] for each in sketch.strides]
        last = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        memory = torch.empty(offset + last + 1, dtype=sketch.dtype, device=self._device)
        return memory.as_strided(shape, strides, offset).requires_grad_(sketch.requires_grad)


class _Sizes(dict[Any, int]):
    def __missing__(self, size: Any) -> int:
        self[size] = size if isinstance(size, int) else int(size.xreplace(self))
        return self[size]


def _sketch(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value.node.expr if isinstance(value, torch.SymInt | torch.SymFloat) else value
    shape, strides = list(map(_sketch, value.shape)), list(map(_sketch, value.stride()))
    offset = _sketch(value.storage_offset())
    return _Sketch(shape, strides, offset, value.dtype, value.requires_grad)


def _gradients(form: Form, given: Sequence[Any], forward: Prepared) -> Iterator[Prepared]:
    """For a gradient that is laid out as the result."""
    if not all(isinstance(each, Tensor) for each in given):
        return
    arrays, upstream = [given[place] for place in form.arrays], forward.allocate()[0]
    if wanted := [index for index, each in enumerate(arrays) if each.requires_grad]:
        call = Call(describe_region, form.tree, None)
        yield call.prepare_gradients(arrays, upstream, wanted, None)[0]
