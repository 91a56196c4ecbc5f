"""What a series takes in beside regions: `cat`, slices, channel shuffles and running statistics."""

import pytest
import torch
import torch.nn.functional as F
from oracle import BOUNDS
from series_drivers import GraphDriver, NumPyDriver
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.utils._pytree import tree_leaves
from twins import Net, assert_same, data, twins

from cupy_fused.torch import backend
from cupy_fused.torch._graph import budget, launcher, private, warming

LAYOUTS = torch.contiguous_format, torch.channels_last


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def driver(monkeypatch, own_plans):
    return NumPyDriver(monkeypatch)


def net(function):
    """`narrow[n]` makes four channels of n."""
    layers = {str(n): nn.Conv2d(n, 4, 3, padding=1) for n in (2, 4, 7, 8, 12)}
    return Net(function, narrow=nn.ModuleDict(layers), three=nn.Conv2d(4, 3, 1)).eval()


def narrowed(self, x):
    return self.narrow[str(x.shape[1])](x)


def fire(self, x):
    y = self.other(x).relu()
    return narrowed(self, torch.cat([self.other(y).relu_(), self.conv(y).relu_()], 1))


def returned(self, x):
    return torch.concatenate((self.conv(x), self.other(x)), axis=1)


def other_axes(self, x):
    return [torch.cat([self.conv(x), self.other(x).neg()], dim=axis) for axis in (0, 2, -1)]


def skip(self, x):
    y = self.conv(x)
    up = F.interpolate(self.other(F.conv2d(y, self.conv.weight, None, 2, 1)), scale_factor=2)
    return narrowed(self, torch.cat([y, up], 1))


def dense(self, x):
    features = [self.conv(x)]
    for _ in range(3):
        features.append(narrowed(self, torch.cat(features, 1).relu()))
    return torch.cat(features, 1)


def grown_in_front(self, x):
    y = self.conv(x)
    for _ in range(2):
        y = torch.cat([narrowed(self, y), y], 1)
    return y


def with_the_input(self, x):
    return narrowed(self, torch.cat([x, self.conv(x)], 1))


def twice(self, x):
    y = self.conv(x)
    return torch.cat([y, y], 1), torch.cat([self.other(y), y], 1)


def piece_returned(self, x):
    y = self.conv(x)
    return y, torch.cat([y, self.other(x)], 1)


def both_cats_returned(self, x):
    pieces = [self.conv(x), self.other(x), self.conv(x).neg()]
    return torch.cat(pieces[:2], 1), torch.cat(pieces, 1)


def cat_overwritten(self, x):
    pieces = [self.conv(x), self.other(x), self.conv(x).neg()]
    first = torch.cat(pieces[:2], 1)
    first[:, ::2].zero_()
    return first, torch.cat(pieces, 1)


def piece_overwritten(self, x):
    pieces = [self.conv(x), self.other(x), self.conv(x).neg()]
    first = torch.cat(pieces[:2], 1)
    pieces[0][:, ::2].zero_()
    return narrowed(self, first), torch.cat(pieces, 1)


def shuffled(x, groups):
    y = x.view(x.shape[0], groups, -1, *x.shape[2:]).transpose(1, 2)
    return y.contiguous().view(x.shape)


def shuffle_units(self, x):
    y = self.conv(x)
    for _ in range(2):
        kept, other = y.chunk(2, 1)
        y = shuffled(torch.cat((kept, F.conv2d(other, self.conv.weight[:2, 2:], padding=1)), 1), 2)
    return y


def shuffle_alone(self, x):
    return shuffled(torch.cat([self.conv(x), self.other(x), self.conv(x).neg()], 1), 2)


def sliced(self, x):
    y = self.conv(x)
    return narrowed(self, y[:, 1:3]) + self.other(y), self.other(y.narrow(2, 1, 2))


def slice_returned(self, x):
    y = self.conv(x)
    one, other = y.split(2, 1)
    return y, one, narrowed(self, other)


def pooled(self, x):
    return F.max_pool2d(returned(self, x), 2)


def snakes(self, x):
    for layer in (self.conv, self.other, self.conv):
        shape, alpha = x.shape, layer.bias[:, None, None]
        x = x.reshape(shape[0], shape[1], shape[2], -1)
        x = layer((x + (alpha + 1e-9).reciprocal() * (alpha * x).sin().pow(2)).reshape(shape))
    return x


