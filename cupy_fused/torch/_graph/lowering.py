"""Turns the nodes of Dynamo's graph into ATen calls, as far as a region could take those.

Each node runs on fake tensors under a dispatch mode. So modules, functions, methods and operators
all come out alike, and autocast's casts become calls of their own. Every other node stays as it was
written, and so keeps whatever it means to autograd.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map_only

from . import layers, pointwise, private, shaping
from .effects import Effects
from .overwrites import spare_overwrites
from .values import (
    added,
    are_equal,
    inputs_values,
    is_ordinary,
    storages_in,
    tensors_in,
    value_of,
)

# Their functions do nothing but call operators, or compute with numbers.
_PLAIN_MODULES = (
    *("torch", "torch.functional", "torch.nn.functional", "_operator", "builtins", "math"),
    *(f"torch._C._{part}" for part in ("nn", "fft", "linalg", "special")),
)
_SWITCHES = (
    "_set_grad_enabled",
    *(f"_{way}_{mode}" for way in ("enter", "exit") for mode in ("autocast", "inference_mode")),
)
_VIEWS = ("view", "reshape", "flatten", "expand")
_DROPOUTS = tuple(f"{a}{b}dropout" for a in ("", "feature_") for b in ("", "alpha_"))

# These make the host wait for the card: for a size, a number, or a solver's status.
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_WAITING_NAMES = ("linalg", "cholesky", "multinomial", "lift_fresh", "assert")


class _Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class _Unknown(Exception):
    """An operator that no region takes."""


class _Recorder(private.TorchDispatchMode):
    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self._run = run
        self.calls: list[_Call] = []

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":  # A fake tensor is asked for its device.
            return op(*args, **kwargs)
        self.calls.append(_Call(op, args, kwargs, self._run(op, *args, **kwargs)))
        return self.calls[-1].result


def lower(graph: fx.Graph) -> Effects:
    """Changes the graph in place. It computes the same, and overwrites less."""
    lowering = _Lowering(graph)
    fakes = [each for node in graph.nodes for each in tensors_in(value_of(node))]
    with private.faking(list(filter(private.is_plain_fake, fakes))), _modes_kept():
        for node in list(graph.nodes):
            if node.op.startswith("call"):
                lowering.lower(node)
        spare_overwrites(lowering.effects, lowering.unrecorded)
    return lowering.effects


@contextmanager
def _modes_kept() -> Iterator[None]:
    """A graph that ends within a `with` block leaves it to later code to switch back."""
    devices = "cpu", "cuda"
    kept = [(torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in devices]
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        for device, (enabled, dtype) in zip(devices, kept, strict=True):
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


class _Lowering:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.effects = Effects(graph)
        self.switched: dict[fx.Node, Any] = {}
        self.unrecorded: set[fx.Node] = set()
        """ATen calls that run with gradients switched off."""
        # Dynamo keeps only the last shape of such a tensor, for all its nodes.
        reshaped = [value_of(node.args[0]) for node in graph.nodes if _reshapes_in_place(node)]
        self.reshaped = storages_in(reshaped)

    def lower(self, node: fx.Node) -> None:
        inputs = inputs_values(node)
        name = getattr(node.target, "__name__", str(node.target))
        if private.only_logs(node.target) and not node.users:
            self.graph.erase_node(node)
        elif name in _SWITCHES:
            self.effects.barriers.add(node)
            if "inference" not in name:
                self.switched[node] = _run(node, *fx.map_arg((node.args, {}), self.switched.get))
        elif not _is_plain(node) or not self.reshaped.isdisjoint(storages_in(inputs)):
            self._leave_to_python(node, name)
        elif self._may_be_wider(node, name):
            self.effects.widened.add(node)
            self._observe(node, name)
        elif tensors_in((inputs, value_of(node))) and not self._replace(node):
            self._observe(node, name)

    def _may_be_wider(self, node: fx.Node, name: str) -> bool:
        """CUDA's autocast upsamples in float32, which fake tensors do not show.

        So a half type that follows from such a result is only sure again after a convolution.
        """
        is_half = any(each.is_cuda and each.itemsize == 2 for each in tensors_in(value_of(node)))
        upsamples = "interpolate" in name or "upsample" in name
        if upsamples and torch.is_autocast_enabled("cuda"):
            return is_half
        follows = not self.effects.widened.isdisjoint(node.all_input_nodes)
        return is_half and follows and not name.startswith("conv")

    def _leave_to_python(self, node: fx.Node, name: str) -> None:
        self.effects.barriers.add(node)
        self.effects.needs_host[node] = f"{name} runs Python code"

    def _replace(self, node: fx.Node) -> bool:
        """By its ATen calls, if they are all known."""
        value = value_of(node)
        inputs = tensors_in(inputs_values(node))
        # An operator gives a plain tuple, which lacks the names `values` and `indices`.
        is_indexed = all(user.target is getitem for user in node.users)
        is_pair = isinstance(value, tuple) and len(value) == 2 and is_indexed
        if not inputs or not all(map(is_ordinary, (*(value if is_pair else [value]), *inputs))):
            return False

        def run(op: Any, *args: Any, **kwargs: Any) -> Any:
            if not _is_known(op, args, kwargs):
                raise _Unknown
            # Dynamo has the result, and finding it again could add guards.
            return value if private.packet_name(op) in layers.NAMES else op(*args, **kwargs)

        nodes, args, kwargs = _detached(node)
        try:
            with private.below_autograd(), _Recorder(run) as recorder:
                result = _run(node, args, kwargs)
        except Exception:
            return False
        # A function may drop the indices that its operator gives.
        made = _ids(recorder.calls[-1].result) if recorder.calls else []
        if not made or _ids(result) != (made if is_pair else made[:1]):
            return False
        drops_indices = len(made) > 1 and not is_pair
        sizes = _sizes_among(node.all_input_nodes)
        tensors = {*nodes, *(id(call.result) for call in recorder.calls)}
        for each in (each for call in recorder.calls for each in _symbolic(call)):
            if not (id(each) in tensors if isinstance(each, Tensor) else each.node.expr in sizes):
                return False

        def node_of(each: Any) -> fx.Node:
            if isinstance(each, Tensor):
                return nodes[id(each)]
            holder, place = sizes[each.node.expr]
            with self.graph.inserting_before(node):
                return (
                    holder if place is None else added(holder, getitem, holder, place, value=each)
                )

        for call in recorder.calls:
            args, kwargs = tree_map_only(_SYMBOLIC, node_of, (call.args, call.kwargs))
            fake = value if call is recorder.calls[-1] else call.result
            if drops_indices and fake is value:  # The pair holds the memory that later nodes see.
                fake = value, *call.result[1:]
            nodes[id(call.result)] = last = self._add(node, call, args, kwargs, fake)
        if drops_indices:
            with self.graph.inserting_before(node):
                last = added(node, getitem, last, 0, value=value)
        node.replace_all_uses_with(last)
        self.graph.erase_node(node)
        return True

    def _add(self, before: fx.Node, call: _Call, args: Any, kwargs: Any, fake: Tensor) -> fx.Node:
        """One that only hands on its input is left out."""
        name = private.packet_name(call.op).removesuffix("_")
        if name in _DROPOUTS or (name in pointwise.CASTS and call.result is call.args[0]):
            return args[0]
        if name in _VIEWS and _is_idle_view(before, args[0]):
            return args[0]
        # A value in between was made without autograd.
        if fake is not value_of(before) and torch.is_tensor(fake) and fake.is_floating_point():
            given = tensors_in(fx.map_arg((args, kwargs), value_of))
            fake.requires_grad_(torch.is_grad_enabled() and any(a.requires_grad for a in given))
        with self.graph.inserting_before(before):
            node = self.graph.call_function(call.op, args, kwargs)
        node.meta = before.meta | {"example_value": fake}
        self._note(node, [call])
        if not torch.is_grad_enabled():
            self.unrecorded.add(node)
        return node

    def _observe(self, node: fx.Node, name: str) -> None:
        _, args, kwargs = _detached(node)
        try:
            with _Recorder(lambda op, *args, **kwargs: op(*args, **kwargs)) as recorder:
                _run(node, args, kwargs)
        except Exception:  # It needs more than values, as `backward` does.
            recorder.calls, name = [], f"{name}_"
        if not recorder.calls and name.endswith("_"):
            self._leave_to_python(node, name)
        self._note(node, recorder.calls)
        if order := _permutation(recorder.calls):
            self.effects.permutations[node] = order

    def _note(self, node: fx.Node, calls: list[_Call]) -> None:
        for op, args, kwargs, result in calls:
            given, name = private.bound(op, args, kwargs), private.packet_name(op)
            written = [given[each] for each in private.written_names(op)]
            if given.get("training") or given.get("use_input_stats"):  # Their schemas hide it.
                written += given.get("running_mean"), given.get("running_var")
            if storages := storages_in(written):
                self.effects.writes.setdefault(node, set()).update(storages)
            if op.namespace not in ("aten", "cupy_fused"):
                self.effects.needs_host[node] = f"{op} may run Python code"
            elif any(
                not each.is_cuda for each in tensors_in((args, kwargs)) + tensors_in(result)[:1]
            ):
                self.effects.needs_host[node] = f"{name} uses a tensor on the CPU"
            elif _waits(op, given):
                self.effects.needs_host[node] = f"{name} waits for the card"


_SYMBOLIC = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def _ids(result: Any) -> list[int]:
    return list(map(id, result if isinstance(result, tuple) else [result]))


def _symbolic(call: _Call) -> list[Any]:
    found: list[Any] = []
    tree_map_only(_SYMBOLIC, found.append, (call.args, call.kwargs))
    return found


def _sizes_among(inputs: list[fx.Node]) -> dict[Any, tuple[fx.Node, int | None]]:
    """By its expression, the node that is each number, or holds it at some place of a shape."""
    found: dict[Any, tuple[fx.Node, int | None]] = {}
    for node in inputs:
        value = value_of(node)
        listed: Any = enumerate(value) if isinstance(value, tuple | list) else [(None, value)]
        found |= {a.node.expr: (node, place) for place, a in listed if isinstance(a, _SYMBOLIC[1:])}
    return found


def _is_idle_view(view: fx.Node, source: fx.Node) -> bool:
    """Whether nothing tells it from its source. To autograd and hooks it is another tensor."""
    if any(user.op == "output" for user in view.users):
        return False
    alone = len(source.users) == 1 and source.op != "placeholder"
    return not value_of(source).requires_grad or (alone and torch.is_grad_enabled())


def _detached(node: fx.Node) -> tuple[dict[int, fx.Node], Any, Any]:
    """The node's arguments, with a tensor of its own for each input, and the inputs by its `id`."""
    values = {each: value_of(each) for each in node.all_input_nodes}
    own = {each: tree_map_only(Tensor, Tensor.detach, value) for each, value in values.items()}
    args, kwargs = fx.map_arg((node.args, node.kwargs), own.__getitem__)
    return {id(value): each for each, value in own.items()}, args, kwargs


