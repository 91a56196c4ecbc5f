"""Fuses models that others wrote, and compares them with eager PyTorch in float64.

usage: python -m tools.model_zoo [NAME ...]

On a card the fused models compute in true float32, and with CUPY_FUSED_DEVICE=cpu in float64.
A model passes if nothing is left to PyTorch, its results have eager's strides, and their error is
within one layer's bound times the root of the number of convolutions. Eager's own error is shown
beside it. It needs torchvision, timm, torchaudio and transformers, and downloads nothing.
"""

import copy
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from cupy_fused._bench.models import Model, audio, timm, transformers, vision
from cupy_fused._bench.workloads import ERROR_BOUNDS
from cupy_fused.torch import fuse, fusion_report

IMAGES = (2, 3, 64, 64)
SOUND = (2, 2400)

MODELS: dict[str, tuple[Model, tuple[int, ...]]] = {
    "resnext50_32x4d": (vision("resnext50_32x4d"), IMAGES),
    "mobilenet_v2": (vision("mobilenet_v2"), IMAGES),
    "shufflenet_v2_x0_5": (vision("shufflenet_v2_x0_5"), IMAGES),
    "squeezenet1_1": (vision("squeezenet1_1"), IMAGES),
    "regnet_y_400mf": (vision("regnet_y_400mf"), IMAGES),
    "convnext_tiny": (vision("convnext_tiny"), IMAGES),
    "vgg11_bn": (vision("vgg11_bn"), IMAGES),
    "lraspp": (vision("lraspp_mobilenet_v3_large", weights_backbone=None), IMAGES),
    "r2plus1d_18": (vision("r2plus1d_18"), (1, 3, 4, 32, 32)),
    "tf_efficientnet_lite0": (timm("tf_efficientnet_lite0"), IMAGES),
    "resnetv2_50d_gn": (timm("resnetv2_50d_gn"), IMAGES),
    "nf_resnet26": (timm("nf_resnet26"), IMAGES),
    "densenet121": (timm("densenet121"), IMAGES),
    "convnextv2_atto": (timm("convnextv2_atto"), IMAGES),
    "poolformer_s12": (timm("poolformer_s12"), IMAGES),
    "mobilevit_xxs": (timm("mobilevit_xxs"), IMAGES),
    "repvgg_a0": (timm("repvgg_a0"), IMAGES),
    "conv_tasnet": (audio("ConvTasNet", msk_num_stacks=1), (2, 1, 800)),
    "wav2letter": (audio("Wav2Letter"), (2, 1, 2400)),
    "wav2vec2_base": (audio("wav2vec2_base"), SOUND),
    "hdemucs": (audio("HDemucs", sources=["a"], channels=8, nfft=1024, depth=5), (1, 2, 4096)),
    "hifigan": (transformers("SpeechT5HifiGan"), (2, 10, 80)),
    "dac_decoder": (transformers("DacModel", "decoder", decoder_hidden_size=256), (2, 1024, 6)),
    "encodec_decoder": (transformers("EncodecModel", "decoder"), (2, 128, 8)),
    "whisper_encoder": (
        transformers("WhisperModel", "encoder", max_source_positions=20),
        (2, 80, 40),
    ),
    "hubert": (transformers("HubertModel", num_hidden_layers=2), SOUND),
    "bit": (transformers("BitModel", depths=[1, 1, 1, 1]), IMAGES),
    "segformer": (transformers("SegformerModel"), IMAGES),
}


def check(name: str) -> tuple[bool, str]:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    kind, shape = MODELS[name]
    on_host = os.environ.get("CUPY_FUSED_DEVICE") == "cpu"
    place = ("cpu", torch.float64) if on_host else ("cuda", torch.float32)
    model, x = kind.build().to(*place), torch.randn(shape).to(*place)
    exact, eager = _tensors(copy.deepcopy(model).double()(x.double())), _tensors(model(x))
    fused = fuse(model)
    results = _tensors(fused(x))
    error, eager_error = (max(map(_distance, each, exact)) for each in (results, eager))
    report = fusion_report(fused).splitlines()
    left = [line for line in report if line.startswith("left")]
    strided = [each.stride() for each in results] == [each.stride() for each in eager]
    counts = list(map(int, re.findall(r"\d+", " ".join(report[:2]))))
    passed = strided and counts[0] > 0 and not left
    passed &= error <= (1e-12 if on_host else ERROR_BOUNDS["float32"]) * counts[0] ** 0.5
    facts = f"{report[0]}; {report[1]}; error {error:.1e}, eager's {eager_error:.1e}"
    return passed, "\n    ".join([facts, *left[:5], *["other strides"] * (not strided)])


def _tensors(result: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]


def _distance(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found - exact).norm() / exact.norm())


def main(names: list[str]) -> int:
    failures = 0
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for name, future in [(name, pool.submit(check, name)) for name in names]:
            passed, text = (
                (False, repr(error)) if (error := future.exception()) else future.result()
            )
            print("ok  " if passed else "FAIL", f"{name}: {text}", flush=True)
            failures += not passed
    print(f"{len(names) - failures} of {len(names)} models pass")
    return failures


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(MODELS)))
