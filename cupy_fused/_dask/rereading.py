"""A second reading of Dask arrays, which waits for the statistics of the first.

Were both passes to share their tasks, the scheduler would hold every chunk from one to the other.
`dask.graph_manipulation.bind` is meant for this, but does not rename what a `Task` refers to.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any
from uuid import uuid4

import dask.array as da
from dask.base import clone_key
from dask.core import flatten, get, get_dependencies, istask
from dask.graph_manipulation import checkpoint
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, DataNode, Task, TaskRef
from dask.utils import key_split

STATISTICS = "fused_statistics"
_GATE = "fused_gate"

# Repeating an earlier norm's first pass would double the graph with every layer.
_KEPT = (STATISTICS, _GATE)

# A peer-to-peer rechunk hands each chunk out only once.
_BARRIER = "shuffle-barrier"


def reread(arrays: Sequence[da.Array], after: Iterable[da.Array]) -> list[da.Array]:
    if not arrays:
        return []
    # The distributed scheduler holds back new chunks only if their tasks depend on small groups.
    # It puts all checkpoints into one group, and each array into its own.
    gate = da.from_delayed(checkpoint(*after), (), object, name=f"{_GATE}-{uuid4().hex}")
    return [_again(array, gate) for array in arrays]


def _again(array: da.Array, gate: da.Array) -> da.Array:
    graph = array.dask
    keys = list(flatten(array.__dask_keys__()))
    # A copy would lose the annotations that say where a task can run.
    pinned = {key for layer in graph.layers.values() if layer.annotations for key in layer}
    tasks = dict(graph)
    needs = _repeatable(tasks, keys, pinned)
    if not needs:
        return array

    renamed = {key: clone_key(key, gate.name) for key in (*needs, *keys)}
    layer: dict[Any, Any] = {renamed[key]: Alias(renamed[key], key) for key in keys}
    kept = set(keys) - needs.keys()
    for key, inputs in needs.items():
        opened = [each for each in inputs if key_split(each) == _GATE]
        inputs = [each for each in inputs if each not in opened]
        references = [TaskRef(renamed[each] if each in needs else each) for each in inputs]
        if needs.keys().isdisjoint(inputs):
            references.append(TaskRef((gate.name,)))
        run = partial(_run, key, tasks[key], inputs, opened)
        layer[renamed[key]] = Task(renamed[key], run, *references)
        kept.update(each for each in inputs if each not in needs)

    name = clone_key(array.name, gate.name)
    both = HighLevelGraph.merge(graph, gate.dask)
    suppliers = {title for title, each in graph.layers.items() if not kept.isdisjoint(each)}
    dependencies = {**both.dependencies, name: {*suppliers, gate.name}}
    whole = HighLevelGraph({**both.layers, name: layer}, dependencies)
    return da.Array(whole, name, array.chunks, meta=array)


def _repeatable(
    tasks: Mapping[Any, Any], keys: Sequence[Any], pinned: Container[Any]
) -> dict[Any, list[Any]]:
    """The inputs of each task that leads to `keys`, back to data that exists anyway."""
    needs: dict[Any, list[Any]] = {}
    waiting = list(keys)
    while waiting:
        key = waiting.pop()
        if key in needs or key not in tasks or key in pinned or key_split(key) in _KEPT:
            continue
        inputs = list(get_dependencies(tasks, key))
        is_data = key in inputs or not (inputs or istask(tasks[key]))  # A future names itself.
        if not is_data and _BARRIER not in map(key_split, inputs):
            needs[key] = inputs
            waiting += inputs
    return needs


def _run(key: Any, task: Any, inputs: Sequence[Any], opened: Sequence[Any], *values: Any) -> Any:
    """`opened` are the gates of earlier readings, which carry no value."""
    given = dict.fromkeys(opened) | dict(zip(inputs, values, strict=False))
    data = {each: DataNode(each, value) for each, value in given.items()}
    return get({**data, key: task}, [key])[0]
