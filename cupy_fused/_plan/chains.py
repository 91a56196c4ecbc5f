"""Steps that are fused into a kernel."""

from collections.abc import Sequence
from typing import NamedTuple

from .launch import Arguments, Scalar
from .views import INNER, View, optional_arguments


class Step(NamedTuple):
    template: str
    """The step's type in cuda_src/common/steps.cuh, with {} for its operand's."""
    operand: View | None = None
    scalars: tuple[int, ...] = ()
    calls: int = 0
    """In a user's expression, of functions that branch."""

    @property
    def binds(self) -> bool:
        """Whether it supplies an operand to a later step, which must be in the same chain."""
        return self.template.startswith("Bind")

    @property
    def waits_for_patch(self) -> bool:
        """In `post`: whether it needs positions, or is too long to unroll over a tile's sums."""
        return self.varies_along(INNER) or self.calls > 0

    def varies_along(self, axis: int) -> bool:
        return self.operand is not None and self.operand.strides[axis] != 0


Chain = Sequence[Step]


def chain_type(chain: Chain, axis: int = INNER, run: int = 1) -> str:
    steps = (
        step.template.format(step.operand and step.operand.tensor(axis, run)) for step in chain
    )
    return f"Chain<{', '.join(steps)}>"


def chain_arguments(chain: Chain) -> list[Arguments]:
    return [
        {
            "operand": optional_arguments(step.operand),
            "scalars": [*map(Scalar, step.scalars), 0, 0][:2],
        }
        for step in chain or [Step("")]
    ]


def operands_of(chain: Chain) -> list[View]:
    return [step.operand for step in chain if step.operand is not None]
