"""Every kernel family through NVRTC, which needs no GPU."""

import re
import struct
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import dask.array as da
import emulator
import numpy as np
import pytest
import torch
from fake_card import FakeDriver
from layers import MODES, channels_last, gapped
from planning import kernels_of, plan_of, workload_plan

import cupy_fused as cf
from cupy_fused import _host
from cupy_fused._bench.workloads import workload_sets
from cupy_fused._cli import info
from cupy_fused._plan import FAMILIES, H100, Card, Launch, sources
from cupy_fused._plan.arguments import ArgumentLayout
from cupy_fused._plan.conv.kernels import Tiled, WgmmaCore
from cupy_fused._plan.kernels import Copy
from cupy_fused._plan.launch import divisor
from cupy_fused._runtime import launches, modules, nvrtc
from cupy_fused._runtime.cubins import cubin_of
from cupy_fused._runtime.gpu import cupy

pytestmark = pytest.mark.skipif(cupy is None, reason="needs CuPy: the extra cuda12 or cuda13")

CARDS = {
    "sm_75": Card.of("T4", 75, 40, 65_536),
    "sm_80": Card.of("A100", 80, 108, 166_912),
    "sm_90a": H100,
    "sm_120": Card.of("RTX 5090", 120, 170, 101_376),
}


def calls(dtype, precision):
    x, weight = torch.empty(4, 32, 40, 40, dtype=dtype), torch.empty(32, 32, 3, 3, dtype=dtype)
    train, evaluate = (cf.BatchNorm(*torch.empty(2, 32), training=flag) for flag in (True, False))
    post = [evaluate, cf.Add(gapped(x)), "gelu", cf.GroupNorm(4)]
    steps = {"pre": [train, "silu"], "post": post}
    yield lambda: cf.conv2d(x, weight, padding=1, precision=precision, **steps)
    yield lambda: cf.conv2d(
        channels_last(x), weight, padding=1, padding_mode="reflect", precision=precision
    )
    yield lambda: cf.conv2d(
        x, weight[:, :1].double(), weight[0, :, 0, 0].double(), groups=32, post=evaluate
    )
    yield lambda: cf.conv2d(channels_last(x), weight[:, :1], groups=32, post=[evaluate, train])
    yield lambda: cf.conv1d(x[..., 0], weight[..., 0], dilation=2**20, padding=2**20)
    yield lambda: cf.layer_norm(x, x.shape[1:], x[0], x[1])
    yield lambda: cf.instance_norm(x, *torch.empty(2, 32))
    if dtype == torch.float16:
        yield lambda: cf.apply(x, [cf.MaxPool(2), cf.Upsample(2, mode="linear"), cf.Softmax(1)])
    yield lambda: cf.conv2d(x, weight[:, :1].double(), groups=32)
    yield lambda: cf.conv2d(x, weight[:, :1].double(), groups=32, post=[cf.Mul(1j), cf.Add(2)])


def filter_calls():
    x, small, large = (np.empty((size, size), "float32") for size in (2048, 5, 129))
    yield lambda: cf.ndimage.gaussian_filter(np.empty(x.shape, "uint16"), 2)
    yield lambda: cf.ndimage.convolve(small, small)
    yield lambda: cf.ndimage.convolve(np.empty(x.shape), small)
    yield lambda: cf.ndimage.convolve(x, large)
    yield lambda: cf.signal.convolve(x, large)
    yield lambda: cf.signal.upfirdn(large[0], np.empty(9001, "complex64"), 3, 2)


def gradient_kernels(card, dtype, precision):
    """Those of grad/. The input's gradient runs on the forward kernels."""
    x = torch.empty(4, 32, 40, 40, dtype=dtype, requires_grad=True)
    weight = torch.empty(32, 32, 3, 3, dtype=dtype, requires_grad=True)
    plans = []
    with mock.patch.object(
        _host, "compute", lambda *task: plans.append(emulator.plan(card, *task))
    ):
        steps = {"post": ["gelu", cf.GroupNorm(4)], "padding_mode": "reflect"}
        y = cf.conv2d(x, weight, padding=1, precision=precision, **steps)
        y = cf.layer_norm(y, y.shape[1:], y[0], y[1])
        cf.conv2d(y, weight[:, :1], groups=32, precision=precision).backward(y[..., 2:, 2:])
        last = channels_last(x.detach().repeat(2, 4, 1, 1))
        for groups in (1, 128):
            size = 128, 128 // groups, 3, 3
            upstream = last.contiguous() if groups == 1 else last
            cf.grad.conv2d_weight(last, size, upstream, 1, 1, 1, groups, precision=precision)
    return [each for plan in plans for each in kernels_of(plan) if each.file.startswith("grad/")]


