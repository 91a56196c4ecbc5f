"""The plain NumPy implementation, for machines without a GPU. It works in float64."""

from collections.abc import Sequence

import numpy as np

from .._problem.gradients import Gradients
from .._problem.ops import Expression, Problem
from .gradients import Differentiator
from .interpreter import Interpreter


def compute(
    task: Problem | Gradients,
    arrays: Sequence[np.ndarray],
    dtypes: Sequence[str],
    scalars: Sequence[float],
) -> None:
    """Writes the results and any running statistics. bfloat16 arrays are given as uint16."""
    problem = task.forward if isinstance(task, Gradients) else task
    if any(isinstance(op, Expression) for op in problem.ops):
        raise RuntimeError(
            "Elementwise is CUDA code and needs a GPU, but this call is computed with NumPy; "
            "`python -m cupy_fused info` says why"
        )
    interpreter: Interpreter
    with np.errstate(all="ignore"):
        if isinstance(task, Gradients):
            interpreter = Differentiator(arrays, dtypes, scalars)
            interpreter.differentiate(task)
        else:
            interpreter = Interpreter(arrays, dtypes, scalars)
            interpreter.run(task)
    for slot, stored in interpreter.written.items():
        arrays[slot][...] = stored
