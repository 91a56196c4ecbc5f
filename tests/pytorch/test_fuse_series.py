"""The way from a fused model to the driver, on a mock one whose kernels run in the emulator."""

from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from oracle import BOUNDS
from series_drivers import GraphDriver, NumPyDriver
from torch import nn
from torch.utils.flop_counter import flop_registry
from twins import Net, assert_same, data, twins

from cupy_fused._runtime import series
from cupy_fused.torch import backend
from cupy_fused.torch._graph import budget, launcher, operators, private, rewriting


@pytest.fixture
def driver(monkeypatch, own_plans):
    return GraphDriver(monkeypatch)


def layered(self, x):
    first = self.layers[0](x)
    second = self.layers[2](self.layers[1](first))
    y = self.layers[4](self.layers[3](second))
    return y, second, F.adaptive_avg_pool2d(self.layers[5](first), 1)


@pytest.mark.parametrize("route", ["fuse", "backend"])
def test_a_series_at_the_same_addresses_becomes_one_graph(driver, route, monkeypatch):
    model = Net(layered, layers=nn.Sequential(*(nn.Conv2d(4, 4, 3, padding=1) for _ in range(6))))
    ours, plain = twins(model)
    if route == "backend":
        torch.compiler.reset()
        graphs = []
        monkeypatch.setattr(private, "inductor", lambda a, *_: graphs.append(a) or a.forward)
        ours = torch.compile(model, backend=backend)
    x = data(2, 4, 5, 6)
    driver.given = x, *model.parameters()
    for call in range(5):
        driver.taken = 100 * (call == 3)
        with torch.no_grad():
            for each in (model, plain):
                each.layers[1].weight.neg_()
            results, expected = ours(x.normal_()), plain(x)
        assert_same(results, expected)
        assert [each.stride() for each in results] == [each.stride() for each in expected]
    assert (len(driver.started), len(driver.graphs), driver.launched) == (3 * 7, 1, 2)
    if route == "backend":
        (node,) = graphs[0].graph.find_nodes(op="call_function", target=operators.launch)
        inputs = [torch.empty(each.meta["example_value"].shape) for each in node.args[1]]
        assert flop_registry[node.target.overloadpacket](node.args[0], inputs) == 6 * 2 * 240 * 36
    layouts = {each.kernel.output for each in driver.started[:6]}
    assert len(layouts) == 2


def test_a_series_takes_no_more_memory_than_its_regions_one_by_one(driver, monkeypatch):
    monkeypatch.setattr(budget, "_SPARE_BYTES", 0)
    lengths, arrange = [], launcher.arrange
    monkeypatch.setattr(
        launcher, "arrange", lambda a, b: lengths.append(len(a.forms)) or arrange(a, b)
    )
    monkeypatch.setattr(driver, "_emulates", False)
    layers = (nn.Conv2d(4, 4, 3, stride, 1) for stride in (1, 1, 1, 2, 1, 1, 1))
    with torch.no_grad():
        twins(nn.Sequential(*layers))[0](data(2, 4, 8, 8))
    assert lengths == [2, 1, 4]


@given(st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 9), st.integers(0, 3)), min_size=1))
def test_values_that_live_at_once_lie_apart(triples):
    stays = [series._Stay(size, first, first + length) for size, first, length in triples]
    offsets, total = series._packed(stays)
    for (one, start), (other, other_start) in combinations(zip(stays, offsets, strict=True), 2):
        if one.first <= other.last and other.first <= one.last and one.size and other.size:
            assert start + one.size <= other_start or other_start + other.size <= start
    assert all(a % 512 == 0 and a + b.size <= total for a, b in zip(offsets, stays, strict=True))


def excited(self, x):
    y = F.silu(self.norm(self.first(x)))
    return self.mix(y * self.gate(y.mean((2, 3), keepdim=True) * 0.5).sigmoid())


@pytest.mark.parametrize(
    ("core", "groups", "precision"), [("sliding", 32, "float32"), ("wgmma", 1, "tf32")]
)
def test_squeeze_and_excitation_takes_its_mean_from_the_convolution(
    monkeypatch, own_plans, core, groups, precision
):
    driver = GraphDriver(monkeypatch, core)
    layers = {"first": nn.Conv2d(32, 32, 3, padding=1, groups=groups), "norm": nn.BatchNorm2d(32)}
    model = Net(excited, **layers, gate=nn.Conv2d(32, 32, 1), mix=nn.Conv2d(32, 4, 1))
    ours, plain = twins(model.eval())
    x = data(2, 32, 19, 21).float().contiguous(memory_format=torch.channels_last)
    model.float()
    driver.given = x, *model.parameters(), *model.buffers()
    with torch.no_grad():
        assert_same(ours(x).double(), plain(x.double()), BOUNDS[precision])
    first, rest, *_ = (each.kernel for each in driver.started if each.kernel.name != "conv_pack")
    assert rest.name == "shapes_lines"
    assert (first.shrink.scope.name, first.shrink.keeps) == ("all positions", True)


def skipping(self, x):
    skip = F.instance_norm(self.conv(x)).relu()
    inner = F.instance_norm(self.other(skip))
    return self.mix(torch.cat([skip, inner], 1)), F.instance_norm(self.other(self.conv(x))) + x


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_norms_that_change_the_layout_leave_hidden_values_ours(device, monkeypatch, own_plans):
    if device == "cpu":
        NumPyDriver(monkeypatch)
    chosen, choose = {}, rewriting.choose_layouts
    monkeypatch.setattr(rewriting, "choose_layouts", lambda *a: chosen.update(choose(*a)) or chosen)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, x = Net(skipping, mix=nn.Conv2d(8, 4, 3)), data(2, 4, 5, 6)
    ours, plain = twins(model)
    place = {"device": device, "dtype": torch.float32, "memory_format": torch.channels_last}
    model.to(**place)
    with torch.no_grad():
        results, eager = ours(x.to(**place)), model(x.to(**place))
        assert_same(tuple(each.double() for each in results), plain(x), BOUNDS["float32"])
    assert [each.stride() for each in results] == [each.stride() for each in eager]
    assert "last" in chosen.values()
    if device == "cpu":
        assert [*chosen.values()] == ["last"] * 4
