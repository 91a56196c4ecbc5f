"""The functions of cuda_src/common/slopes.cuh: a gradient, taken back through an activation."""

import math
from collections.abc import Callable

import numpy as np

from .activations import FUNCTIONS, normal_below

_sigmoid = FUNCTIONS["sigmoid"]


def _sigmoid_slope(x: np.ndarray) -> np.ndarray:
    return _sigmoid(x) * _sigmoid(-x)


def _mish(g: np.ndarray, x: np.ndarray) -> np.ndarray:
    softplus = np.logaddexp(0, x)
    return g * (np.tanh(softplus) + x * _sigmoid(x) * 4 * _sigmoid_slope(2 * softplus))


def _gelu_tanh(g: np.ndarray, x: np.ndarray) -> np.ndarray:
    scale, cubic = math.sqrt(8 / math.pi), 0.044715 * x * x
    twice_u = scale * x * (1 + cubic)
    return g * (_sigmoid(twice_u) + x * _sigmoid_slope(twice_u) * scale * (1 + 3 * cubic))


BACK_THROUGH: dict[str, Callable[..., np.ndarray]] = {
    "relu": lambda g, x: np.where(x <= 0, 0, g),
    "leaky_relu": lambda g, x, slope: np.where(x > 0, g, g * slope),
    "clamp": lambda g, x, low, high: np.where((x >= low) & (x <= high), g, 0),
    "add_scalar": lambda g, x, term: g,
    "mul_scalar": lambda g, x, factor: g * factor,
    "sigmoid": lambda g, x: g * _sigmoid_slope(x),
    "silu": lambda g, x: g * (_sigmoid(x) + x * _sigmoid_slope(x)),
    "hyperbolic_tangent": lambda g, x: g * 4 * _sigmoid_slope(2 * x),
    "hardsigmoid": lambda g, x: np.where(abs(x) < 3, g / 6, 0),
    "hardswish": lambda g, x: np.where(x <= -3, 0, np.where(x >= 3, g, g * (x / 3 + 0.5))),
    "mish": _mish,
    "gelu_tanh": _gelu_tanh,
    "gelu": lambda g, x: g * (normal_below(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)),
}
