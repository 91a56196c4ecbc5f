"""A call cut into pieces that are computed one by one. Whoever holds the data supplies them."""

from .compute import blend, compute_piece, measure_piece
from .levels import filter_shapes, whole_axes
from .stages import (
    TABLE_ARRAYS,
    Measurement,
    Reads,
    Source,
    Stage,
    stages_of,
)

__all__ = [
    "TABLE_ARRAYS",
    "Measurement",
    "Reads",
    "Source",
    "Stage",
    "blend",
    "compute_piece",
    "filter_shapes",
    "measure_piece",
    "stages_of",
    "whole_axes",
]
