"""Where a test runs, and arrays for that place."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Path:
    place: str
    core: str | None = None

    @property
    def device(self):
        return "cuda" if self.place == "gpu" else "cpu"

    def random(self, *shape, dtype=torch.float32, scale=1.0):
        return (scale * torch.randn(shape, dtype=torch.float64)).to(self.device, dtype)

    def tensor(self, values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def full(self, shape, value, dtype=torch.float32):
        return torch.full(shape, value, dtype=dtype, device=self.device)
