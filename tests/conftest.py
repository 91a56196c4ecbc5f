"""The paths that a test can run on: NumPy, and each core both emulated and on a card."""

import gc
import logging
import os
from dataclasses import replace
from functools import partial

import emulator
import pytest
import torch
from hypothesis import HealthCheck, settings
from paths import Path
from planning import forget_plans

from cupy_fused import _host
from cupy_fused._call import entry
from cupy_fused._large.streaming import cuts
from cupy_fused._plan.conv import menu
from cupy_fused._runtime import gpu
from cupy_fused.torch import _autograd

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
GPU_REQUIRED = os.environ.get("CUPY_FUSED_DEVICE") == "gpu"
CORES = ("wgmma", "mma", "sliding", "direct")

torch.set_num_threads(1)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def _params(*paths):
    return [
        pytest.param(
            path,
            id="-".join(filter(None, (path.place, path.core))),
            marks=[pytest.mark.gpu] if path.place == "gpu" else [],
        )
        for path in paths
    ]


def _enter(path, monkeypatch):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "gpu" if path.place == "gpu" else "cpu")
    if path.place == "emulated":
        card = emulator.card_with(path.core or "wgmma")
        monkeypatch.setattr(_host, "compute", partial(emulator.compute, card))
        monkeypatch.setattr(cuts, "NUMPY_PIECE_ELEMENTS", 1 << 62)  # Kernels get the whole call.
        monkeypatch.setattr(_autograd, "_is_whole", lambda prepared: True)
        entry.remembered.cache_clear()  # A call remembers what it keeps for its gradients.
        yield path
        entry.remembered.cache_clear()
        return
    if path.place != "gpu" or path.core is None:
        yield path
        return
    if path.core not in gpu.card_of(0).cores and "wgmma" not in gpu.card_of(0).cores:
        pytest.skip(f"this card has no {path.core} core")
    read = gpu._read_card
    monkeypatch.setattr(gpu, "_read_card", lambda device: replace(read(device), cores=(path.core,)))
    forget_plans()  # A remembered call keeps its program, whatever the card's cores become.
    yield path
    forget_plans()


def _on_cores(cores):
    return [Path(place, core) for place in ("emulated", "gpu") for core in cores]


@pytest.fixture(params=_params(Path("numpy"), Path("emulated"), Path("gpu")))
def path(request, monkeypatch):
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=_params(Path("numpy"), *_on_cores(CORES)))
def conv_path(request, monkeypatch):
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=_params(Path("emulated"), Path("gpu")))
def kernel_path(request, monkeypatch):
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=_params(*_on_cores(CORES)))
def kernel_conv_path(request, monkeypatch):
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=_params(*(Path("emulated", core) for core in CORES)))
def emulated_conv_path(request, monkeypatch):
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=_params(Path("numpy"), *(Path("gpu", core) for core in CORES)))
def fast_conv_path(request, monkeypatch):
    """For sizes that the emulator would take minutes over."""
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=_params(*_on_cores(CORES[:2])))
def tiled_path(request, monkeypatch):
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=_params(*_on_cores(["wgmma"])))
def hopper_path(request, monkeypatch):
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=_params(*_on_cores(["sliding"])))
def sliding_path(request, monkeypatch):
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=_params(Path("numpy"), Path("gpu")))
def public_path(request, monkeypatch):
    """The two paths that users meet."""
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=_params(Path("gpu")))
def gpu_path(request, monkeypatch):
    yield from _enter(request.param, monkeypatch)


@pytest.fixture
def patch_planner(monkeypatch):
    """Changes the planner for one test, which no other test's plans may outlive or inherit."""

    def install(*attribute):
        monkeypatch.setattr(*attribute)
        forget_plans()

    yield install
    forget_plans()


@pytest.fixture
def own_plans():
    """For a mock driver, whose functions must not stay in prepared calls."""
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def choose(patch_planner):
    """Replaces the cost model by a function of the list of candidates."""
    return lambda pick: patch_planner(menu, "choose", lambda *of: pick(menu.candidates(*of)))


@pytest.fixture
def numpy_unless_asked(request, monkeypatch):
    """Which operations are joined does not depend on the card, and every new layer compiles."""
    if not {"path", "public_path", "gpu_path"} & {*request.fixturenames}:
        monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")


@pytest.fixture
def calls(monkeypatch):
    """Each forward call of ours on host arrays, as text such as `multiply conv batch relu`."""
    made, compute = [], _host.compute

    def word(op):
        names = {"Convolution": "conv", "StoredNorm": "batch", "RowNorm": "row"}
        kind = getattr(op, "kind", type(op).__name__)
        return getattr(op, "name", None) or names.get(type(op).__name__, kind)

    def spy(problem, *others):
        words = [word(node.op) for node in getattr(problem, "nodes", ())]
        if words:
            made.append(" ".join(each for each in words if each != "bias"))
        return compute(problem, *others)

    monkeypatch.setattr(_host, "compute", spy)
    monkeypatch.setattr(cuts, "NUMPY_PIECE_ELEMENTS", 1 << 62)  # Each call comes whole.
    return made


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_configure(config):
    # pytest would give this log a handler, and PyTorch would then print every graph and guard.
    logging.root.manager.loggerDict.pop("torch.__trace", None)
    # By default, Python walks PyTorch's million objects again and again.
    gc.set_threshold(20_000)
    if config.pluginmanager.has_plugin("cacheprovider"):
        os.environ[emulator.compiler.CACHE_VARIABLE] = str(config.cache.mkdir("emulator"))


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        reason = gpu.why_no_gpu() or (None if torch.cuda.is_available() else "torch has no CUDA")
        if reason and GPU_REQUIRED:
            pytest.fail(f"CUPY_FUSED_DEVICE=gpu, but {reason}", pytrace=False)
        if reason:
            pytest.skip(reason)
