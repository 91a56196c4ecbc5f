"""`torch.compile(model, backend="cupy_fused")`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ._library import TORCH
from ._record import Summary

graphs_of = WeakIdKeyDictionary()
"""The summaries of the graphs that have run, by a module or by the storage of its weights."""


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Gives convolutions and norms, with the work around them, to us, and the rest to Inductor.

    `mode` and `options` are those of `torch.compile`.

    Example:
        `model = torch.compile(model, backend="cupy_fused", mode="reduce-overhead")`
    """
    from ._graph import private
    from ._graph.operators import with_operators

    root = private.captured_module()
    given = graph.graph.find_nodes(op="placeholder")
    weights = [place for place, node in enumerate(given) if private.is_module_state(node)][:1]
    summary, warmer = with_operators(graph, example_inputs, launches=True)
    compiled = private.inductor(graph, example_inputs, mode, options)
    if root is not None and not weights:
        _note(root, summary)

    def run(*arguments: Any) -> Any:
        if private.is_faking():  # DDP has each part of a graph run so, for the shapes of the next.
            return compiled(*arguments)
        # Models of one class share a graph, so only its arguments say whose call this is.
        for place in weights:
            _note(arguments[place].untyped_storage(), summary)
        warmer.warm(arguments, TORCH.habits())
        return compiled(*arguments)

    return run


def _note(owner: object, summary: Summary) -> None:
    graphs_of.setdefault(owner, {})[summary] = None
