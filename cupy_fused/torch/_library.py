"""The adapter for tensors. Work goes on torch's current stream, into torch's memory."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, reduce
from operator import attrgetter
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from .._call.signature import Signature
from .._problem import functions
from .._problem.layout import FLOAT_TYPES, Layout, Shape, float_type, part_type
from .._problem.operations import (
    ChannelNorm,
    Convolution,
    NormAlong,
    Pool,
    Reduction,
    RowNorm,
    SoftmaxAlong,
    Upsampling,
)
from .._problem.values import Argument, Node, Operation, Value
from .._runtime import Prepared, dlpack
from .._runtime.arrays import Allocate, Array, Library
from . import _compat
from ._autograd import keeper_in, record
from ._tensors import PLAIN, check_ordinary, has_memory, is_wrapped, last_byte, refuse_transform

_AUTOCAST_WIDENS = ("exp", "expm1", "log", "log1p", "power", "square", "rsqrt", "softplus")


class _Torch(Library):
    orders_frees = True

    def view(self, name: str, source: Any) -> Array:
        check_ordinary(name, source)
        # DLPack would drop a lazy sign, and refuses a lazy conjugate.
        lazy = source.is_neg() or source.is_conj()
        plain = source.detach().resolve_conj().resolve_neg() if lazy else source
        try:
            array = dlpack.read(to_dlpack(plain), source, self, b"dltensor")
        except (RuntimeError, BufferError):
            if is_wrapped(source):
                refuse_transform(name)
            raise
        if not has_memory(plain, array):
            array, lazy = self._zeros(name, source), True
        frozen = source.is_inference() and not torch.is_inference_mode_enabled()
        array.writable = not lazy and not frozen
        array.tracked = source.requires_grad and torch.is_grad_enabled()
        return array

    def read(self, source: Any) -> tuple[object, int, Array | None]:
        """Only a tensor that is plainly its own memory goes without a view."""
        if type(source) not in PLAIN or source.is_neg() or _compat.is_forward_mode():
            return super().read(source)
        try:
            pointer = source.data_ptr()
            form, item_size, last = _form(
                source.shape, source.stride(), source.dtype, source.device
            )
            start = source.storage_offset() * item_size
            whole = pointer > start and start + last < source.untyped_storage().nbytes()
        except RuntimeError:  # It is sparse, nested or wrapped.
            whole = False
        if not whole or (item_size >= 8 and source.is_conj()):
            return super().read(source)
        frozen = source.is_inference() and not torch.is_inference_mode_enabled()
        tracked = source.requires_grad and torch.is_grad_enabled()
        return (self, form, pointer & 15, frozen, tracked), pointer, None

    def _zeros(self, name: str, source: torch.Tensor) -> Array:
        """Autograd passes zeros on without any memory. No other such tensor has values."""
        if is_wrapped(source):
            refuse_transform(name)
        if not _compat.is_zero_tensor(source):
            raise TypeError(
                f"{name} has no memory for its elements, as when FSDP has freed a parameter's "
                "storage; pass a tensor that holds its values"
            )
        zeros = torch.zeros(source.shape, dtype=source.dtype, device=source.device)
        return dlpack.read(to_dlpack(zeros), source, self, b"dltensor")

    def allocator(self, like: Array, layout: Layout) -> Allocate:
        shape, strides, dtype, _ = layout
        kind, device = getattr(torch, dtype), _device(like.device)

        def allocate() -> tuple[Any, int]:
            tensor = torch.empty_strided(shape, strides, dtype=kind, device=device)
            if type(tensor) is not torch.Tensor or _compat.is_functorch_wrapped(tensor):
                _check_new(tensor)
            return tensor, tensor.data_ptr()

        return allocate

    def scratch(self, size: int, device: int) -> tuple[object, int]:
        tensor = torch.empty_strided((size,), (1,), dtype=torch.uint8, device=_device(device))
        if type(tensor) is not torch.Tensor or _compat.is_functorch_wrapped(tensor):
            _check_new(tensor)
        return tensor, tensor.data_ptr()

    def stream(self, device: int) -> int:
        return _compat.current_stream(device)

    def habits(self) -> object:
        autocast = _compat.is_any_autocast_enabled() and (_autocast_on("cpu"), _autocast_on("cuda"))
        backends = _compat.is_cudnn_enabled(), _compat.is_mkldnn_enabled()  # They pick strides.
        return _compat.fp32_precision("cuda", "conv"), autocast, backends

    def precision(self, x: Array) -> str:
        """The switch is cuDNN's, which sees neither CPU tensors nor integers."""
        follows_cudnn = x.device is not None and part_type(x.dtype) in FLOAT_TYPES
        allowed = _compat.fp32_precision("cuda", "conv") == "tf32"
        return "tf32" if follows_cudnn and allowed else "float32"

    def autocast(self, nodes: Sequence[Node], arrays: Sequence[Array]) -> tuple[str, str] | None:
        """Follows the type through the unfused sequence."""
        place = "cpu" if arrays[0].device is None else "cuda"
        if not torch.is_autocast_enabled(place):
            return None
        dtype = operands = getattr(torch, float_type(arrays[0].dtype))
        types = [dtype]
        for op, inputs in nodes:
            # A condition takes no part in the type of a choice.
            inputs = inputs[1:] if op is functions.where else inputs
            given = [types[each.index] for each in inputs if type(each) is Value]
            dtype = reduce(torch.promote_types, given or types[:1])
            if dtype != torch.float64 and isinstance(op, Convolution):
                dtype = operands = torch.get_autocast_dtype(place)
            elif dtype != torch.float64 and op is functions.prelu:
                dtype = torch.get_autocast_dtype(place)
            elif op in functions.CONDITIONS:
                dtype = min(given, key=attrgetter("itemsize"))  # A boolean widens nothing.
            elif op.pointwise and op is not functions.bias:
                given = [arrays[each.slot] for each in inputs if type(each) is Argument]
                given = [getattr(torch, array.dtype) for array in given if array.shape]
                dtype = reduce(torch.promote_types, given, dtype)
            if _runs_in_float32(op, place):
                dtype = torch.promote_types(dtype, torch.float32)
            types.append(dtype)
        return type_name(dtype if dtype == torch.float64 else operands), type_name(dtype)

    def record(
        self,
        prepared: Prepared,
        signature: Signature,
        describe: Callable[..., Any],
        arguments: Sequence[Any],
    ) -> Any:
        if _compat.is_functorch_active():
            refuse_transform("this call")
        return record(prepared, signature, describe, arguments)

    def as_recorded(self, prepared: Prepared, signature: Signature) -> Prepared:
        return keeper_in(prepared, signature)[1]

    def may_be_mapped(self, source: Any) -> bool:
        storage = source.untyped_storage()
        return bool(storage.is_shared() or not storage.resizable())

    def mark_written(self, source: Any) -> None:
        torch.autograd.graph.increment_version(source)


