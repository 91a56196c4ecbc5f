"""Runs a series that records gradients. To autograd it is one node."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._autograd import gradients_through, is_beyond_kernels
from .._tensors import is_subclass
from .course import Course
from .launcher import compute, present_habits, runner_of
from .outline import Join
from .region import Form
from .rewinding import backward_of, forward_of


def trainer_of(course: Course) -> Callable[..., list[Tensor]]:
    """As `launcher_of`."""
    trainer = Trainer(course)

    def series(habits: object, *given: Tensor) -> list[Tensor]:
        made = trainer.forward(habits, given)
        if made is None:
            return course.outline.run(given, compute, Join.copied)
        return [_Recorded.apply(trainer, made, *given)]

    return series


class Trainer:
    def __init__(self, course: Course) -> None:
        outline = course.outline
        self.course, self.updated = course, outline.updated
        self.saved = course.saver()
        self._passed, self._computed = course.passed, course.computed
        self.forward = runner_of(
            partial(forward_of, course), outline.varying, outline.device, self.updated
        )
        # Hooks on saved tensors may give them back in any layout.
        tensors = course.made_by(len(course.needs) - 1).stop + 1
        self.backward = runner_of(partial(backward_of, course), range(tensors), outline.device, ())

    def gradients(
        self, saved: Sequence[Tensor], upstream: Tensor, run: Callable[[list[Tensor]], list[Tensor]]
    ) -> list[Tensor | None]:
        """One for each given tensor. `run` is `rewind`, or an operator that calls it."""
        gradients: list[Tensor | None] = [None] * self.course.first
        if self._passed is not None:
            gradients[self._passed] = upstream
        if self._computed:
            for index, each in zip(self._computed, run([*saved, upstream]), strict=True):
                gradients[index] = each
        return gradients

    def rewind(self, tensors: list[Tensor]) -> list[Tensor]:
        if tensors[-1].is_neg() or not tensors[-1].data_ptr():  # Autograd's lazy signs and zeros.
            tensors[-1] = tensors[-1].resolve_neg().clone()
        return or_refusal(self.backward(present_habits(), tensors))

    def pytorch_gradients(self, saved: Sequence[Tensor], upstream: Tensor) -> list[Tensor | None]:
        def member(form: Form, inputs: list[Tensor]) -> Tensor:
            result = form.call.in_pytorch([inputs[place] for place in form.arrays])
            return result.to(getattr(torch, form.result_type))

        def whole(given: list[Tensor]) -> Tensor:
            return course.outline.run(given, member, Join.copied)[0]

        course, indices = self.course, range(self.course.first)
        known = dict(zip(course.read, saved, strict=False))
        needed = [index in course.wanted for index in indices]
        return gradients_through(whole, [*map(known.get, indices)], upstream, needed)


def or_refusal(made: list[Tensor] | None) -> list[Tensor]:
    if made is None:
        raise TypeError(
            "a tensor has no memory for its elements, as when FSDP has freed a parameter's storage"
        )
    return made


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, trainer: Trainer, made: list[Tensor], *given: Tensor) -> Tensor:
        context.trainer = trainer
        context.save_for_backward(*trainer.saved(given, made))
        context.set_materialize_grads(False)
        return made[0]

    @staticmethod
    def backward(context: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return (None,) * len(context.needs_input_grad)
        trainer, saved = context.trainer, context.saved_tensors
        if is_beyond_kernels(upstream) or is_subclass(upstream):
            return None, None, *trainer.pytorch_gradients(saved, upstream)
        return None, None, *trainer.gradients(saved, upstream, trainer.rewind)
