"""Which operations `fuse` joins, and that joining them keeps their meaning."""

import logging
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from oracle import BOUNDS
from torch import nn
from twins import (
    BLOCK,
    IMAGES,
    Each,
    Net,
    Residual,
    assert_same,
    compare,
    compare_training,
    data,
    randomized,
    totals,
    twins,
)

from cupy_fused.torch import Conv2d, Conv2dReLUHardswish, fuse, fusion_report

pytestmark = pytest.mark.usefixtures("numpy_unless_asked")


def check(calls, cases, modes=(False,)):
    """A case is a module, its arguments, and the calls that it makes in the last of the modes."""
    ours, plain = twins(Each(module for module, _, _ in cases))
    for training in modes:
        compare(ours.train(training), plain.train(training), *(given for _, given, _ in cases))
    calls.clear()
    with torch.no_grad():
        ours(*(given for _, given, _ in cases))
    assert calls == [call for _, _, expected in cases for call in expected]


def after_a_convolution(activation):
    return Net(lambda self, x: self.act(self.conv(x)), act=activation)


def snake(y):
    shape, alpha = y.shape, torch.arange(1.0, 5).double().view(4, 1, 1)
    y = y.reshape(shape)
    return (y + (alpha + 1e-9).reciprocal() * torch.sin(alpha * y).pow(2)).reshape(shape) + 1


def swish_in_place(y):
    y *= torch.sigmoid(y)
    return y


STEPS = [
    (nn.ReLU(inplace=True), "relu"),
    (nn.ReLU6(), "hardtanh"),
    (nn.LeakyReLU(0.3, inplace=True), "leaky_relu"),
    (nn.GELU(), "gelu"),
    (nn.GELU("tanh"), "gelu_tanh"),
    (nn.SiLU(inplace=True), "silu"),
    (nn.Mish(), "mish"),
    (nn.Hardswish(), "hardswish"),
    (nn.Hardsigmoid(inplace=True), "hardsigmoid"),
    (nn.ELU(0.5, inplace=True), "elu"),
    (nn.SELU(), "elu multiply"),
    (nn.Softplus(2, 1), "softplus"),
    (nn.PReLU(4), "prelu"),
    (nn.PReLU(), "prelu"),
    (nn.Softsign(), "abs add divide"),
    (torch.relu_, "relu"),
    (lambda y: y.clamp(max=0.1), "clamp"),
    (lambda y: y.clamp(1, -1), "clamp"),
    (lambda y: 2 * y.tanh_() + 1.5, "tanh multiply add"),
    (lambda y: torch.add(y, 1, alpha=3), "add"),
    (lambda y: 1 - y, "subtract"),
    (lambda y: 2 / (y * y + 1), "multiply add divide multiply"),
    (lambda y: y * ((y + 3) / 6).clamp(0, 1), "add divide clamp multiply"),
    (
        lambda y: torch.where((y > 0) & (y < 1), y**3, -y),
        "less less and square multiply negative where",
    ),
    (lambda y: y.masked_fill(y > 0, 2) * (y < 0).double(), "less where less multiply"),
    (lambda y: y.abs() ** 1.5, "abs power"),
    (snake, "multiply sin square multiply add add"),
    (swish_in_place, "sigmoid multiply"),
    (nn.Sequential(nn.Identity(), nn.Dropout(0), nn.ReLU()), "relu"),
    (lambda y: (-2) ** y.round(), ""),
    (lambda y: torch.div(y, 0.3, rounding_mode="floor"), ""),
    (lambda y: y.half().double(), ""),
    (lambda y: (y > 0) * y.flip(0), ""),
]


def test_a_residual_block_is_one_call(public_path):
    ours, plain = twins(Residual())
    ours.to(public_path.device)
    for training in (True, False):
        for x in data(3, *IMAGES):
            with torch.no_grad():
                result = ours.train(training)(x.to(public_path.device))
                assert_same(result, plain.train(training)(x))
        assert_same(dict(ours.state_dict()), dict(plain.state_dict()))
    assert fusion_report(ours).splitlines()[2:] == ["fused  conv: conv2d + batch_norm + add + relu"]


def test_steps(calls):
    cases = [(after_a_convolution(a), [data(*IMAGES)], [f"conv {b}".strip()]) for a, b in STEPS]
    check(calls, cases)


