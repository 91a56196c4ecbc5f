"""The graphs of lazy calls: their size and names, and what they check of the chunks."""

import os
import pickle
import subprocess
import sys
import tracemalloc
from collections import Counter
from itertools import count

import numpy as np
import pytest
import torch
from torch.nn import functional

import cupy_fused as cf
from cupy_fused import _host
from cupy_fused._problem.conv import PADDING_MODES
from cupy_fused._problem.operations import Convolution
from cupy_fused._runtime.gpu import cupy

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
bfloat16 = pytest.importorskip("ml_dtypes").bfloat16

X = np.random.default_rng(0).standard_normal((2, 2, 12))
WEIGHT = np.random.default_rng(1).standard_normal((2, 2, 3))
KINDS = ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _numpy_in_this_thread(monkeypatch):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    with dask.config.set(scheduler="synchronous"):
        yield


def library(kind):
    return cupy if kind == "cupy" else np


def lazy(array=X, chunks=(1, 2, 4)):
    return da.from_array(array, chunks)


def changed(array, change):
    """Dask is not told of the change."""
    return array.map_blocks(change, meta=array._meta)


LIES = {
    "shorter": lambda chunk: chunk[..., 1:],
    "longer": lambda chunk: np.concatenate([chunk, chunk[..., :1]], -1),
    "reshaped": lambda chunk: chunk[None],
    "narrower": lambda chunk: chunk.astype("float32"),
    "as wide": lambda chunk: chunk.astype("int64"),
    "complex": lambda chunk: chunk * 1j,
    "no array": lambda chunk: None,
}
USES = {
    "halos": ("x", lambda lie: cf.conv1d(lie(lazy()), WEIGHT, padding=1)),
    "joined channels": ("x", lambda lie: cf.conv1d(lie(lazy(X, (1, 1, 12))), WEIGHT)),
    "one chunk": ("x", lambda lie: cf.layer_norm(lie(lazy(X, -1)), 12)),
    "norm": ("x", lambda lie: cf.group_norm(lie(lazy()), 1)),
    "weight": ("weight", lambda lie: cf.conv1d(lazy(), lie(lazy(WEIGHT, 2)))),
    "bias": ("bias", lambda lie: cf.layer_norm(lazy(), 12, None, lie(lazy(X[0, 0], 5)))),
    "operand": ("post=Add's value", lambda lie: cf.rms_norm(lazy(), 12, post=cf.Add(lie(lazy())))),
}


@pytest.mark.parametrize("lie", LIES)
@pytest.mark.parametrize("use", USES)
def test_chunks_that_are_not_as_declared(use, lie):
    name, call = USES[use]
    with pytest.raises(ValueError, match=f"of {name} has shape .* Dask declared"):
        call(lambda array: changed(array, LIES[lie])).compute()


@pytest.mark.parametrize(
    ("declared", "actual", "stride"),
    [((4, 4), (3, 5), 1), ((4, 0, 4), (4, 1, 4), 1), ((2, 2, 2, 2), (2, 2, 2, 1), 4)],
    ids=["the total is right", "declared empty", "stepped over"],
)
def test_wrong_chunks_that_no_piece_would_notice(declared, actual, stride):
    graph = {("given", 0, 0, index): np.ones((1, 1, size)) for index, size in enumerate(actual)}
    x = da.Array(graph, "given", ((1,), (1,), declared), "float64")
    with pytest.raises(ValueError, match="Dask declared"):
        cf.conv1d(x, np.ones((1, 1, 1)), stride=stride).compute()


def test_a_mask_is_not_lost_in_joining_chunks():
    with pytest.raises(TypeError, match="of x"):
        cf.conv1d(changed(lazy(), np.ma.masked_invalid), WEIGHT).compute()


def test_byte_order_is_not_another_type():
    x = changed(lazy(), lambda chunk: chunk.astype(chunk.dtype.newbyteorder()))
    expected = functional.instance_norm(torch.conv1d(torch.tensor(X), torch.tensor(WEIGHT)))
    np.testing.assert_allclose(cf.conv1d(x, WEIGHT, post=cf.InstanceNorm()), expected, atol=1e-12)


def fickle(array, change, reading=2):
    """Its last chunk changes at that reading."""
    readings, last = count(1), tuple(n - 1 for n in array.numblocks)

    def read(chunk, block_id=None):
        return change(chunk) if block_id == last and next(readings) == reading else chunk

    return array.map_blocks(read, meta=array._meta, name="fickle")


def one_bit_less(chunk):
    chunk = chunk.copy()
    chunk.view("uint64")[-1, -1, -1] -= 1
    return chunk


