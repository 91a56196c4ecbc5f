"""PyTorch in float64, with the error that the documented bounds allow each element."""

import dataclasses
import inspect

import numpy as np
import shape_steps
import torch
import torch.nn.functional as F
from formulas import Formula
from layers import channels_last

import cupy_fused as cf

BOUNDS = {"float64": 1e-12, "float32": 1e-5, "tf32": 5e-4, "float16": 1.5e-3, "bfloat16": 1e-2}
NUMPY_MODES = {"zeros": "constant", "replicate": "edge", "circular": "wrap"}

# Each activation and its steepest slope.
ACTIVATIONS = {
    "relu": (F.relu, 1),
    "relu6": (F.relu6, 1),
    "elu": (F.elu, 1),
    "softplus": (F.softplus, 1),
    "leaky_relu": (F.leaky_relu, 1),
    "gelu": (F.gelu, 1.13),
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), 1.13),
    "silu": (F.silu, 1.1),
    "mish": (F.mish, 1.09),
    "hardswish": (F.hardswish, 1.5),
    "hardsigmoid": (lambda x: (x + 3).clamp(0, 6) / 6, 1 / 6),
    "sigmoid": (torch.sigmoid, 0.25),
    "tanh": (torch.tanh, 1),
}


def check(function, x, *args, out="poisoned", **kwargs):
    """Calls an operator, and compares each element and any running statistics with the oracle."""
    oracle, expected = Oracle.of(function, x, *args, **kwargs)
    if isinstance(out, str):
        out = torch.full(expected.shape, torch.nan, dtype=oracle.dtype, device=x.device)
    result = function(x, *args, out=out, **kwargs)

    assert out is None or result is out
    assert (result.shape, result.dtype, result.device) == (expected.shape, oracle.dtype, x.device)
    error = oracle.compare(result)
    if expected.numel() >= 1000 and oracle.measured <= 1:
        assert error.norm() <= oracle.bound * expected.norm()
    for given, updated in oracle.statistics.values():
        tolerance = max(oracle.bound, BOUNDS[_name(given.dtype)])
        torch.testing.assert_close(given.cpu().double(), updated, rtol=tolerance, atol=tolerance)
    return result


def check_last(function, x, *args, **kwargs):
    """Into a result with the channels last."""
    result = torch.full_like(function(x, *args, **kwargs), torch.nan)
    check(function, x, *args, **kwargs, out=channels_last(result))


