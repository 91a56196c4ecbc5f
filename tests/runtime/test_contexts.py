"""Processes and streams that have less than the whole card: forked workers and green contexts."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fake_card import FakeCard, FakeDriver

import cupy_fused as cf
from cupy_fused._plan import H100
from cupy_fused._runtime import contexts, gpu
from cupy_fused._runtime.gpu import cupy

pytestmark = pytest.mark.skipif(cupy is None, reason="needs CuPy: the extra cuda12 or cuda13")


def output_of(script, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    environment.pop("CUPY_FUSED_DEVICE", None)
    command = [sys.executable, "-c", textwrap.dedent(script), *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def work(answers):
    x, weight = np.arange(3, dtype="f4")[None], np.array([[[1, 10]]], "f4")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            answers.put((cf.conv1d(x, weight).tolist(), str(caught[0].message)))
        except Exception as error:
            answers.put((type(error), str(error)))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("setting", ["", "gpu"])
@pytest.mark.parametrize("user", ["cupy_fused", "another library"])
def test_a_forked_worker_of_a_mock_card(monkeypatch, request, user, setting):
    parent = os.getpid()

    def get_device():
        if os.getpid() != parent:
            raise cupy.cuda.runtime.CUDARuntimeError(3)
        return 0

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", lambda: 1)
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", get_device)
    monkeypatch.setattr(gpu, "_read_card", lambda device: H100)
    monkeypatch.setattr(gpu, "_card_user", None)
    monkeypatch.setenv("CUPY_FUSED_DEVICE", setting)
    gpu.why_no_gpu.cache_clear()
    request.addfinalizer(gpu.why_no_gpu.cache_clear)
    if user == "cupy_fused":
        gpu.require_gpu()

    context = multiprocessing.get_context("fork")
    worker = context.Process(target=work, args=[answers := context.Queue()], daemon=True)
    worker.start()
    result, message = answers.get(timeout=60)
    worker.join()
    assert result == (RuntimeError if setting else [[10, 21]])
    assert '"spawn"' in message
    assert gpu.why_no_gpu() is None


@pytest.mark.gpu
@pytest.mark.parametrize("user", ["cupy_fused", "cupy", "torch"])
def test_a_forked_worker_of_a_real_card(user):
    script = """
        import os, sys, warnings
        import cupy, torch, cupy_fused as cf

        x, weight = torch.arange(3.0)[None], torch.tensor([[[1.0, 10.0]]])
        convolve = lambda: cf.conv1d(x, weight, precision="float32").round().tolist()
        uses = {"cupy_fused": convolve, "cupy": lambda: cupy.empty(8), "torch": x.cuda}
        held = uses[sys.argv[1]]()

        def work(settings):
            os.environ["CUPY_FUSED_DEVICE"] = settings[0]
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    return convolve(), any("spawn" in str(each.message) for each in caught)
                except RuntimeError as error:
                    return "refused", "spawn" in str(error)

        options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
        print(*torch.utils.data.DataLoader(["", "gpu"], collate_fn=work, **options))
        os.environ["CUPY_FUSED_DEVICE"] = "gpu"
        print(convolve())
    """
    expected = "([[10.0, 21.0]], True) ('refused', True)\n[[10.0, 21.0]]\n"
    assert output_of(script, user) == expected


class Partition(FakeDriver):
    """A driver whose green contexts, by stream, and whose MPS limit a test may change."""

    def __init__(self, monkeypatch):
        self.green, self.limit = {}, 132
        self.questions, self.grids = 0, []
        super().__init__(monkeypatch, H100)
        contexts.cupy.cuda.runtime.deviceGetAttribute = lambda *_: self.limit

    def cuStreamGetGreenCtx(self, stream, green):
        self.questions += 1
        green._obj.value = self.green.get(stream.value or 0)

    def cuGreenCtxGetDevResource(self, green, resource, kind):
        np.frombuffer(resource._obj, np.uint32)[24] = green.value
        return 0

    def largest_grid(self, call):
        self.started.clear()
        call()
        assert all(each.cooperative == each.kernel.cooperative for each in self.started)
        self.grids = [each.blocks for each in self.started if each.cooperative]
        return max(self.grids, default=0)


def waiting_call(kind):
    if kind == "convolution":
        x, weight = np.zeros((2, 32, 128, 128), "f4"), np.zeros((64, 32, 3, 3), "f4")
        return partial(cf.conv2d, x, weight, padding=1, post=cf.GroupNorm(4), precision="tf32")
    x = torch.zeros(3, 500_000, requires_grad=kind == "gradient")
    y = cf.layer_norm(x, 500_000)
    if kind == "gradient":
        return partial(torch.autograd.grad, y, x, y, retain_graph=True)
    return partial(cf.layer_norm, x, 500_000)


@pytest.mark.parametrize("kind", ["norm", "gradient", "convolution"])
def test_waiting_blocks_fit_the_part_of_the_card_at_each_call(monkeypatch, own_plans, kind):
    driver = Partition(monkeypatch)
    call = waiting_call(kind)
    whole = driver.largest_grid(call)
    assert whole > 64
    for count in (64, 8, 64):
        driver.green = {0: count}
        assert driver.largest_grid(call) <= count
    assert kind == "convolution" or driver.grids
    driver.green = {}
    assert driver.largest_grid(call) == whole
    with monkeypatch.context() as patch:
        patch.setattr(driver, "limit", 40)
        assert driver.largest_grid(call) <= 40

    driver.current = [driver._stream() for _ in range(3)][-1]
    driver.green = {driver.current.ptr: 16}
    assert driver.largest_grid(call) <= 16


def test_other_calls_do_not_ask_the_driver(monkeypatch, own_plans):
    driver = Partition(monkeypatch)
    cf.layer_norm(np.zeros((500, 64), "f4"), 64)
    assert driver.questions == 0


def test_the_current_device_is_not_chosen_again(monkeypatch):
    """That would make the primary context current."""
    card = FakeCard(monkeypatch)
    monkeypatch.setattr(gpu.cupy.cuda, "Device", SimpleNamespace)
    result = cf.conv1d(card.asarray(np.ones((1, 3), "f4")), card.asarray(np.ones((1, 1, 3), "f4")))
    card.current.synchronize()
    assert result.get().tolist() == [[3]]


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["stream", "context"])
def test_a_real_green_context(way):
    pytest.importorskip("cuda.bindings.driver")
    script = """
        import sys, warnings
        import cupy, torch, torch.nn.functional as F, cupy_fused as cf
        from cuda.bindings import driver
        from cupy_fused._runtime import contexts

        def ok(answer):
            assert answer[0] == driver.CUresult.CUDA_SUCCESS, answer
            return answer[1] if len(answer) > 1 else None

        warnings.filterwarnings("error", "The grid size will be reduced")
        torch.autograd.set_multithreading_enabled(False)
        torch.manual_seed(0)
        shapes = (3, 500_000), (3, 500_000), (2, 32, 128, 128), (64, 32, 3, 3)
        given = [torch.randn(shape) for shape in shapes]

        def results(library, x, upstream, image, weight):
            x = x.detach().requires_grad_()
            y = library.layer_norm(x, x.shape[1:])
            if library is cf:
                steps = {"post": cf.GroupNorm(4), "precision": "tf32"}
                normed = cf.conv2d(image, weight, padding=1, **steps)
            else:
                normed = F.group_norm(F.conv2d(image, weight, padding=1), 4)
            return y.detach(), torch.autograd.grad(y, x, upstream)[0], normed

        expected = results(F, *(each.double() for each in given))
        given = [each.cuda() for each in given]
        torch.cuda.synchronize()

        def check(found):
            for ours, theirs, bound in zip(found, expected, (1e-5, 2e-5, 5e-4), strict=True):
                assert (ours.cpu() - theirs).norm() < bound * theirs.norm()

        # CuPy's first compilation in a process makes the primary context current.
        check(results(cf, *given))
        device, kind = ok(driver.cuDeviceGet(0)), driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        whole = ok(driver.cuDeviceGetDevResource(device, kind))
        kept = []
        for count in (64, 16):
            part = ok(driver.cuDevSmResourceSplitByCount(1, whole, 0, count))[0]
            description = ok(driver.cuDevResourceGenerateDesc([part], 1))
            flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
            green = ok(driver.cuGreenCtxCreate(description, device, flags))
            kept.append(green)
            if sys.argv[1] == "stream":
                flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
                handle = int(ok(driver.cuGreenCtxStreamCreate(green, flags, 0)))
                assert contexts.multiprocessors_of(handle, 0) == part.sm.smCount
                with torch.cuda.stream(stream := torch.cuda.ExternalStream(handle)):
                    found = results(cf, *given)
                stream.synchronize()
            else:
                context = ok(driver.cuCtxFromGreenCtx(green))
                ok(driver.cuCtxPushCurrent(context))
                assert contexts.multiprocessors_of(0, 0) == part.sm.smCount
                found = results(cf, *given)
                cupy.cuda.Stream.null.synchronize()
                assert int(ok(driver.cuCtxPopCurrent())) == int(context)
            check(found)
            check(results(cf, *given))
            print(count)
    """
    assert output_of(script, way) == "64\n16\n"


@pytest.mark.gpu
def test_waiting_blocks_in_a_captured_graph():
    x = torch.randn(3, 500_000, device="cuda")
    expected = cf.layer_norm(x, 500_000)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = cf.layer_norm(x, 500_000)
    graph.replay()
    assert torch.equal(result, expected)
