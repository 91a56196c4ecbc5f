"""Arrays past the reach of 32-bit offsets: for real on a card, and with that reach made small."""

import fcntl
import gc
import mmap
import tempfile
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from gradient_oracle import assert_close, check_gradients
from layers import affine, batch_norm, channels_last, layer
from oracle import BOUNDS, Oracle, check
from search.kinds import kernels_in
from search.places import recording_plans

import cupy_fused as cf
from cupy_fused._plan import batches
from cupy_fused._plan.backward import weight_copies, weight_depthwise, weight_staging, weights

# A thirtieth of each array lies past the power of two.
HUGE = 2**31 + 2**26, 2**32 + 2**27
# No power of two is a multiple of it, so an offset that wraps around meets other values.
PERIOD = 8 * 127
FAMILIES = {"wgmma": "tiled", "mma": "tiled", "sliding": "sliding", "direct": "direct"}
MAP_NORESERVE = 0x4000


@pytest.fixture(params=[3000, 1], ids=["pieces", "wide"])
def short_reach(request, patch_planner):
    patch_planner(batches, "LARGEST_INT_OFFSET", request.param)


def test_convolution(conv_path, short_reach):
    conv, x, weight, bias = layer(conv_path, (7, 5, 15, 17), 5, (3, 3))
    gate = cf.Mul(conv_path.random(7), axis=0)
    for norm in (cf.GroupNorm(5, *affine(conv_path, 5)), batch_norm(conv_path, 5, training=True)):
        check(
            conv, x, weight, bias, padding=1, pre=gate, post=[norm, cf.Add(x)], precision="float32"
        )


def test_norms(path, short_reach):
    x, residual = path.random(2, 7, 5, 255)
    check(cf.layer_norm, x, 255, *affine(path, 255), pre=cf.Add(residual))
    check(cf.group_norm, x, 5, pre=batch_norm(path, 5, training=True))


def far_apart(x, axis):
    """A copy that spans over 2³² elements of address space, little of which is ever touched."""
    strides = list(x.stride())
    strides[axis] = 8 * (2**29 // (x.shape[axis] - 1) + 1000)
    size = (x.shape[axis] * strides[axis] + x.numel()) * x.element_size()
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, strides).copy_(x)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_32_bits(emulated_conv_path, axis):
    path, spread = emulated_conv_path, partial(far_apart, axis=axis)
    groups = 8 if path.core == "sliding" else 1
    conv, x, weight, bias = layer(path, (3, 8, 4, 9), 8, (3, 3), groups, dtype=torch.float16)
    settings = {"padding": 1, "groups": groups}
    out = spread(torch.full_like(x, torch.nan))
    check(conv, spread(x), weight, bias, **settings, pre=batch_norm(path, 8, True), out=out)
    check_gradients(conv, spread(x), weight, bias, **settings, only=[weight, bias], lay_out=spread)
    if path.core == "direct":
        check(cf.layer_norm, spread(x), 9, out=out)
        check_gradients(cf.group_norm, spread(x), 2, *affine(path, 8), lay_out=spread)


