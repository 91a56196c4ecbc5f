"""Series that record gradients: on a card, and on mock drivers with the emulator or NumPy."""

import copy

import pytest
import torch
import torch.nn.functional as F
from planning import only_sums
from series_drivers import GraphDriver, NumPyDriver
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import Net, Residual, assert_same, compare_training, data, twins

from cupy_fused._plan.backward import keeping
from cupy_fused._runtime.execute import plan_of
from cupy_fused.torch import backend
from cupy_fused.torch._graph import launcher, private, training, warming


class Block(nn.Module):
    def __init__(self, stride=1, norm=nn.BatchNorm2d):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 4, 3, stride, 1), nn.Conv2d(4, 4, 1, bias=False)
        self.norms = nn.ModuleList(norm(4) for _ in range(2))
        self.skip = nn.Sequential(nn.Conv2d(4, 4, 1, stride), norm(4)) if stride > 1 else None

    def forward(self, x):
        y = self.norms[1](self.second(self.norms[0](self.first(x)).relu()))
        return (y + (x if self.skip is None else self.skip(x))).relu()


def branches(self, x):
    """As in a vocoder: activations come first, and three branches share an input and a weight."""
    x = self.other(x)
    first, second = (x + layer(F.leaky_relu(x, 0.1)) for layer in (self.conv, self.other))
    return self.conv(F.silu(self.group((first + second + self.conv(x).relu()) / 3))) + x


MODELS = {
    "residual": lambda: nn.Sequential(Block(), Block(2)),
    "branches": lambda: Net(branches, group=nn.GroupNorm(2, 4)),
}


@pytest.fixture(params=["numpy", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch, own_plans):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "gpu")
    if request.param == "gpu":
        return "cuda"
    NumPyDriver(monkeypatch)
    return "cpu"


@pytest.fixture
def lengths(monkeypatch):
    """Of each series that records gradients."""
    found, make = [], training.Trainer.__init__
    monkeypatch.setattr(
        training.Trainer, "__init__", lambda own, a: found.append(len(a.needs)) or make(own, a)
    )
    return found


def emulating(monkeypatch, core):
    driver = GraphDriver(monkeypatch, core)
    driver.given = []
    monkeypatch.setattr(launcher, "_pointer_of", lambda a: driver.given.append(a) or a.data_ptr())
    return driver


def traced(graph, inputs, *_):
    from torch._dynamo.backends.debugging import aot_eager

    return aot_eager(graph, inputs)


@pytest.mark.parametrize("route", ["fuse", "backend"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_one_node_with_eagers_gradients(device, lengths, name, route, monkeypatch):
    model = MODELS[name]().to(device)
    ours, plain = twins(model)
    call = None
    if route == "backend":
        torch.compiler.reset()
        if device == "cpu":
            monkeypatch.setattr(private, "inductor", traced)
        ours, call = model, torch.compile(model, backend=backend)
    for batch in (2, 2, 3, 4):
        compare_training(ours, plain.cpu(), data(batch, 4, 5, 6), device, call)
    assert min(lengths) >= 5


@pytest.mark.parametrize("name", MODELS)
def test_the_kernels_read_what_the_forward_pass_has_kept(name, monkeypatch, own_plans):
    driver = emulating(monkeypatch, "direct")
    ours, plain = twins(MODELS[name]())
    compare_training(ours, plain, data(2, 4, 5, 6))
    names = [each.kernel.name for each in driver.started]
    assert names.count("norm_finalize") == {"residual": 5, "branches": 1}[name]


def test_a_layer_outside_a_series_finds_its_kernels_compiled(monkeypatch, own_plans):
    driver, stages = emulating(monkeypatch, "direct"), []
    monkeypatch.setattr(driver, "_emulates", False)

    def warm(own, arguments, _):
        for each in own._calls(own._sizes(arguments)):
            stages.extend(plan_of(each, driver._card).stages)

    monkeypatch.setattr(warming.Warmer, "warm", warm)
    model = Residual().eval()
    model.conv = nn.Conv2d(4, 4, 5, padding=2)
    y = twins(model)[0](data(2, 4, 5, 6).requires_grad_())
    y.backward(torch.ones_like(y))
    assert y.grad_fn.recording.kept
    assert {each.kernel for each in driver.started} <= {each.kernel for each in stages}


class Wide(nn.Module):
    """Its layers are wide enough for the copy engine, and have each kind of step between them."""

    def __init__(self, norm):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Conv2d(16, 16, 3 - i % 2 * 2, padding=1 - i % 2) for i in range(5)
        )
        self.norms = nn.ModuleList(norm(16) for _ in range(2))

    def forward(self, x):
        first, second, third, fourth, last = self.layers
        y = F.silu(self.norms[0](first(x)))
        y = (self.norms[1](second(y)) + x).tanh()
        return last(y + fourth(F.leaky_relu(third(y), 0.9)))


def grouped(channels):
    return nn.GroupNorm(2, channels)


def check_against_float64(model, x, device="cpu"):
    """Under autocast, each gradient is about as close as eager PyTorch's."""
    ours, plain = (
        each.to(device, torch.float32, memory_format=torch.channels_last) for each in twins(model)
    )
    x, upstream = x.to(device, memory_format=torch.channels_last), None
    outcomes = []
    for each, dtype in (
        (copy.deepcopy(plain).double(), torch.float64),
        (ours, torch.bfloat16),
        (plain, torch.bfloat16),
    ):
        given = x.bfloat16().to(dtype).requires_grad_()
        with torch.autocast(device, torch.bfloat16):
            y = each(given)
        upstream = torch.randn_like(y) if upstream is None else upstream
        outcomes.append(torch.autograd.grad(y, [given, *each.parameters()], upstream.to(y)))
    for right, own, eager in zip(*outcomes, strict=True):
        assert (own - right).norm() <= max(2 * (eager - right).norm(), 0.02 * right.norm())


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, grouped])
def test_the_next_layers_kernel_takes_a_norms_sums(norm, monkeypatch, own_plans):
    driver = emulating(monkeypatch, "wgmma")
    monkeypatch.setattr(keeping, "_PASSES_BEFORE_NORM", 0)
    check_against_float64(Wide(norm), data(2, 16, 9, 11))
    summing = [a.kernel.epilogue.operands for a in driver.started if getattr(a.kernel, "sums", 0)]
    assert summing == [0, 1, 3, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, grouped])
