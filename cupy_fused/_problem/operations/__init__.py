"""The operations other than the table's functions. Each class owns all that its operation means."""

from .convolution import Convolution
from .expression import Expression
from .lines import AlongAxes, NormAlong, Reduction, SoftmaxAlong
from .norms import ChannelNorm, Norm, NormInputs, RowNorm, StoredNorm
from .windows import AveragePooling, MaxPooling, Pool, Upsampling

__all__ = [
    "AlongAxes",
    "AveragePooling",
    "ChannelNorm",
    "Convolution",
    "Expression",
    "MaxPooling",
    "Norm",
    "NormAlong",
    "NormInputs",
    "Pool",
    "Reduction",
    "RowNorm",
    "SoftmaxAlong",
    "StoredNorm",
    "Upsampling",
]
