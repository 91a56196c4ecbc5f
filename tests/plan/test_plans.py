from dataclasses import replace
from functools import partial
from math import prod
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layers import channels_last
from planning import forget_plans, kernels_of, plan_of, workload_plan

import cupy_fused as cf
from cupy_fused._bench import overheads
from cupy_fused._bench.workloads import workload_sets
from cupy_fused._plan import H100, Card, Launch
from cupy_fused._plan.conv import cost, menu, tables
from cupy_fused._plan.conv.kernels import MmaCore, WgmmaCore
from cupy_fused._plan.launch import divisor

WORKLOADS = {row.name: row for rows in workload_sets().values() for row in rows}
PASSES = {
    "deconv_gelu_gn": ["conv_pack", "conv_tiled"],
    "conv_relu_hswish": ["conv_tiled"],
    "conv3d_3x5x7": ["conv_pack", "conv_tiled"],
    "layer_norm_4m": ["norm_rows"],
    "tcn_block_train": [
        "norm_statistics",
        "norm_finalize",
        "conv_pack",
        "conv_tiled",
    ],
    "tcn_block_eval": ["norm_recall", "conv_pack", "conv_tiled"],
}


@pytest.mark.parametrize("name", PASSES)
def test_steps_cost_no_pass_and_little_scratch(name):
    plan = workload_plan(WORKLOADS[name])
    assert [kernel.name for kernel in kernels_of(plan)] == PASSES[name]
    assert plan.scratch_bytes < 0.05 * 4 * prod(WORKLOADS[name].result_shape)


@pytest.mark.parametrize(
    ("card", "core"),
    [
        (H100, WgmmaCore),
        (Card.of("small", 86, 2, 101_376), MmaCore),
        (Card.of("old", 75, 40, 65_536), None),
    ],
)
def test_plans_fit_the_card_and_use_its_tensor_cores(card, core):
    for workload in WORKLOADS.values():
        plan = workload_plan(replace(workload, x=(2, *workload.x[1:])), card)
        for launch in (stage for stage in plan.stages if isinstance(stage, Launch)):
            assert launch.shared_bytes <= card.shared_bytes
            assert launch.blocks <= card.multiprocessors or not launch.kernel.cooperative
        cores = [kernel.core for kernel in kernels_of(plan) if kernel.name == "conv_tiled"]
        assert all(isinstance(each, core) for each in cores)
        assert cores or not (core and workload.kernel and workload.x[1] // workload.groups > 8)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_types_and_channels_last_need_no_conversion_pass(dtype):
    x, weight = channels_last(torch.empty(8, 64, 56, 56, dtype=dtype)), torch.empty(64, 64, 3, 3)
    plan = plan_of(lambda: cf.conv2d(x, weight, padding=1, pre="silu", post=cf.Add(x)))
    assert [kernel.name for kernel in kernels_of(plan)] == ["conv_pack", "conv_tiled"]


def test_weights_stream_when_they_do_not_fit():
    plan = plan_of(lambda: cf.conv2d(torch.empty(8, 512, 14, 14), torch.empty(512, 512, 3, 3)))
    assert not kernels_of(plan)[-1].resident_weights


@pytest.mark.parametrize("shape", [(4, 40, 3000), (4, 300, 300), (40, 3000), (900, 900)])
def test_wide_planes_get_full_tiles(shape):
    convolve = cf.conv3d if len(shape) == 3 else cf.conv2d
    x, weight = torch.empty(8, 4, *shape), torch.empty(64, 4, *[3] * (len(shape) - 2), 5, 5)
    plan = plan_of(lambda: convolve(x, weight, precision="tf32"))
    assert kernels_of(plan)[-1].width == 256


@pytest.mark.parametrize(
    "name", ["deconv_gelu_gn", "resnet_down", "tcn_block_eval", "depthwise3d", "upsample_4x4"]
)
def test_a_table_of_candidates_costs_what_its_rows_do(name):
    forget_plans()
    with mock.patch.object(menu, "choose", wraps=menu.choose) as choose:
        workload_plan(WORKLOADS[name])
    target, one = choose.call_args.args
    cycles = partial(cost.cycles, one, H100)
    for table in menu._all_tables(target, one):
        assert list(map(cycles, tables.rows(table))) == list(np.ravel(cycles(table)))


def test_the_cost_model_runs_a_few_times_for_a_new_layer():
    """Once for each family at the typical size, and once for each other size and the call's."""
    forget_plans()
    with mock.patch.object(cost, "cycles", wraps=cost.cycles) as cycles:
        workload_plan(WORKLOADS["hswish_5x5_c48"])
    assert cycles.call_count == 3 + 4 + 1


def test_planning_is_timed_with_cold_caches(monkeypatch):
    layer = WORKLOADS["diffusion_block_bf16_cl"]
    monkeypatch.setattr(overheads, "workload_sets", lambda: {"breadth": [layer]})
    forget_plans()
    with mock.patch.object(menu, "tilings", wraps=menu.tilings) as listed:
        workload_plan(layer)
        once = listed.call_count
        assert list(overheads.planning_milliseconds(H100)) == ["median", "slowest"]
    assert listed.call_count == (1 + overheads._PLANS) * once > 0


def test_boxes_of_huge_strides_do_not_seem_to_fit():
    x, weight = torch.empty(1, 1, 2, 2, 2), torch.empty(1, 1, 1, 1, 1)
    card = replace(H100, cores=("sliding",))
    plan = plan_of(lambda: cf.conv3d(x, weight, stride=2**30, padding=2**30), card)
    assert [kernel.name for kernel in kernels_of(plan)] == ["conv_direct"]


def test_scalars_compile_nothing():
    x = torch.empty(4, 100)
    first, second = (
        plan_of(lambda v=value: cf.layer_norm(x, 100, eps=v, post=[cf.LeakyReLU(v), cf.Clamp(v)]))
        for value in (0.1, 0.2)
    )
    assert first is second


def test_offsets_widen_only_when_a_batch_cannot_run_in_pieces():
    x = torch.empty(1, 4096, dtype=torch.float16).expand(2**19 + 1, 4096)
    pieces = plan_of(lambda: cf.layer_norm(x, 4096))
    assert [kernel.index for kernel in kernels_of(pieces)] == ["int", "int"]
    pooled = plan_of(lambda: cf.batch_norm(x, None, None, training=True))
    assert {kernel.index for kernel in kernels_of(pooled)} == {"long long"}


@given(bits=st.sampled_from([32, 64]), data=st.data())
def test_division_by_multiplication(bits, data):
    number, by = (data.draw(st.integers(least, 2 ** (bits - 1) - 1)) for least in (0, 1))
    magic = divisor(by)
    multiplier = magic["multiplier" if bits == 32 else "wide_multiplier"]
    assert multiplier < 2**bits
    assert ((number * multiplier >> bits) + number) % 2**bits >> magic["shift"] == number // by