def test_steps_have_first_and_second_derivatives():
    # PyTorch's hardsigmoid has no second.
    steps = [step for step, joined in STEPS if joined not in ("", "hardsigmoid")]
    models = twins(Each(map(after_a_convolution, steps)))
    x, outcomes = data(len(models[0]), *IMAGES).requires_grad_(), []
    for model in models:
        wanted = [x, *(each.conv.weight for each in model)]
        loss = sum(y.sin().sum() for y in model(*([each] for each in x)))
        first = torch.autograd.grad(loss, wanted, retain_graph=True)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        outcomes.append((first, torch.autograd.grad(slope.square().sum(), wanted)))
    assert_same(*outcomes, bound=2 * BOUNDS["float64"])


def test_layers(calls):
    cases = [
        (
            [nn.BatchNorm1d(4), nn.ReLU(True), nn.Conv1d(4, 4, 3, padding="same", dilation=2)],
            (2, 4, 9),
            ["batch relu conv"],
        ),
        (
            [nn.ConvTranspose2d(4, 6, 3, 2), nn.GELU(), nn.GroupNorm(2, 6)],
            IMAGES,
            ["conv gelu group"],
        ),
        (
            [nn.Conv3d(2, 4, 2), nn.InstanceNorm3d(4, affine=True), nn.LeakyReLU()],
            (2, 2, 3, 4, 5),
            ["conv instance leaky_relu"],
        ),
        (
            [Conv2d(4, 4, 1), nn.Tanh(), nn.InstanceNorm2d(4, track_running_stats=True), nn.ReLU()],
            IMAGES,
            ["conv tanh", "batch relu"],
        ),
        (
            [nn.Tanh(), nn.LayerNorm(6), nn.GELU(), nn.Conv2d(4, 4, 1), nn.RMSNorm(6)],
            IMAGES,
            ["tanh row gelu", "conv", "row"],
        ),
        ([nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.SiLU()], (5, 4), ["batch silu"]),
        # Without a batch, PyTorch's group norm and PReLU take the rows for channels.
        ([nn.Conv2d(4, 4, 1), nn.ReLU(), nn.GroupNorm(2, 4)], (4, 4, 6), ["conv relu", "group"]),
        ([nn.Conv2d(4, 4, 1), nn.PReLU(4)], (4, 4, 6), ["conv"]),
        ([nn.Conv2d(4, 4, (2, 3), (2, 1), (0, 2), (1, 2), 2)], IMAGES, ["conv"]),
        ([nn.ConvTranspose2d(4, 2, 3, (2, 3), (1, 0), (1, 2), dilation=(2, 1))], IMAGES, ["conv"]),
        (
            [Conv2dReLUHardswish(4, 4, 1), nn.Conv2d(4, 4, 1)],
            IMAGES,
            ["conv relu hardswish", "conv"],
        ),
    ]
    cases = [(nn.Sequential(*layers), [data(*shape)], made) for layers, shape, made in cases]
    check(calls, cases, modes=(True, False))


def test_a_group_norm_of_many_small_planes_is_a_call_of_its_own(calls):
    layers = nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.ReLU(), nn.Conv2d(4, 4, 1)
    check(calls, [(nn.Sequential(*layers), [data(8, 4, 5, 6)], ["conv", "group relu", "conv"])])


def test_padding_joins_the_convolution(calls):
    cases = [
        ([nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(4, 4, 3, 2, 1)], "sigmoid conv"),
        ([nn.ReflectionPad2d((2, 1, 0, 1)), nn.Conv2d(4, 4, 3)], "sigmoid conv"),
        ([nn.ZeroPad1d(1), nn.Conv2d(4, 4, 3, padding="valid")], "conv"),
        ([nn.Conv2d(4, 4, 3, padding="same", padding_mode="replicate")], "sigmoid conv"),
        ([nn.Conv2d(4, 4, 3, padding=2, padding_mode="circular")], "sigmoid conv"),
        ([nn.ReflectionPad2d(1), nn.Conv2d(4, 4, 3, padding=1)], "conv"),
        ([nn.ConstantPad2d(1, 0.5), nn.Conv2d(4, 4, 3)], "conv"),
        ([nn.ZeroPad2d((-1, 1, 0, 0)), nn.Conv2d(4, 4, 3)], "conv"),
        ([nn.ZeroPad3d(1), nn.Conv2d(6, 4, 3)], "conv"),
        ([nn.ZeroPad2d(1), nn.ConvTranspose2d(4, 4, 3)], "conv"),
    ]
    cases = [(nn.Sequential(nn.Sigmoid(), *a), [data(*IMAGES)], [made]) for a, made in cases]
    check(calls, cases)
    x, outcomes = data(*IMAGES).requires_grad_(), []
    for model in twins(cases[0][0]):
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        outcomes.append(torch.autograd.grad(slope.square().sum(), x))
    assert_same(*outcomes, bound=2 * BOUNDS["float64"])


