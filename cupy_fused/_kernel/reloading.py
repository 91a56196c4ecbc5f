"""Makes an edit of cuda_src/ take effect."""

from .._plan import sources
from .._runtime import modules


def reload() -> None:
    """Reads cuda_src/ again. Later calls compile the kernels whose text has changed.

    A `Kernel` stays as it was made, and so does a CUDA graph that the program has captured.

    Example:
        >>> cf.reload()
    """
    sources.text_of.cache_clear()
    for forget in modules.FORGETTERS:
        forget()
    modules.load_families()
