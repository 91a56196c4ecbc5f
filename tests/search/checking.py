"""Runs a case between guard bands, and compares every element with the reference."""

import random
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from guards import Guards, downloaded
from oracle import BOUNDS

from cupy_fused._runtime.gpu import cupy

from .bounds import Reference
from .calls import Call


class Trial:
    """A `bare` one has no bands and poisons no allocation, which would blind compute-sanitizer."""

    def __init__(self, case, device, bare=False):
        self.case, self.layer, self.bare = case, case.layer, bare
        self.guards = Guards(device, band_bytes=0) if bare else Guards(device)
        self.given = {}
        """Each array as a tensor, and whether the call gets it flipped."""
        self.call = Call(case, self._place)
        self.wanted = self._wanted()

    def run(self):
        call, layer = self.call, self.layer
        leaves = [call.arrays[name].requires_grad_() for name in self.wanted]
        self.upstream = call.random(call.shape, layer.result_view).to(call.dtype)
        upstream = self._place("upstream", self.upstream, layer.result_view) if leaves else None
        self.out = self._out()
        with nullcontext() if self.bare else self.guards.over_allocations():
            self.result = call.function(call.x, **call.options, out=self.out)
            self.gradients = torch.autograd.grad(self.result, leaves, upstream) if leaves else ()

    def check(self):
        self.guards.check()
        originals = {}
        exact = Call(self.case, partial(_exact_leaf, originals, bool(self.wanted)))
        reference = Reference(exact)
        result = self._result()
        assert result.dtype == self.call.dtype
        self._compare("the result", result, reference.value, reference.slack)
        for name, array in exact.arrays.items():
            if name in exact.updated:
                self._compare(name, self._read(name), array, reference.slacks[id(array)], floor=1)
            elif self.call.arrays[name] is not self.out:
                same = self._read(name).isclose(originals[name], 0, 0, equal_nan=True)
                assert same.all(), f"{name} was written"
        if self.wanted:
            leaves = [exact.arrays[name] for name in self.wanted]
            expected = reference.gradients(leaves, self.upstream.double())
            for name, leaf, own, right in zip(
                self.wanted, leaves, self.gradients, expected, strict=True
            ):
                slack = reference.slacks[id(leaf)]
                self._compare(f"the gradient of {name}", downloaded(own), right, slack, times=2)

    def _compare(self, name, own, right, slack, floor=0, times=1):
        assert own.shape == right.shape, name
        right, limits = right.detach(), torch.finfo(own.dtype)
        bound = max(BOUNDS[self.layer.mode], BOUNDS[str(own.dtype).removeprefix("torch.")])
        allowed = slack + bound * (right.abs() + floor) + limits.tiny
        error = (own.double() - right).abs()
        may_overflow = right.abs() + allowed >= limits.max
        wrong = torch.where(right.isnan(), ~own.isnan(), ~(error <= allowed) & ~may_overflow)
        assert not wrong.any(), (
            f"{name}: {wrong.sum()} of {wrong.numel()} wrong, first {wrong.nonzero()[0].tolist()}: "
            f"{own[wrong][0]} for {right[wrong][0]}, allowed {allowed[wrong][0]:.1e}"
        )
        # Sums of worst cases are generous. A lone convolution also meets the bound as a whole, if
        # it has enough weights for their rounding errors to average out.
        lone = self.layer.taps and not (self.layer.pre or self.layer.post or self.case.nan)
        if lone and right.count_nonzero() >= 1000 and self.given["weight"][0].numel() >= 64:
            share = error.norm() / right.norm()
            assert share <= times * bound, f"{name} is off by {share:.1e} of its norm"

    def _wanted(self):
        names = [name for name in self.call.arrays if "running" not in name]
        some = random.Random(repr(self.layer)).sample(names, (len(names) + 1) // 2)
        choices = {"none": [], "all": names, "x": ["x"], "parameters": names[1:], "some": some}
        return choices[self.layer.gradients]

    def _out(self):
        call, layer = self.call, self.layer
        if layer.out == "new":
            return None
        if layer.out == "in place":
            words = enumerate(layer.post)
            names = [f"post[{i}]" for i, word in words if word.endswith("whole")]
            names += ["x"] * (not layer.taps and layer.x_view != "broadcast")
            names = [name for name in names if call.arrays[name].shape == call.shape]
            if names:
                self.given["out"] = self.given[names[0]]
                return call.arrays[names[0]]
        view = "dense" if layer.result_view == "broadcast" else layer.result_view
        return self._place("out", torch.full(call.shape, torch.nan, dtype=call.dtype), view)

    def _result(self):
        if self.out is not None:
            assert self.result is self.out
            return self._read("out")
        if not isinstance(self.result, torch.Tensor):
            return torch.from_dlpack(self.result).cpu()
        assert self.bare or self.guards.holds(self.result), "the guards missed an allocation"
        return downloaded(self.result)

    def _read(self, name):
        tensor, flipped = self.given[name]
        tensor = downloaded(tensor)
        return tensor.flip(list(range(tensor.ndim))) if flipped else tensor

    def _place(self, name, values, view):
        strides, offset = _laid_out(values.shape, view)
        # Tensors have no negative strides, and NumPy has no bfloat16.
        flipped = view == "flipped" and values.dtype != torch.bfloat16
        values = values.flip(list(range(values.ndim))) if flipped else values
        tensor = self.guards.empty(values.shape, strides, values.dtype, offset, name, values)
        self.given[name] = tensor, flipped
        if not flipped:
            return tensor
        array = (cupy if tensor.is_cuda else np).from_dlpack(tensor)
        return array[(slice(None, None, -1),) * array.ndim]


def _exact_leaf(originals, tracked, name, values, _):
    originals[name] = values
    leaf = values.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    return leaf.requires_grad_(tracked and "running" not in name)


def _laid_out(shape, view):
    """Strides, and the offset of the first element."""
    axes = list(range(len(shape)))
    fastest_first = {"reversed": axes, "channels_last": [*axes[1:2], *axes[:1:-1], 0]}
    strides, step = [0] * len(shape), 2 if view == "gapped" else 1
    for axis in fastest_first.get(view, axes[::-1]):
        strides[axis] = step
        step = step * shape[axis] + {"gapped": 1, "cropped": 8}.get(view, 0)
    if view == "broadcast":
        strides[0] = 0
    return strides, int(view in ("misaligned", "gapped"))