def test_operands(calls):
    def after(operand, fits):
        model = Net(lambda self, x, z: self.bn(self.conv(x)) * z)
        return model, [data(1, 4, 5, 6), operand], ["conv batch" + " multiply" * fits]

    def before(first, second, expected):
        return Net(lambda self, a, b: self.conv(a * b)), [data(*first), data(*second)], [expected]

    fitting = data(4, 1, 1), data(), 2, 0.5, data(4, 1, 1).float(), data(6) > 0, torch.arange(6)
    others = data(3, *IMAGES), data(*IMAGES), torch.randn(6, dtype=torch.complex128)
    cases = [
        *(after(each, True) for each in fitting),
        *(after(each, False) for each in others),
        before((2, 4, 1, 1), IMAGES, "multiply conv"),
        before(IMAGES, (2, 4, 1, 1), "multiply conv"),
        before((2, 4, 5, 1), (2, 4, 1, 6), "conv"),
    ]
    check(calls, cases)


def test_a_wider_operand_promotes_the_result():
    model = Net(lambda self, x, z: F.relu(self.conv(x) + z))
    x, z = torch.randn(IMAGES), data(*IMAGES)
    with torch.no_grad():
        assert_same(fuse(model)(x, z), model(x, z), bound=BOUNDS["tf32"])


def gated(self, x):
    gate = self.other(F.adaptive_avg_pool2d(x, 1)).sigmoid()
    return self.bn(self.conv(gate * x))


def shortcut(self, x):
    out = self.bn(self.conv(x))
    out += self.bn2(self.other(x))
    return out.relu_()


def two_gates(self, x):
    return self.conv(x).tanh() * self.other(x).sigmoid()


def reused(self, x):
    y = self.conv(x)
    return F.relu(self.bn(y)), y


def reused_past_a_norm(self, x):
    y = self.conv(x).tanh()
    return self.bn(y) * y


def skips_a_norm(self, x):
    y = self.conv(x)
    return self.bn(y) + y


def masked(self, x):
    y = self.conv(x)
    return (y * torch.logical_and(y > 0, x.flip(0) > 0)).masked_fill(x.round() == 0, 1)


def product_of_operands(self, x):
    return torch.addcmul(self.conv(x), x, x.flip(0))


def overwritten_result(self, x):
    y = self.conv(x)
    kept = y.view(-1)
    y += x
    return F.relu(y, inplace=True), kept


def overwritten_argument(self, x):
    return self.conv(F.relu(x, inplace=True))


def overwritten_in_between(self, x):
    y = self.conv(x)
    x[0].mul_(2)
    x[1] = 3
    return self.bn(y)


def overwritten_operand(self, x):
    x += self.conv(x)
    return x * 2


def overwritten_through_out(self, x):
    y = self.conv(x)
    torch.neg(y.flip(0), out=x)
    return x + self.other(x)


def reshaped_in_place(self, x):
    y = self.conv(x).relu()
    y.transpose_(2, 3).unsqueeze_(0)
    return self.other(y[0].tanh())


def result_dropped(self, x):
    y = self.conv(x)
    y.relu_()
    return y + x


def shared_norm(self, x):
    a, b = self.bn(self.conv(x)), self.bn(self.other(x))
    return self.bn(a + b)


def statistics_read(self, x):
    y = self.bn(self.conv(x))
    return y + self.bn.running_mean.view(4, 1, 1) * 2


def sizes(self, x):
    n = height = x.shape[2]
    n += 1
    return self.conv(x) * n + height


def long_sum(self, x):
    y = self.conv(x)
    for each in x.repeat(20, 1, 1, 1).chunk(20):
        y = y * each + y.sin()
    return y


def test_graphs(calls):
    cases = [
        (gated, ["mean", "conv sigmoid", "multiply conv batch"]),
        (shortcut, ["conv batch", "conv batch add relu"]),
        (two_gates, ["conv tanh", "conv sigmoid multiply"]),
        (reused, ["conv", "batch relu"]),
        (reused_past_a_norm, ["conv tanh", "batch multiply"]),
        (skips_a_norm, ["conv", "batch add"]),
        (masked, ["conv less and multiply where"]),
        (product_of_operands, ["conv"]),
        (overwritten_result, ["conv"]),
        (overwritten_argument, ["conv"]),
        (overwritten_in_between, ["conv", "batch"]),
        (overwritten_operand, ["conv"]),
        (overwritten_through_out, ["conv", "conv add"]),
        (reshaped_in_place, ["conv", "conv"]),
        (result_dropped, ["conv relu add"]),
        (shared_norm, ["conv batch", "conv batch add batch"]),
        (statistics_read, ["conv batch add"]),
        (sizes, ["conv multiply add"]),
        (long_sum, ["conv" + " multiply sin add" * 16]),
    ]
    cases = [(Net(function), [data(*IMAGES)], made) for function, made in cases]
    check(calls, cases, modes=(True, False))


