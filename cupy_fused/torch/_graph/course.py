"""A series that records gradients, and what it saves for them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..._plan.backward.keeping import kept_of, unread_slots
from ..._problem.kept import Kept
from .._operator import checked
from .._recipe import last_term
from .outline import Outline
from .region import Form
from .values import hint


class Needs(NamedTuple):
    """Of one member's backward pass. An index counts its form's arrays."""

    kept: tuple[Kept, ...]
    unread: tuple[int, ...]
    """Arrays of the result's shape and type whose values do not matter."""
    term: int | None
    """The array whose gradient is that of the result."""

    @classmethod
    def of(cls, form: Form, inputs: Sequence[Tensor], result: Tensor, may_change: bool) -> "Needs":
        """The tensors are fake. The result `may_change` before the backward pass."""
        arrays = [inputs[place] for place in form.arrays]
        checker, _ = checked(form.call, arrays, hint)
        problem, slots = checker.problem(), checker.arguments.arrays
        wanted = {slot for slot, each in enumerate(slots) if each.source.requires_grad}
        numbers = None if may_change else checker.numbers()
        kept = kept_of(problem, [each.layout() for each in slots], wanted, True, numbers)
        unread = unread_slots(problem, wanted, kept)
        read = {id(each.source) for slot, each in enumerate(slots) if slot not in unread}
        alike = [i for i, each in enumerate(arrays) if _hinted(each) == _hinted(result)]
        term = last_term(form.tree)
        unread_arrays = tuple(i for i in alike if id(arrays[i]) not in read)
        return cls(kept, unread_arrays, term if term in alike else None)

    @property
    def made(self) -> list[Kept]:
        """What the call writes beside its result."""
        return [each for each in self.kept if not each.is_result]


def _hinted(value: Tensor) -> object:
    return value.dtype, *map(hint, value.shape)


class Course(NamedTuple):
    """Only its last member's result leaves, and that depends on all others. So autograd can tell it
    from the members one by one only by when their gradients arrive.

    Its backward pass gets the values that are `read`, and then what each member has `made`.
    """

    outline: Outline
    needs: tuple[Needs, ...]
    first: int
    """The index of the first member's result. The given tensors come before."""
    wanted: tuple[int, ...]
    """The given tensors that need gradients."""

    @property
    def last(self) -> int:
        return self.first + len(self.needs) - 1

    def arrays_of(self, at: int) -> list[int]:
        """For each array of a member's form, the index of its value."""
        form = self.outline.forms[at]
        assert isinstance(form, Form)
        return [self.outline.inputs[at][place] for place in form.arrays]

    @property
    def read(self) -> list[int]:
        found = set()
        for at, needs in enumerate(self.needs):
            indices = enumerate(self.arrays_of(at))
            found |= {a for i, a in indices if a < self.first or i not in needs.unread}
            found |= {self.first + at for each in needs.kept if each.is_result}
        return sorted(found)

    @property
    def inner(self) -> list[int]:
        """The values between members that are read, and so outlast the forward pass."""
        return [index for index in self.read if self.first <= index < self.last]

    def made_by(self, at: int) -> range:
        """The places of a member's `made` among what is saved."""
        start = len(self.read) + sum(len(each.made) for each in self.needs[:at])
        return range(start, start + len(self.needs[at].made))

    def saver(self) -> Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]:
        """From the given tensors and those that leave the forward pass to what is saved."""
        read, end = self.read, 1 + len(self.inner)
        indices, results = [index for index in read if index < self.first], self.last in read

        def saved(given: Sequence[Tensor], made: Sequence[Tensor]) -> list[Tensor]:
            return [*(given[i] for i in indices), *made[1:end], *made[:results], *made[end:]]

        return saved

    @property
    def passed(self) -> int | None:
        """The given tensor whose gradient is that of the result, and so takes no kernel."""
        uses = Counter(index for at in range(len(self.needs)) for index in self.arrays_of(at))
        term = self.needs[-1].term
        index = None if term is None else self.arrays_of(-1)[term]
        return index if index in self.wanted and uses[index] == 1 else None

    @property
    def computed(self) -> list[int]:
        """The other ones that are wanted."""
        passed = self.passed
        return [index for index in self.wanted if index != passed]
