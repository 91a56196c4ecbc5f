"""Array hand-over, streams, compilation and launches. The only importer of CuPy."""

from . import overlap
from .arrays import Array, Bound
from .execute import choose_device, compute
from .libraries import view_of

__all__ = ["Array", "Bound", "choose_device", "compute", "overlap", "view_of"]
