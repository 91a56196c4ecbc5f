"""What a `cf.Kernel` hands the driver, on a mock whose memory is the host's."""

import ctypes
import struct
from math import prod
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fake_card import DeviceArray, DriverError, FakeDriver
from hypothesis import given
from hypothesis import strategies as st

import cupy_fused as cf
from cupy_fused import _kernel
from cupy_fused._kernel import program, staging
from cupy_fused._kernel.geometry import Request
from cupy_fused._plan import H100
from cupy_fused._runtime import gpu

FUNCTION = SimpleNamespace(
    kernel=SimpleNamespace(ptr=1), max_threads_per_block=512, max_dynamic_shared_size_bytes=1000
)
ADD = "__global__ void add(const float* x, float* y, int n, float by) {}"


def add(arguments):
    x, y, n, by = struct.unpack("PPif", arguments)
    x, y = (np.ctypeslib.as_array((ctypes.c_float * n).from_address(a)) for a in (x, y))
    y += by * x + np.arange(n)


class Driver(FakeDriver):
    """`plays` stands for the user's kernel. Ours run in the emulator."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch, H100, emulates=True)
        self.launched, self.plays = [], add
        self.current.synchronize = lambda: self.log.append(("wait", 0))
        monkeypatch.setattr(DeviceArray, "_c_contiguous", True, raising=False)
        monkeypatch.setattr(program.Program, "function", lambda *_: FUNCTION)
        monkeypatch.setattr(_kernel, "cupy", gpu.cupy)
        monkeypatch.setattr(_kernel, "require_gpu", lambda: None)
        monkeypatch.setattr(staging, "stream_of", lambda device, handle: self.current)

    def _copy(self, target, source, size, kind, stream):
        ctypes.memmove(target, source, size)
        self.log.append((kind, size))

    def _ranges(self):
        return (ctypes.c_void_p * 3)(1, 2**62)

    def _start(self, configs, function, parameters, extra):
        if function != FUNCTION.kernel.ptr or self.status:
            return super()._start(configs, function, parameters, extra)
        arguments = b""
        if extra:
            first, data, second, size, end = (ctypes.c_size_t * 5).from_address(extra)
            assert (first, second, end) == (1, 2, 0) and not parameters
            arguments = ctypes.string_at(data, ctypes.c_size_t.from_address(size).value)
        config = configs[0]
        how = (*config.grid,), (*config.block,), config.shared_bytes, config.stream or 0
        self.launched.append((*how, arguments))
        self.plays(arguments)
        return 0


@pytest.fixture
def driver(monkeypatch):
    yield Driver(monkeypatch)
    staging.copier_of.cache_clear()


@pytest.fixture
def kernel():
    return cf.Kernel(ADD, "add")


def expected(x, y, by):
    return np.asarray(y) + by * np.asarray(x) + np.arange(prod(y.shape)).reshape(y.shape)


def test_a_warm_call_passes_new_addresses_and_numbers_and_does_not_wait(kernel, driver):
    for by in (5.0, 5, np.float64(2), 3.0, -1.5):
        x, y = driver.asarray(np.float32([1, -2, 3])), driver.asarray(np.zeros(3, "float32"))
        kernel(x, y, 3, by, threads=300, shared_bytes=16)
        np.testing.assert_array_equal(y.get(), expected(x.get(), np.zeros(3), by))
    assert {each[:3] for each in driver.launched} == {((2, 1, 1), (256, 1, 1), 16)}
    assert not driver.log

    for n, by, message in ((2**31, 1.0, "n .int. cannot"), (3, 1e39, "by .float. cannot")):
        with pytest.raises(ValueError, match=message):
            kernel(x, y, n, by, threads=300, shared_bytes=16)
    with pytest.raises(TypeError, match="got float64"):
        kernel(driver.asarray(np.ones(3)), y, 3, 1.0, threads=300, shared_bytes=16)
    kernel(x, y, 3, 1.0, threads=(4, 0))
    assert len(driver.launched) == 5

    driver.status = 701
    with pytest.raises(DriverError):
        kernel(x, y, 3, 1.0, threads=300, shared_bytes=16)


def test_host_arrays_go_in_logical_order_and_come_back(kernel, driver):
    whole = np.random.default_rng(0).integers(-9, 9, (2, 6, 8)).astype(">f4")
    x, y, before = whole[0, ::-2, :4].T, whole[1, :4, ::3], whole.copy()
    before[1, :4, ::3] = expected(x, y, 2)
    kernel(x, y, 12, 2, threads=12)
    np.testing.assert_array_equal(whole, before)
    assert (driver.total("up"), driver.total("down")) == (96, 48)

    scalar = np.zeros((), "float32")
    kernel(np.broadcast_to(np.float32(3), ()), scalar, 1, 2, threads=1)
    assert scalar == 6
    kernel(x[:0], y[:, :0], 0, 2, threads=1)


def test_tensors_keep_their_stream_and_views_are_copied(kernel, driver, monkeypatch):
    driver.take_tensors(monkeypatch)
    whole = torch.randint(-9, 9, (2, 6, 8)).float()
    for x, y in [(whole[0, :3, :4].T, whole[1, :4, ::3]), (whole[0], whole[1])] * 2:
        wanted, version = expected(x, y, 2), y._version
        kernel(x, y, y.numel(), 2, threads=1)
        np.testing.assert_array_equal(y, wanted)
        assert y._version > version
    assert [each.stream for each in driver.started] == [2**45 + 8] * 6
    assert {each[3] for each in driver.launched} == {2**45 + 8} and not driver.log

    learned = torch.ones(6, 8, requires_grad=True)
    with torch.no_grad():
        kernel(learned, whole[1], 48, 2, threads=1)
    with pytest.raises(TypeError, match="requires gradients"):
        kernel(learned, whole[1], 48, 2, threads=1)


def test_arrays_of_two_libraries_are_waited_for(kernel, driver, monkeypatch):
    driver.take_tensors(monkeypatch)
    for _ in range(2):
        kernel(driver.asarray(np.ones(3, "float32")), torch.zeros(3), 3, 1, threads=3)
    assert len(driver.log) == 4


def test_equal_views_share_a_copy_and_others_may_not_overlap(driver):
    both = cf.Kernel("__global__ void both(float* a, float* b) {}", "both")
    driver.plays, x = len, np.zeros(8, "float32")
    both(x[::2], x[::2], threads=1)
    first, second = struct.unpack("PP", driver.launched[0][-1])
    assert first == second
    both(x[::2], x[1::2], threads=1)
    with pytest.raises(ValueError, match=r"a .* and b .* share memory"):
        both(x[:4], x[3:], threads=1)


def test_values_lie_as_the_compiler_lays_them_out(driver):
    source = """#include "common/element.cuh"
    __global__ void f(bool a, Half b, float4 c, char d, Bfloat e, Complex<double> f, uchar3 g,
                      unsigned long long h, double i) {}"""
    kernel, driver.plays = cf.Kernel(source, "f"), len
    given = True, 1.5, (1, 2, 3, 4), -3.0, 3.14159, 1 - 2j, [1, 2, 255], 2**64 - 1, 0.1
    rounded = torch.tensor(3.14159).bfloat16().view(torch.int16).item()
    lanes = True, 1.5, 1, 2, 3, 4, -3, rounded, 1, -2, 1, 2, 255, 2**64 - 1, 0.1
    for _ in range(2):
        kernel(*given, grid=(2, 3), block=(4, 5, 6))
    wanted = (2, 3, 1), (4, 5, 6), 0, 0, struct.pack("<?xe12x4fbxh12x2d3B5xQd", *lanes)
    assert driver.launched == [wanted] * 2
    for place, value in ((0, 2), (1, 1e5), (4, 1e39), (6, (1, 2, 256)), (7, -1)):
        with pytest.raises(ValueError, match=f"^{'abcdefghi'[place]} .*cannot hold"):
            kernel(*given[:place], value, *given[place + 1 :], grid=(2, 3), block=(4, 5, 6))


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"grid": 1, "block": (32, 32)}, "block may have 512 threads"),
        ({"grid": 1, "block": (1, 1, 65)}, "64 along z"),
        ({"grid": (1, 65536), "block": 1}, "grid has"),
        ({"threads": 2**40}, "threads=.* needs"),
        ({"threads": 1, "shared_bytes": 1001}, "shared_bytes may be 1000"),
    ],
)
def test_a_launch_beyond_the_cards_limits(kernel, driver, launch, message):
    x = np.ones(1, "float32")
    with pytest.raises(ValueError, match=message):
        kernel(x, x, 1, 1, **launch)
    assert not driver.log


@given(st.lists(st.integers(1, 60_000), min_size=1, max_size=3), st.sampled_from([1, 24, 96, 1024]))
def test_the_chosen_grid_just_covers_the_extent(extent, most):
    function = SimpleNamespace(max_threads_per_block=most, max_dynamic_shared_size_bytes=0)
    request = Request.checked(extent, None, None, 0)
    grid, block = request.geometry(function)
    assert min(most, 256) / 2 < prod(block) <= most
    for size, blocks, threads in zip(request.threads, grid, block, strict=True):
        assert (blocks - 1) * threads < size <= blocks * threads


@pytest.mark.filterwarnings("error::UserWarning")
def test_torch_compile_leaves_the_launch_to_python(kernel, driver, monkeypatch):
    driver.take_tensors(monkeypatch)

    @torch.compile(backend="eager")
    def around(x):
        y = torch.zeros_like(x)
        kernel(x + 1, y, 3, 2.0, threads=3)
        return y + 1

    for _ in range(2):
        assert around(torch.ones(3)).tolist() == [5, 6, 7]
