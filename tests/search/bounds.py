"""PyTorch in float64, with the error that each element of a result or a gradient may have.

Each operation adds the documented bound and carries earlier errors by its slope, on the way out
and on the way back. That stays true of chains and of tiny groups, where no fixed tolerance does.
"""

from collections import defaultdict
from functools import partial

import formulas
import shape_steps
import torch
import torch.nn.functional as F
from gradient_oracle import KINKS
from oracle import ACTIVATIONS, BOUNDS, convolve

import cupy_fused as cf

# No activation's slope changes faster, away from its kinks.
CURVATURE = 1.0


class Reference:
    """Of a call on float64 leaves. `slack` is the error that each element of `value` may have."""

    def __init__(self, call):
        self._mode = call.layer.mode
        self._rounding = BOUNDS[str(call.dtype).removeprefix("torch.")]
        if call.layer.integers:
            self._mode, self._rounding = "float64", BOUNDS["float64"]
        self._tiny = torch.finfo(call.dtype).tiny
        self._returns = []
        self._x = self.value = call.x
        self.slack = torch.zeros_like(call.x)
        self.slacks = defaultdict(float)
        """Of each leaf's gradient, and of updated statistics, by the array's id."""
        self._steps(call.options["pre"])
        self._operator(call.layer.operator, call.options)
        self._steps(call.options["post"])

    def gradients(self, leaves, upstream):
        values = [value for value, _ in self._returns]
        found = torch.autograd.grad(self.value, [*values, *leaves], upstream)
        slack = torch.zeros_like(upstream)
        with torch.no_grad():
            for (_, back), gradient in zip(
                self._returns[::-1], found[len(values) - 1 :: -1], strict=True
            ):
                slack = back(gradient.abs(), slack + 2 * self._rounded(gradient))
        self._owe(self._x, slack)
        return found[len(values) :]

    def _rounded(self, value):
        return self._rounding * value.detach().abs() + self._tiny

    def _become(self, value, slack, back):
        """`back` takes the size and the slack of the gradient at `value` to the slack before."""
        self.value, self.slack = value, slack.detach() + self._rounded(value)
        self._returns.append((value, back))

    def _owe(self, leaf, slack, shape=None):
        if isinstance(leaf, torch.Tensor):
            shape = leaf.shape if shape is None else shape
            self.slacks[id(leaf)] += slack.sum_to_size(shape).reshape(leaf.shape)

    def _along(self, array, axis):
        return array.reshape(-1, *[1] * (self.value.ndim - axis - 1))

    def _steps(self, steps):
        for step in steps:
            match step:
                case str():
                    self._map(*ACTIVATIONS[step], KINKS.get(step, []))
                case cf.LeakyReLU(negative_slope=slope):
                    self._map(partial(F.leaky_relu, negative_slope=slope), max(1, abs(slope)), [0])
                case cf.Clamp(min=low, max=high):
                    self._map(partial(torch.clamp, min=low, max=high), 1, [low, high])
                case cf.Add() | cf.Mul():
                    self._combine(isinstance(step, cf.Mul), step.value, step.axis)
                case formulas.Formula(formulas.hardswish):
                    self._map(step, 1.5, [-3, 3])
                case formulas.Formula(formulas.elu):  # Its clamp has no slope at 0 in PyTorch 2.14.
                    self._map(F.elu, 1, [])
                case formulas.Formula(formulas.shift_and_scale, (operand,)):
                    self._combine(False, operand)
                    self._combine(True, operand)
                case formulas.Formula(formulas.wave, (operand,)):
                    self._wave(operand)
                case cf.MaxPool() | cf.Reduce(kind="max" | "min"):
                    self._select(step)
                case cf.Softmax() | cf.Reduce(kind="logsumexp"):
                    self._exponentiate(step)
                case cf.AvgPool() | cf.Upsample() | cf.Reduce():
                    self._mix(step)
                case cf.LayerNorm() | cf.RMSNorm():
                    self._norm_along(step)
                case cf.BatchNorm():
                    self._operator("batch_norm", vars(step))
                case _:
                    self._operator("group_norm", {"num_groups": self.value.shape[1]} | vars(step))

    def _map(self, function, steepest, kinks):
        x, slack = self.value.detach().requires_grad_(), self.slack
        (slope,) = torch.autograd.grad(function(x).sum(), x)
        doubt = CURVATURE * slack + self._rounding
        for kink in kinks:
            doubt = doubt + 2 * steepest * ((x - kink).abs() <= slack + self._rounding * abs(kink))
        slope = (slope.abs() + doubt).clamp(max=steepest)
        self._become(
            function(self.value),
            slope * slack + self._rounded(x),
            lambda size, error: slope * error + doubt * size,
        )

    def _wave(self, leaf):
        """In y and in its operand a, neither its slopes nor their changes exceed 1 + |a|."""
        operand = torch.as_tensor(leaf, dtype=torch.float64)
        slack = self.slack + self._rounded(self.value) + self._rounded(operand)
        slope = 1 + operand.detach().abs()

        def back(size, error):
            carried = slope * (error + size * (slack + self._rounding))
            self._owe(leaf, carried, operand.shape)
            return carried

        self._become(formulas.wave(self.value, operand), slope * slack, back)

    def _shape_step(self, step, back):
        x, slack = self.value.detach(), self.slack + self._rounded(self.value)
        self._become(
            shape_steps.computed(step, self.value), shape_steps.carried(step, x, slack), back
        )

    def _mix(self, step):
        """Its weights are positive."""
        x, apply = self.value, partial(shape_steps.computed, step)
        self._shape_step(step, lambda _, error: _adjoint(apply, x, error))

    def _select(self, step):
        """Where several elements may be the extreme, each may get all of the gradient, or none."""
        x, slack = self.value.detach(), self.slack + self._rounded(self.value)
        x = -x if getattr(step, "kind", "max") == "min" else x
        windows, axes = _windows(step, x.ndim)

        def back(size, error):
            least = windows(x - slack, -torch.inf).amax(axes, keepdim=True)
            may_win = windows(x + slack, -torch.inf) >= least
            size, error = (each.reshape(least.shape) for each in (size, error))
            doubt = error + size * (may_win.sum(axes, keepdim=True) > 1)
            return _adjoint(partial(windows, fill=0), x, may_win * doubt)

        self._shape_step(step, back)

    def _exponentiate(self, step):
        """The gradients of softmax and of logsumexp both grow with the softmax."""
        x, softmax = self.value.detach(), cf.Softmax(step.axis)
        self.slack = self.slack + self._rounding
        shares = shape_steps.computed(softmax, x)
        moved = shape_steps.carried(softmax, x, self.slack + self._rounded(x)) + self._tiny

        def through(gradient, shares):
            if isinstance(step, cf.Softmax):
                gradient = gradient + (gradient * shares).sum(step.axis, keepdim=True)
            return gradient * shares

        self._shape_step(
            step, lambda size, error: through(size + error, shares + moved) - through(size, shares)
        )

    def _norm_along(self, step):
        average = partial(torch.mean, dim=step.axis, keepdim=True)
        value = shape_steps.normalized(step, self.value, step.eps)
        self._standardize(value, average, step.eps, isinstance(step, cf.LayerNorm))
        axis = 1 if step.axis == (1,) else None
        self._combine(True, step.weight, axis)
        self._combine(False, getattr(step, "bias", None), axis)

    def _combine(self, multiplies, leaf, axis=None):
        if leaf is None:
            return
        operand = torch.as_tensor(leaf, dtype=torch.float64)
        operand = operand if axis is None else self._along(operand, axis)
        x, slack = self.value.detach().abs(), self.slack + self._rounded(self.value)
        slope = operand.detach().abs() if multiplies else 1

        def back(size, error):
            self._owe(
                leaf, error * (x + slack) + size * slack if multiplies else error, operand.shape
            )
            return slope * error

        value = self.value * operand if multiplies else self.value + operand
        self._become(value, slope * slack, back)

    def _operator(self, name, options):
        if "conv" in name:
            self._convolve(partial(convolve, name, options), options["weight"])
            self._combine(False, options["bias"], axis=1)
            return
        x, eps, axis = self.value, options["eps"], 1
        if "normalized_shape" in options:
            row, axis = options["normalized_shape"], None
            average = partial(torch.mean, dim=list(range(-len(row), 0)), keepdim=True)
            self._standardize(getattr(F, name)(x, row, eps=eps), average, eps, name == "layer_norm")
        elif name == "group_norm":
            groups = options["num_groups"]
            self._standardize(torch.group_norm(x, groups, eps=eps), _by_groups(groups), eps)
        else:
            self._channel_norm(name, options)
        self._combine(True, options["weight"], axis)
        self._combine(False, options.get("bias"), axis)

    def _convolve(self, apply, weight):
        x, slack, bound = self.value.detach().abs(), self.slack, BOUNDS[self._mode]
        weights = weight.detach().abs() + self._tiny

        def adjoints(x, gradient):
            with torch.enable_grad():
                leaves = x.clone().requires_grad_(), weights.clone().requires_grad_()
                return torch.autograd.grad(apply(*leaves, None), leaves, gradient)

        def back(size, error):
            of_x, of_weight = adjoints(x + slack, error + 2 * bound * size)
            self._owe(weight, of_weight + adjoints(slack, size)[1])
            return of_x

        carried = apply(slack + 2 * bound * x, weights, None)
        self._become(apply(self.value, weight, None), carried, back)

    def _channel_norm(self, name, options):
        x, eps = self.value, options["eps"]
        mean, variance = options["running_mean"], options["running_var"]
        measures = options.get("training", options.get("use_input_stats"))
        value = getattr(F, name)(x, mean, variance, None, None, measures, 0.1, eps)
        if not measures:
            slope = self._along((variance + eps).rsqrt(), 1)
            slack = self.slack + self._rounded(x) + self._rounded(self._along(mean, 1))
            self._become(value, slope * slack, lambda _, error: slope * error)
            return
        axes = [0] * (name == "batch_norm") + list(range(2, x.ndim))
        average = partial(torch.mean, dim=axes, keepdim=True)
        if mean is not None:
            x, slack = x.detach(), self.slack + self._rounded(x)
            moved = 2 * (2 * (x - average(x)).abs() + slack) * slack
            for running, error in ((mean, slack), (variance, moved)):
                self.slacks[id(running)] = 0.1 * error.transpose(0, 1).flatten(1).mean(1)
        self._standardize(value, average, eps)

    def _standardize(self, value, average, eps, centred=True):
        x, n, slack = (
            self.value.detach(),
            value.detach().abs(),
            self.slack + self._rounded(self.value),
        )
        deviation = (average((x - centred * average(x)).square()) + eps).sqrt()
        drift = average(slack.square()).sqrt()
        least = (deviation - drift).clamp(min=eps**0.5)
        moved = (slack + average(slack) + n * drift) / least + self._rounding * (1 + n)

        def back(size, error):
            def through(gradient, n):
                return gradient + average(gradient) + n * average(gradient * n)

            return through(size + error, n + moved) / least - through(size, n) / deviation

        self._become(value, moved, back)


def _adjoint(linear, x, gradient):
    with torch.enable_grad():
        leaf = torch.zeros_like(x).requires_grad_()
        return torch.autograd.grad(linear(leaf), leaf, gradient)[0]


def _windows(step, rank):
    """A function that gives the elements of each result along some axes, and those axes."""
    if isinstance(step, cf.Reduce):
        return lambda x, fill: x, step.axis

    def unfolded(x, fill):
        x = F.pad(x, [side for side in step.padding[::-1] for _ in range(2)], value=fill)
        for axis, taps in enumerate(step.kernel_size, 2):
            x = x.unfold(axis, taps, step.stride)
        return x

    return unfolded, tuple(range(2 - rank, 0))


def _by_groups(groups):
    def average(x):
        rows = x.reshape(len(x), groups, -1)
        return rows.mean(2, keepdim=True).expand_as(rows).reshape(x.shape)

    return average