class Oracle:
    def __init__(self, x, precision):
        self.dtype = x.dtype if x.is_floating_point() else torch.float32
        self.rounding = BOUNDS[_name(self.dtype)]
        self.bound = self.rounding
        self.precision = precision
        self.copies = {}
        self.value = self.double(x)
        self.slack = torch.zeros_like(self.value)
        self.statistics = {}
        self.measured = 0

    @classmethod
    def of(cls, function, x, *args, **kwargs):
        """The oracle of a call, and its result."""
        bound = inspect.signature(function).bind(x, *args, **kwargs)
        bound.apply_defaults()
        oracle = cls(x, bound.arguments.get("precision"))
        return oracle, oracle.call(function.__name__, bound.arguments)

    def compare(self, result):
        """Returns each element's error."""
        error = (result.cpu().double() - self.value.reshape(result.shape)).abs()
        wrong = ~(error <= self.slack.reshape(result.shape) + torch.finfo(self.dtype).tiny)
        assert not wrong.any(), f"{wrong.sum()} of {wrong.numel()} wrong, from {wrong.nonzero()[0]}"
        return error

    def double(self, tensor):
        """A leaf that requires gradients gets one copy, which is a leaf too."""
        if tensor is None:
            return None
        copy = tensor.to("cpu", torch.float64, copy=True, memory_format=torch.contiguous_format)
        if tensor.is_leaf and tensor.requires_grad and copy.requires_grad:
            own = any(tensor is each for each in self.copies.values())
            return (
                tensor
                if own
                else self.copies.setdefault(id(tensor), copy.detach().requires_grad_())
            )
        return copy

    def call(self, name, given):
        if name == "apply":
            self.steps(given["steps"])
            return self.value
        unbatched = "conv" in name and self.value.ndim < given["weight"].ndim
        if unbatched:
            self.value, self.slack = self.value[None], self.slack[None]
        self.steps(given["pre"])
        if "conv" in name:
            self.convolve(name, given)
        elif name in ("layer_norm", "rms_norm"):
            self.row_norm(name, given)
        elif name == "group_norm":
            self.step(
                cf.GroupNorm(*map(given.get, ("num_groups", "weight", "bias")), eps=given["eps"])
            )
        else:
            fields = {f.name: given.get(f.name) for f in dataclasses.fields(cf.BatchNorm)}
            fields["training"] = given.get("training", given.get("use_input_stats"))
            self.channel_norm(getattr(F, name), cf.BatchNorm(**fields))
        self.steps(given["post"])
        return self.value[0] if unbatched else self.value

    def steps(self, steps):
        for step in steps if isinstance(steps, list | tuple) else [steps]:
            self.step(step)

    def step(self, step):
        x = self.value
        match step:
            case str():
                self.become(ACTIVATIONS[step][0](x), ACTIVATIONS[step][1], x.abs())
            case cf.LeakyReLU():
                self.become(F.leaky_relu(x, step.negative_slope), max(1, abs(step.negative_slope)))
            case cf.Clamp():
                self.become(x.clamp(step.min, step.max), 1)
            case cf.Add():
                self.become(x + self.operand(step.value, step.axis), 1, x.abs())
            case cf.Mul():
                factor = self.operand(step.value, step.axis)
                self.become(x * factor, factor.abs())
            case cf.Elementwise():
                self.expression(step)
            case Formula():
                self.formula(step)
            case cf.BatchNorm():
                self.channel_norm(F.batch_norm, step)
            case _ if isinstance(step, shape_steps.SHAPE_STEPS):
                self.shape_step(step)
            case cf.LayerNorm() | cf.RMSNorm():
                self.norm_along(step)
            case cf.InstanceNorm():
                self.step(cf.GroupNorm(x.shape[1], step.weight, step.bias, eps=step.eps))
            case cf.GroupNorm():
                weight, bias = self.double(step.weight), self.double(step.bias)
                result = torch.group_norm(x, step.num_groups, weight, bias, step.eps)
                variance = x.reshape(len(x), step.num_groups, -1).var(2, correction=0)
                variance = variance.repeat_interleave(x.shape[1] // step.num_groups, 1)
                self.normalized(
                    result, self.operand(variance, 0) + step.eps, self.operand(weight, 1)
                )

    def shape_step(self, step):
        """An exponential is rounded relative to 1, and a sum relative to its terms."""
        x, result = self.value.detach(), shape_steps.computed(step, self.value)
        exponential = isinstance(step, cf.Softmax) or getattr(step, "kind", "") == "logsumexp"
        slack = self.slack.detach() + self.rounding * (1 if exponential else x.abs())
        self.slack = shape_steps.carried(step, x, slack)
        self.become(result, 1)

    def norm_along(self, step):
        x, axes = self.value, shape_steps.axes_of(step.axis, self.value)
        eps = step.eps or torch.finfo(torch.promote_types(self.dtype, torch.float32)).eps
        weight, bias = self.operand(step.weight, axes[0]), getattr(step, "bias", None)
        result = shape_steps.normalized(step, x, eps) * weight
        result = result if bias is None else result + self.operand(bias, axes[0])
        centre = x.mean(axes, keepdim=True) * isinstance(step, cf.LayerNorm)
        self.normalized(result, (x - centre).square().mean(axes, keepdim=True) + eps, weight)

    def expression(self, step):
        """The tests' expressions are also Python."""
        x = self.value.detach().clone().requires_grad_()
        names = {name: self.operand(value, None) for name, value in step.operands.items()}
        result = eval(step.expression, {"sin": torch.sin, "tanh": torch.tanh, "x": x, **names})
        (slope,) = torch.autograd.grad(result.sum(), x)
        self.become(result.detach(), slope.abs() + self.slack, 1 + self.value.abs())

    def formula(self, step):
        """Its terms may cancel, and have about the size of the value, or of 1."""
        operands = [self.operand(value, None) for value in step.operands]
        x = self.value.detach().clone().requires_grad_()
        (slope,) = torch.autograd.grad(step.function(x, *operands).sum(), x)
        result = step.function(self.value, *operands)
        self.become(result, slope.abs() + self.slack, 1 + self.value.abs())

    def channel_norm(self, function, step):
        mean, variance = (
            None
            if given is None
            else self.statistics.setdefault(id(given), (given, self.double(given)))[1]
            for given in (step.running_mean, step.running_var)
        )
        x, weight, bias = self.value, self.double(step.weight), self.double(step.bias)
        result = function(x, mean, variance, weight, bias, step.training, step.momentum, step.eps)
        axes = [0] * (function is F.batch_norm) + list(range(2, x.ndim))
        used = (
            x.var(axes, correction=0, keepdim=True) if step.training else self.operand(variance, 1)
        )
        self.normalized(result, used + step.eps, self.operand(weight, 1), step.training)

    def row_norm(self, name, given):
        x, weight = self.value, self.double(given["weight"])
        shape = tuple(np.atleast_1d(given["normalized_shape"]).tolist())
        axes = list(range(-len(shape), 0))
        eps = given["eps"]
        if name == "layer_norm":
            result = F.layer_norm(x, shape, weight, self.double(given["bias"]), eps)
            variance = x.var(axes, correction=0, keepdim=True)
        else:
            if eps is None:
                eps = torch.finfo(torch.promote_types(self.dtype, torch.float32)).eps
            result = F.rms_norm(x, shape, weight, eps)
            variance = x.square().mean(axes, keepdim=True)
        self.normalized(result, variance + eps, self.operand(weight, None))

    def convolve(self, name, given):
        if self.dtype == torch.float32 and self.precision != "float32":
            self.bound = BOUNDS["tf32"]
        weight, bias = self.double(given["weight"]), self.double(given["bias"])
        magnitude = convolve(name, given, self.value.abs(), weight.abs(), None)
        magnitude += 0 if bias is None else bias.abs().reshape(-1, *[1] * (weight.ndim - 2))
        self.slack = (
            convolve(name, given, self.slack, weight.abs(), None) + 2 * self.bound * magnitude
        )
        self.value = convolve(name, given, self.value, weight, bias)

    def normalized(self, result, variance, weight, measured=True):
        """Errors in the input also move the measured mean and spread."""
        slope = weight.abs() / variance.sqrt()
        moved = self.slack.mean() / variance.sqrt() * (weight.abs() + result.abs()) * measured
        self.become(result, slope, weight.abs())
        self.slack = self.slack + moved
        self.measured += 1

    def become(self, result, slope, scale=0):
        self.slack = self.slack * slope + self.rounding * (result.abs() + scale)
        self.value = result

    def operand(self, value, axis):
        if not isinstance(value, torch.Tensor):
            value = torch.tensor(1 if value is None else value, dtype=torch.float64)
        value = self.double(value)
        if axis is None or value.ndim == 0:
            return value
        return value.reshape(
            *value.shape, *[1] * (self.value.ndim - axis % self.value.ndim - value.ndim)
        )


def convolve(name, given, x, weight, bias):
    rank = weight.ndim - 2
    stride, dilation = (
        np.broadcast_to(given[key], rank).tolist() for key in ("stride", "dilation")
    )
    padding = given["padding"]
    if padding == "same":
        totals = [d * (taps - 1) for d, taps in zip(dilation, weight.shape[2:], strict=True)]
        padding = [(total // 2, total - total // 2) for total in totals]
    elif padding == "valid" or isinstance(padding, int):
        padding = [0 if padding == "valid" else padding] * rank
    pairs = [np.broadcast_to(entry, 2).tolist() for entry in padding]
    settings = {"stride": stride, "dilation": dilation, "groups": given["groups"]}
    if "transpose" in name:
        full = getattr(F, name)(x, weight, bias, output_padding=given["output_padding"], **settings)
        sizes = zip(pairs, full.shape[2:], strict=True)
        return full[..., *(slice(before, size - after) for (before, after), size in sizes)]
    mode = NUMPY_MODES.get(given["padding_mode"], given["padding_mode"])
    # Each padded position's element, counted from 1 so that 0 can stand for zero.
    numbers = np.pad(np.arange(1, x.shape[2:].numel() + 1).reshape(x.shape[2:]), pairs, mode)
    padded = F.pad(x.flatten(2), (1, 0))[:, :, torch.from_numpy(numbers)]
    return getattr(F, name)(padded, weight, bias, **settings)


def _name(dtype):
    return str(dtype).removeprefix("torch.")