def test_import_loads_every_source_file():
    files = {path.relative_to(sources.ROOT).as_posix() for path in sources.ROOT.rglob("*.cu")}
    assert {family.file for family in FAMILIES} == files
    assert all(isinstance(modules.MODULES[family], cupy.RawModule) for family in FAMILIES)


def test_default_configurations_compile():
    for family in FAMILIES:
        target = "sm_90a" if family().needs_hopper else "sm_80"
        assert nvrtc.compile_cubin(family().source(), target)[0].startswith(b"\x7fELF")


@pytest.mark.parametrize("target", CARDS)
def test_every_family_compiles(target, monkeypatch):
    if target == "sm_120" and nvrtc.version() < (12, 8):
        pytest.skip("sm_120 needs NVRTC 12.8")
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    card = CARDS[target]
    kernels = {kernel for call in filter_calls() for kernel in kernels_of(plan_of(call, card))}
    for mode, types in MODES.items():
        found = [kernel for call in calls(*types) for kernel in kernels_of(plan_of(call, card))]
        found += gradient_kernels(card, *types)
        kernels |= {replace(k, index="long long") if mode == "float16" else k for k in found}
    # sm_75 has no TF32 tensor cores.
    unused = {"Pack", "Tiled", "WeightTiled"} if target == "sm_75" else set()
    unused |= set() if card is H100 else {"WeightCopied", "WeightTurn", "WeightStaged"}
    assert {type(kernel) for kernel in kernels} == {f for f in FAMILIES if f.__name__ not in unused}
    for kernel in kernels:
        cubin, log = nvrtc.compile_cubin(kernel.source(), target)
        assert kernel.name.encode() in cubin
        assert not log.strip("\0 \n"), kernel


@pytest.mark.parametrize("workload", workload_sets()["headline"], ids=lambda row: row.name)
def test_headline_kernels_keep_their_products_asynchronous(workload):
    """The assembler only remarks on serialising wgmma or ignoring setmaxnreg."""
    for kernel in kernels_of(workload_plan(workload)):
        _, log = nvrtc.compile_cubin(kernel.source(), "sm_90a", "--ptxas-options=-v")
        assert "Potential Performance Loss" not in log


@pytest.mark.parametrize(
    ("dtype", "post", "pooled_rows", "measures", "launches"),
    [
        (torch.float32, cf.MaxPool(2), 2, False, 1),
        (torch.bfloat16, cf.BatchNorm(None, None, training=True), 1, True, 3),
    ],
)
def test_several_widths_keep_their_products_asynchronous(
    dtype, post, pooled_rows, measures, launches
):
    shapes = (64, 64, 112, 112), (128, 64, 3, 3)
    x, weight = (channels_last(torch.empty(shape, dtype=dtype)) for shape in shapes)
    kernels = kernels_of(plan_of(partial(cf.conv2d, x, weight, post=post, precision="tf32")))
    kernel = kernels[0]
    assert kernel.least_width < kernel.width and len(kernels) == launches
    assert (kernel.shrink.rows, kernel.measures_sums) == (pooled_rows, measures)
    _, log = nvrtc.compile_cubin(kernel.source(), "sm_90a", "--ptxas-options=-v")
    assert "serialized" not in log


ARGS = """
template <class Config>
struct Args {
  ARG const float* source;
  ARG int rows;
  ARG Index columns;
  ARG Real eps;
  Divisor sizes[2];
  ARG Real numbers[3];
  ARG long long steps[2];
};
template <class Config>
DEVICE void run(const Args<Config>&) {}
"""
FIELDS = {
    "source": None,
    "rows": 1,
    "columns": 2,
    "eps": 0.5,
    "sizes": [divisor(3), divisor(4)],
    "numbers": [5.0, 6.0, 7.0],
    "steps": [8, -9],
}


