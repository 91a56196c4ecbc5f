"""The plain NumPy implementation, for machines without a GPU. It works in float64."""

from .compute import compute

__all__ = ["compute"]