CHANGES = {
    "order": lambda chunk: chunk[:, :, ::-1],
    "signs": lambda chunk: -chunk,
    "one bit": one_bit_less,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", CHANGES)
def test_chunks_that_differ_when_read_again(kind, change):
    x = fickle(lazy(library(kind).asarray(X)), CHANGES[change])
    with pytest.raises(ValueError, match=r"chunk \(1, 0, 2\) of x .*\.persist\(\)"):
        cf.group_norm(x, 1).compute()


@pytest.mark.parametrize(
    ("reading", "call"),
    [
        (2, lambda z: cf.group_norm(lazy(), 1, pre=cf.Add(z))),
        (2, lambda z: cf.group_norm(lazy(), 1, post=[cf.Mul(z), cf.InstanceNorm()])),
        (2, lambda z: cf.group_norm(z, 1, post=cf.InstanceNorm())),
        (3, lambda z: cf.group_norm(z, 1, post=cf.InstanceNorm())),
        (2, lambda z: cf.group_norm(z + 1, 1)[1, 0, -1]),
        (2, lambda z: cf.conv1d(z, WEIGHT, padding=1, pre=cf.InstanceNorm())[1, :, 7]),
    ],
    ids=["operand", "later operand", "middle pass", "last pass", "slice", "only its halo"],
)
def test_every_later_reading_is_compared(reading, call):
    with pytest.raises(ValueError, match="persist"):
        call(fickle(lazy(), np.negative, reading)).compute()


def test_a_slice_that_avoids_the_changed_chunk_is_right():
    result = cf.group_norm(fickle(lazy(), np.negative), 1)[1, :, :8]
    np.testing.assert_allclose(result, torch.group_norm(torch.tensor(X), 1)[1, :, :8], rtol=1e-12)


def test_random_choices_need_persisting():
    x = da.random.default_rng(0).choice(100, (2, 4, 64), chunks=(2, 4, 16))
    with pytest.raises(ValueError, match="persist"):
        cf.group_norm(x, 1).compute()
    result = cf.group_norm(x.persist(), 1).compute().reshape(2, -1)
    np.testing.assert_allclose([result.mean(1), result.std(1)], [[0, 0], [1, 1]], atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["float64", "float32", "bool"])
def test_nan_and_another_layout_are_no_difference(kind, dtype):
    values = X.clip(0)
    values[0, 0, 0] = np.nan
    values, xp = values.astype(dtype), library(kind)
    x = fickle(lazy(xp.asarray(values), (1, 2, (5, 0, 7))), xp.asfortranarray)
    expected = torch.group_norm(torch.tensor(values).double(), 1)
    np.testing.assert_allclose(cf.group_norm(x, 1).compute().tolist(), expected, 1e-5, 1e-6)


def ones(*shape, chunks=(1, 2, 4)):
    return da.ones(shape, chunks=chunks)


OF_CHUNKS = {
    "halos": lambda n: cf.conv1d(ones(1, 2, 4 * n), WEIGHT, padding=1, padding_mode="circular"),
    "halos and a norm": lambda n: cf.conv1d(ones(1, 2, 4 * n), WEIGHT, post=cf.InstanceNorm()),
    "samples": lambda n: cf.group_norm(ones(n // 2, 2, 8), 1),
    "one group": lambda n: cf.group_norm(ones(1, 2 * n, 4), 1),
    "whole groups": lambda n: cf.group_norm(ones(1, 2 * n, 4), n),
    "weights": lambda n: cf.layer_norm(ones(1, 2, 4 * n), 4 * n, np.ones(4 * n)),
}


def calls_made(function):
    """A measure of time that does not depend on the machine."""
    events = count()
    sys.setprofile(lambda *_: next(events))
    try:
        function()
    finally:
        sys.setprofile(None)
    return next(events)


@pytest.mark.parametrize("name", OF_CHUNKS)
def test_the_graph_is_linear_in_the_chunks(name):
    def costs(n):
        graph = dict(dask.optimize(OF_CHUNKS[name](n))[0].dask)
        sizes = [len(pickle.dumps(task)) for task in graph.values()]
        calls = calls_made(lambda: dask.optimize(OF_CHUNKS[name](n)))
        return np.array([len(sizes) / n, sum(sizes) / n, max(sizes), calls / n])

    assert (costs(320) < 1.2 * costs(40)).all()


def chain(x, depth, residual, convolve):
    for _ in range(depth):
        x = x + convolve(x) if residual else convolve(x)
    return x


@pytest.mark.parametrize("residual", [False, True])
def test_a_chain_is_linear_in_its_depth(monkeypatch, residual):
    def fused(x):
        return cf.conv1d(x, WEIGHT, padding=1, post=cf.InstanceNorm())

    def plain(x):
        return functional.instance_norm(torch.conv1d(x, torch.tensor(WEIGHT), padding=1))

    def spy(problem, *given):
        kinds.update(type(node.op) for node in problem.nodes)
        compute(problem, *given)

    x, kinds, compute = lazy() + 1, Counter(), _host.compute
    monkeypatch.setattr(_host, "compute", spy)
    result = chain(x, 30, residual, fused)
    short, long = (calls_made(lambda n=n: chain(x, n, residual, fused)) for n in (10, 30))
    assert long < 4.5 * short
    expected = chain(torch.tensor(X) + 1, 30, residual, plain)
    np.testing.assert_allclose(result.compute(), expected, rtol=1e-9, atol=1e-9)
    assert kinds[Convolution] == 30 * 2 * 6


def different_calls(xp):
    def conv(x=None, weight=WEIGHT, **options):
        return cf.conv1d(lazy() if x is None else x, weight, **options)

    square = xp.asarray(WEIGHT[:, :, :2].copy())
    other_axes = square.transpose(1, 0, 2)
    return [
        conv(),
        conv(lazy(X + 1)),
        conv(lazy(X, (1, 2, 5))),
        conv(weight=lazy(WEIGHT)),
        conv(weight=lazy(WEIGHT + 1)),
        *(conv(weight=each) for each in (square, other_axes, square + 1, square.view("int64"))),
        conv(weight=WEIGHT.astype(bfloat16)),
        conv(weight=(2 * WEIGHT).astype(bfloat16)),
        conv(weight=WEIGHT.astype(bfloat16).view("uint16")),
        conv(stride=2),
        *(conv(padding=1, padding_mode=mode) for mode in PADDING_MODES),
        *(conv(post=cf.Mul(by)) for by in (0.0, -0.0, 2, xp.asarray(3.0), xp.asarray(4.0))),
        *(conv(**{side: step}) for side in ("pre", "post") for step in ("relu", cf.GroupNorm(1))),
        *(conv(post=cf.InstanceNorm(eps=eps)) for eps in (1e-5, 1e-3)),
        *(conv(lazy(X.astype("float32")), precision=each) for each in ("float32", "tf32")),
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_names_are_equal_only_for_equal_calls(kind):
    first, second = different_calls(library(kind)), different_calls(library(kind))
    assert len({each.name for each in first}) == len(first)
    for one, other in zip(first, second, strict=True):
        assert (one.name, set(one.dask)) == (other.name, set(other.dask))


def test_norms_of_one_array_computed_together():
    x, given = lazy() + 1, torch.tensor(X) + 1
    results = dask.compute(*(cf.group_norm(x, groups) for groups in (1, 2, 1)))
    expected = [torch.group_norm(given, groups) for groups in (1, 2, 1)]
    np.testing.assert_allclose(results, expected, rtol=1e-11)


NUMPY_MODES = {"zeros": "constant", "replicate": "edge", "circular": "wrap"}


@pytest.mark.parametrize("mode", PADDING_MODES)
@pytest.mark.parametrize("stride", [1, 12_500])
def test_huge_padding_of_a_tiny_axis(mode, stride):
    x, weight = X[:1, :, :8], WEIGHT[:1]
    result = cf.conv1d(lazy(x, 2), weight, stride=stride, padding=10**5, padding_mode=mode)
    assert len(result.dask) < 50
    padded = np.pad(x, [(0, 0), (0, 0), (10**5, 10**5)], NUMPY_MODES.get(mode, mode))
    expected = torch.conv1d(torch.tensor(padded), torch.tensor(weight), stride=stride)
    np.testing.assert_allclose(result.compute(), expected, atol=1e-12)


@pytest.mark.parametrize("mode", PADDING_MODES)
def test_pieces_get_no_padding_that_a_stride_steps_over(monkeypatch, mode):
    lengths = []
    monkeypatch.setattr(_host, "compute", lambda problem, *_: lengths.append(problem.shape[2]))
    x = lazy(X[:1, :, :8], 2)
    x.compute()  # The first computation imports a scheduler.
    tracemalloc.start()
    cf.conv1d(x, WEIGHT, stride=10**7, padding=10**8, padding_mode=mode).compute()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0 < max(lengths) <= 8
    assert peak < 10**7


PLANNED = """
import dask.array as da, numpy as np, cupy_fused as cf

def net(x, weight):
    hidden = cf.conv1d(x, weight, padding=1, post=[cf.InstanceNorm(), cf.Add(x)])
    return cf.group_norm(hidden * 2, 1)

assert da.array_expr_enabled()
x = da.random.default_rng(0).random((2, 2, 13), chunks=5).rechunk((1, 1, 4))[..., 1:] + 1
weight = da.from_array(np.arange(12.0).reshape(2, 2, 3), chunks=2)
result, expected = net(x, weight), net(x.compute(), weight.compute())
assert type(result) is type(x) and result.name == net(x, weight).name
np.testing.assert_allclose(result.compute(), expected, atol=1e-12)
np.testing.assert_allclose(result[1, :, 3:6].persist().compute(), expected[1, :, 3:6], atol=1e-12)
"""


def test_query_planning():
    """Dask reads the switch once, on import."""
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    ran = subprocess.run([sys.executable, "-c", PLANNED], env=environment, capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()
