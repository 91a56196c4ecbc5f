"""After `cf.precompile`, calls find their kernels. A mock driver lists those that are asked for."""

import copy
import logging
import random
import threading
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from fake_card import FakeDriver
from torch import nn
from twins import Net

import cupy_fused as cf
from cupy_fused._large.streaming import cuts
from cupy_fused._plan import H100
from cupy_fused._runtime import ahead, gpu, rehearsal
from cupy_fused.torch import Conv2dReLUHardswish, fuse, fusion_report
from cupy_fused.torch._graph import program


class Driver(FakeDriver):
    """Its launches do nothing."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch, H100)
        self.compiled = set()
        gpu.cupy.cuda.driver.ctxSetCurrent = lambda context: None
        monkeypatch.setattr(ahead, "cupy", gpu.cupy)
        monkeypatch.setattr(ahead, "function_of", lambda kernel, *_: self.compiled.add(kernel))
        monkeypatch.setattr("cupy_fused._runtime.launches._uploaded", self._uploaded)

    def _uploaded(self, data):
        return gpu.cupy.cuda.alloc(len(data))

    def launched(self):
        return {each.kernel for each in self.started}


@pytest.fixture
def driver(monkeypatch, own_plans):
    driver = Driver(monkeypatch)
    driver.take_tensors(monkeypatch)
    return driver


def convolution(function, n, **more):
    x = torch.ones(n, 16, 24, 24).to(memory_format=torch.channels_last)
    gate, residual = torch.ones(n, 2, 1, 1), torch.ones(n, 2, 24, 24)
    post = [cf.Mul(gate), lambda y: y.relu() + residual]
    function(cf.conv2d, x, torch.ones(2, 16, 3, 3), torch.ones(2), padding=1, post=post, **more)


def block(function, n, **more):
    arrays = *torch.ones(4, 8), torch.ones(8, 8, 3)
    function(cf.batch_norm_relu_conv1d_residual, torch.ones(n, 8, 50), *arrays, **more)


def recorded(function, n, **more):
    weight = torch.ones(32, 32, 5, requires_grad=True)
    function(cf.conv1d, torch.ones(n, 32, 300), weight, post=[cf.GroupNorm(2), "silu"], **more)


def sliced_norm(function, n, **more):
    x = torch.ones(n, 4, 2000)[:, :, 1::2]
    function(cf.layer_norm, x, 1000, out=torch.ones(4, n, 1000).transpose(0, 1), **more)


def filter_in_place(function, n, **more):
    x = torch.ones(n, 40, 60)
    function(cf.ndimage.gaussian_filter, x, (0, 2, 2), output=x, **more)


def filter_onto_a_shifted_view(function, n, **more):
    x = torch.ones(n, 41, 60)
    function(cf.ndimage.sobel, x[:, 1:], output=x[:, :-1], **more)


def resampling(function, n, **more):
    function(cf.signal.upfirdn, torch.ones(9), torch.ones(n, 300), 3, 2, **more)


def called(function, *args, **kwargs):
    return function(*args, **kwargs)


@pytest.mark.parametrize(
    "call",
    [
        convolution,
        block,
        recorded,
        sliced_norm,
        filter_in_place,
        filter_onto_a_shifted_view,
        resampling,
    ],
)
def test_exactly_the_kernels_of_each_batch_are_compiled(driver, call):
    sizes = [1, 2, 5, 150]
    call(cf.precompile, 2, batch_sizes=sizes)
    assert not driver.started
    for size in sizes:
        call(called, size)
    assert driver.compiled == driver.launched()


def test_a_call_that_has_run_is_not_run_again_and_writes_nothing(driver):
    x, out, statistics = torch.ones(2, 4, 9), torch.ones(2, 4, 9), torch.ones(2, 4)
    call = partial(cf.batch_norm, x, *statistics, training=True, out=out)
    call()
    before = len(driver.started), out._version, statistics._version
    cf.precompile(call.func, *call.args, **call.keywords)
    assert (len(driver.started), out._version, statistics._version) == before
    assert driver.compiled == driver.launched()


def test_the_pieces_of_a_large_host_array_are_covered(driver, monkeypatch):
    monkeypatch.setattr(cuts, "PIECE_BYTES", 1 << 14)
    monkeypatch.setattr(cuts, "LARGEST_PIECE_BYTES", 1 << 14)
    x, mean, variance = np.ones((5, 4, 40, 30), "float32"), *np.full((2, 4), 3, "float32")
    w = np.ones((4, 4, 3, 3), "float32")
    settings = {"padding": 1, "post": cf.BatchNorm(mean, variance, training=True)}
    cf.precompile(cf.conv2d, x[:2], w, batch_sizes=[5], **settings)
    assert not driver.log and not driver.started and (mean == 3).all()
    with np.errstate(all="ignore"):
        cf.conv2d(x, w, **settings)
    assert len(driver.started) > 10 and driver.compiled == driver.launched()


def test_other_threads_compute_meanwhile(monkeypatch):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    x = np.array([-1.0, 2.0])
    with rehearsal.rehearsing(rehearsal.Rehearsal()):
        thread = threading.Thread(target=lambda: cf.apply(x, "relu", out=x))
        thread.start()
        thread.join()
    assert x.tolist() == [0, 2]


def whole(self, x, scale):
    self.last = x
    return self.own(self.norm(self.conv(x)).relu() * scale)


def broken(self, x, scale):
    y = self.norm(self.conv(x)).relu()
    torch._dynamo.graph_break()
    self.last = self.noise.uniform_()
    self.norm.running_mean.add_(1)
    return self.own(y.mul_(scale))


@pytest.mark.parametrize(("forward", "training"), [(whole, True), (broken, False)])
def test_a_fused_model_keeps_its_state_and_finds_its_kernels(
    driver, monkeypatch, forward, training
):
    layers = {"conv": nn.Conv2d(3, 8, 3), "norm": nn.BatchNorm2d(8)}
    model = fuse(Net(forward, own=Conv2dReLUHardswish(8, 4, 1), **layers).train(training))
    model.last, model.noise, sizes = None, torch.zeros(1), [2, 70]
    state, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = fusion_report(model)
    with torch.set_grad_enabled(training):
        x, scale = torch.ones(2, 3, 20, 20), torch.ones(2, 1, 1, 1)
        cf.precompile(model, x, scale=scale, batch_sizes=sizes)
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert torch.equal(torch.get_rng_state(), seed) and fusion_report(model) == report
        assert not driver.started and model.last is None and not model.noise

        if forward is whole:
            monkeypatch.setattr(program, "find_regions", None)  # Its graphs are kept as well.
        for size in sizes:
            model(torch.ones(size, 3, 20, 20), scale=torch.ones(size, 1, 1, 1))
    assert driver.started and driver.launched() <= driver.compiled
    assert fusion_report(model).startswith("convolutions: 2 fused, 0 left")


def test_python_that_sets_parameters_or_draws_numbers_leaves_no_trace(monkeypatch):
    @torch.compiler.disable
    def calibrate(layer, x):
        layer.bias.data.fill_(x.std() + random.random() + np.random.rand())

    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    model = fuse(Net(lambda self, x: calibrate(self.own, x) or self.own(x), own=nn.Conv1d(3, 3, 1)))
    bias, states = model.own.bias.clone(), (random.getstate(), np.random.get_state())
    cf.precompile(model, torch.ones(2, 3, 4))
    assert torch.equal(model.own.bias, bias)
    np.testing.assert_equal((random.getstate(), np.random.get_state()), states)


def test_a_result_that_is_not_computed_gives_no_warning(monkeypatch):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    blank = rehearsal.Rehearsal(blank=lambda result: result.fill(np.nan))
    with rehearsal.rehearsing(blank), warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        cf.signal.convolve(np.ones(9), np.ones(3), method="fft")
    assert blank.calls and not heard


X = np.ones((2, 3, 8), "float32")


@pytest.mark.parametrize(
    ("arguments", "sizes", "error", "message"),
    [
        ((np.sin, X), None, TypeError, "an operator or a filter .* got sin"),
        ((nn.ReLU(), torch.ones(2)), None, TypeError, "ReLU that is not fused"),
        ((cf.apply, X, "relu"), 8, TypeError, "batch_sizes must hold integers"),
        ((cf.apply, X, "relu"), [1.5], TypeError, "batch_sizes must hold integers"),
        ((cf.apply, X, "relu"), range(4), ValueError, "positive"),
        ((cf.apply, X, "relu"), [], ValueError, "one or more"),
        ((cf.apply, np.ones(()), "relu"), [2], ValueError, "no axes"),
        ((cf.conv1d, X[0], X), [4], ValueError, "with a batch of 4 along the first axis"),
        ((cf.conv1d, X, X[:, :2]), None, ValueError, "channels"),
    ],
)
def test_what_is_refused(monkeypatch, arguments, sizes, error, message):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    with pytest.raises(error, match=message):
        cf.precompile(*arguments, batch_sizes=sizes)
    assert not rehearsal.rehearsals


def test_a_model_that_is_left_to_pytorch_is_logged_once(monkeypatch, caplog):
    monkeypatch.delenv("CUPY_FUSED_DEVICE", raising=False)
    caplog.set_level(logging.INFO, "cupy_fused")
    model = fuse(nn.Conv1d(3, 3, 1))
    cf.precompile(model, torch.ones(2, 3, 4), batch_sizes=[1, 2])
    for _ in range(2):
        model(torch.ones(2, 3, 4))
    assert caplog.messages == ["left Conv1d to PyTorch: it is on the CPU, where PyTorch is faster"]
