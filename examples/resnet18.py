"""Classifies a picture with a pretrained ResNet-18, on NumPy or CuPy arrays and without PyTorch.

Needs `pip install huggingface-hub matplotlib safetensors scikit-image`, and downloads 47 MB once.
The weights are `timm/resnet18.a1_in1k`, by Ross Wightman (Apache 2.0). The default picture is
scikit-image's cat Chelsea, by Stefan van der Walt (CC0).
"""

import argparse
import importlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import skimage
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from safetensors.numpy import load_file

import cupy_fused as cf

SIZE = 224
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def resnet18(x: Any, weights: dict[str, Any]) -> Any:
    """From `(batch, 3, height, width)` to the classes' scores."""

    def layer(x: Any, conv: str, norm: str, stride: int, *after: Any) -> Any:
        """A convolution, its batch norm and what follows are one call."""
        weight = weights[f"{conv}.weight"]
        parts = ("running_mean", "running_var", "weight", "bias")
        post = [cf.BatchNorm(*(weights[f"{norm}.{part}"] for part in parts)), *after]
        return cf.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2, post=post)

    x = layer(x, "conv1", "bn1", 2, "relu", cf.MaxPool(3, stride=2, padding=1))
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        skip, stride = x, 1
        if f"{block}.downsample.0.weight" in weights:
            stride = 2
            skip = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = layer(x, f"{block}.conv1", f"{block}.bn1", stride, "relu")
        x = layer(x, f"{block}.conv2", f"{block}.bn2", 1, cf.Add(skip), "relu")
    features = cf.apply(x, cf.Reduce("mean", (2, 3)))
    # In CuPy a matrix product would need cuBLAS, which nothing else here does.
    return (features[:, None] * weights["fc.weight"]).sum(2) + weights["fc.bias"]


def prepared(picture: np.ndarray) -> np.ndarray:
    """The middle square as a batch of one, scaled as in training."""
    picture = skimage.color.gray2rgb(picture) if picture.ndim == 2 else picture[..., :3]
    side = min(picture.shape[:2])
    top, left = ((size - side) // 2 for size in picture.shape[:2])
    square = skimage.transform.resize(picture[top : top + side, left : left + side], (SIZE, SIZE))
    return np.moveaxis((square - MEAN) / DEVIATION, 2, 0)[None].astype("float32")


def class_names() -> list[str]:
    """timm's files have none, so they come from another model of the same classes."""
    config = Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text("utf-8")
    labels = json.loads(config)["id2label"]
    return [labels[str(index)].split(",")[0] for index in range(len(labels))]


def draw(picture: np.ndarray, best: dict[str, float], path: Path) -> None:
    figure = Figure(figsize=(7, 2.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.imshow(picture, cmap="gray")
    left.set_axis_off()
    right.barh(list(best), list(best.values()))
    right.set(xlabel="probability", xlim=(0, 1), ylim=(len(best) - 0.4, -0.6))
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, help="a file (default: a cat)")
    parser.add_argument("--arrays", choices=("numpy", "cupy"), default="numpy")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the result")
    options = parser.parse_args()

    xp = importlib.import_module(options.arrays)
    picture = skimage.io.imread(options.picture) if options.picture else skimage.data.chelsea()
    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    weights = {name: xp.asarray(array) for name, array in stored.items()}
    scores = np.array(resnet18(xp.asarray(prepared(picture)), weights)[0].tolist())

    odds, names = np.exp(scores - scores.max()), class_names()
    best = {names[index]: odds[index] / odds.sum() for index in np.argsort(-scores)[:5]}
    for name, probability in best.items():
        print(f"{probability:6.1%}  {name}")
    if options.chart:
        draw(picture, best, options.chart)


if __name__ == "__main__":
    main()
