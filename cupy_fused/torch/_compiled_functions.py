"""Functions as steps under Dynamo, which cannot follow a library's dispatch to a placeholder.

They run on the real tensors, between our calls, and so become part of the compiled graph.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .. import conv
from .._call.entry import Describe, call
from .._call.tracing import is_function, listed
from ..pointwise import apply
from ..steps import Reduce


def around_functions(
    describe: Describe, x: Any, out: Any, pre: Any, post: Any, *others: Any
) -> Any:
    pre, post = listed(pre), listed(post)
    start = max([0, *[at + 1 for at, step in enumerate(pre) if is_function(step)]])
    end = min([len(post), *[at for at, step in enumerate(post) if is_function(step)]])
    unbatched = describe is conv._convolve and x.ndim == others[0] + 1
    value = _through(x[None] if unbatched else x, pre[:start])
    value = _through(call(describe, (value, None, pre[start:], post[:end], *others)), post[end:])
    value = value[0] if unbatched and _keeps_batch(x.ndim + 1, [*pre, *post]) else value
    return value if out is None else apply(value, (), out=out)


def _keeps_batch(rank: int, steps: Sequence[Any]) -> bool:
    for step in steps:
        if isinstance(step, Reduce) and not step.keepdims:
            axes = step.axis if isinstance(step.axis, tuple | list) else [step.axis]
            if 0 in axes or -rank in axes:
                return False
            rank -= len(axes)
    return True


def _through(value: Any, steps: Sequence[Any]) -> Any:
    for step in steps:
        if not is_function(step):
            value = apply(value, step)
            continue
        if not value.is_floating_point():
            value = apply(value, ())
        # The function may work in place, or answer in NumPy's spelling and in another type.
        result = torch.as_tensor(step(value.clone()))
        if result.shape != value.shape:
            raise ValueError(
                f"a function that is a step must keep the shape {tuple(value.shape)}, but its "
                f"operands or operations make it {tuple(result.shape)}"
            )
        widens = torch.is_autocast_enabled(value.device.type) and result.is_floating_point()
        value = result if widens else result.to(value.dtype)
    return value
