"""The way from a warm call to the driver, on a mock one whose kernels run in the emulator."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import emulator
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fake_card import DriverError, FakeDriver

import cupy_fused as cf
from cupy_fused._runtime import Given


@pytest.fixture
def driver(monkeypatch, own_plans):
    return FakeDriver(monkeypatch, emulator.card_with("direct"), emulates=True)


@pytest.fixture
def tensors_on_the_card(driver, monkeypatch):
    driver.take_tensors(monkeypatch)


def arguments():
    return [torch.randn(shape) for shape in ((2, 3, 6, 6), (4, 3, 3, 3), (4,))]


def plain(x, weight, bias):
    return F.hardswish(F.relu(F.conv2d(x.double(), weight.double(), bias.double())))


def assert_close(found, expected):
    assert (torch.as_tensor(found) - expected).norm() < 1e-5 * expected.norm()


def test_threads_make_warm_calls_on_their_own_arrays(driver):
    def call(tensors):
        return cf.conv2d_relu_hardswish(*(driver.asarray(each.numpy()) for each in tensors))

    call(arguments())
    every = [arguments() for _ in range(16)]
    with (
        mock.patch.object(Given, "array", side_effect=AssertionError),
        ThreadPoolExecutor(4) as pool,
    ):
        for tensors, result in zip(every, pool.map(call, every), strict=True):
            assert_close(result.get(), plain(*tensors))


def test_warm_calls_under_autograd(driver, tensors_on_the_card):
    def check():
        leaves, upstream = [each.requires_grad_() for each in arguments()], torch.randn(2, 4, 4, 4)
        ours, theirs = cf.conv2d_relu_hardswish(*leaves, precision="float32"), plain(*leaves)
        found, expected = ((y, *torch.autograd.grad(y, leaves, upstream)) for y in (ours, theirs))
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)

    check()
    with mock.patch.object(Given, "array", side_effect=AssertionError):
        check()
    assert {each.stream for each in driver.started} == {2**45 + 8}


def test_the_stream_is_read_at_every_call(driver):
    x = driver.asarray(np.ones((2, 8), "f4"))
    for stream in (driver.current, driver._stream(), driver.current):
        driver.current = stream
        cf.layer_norm(x, 8)
    assert [each.stream for each in driver.started] == [0, 1, 0]


def test_a_thread_without_a_context_gets_one(driver):
    x = driver.asarray(np.array([[1, 3]], "f4"))
    cf.layer_norm(x, 2)
    driver.has_context = False
    assert_close(cf.layer_norm(x, 2).get(), F.layer_norm(torch.tensor([[1.0, 3.0]]).double(), [2]))


def test_a_failed_launch_is_raised(driver):
    x = driver.asarray(np.ones((2, 8), "f4"))
    cf.layer_norm(x, 8)
    driver.status = 701
    with pytest.raises(DriverError, match="701"):
        cf.layer_norm(x, 8)


def test_overlap_on_the_card_is_checked_at_every_call(driver, tensors_on_the_card):
    memory = torch.randn(96)
    cf.layer_norm(memory[:32], 32, out=memory[64:])
    with pytest.raises(ValueError, match="out overlaps x"):
        cf.layer_norm(memory[:32], 32, out=memory[16:48])
    assert len(driver.started) == 1


def test_what_a_tensor_hides_is_noticed_by_a_warm_call(driver, tensors_on_the_card):
    x, out = torch.randn(2, 8), torch.empty(2, 8)
    expected = F.layer_norm(x.double(), [8])
    assert_close(cf.layer_norm(x, 8, out=out), expected)
    assert_close(cf.layer_norm(torch._neg_view(x), 8, out=out), -expected)
    with torch.inference_mode():
        frozen = cf.layer_norm(x, 8, out=torch.empty(2, 8))
    with pytest.raises(ValueError, match="out is written in place"):
        cf.layer_norm(x, 8, out=frozen)
    with pytest.raises(ValueError, match="while autograd is recording"):
        cf.layer_norm(x.clone().requires_grad_(), 8, out=out)
    with pytest.raises(TypeError, match="dense"):
        cf.layer_norm(x.to_sparse(), 8, out=out)
