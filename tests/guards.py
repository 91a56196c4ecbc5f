"""Arrays in poisoned buffers, which show a stray store and spoil the result of a stray load."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from emulator import POISON
from emulator.compiler import SANITIZING

# Were it first imported under `over_allocations`, torch would keep the stand-ins.
import cupy_fused.torch._autograd  # noqa: F401
from cupy_fused._runtime.gpu import cupy

# AddressSanitizer has bands of its own, which also notice loads.
BAND_BYTES = 0 if SANITIZING else 1024


class Guards:
    """Buffers are filled and inspected on the host, so that a card runs no kernel of torch's."""

    def __init__(self, device, band_bytes=BAND_BYTES):
        self.device = device
        self._band_bytes = band_bytes
        self._tensors = []

    def empty(self, shape, strides, dtype, offset=0, name="an allocation", values=None):
        """Everything before, between and after its elements is poisoned, and so are they."""
        span = sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) + 1
        size = (offset + span) * dtype.itemsize * all(shape) + 2 * self._band_bytes
        buffer = torch.full((-(-size // 2),), POISON, dtype=torch.int16)
        form = self._band_bytes // dtype.itemsize + offset, tuple(shape), tuple(strides)
        if values is not None:
            _distinct(_over(buffer, dtype, *form)).copy_(_distinct(values, strides))
        tensor = _over(buffer.to(self.device), dtype, *form)
        self._tensors.append((name, tensor))
        return tensor

    @contextmanager
    def over_allocations(self):
        """Results, gradients and scratch memory."""
        with (
            mock.patch.object(torch, "empty_strided", self._standing_in(torch.empty_strided)),
            mock.patch.object(torch, "empty_like", self._standing_in(torch.empty_like)),
            mock.patch.object(torch, "empty", self._standing_in(torch.empty)),
            cupy.cuda.using_allocator(self._for_cupy) if self.device == "cuda" else nullcontext(),
        ):
            yield

    def holds(self, tensor):
        start = tensor.untyped_storage().data_ptr()
        return any(own.untyped_storage().data_ptr() == start for _, own in self._tensors)

    def check(self):
        for name, tensor in self._tensors:
            seen = _buffer_of(tensor)
            poison = torch.full_like(seen, POISON)
            for buffer in (seen, poison):
                _distinct(_over(buffer, *_form(tensor))).fill_(0)
            assert torch.equal(seen, poison), f"a store outside {name} of {tuple(tensor.shape)}"

    def _standing_in(self, allocate):
        def guarded(*args, **options):
            form = allocate(*args, **options)
            if form.device.type != self.device:
                return form
            return self.empty(form.shape, form.stride(), form.dtype)

        return guarded

    def _for_cupy(self, size):
        tensor = self.empty((size,), (1,), torch.uint8)
        memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), size, tensor, tensor.device.index)
        return cupy.cuda.MemoryPointer(memory, 0)


def downloaded(tensor):
    return _over(_buffer_of(tensor), *_form(tensor))


def _form(tensor):
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def _buffer_of(tensor):
    words = tensor.untyped_storage().nbytes() // 2
    return _over(tensor.detach(), torch.int16, 0, (words,), (1,)).to("cpu", copy=True)


def _over(buffer, dtype, *form):
    """Not a view of the buffer, which autograd would treat differently."""
    return buffer.new_empty(0, dtype=dtype).set_(buffer.untyped_storage(), *form)


def _distinct(tensor, strides=None):
    return tensor[tuple(slice(None if step else 1) for step in strides or tensor.stride())]
