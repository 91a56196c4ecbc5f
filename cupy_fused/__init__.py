"""Fused convolution and normalisation for CuPy, NumPy, PyTorch, JAX and Dask arrays.

The examples in docstrings assume `import numpy as np` and `import cupy_fused as cf`.
"""

from . import grad, ndimage, signal
from ._bench.benchmark import benchmark
from ._explain import explain
from ._kernel import Kernel
from ._kernel.reloading import reload
from ._serving import precompile
from .blocks import (
    batch_norm_relu_conv1d_residual,
    conv2d_relu_hardswish,
    conv_transpose2d_gelu_group_norm,
)
from .conv import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from .norm import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from .pointwise import apply
from .steps import (
    Add,
    AvgPool,
    BatchNorm,
    Clamp,
    Elementwise,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    LeakyReLU,
    MaxPool,
    Mul,
    Reduce,
    RMSNorm,
    Softmax,
    Upsample,
)

__version__ = "0.1.0"

__all__ = [
    "Add",
    "AvgPool",
    "BatchNorm",
    "Clamp",
    "Elementwise",
    "GroupNorm",
    "InstanceNorm",
    "Kernel",
    "LayerNorm",
    "LeakyReLU",
    "MaxPool",
    "Mul",
    "RMSNorm",
    "Reduce",
    "Softmax",
    "Upsample",
    "apply",
    "batch_norm",
    "batch_norm_relu_conv1d_residual",
    "benchmark",
    "conv1d",
    "conv2d",
    "conv2d_relu_hardswish",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose2d_gelu_group_norm",
    "conv_transpose3d",
    "explain",
    "grad",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "ndimage",
    "precompile",
    "reload",
    "rms_norm",
    "signal",
]
