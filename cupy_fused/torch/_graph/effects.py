"""What a graph's nodes do beside making a value, and so which of them may change places."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import fx

from . import private
from .values import Storage, inputs_values, storages_in, value_of


@dataclass
class Effects:
    graph: fx.Graph
    writes: dict[fx.Node, set[Storage]] = field(default_factory=dict)
    barriers: set[fx.Node] = field(default_factory=set)
    """They may do anything, such as switch gradients off."""
    needs_host: dict[fx.Node, str] = field(default_factory=dict)
    """Why a CUDA graph cannot hold the node."""
    permutations: dict[fx.Node, list[int]] = field(default_factory=dict)
    """For a node that only reorders axes, their new order."""
    widened: set[fx.Node] = field(default_factory=set)
    """Their type may be wider than their fake tensor's. They stay as they are written."""

    @cached_property
    def order(self) -> list[fx.Node]:
        return list(self.graph.nodes)

    @cached_property
    def places(self) -> dict[fx.Node, int]:
        return {node: place for place, node in enumerate(self.order)}

    @cached_property
    def exposed(self) -> set[Storage]:
        """What code outside the graph can reach, and so overwrite at any time."""
        given = [node for node in self.order if node.op in ("placeholder", "get_attr")]
        for node in (self.order[-1], *self.barriers):
            given += node, *node.all_input_nodes
        return storages_in(list(map(value_of, given)))

    @cached_property
    def _arguments(self) -> set[Storage]:
        """In a later call they may be views of each other, which Dynamo does not notice."""
        given = self.graph.find_nodes(op="placeholder")
        return storages_in([value_of(each) for each in given if not private.is_module_state(each)])

    def renewed(self) -> "Effects":
        """After nodes were added or erased."""
        return replace(self)

    def may_gather(self, members: Sequence[fx.Node]) -> bool:
        """Whether these nodes, which are in order, can all run at the place of the last."""
        own = set(members)
        read: set[Storage] = set()
        written: set[Storage] = set()
        for node in self.order[self.places[members[0]] : self.places[members[-1]] + 1]:
            writes = self.writes.get(node, ())
            inputs = [each for each in node.all_input_nodes if each not in own]
            reads = storages_in(list(map(value_of, inputs))) if written or node in own else set()
            if node in self.barriers or self._meet(writes, read) or self._meet(reads, written):
                return False
            if node in own:
                read |= reads
                written.update(writes)
        return True

    def may_pass(self, node: fx.Node, others: Collection[fx.Node]) -> bool:
        """Whether it can change places with these, whose values it does not use."""
        writes, reads = self.writes.get(node, ()), storages_in(inputs_values(node))
        written = set().union(*(self.writes.get(each, ()) for each in others))
        if node in self.barriers or self._meet(reads, written):
            return False
        used = [(value_of(each), inputs_values(each)) for each in others] if writes else []
        return not self._meet(writes, storages_in(used))

    def may_change_after(self, node: fx.Node, place: fx.Node) -> bool:
        """Whether the node's value can be overwritten once `place` has run."""
        storages, start = storages_in(value_of(node)), self.places[place]
        later = (each for node, each in self.writes.items() if self.places.get(node, 0) > start)
        return any(not storages.isdisjoint(each) for each in (self.exposed, *later))

    def _meet(self, some: Collection[Storage], others: set[Storage]) -> bool:
        if not some or not others:
            return False
        shared = not self._arguments.isdisjoint(some) and not self._arguments.isdisjoint(others)
        return shared or not others.isdisjoint(some)
