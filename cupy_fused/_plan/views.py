"""Arrays inside a plan, and their folding into the three axes that kernels index."""

from math import gcd, prod
from typing import NamedTuple

from .._problem.layout import ITEM_SIZES, WIDE_TYPES, Shape, dense_strides
from .arguments import Address, Arguments, Struct
from .launch import SCRATCH

SAMPLE, CHANNEL, INNER = range(3)

Cuts = tuple[int, int]
"""The first axis that folds into `channel`, and the first that folds into `inner`."""

CHANNELS_SECOND: Cuts = (1, 2)

# Element type: its name in cuda_src/. The last two are tables of a norm.
_ELEMENTS = {
    "float16": "Half",
    "bfloat16": "Bfloat",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
    "bool": "Bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "coefficients of float": "Coefficients",
    "coefficients of double": "Coefficients",
}
_SIZES = {**ITEM_SIZES, "coefficients of float": 16, "coefficients of double": 32}


class View(NamedTuple):
    address: Address
    shape: Shape
    strides: Shape
    dtype: str
    alignment: int = 16
    batched: bool = False
    """Whether it is known to follow the samples, even in a batch of one."""

    @property
    def item_size(self) -> int:
        return _SIZES[self.dtype]

    @property
    def element(self) -> str:
        return element_of(self.dtype)

    @property
    def is_table(self) -> bool:
        return self.dtype not in ITEM_SIZES

    @property
    def held_as(self) -> str:
        """As a step's operand. What float32 cannot hold is not rounded before it is used."""
        return self.element if self.is_table else "double" if self.dtype in WIDE_TYPES else "Real"

    @property
    def distinct(self) -> int:
        """Elements, not counting the repeats of a broadcast."""
        return prod(size for size, stride in zip(self.shape, self.strides, strict=True) if stride)

    def broadcast(self, shape: Shape, first_axis: int) -> "View":
        strides = [0] * len(shape)
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            strides[first_axis + axis] = stride if size > 1 else 0
        return self._replace(shape=shape, strides=tuple(strides))

    @property
    def in_scratch(self) -> bool:
        return self.address.slot == SCRATCH

    def axes_in_memory(self) -> Shape:
        """From slowest to fastest, without those of size 1."""
        axes = (axis for axis, size in enumerate(self.shape) if size > 1)
        return tuple(sorted(axes, key=lambda axis: -abs(self.strides[axis])))

    def permuted(self, axes: Shape) -> "View":
        """An axis that is left out stays at index 0."""
        shape, strides = (tuple(of[axis] for axis in axes) for of in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def as_dense(self, shape: Shape) -> "View":
        return self._replace(shape=shape, strides=dense_strides(shape))

    def as_table(self, shape: Shape, batched: bool, first_sample: int) -> "View":
        """Its numbers as the coefficients of a norm, for a value of this shape."""
        table = self.as_dense((shape[0] if batched else 1, shape[1]))
        table = table._replace(dtype=f"coefficients of {self.element}", batched=batched)
        return table.from_sample(first_sample)

    def from_sample(self, sample: int) -> "View":
        return self.moved(sample * self.strides[0])

    def moved(self, elements: int) -> "View":
        skipped = elements * self.item_size
        address = Address(self.address.slot, self.address.offset + skipped)
        return self._replace(address=address, alignment=gcd(self.alignment, skipped))

    def fold(self, cuts: Cuts) -> "View | None":
        """The same elements on three axes, if each of them then has one stride."""
        strides = []
        for start, end in zip((0, *cuts), (*cuts, len(self.shape)), strict=True):
            axes = [axis for axis in range(start, end) if self.shape[axis] > 1]
            for outer, inner in zip(axes, axes[1:], strict=False):
                if self.strides[outer] != self.strides[inner] * self.shape[inner]:
                    return None
            strides.append(self.strides[axes[-1]] if axes else 0)
        return self._replace(shape=fold_shape(self.shape, cuts), strides=tuple(strides))

    def packs(self, axis: int, run: int) -> bool:
        """Whether runs along an axis can move in one aligned access."""
        needed = min(16, run * self.item_size)
        others = (stride for other, stride in enumerate(self.strides) if other != axis)
        aligned = all(stride * self.item_size % needed == 0 for stride in others)
        return run == 1 or (self.strides[axis] == 1 and self.alignment >= needed and aligned)

    def longest_run(self, axis: int, length: int, most: int = 8) -> int:
        """The longest pack, up to 16 bytes, that divides `length`."""
        run = max(1, min(most, 16 // self.item_size))
        while length % run or not self.packs(axis, run):
            run //= 2
        return run

    def common_run(self, axis: int, length: int, most: int = 8) -> int:
        """As `longest_run`, but pairs move singly, which leaves fewer kernels to compile."""
        run = self.longest_run(axis, length, most)
        return run if run > 2 or self.item_size == 8 else 1

    def tensor(self, axis: int = INNER, run: int = 1) -> str:
        """The `Tensor` type of a folded view that is accessed in runs along `axis`."""
        kinds = [{0: "kZero", 1: "kOne"}.get(stride, "kAny") for stride in self.strides]
        whole = self.strides[INNER] and self.strides[CHANNEL]
        if self.shape[SAMPLE] == 1 and (whole or self.batched):
            kinds[SAMPLE] = "kAny"  # A batch of one shares the kernels of larger batches.
        if self.packs(axis, run):
            access = "kPacked"
        elif self.strides[axis] == 0:
            access = "kRepeated"
        else:
            access = "kAlongChannels" if axis == CHANNEL else "kAlongInner"
        return f"Tensor<{self.element}, {', '.join(kinds)}, {access}>"

    def arguments(self) -> Arguments:
        return _arguments(self.address, *self.strides)

    def fast_axis(self) -> int:
        """Of a folded view: the axis along which neighbouring threads should work."""
        inner_is_slower = self.shape[INNER] == 1 or abs(self.strides[INNER]) > abs(
            self.strides[CHANNEL]
        )
        return CHANNEL if self.strides[CHANNEL] and inner_is_slower else INNER


def element_of(dtype: str) -> str:
    return _ELEMENTS[dtype]


def fold_shape(shape: Shape, cuts: Cuts) -> Shape:
    return prod(shape[: cuts[0]]), prod(shape[cuts[0] : cuts[1]]), prod(shape[cuts[1] :])


def optional_tensor(view: View | None, default: int, axis: int = INNER, run: int = 1) -> str:
    return f"Constant<{default}>" if view is None else view.tensor(axis, run)


def optional_arguments(view: View | None) -> Arguments:
    return _arguments(None, 0, 0, 0) if view is None else view.arguments()


def _arguments(data: Address | None, sample: int, channel: int, inner: int) -> Arguments:
    return Struct(
        "View", data=data, sample_stride=sample, channel_stride=channel, inner_stride=inner
    )
