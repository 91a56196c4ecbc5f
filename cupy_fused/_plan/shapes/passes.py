"""One pass over a value, with the steps that it carries."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..arguments import Arguments
from ..builder import Builder
from ..chains import Chain, chain_arguments, chain_code, operands_of
from ..views import Cuts, View


class Pass(NamedTuple):
    x: View
    out: View
    pre: Chain = ()
    post: Chain = ()

    def sources(self) -> list[View]:
        """Of the value's shape."""
        return [self.x, *operands_of(self.pre)]

    def views(self) -> list[View]:
        return [*self.sources(), self.out, *operands_of(self.post)]

    def with_sources(self, change: Callable[[View], View]) -> "Pass":
        return self._replace(x=change(self.x), pre=[s.with_operands(change) for s in self.pre])

    def with_results(self, change: Callable[[View], View]) -> "Pass":
        post = [step.with_operands(change) for step in self.post]
        return self._replace(out=change(self.out), post=post)

    @contextmanager
    def folded(self, builder: Builder, cuts: Cuts) -> Iterator["Pass"]:
        """A result that does not fold is copied to its place afterwards."""
        out = self.out if self.out.fold(cuts) else builder.dense(self.out.shape, self.out.dtype)

        def fold(view: View) -> View:
            return builder.fold(view, cuts)

        yield self._replace(out=out).with_sources(fold).with_results(fold)
        if out != self.out:
            builder.copy(out, self.out)

    def configuration(self, axis: int, run: int, results: int) -> dict[str, Any]:
        """For a kernel that loads runs along an axis, and stores runs of `results`."""
        return {
            "input": self.x.tensor(axis, run),
            "output": self.out.tensor(axis, results),
            "pre": chain_code(self.pre, axis, run),
            "post": chain_code(self.post, axis, results),
        }

    def arguments(self) -> Arguments:
        return {
            "x": self.x.arguments(),
            "out": self.out.arguments(),
            "pre": chain_arguments(self.pre),
            "post": chain_arguments(self.post),
        }


def dense_like(builder: Builder, view: View, shape: tuple[int, ...], dtype: str) -> View:
    """With its axes in the same order in memory."""
    moving = [axis for axis in view.axes_in_memory() if view.strides[axis]]
    others = (axis for axis in range(len(shape)) if axis not in moving)
    return builder.dense(shape, dtype, (*others, *moving))
