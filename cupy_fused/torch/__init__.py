"""PyTorch modules and `fuse(model)`. This is the only subpackage that imports torch."""

from .._runtime import adapters as _adapters
from . import _library, _operator  # Saved programs name its operators.
from ._backend import backend
from ._blocks import BatchNormReLUConv1dResidual, Conv2dReLUHardswish, ConvTranspose2dGELUGroupNorm
from ._drop_ins import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    GroupNorm,
    LayerNorm,
    RMSNorm,
)
from ._fusion import fuse, fusion_report

_adapters.register("torch", _adapters.Adapter(_library.TORCH, _operator.traced))

__all__ = [
    "BatchNormReLUConv1dResidual",
    "Conv1d",
    "Conv2d",
    "Conv2dReLUHardswish",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose2dGELUGroupNorm",
    "ConvTranspose3d",
    "GroupNorm",
    "LayerNorm",
    "RMSNorm",
    "backend",
    "fuse",
    "fusion_report",
]
