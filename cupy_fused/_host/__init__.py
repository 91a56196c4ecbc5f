"""Runs a problem's graph with NumPy, in float64, for machines without a GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._problem.filters import Filter
from .._problem.gradients import Gradients
from .._problem.problem import Problem
from .._problem.terms import backpropagate
from .._problem.values import ENTRY, Argument, Node, Value, numbered
from .boxed import is_boxed, run_boxed
from .memory import Memory, for_filter, keep_freed_memory, widened


def compute(
    task: Problem | Gradients,
    arrays: Sequence[np.ndarray],
    dtypes: Sequence[str],
    scalars: Sequence[float],
) -> None:
    """Writes the results and any running statistics. bfloat16 arrays are given as uint16."""
    problem = task.forward if isinstance(task, Gradients) else task
    memory = Memory(arrays, dtypes, scalars, problem.shape)
    keep_freed_memory()
    with np.errstate(all="ignore"):
        if isinstance(task, Gradients):
            _differentiate(task, memory)
        elif is_boxed(problem, arrays):
            run_boxed(problem, memory, arrays)
        else:
            _run(problem, memory)
    memory.commit()


def _run(problem: Problem, memory: Memory) -> None:
    if len(problem.nodes) == 1 and isinstance(problem.nodes[0].op, Filter):  # No value is kept.
        memory.write_last(problem.out, _result_of(problem.nodes[0], memory, problem.wide))
        return
    last_uses = {each: value for value, node in numbered(problem.nodes) for each in node.inputs}
    for value, node in numbered(problem.nodes):
        memory.expect(node, problem.shapes[value.index])
        result = _result_of(node, memory, problem.wide)
        is_final = isinstance(node.op, Filter) and value.index == len(problem.nodes)
        memory[value] = result if is_final else widened(result)
        for each in node.inputs:
            if last_uses[each] == value:
                memory.pop(each, None)
    memory.write_last(problem.out, memory[Value(len(problem.nodes))])


def _result_of(node: Node, memory: Memory, wide: bool) -> np.ndarray:
    if isinstance(node.op, Filter):
        inputs = for_filter(node.op, [memory.unconverted(each) for each in node.inputs], wide)
    else:
        inputs = [memory[each] for each in node.inputs]
    result = node.op.compute(*inputs)
    for place in node.op.updated:
        if node.inputs[place] is not None:
            memory.write(node.inputs[place].slot, inputs[place])
    return np.asarray(result)


def _differentiate(task: Gradients, memory: Memory) -> None:
    """The chain rule runs on the conjugates of PyTorch's gradients, so no operation conjugates."""
    problem, targets = task.forward, dict(task.targets)
    totals: dict[int, Any] = {target: np.zeros(memory.shape_of(target)) for target in task.results}
    upstream = widened(memory.read(problem.out)).reshape(problem.result_shape).conj()
    if upstream.size:
        for value, node in numbered(problem.nodes):
            memory.expect(node, problem.shapes[value.index])
            if value.index < len(problem.nodes):
                memory[value] = widened(_result_of(node, memory, problem.wide))
        wanted = problem.dependents(targets)
        found = backpropagate(problem.nodes, memory, upstream, wanted.__contains__)
        for each, gradient in found.items():
            if type(each) is Argument or (each == ENTRY and 0 in targets):
                target = targets[0 if each == ENTRY else each.slot]
                share = _summed_to(gradient, memory[each].shape).conj()
                totals[target] = totals[target] + share.reshape(totals[target].shape)
    for slot in task.terms:
        totals[targets[0]] = totals[targets[0]] + widened(memory.read(slot))
    for target, total in totals.items():
        memory.write(target, total)


def _summed_to(gradient: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Over the axes along which an array of this shape was broadcast."""
    sizes = (1,) * (gradient.ndim - len(shape)) + shape
    return gradient.sum(tuple(axis for axis, size in enumerate(sizes) if size == 1))
