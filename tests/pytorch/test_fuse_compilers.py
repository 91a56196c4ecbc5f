"""The backend, and fused models under compilers, tracers and DDP."""

import copy
from importlib.metadata import entry_points

import pytest
import torch
import torch.distributed
from oracle import BOUNDS
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode
from twins import (
    BLOCK,
    IMAGES,
    Net,
    Residual,
    assert_same,
    compare,
    compare_training,
    data,
    jit,
    randomized,
    totals,
    twins,
)

import cupy_fused as cf
from cupy_fused.torch import backend, fusion_report

pytestmark = pytest.mark.usefixtures("numpy_unless_asked")

SCALE = 1


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def gated(self, x):
    return self.bn(self.conv(self.other(x.mean((2, 3), True)).sigmoid() * x))


def test_the_backend_has_an_entry_point():
    found = entry_points(group="torch_dynamo_backends", name="cupy_fused")
    if not found:
        pytest.skip("the package is not installed")
    assert {each.load() for each in found} == {backend}


def test_the_backend(public_path):
    """Nothing is left for Inductor to compile, which on the CPU would take a C++ compiler."""
    plain = randomized(nn.Sequential(Residual(), nn.GroupNorm(2, 4), nn.SiLU()).eval())
    models = [copy.deepcopy(plain).to(public_path.device) for _ in range(2)]
    for model in models:
        compiled = torch.compile(model, backend=backend, options={"fx_graph_cache": False})
        assert "call the model" in fusion_report(compiled)
        x = data(*IMAGES)
        with torch.no_grad():
            assert_same(compiled(x.to(public_path.device)), plain(x))
        assert totals(compiled) == totals(model) == (1, 0, 2, 0)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_training_through_the_backend(gpu_path, mode):
    plain = randomized(nn.Sequential(Residual(), Net(gated), nn.MaxPool2d(2), Residual()))
    model = copy.deepcopy(plain).cuda()
    compiled = torch.compile(model, backend=backend, mode=mode)
    for size in (6, 6, 6, 6, 8, 10):
        compare_training(model, plain, data(2, 4, 5, size), "cuda", compiled)
    assert totals(compiled) == (4, 0, 3, 0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_under_an_outer_compile(dynamic):
    ours, plain = twins(nn.Sequential(Residual(), Net(gated), nn.GroupNorm(2, 4), nn.LeakyReLU()))
    targets = []

    def compiler(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes if "call" in node.op)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(ours, fullgraph=True, dynamic=dynamic, backend=compiler)
    for training, size in ((True, 6), (False, 7)):
        ours.train(training), plain.train(training)
        compare_training(ours, plain, data(2, 4, 5, size), call=compiled)
    assert "cupy_fused.forward.default" in targets
    assert not [name for name in targets if "conv" in name or "norm" in name or "sigmoid" in name]


def test_a_global_under_an_outer_compile(monkeypatch, calls):
    ours, plain = twins(Net(lambda self, x: self.conv(x) * SCALE))
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    for scale in (1, 2):
        monkeypatch.setitem(globals(), "SCALE", scale)
        x = data(*IMAGES)
        assert_same(compiled(x), plain(x))
    assert [call[:4] for call in calls] == ["conv"] * 2


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, tmp_path):
    ours, plain = twins(Residual().eval())
    sizes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(ours, (data(*IMAGES),), dynamic_shapes=sizes, strict=strict)
    assert str(program.graph).count("cupy_fused.forward") == strict
    torch.export.save(program, tmp_path / "model.pt2")
    x = data(3, *IMAGES[1:])
    assert_same(torch.export.load(tmp_path / "model.pt2").module()(x), plain(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tracer", ["make_fx", "jit.trace"])
def test_tracers(tracer):
    ours, plain = twins(Residual().eval())
    x, other = data(*IMAGES), data(*IMAGES)
    compare(ours, plain, x)
    with torch.no_grad():
        traced = make_fx(ours)(x) if tracer == "make_fx" else jit("trace")(ours, x)
        assert_same(traced(other), plain(other))
    assert "cupy_fused::" not in str(getattr(traced, "inlined_graph", ""))


def test_torch_func():
    x, outcomes = data(3, *IMAGES), []
    for model in twins(nn.Sequential(Residual(), nn.GroupNorm(2, 4)).eval()):
        slope = torch.func.grad(lambda each, model=model: model(each).sin().sum())
        outcomes.append((torch.vmap(slope)(x), torch.func.jvp(model, (x[0],), (x[1],))))
    assert_same(*outcomes, bound=2 * BOUNDS["float64"])


def test_flops_are_counted_and_the_next_call_is_fused_again(calls):
    def counted(function):
        with FlopCounterMode(display=False) as counter:
            function(data(*IMAGES)).sum().backward()
        return counter.get_total_flops()

    ours, plain = twins(nn.Sequential(Residual(), nn.ConvTranspose2d(4, 6, 3, 2)).eval())
    assert counted(ours) == counted(plain) > 0
    layer = plain[0].conv
    assert counted(lambda x: cf.conv2d(x, layer.weight, padding=1, pre=cf.Add(x))) == counted(layer)
    calls.clear()
    compare(ours, plain, data(*IMAGES))
    assert calls == [BLOCK, "conv"]


def test_distributed_data_parallel(tmp_path, calls):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        ours, plain = twins(nn.Sequential(Residual(), Residual()))
        wrapped = nn.parallel.DistributedDataParallel(ours, bucket_cap_mb=0.001)
        for _ in range(2):
            compare_training(ours, plain, data(*IMAGES), call=wrapped)
    finally:
        torch.distributed.destroy_process_group()
    assert calls == [BLOCK] * 4
