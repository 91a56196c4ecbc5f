"""From a Problem and a card's facts to kernels, grids and arguments. Pure Python: no CuPy."""

from .card import H100, Card
from .kernels import FAMILIES, Kernel
from .launch import Fill, Launch, Plan
from .planner import plan_for

__all__ = ["FAMILIES", "H100", "Card", "Fill", "Kernel", "Launch", "Plan", "plan_for"]
