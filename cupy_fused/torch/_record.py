"""What has become of a model's convolutions and norms in its calls so far."""

import threading
from collections import Counter
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

ON_THE_CPU = "it is on the CPU, where PyTorch is faster"
OWN_CALL = "a call of cupy_fused"


class Layer(NamedTuple):
    """One use of a convolution or norm. Graphs for other modes and sizes give it the same."""

    path: str
    """Of the module that computes it."""
    kind: str
    """Either "convolution" or "norm"."""
    place: object = 0
    """Tells apart those of one path and kind."""


class Part(NamedTuple):
    """One call of ours, or something that is left to PyTorch."""

    path: str
    text: str
    """The call's operations, or the reason."""
    fused: bool
    layers: tuple[Layer, ...] = ()


@dataclass(frozen=True, eq=False)
class Summary:
    """Of one graph. Its paths start at the module that was called."""

    parts: tuple[Part, ...]


@dataclass(eq=False)
class Record:
    """Of one module's own calls, as opposed to those that were captured within its parent's."""

    summaries: dict[Summary, None] = field(default_factory=dict)
    """The latest is last."""
    captures: Counter[CodeType] = field(default_factory=Counter)
    given_up: dict[CodeType, Summary] = field(default_factory=dict)
    """The functions that run as they are written."""
    replays: bool = False
    replayer: Any = None
    unreplayed: dict[str, None] = field(default_factory=dict)
    """The reasons."""

    def note(self, summary: Summary) -> None:
        self.summaries.pop(summary, None)
        self.summaries[summary] = None


class _Running(threading.local):
    record: Record | None = None
    """Of the innermost fused module that this thread is in."""


running = _Running()
