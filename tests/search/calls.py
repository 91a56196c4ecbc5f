"""From a case to a call's arguments."""

from functools import partial
from math import gcd, prod

import formulas
import shape_steps
import torch
from layers import MODES

import cupy_fused as cf
from cupy_fused._problem.shapes import REDUCTIONS

# Large enough that a group of two nearly equal values has gradients that float16 can hold.
EPS = 1e-2

_SHAPE_STEPS = "max_pool", "avg_pool", "upsample", "softmax", *REDUCTIONS


class Call:
    """`make(name, values, view)` turns each array's values into the argument."""

    def __init__(self, case, make):
        self.layer = layer = case.layer
        self.arrays = {}
        self.updated = []
        self._make = make
        self._generator = torch.Generator().manual_seed(case.seed)
        self.dtype, precision = MODES[layer.mode]
        self._parameter_type = getattr(torch, layer.parameter_type or "", self.dtype)
        self.function = getattr(cf, layer.operator)
        self.shape = self._input_shape = case.shape
        x = self.random(self.shape, layer.x_view)
        if case.nan:
            x[*(torch.randint(size, (), generator=self._generator) for size in x.shape)] = torch.nan
        x = (8 * x).long() + 1_700_000_000 if layer.integers else x * 2.0**layer.exponent
        self.x = self._array("x", x, layer.x_view, getattr(torch, layer.integers or "", self.dtype))
        self.options = {"pre": self._steps("pre", layer.pre)}
        self.options |= self._convolution(precision) if layer.taps else self._norm()
        self.options["post"] = self._steps("post", layer.post)

    def random(self, shape, view=None):
        values = torch.randn(shape, generator=self._generator)
        return values[:1].expand(shape) if view == "broadcast" else values

    def _array(self, name, values, view, dtype):
        self.arrays[name] = self._make(name, values.to(dtype), view)
        return self.arrays[name]

    def _parameter(self, name, *shape, scale=1.0, given=True):
        if not given:
            return None
        values = scale * self.random(shape)
        values = values.abs() + 0.5 if name.endswith("running_var") else values
        return self._array(name, values, self.layer.other_view, self._parameter_type)

    def _affine(self, name, *shape):
        pairs = zip(("weight", "bias"), self.layer.affine, strict=True)
        return {key: self._parameter(f"{name} {key}", *shape, given=given) for key, given in pairs}

    def _running(self, name, measures):
        keys = ("running_mean", "running_var")
        given = not measures or self.layer.affine[0]
        self.updated += [f"{name} {key}" for key in keys if measures and given]
        return {key: self._parameter(f"{name} {key}", self.shape[1], given=given) for key in keys}

    def _convolution(self, precision):
        layer = self.layer
        sides = [layer.out_channels, layer.channels]
        first, second = reversed(sides) if layer.output_padding else sides
        scale = (layer.channels // layer.groups * prod(layer.taps)) ** -0.5
        weight = self._parameter("weight", first, second // layer.groups, *layer.taps, scale=scale)
        sizes = map(self._result_size, range(layer.rank))
        self.shape = self.shape[0], layer.out_channels, *sizes
        keys = "stride", "padding", "dilation", "groups"
        keys += ("output_padding" if layer.output_padding else "padding_mode",)
        return {key: getattr(layer, key) for key in keys} | {
            "weight": weight,
            "bias": self._parameter("bias", layer.out_channels, given=layer.affine[1]),
            "precision": precision,
        }

    def _result_size(self, axis):
        layer, size = self.layer, self.shape[2 + axis]
        span = (layer.taps[axis] - 1) * layer.dilation[axis] + 1
        stride, padding = layer.stride[axis], sum(layer.padding[axis])
        if layer.output_padding:
            return (size - 1) * stride + span - padding + layer.output_padding[axis]
        return (size + padding - span) // stride + 1

    def _norm(self):
        layer = self.layer
        options = self._affine("norm", *layer.row or self.shape[1:2])
        options["eps"] = EPS * 4.0 ** min(layer.exponent, 0)
        if layer.operator == "rms_norm":
            self.arrays.pop("norm bias", None)
            del options["bias"]
        if layer.row:
            return options | {"normalized_shape": layer.row}
        if layer.operator == "group_norm":
            return options | {"num_groups": layer.groups}
        pooled = layer.operator == "batch_norm"
        measures = layer.measures and self._measurable(pooled)
        switch = "training" if pooled else "use_input_stats"
        return options | self._running("norm", measures) | {switch: measures}

    def _measurable(self, pooled):
        return prod(self.shape[2:]) * self.shape[0] ** pooled > 1

    def _steps(self, where, words):
        return [self._step(f"{where}[{i}]", *word.split()) for i, word in enumerate(words)]

    def _step(self, name, kind, operand=None):
        channels = self.shape[1]
        if kind in ("add", "mul"):
            return self._with_operand(cf.Add if kind == "add" else cf.Mul, name, operand)
        if kind in ("layer", "rms"):
            return self._norm_along(name, kind, self._axes(operand))
        if kind in _SHAPE_STEPS:
            step = self._shape_step(kind, operand)
            self.shape = tuple(shape_steps.computed(step, torch.zeros(self.shape)).shape)
            return step
        if kind == "function":
            return formulas.Formula(getattr(formulas, operand))
        if kind in ("wave", "shift_and_scale"):
            return self._with_operand(partial(self._formula, kind), name, operand)
        if kind in ("batch_norm", "stored_norm"):
            training = kind == "batch_norm" and self._measurable(pooled=True)
            arrays = self._running(name, training) | self._affine(name, channels)
            return cf.BatchNorm(**arrays, training=training, eps=EPS)
        if kind == "instance_norm" and self._measurable(pooled=False):
            return cf.InstanceNorm(**self._affine(name, channels), eps=EPS)
        if kind.endswith("norm"):
            return cf.GroupNorm(gcd(channels, 6), **self._affine(name, channels), eps=EPS)
        return {"clamp": cf.Clamp(-0.7, 1.1), "steep_leaky_relu": cf.LeakyReLU(-1.5)}.get(
            kind, kind
        )

    def _axes(self, word):
        planes = tuple(range(2, len(self.shape)))
        return {"channels": (1,), "planes": planes, "first": planes[:1], "ends": (0, -1)}[word]

    def _norm_along(self, name, kind, axes):
        sizes = [self.shape[axis] for axis in axes]
        if kind == "layer":
            return cf.LayerNorm(axes, **self._affine(name, *sizes), eps=EPS)
        return cf.RMSNorm(axes, self._parameter(name, *sizes), eps=EPS)

    def _shape_step(self, kind, word):
        sizes = self.shape[2:]
        if kind.endswith("pool"):
            taps = tuple(2 if word == "halves" else 3 for _ in sizes)
            taps = tuple(n if n <= size else 1 for n, size in zip(taps, sizes, strict=True))
            padding = tuple((n - 1) // 2 for n in taps)
            step = cf.MaxPool if kind == "max_pool" else cf.AvgPool
            return step(taps, 1 if word == "same" else 2, padding)
        if kind == "upsample":
            mode = "nearest" if word == "nearest" else "linear"
            return cf.Upsample((3, 1, 2)[-len(sizes) :], mode=mode, align_corners=word == "aligned")
        if kind == "softmax":
            return cf.Softmax(self._axes(word))
        return cf.Reduce(kind, self._axes(word), keepdims=True)

    def _formula(self, kind, operand):
        return formulas.Formula(getattr(formulas, kind), (operand,))

    def _with_operand(self, step, name, operand):
        shape = self.shape
        if operand == "scalar":
            return step(0.75)
        if operand in ("channel", "sample"):
            axis = int(operand == "channel")
            if step in (cf.Add, cf.Mul):
                return step(self._parameter(name, shape[axis]), axis=axis)
            return step(self._parameter(name, shape[axis], *[1] * (len(shape) - axis - 1)))
        if operand == "x" and shape == self._input_shape:
            return step(self.x)
        parts = {"row": shape[-1:], "plane": shape[1:], "gate": (*shape[:2], *[1] * len(shape[2:]))}
        values = self.random(parts.get(operand, shape))
        return step(self._array(name, values, self.layer.other_view, self.dtype))
