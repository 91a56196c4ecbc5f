"""What the cost models of all convolution kernels share; see cost.py."""

from math import prod

import numpy as np

from ..card import Card
from ..chains import Chain
from .passes import Pass
from .tables import Column

# Bytes per cycle for each multiprocessor.
MEMORY_RATE = 12
L2_RATE = 41
SHARED_RATE = 130

SECTOR_BYTES = 32

CACHED_BYTES = 25 << 20
"""A smaller value stays in L2, so storing it and reading it back takes little time."""

# The higher, the less a resource is slowed by another that is nearly as busy.
_OVERLAP = 3.9

LAUNCH = 4000

# Division and many functions of the math library branch. A pass with few values in each thread
# hardly minds, but the convolutions' unrolled loops outgrow the instruction cache.
UNROLLED_CALL = 200
_CALL = 20


def memory_cycles(one: Pass, card: Card, results: Column = 1) -> Column:
    """Reading x, and moving the result's size `results` times."""
    result = one.samples * one.filters * one.out_channels * one.positions * one.out.item_size
    moved = prod(one.x.shape) * one.x.item_size + result * results
    return moved / (MEMORY_RATE * card.multiprocessors)


def second_pass_cycles(one: Pass, card: Card) -> float:
    """What a kernel saves by normalising its own sums."""
    moved = 2 * prod(one.out.shape) * one.out.item_size
    return one.may_normalize * (moved / (MEMORY_RATE * card.multiprocessors) + 2 * LAUNCH)


def overlapped(*times: Column) -> Column:
    """Resources work at once, but one that is nearly as busy as the busiest gets in its way."""
    # Unlike `**`, this does not round differently on processors with wider vectors.
    return np.float_power(sum(np.float_power(time, _OVERLAP) for time in times), 1 / _OVERLAP)


def instructions_of(chain: Chain, call: int = _CALL) -> int:
    return sum(step.instructions + step.branches * call for step in chain)
