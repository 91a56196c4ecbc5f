"""Array hand-over, streams, compilation and launches. The only importer of CuPy."""

from . import overlap
from .arrays import Array
from .execute import Job, compute
from .libraries import is_array, view_of

__all__ = ["Array", "Job", "compute", "is_array", "overlap", "view_of"]
