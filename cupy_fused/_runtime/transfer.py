"""Device copies of host arrays."""

from dataclasses import replace

import numpy as np

from .._problem.layout import Layout, dense_strides, in_bytes
from .arrays import Array
from .gpu import cupy
from .libraries import view_of


class DeviceCopy:
    """Dense, in the host array's own axis order, and with broadcast axes still broadcast."""

    def __init__(self, array: Array, upload: bool) -> None:
        distinct = tuple(slice(None if stride else 1) for stride in array.strides)
        host = array.as_numpy()[..., *distinct]
        self._host = host.transpose(_order(array))
        native = host.dtype.newbyteorder("=")
        if upload:
            self._buffer = cupy.asarray(np.require(self._host, native, ["C", "A"]))
        else:
            self._buffer = cupy.empty(self._host.shape, native)
        strides = in_bytes(uploaded_layout(array).strides, array.dtype)
        self.array = replace(
            view_of("", self._buffer), shape=array.shape, strides=strides, dtype=array.dtype
        )

    def download(self) -> None:
        if self._host.flags.carray and self._host.dtype.isnative:
            self._buffer.get(out=self._host)
        else:
            self._host[...] = self._buffer.get()


def uploaded_layout(array: Array) -> Layout:
    axes = zip(array.shape, array.strides, strict=True)
    distinct = tuple(size if stride else 1 for size, stride in axes)
    steps = zip(dense_strides(distinct, _order(array)), array.strides, strict=True)
    return Layout(array.shape, tuple(dense if given else 0 for dense, given in steps), array.dtype)


def _order(array: Array) -> list[int]:
    return sorted(range(len(array.shape)), key=lambda axis: -abs(array.strides[axis]))
