"""What a recorded call keeps for its gradients: whatever is dearer to compute again than to read.

Sizes have no say in it, so a compiler can know a call's arrays before it knows those.
"""

from collections.abc import Container, Sequence
from itertools import accumulate
from math import prod

from ..._problem.functions import add, bias, leaky_relu, relu
from ..._problem.gradients import with_known_result
from ..._problem.kept import Kept
from ..._problem.layout import COMPLEX_TYPES, ITEM_SIZES, WIDE_TYPES, Layout, Shape
from ..._problem.operations import ChannelNorm, Convolution, NormInputs, StoredNorm
from ..._problem.problem import Problem
from ..._problem.values import Argument, Nodes, Number, Value, leaves, sections
from ..chains import Step
from ..planner import is_step
from .derivation import Derivation

# The products that our kernels do on an H100 in the time that a pass takes over one byte.
_PRODUCTS_PER_BYTE = {"float16": 85, "bfloat16": 85, "tf32": 45, "float32": 20, "float64": 2}

# What keeping a convolution's result adds, in passes over it: before a norm, or other steps.
# A later norm saves one of the latter, since it would store the value anyway.
_PASSES_BEFORE_NORM = 2
_PASSES_BEFORE_STEPS = 4

_UNKNOWN = Argument(-1, None)


def kept_of(
    problem: Problem,
    layouts: Sequence[Layout],
    wanted: Container[int],
    as_pytorch: bool = False,
    numbers: Sequence[float] | None = None,
) -> tuple[Kept, ...]:
    """`as_pytorch` also allows float16 sums, which may overflow as they do in PyTorch's layers.

    With the call's `numbers` it may keep a plain or leaky ReLU's result, which nobody overwrites.
    """
    widens = not problem.wide and any(each.dtype in WIDE_TYPES for each in layouts)
    alone = any(node.op.stands_alone for node in problem.nodes)
    if widens or alone or problem.dtype in COMPLEX_TYPES or any(0 in a for a in problem.shapes):
        return ()
    kept = []
    if numbers is not None and _result_tells_slope(problem, numbers):
        kept.append(Kept(len(problem.nodes), "result", True, problem.dtype))
        problem = with_known_result(problem, _UNKNOWN.slot)
    parts, reached = sections(problem.nodes), problem.dependents(wanted)
    ends = list(accumulate(map(len, parts)))
    needy = [i for i, a in enumerate(parts) if Value(ends[i]) in reached and needs_value(a, wanted)]
    at = next((i for i, part in enumerate(parts) if isinstance(part[0].op, Convolution)), -1)
    keeps_sums = False
    if at >= 0:
        op, (_, weight) = parts[at][0]
        assert isinstance(op, Convolution)
        dtype = summed_type(problem, op)
        if weight.slot in wanted and leaves(problem.nodes[: ends[at] - 1], Argument):
            kept.append(Kept(ends[at] - 1, "elements", False, dtype))
        last = at + (at + 1 < len(parts) and is_bias(parts[at + 1]))
        if max(needy, default=0) > last:
            passes = _passes_again(op, layouts[weight.slot].shape, dtype)
            if type(norm := parts[last + 1][0].op) is ChannelNorm:
                keeps_sums = norm.pooled or passes >= _PASSES_BEFORE_NORM
            else:
                measures = any(type(part[0].op) is ChannelNorm for part in parts[last + 1 :])
                is_dear = passes >= _PASSES_BEFORE_STEPS - measures
                keeps_sums = is_dear and (as_pytorch or dtype != "float16")
        kept += [Kept(ends[last], "elements", True, dtype)] * keeps_sums
    for index, ((norm, _), *_) in enumerate(parts):
        if type(norm) is ChannelNorm and index <= max(needy, default=-1):
            # Otherwise one kernel may hold all of a sample's norm, and the way back measures the
            # last one for nothing. A convolution's kernel leaves the table either way. But after
            # steps in a half type, it measures a value that is not rounded as on the way back.
            between = is_bias if ITEM_SIZES[problem.temporary_type] == 2 else is_step
            follows = all(map(between, parts[at + 1 : index]))
            apart = (keeps_sums or follows) if 0 <= at < index else index < len(parts) - 1
            if norm.pooled or apart:
                kind = "batch" if norm.pooled else "sample"
                kept.append(Kept(ends[index], kind, index > at, problem.real))
    return tuple(kept)


def unread_slots(problem: Problem, wanted: Container[int], kept: Sequence[Kept]) -> set[int]:
    """Of terms that are added so late that no gradient depends on their values."""
    parts = sections(problem.nodes[: -1 if any(a.is_result for a in kept) else None])
    while parts and (
        only_adds(parts[-1]) or not (leaves(parts[-1], Argument) or needs_value(parts[-1], wanted))
    ):
        parts.pop()
    read = {each.slot for part in parts for each in leaves(part, Argument)}
    return {each.slot for each in leaves(problem.nodes, Argument)} - read - {0}


def summed_type(problem: Problem, op: Convolution) -> str:
    """Of the values on either side of a convolution, and of their gradients, while they wait."""
    return op.precision if op.precision in ("float16", "bfloat16") else problem.temporary_type


def is_bias(section: Nodes) -> bool:
    return len(section) == 1 and section[0].op is bias


def only_adds(section: Nodes) -> bool:
    """Whether it adds one array or number, whose gradient is then that of the result."""
    (op, inputs), *others = section
    return not others and op in (add, bias) and inputs[0] != inputs[1]


def needs_value(section: Nodes, wanted: Container[int]) -> bool:
    """Whether any gradient that it must give depends on the value that enters it."""
    op, inputs = section[0]
    if type(op) is StoredNorm:
        weight = NormInputs(*inputs).weight
        return weight is not None and weight.slot in wanted
    if not op.pointwise:
        return True
    derivation = Derivation([Step(section, (Value(len(section)),))], _UNKNOWN)
    arrays = (each for each in leaves(section, Argument) if each.slot in wanted)
    return derivation.step(derivation.gradient(0), *map(derivation.gradient_of, arrays)).uses_entry


def _result_tells_slope(problem: Problem, numbers: Sequence[float]) -> bool:
    """Whether its sign is that of the last step's input, unless a norm needs that input anyway."""
    if not problem.nodes:
        return False
    op, (_, *settings) = problem.nodes[-1]
    slopes = [numbers[each.slot] for each in settings if type(each) is Number]
    before = problem.nodes[-2:][0].op
    keeps_sign = op is relu or (op is leaky_relu and min(slopes, default=0) > 0)
    return keeps_sign and (before.pointwise or isinstance(before, Convolution))


def _passes_again(op: Convolution, filters: Shape, dtype: str) -> float:
    """How long computing it again takes, in passes over its result."""
    inputs, outputs, spacing = filters[1] * op.groups, filters[0], float(prod(op.stride))
    if op.transposed:
        inputs, outputs, spacing = outputs, inputs, 1 / spacing
    products = inputs / op.groups * prod(filters[2:]) * (spacing if op.transposed else 1)
    multiplying = products / _PRODUCTS_PER_BYTE[op.precision] / ITEM_SIZES[dtype]
    return max(multiplying, 1 + spacing * inputs / outputs)
