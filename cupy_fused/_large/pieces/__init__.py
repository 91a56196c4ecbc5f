"""A call cut into pieces that are computed one by one. Whoever holds the data supplies them."""

from .compute import blend, compute_piece, measure_piece
from .stages import (
    TABLE_ARRAYS,
    Measurement,
    Reads,
    Source,
    Stage,
    filter_shapes,
    stages_of,
    whole_axes,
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
