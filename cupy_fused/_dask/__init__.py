"""Lazy calls on Dask arrays. The only importer of Dask, loaded when the first one arrives."""

from .graphs import lazy_result

__all__ = ["lazy_result"]
