"""A rewritten graph as `fuse` runs it: regions by our launchers, and the rest by PyTorch."""

from collections.abc import Callable
from typing import Any

from torch import fx

from ..._runtime.rehearsal import present_rehearsal, rehearsals
from .._recipe import Recipe
from .._record import running
from . import private
from .course import Course
from .gathering import add_pending, gather, is_direct
from .hoisting import merge_counters
from .launcher import compute, launcher_of, present_habits
from .outline import Outline
from .region import Form, Region, inputs_of
from .replay import Replayable, Replayer
from .rewriting import find_regions, replace_regions
from .training import trainer_of
from .values import added, value_of
from .warming import Warmer


class Program:
    def __init__(self, captured: fx.GraphModule, inputs: list[Any]) -> None:
        graph = captured.graph
        rewriting = find_regions(graph, inputs, applies=True, gathers=True)
        self._summary = rewriting.summary
        self._replayable = Replayable.of(rewriting.effects)
        self._warmer, self._is_whole = Warmer(graph, keeps=True), private.is_whole_forward(captured)

        def emit(recipe: Recipe, region: Region) -> fx.Node:
            if is_direct(recipe, region):
                return add_pending(recipe, region, rewriting.effects)
            last, form = region.result, Form.of(recipe)
            result = added(last, _region_of(form), *inputs_of(recipe), value=value_of(last))
            self._warmer.add(form, inputs_of(recipe), result)
            return result

        replace_regions(rewriting, emit, fixes_numbers=False)
        merge_counters(rewriting.effects)
        series = gather(rewriting.effects, _series_call, self._warmer)
        self._warmer.finish()
        self.forward = _with_habits(captured, series).forward

    def __call__(self, *arguments: Any) -> Any:
        if rehearsals and (rehearsal := present_rehearsal()):
            return self._warmer.rehearse(arguments, rehearsal, self._is_whole)
        habits = present_habits()
        self._warmer.warm(arguments, habits)
        if record := running.record:
            record.note(self._summary)
            if record.replays:
                if self._replayable.obstacle is None:
                    record.replayer = record.replayer or Replayer()
                    return record.replayer.run(self.forward, self._replayable, habits, arguments)
                record.unreplayed[self._replayable.obstacle] = None
        return self.forward(habits, *arguments)


def _series_call(work: Outline | Course, given: list[fx.Node]) -> tuple[Any, tuple[Any, ...]]:
    return trainer_of(work) if isinstance(work, Course) else launcher_of(work), (*given,)


def _region_of(form: Form) -> Callable[..., Any]:
    def region(*given: Any) -> Any:
        return compute(form, given)

    return region


def _with_habits(captured: fx.GraphModule, calls: list[fx.Node]) -> fx.GraphModule:
    """A copy without fake tensors, which hands one more argument to each of these calls."""
    graph = fx.Graph()
    habits = graph.placeholder("habits")
    copies: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(captured.graph, copies))
    for node in calls:
        copies[node].insert_arg(0, habits)
    for node in graph.nodes:
        node.meta, node.type = {}, None
    return fx.GraphModule(captured, graph)
