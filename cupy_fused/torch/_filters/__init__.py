"""The gradients of SciPy's filters, put together from forward filters and pointwise gradients."""

from .gradients import filter_gradients

__all__ = ["filter_gradients"]
