"""Runs a call by a plan that the user picked, with the kernels that they edited."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from .._call import entry
from .._call.signature import Signature
from .._plan import Card, Kernel, Launch, Plan, plan_for
from .._runtime import Prepared, nvrtc
from .._runtime.cubins import cubin_of
from .._runtime.gpu import why_no_gpu
from .._runtime.placement import device_for_host_arrays
from .calls import Probe


@dataclass(frozen=True, kw_only=True)
class Edited(Kernel):
    """Another text, which is launched as the original would be."""

    original: Kernel
    text: str

    @property
    def name(self) -> str:
        return self.original.name

    @property
    def needs_hopper(self) -> bool:
        return self.original.needs_hopper

    @property
    def cooperative(self) -> bool:
        return self.original.cooperative

    def source(self) -> str:
        return self.text


class Choice(NamedTuple):
    rank: int | None
    edits: tuple[tuple[int, Edited], ...]
    """After the number of each kernel."""


def edits_of(sources: object, kernels: Sequence[Kernel]) -> tuple[tuple[int, Edited], ...]:
    if not isinstance(sources, Mapping):
        raise TypeError(
            "sources must be a dict from a kernel's number to its CUDA text, as in {0: text}; "
            f"got a {type(sources).__name__}"
        )
    edits = []
    for number, text in sources.items():
        if not isinstance(number, numbers.Integral) or not 0 <= int(number) < len(kernels):
            raise ValueError(
                f"sources has the key {number!r}, but the plan's kernels are numbered "
                f"{[*range(len(kernels))]}"
            )
        if not isinstance(text, str):
            raise TypeError(f"sources[{number}] must be CUDA text, got a {type(text).__name__}")
        own = kernels[int(number)]
        edited = Edited(original=own, text=text, real=own.real, argument_layout=own.argument_layout)
        edits.append((int(number), edited))
    return tuple(edits)


class Runner(Probe):
    """The call is checked anew each time, so it sees its arguments as they are by then."""

    computes = True

    def __init__(self, x: Any, choice: Choice, card: Card) -> None:
        super().__init__(x)
        self._choice, self._card = choice, card

    def finish(self, prepared: Prepared, signature: Signature) -> Any:
        if prepared.recorded:
            raise NotImplementedError(
                "run records nothing for autograd; call it under torch.no_grad(), or explain "
                "detached tensors"
            )
        task = prepared.problem, prepared.layouts
        known = entry.remembered((Runner, self._choice, *task, repr(prepared.scalars)))
        if not known:
            for number, kernel in self._choice.edits:
                _check_compiles(number, kernel, self._card)
            known.append({})
        if prepared.device is not None or not self._needs_numpy():
            prepared.launches, prepared.planner = known[0], partial(_plan, task, self._choice)
        result = entry.run(prepared, signature)
        # Of the arguments that are written, `out` comes last.
        return signature.sources[prepared.modified[-1][0]] if result is None else result

    def _needs_numpy(self) -> bool:
        if self._choice.edits and (reason := why_no_gpu()):
            raise RuntimeError(f"sources compile, but running them needs a GPU, and {reason}")
        on_host = device_for_host_arrays() is None
        if self._choice.edits and on_host:
            raise RuntimeError("sources compile, but CUPY_FUSED_DEVICE=cpu keeps them from running")
        return on_host


def _plan(task: Any, choice: Choice, card: Card) -> Plan:
    plan = plan_for(*task, card, choice.rank)
    stages = [*plan.stages]
    launches = [(at, stage) for at, stage in enumerate(stages) if isinstance(stage, Launch)]
    for number, edited in choice.edits:
        if number >= len(launches) or launches[number][1].kernel != edited.original:
            raise ValueError(
                f"sources[{number}] replaces a kernel that the call does not use on {card.name} "
                "with its present arguments; explain it again, with card=None"
            )
        at, launch = launches[number]
        stages[at] = replace(launch, kernel=edited)
    return replace(plan, stages=tuple(stages))


def _check_compiles(number: int, kernel: Edited, card: Card) -> None:
    target = "sm_90a" if kernel.needs_hopper else f"sm_{card.architecture}"
    try:
        cubin = cubin_of(kernel.text, target, f"an edited {kernel.name}")
    except nvrtc.CompileError as error:
        raise ValueError(f"sources[{number}] does not compile:\n{error}") from None
    if f".text.{kernel.name}\0".encode() not in cubin:
        raise ValueError(
            f'sources[{number}] must keep its extern "C" __global__ function {kernel.name}'
        )