@lru_cache(maxsize=1024)
def _form(
    shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device
) -> tuple[str, int, int]:
    """The four as text, which keeps its hash; the item size; and where the last element starts."""
    last = last_byte(shape, tuple(stride * dtype.itemsize for stride in strides))
    return f"{shape} {strides} {dtype} {device}", dtype.itemsize, last or 0


@cache
def _device(index: int | None) -> torch.device:
    return torch.device("cpu") if index is None else torch.device("cuda", index)


def _check_new(tensor: torch.Tensor) -> None:
    check_ordinary("the result, under the present dispatch mode,", tensor)
    if _compat.is_functorch_wrapped(tensor):
        refuse_transform("this call")


def _autocast_on(place: str) -> object:
    return torch.is_autocast_enabled(place) and torch.get_autocast_dtype(place)


def _runs_in_float32(op: Operation, place: str) -> bool:
    if place == "cpu":
        return isinstance(op, Pool) and len(op.windows) == 3
    if isinstance(op, Reduction):
        return op.kind in ("sum", "logsumexp")
    if isinstance(op, ChannelNorm):
        return op.kind == "group"
    if isinstance(op, RowNorm | NormAlong):
        return op.centred or _compat.AUTOCAST_WIDENS_RMS_NORM
    return (
        isinstance(op, SoftmaxAlong | Upsampling) or getattr(op, "name", None) in _AUTOCAST_WIDENS
    )


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


TORCH = _Torch()