def other_types(self, x):
    return torch.cat([self.conv(x), x.float()], 1), torch.cat([self.conv(x), x[:, :0]], 1)


# Beside each, for each series, the number of its regions and of its copies.
CASES = {
    fire: [(4, 0)],
    returned: [(2, 0)],
    other_axes: [(6, 0)],
    skip: [(4, 0)],
    dense: [(4, 0)],
    grown_in_front: [(3, 0)],
    with_the_input: [(2, 1)],
    twice: [(2, 2)],
    piece_returned: [(2, 1)],
    both_cats_returned: [(3, 1)],
    cat_overwritten: [(3, 2), (0, 3)],
    piece_overwritten: [(3, 2), (1, 3)],
    shuffle_units: [(3, 2)],
    shuffle_alone: [(3, 2)],
    sliced: [(4, 0)],
    slice_returned: [(1, 0), (1, 0)],
    pooled: [(3, 0)],
    snakes: [(3, 0)],
    other_types: [(1, 0), (1, 0)],
}


def described(results):
    """With their strides, and which of them share memory."""
    tensors = tree_leaves(results)
    storages = [each.untyped_storage() for each in tensors]
    return results, [each.stride() for each in tensors], list(map(storages.index, storages))


def routed(model, route, monkeypatch):
    ours, plain = twins(model)
    if route == "backend":
        torch.compiler.reset()
        monkeypatch.setattr(private, "inductor", lambda graph, inputs, *_: aot_eager(graph, inputs))
        ours = torch.compile(model, backend=backend)
    return ours, plain


@pytest.mark.parametrize("layout", LAYOUTS, ids=["first", "last"])
@pytest.mark.parametrize("function", CASES)
def test_pieces_are_made_in_their_slices(driver, function, layout):
    ours, plain = twins(net(function))
    x = data(2, 4, 4, 6).contiguous(memory_format=layout)
    assert_same(described(ours(x)), described(plain(x)))
    assert driver.counts == CASES[function]


@pytest.mark.parametrize("route", ["fuse", "backend"])
@pytest.mark.parametrize("function", [dense, shuffle_units, other_axes, pooled, snakes])
def test_sizes_that_vary(driver, function, route, monkeypatch):
    ours, plain = routed(net(function), route, monkeypatch)
    for shape in ((2, 4, 4, 6), (3, 4, 5, 7), (4, 4, 3, 5)):
        x = data(*shape)
        assert_same(described(ours(x)), described(plain(x)))
    assert driver.counts == 3 * CASES[function]


@pytest.mark.parametrize("function", [dense, shuffle_units])
def test_a_series_that_cannot_be_queued_runs_call_by_call(driver, function, monkeypatch):
    monkeypatch.setattr(launcher, "_prepare_series", lambda *_: None)
    ours, plain = twins(net(function))
    x = data(2, 4, 4, 6)
    assert_same(described(ours(x)), described(plain(x)))
    assert not driver.series


def test_an_inner_cat_has_the_layout_of_its_pieces(driver):
    twins(net(fire))[0](data(2, 4, 4, 6))
    (calls,) = driver.series
    assert [call.layouts[-1].strides for call in calls[1:3]] == [(192, 1, 48, 8)] * 2


def test_a_piece_with_readers_is_not_moved_off_its_chunks(driver):
    def function(self, x):
        y = self.conv(x)
        return narrowed(self, torch.cat([self.three(y), y], 1))

    ours, plain = twins(net(function))
    for layout in LAYOUTS:
        x = data(2, 4, 4, 6).contiguous(memory_format=layout)
        assert_same(described(ours(x)), described(plain(x)))
    assert driver.counts == [(3, 0), (3, 1)]


def test_a_cat_is_not_held_early_if_that_takes_more_memory(driver, monkeypatch):
    def function(self, x):
        y = self.conv(x)
        z = self.other(self.back(self.wide(y)))
        return torch.cat([y, z], 1)

    monkeypatch.setattr(budget, "_SPARE_BYTES", 0)
    ours, plain = twins(Net(function, wide=nn.Conv2d(4, 64, 1), back=nn.Conv2d(64, 4, 1)))
    x = data(2, 4, 8, 8)
    assert_same(ours(x), plain(x))
    assert sum(copies for _, copies in driver.counts) > 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_is_compiled_ahead_is_what_runs(driver, mode, monkeypatch):
    guessed = []
    monkeypatch.setattr(
        warming.Warmer, "warm", lambda own, given, _: guessed.extend(own._calls(own._sizes(given)))
    )

    def function(self, x):
        y = dense(self, x)[:, 4:8].sort(1).values
        return returned(self, y), self.bn(fire(self, y))

    ours, _ = twins(net(function).train())
    with mode():
        ours(data(2, 4, 4, 6))
        assert ours(data(0, 4, 4, 6))[0].shape == (0, 8, 4, 6)
    ran = [each for calls in driver.series for each in calls]
    assert len(driver.series) > 1
    assert [(a.problem, a.layouts) for a in guessed] == [(a.problem, a.layouts) for a in ran]