def _run(node: fx.Node, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


def _is_plain(node: fx.Node) -> bool:
    if node.op == "call_method":
        return isinstance(value_of(node.args[0]), (*_SYMBOLIC, tuple))
    module = getattr(node.target, "__module__", None)
    return node.op == "call_function" and (
        module in _PLAIN_MODULES or private.is_operator(node.target)
    )


def _is_known(op: Any, args: Any, kwargs: Any) -> bool:
    name = private.packet_name(op) if op.namespace == "aten" else ""
    if name.removesuffix("_") in _DROPOUTS:
        return not args[2] or args[1] == 0
    if name in _VIEWS:
        result, given = op(*args, **kwargs), args[0]
        alike = result.dtype == given.dtype and result.untyped_storage() is given.untyped_storage()
        return alike and are_equal(result.shape, given.shape)
    if name in shaping.NAMES:  # Their overloads with `out=` call it by various names.
        return not private.written_names(op)
    known = name in (*layers.NAMES, *pointwise.CASTS, "pad") or pointwise.is_known(name)
    return known and "out" not in kwargs


def _reshapes_in_place(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    packet: Any = getattr(torch.ops.aten, name, None) if name.endswith("_") and node.args else None
    overloads = (
        [getattr(packet, a) for a in packet.overloads()] if private.is_operator(packet) else []
    )
    return any(torch.Tag.inplace_view in each.tags for each in overloads)


def _permutation(calls: list[_Call]) -> list[int] | None:
    names = [private.packet_name(call.op) for call in calls]
    if names not in (["permute"], ["transpose"]) or (x := calls[0].args[0]).ndim < 3:
        return None
    if names == ["permute"]:
        return [axis % x.ndim for axis in calls[0].args[1]]
    order, (one, other) = list(range(x.ndim)), calls[0].args[1:]
    order[one], order[other] = order[other], order[one]
    return order


def _waits(op: Any, given: dict[str, Any]) -> bool:
    name = private.packet_name(op)
    if name.removeprefix("_").startswith("index") and "indices" in given:
        return any(each.dtype == torch.bool for each in tensors_in(given["indices"]))
    return not _WAITING_TAGS.isdisjoint(op.tags) or any(each in name for each in _WAITING_NAMES)
