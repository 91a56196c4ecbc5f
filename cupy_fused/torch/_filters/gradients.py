"""The way back through `post`, a filter and `pre`, whose values are made again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._large.streaming.cuts import is_small
from ..._problem.complex_numbers import is_complex_work
from ..._problem.filters import Correlation, Filter, FilterInputs, Resampling, Separable
from ..._problem.gradients import Gradients
from ..._problem.layout import COMPLEX_TYPES, FLOAT_TYPES, WIDE_TYPES
from ..._problem.problem import Problem
from ..._problem.values import Argument, Node, Nodes, Value, leaves
from ..._runtime import Prepared, view_of
from ..._runtime.placement import device_for_host_arrays
from . import inputs, weights
from .pieces import in_pieces
from .running import Fill, Runner


def filter_gradients(
    prepared: Prepared, arrays: Sequence[Any], upstream: Tensor, wanted: Sequence[int]
) -> dict[int, Tensor]:
    """Of the tensors in these slots, unless they are zero. They may still need converting."""
    if not upstream.numel():
        return {}
    problem = prepared.problem
    assert isinstance(problem, Problem)

    def of_piece(
        piece: Problem, parts: Sequence[Tensor], upstream: Tensor, wanted: Sequence[int]
    ) -> dict[int, Tensor]:
        dtypes = [str(part.dtype).removeprefix("torch.") for part in parts]
        return _Backward(piece, prepared.scalars, parts, dtypes, wanted).go_back(upstream)

    with torch.no_grad(), torch.autocast(upstream.device.type, enabled=False):
        if _goes_in_pieces(prepared, problem, wanted):
            views = [view_of("an argument", each) for each in arrays]
            upstream = upstream.reshape(problem.result_shape)
            found = in_pieces(of_piece, problem, views, upstream, wanted)
            if found is not None:
                return found
        dtypes = [form.dtype for form in prepared.forms]
        return _Backward(problem, prepared.scalars, arrays, dtypes, wanted).go_back(upstream)


def _goes_in_pieces(prepared: Prepared, problem: Problem, wanted: Sequence[int]) -> bool:
    if prepared.device is not None or is_small(prepared) or device_for_host_arrays() is not None:
        return False
    (op, given), *steps = problem.nodes
    finished = problem.real, COMPLEX_TYPES[problem.wide]
    is_finished = prepared.forms[0].dtype == problem.dtype and problem.dtype in finished
    if steps or not is_finished or not inputs.is_one_filter(op):
        return True
    # A single filter that makes the finished gradient sees to its own memory, also if it is long.
    _, real, imaginary, taps = FilterInputs(*given)
    if taps is None or taps.slot not in wanted:
        return False
    return not weights.is_one_filter(op, prepared.forms[taps.slot].shape, (real, imaginary))


class _Backward:
    def __init__(
        self,
        problem: Problem,
        scalars: Sequence[float],
        arrays: Sequence[Any],
        dtypes: Sequence[str],
        wanted: Sequence[int],
    ) -> None:
        self.problem, self.wanted = problem, wanted
        self.x, self.others = arrays[0].reshape(problem.shape), arrays[1:]
        self.dtypes = dtypes
        self.runner = Runner(tuple(scalars), problem.wide, self.x.device)
        self.found: dict[int, Tensor] = {}

    def go_back(self, upstream: Tensor) -> dict[int, Tensor]:
        nodes, runner = self.problem.nodes, self.runner
        at = next(at for at, node in enumerate(nodes) if isinstance(node.op, Filter))
        pre, post = nodes[:at], tuple(_from_value(at + 1, node) for node in nodes[at + 1 :])
        op: Any = nodes[at].op
        given = FilterInputs(*nodes[at].inputs)
        fill, taps = (given.fill, given.imaginary_fill), self.weights(given.weights)
        value = runner.compute(pre, [self.x, *self.others], self.is_complex(pre)) if pre else self.x
        if given.imaginary_fill:
            value = value.to(runner.dtype(is_complex=True))

        upstream = upstream.reshape(op.result_shape)
        if post:
            upstream = self.through_steps(post, runner.filter(op, value, taps, fill), upstream)
        if not value.numel():
            return self.found
        if taps is not None and given.weights.slot in self.wanted:
            of_weights: Any = (
                weights.of_resampling if type(op) is Resampling else weights.of_correlation
            )
            self.found[given.weights.slot] = of_weights(runner, op, value, taps, fill, upstream)
        if 0 in self.wanted or self.wanted_in(pre):
            gradient = self.through_filter(op, value, taps, fill, upstream)
            self.found[0] = self.through_steps(pre, self.x, gradient) if pre else gradient
        return self.found

    def through_filter(
        self, op: Filter, value: Tensor, taps: Tensor | None, fill: Fill, upstream: Tensor
    ) -> Tensor:
        runner, shape = self.runner, self.problem.shape
        match op:
            case Correlation() if taps is not None:
                return inputs.of_correlation(runner, op, shape, taps, upstream)
            case Resampling():
                return inputs.of_resampling(runner, op, shape, taps, upstream)
            case Separable(combination="magnitude"):
                return inputs.of_magnitude(runner, op, value, fill, upstream)
        assert isinstance(op, Separable)
        return inputs.of_separable(runner, op, shape, upstream)

    def through_steps(self, nodes: Nodes, value: Tensor, upstream: Tensor) -> Tensor:
        """Also notes the gradients of their operands."""
        is_complex = value.is_complex() or self.is_complex(nodes)
        operands = {slot: torch.empty_like(self.others[slot - 1]) for slot in self.wanted_in(nodes)}
        dtype = self.runner.dtype(value.is_complex())
        targets = {0: torch.empty_like(value, dtype=dtype), **operands}
        arrays = [value, *self.others, upstream if is_complex else upstream.real]
        used = (self.dtypes[array.slot] for array in leaves(nodes, Argument))
        runner = self.runner._replace(wide=self.runner.wide or any(a in WIDE_TYPES for a in used))
        shape, out = tuple(value.shape), len(arrays) - 1
        problem = Problem(shape, nodes, runner.type_name(is_complex), out, runner.wide)
        pairs = tuple((slot, place) for place, slot in enumerate(targets, len(arrays)))
        runner.run(Gradients(problem, pairs), [*arrays, *targets.values()])
        self.found |= operands
        return targets[0]

    def weights(self, argument: Argument | None) -> Tensor | None:
        """As a tensor beside `x`, whatever they were given as."""
        if argument is None:
            return None
        given, dtype = self.others[argument.slot - 1], self.dtypes[argument.slot]
        if isinstance(given, Tensor) and dtype in (*FLOAT_TYPES, *COMPLEX_TYPES):
            return given.to(self.x.device)
        runner = self.runner._replace(wide=dtype in WIDE_TYPES)
        return runner.compute((), [given], dtype in COMPLEX_TYPES)

    def is_complex(self, nodes: Nodes) -> bool:
        return self.x.is_complex() or is_complex_work(nodes, self.dtypes)

    def wanted_in(self, nodes: Nodes) -> list[int]:
        return [array.slot for array in leaves(nodes, Argument) if array.slot in self.wanted]


def _from_value(first: int, node: Node) -> Node:
    """As a node of the graph that this value enters."""
    names = (Value(each.index - first) if type(each) is Value else each for each in node.inputs)
    return Node(node.op, tuple(names))
