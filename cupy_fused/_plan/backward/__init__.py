"""Plans for gradients. They compute again whatever they need and the call has not kept."""

from .planner import add_gradient_stages

__all__ = ["add_gradient_stages"]
