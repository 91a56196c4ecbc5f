"""The adapters for NumPy, CuPy, JAX and other DLPack producers, and the choice among them."""

import importlib
import inspect
import sys
from functools import cache, lru_cache
from math import prod
from typing import Any

import numpy as np

from .._problem.layout import ITEM_SIZES, Layout, dense_strides, in_bytes, part_type, refuse_dtype
from . import adapters, dlpack
from .arrays import Allocate, Array, Library
from .gpu import cupy, require_gpu
from .maps import allocation_of


def is_array(kind: type) -> bool:
    """What torch.compile meets is known without `library_of`, which it cannot follow."""
    if kind in (tuple, list, str, int, float, type):
        return False
    is_tensor = hasattr(kind, "__torch_function__") and hasattr(kind, "__dlpack__")
    return is_tensor or library_of(kind) is not None


def view_of(name: str, source: object) -> Array:
    kind: type = type(source)
    library = library_of(kind)
    if library is None:
        raise TypeError(f"{name} {_why_no_array(source)}")
    return library.checked_view(name, source)


def _why_no_array(source: object) -> str:
    kind = type(source).__name__
    if isinstance(source, getattr(sys.modules.get("dask.array"), "Array", ())):
        return (
            "is a Dask array, which only an operator with a Dask x takes; "
            "call .compute() on it first"
        )
    # As xarray's classes do. Reading `data` could load a whole file.
    labelled = hasattr(source, "dims") or hasattr(source, "__dask_graph__")
    if labelled and inspect.getattr_static(source, "data", None) is not None:
        return f"has type {kind}, which only wraps an array; pass its .data"
    return f"must be a CuPy, NumPy, PyTorch or other DLPack array, got {kind}"


@lru_cache(maxsize=64)
def _name_of(dtype: np.dtype) -> str:
    return dtype.name  # NumPy spends microseconds on it.