@contextmanager
def most_of_the_card():
    """Tests in other processes take their turn, and get the memory back."""
    with open(f"{tempfile.gettempdir()}/cupy_fused_huge_arrays.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[1] < 70e9:
            pytest.skip("needs a card with 70 GB")
        try:
            yield
        finally:
            gc.collect()
            torch.cuda.empty_cache()


@pytest.fixture
def roomy_card():
    with most_of_the_card():
        yield


@contextmanager
def huge_sizes(path):
    """The emulator takes 64-bit offsets for a small size instead. New memory is all NaN."""
    torch.use_deterministic_algorithms(True)
    try:
        if path.place == "gpu":
            with most_of_the_card():
                yield HUGE
        else:
            with mock.patch.object(batches, "LARGEST_INT_OFFSET", 1):
                yield [20_000]
    finally:
        torch.use_deterministic_algorithms(False)


def check_periodic(path, function, x, weight, bias, axis, gradients=True, **options):
    """On `x` repeated along an axis, whose every repeat must give the results of `x`.

    Returns the names of the kernels. The periods start and end with zeros, so that a filter of
    three taps cannot tell a neighbour from padding.
    """
    upstream = path.random(*x.shape, dtype=x.dtype)
    for each in (x, upstream):
        each[..., 0] = each[..., -1] = 0
    leaves = [each.requires_grad_() for each in (x, weight, bias)]
    options |= {"weight": weight, "bias": bias}
    oracle, expected = Oracle.of(function, x, **options)
    copies = [oracle.copies[id(leaf)] for leaf in leaves]
    of_x, *of_parameters = torch.autograd.grad(expected, copies, upstream.cpu().double())

    def attempt(repeats):
        def repeated(period):
            counts = [repeats if i == axis else 1 for i in range(x.ndim)]
            if x.stride(1) != 1:
                return period.repeat(counts)
            return period.movedim(1, -1).repeat(counts[0], *counts[2:], 1).movedim(-1, 1)

        def extremes(whole):
            periods = whole.detach().unflatten(axis, (repeats, -1))
            return periods.amin(axis), periods.amax(axis)

        whole = repeated(x.detach()).requires_grad_()
        result = function(whole, **options)
        for extreme in extremes(result):
            oracle.compare(extreme)
        if not gradients:
            return
        result.untyped_storage().resize_(0)
        first, *others = torch.autograd.grad(result, [whole, weight, bias], repeated(upstream))
        for extreme in extremes(first):
            assert_close(extreme, of_x, 2 * oracle.bound, upstream)
        for own, right in zip(others, of_parameters, strict=True):
            assert_close(own / repeats, right, 2 * oracle.bound, upstream)

    with huge_sizes(path) as sizes, recording_plans() as plans:
        for size in sizes:
            attempt(-(-size // x.numel()))
            torch.cuda.empty_cache()
    return {kernel.name for kernel in kernels_in(plans)}


def test_huge_convolution_and_its_gradients(kernel_conv_path):
    path, core = kernel_conv_path, kernel_conv_path.core
    channels, groups = (16, 1) if FAMILIES[core] == "tiled" else (4, 4)
    conv, x, weight, bias = layer(path, (1, channels, PERIOD), channels, (3,), groups)
    x = channels_last(x) if core == "mma" else x
    mode = "circular" if core == "direct" else "zeros"
    settings = {"padding": 1, "groups": groups, "padding_mode": mode}
    names = check_periodic(path, conv, x.half(), weight, bias, axis=2, **settings)
    assert f"conv_{FAMILIES[core]}" in names
    # On a card the precision is TF32, which Hopper has a kernel of its own for.
    dense = "staged" if (path.place, core) == ("gpu", "wgmma") else "tiled"
    assert f"grad_weight_{dense if groups == 1 else 'direct'}" in names


@pytest.mark.parametrize(
    ("family", "channels", "groups"), [("staged", 12, 1), ("copied", 64, 1), ("depthwise", 32, 32)]
)
def test_huge_weight_gradients(gpu_path, patch_planner, family, channels, groups):
    module = {"staged": weight_staging, "copied": weight_copies, "depthwise": weight_depthwise}
    patch_planner(weights, "ways", lambda *of: [*module[family].ways(*of)] or pytest.skip())
    shape = 1, channels, PERIOD
    conv, x, weight, bias = layer(gpu_path, shape, channels, (3,), groups, dtype=torch.bfloat16)
    check_periodic(gpu_path, conv, channels_last(x), weight, bias, 2, padding=1, groups=groups)


def test_huge_batch_with_a_norm_after_the_convolution(kernel_path):
    conv, x, weight, bias = layer(kernel_path, (1, 16, PERIOD), 16, (3,))
    steps = {"post": ["gelu", cf.GroupNorm(4)], "padding": 1}
    check_periodic(kernel_path, conv, x.half(), weight, bias, axis=0, gradients=False, **steps)


@pytest.mark.parametrize(
    ("norm", "axis", "settings"),
    [
        (cf.layer_norm, 0, {"normalized_shape": PERIOD}),
        (cf.group_norm, 2, {"num_groups": 1}),
        (cf.batch_norm, 0, {"running_mean": None, "running_var": None, "training": True}),
    ],
    ids=["many rows", "one group", "batch"],
)
def test_huge_norm_and_its_gradients(kernel_path, norm, axis, settings):
    x = kernel_path.random(1, 4, PERIOD, dtype=torch.float16)
    x = channels_last(x) if norm is cf.batch_norm else x
    weight, bias = affine(kernel_path, settings.get("normalized_shape", 4))
    check_periodic(kernel_path, norm, x, weight, bias, axis=axis, **settings)


@pytest.mark.gpu
def test_past_2_to_the_32_elements(roomy_card):
    x = torch.tensor([1, -1], dtype=torch.float16, device="cuda").repeat(1_048_577, 2048)
    x[-1] *= -1
    assert torch.equal(cf.layer_norm(x, 4096), x)
    row = x.view(-1)
    assert torch.equal(cf.rms_norm(row, len(row)), row)
    assert torch.equal(cf.conv1d(row[None], x[:1, :1, None])[0], row)
    lines = x.view(1, 16, -1)
    assert torch.equal(cf.conv1d(lines, torch.eye(16, device="cuda")[..., None]), lines)


@pytest.mark.gpu
def test_only_the_result_is_huge(roomy_card):
    x = torch.ones(50_000, 8, 1, 3840, dtype=torch.float16, device="cuda")
    result = cf.conv2d(x, x.new_ones(16, 1, 1, 1), groups=8)
    assert result.min() == result.max() == 1


@pytest.mark.gpu
def test_few_huge_groups(roomy_card):
    x = torch.randn(1, 128, 1024, 1024, device="cuda") + 3
    weight, bias = torch.randn(2, 128, device="cuda")
    expected = torch.group_norm(x.double(), 32, weight.double(), bias.double())
    allowed = BOUNDS["float32"] * (expected.abs() + weight.abs()[:, None, None])
    assert ((cf.group_norm(x, 32, weight, bias) - expected).abs() <= allowed).all()
