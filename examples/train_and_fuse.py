"""Trains a dilated residual Conv1d network, then fuses a stock model, each beside plain PyTorch.

Needs `pip install matplotlib torch torchvision`. Without a GPU it runs at a small size on NumPy,
which shows that the results agree and says nothing about speed on a card.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torchvision
from matplotlib.figure import Figure
from torch import Tensor, nn

from cupy_fused.torch import BatchNormReLUConv1dResidual, fuse, fusion_report

Pair = dict[str, nn.Module]


class PlainBlock(nn.Module):
    """What `BatchNormReLUConv1dResidual` computes, with the same checkpoint."""

    def __init__(self, channels: int, kernel_size: int, dilation: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(channels)
        self.conv = nn.Conv1d(channels, channels, kernel_size, padding="same", dilation=dilation)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv(self.norm(x).relu())


def denoisers(channels: int) -> Pair:
    """Twice the same network with the same weights."""

    def network(block: type[nn.Module]) -> nn.Module:
        blocks = (block(channels, 3, dilation) for dilation in (1, 2, 4, 8))
        return nn.Sequential(nn.Conv1d(1, channels, 1), *blocks, nn.Conv1d(channels, 1, 1))

    ours, plain = network(BatchNormReLUConv1dResidual), network(PlainBlock)
    ours.load_state_dict(plain.state_dict())
    return {"cupy_fused": ours, "PyTorch": plain}


def noisy_waves(batch: int, length: int, device: str) -> tuple[Tensor, Tensor]:
    """Sines with noise, and without."""
    pitch, phase = torch.rand(2, batch, 1, 1, device=device)
    clean = torch.sin((0.05 + 0.2 * pitch) * torch.arange(length, device=device) + 7 * phase)
    return clean + 0.5 * torch.randn_like(clean), clean


def train(model: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> tuple[list[float], float]:
    """The loss of each step, and the median time of one in ms."""
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), []

    def step(noisy: Tensor, clean: Tensor) -> None:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(noisy), clean)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    return losses, statistics.median(milliseconds(partial(step, *batch)) for batch in batches)


@torch.no_grad()
def infer(model: nn.Module, x: Tensor) -> tuple[Tensor, float]:
    """The result, and the median time of a call in ms."""
    return model(x), statistics.median(milliseconds(lambda: model(x).cpu()) for _ in range(5))


def milliseconds(call: Callable[[], object]) -> float:
    """The call has to bring a result to the host, and so wait for the card."""
    start = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - start)


def draw(losses: dict[str, list[float]], times: dict[str, dict[str, float]], place: str) -> Figure:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    curves, *bars = figure.subplots(1, 1 + len(times), width_ratios=[2] + [1] * len(times))
    for (name, values), style in zip(losses.items(), ("-", "--"), strict=True):
        curves.semilogy(values, style, label=name)
    curves.set(xlabel="step", ylabel="loss")
    curves.legend()
    for axes, (title, by_name) in zip(bars, times.items(), strict=True):
        axes.bar(list(by_name), list(by_name.values()), color=["C0", "C1"])
        axes.set(title=title, ylabel="ms")
    figure.suptitle(f"On {place}")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default)
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the results")
    options = parser.parse_args()
    device, on_card = options.device, options.device == "cuda"
    batch, channels, length = (32, 64, 8192) if on_card else (4, 16, 256)
    torch.manual_seed(0)

    batches = [noisy_waves(batch, length, device) for _ in range(60)]
    losses, step_ms = {}, {}
    for name, model in denoisers(channels).items():
        losses[name], step_ms[name] = train(model.to(device), batches)
        first, *_, last = losses[name]
        print(f"{name}: loss from {first:.4f} to {last:.4f}, {step_ms[name]:.2f} ms a step")

    stock = torchvision.models.resnet18().to(device).eval()
    fused = fuse(stock)
    x = torch.randn((32, 3, 224, 224) if on_card else (1, 3, 32, 32), device=device)
    (result, own_ms), (expected, stock_ms) = infer(fused, x), infer(stock, x)
    print(*fusion_report(fused).splitlines()[:5], "...", sep="\n")
    difference = (result - expected).norm() / expected.norm()
    print(f"ResNet-18: {own_ms:.2f} ms fused, {stock_ms:.2f} stock, difference {difference:.1e}")

    if options.chart:
        place = torch.cuda.get_device_name() if on_card else "host tensors"
        inference = {"cupy_fused": own_ms, "PyTorch": stock_ms}
        times = {"Training step": step_ms, "ResNet-18": inference}
        draw(losses, times, place).savefig(options.chart)


if __name__ == "__main__":
    main()