def test_arguments_may_turn_out_to_be_views_of_each_other():
    def function(self, x, z):
        y = self.conv(x)
        z.mul_(2)
        return y.relu()

    ours, plain = twins(Net(function))
    compare(ours, plain, data(*IMAGES), data(*IMAGES))
    x = data(*IMAGES)
    compare(ours, plain, x, x[:])


@pytest.mark.parametrize(("size", "passes"), [(2**16, 1), (4, 0)])
def test_large_pointwise_work_alone_is_one_pass(size, passes):
    ours, plain = twins(Net(lambda self, x: (x.cumsum(0) + x).tanh() / 3))
    compare(ours, plain, data(4, size))
    assert fusion_report(ours).count("add + tanh + div") == passes


def overwritten_through_views(self, x):
    first, second = x * 2, x * 3
    y = self.conv(first.flatten(2).view_as(x).tanh()) + second
    first[:, 1:].mul_(2)
    second[0] = 1
    return y * first * second


def halved_unseen(self, x):
    y = self.conv(x)
    with torch.no_grad():
        y.mul_(0.5)
        gate = self.other(x)
    return y.tanh() * gate


def cut_off_by_a_view(self, x):
    y = self.conv(x)
    with torch.no_grad():
        y = y.reshape(y.shape)
    return self.other(y) + x


def only_a_condition(self, x):
    return torch.where(self.conv(x) > 0, x, self.bn.weight.view(4, 1, 1))


@pytest.mark.parametrize("training", [True, False])
def test_training_graphs(training):
    functions = (
        gated,
        shortcut,
        shared_norm,
        result_dropped,
        overwritten_through_views,
        halved_unseen,
        cut_off_by_a_view,
        only_a_condition,
    )
    ours, plain = twins(nn.Sequential(*map(Net, functions)).train(training))
    compare_training(ours, plain, data(*IMAGES))
    assert totals(ours) == (13, 0, 6, 0)


def test_a_residual_adds_its_gradient_within_the_call(path):
    ours, plain = twins(Net(lambda self, x: x + self.conv(self.bn(x).relu())))
    compare_training(ours.to(path.device), plain, data(*IMAGES), path.device)
    y = ours(data(*IMAGES).to(path.device).requires_grad_())
    if path.place == "gpu":
        course = y.grad_fn.trainer.course
        assert course.needs[-1].term is not None and course.passed is None
    else:
        assert y.grad_fn.recording.residual is not None


def test_training_a_residual_block(public_path):
    ours, plain = twins(Residual())
    compare_training(ours.to(public_path.device), plain, data(*IMAGES), public_path.device)


def test_batch_norm_settings():
    norms = {"momentum": None}, {"track_running_stats": False}, {"affine": False, "eps": 0.1}
    ours, plain = twins(nn.Sequential(*(Residual(**each) for each in norms)))
    for training in (True, True, False, True):
        compare(ours.train(training), plain.train(training), data(*IMAGES))
    assert totals(ours) == (3, 0, 3, 0)


def test_a_result_keeps_the_layout_that_pytorch_gives_it():
    def function(self, x, z):
        filled = (
            self.conv(x).masked_fill(z > 0, 0),
            self.other(x).masked_fill_(z > 0, 0).movedim(1, 3),
        )
        return [each.view(2, -1) for each in (z + self.conv(x), *filled)]

    x = data(*IMAGES).to(memory_format=torch.channels_last)
    compare(*twins(Net(function)), x, data(*IMAGES))


def test_the_layouts_within_a_graph_do_not_show():
    def function(self, x, mode):
        y = self.other(self.conv(F.pad(x, (1, 1, 1, 1), mode)))
        mean = F.adaptive_avg_pool2d(y, 1)
        return self.conv(y * self.other(mean)), mean

    models = twins(Net(function))
    for layout, mode in product(
        (torch.contiguous_format, torch.channels_last), ("constant", "reflect")
    ):
        x = data(*IMAGES).contiguous(memory_format=layout)
        with torch.no_grad():
            assert_same(*([(each, each.stride()) for each in model(x, mode)] for model in models))


