"""Living inside PyTorch: autograd's rules, torch.compile, autocast, streams, graphs and DDP."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from gradient_oracle import assert_close
from layers import affine, channels_last, layer, running
from oracle import BOUNDS
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from twins import jit

import cupy_fused as cf
from cupy_fused.torch import _operator

FLOAT32 = 2 * BOUNDS["float32"]


def block(x, weight, bias, gamma, beta, mean, variance):
    pre = [cf.BatchNorm(mean, variance, gamma, beta, training=True), "silu"]
    y = cf.conv1d(x, weight, bias, padding="same", pre=pre, post=cf.Add(x), precision="float32")
    return cf.group_norm(y, 2, gamma, beta, post=[cf.Clamp(max=50.0), cf.Mul(beta, axis=1)])


def plain_block(x, weight, bias, gamma, beta, mean, variance):
    y = F.silu(F.batch_norm(x, mean, variance, gamma, beta, training=True))
    y = F.conv1d(y, weight, bias, padding="same") + x
    return F.group_norm(y, 2, gamma, beta).clamp(max=50) * beta[:, None]


def arguments_of(path, batch=3, length=20):
    _, *arrays = layer(path, (batch, 8, length), 8, (3,))
    return [*(each.requires_grad_() for each in (*arrays, *affine(path, 8))), *running(path, 8)]


def check_block(function, arguments, bound=FLOAT32, updates=True):
    """Its result, gradients and running statistics."""
    doubles = [
        each.detach().cpu().double().requires_grad_(each.requires_grad) for each in arguments
    ]
    results = function(*arguments), plain_block(*doubles)
    upstream = torch.randn_like(results[0])
    own, right = (
        [result, *torch.autograd.grad(result, given[:5], upstream.to(result))] + given[5:] * updates
        for result, given in zip(results, (arguments, doubles), strict=True)
    )
    for actual, expected in zip(own, right, strict=True):
        assert_close(actual.detach(), expected.detach(), bound, upstream)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_eager(public_path):
    check_block(block, arguments_of(public_path))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(public_path, dynamic):
    compiled = torch.compile(block, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    check_block(compiled, arguments_of(public_path, 5, 20))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_block(compiled, arguments_of(public_path, *((6, 36) if dynamic else (5, 20))))


def test_compiles_with_inductor(gpu_path):
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    check_block(compiled, arguments_of(gpu_path))


def test_every_operator_is_traced(public_path):
    def every(x, weight, mean, variance, out):
        y = cf.conv2d_relu_hardswish(x, weight, None, 2, ((2, 0), 1), padding_mode="reflect")
        y = cf.conv_transpose2d_gelu_group_norm(y, weight, None, 2, stride=2)
        y = cf.instance_norm(y, mean, variance, post=[cf.LeakyReLU(0.2), cf.InstanceNorm()])
        y = cf.batch_norm(y, mean.clone(), variance.clone(), pre=cf.Clamp(-torch.inf, 1))
        return cf.rms_norm(cf.layer_norm(y, y.shape[2:]), 11, out=out)

    _, x, weight, _ = layer(public_path, (2, 4, 9, 10), 4, (3, 3))
    given = [channels_last(x), weight, *running(public_path, 4), x.new_empty(2, 4, 11, 11)]
    copies = [each.clone() for each in given]
    assert torch.compile(every, fullgraph=True, backend="aot_eager")(*given) is given[-1]
    every(*copies)
    assert all(map(torch.equal, given, copies))


def test_compiled_calls_keep_their_errors(public_path):
    x = public_path.random(2, 8)
    with pytest.raises(ValueError, match="out must have the result's shape"):
        torch.compile(lambda x: cf.layer_norm(x, 8, out=x.new_empty(8)), backend="eager")(x)


# As torch.export stores it. It must stay readable.
RECIPE = (
    "('convolve', ('sequence', ('sequence', ('BatchNorm', ('statistic', 0), ('statistic', 1), "
    "('array', 1), ('array', 2), True, ('float', '0.1'), ('float', '1e-05')), 'silu'), "
    "('Add', ('array', 3), None), 1, ('array', 4), ('array', 5), 'float32', 1, 'same', 1, 1, "
    "'zeros'))"
)


def test_opcheck(public_path):
    x, weight, bias, gamma, beta, *statistics = arguments_of(public_path)
    arrays = [x, gamma, beta, torch.randn_like(x).requires_grad_(), weight, bias]
    plain = [each.detach() for each in arrays]
    for operator, given in (
        (_operator.forward, (RECIPE, arrays, statistics, None)),
        (_operator.backward, (RECIPE, plain, torch.randn_like(x), [0, 2, 4], None)),
    ):
        assert set(torch.library.opcheck(operator, given).values()) == {"SUCCESS"}


def test_exported_programs_hold_the_known_recipe(public_path):
    class Block(torch.nn.Module):
        forward = staticmethod(block)

    arguments = arguments_of(public_path)
    program = torch.export.export(Block(), tuple(arguments))
    assert RECIPE in [node.args[0] for node in program.graph.nodes if node.args]
    check_block(program.module(), arguments)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tracer", ["make_fx", "pre_dispatch", "jit"])
def test_tracers_that_run_a_call_record_it(public_path, tracer):
    def function(x, weight):
        return cf.conv1d(x, weight, post="relu")

    first, second = (layer(public_path, (2, 4, 9), 4, (3,))[1:3] for _ in range(2))
    if tracer == "jit":
        recorded = jit("trace")(function, first)
    else:
        recorded = make_fx(function, pre_dispatch=tracer == "pre_dispatch")(*first)
    assert torch.equal(recorded(*second), function(*second))


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(public_path, compiled):
    def mixed(*arguments):
        with torch.autocast(public_path.device, torch.bfloat16):
            assert cf.conv1d(*arguments[:3]).dtype == torch.bfloat16
            return block(*arguments)

    function = torch.compile(mixed, fullgraph=True, backend="aot_eager") if compiled else mixed
    check_block(function, arguments_of(public_path), 2 * BOUNDS["bfloat16"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(public_path, reentrant):
    direct = arguments_of(public_path)
    again = [each.detach().clone().requires_grad_(each.requires_grad) for each in direct]
    result = checkpoint(lambda x: block(x, *again[1:]), again[0], use_reentrant=reentrant)
    upstream = torch.randn_like(result)
    block(*direct).backward(upstream)
    result.backward(upstream)
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(direct[:5], again[:5], strict=True))


def test_inference_mode(public_path):
    arguments = arguments_of(public_path)
    with torch.no_grad():
        expected = block(*arguments)
    with torch.inference_mode():
        result = block(*arguments)
    assert result.is_inference() and torch.equal(result, expected)


def test_second_derivatives_are_an_error(public_path):
    x, *others = arguments_of(public_path)
    (gradient,) = torch.autograd.grad(block(x, *others).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        (gradient.square().sum() + x.sum()).backward()


def test_a_changed_argument_is_noticed_and_a_changed_result_is_harmless(public_path):
    check_block(lambda *given: block(*given).mul_(2).div_(2), arguments_of(public_path))
    x, weight, *others = arguments_of(public_path)
    result = block(x, weight, *others)
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_arrays_of_other_libraries_and_places_join_a_recorded_call(public_path):
    x, weight, bias, gamma, beta, mean, variance = arguments_of(public_path)
    on_host = [each.detach().cpu().requires_grad_() for each in (weight, bias, gamma)]

    def mixed(*given):
        return block(*given[:5], *(each.numpy() for each in given[5:]))

    check_block(mixed, [x, *on_host, beta, mean.cpu(), variance.cpu()])


def test_running_statistics_have_no_gradients(public_path):
    mean, variance = running(public_path, 4)
    with pytest.raises(ValueError, match="running_mean requires gradients"):
        cf.batch_norm(public_path.random(3, 4), mean.requires_grad_(), variance)


def test_side_stream(gpu_path):
    arguments, stream = arguments_of(gpu_path), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())

    def late(x, *others):
        torch.cuda._sleep(50_000_000)
        x = x * 1
        result = block(x, *others)
        result.register_hook(lambda gradient: torch.cuda._sleep(50_000_000) or gradient * 1)
        return result

    with torch.cuda.stream(stream):
        check_block(late, arguments)


def test_cuda_graph_capture(gpu_path):
    sample = tuple(arguments_of(gpu_path))
    check_block(
        torch.cuda.make_graphed_callables(block, sample), arguments_of(gpu_path), updates=False
    )


def _train_one_rank(rank, device, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, batches = _model_and_batches(device)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    parallel(batches[rank]).square().mean().backward()
    torch.save([each.grad for each in model.parameters()], f"{folder}/{rank}")
    del parallel  # As the last owner of the group, it would deadlock with gloo's threads.
    torch.distributed.destroy_process_group()


class Layers(torch.nn.Module):
    def __init__(self, parameters):
        super().__init__()
        self.own = torch.nn.ParameterList(parameters)

    def forward(self, x):
        weight, bias, gamma = self.own
        return cf.conv1d(x, weight, bias, post=["gelu", cf.GroupNorm(2, gamma)])


def _model_and_batches(device):
    torch.manual_seed(0)
    *parameters, batches = (
        torch.randn(shape, dtype=torch.float64).to(device)
        for shape in ((4, 3, 3), (4,), (4,), (2, 5, 3, 12))
    )
    return Layers(parameters), batches


def test_distributed_data_parallel(public_path, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_train_one_rank, (public_path.device, tmp_path), nprocs=2)
    model, batches = _model_and_batches("cpu")
    weight, bias, gamma = model.own
    result = F.group_norm(F.gelu(F.conv1d(batches.flatten(0, 1), weight, bias)), 2, gamma)
    expected = torch.autograd.grad(result.square().mean(), (weight, bias, gamma))
    for rank in range(2):
        gradients = torch.load(tmp_path / str(rank), "cpu")
        torch.testing.assert_close(gradients, list(expected), rtol=1e-11, atol=1e-13)


def test_the_first_call_of_a_process_may_be_compiled():
    script = """
        import sys, torch, cupy_fused as cf
        assert "cupy_fused.torch" not in sys.modules
        x = torch.randn(2, 8)
        norm = torch.compile(lambda x: cf.layer_norm(x, 8), fullgraph=True, backend="aot_eager")
        for _ in range(2):
            torch.testing.assert_close(norm(x), torch.nn.functional.layer_norm(x, [8]))
    """
    environment = os.environ | {"CUPY_FUSED_DEVICE": "cpu"}
    command, root = [sys.executable, "-c", textwrap.dedent(script)], Path(__file__).parents[2]
    subprocess.run(command, env=environment, cwd=root, check=True)
