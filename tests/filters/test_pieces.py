"""Filters in pieces: with NumPy, streamed through a card, and on Dask's chunks."""

import io
from functools import partial
from types import SimpleNamespace

import dask.array as da
import emulator
import numpy as np
import pytest
import scipy
from fake_card import FakeCard
from filter_calls import EXTENSIONS, assert_same, random
from hypothesis import given, settings
from hypothesis import strategies as st

import cupy_fused as cf
from cupy_fused import _host
from cupy_fused._large.streaming import cuts, local, pipeline
from cupy_fused._runtime import bus, progress

MODES = ["constant", "nearest", "reflect", "mirror", "wrap"]


@pytest.fixture
def pieces(monkeypatch):
    """Makes them tiny, and lists the shape of each computed piece's result."""
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    for name, size in {"PIECE_BYTES": 4000, "NUMPY_PIECE_ELEMENTS": 500}.items():
        monkeypatch.setattr(cuts, name, size)
        monkeypatch.setattr(cuts, f"LARGEST_{name}", size)
    monkeypatch.setattr(bus, "BAND_BYTES", 1000)
    shapes, compute = [], pipeline.compute_piece
    for module in (local, pipeline):
        monkeypatch.setattr(
            module, "compute_piece", lambda *of: shapes.append(of[-1].shape) or compute(*of)
        )
    return shapes


def _enter(place, monkeypatch):
    if place == "gpu":
        monkeypatch.setenv("CUPY_FUSED_DEVICE", "gpu")
    if place == "emulated":
        monkeypatch.setattr(_host, "compute", partial(emulator.compute, emulator.card_with("mma")))
    if place in ("fake", "emulated"):
        FakeCard(monkeypatch)


@pytest.fixture(params=["numpy", "fake"])
def place(request, pieces, monkeypatch):
    _enter(request.param, monkeypatch)