def test_settings_that_follow_the_sizes():
    def function(self, x):
        y = F.conv2d(x.flatten(0, 1)[None], x[:, :, :2, :2], groups=len(x))
        return F.layer_norm(y, y.shape[1:]).relu()

    ours, plain = twins(Net(function))
    for shape in (IMAGES, (3, 4, 6, 8), (5, 4, 7, 9)):
        compare(ours, plain, data(*shape))
    assert totals(ours) == (1, 0, 1, 0)
    assert len(ours.forward.record.summaries) == 2


def test_a_call_that_ends_with_autocasts_cast_is_recorded(gpu_path):
    model = fuse(Net(lambda self, x: F.layer_norm(self.conv(x), (6,))).cuda())
    with torch.autocast("cuda", torch.bfloat16):
        model(torch.randn(IMAGES, device="cuda")).sin().sum().backward()
    assert model.conv.weight.grad.any()


def in_full_precision(self, x):
    y = self.conv(x)
    with torch.autocast(x.device.type, enabled=False):
        return self.other(y.float()).relu()


def test_autocast(public_path):
    functions = (
        shortcut,
        lambda self, x: x + self.bn(self.conv(x)),
        lambda self, x: self.other(F.silu(F.group_norm(self.conv(x), 2))),
        lambda self, x: F.layer_norm(self.conv(F.pad(x.tanh(), (1, 1))), (8,)),
        in_full_precision,
    )
    model = randomized(Each(map(Net, functions))).eval().to(public_path.device)
    x = data(*IMAGES).to(public_path.device)
    with torch.no_grad():
        exact = [each(x) for each in model[:-1]]
        exact.append(model[-1].other(model[-1].conv(x)).relu())
        ours, given = fuse(model.float()), [[x.float()]] * len(model)
        with torch.autocast(public_path.device, torch.bfloat16):
            results, plain = ours(*given), model(*given)
    assert [each.dtype for each in results] == [each.dtype for each in plain]
    for result, expected in zip(results, exact, strict=True):
        assert (result - expected).norm() <= BOUNDS["bfloat16"] * expected.norm()
    assert totals(ours) == (8, 0, 5, 0)
    assert "pad + conv2d" in fusion_report(ours)


def test_a_bare_layer(calls):
    compare(*twins(nn.Conv2d(4, 4, 3)), data(*IMAGES))
    compare(*twins(nn.ConvTranspose2d(4, 4, 3, 2)), data(*IMAGES), output_size=(12, 13))
    assert calls == ["conv", "conv"]


def test_the_report(caplog):
    def whole_numbers(self, x):
        return F.conv2d(x.long(), self.other.weight.long()).double()

    model = nn.Sequential(Residual(), Net(whole_numbers), Conv2dReLUHardswish(4, 4, 1))
    ours = fuse(model.double())
    assert "call the model" in fusion_report(ours)
    with torch.no_grad(), caplog.at_level(logging.INFO, "cupy_fused"):
        ours(data(*IMAGES)), ours.eval()(data(*IMAGES))
    lines = fusion_report(ours).splitlines()
    assert [line.partition(":")[0] for line in lines[5:]] == [
        f"not seen  1.{name}" for name in ("conv", "other", "bn", "bn2")
    ]
    assert lines[:5] == [
        "convolutions: 2 fused, 1 left",
        "norms: 1 fused, 0 left",
        "fused  0.conv: conv2d + batch_norm + add + relu",
        "left   1: it computes in torch.int64",
        "fused  2: a call of cupy_fused",
    ]
    assert "left 1 to PyTorch: it computes in torch.int64" in caplog.messages
    with pytest.raises(ValueError, match="not fused"):
        fusion_report(Residual())


def test_a_model_on_the_cpu_is_left_to_pytorch(monkeypatch, calls):
    monkeypatch.delenv("CUPY_FUSED_DEVICE")
    ours, plain = twins(nn.Sequential(Residual(), nn.Conv2d(4, 4, 1)))
    compare(ours, plain, data(*IMAGES))
    assert not calls
    assert totals(ours) == (0, 2, 0, 1)
    assert "left   0.conv: it is on the CPU" in fusion_report(ours)
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    with torch.no_grad():
        ours(data(*IMAGES))
    assert calls == [BLOCK, "conv"]


@pytest.mark.parametrize(
    ("model", "replay"),
    [(F.relu, False), (nn.DataParallel(nn.Conv1d(1, 1, 1)), False), (nn.ReLU(), "yes")],
)
def test_what_cannot_be_fused_is_refused(model, replay):
    with pytest.raises(TypeError, match=r"model|replay"):
        fuse(model, replay=replay)
