"""Decides how long a series is, by its memory.

A series holds its inputs and its results throughout, and a `cat` from its first piece on. So it is
only as long as lets it stay within the memory that the graph needs at some other place anyway.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import Any

from torch import fx

from .course import Needs
from .outline import Join
from .region import Form
from .values import bytes_of, hint, value_of

# This bounds the search.
_MOST_MEMBERS = 256

# Even the smallest graph may take this much more.
_SPARE_BYTES = 1 << 20

# Gradients leave a series together, and DDP sends none before that.
_MOST_RECORDED = 32

# In a backward pass: the gradients of the result, of the convolution's result, and of the input.
_PASSING_ARRAYS = 3

# PyTorch saves more than we do, such as cast weights and the inputs of activations.
_SPARE_SHARE = 100


class Budget:
    """It knows the members' inputs and results, at the sizes of the call that is captured."""

    def __init__(self, order: Sequence[fx.Node], forms: Mapping[fx.Node, Form | Join]) -> None:
        self._places = {node: place for place, node in enumerate(order)}
        self._joins = {node: form for node, form in forms.items() if isinstance(form, Join)}
        values = {each for node in forms for each in (node, *node.all_input_nodes)} & {*order}
        self._sizes = {node: bytes_of(value_of(node)) for node in values}
        self._ends = {a: max(map(self._places.__getitem__, (a, *a.users))) for a in values}
        changes = [0] * (len(order) + 1)
        for node, size in self._sizes.items():
            changes[self._places[node]] += size
            changes[self._ends[node] + 1] -= size
        self._held = list(accumulate(changes))
        self._scratches = dict.fromkeys(forms, 0)
        """What a member may need while it runs."""
        peaks = [self._note(a, form) for a, form in forms.items() if isinstance(form, Form)]
        self._most = max(self._held + peaks) + _SPARE_BYTES

    def _note(self, node: fx.Node, form: Form) -> int:
        """Its scratch memory. Returns what the graph is sure to hold at its place."""
        x: Any = node.args[0]
        weight = form.weight(range(len(node.args)))
        own = node.meta["staged_bytes"] + (0 if weight is None else _input_bytes(node, weight))
        # The work before a layer may take a pass of its own, as it does in PyTorch.
        before = _input_bytes(node, 0) * form.has_pre
        self._scratches[node] = own + before
        place = self._places[node]
        is_kept = self._ends.get(x, place) > place
        pieces = self._sizes[x] if x.meta.get("replaces_pieces") else 0
        return self._held[place] + own + before * is_kept + pieces

    def cut(self, run: list[fx.Node]) -> Iterator[list[fx.Node]]:
        """If it can, where no piece is parted from its `cat`."""
        while run:
            lengths = range(min(len(run), _MOST_MEMBERS), 0, -1)
            parted = self._parting_lengths(run)
            tried = sorted(lengths, key=parted.__contains__)
            length = next((a for a in tried if self._needed(run[:a]) <= self._most), 1)
            yield run[:length]
            run = run[length:]

    def joins(self, members: Sequence[fx.Node]) -> dict[fx.Node, Join]:
        """Those of a series. A piece is resident in one of them, if only the series sees it."""
        end = self._places[members[-1]]
        free: set[Any] = {node for node in members if self._ends[node] <= end}
        found = {}
        for node in filter(self._joins.__contains__, members):
            join, resident = self._joins[node], []
            for piece, part, gains in zip(
                node.args, node.meta["parts"], join.resident, strict=True
            ):
                resident.append(gains and not part and piece in free)
                free -= {piece} if resident[-1] else set()
            found[node] = join._replace(resident=tuple(resident))
        return found

    def _parting_lengths(self, run: Sequence[fx.Node]) -> set[int]:
        indices: dict[Any, int] = {node: index for index, node in enumerate(run)}
        lengths: set[int] = set()
        for node in filter(self._joins.__contains__, run):
            whole = (a for a, part in zip(node.args, node.meta["parts"], strict=True) if not part)
            first = min((indices[a] for a in whole if a in indices), default=indices[node])
            lengths.update(range(first + 1, indices[node] + 1))
        return lengths

    def _needed(self, members: list[fx.Node]) -> int:
        start, end = self._places[members[0]], self._places[members[-1]]
        homes: dict[Any, fx.Node] = {}
        for node, join in reversed(self.joins(members).items()):
            pieces = zip(node.args, join.resident, strict=True)
            homes |= {piece: homes.get(node, node) for piece, resident in pieces if resident}
        changes = [0] * (len(members) + 1)
        spans: dict[fx.Node, tuple[int, int]] = {}
        for at, node in enumerate(members):
            changes[at] += self._scratches[node]
            changes[at + 1] -= self._scratches[node]
            first, last = spans.get(home := homes.get(node, node), (at, at))
            spans[home] = first, max(last, self._ends[node] - start)
        throughout = self._held[start] - self._sizes[members[0]]
        for home, (first, last) in spans.items():
            if start + last > end:
                throughout += self._sizes[home]
            else:
                changes[first] += self._sizes[home]
                changes[last + 1] -= self._sizes[home]
        return throughout + max(accumulate(changes))


class SavingBudget:
    """For series that record gradients, which hold all that they saved until their backward pass
    ends. That pass also needs a few arrays of the largest size, and the parameters' gradients."""

    def __init__(self, needs: Mapping[fx.Node, Needs]) -> None:
        nodes = list(needs)
        copies = (1 + sum(a.kind == "elements" for a in each.kept) for each in needs.values())
        sizes = [bytes_of(value_of(node)) for node in nodes]
        self._saved = dict(zip(nodes, accumulate(map(mul, sizes, copies)), strict=True))
        self._sizes = {a: max(b, _input_bytes(a, 0)) for a, b in zip(nodes, sizes, strict=True)}
        gradients = accumulate(map(_parameter_bytes, reversed(nodes)))
        self._gradients = dict(zip(reversed(nodes), gradients, strict=True))
        """Those of a member and of all later ones."""
        peak = max((self._needed([node]) for node in nodes), default=0)
        self._most = peak + max(_SPARE_BYTES, peak // _SPARE_SHARE)

    def cut(self, run: list[fx.Node]) -> Iterator[list[fx.Node]]:
        while run:
            starts = (run[:a] for a in range(min(len(run), _MOST_RECORDED), 1, -1))
            fitting = (a for a in starts if _has_one_end(a) and self._needed(a) <= self._most)
            yield (members := next(fitting, run[:1]))
            run = run[len(members) :]

    def _needed(self, members: list[fx.Node]) -> int:
        passing = _PASSING_ARRAYS * max(map(self._sizes.__getitem__, members))
        return self._saved[members[-1]] + passing + self._gradients[members[0]]


def _has_one_end(members: list[fx.Node]) -> bool:
    own = {*members}
    return all(node.users and own.issuperset(node.users) for node in members[:-1])


def _parameter_bytes(node: fx.Node) -> int:
    given = (value_of(each) for each in node.all_input_nodes if each.op == "placeholder")
    return sum(bytes_of(each) for each in given if each.requires_grad)


def _input_bytes(node: fx.Node, place: int) -> int:
    value, part = value_of(node.args[place]), node.meta["parts"][place]
    return bytes_of(value) * part[2] // hint(value.shape[part[0]]) if part else bytes_of(value)