def fields_in_order(names):
    return {name: FIELDS[name] for name in names.split()}


def kernel_with(fields, real="float"):
    return Copy(real=real, argument_layout=ArgumentLayout(fields, 8 if real == "double" else 4))


def compiles(kernel, args=ARGS):
    """With NVRTC, and with the emulator's compiler."""
    try:
        nvrtc.compile_cubin(kernel.around(sources.text_of("common/index.cuh") + args), "sm_80")
        by_nvrtc = True
    except nvrtc.CompileError:
        by_nvrtc = False
    source = kernel.around(f'#include "common/index.cuh"\n{args}')
    try:
        emulator.compiler.build_kernel(source, sources.text_of("common/index.cuh"))
        return by_nvrtc, True
    except subprocess.CalledProcessError:
        return by_nvrtc, False


@pytest.mark.parametrize(("real", "code"), [("float", "f4x{}3f4x"), ("double", "d{}3d")])
def test_arguments_that_match_compile_and_are_packed_as_c_lays_them_out(real, code):
    kernel = kernel_with(FIELDS, real)
    assert compiles(kernel) == (True, True)
    packed = bytes(Launch(kernel, 1, 1, FIELDS).packer([], None)([]))
    sizes = *divisor(3).values(), *divisor(4).values()
    expected = 0, 1, 2, 0.5, *sizes, 5, 6, 7, 8, -9
    assert struct.unpack(f"<3q{code.format('8Q')}2q", packed) == expected


WRONG_FIELDS = {
    "renamed": {name.replace("rows", "lines"): value for name, value in FIELDS.items()},
    "reordered": fields_in_order("source columns rows eps sizes numbers steps"),
    "missing": fields_in_order("source rows eps sizes numbers steps"),
    "missing at the end": fields_in_order("source rows columns eps sizes numbers"),
    "extra": FIELDS | {"more": 0},
    "integer for pointer": FIELDS | {"source": 0},
    "integer for real": FIELDS | {"eps": 0},
    "real for integer": FIELDS | {"rows": 1.0},
    "pointer for integer": FIELDS | {"columns": None},
    "array longer into its padding": FIELDS | {"numbers": [0.0] * 4},
    "one element of another kind": FIELDS | {"steps": [0, None]},
    "reordered in one element": FIELDS | {"sizes": [divisor(3), dict(sorted(divisor(4).items()))]},
}
WRONG_ARGS = {
    "renamed": ("rows", "lines"),
    "extra at the end": ("steps[2];", "steps[2]; ARG int more;"),
    "not a word": ("ARG Index", "Index"),
    "narrower elements": ("long long steps[2];", "int steps[2]; int more[2];"),
    "another real": ("Real eps", "double eps"),
}


@pytest.mark.parametrize("name", WRONG_FIELDS)
def test_other_arguments_in_python_do_not_compile(name):
    kernel = kernel_with(WRONG_FIELDS[name])
    assert compiles(kernel) == (False, False)
    assert kernel != kernel_with(FIELDS), "it would be given the kernel that did compile"


@pytest.mark.parametrize("name", WRONG_ARGS)
def test_other_arguments_in_the_kernel_do_not_compile(name):
    assert compiles(kernel_with(FIELDS), ARGS.replace(*WRONG_ARGS[name])) == (False, False)