def normalized(self, x):
    y = self.bn(self.conv(x)).relu()
    return self.last(torch.cat([y, self.bn2(self.other(y))], 1))


def test_running_statistics_are_updated_within_a_series(driver):
    ours, plain = twins(Net(normalized, last=nn.BatchNorm2d(8)))
    for _ in range(2):
        x, version = data(2, 4, 4, 6), ours.bn.running_var._version
        assert_same((ours(x), ours.state_dict()), (plain(x), plain.state_dict()))
        assert ours.bn.running_var._version > version
    assert driver.counts == 2 * [(3, 0)]


def test_statistics_are_read_and_counted_in_their_order(driver):
    def function(self, x):
        y = self.bn(self.conv(x))
        mean, count = self.bn.running_mean * 2, self.bn2.num_batches_tracked + 0
        return self.bn(self.bn2(self.other(y))), mean, count

    ours, plain = twins(Net(function))
    x = data(2, 4, 4, 6)
    assert_same((ours(x), ours.state_dict()), (plain(x), plain.state_dict()))


def test_random_numbers_are_drawn_ahead_of_the_series_in_their_order(driver):
    def function(self, x):
        for layer in (self.conv, self.other, self.conv):
            x = layer(x) * torch.empty(2, 4, 1, 1, dtype=x.dtype).bernoulli_(0.7).div_(0.7)
        return x, torch.rand(3)

    models = twins(Net(function))
    x = data(2, 4, 4, 6)
    assert_same(*((torch.manual_seed(1), each(x))[1] for each in models))
    assert len(driver.series) == 1


def test_a_write_does_not_pass_a_region_that_reads_it(driver):
    def function(self, x):
        y = self.conv(x)
        self.conv.bias.neg_()
        return self.conv(y)

    ours, plain = twins(Net(function))
    x = data(2, 4, 4, 6)
    assert_same(ours(x), plain(x))
    assert len(driver.series) == 2


def everything(self, x):
    y = shuffle_units(self, dense(self, x)[:, 12:])
    return self.bn2(narrowed(self, torch.cat([x, self.bn(self.other(y))], 1)))


@pytest.mark.parametrize("core", ["direct", "wgmma"])
def test_kernels_read_and_write_slices(core, monkeypatch, own_plans):
    driver = GraphDriver(monkeypatch, core)
    ours, plain = twins(net(everything).train())
    x = data(2, 4, 4, 6)
    driver.given = (given := x.float()), *ours.float().state_dict().values()
    for _ in range(3):
        driver.taken = 0
        results = [(each(a), each.state_dict()) for each, a in ((ours, given), (plain, x))]
        torch.testing.assert_close(*results, rtol=0, atol=5 * BOUNDS["tf32"], check_dtype=False)
    assert driver.launched == 1


@pytest.mark.parametrize("replays", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS, ids=["first", "last"])
def test_on_a_card(gpu_path, layout, replays, monkeypatch):
    def function(self, x):
        return everything(self, x), other_axes(self, x), twice(self, x), shuffle_alone(self, x)

    prepared, prepare = [], launcher._prepare_series
    monkeypatch.setattr(launcher, "_prepare_series", lambda *a: prepared.append(a) or prepare(*a))
    ours, plain = (each.cuda() for each in twins(net(function).train(), replay=replays))
    for _ in range(5):
        x = data(2, 4, 4, 6).cuda().contiguous(memory_format=layout)
        assert_same(*((described(each(x)), each.state_dict()) for each in (ours, plain)))
    assert len(prepared) == 1


def test_the_backend_on_a_card(gpu_path):
    def function(self, x):
        return everything(self, x), pooled(self, x).sort().values

    torch.compiler.reset()
    _, plain = twins(model := net(function))
    ours, x = torch.compile(model.cuda(), backend=backend), data(2, 4, 4, 6).cuda()
    assert_same(described(ours(x)), described(plain.cuda()(x)))