@pytest.mark.parametrize("shape", [(2, 16, 9, 11), (37, 16, 61, 67)])
def test_mixed_precision_on_a_card(norm, shape):
    check_against_float64(Wide(norm), data(*shape), "cuda")


class Branched(nn.Module):
    """Both of its branches end with a norm."""

    def __init__(self, norm, join):
        super().__init__()
        self.block, self.last, self.join = Block(2, norm), nn.Conv2d(4, 4, 1), join

    def forward(self, x):
        branch = self.block.norms[0](self.block.first(x))
        return self.last(self.join(self.block.skip(x), branch).tanh())


@pytest.mark.parametrize(
    ("norm", "join", "passes"),
    [
        (nn.BatchNorm2d, torch.add, 0),
        (grouped, torch.add, 0),
        (nn.BatchNorm2d, torch.mul, 1),
        (nn.BatchNorm2d, lambda y, branch: (y + branch).tanh() + branch, 1),
    ],
)
def test_a_branchs_norm_is_summed_where_it_is_added(norm, join, passes, monkeypatch, own_plans):
    driver = emulating(monkeypatch, "direct")
    monkeypatch.setattr(keeping, "_PASSES_BEFORE_NORM", 0)
    model = Branched(norm, join)
    model.block.second = model.block.norms[1] = model.block.first.bias = None
    model.block.skip[0].bias = None
    compare_training(*twins(model), data(3, 4, 9, 10))
    assert sum(only_sums(each.kernel) for each in driver.started) == passes


def test_a_branch_that_is_added_to_a_result_that_is_computed_again(monkeypatch, own_plans):
    def forward(self, x):
        branch = self.bn(self.conv(x))
        return F.silu(self.cheap(x) + branch)

    emulating(monkeypatch, "direct")
    model = Net(forward, cheap=nn.Conv2d(4, 4, 1, bias=False))
    compare_training(*twins(model), data(2, 4, 5, 6))


def heads(self, x):
    middle = self.bn(self.conv(x)).relu()
    return middle, self.other(self.other(middle)), self.bn2(self.conv(middle))


def test_results_that_leave_keep_their_own_nodes(device):
    outcomes = []
    for model in twins(Net(heads).to(device)):
        torch.manual_seed(1)
        middle, used, unused = model(data(2, 4, 5, 6).to(device))
        slope = torch.autograd.grad(used.square().sum(), middle, retain_graph=True)
        used.sum().backward(retain_graph=True)
        first = [None if a.grad is None else a.grad.clone() for a in model.parameters()]
        assert model.bn2.weight.grad is None
        unused.square().sum().backward()
        outcomes.append((slope, first, [each.grad for each in model.parameters()]))
    assert_same(*outcomes, bound=1e-11)


def squared(model, x):
    return model(x).square().sum()


