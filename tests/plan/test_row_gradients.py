"""The one pass that makes a layer or RMS norm's gradients, at each way of sharing a row."""

import pytest
import torch
from gradient_oracle import check_gradients
from layers import affine, misaligned
from planning import kernels_of
from search.places import recording_plans

import cupy_fused as cf
from cupy_fused._plan.backward import kernels, rows


@pytest.fixture
def launched():
    """Lists the one-pass kernels that the test's calls have planned."""
    with recording_plans() as plans:
        yield lambda: [
            k for plan in plans for k in kernels_of(plan) if isinstance(k, kernels.RowGradients)
        ]


def past_the_card(path):
    """A row length that the card's registers cannot hold, in any type."""
    return 3_300_000 if path.place == "gpu" else 75_000


@pytest.mark.parametrize(
    ("shape", "row_threads", "across_blocks"),
    [
        ((1, 2), 1, False),
        ((1300, 24), 8, False),
        ((5, 9, 201), 32, False),
        ((7, 4100), 256, False),
        ((8, 17_000), 512, True),
        ((3, 30_001), 512, True),
    ],
    ids=str,
)
def test_rows_that_fit(kernel_path, launched, shape, row_threads, across_blocks):
    x = kernel_path.random(*shape) * (1e-3 if shape[-1] == 2 else 1)  # Else the gradient cancels.
    check_gradients(cf.layer_norm, x, shape[-1], *affine(kernel_path, shape[-1]))
    (kernel,) = launched()
    assert (kernel.row_threads, kernel.across_blocks) == (row_threads, across_blocks)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_types(kernel_path, launched, dtype):
    for count, length in ((70, 200), (2, past_the_card(kernel_path))):
        x = kernel_path.random(count, length, dtype=dtype)
        weight, bias = affine(kernel_path, length)
        check_gradients(cf.layer_norm, x, length, weight.to(dtype), bias.to(dtype))
        check_gradients(cf.rms_norm, x, length, weight.double())
    assert [kernel.surplus for kernel in launched()] == [False, False, True, True]


@pytest.mark.parametrize(("count", "odd"), [(1, 0), (3, 0), (3, 1)])
def test_surplus_columns(kernel_path, launched, count, odd):
    length = past_the_card(kernel_path) + odd
    x = kernel_path.random(count, length) + torch.linspace(-9, 9, length, device=kernel_path.device)
    check_gradients(cf.layer_norm, x, length, *affine(kernel_path, length))
    assert launched()[0].surplus


@pytest.mark.parametrize("long", [False, True])
def test_some_of_the_gradients(kernel_path, launched, long):
    length = past_the_card(kernel_path) if long else 300
    x = kernel_path.random(2, length)
    check_gradients(cf.layer_norm, x, length)
    for wanted in range(2):
        arrays = affine(kernel_path, length)
        check_gradients(cf.layer_norm, x, length, *arrays, only=[x, arrays[wanted]])
    assert [k.stores_sums + 2 * k.stores_products for k in launched()] == [0, 2, 1]


@pytest.mark.parametrize("length", [96, 3000, 40_000])
def test_far_from_zero_and_outliers(kernel_path, length):
    """An outlier comes first in its thread, and so starts as the centre of that thread's sums."""
    x = kernel_path.random(4, length, scale=2**-7) + 100
    x[1, 0], x[2, 4] = 1e4, -1e6
    arrays = affine(kernel_path, length)
    for row in range(len(x)):
        check_gradients(cf.layer_norm, x[[row, row]], length, *arrays)


def test_a_nan_keeps_to_its_row(kernel_path):
    x, upstream = kernel_path.random(2, 37, 24)
    weight, bias = affine(kernel_path, 24)
    x[5, 3], upstream[36, 0] = torch.inf, torch.nan
    leaves = x.requires_grad_(), bias.requires_grad_()
    of_x, of_bias = torch.autograd.grad(cf.layer_norm(x, 24, weight, bias), leaves, upstream)
    assert of_x.isnan().sum(1).tolist() == [24 * (row in (5, 36)) for row in range(37)]
    assert of_bias.isnan().tolist() == [True] + [False] * 23


def test_rows_with_gaps_between_them(kernel_path, launched):
    x, arrays = kernel_path.random(40, 200)[:, 8:136], affine(kernel_path, 128)
    check_gradients(cf.layer_norm, x, 128, *arrays)
    check_gradients(cf.layer_norm, x, 128, *arrays, lay_out=misaligned)
    assert [kernel.run for kernel in launched()] == [4, 1]


def test_many_rows_get_more_blocks(kernel_path, patch_planner):
    patch_planner(rows, "_MOST_TEAM_ROWS", 2)
    x = kernel_path.random(90_000 if kernel_path.place == "gpu" else 900, 32)
    check_gradients(cf.layer_norm, x, 32, *affine(kernel_path, 32))


def test_a_norm_after_a_long_chain_works_in_place(kernel_path, launched):
    x, arrays = kernel_path.random(9, 40), affine(kernel_path, 40)
    check_gradients(cf.layer_norm, x, 40, *arrays, pre=[cf.Mul(1.5), "tanh"] * 6)
    assert launched()
