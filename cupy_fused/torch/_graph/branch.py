"""A second branch of a CUDA graph, which packs each layer's weights while earlier layers run."""

import os
from collections.abc import Container
from typing import Any

import torch

from ..._runtime import Prepared
from ..._runtime.execute import launches_for, plan_of
from ..._runtime.gpu import card_of
from .._record import running

# A call's scratch memory is then its own throughout the graph. More than this holds its values.
_MOST_CALL_BYTES = 64 << 20
_MOST_BYTES = 512 << 20


class Branch:
    """While it is entered, the launchers of this thread offer it their calls."""

    def __init__(self, main: Any, side: Any, steady: Container[int]) -> None:
        """`steady` has the addresses of the tensors that the graph only reads."""
        self._main, self._side, self._steady = main, side, steady
        self._scratches: list[torch.Tensor] = []

    def __enter__(self) -> None:
        self._side.wait_stream(self._main)
        running.branch = self if os.environ.get("X_BRANCH", "1") == "1" else None

    def __exit__(self, *_: object) -> None:
        running.branch = None
        self._main.wait_stream(self._side)

    def queue(self, prepared: Prepared, pointers: list[int], device: int) -> bool:
        """Launches the whole call, unless no stage of it can go ahead."""
        plan = plan_of(prepared, card_of(device))
        early = plan.stages_within({i for i, each in enumerate(pointers) if each in self._steady})
        room = min(_MOST_CALL_BYTES, _MOST_BYTES - sum(map(len, self._scratches)))
        if not early or plan.scratch_bytes > room:
            return False
        stages = (prepared.launches.get(device) or launches_for(prepared, device)).stages
        with torch.cuda.stream(self._side):
            self._scratches.append(
                torch.empty(plan.scratch_bytes, dtype=torch.uint8, device=device)
            )
        pointers = [*pointers, self._scratches[-1].data_ptr()]
        for stage in stages[:early]:
            stage(pointers, self._side.cuda_stream)
        self._main.wait_stream(self._side)
        for stage in stages[early:]:
            stage(pointers, self._main.cuda_stream)
        return True
