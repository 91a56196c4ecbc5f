"""Plans of SciPy's filters, for the kernels in cuda_src/filter/."""

from .kernels import FAMILIES
from .planner import add_filter_stages, index_of

__all__ = ["FAMILIES", "add_filter_stages", "index_of"]
