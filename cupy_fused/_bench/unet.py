"""A U-Net with group norms, as segmentation models have them."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _stage(inputs: int, outputs: int) -> nn.Module:
    def layer(channels: int) -> list[nn.Module]:
        return [nn.Conv2d(channels, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()]

    return nn.Sequential(*layer(inputs), *layer(outputs))


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512), classes: int = 8) -> None:
        super().__init__()
        rising = list(pairwise(widths[::-1]))
        self.down = nn.ModuleList(_stage(*each) for each in pairwise((3, *widths)))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(*each, 2, stride=2) for each in rising)
        self.up = nn.ModuleList(_stage(2 * width, width) for _, width in rising)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down[:-1]:
            skips.append(stage(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for widen, stage in zip(self.widen, self.up, strict=True):
            x = stage(torch.cat([skips.pop(), widen(x)], 1))
        return self.head(x)