def penalised(model, x):
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return slope.square().sum()


def checkpointed(model, x):
    return checkpoint(model, x, use_reentrant=False).square().sum()


def repacked(model, x):
    """Each saved tensor comes back reversed in its strides, and off its alignment."""

    def pack(saved):
        memory = saved.new_empty(saved.numel() + 1)[1:]
        return memory.view(saved.shape[::-1]).permute(*reversed(range(saved.ndim))).copy_(saved)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
        return squared(model, x)


def without_memory(model, x):
    y = model(x)
    return y.sgn().sum() + model(x).sum()


@pytest.mark.parametrize("loss", [penalised, checkpointed, repacked, without_memory])
def test_autograds_other_ways(device, loss):
    outcomes = []
    plain_loss = squared if loss is repacked else loss  # cuDNN refuses such tensors.
    for model, own_loss in zip(twins(Block().to(device)), (loss, plain_loss), strict=True):
        torch.manual_seed(1)
        x = data(2, 4, 5, 6).to(device).requires_grad_()
        own_loss(model, x).backward()
        outcomes.append((x.grad, [each.grad for each in model.parameters()]))
    assert_same(*outcomes, bound=1e-10)


def test_a_frozen_part_gets_no_gradients_and_a_changed_weight_is_noticed(device):
    model = MODELS["residual"]().to(device)
    model[0].requires_grad_(False), model[1].second.requires_grad_(False)
    ours, plain = twins(model)
    compare_training(ours, plain.cpu(), data(2, 4, 5, 6), device)
    y = ours(data(2, 4, 5, 6).to(device))
    with torch.no_grad():
        model[1].first.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def gradients_of_both(function, loss, device):
    outcomes = []
    for model in twins(Net(function).to(device)):
        torch.manual_seed(1)
        loss(model, data(2, 4, 5, 6).to(device).requires_grad_()).backward()
        outcomes.append([each.grad for each in model.parameters()])
    return outcomes


def test_a_maximum_with_indices_gives_a_ties_gradient_to_one_element(device):
    def function(self, x):
        y = self.conv(x)
        ties = y - y.detach()
        return ties.max(1).values.sum() + F.adaptive_max_pool2d(ties, 1).sum()

    assert_same(*gradients_of_both(function, lambda model, x: model(x), device))


def test_a_copy_of_a_relus_result_may_be_overwritten(device):
    def loss(model, x):
        return model(x).mul_(2).sum()

    assert_same(*gradients_of_both(lambda self, x: self.conv(x).relu().clone(), loss, device))


def test_a_penalty_through_a_step_without_a_slope(device):
    def function(self, x):
        return self.other(self.conv(x).sign()) * x

    assert_same(*gradients_of_both(function, penalised, device))


class Stop(torch.autograd.Function):
    forward = staticmethod(lambda _, y: y.clone())
    backward = staticmethod(lambda *_: None)


def test_no_gradient_of_the_result_means_none_of_the_parameters(device):
    def loss(model, x):
        return Stop.apply(model(x)).sum()

    def function(self, x):
        """Stored statistics keep the first layer out of the series."""
        return self.other(
            F.batch_norm(self.conv(x), self.bn.running_mean, self.bn.running_var, self.bn.weight)
        )

    assert_same(*gradients_of_both(function, loss, device))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16], ids=str)
def test_200_steps_follow_eagers_losses(dtype):
    """The curves part by rounding alone, so eager's in float64 says how far is too far."""
    widen, narrow = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 3, 3, padding=1)
    model = nn.Sequential(widen, Block(), Block(norm=grouped), narrow)
    ours, plain = (each.float().cuda() for each in twins(model))
    exact = copy.deepcopy(plain).double()
    clean = F.avg_pool2d(torch.randn(200 * 8, 3, 36, 36, device="cuda"), 5, 1) * 5
    batches = [*zip((clean + torch.randn_like(clean)).split(8), clean.split(8), strict=True)]

    def losses(model, dtype):
        optimizer, found = torch.optim.SGD(model.parameters(), 0.01, 0.9), []
        scaler = torch.amp.GradScaler(enabled=dtype is torch.float16)
        for noisy, target in batches:
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                loss = F.mse_loss(
                    model(noisy.to(next(model.parameters()).dtype)).double(), target.double()
                )
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update()
            found.append(loss.detach())
        return torch.stack(found)

    right, own, eager = losses(exact, None), losses(ours, dtype), losses(plain, dtype)
    assert own[-10:].mean() < own[0] / 3
    assert ((own - right) / right).abs().max() <= max(
        0.02, 3 * ((eager - right) / right).abs().max()
    )
