"""Describes a rewritten graph, for `fusion_report` and the log."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence

from torch import fx, nn
from torch.utils._pytree import tree_leaves

from .. import _operator
from .._layers import LAYERS
from .._record import OWN_CALL, Layer, Part, Summary
from . import layers, pointwise, private
from .region import Region
from .shaping import Shaping
from .values import name_of

_LOG = logging.getLogger("cupy_fused")

_IN_RECIPES = {
    "convolve": "convolution",
    **dict.fromkeys(("row_norm", "BatchNorm", "GroupNorm", "InstanceNorm"), "norm"),
    **dict.fromkeys(("LayerNorm", "RMSNorm"), "norm"),
}


def summarize(
    graph: fx.Graph, regions: Sequence[Region], why_left: Callable[[fx.Node], str | None]
) -> Summary:
    namer = _Namer(private.captured_module())
    owners = {node: region for region in regions for node in region.members}
    found = {node: namer.layers_of(node) for node in graph.nodes}
    parts: list[Part] = []
    for node, own in found.items():
        if region := owners.get(node):
            if node is (region.layer or region.result):
                names = [_name(each) for each in region.members if not pointwise.is_cast(each)]
                held = tuple(layer for each in region.members for layer in found[each])
                parts.append(Part(namer.path_of(node), " + ".join(names), True, held))
        elif node.target is _operator.forward:
            parts.append(Part(namer.path_of(node), OWN_CALL, True, own))
        elif own:
            reason = why_left(node) if name_of(node) in layers.NAMES else _why_not_lowered(node)
            parts.append(Part(namer.path_of(node), reason or "", False, own))
            _LOG.info("left %s to PyTorch: %s", parts[-1].path or node.name, reason)
    return Summary(tuple(parts))


def _name(node: fx.Node) -> str:
    return node.target.name if isinstance(node.target, Shaping) else name_of(node)


def _why_not_lowered(node: fx.Node) -> str:
    if node.op == "get_attr":
        return "it is within a checkpoint, a condition or an autograd.Function"
    return "the kernels do not take its tensors, or this form of the operator"


class _Namer:
    def __init__(self, root: nn.Module | None) -> None:
        named = [] if root is None else list(root.named_modules())
        self._paths = {str(id(module)): path for path, module in named}
        self._layers = {path for path, module in named if isinstance(module, LAYERS)}
        self._counts: Counter[object] = Counter()

    def path_of(self, node: fx.Node) -> str:
        """Dynamo lists the modules around a node by their `id`."""
        keys = [key.partition("@")[0] for key in node.meta.get("nn_module_stack", ())]
        return next((self._paths[key] for key in reversed(keys) if key in self._paths), "")

    def layers_of(self, node: fx.Node) -> tuple[Layer, ...]:
        found = []
        for kind in _kinds(node):
            path = self.path_of(node)
            # A graph break leaves several graphs to one module, which only the source tells apart.
            line = None if path in self._layers else _last_line(node)
            count = self._counts[path, kind, line]
            self._counts[path, kind, line] += 1
            found.append(Layer(path, kind, (line, count) if line else count))
        return tuple(found)


def _last_line(node: fx.Node) -> str:
    return node.meta.get("stack_trace", "").rpartition("File ")[2]


def _kinds(node: fx.Node) -> list[str]:
    if node.target is _operator.forward:
        words = tree_leaves(_operator.parsed(str(node.args[0])))
        return [_IN_RECIPES[word] for word in words if word in _IN_RECIPES]
    if node.op == "get_attr":
        body = getattr(node.graph.owning_module, str(node.target), None)
        inner = body.graph.nodes if isinstance(body, fx.GraphModule) else ()
        return [kind for each in inner for kind in _kinds(each)]
    name = getattr(node.target, "__name__", "").partition(".")[0]
    if name in layers.CONVOLUTIONS:
        return ["convolution"]
    return ["norm"] if any(each in name for each in layers.NORMS) else []
