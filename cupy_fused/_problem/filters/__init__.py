"""The operations that SciPy's filters lower to. A problem has at most one, between pointwise steps.

Each reads its input as if extended without end, in one of these modes:

    constant   k k k | a b c | k k k        symmetric  c b a | a b c | c b a
    replicate  a a a | a b c | c c c        reflect      c b | a b c | b a
    circular   a b c | a b c | a b c

`k` is the fill value, which stands beside the value that `pre` has made.
"""

from .correlation import Correlation, Sweep
from .filter import MODES, Filter, FilterInputs, Taps
from .resampling import RESAMPLING_MODES, Resampling
from .separable import Pass, Separable

__all__ = [
    "MODES",
    "RESAMPLING_MODES",
    "Correlation",
    "Filter",
    "FilterInputs",
    "Pass",
    "Resampling",
    "Separable",
    "Sweep",
    "Taps",
]
