"""Plans for gradients. They recompute what they need from the forward call's arguments."""

from .planner import add_gradient_stages

__all__ = ["add_gradient_stages"]
