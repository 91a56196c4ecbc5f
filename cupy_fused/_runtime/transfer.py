"""Device copies of host arrays."""

from dataclasses import replace

import numpy as np

from .._problem.layout import dense_strides
from .arrays import Array
from .gpu import cupy
from .libraries import view_of


class DeviceCopy:
    """Dense, in the host array's own axis order, and with broadcast axes still broadcast."""

    def __init__(self, array: Array, upload: bool) -> None:
        distinct = tuple(slice(None if stride else 1) for stride in array.strides)
        host = array.as_numpy()[..., *distinct]
        order = sorted(range(host.ndim), key=lambda axis: -abs(array.strides[axis]))
        self._host = host.transpose(order)
        native = host.dtype.newbyteorder("=")
        if upload:
            self._buffer = cupy.asarray(np.require(self._host, native, ["C", "A"]))
        else:
            self._buffer = cupy.empty(self._host.shape, native)
        steps = zip(dense_strides(host.shape, order), array.strides, strict=True)
        strides = tuple(dense * host.itemsize if given else 0 for dense, given in steps)
        self.array = replace(
            view_of("", self._buffer), shape=array.shape, strides=strides, dtype=array.dtype
        )

    def download(self) -> None:
        if self._host.flags.carray and self._host.dtype.isnative:
            self._buffer.get(out=self._host)
        else:
            self._host[...] = self._buffer.get()