@pytest.fixture(params=["numpy", "fake", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def any_place(request, pieces, monkeypatch):
    _enter(request.param, monkeypatch)


def any_filter(data, shape):
    """An array, and a function of it and of either package. Integer sums are exact in SciPy."""

    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    x, rank = random(*shape, dtype=one_of("f8", "c16", "i2")), len(shape)
    w = random(*(data.draw(st.integers(1, 7)) for _ in shape), dtype=x.dtype.str[1:])
    modes, cval = [one_of(*MODES) for _ in shape], one_of(0, 2)
    origin = [data.draw(st.integers(-(n // 2), (n - 1) // 2)) for n in w.shape]
    rates, axis = (one_of(1, 2, 5), one_of(1, 3, 11)), one_of(*range(rank))
    size, padding, h = one_of("full", "same", "valid"), one_of(*EXTENSIONS), random(w.size)
    if x.dtype.kind == "i":
        w = w // 50
    calls = {
        "correlate": lambda x, p: p.ndimage.correlate(x, w, None, modes[0], cval, origin),
        "terms": lambda x, p: p.ndimage.laplace(x, None, modes, cval),
        "passes": lambda x, p: p.ndimage.sobel(x, axis, None, modes, cval),
        "gaussian": lambda x, p: p.ndimage.gaussian_laplace(1.0 * x, 1.5, None, modes, cval),
        "uniform": lambda x, p: p.ndimage.uniform_filter(1.0 * x, w.shape, None, modes, 1, origin),
        "signal": lambda x, p: p.signal.correlate(x, w, size),
        "upfirdn": lambda x, p: p.signal.upfirdn(h, x, *rates, axis, padding, cval),
        "poly": lambda x, p: p.signal.resample_poly(1.0 * x, *rates, axis, padtype=padding),
    }
    return x, calls[one_of(*calls)]


@settings(max_examples=30)
@given(st.data())
def test_any_filter_on_host_arrays(place, pieces, data):
    x, call = any_filter(data, data.draw(st.sampled_from([(2300,), (60, 45)])))
    pieces.clear()
    assert_same(found := call(x, cf), call(x, scipy))
    assert len(pieces) > 1 or np.array_equal(found, x)  # NumPy copies without pieces.


@settings(max_examples=80)
@given(st.data())
def test_any_filter_on_chunks_that_may_be_shorter_than_its_reach(monkeypatch, data):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    x, call = any_filter(data, data.draw(st.sampled_from([(40,), (7,), (12, 9)])))
    edges = (sorted(data.draw(st.sets(st.integers(1, n - 1), max_size=3))) for n in x.shape)
    chunks = [tuple(np.diff([0, *each, n])) for each, n in zip(edges, x.shape, strict=True)]
    found = call(da.from_array(x, chunks), cf)
    assert_same(found.compute(scheduler="sync"), call(x, scipy))


def test_wrap_reaches_the_other_end(monkeypatch):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    found = cf.ndimage.correlate1d(da.arange(1, 5001, chunks=700), [1, 0, -1], mode="wrap")
    assert found.chunks == ((*[700] * 7, 100),)
    assert found.compute().tolist() == [4998, *[-2] * 4998, 4998]


def test_a_part_of_a_lazy_result_reads_only_its_neighbours(monkeypatch):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    x, read = random(100), set()

    def noted(chunk, block_id=None):
        read.add(block_id[0])
        return chunk

    lazy = da.from_array(x, 10).map_blocks(noted, meta=x[:0])
    found = cf.signal.upfirdn([1.0, 2, 3], lazy, mode="line")
    assert not read
    assert_same(found[:5].compute(), scipy.signal.upfirdn([1.0, 2, 3], x, mode="line")[:5])
    assert read == {0, 1, 9}


def test_a_large_chunk_is_cut_again(pieces):
    x, modes = random(80, 70), ["wrap", "mirror"]
    found = cf.ndimage.gaussian_laplace(da.from_array(x, 40), 0.5, mode=modes)
    assert_same(found.compute(), scipy.ndimage.gaussian_laplace(x, 0.5, mode=modes))
    assert len(pieces) > 4


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_in_place(any_place, pieces, mode):
    x, w = random(50, 60), random(4, 3)
    wanted = scipy.ndimage.gaussian_filter(x, 0.5, mode=mode)
    assert cf.ndimage.gaussian_filter(x, 0.5, output=x, mode=mode) is x
    assert_same(x, wanted)
    assert all(height < 50 and width < 60 for height, width in pieces)
    wanted = scipy.ndimage.correlate(x, w, mode=mode, origin=(1, -1)) + x
    cf.ndimage.correlate(x, w, x, mode, origin=(1, -1), post=cf.Add(x))
    assert_same(x, wanted)
    assert len(pieces) > 20


@pytest.mark.parametrize("mode", ["line", "wrap"])
def test_resampling_with_what_lies_at_the_far_end(any_place, pieces, mode):
    x, h = random(1500), random(25)
    found = cf.signal.upfirdn(h, x, 3, 2, mode=mode)
    assert_same(found, scipy.signal.upfirdn(h, x, 3, 2, mode=mode))
    assert len(pieces) > 2


def test_paired_weights_are_cut_with_the_value(any_place, pieces):
    x, w, gain = random(30, 100), random(30, 9), random(30, 108)
    wanted = scipy.signal.fftconvolve(x, w, axes=1) * gain
    assert_same(cf.signal.fftconvolve(x, w, axes=1, post=cf.Mul(gain)), wanted)
    assert all(rows < 30 for rows, _ in pieces)
    lazy = cf.signal.fftconvolve(da.from_array(x, (16, 50)), da.from_array(w, 7), axes=1)
    assert_same(lazy.compute(scheduler="sync") * gain, wanted)


@pytest.mark.parametrize("name", ["convolve", "correlate"])
@pytest.mark.parametrize("mode", ["full", "valid"])
def test_weights_that_are_larger_than_the_value_are_cut(place, pieces, name, mode):
    x, w = random(4, 3), random(50, 60)
    wanted = getattr(scipy.signal, name)(x, w, mode)
    found = getattr(cf.signal, name)(x, w, mode, post=cf.Add(wanted))
    assert_same(found, 2 * wanted)
    assert len(pieces) > 4


def test_steps_and_unusual_arrays(place, pieces):
    x, gain = random(40, 50, dtype="i2"), random(50)
    out = np.full((50, 40), np.nan, ">f8").T
    cf.ndimage.gaussian_filter(x.astype(">i2")[::-1], 1, output=out, pre=cf.Mul(gain), post="relu")
    assert_same(out.astype("f8"), scipy.ndimage.gaussian_filter(x[::-1] * gain, 1).clip(0))
    assert len(pieces) > 2


def test_a_step_that_numpy_cannot_run_writes_nothing(pieces):
    x = random(50, 60)
    with pytest.raises(RuntimeError, match="needs a GPU"):
        cf.ndimage.uniform_filter(x, 3, x, post=cf.Elementwise("x + 1"))
    np.testing.assert_array_equal(x, random(50, 60))


@pytest.mark.parametrize("screen_kind", ["terminal", "notebook", "file"])
def test_progress_shows_only_where_somebody_looks(place, monkeypatch, screen_kind):
    screen = io.StringIO()
    screen.isatty = lambda: screen_kind == "terminal"
    modules = ["ipykernel"] if screen_kind == "notebook" else []
    monkeypatch.setattr(progress, "sys", SimpleNamespace(modules=modules))
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", np.inf)
    cf.ndimage.sobel(random(50, 60))
    assert not screen.getvalue()
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    cf.ndimage.sobel(random(50, 60))
    assert ("pieces" in screen.getvalue()) == (screen_kind != "file")