def test_a_planned_kernel_checks_its_arguments(monkeypatch):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    (kernel,) = kernels_of(plan_of(lambda: cf.layer_norm(torch.empty(4, 64), 64)))
    source = kernel.source().replace("View weight;", "ARG int more; View weight;")
    with pytest.raises(nvrtc.CompileError, match="Python packs weight elsewhere"):
        nvrtc.compile_cubin(source, "sm_80")


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The sources that reach NVRTC, with an empty cache in `tmp_path / "cache"`."""
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CUPY_CACHE_IN_MEMORY", raising=False)
    monkeypatch.setattr(nvrtc, "compile_cubin", spy := mock.Mock(wraps=nvrtc.compile_cubin))
    return spy.call_args_list


SOURCE = 'extern "C" __global__ void fill(int* to) { *to = 1; }'
DAMAGES = {
    "cut short": lambda stored: stored[: len(stored) // 2],
    "a byte short": lambda stored: stored[:-1],
    "empty": lambda stored: b"",
    "zeroed": lambda stored: bytes(len(stored)),
    "one bit": lambda stored: stored[:900] + bytes([stored[900] ^ 1]) + stored[901:],
    "longer": lambda stored: stored + b"\0",
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_cubin_is_compiled_again(compiled, tmp_path, damage):
    cubin = cubin_of(SOURCE, "sm_90a")
    assert cubin.startswith(b"\x7fELF")
    assert cubin_of(SOURCE, "sm_90a") == cubin and len(compiled) == 1
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert [cubin_of(SOURCE, "sm_90a") for _ in range(2)] == [cubin] * 2
    assert len(compiled) == 2
    assert list(path.parent.iterdir()) == [path]


def test_a_cubin_under_the_name_of_another_is_not_used(compiled, tmp_path):
    expected = [cubin_of(SOURCE, target) for target in ("sm_80", "sm_90a")]
    first, second = (tmp_path / "cache").iterdir()
    first.write_bytes(second.read_bytes())
    assert [cubin_of(SOURCE, target) for target in ("sm_80", "sm_90a")] == expected


@pytest.mark.parametrize("setting", ["1", " 01", "", "0", "2", "true"])
def test_a_cache_in_memory_is_what_it_is_to_cupy(compiled, tmp_path, monkeypatch, setting):
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", setting)
    in_memory = cupy.cuda.compiler._get_bool_env_variable("CUPY_CACHE_IN_MEMORY", False)
    cf.layer_norm(da.ones((2, 8)), 8, post=cf.Elementwise("x + 1"))
    assert len(compiled) == 1
    assert (tmp_path / "cache").exists() != in_memory


def test_a_hopper_kernel_is_a_raw_module_of_checked_bytes(compiled, tmp_path, monkeypatch):
    loaded = []

    class Module(cupy.RawModule):
        def compile(self):
            loaded.append(Path(self.file_path).read_bytes())

        def get_function(self, name):
            return mock.Mock()

    monkeypatch.setattr(cupy, "RawModule", Module)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    kernel = Tiled(core=WgmmaCore(104), operands="SplitOperands", width=256)
    load = partial(modules.function_of.__wrapped__, kernel, 0, H100)
    load()
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(path.read_bytes()[:1000])
    load()
    path.unlink()
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    load()
    assert loaded == [nvrtc.compile_cubin(kernel.source(), "sm_90a")[0]] * 3
    assert list(tmp_path.rglob("*")) == [tmp_path / "cache"]


@pytest.mark.parametrize(
    ("architecture", "installed", "advice"),
    [
        (100, (12, 6), "nvidia-cuda-nvrtc-cu12>=12.8"),
        (120, (12, 6), "nvidia-cuda-nvrtc-cu12>=12.8"),
        (103, (12, 8), "nvidia-cuda-nvrtc-cu12>=12.9"),
        (121, (12, 8), "nvidia-cuda-nvrtc-cu12>=12.9"),
        (110, (12, 9), r"nvidia-cuda-nvrtc>=13.0.*cupy-fused\[cuda13\]"),
        (990, (13, 0), "the latest nvidia-cuda-nvrtc"),
    ],
)
def test_an_nvrtc_too_old_for_the_card(monkeypatch, own_plans, architecture, installed, advice):
    card = Card.of("Blackwell", architecture, 100, 101_376)
    FakeDriver(monkeypatch, card)
    monkeypatch.setattr(launches, "function_of", modules.function_of)
    monkeypatch.setattr(nvrtc, "version", lambda: installed)
    out, statistics = torch.ones(2, 4, 8), torch.ones(2, 4)
    for post in (None, cf.Elementwise("2 * x")):
        with pytest.raises(RuntimeError, match=f"sm_{architecture} .*install.*{advice}"):
            cf.batch_norm(torch.randn(2, 4, 8), *statistics, training=True, post=post, out=out)
    assert (out == 1).all() and (statistics == 1).all()

    monkeypatch.setattr(info, "why_no_gpu", lambda: None)
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: 0)
    assert re.search(advice, info.facts()["NVRTC"])


def test_an_nvrtc_is_new_enough_for_all_that_it_lists():
    for architecture in cupy.cuda.nvrtc.getSupportedArchs():
        assert nvrtc.why_too_old(replace(H100, architecture=architecture)) is None
