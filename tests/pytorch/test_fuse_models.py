"""`fuse` on models that others wrote."""

import pytest
import torch
import vision
from torch import nn
from twins import assert_same, compare, compare_training, data, totals, twins

from cupy_fused.torch import fuse, fusion_report

pytestmark = pytest.mark.usefixtures("numpy_unless_asked")


def test_every_convolution_takes_its_neighbours(public_path):
    model = vision.package("torchvision").models.mobilenet_v3_small().eval()
    # PyTorch computes the last Hardswish, and on a card its sixth is only a float32.
    model.classifier = nn.Identity()
    ours, plain = twins(model)
    x = data(2, 3, 32, 32)
    with torch.no_grad():
        assert_same(ours.to(public_path.device)(x.to(public_path.device)), plain(x))
    calls = [line.partition(": ")[2] for line in fusion_report(ours).splitlines()[2:]]
    means = calls.count("adaptive_avg_pool2d")
    assert (totals(ours), means) == ((len(calls) - means, 0, 34, 0), 9)
    assert calls[-1].endswith("hardswish + adaptive_avg_pool2d")
    assert sum(call.endswith(" + add") for call in calls) == 6
    assert sum("mul" in call for call in calls) == 9


@pytest.mark.parametrize(
    ("name", "training"), [("test_efficientnet_gn", False), ("test_convnext", True)]
)
def test_timm_models(name, training):
    model = vision.package("timm").create_model(name, num_classes=5, drop_path_rate=0.2)
    ours, plain = twins(model.train(training))
    compare(ours, plain, data(2, 3, 64, 64))
    kinds = nn.Conv2d, (nn.GroupNorm, nn.LayerNorm)
    convolutions, norms = (sum(isinstance(a, kind) for a in plain.modules()) for kind in kinds)
    assert totals(ours) == (convolutions, 0, norms, 0)


def test_a_vocoder_of_transformers(calls):
    transformers = vision.package("transformers")
    settings = transformers.SpeechT5HifiGanConfig(
        upsample_initial_channel=16,
        upsample_rates=[4],
        upsample_kernel_sizes=[8],
        resblock_kernel_sizes=[3, 5],
        resblock_dilation_sizes=[[1], [3]],
        initializer_range=0.3,
    )
    compare(*twins(transformers.SpeechT5HifiGan(settings).eval()), data(2, 9, 80))
    assert calls[-2:] == ["conv add add divide leaky_relu", "conv tanh"]


def test_training_a_resnet():
    models = vision.package("torchvision").models
    model = models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=5)
    compare_training(*twins(model), data(4, 3, 40, 40))


def test_a_pretrained_model_gives_the_same_top_five(calls):
    timm = vision.package("timm")
    source = {"file": vision.download("timm/resnet18.a1_in1k", "model.safetensors")}
    model = timm.create_model("resnet18.a1_in1k", True, pretrained_cfg_overlay=source).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with pytest.importorskip("matplotlib.cbook").get_sample_data("grace_hopper.jpg") as file:
        x = prepare(pytest.importorskip("PIL.Image").open(file))[None]
    with torch.no_grad():
        result, expected = fuse(model)(x), model(x)
    assert result.topk(5).indices.tolist() == expected.topk(5).indices.tolist()
    assert len(calls) == sum(isinstance(module, nn.Conv2d) for module in model.modules())