@cache
def numpy_type(dtype: str) -> np.dtype:
    return np.dtype(importlib.import_module("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype)


class _Native(Library):
    """Libraries whose new arrays are NumPy's on the host and CuPy's on a device."""

    def allocator(self, like: Array, layout: Layout) -> Allocate:
        shape, strides, dtype, _ = layout
        kind, steps = numpy_type(dtype), in_bytes(strides, dtype)
        size = prod(shape) * kind.itemsize

        def on_host() -> tuple[Any, int]:
            array = np.ndarray(shape, kind, strides=steps)
            return array, array.ctypes.data

        if like.device is None:
            return on_host
        alloc, ndarray = cupy.cuda.alloc, cupy.ndarray
        # CuPy takes twice as long when it is told strides.
        told = None if size and strides == dense_strides(shape) else steps

        def on_device() -> tuple[Any, int]:
            memory = alloc(size)
            return ndarray(shape, kind, memory, told), memory.ptr

        return on_device

    def scratch(self, size: int, device: int) -> tuple[object, int]:
        memory = cupy.cuda.alloc(size)
        return memory, memory.ptr

    def stream(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr


class _NumPy(_Native):
    def view(self, name: str, source: Any) -> Array:
        return Array(
            source,
            self,
            source.ctypes.data,
            source.shape,
            source.strides,
            _name_of(source.dtype),
            None,
            writable=source.flags.writeable,
            swapped=not source.dtype.isnative,
        )

    def may_be_mapped(self, source: Any) -> bool:
        return not allocation_of(source).flags.owndata


class _CuPy(_Native):
    orders_frees = True

    def view(self, name: str, source: Any) -> Array:
        # CuPy 14.2 exports negative strides wrongly, so its arrays are read directly.
        memory = source.data
        dtype = _name_of(source.dtype)
        return Array(
            source, self, memory.ptr, source.shape, source.strides, dtype, source.device.id
        )

    def read(self, source: Any) -> tuple[object, int, Array | None]:
        memory = source.data
        pointer = memory.ptr
        form = self, source.shape, source.strides, source.dtype, memory.device_id, pointer & 15
        return form, pointer, None

    def read_as_pointer(self, source: Any) -> tuple[object, int, Array | None]:
        if not source._c_contiguous:
            return self.read(source)
        memory = source.data
        pointer = memory.ptr
        return (self, source.dtype, memory.device_id, pointer & 15), pointer, None


class _Refused(_Native):
    """A subclass that means more than its numbers."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def view(self, name: str, source: Any) -> Array:
        raise TypeError(f"{name} {self._reason}")


class _Producer(_Native):
    """Anything with `__dlpack__`. It is asked to have its data ready on CuPy's current stream."""

    def view(self, name: str, source: Any) -> Array:
        kind, device = source.__dlpack_device__()
        if kind not in dlpack.HOST_DEVICES + dlpack.CUDA_DEVICES:
            raise ValueError(f"{name} is on neither the host nor a CUDA device ({kind!r})")
        stream = None
        if kind in dlpack.CUDA_DEVICES:
            require_gpu()
            stream = self.stream(device) or 1  # DLPack calls the default stream 1.
        try:
            capsule = source.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # The protocol's way to meet a producer from before version 1.
            capsule = source.__dlpack__(stream=stream)
        return dlpack.read(capsule, source, self, argument=name)


class _Jax(_Producer):
    def view(self, name: str, source: Any) -> Array:
        if isinstance(source, sys.modules["jax"].core.Tracer):
            raise TypeError(f"{name} is a JAX tracer; call cupy_fused outside jit, grad and vmap")
        if not hasattr(source, "__dlpack_device__"):
            raise TypeError(f"{name} must be a JAX array of numbers, got {type(source).__name__}")
        if source.is_deleted():
            raise ValueError(f"{name} was deleted or donated; pass an array that still has data")
        if _name_of(source.dtype) not in ITEM_SIZES:
            refuse_dtype(name, source.dtype.name)
        device, *others = source.devices()
        if others:
            raise ValueError(
                f"{name} is sharded or replicated over {1 + len(others)} devices; gather it on "
                "one with jax.device_put(array, device), or pass each shard's .data"
            )
        # JAX would export it as the card's own memory.
        if device.platform != "cpu" and source.sharding.memory_kind == "unpinned_host":
            raise ValueError(
                f"{name} is in a card's unpinned host memory; pass numpy.asarray of it"
            )
        array = super().view(name, source)
        array.writable = False
        return array

    def allocator(self, like: Array, layout: Layout) -> Allocate:
        native = super().allocator(like, layout)

        def allocate() -> tuple[Any, int]:
            """Whatever would keep JAX from taking the result must show now, before the work."""
            widest = sys.modules["jax"].dtypes.canonicalize_dtype(np.float64)
            if (
                part_type(like.dtype) == part_type(layout.dtype) == "float64"
                and widest != np.float64
            ):
                raise TypeError(
                    f"x is {like.dtype}, but JAX would round the result while jax_enable_x64 is "
                    "off; switch that on, or pass an x in single precision"
                )
            array, pointer = native()
            if like.device is not None and array.__dlpack_device__()[0] == dlpack.MANAGED:
                # The program has given CuPy an allocator whose memory JAX does not import.
                with cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc):
                    return native()
            return array, pointer

        return allocate

    def finish(self, x: Any, result: Any) -> Any:
        jax = sys.modules["jax"]
        if isinstance(result, np.ndarray):
            return jax.device_put(result, x.device)
        return jax.dlpack.from_dlpack(result)


_NUMPY, CUPY, _PRODUCER, _JAX = _NumPy(), _CuPy(), _Producer(), _Jax()


@lru_cache(maxsize=256)
def library_of(kind: type) -> Library | None:
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if issubclass(kind, np.ma.MaskedArray):
        return _Refused(
            "is a masked array, whose mask would be lost; pass .filled(), or numpy.asarray of it "
            "to ignore the mask"
        )
    if issubclass(kind, np.ndarray):
        return _unless_reinterpreted(kind, _NUMPY, "numpy.asarray of it")
    if issubclass(kind, np.generic) or not (hasattr(kind, "__dlpack__") or "jax" in packages):
        return None
    if "cupy" in packages:
        return _unless_reinterpreted(
            kind, CUPY, "its .view(type=cupy.ndarray), like numpy.asarray,"
        )
    for package in packages & adapters.PACKAGES:
        return getattr(adapters, package).library
    return _JAX if packages & {"jax", "jaxlib"} else _PRODUCER


def _unless_reinterpreted(kind: type, library: Library, bare: str) -> Library:
    """A subclass with its own arithmetic carries something, which we would drop."""
    owners = (base.__module__ for base in kind.__mro__ if "__array_ufunc__" in vars(base))
    if next(owners, "numpy").partition(".")[0] in ("numpy", "cupy"):
        return library
    return _Refused(
        f"has type {kind.__name__}, whose own meaning, such as a unit or a mask, would be lost; "
        f"pass {bare} to use the bare numbers"
    )
