"""What `cf.Kernel` compiles, and what it refuses before anything runs. None of it needs a card."""

import logging

import cupy
import numpy as np
import pytest
import torch

import cupy_fused as cf
from cupy_fused._runtime import gpu

SCALE = """
extern "C" __global__ void scale(const float* __restrict__ x, float* y,  // in, out
                                 int n, float by) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] * by;
}
"""


@pytest.fixture(scope="module")
def scale():
    return cf.Kernel(SCALE, "scale")


def test_the_compiler_gives_the_types():
    source = """
    #include <cuda_fp16.h>
    #include <cupy/complex.cuh>
    #include "common/element.cuh"  // For Pack.
    #define T not_a_type
    typedef unsigned long long Count;
    enum class Mode : short { kPlain };
    namespace mine {
    template <class Number>
    __global__ void __launch_bounds__(64) all(
        const Number* a, volatile Count* b, const Real (*c)[3], Pack<Half, 4>* d, half2* e,
        complex<double>* f, const void* g, const __grid_constant__ int h, Mode i, dim3 j, bool) {}
    }"""
    assert repr(cf.Kernel(source, "mine::all<double>")) == (
        "<Kernel mine::all<double>: a (const double*), b (unsigned long long*), c (const float*), "
        "d (Pack<Half, 4>*), e (__half2*), f (complex<double>*), g (const void*), h (int), "
        "i (short), j (dim3), argument 11 (bool)>"
    )


def test_a_kernel_has_a_raw_module(scale):
    assert isinstance(scale.module, cupy.RawModule)


def test_the_source_may_choose_the_real_type_of_our_headers():
    source = 'using Real = double;\n#include "steps/functions.cuh"\n__global__ void f(Real* x) {}'
    assert "x (double*)" in repr(cf.Kernel(source, "f"))


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ('#include "common/bits.cuh"\n\n__global__ void f() { b = 1; }', "f", r'source\(3\).*"b"'),
        ("__global__ void f() {\n", "f", r'(?s)f does not compile.*expected a "}"'),
        ("template <class T> __global__ void f(T a) { a.x; }", "f<int>", r"source\(1\): error"),
        ("__global__ void f() {}", "g", "name must be one __global__ function.*'g'"),
        ("__device__ void f() {}", "f", "name must be one __global__ function"),
        ("template <class T> __global__ void f(T) {}", "f", "its arguments if it is a template"),
        ("struct P { int a; }; __global__ void f(P* p) {}", "f", r"p \(P\*\).*void\*"),
        ("struct Half { int a; }; __global__ void f(Half h) {}", "f", "h .*one by one"),
        ("kernels/scale.cu", "scale", "pass pathlib.Path"),
    ],
)
def test_a_source_that_is_refused(source, name, message):
    with pytest.raises(ValueError, match=message):
        cf.Kernel(source, name)


def test_an_edit_of_a_files_header_is_seen_and_only_compilations_are_logged(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CUPY_CACHE_IN_MEMORY", raising=False)
    caplog.set_level(logging.INFO, "cupy_fused")
    path, header = tmp_path / "mine.cu", tmp_path / "types.cuh"
    path.write_text('#include "types.cuh"\n#include "types.cuh"\n__global__ void f(Number x) {}')
    for number in ("float", "int", "float"):
        header.write_text(f"#pragma once\nusing Number = {number};\nstruct Once {{}};")
        assert f"x ({number})" in repr(cf.Kernel(path, "f"))
    assert [each.kernel for each in caplog.records] == ["f", "f"]
    assert all(each.seconds > 0 and "compiled f" in each.message for each in caplog.records)

    header.write_text("\nusing Number = nothing;")
    with pytest.raises(ValueError, match=r"types.cuh\(2\): error"):
        cf.Kernel(path, "f")


def frozen(array):
    array.flags.writeable = False
    return array


X = np.ones(4, "float32")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X.astype("float64")}, TypeError, r"x \(const float\*\).*float32, got float64"),
        ({"x": 1.0}, TypeError, "x .*array, got float"),
        ({"x": None}, TypeError, "x .*array, got NoneType"),
        ({"x": np.ma.array(X)}, TypeError, "x .*masked"),
        ({"x": torch.ones(4, requires_grad=True)}, TypeError, "x .*requires gradients"),
        ({"y": frozen(X.copy())}, ValueError, "y .*read-only"),
        ({"y": torch.ones(1).expand(4)}, ValueError, "y .*share memory"),
        ({"n": 2**31}, ValueError, r"n \(int\) cannot hold 2147483648"),
        ({"n": 2.5}, ValueError, r"n \(int\) cannot hold 2.5"),
        ({"n": float("nan")}, ValueError, "n .*cannot hold"),
        ({"n": "4"}, TypeError, "n .*number, got str"),
        ({"by": 1e39}, ValueError, r"by \(float\) cannot hold"),
        ({"by": 1j}, TypeError, "by .*real number, got complex"),
        ({"by": X}, TypeError, "by .*number, got ndarray"),
        ({"more": 1}, TypeError, "takes 4 arguments, got 5"),
    ],
)
def test_an_argument_that_is_refused(scale, changes, error, message):
    y = np.zeros(4, "float32")
    with pytest.raises(error, match=message):
        scale(*({"x": X, "y": y, "n": 4, "by": 2.0} | changes).values(), threads=4)
    assert not y.any()


@pytest.mark.parametrize(
    ("launch", "error", "message"),
    [
        ({}, TypeError, "either threads=, or grid= and block="),
        ({"grid": 1}, TypeError, "grid= and block="),
        ({"threads": 4, "grid": 1, "block": 4}, TypeError, "either"),
        ({"threads": 4.0}, TypeError, "threads must be an integer"),
        ({"threads": (1, 1, 1, 4)}, ValueError, "threads must have 1 to 3"),
        ({"threads": -1}, ValueError, "threads .*at least 0"),
        ({"grid": 1, "block": 0}, ValueError, "block .*at least 1"),
        ({"threads": 4, "shared_bytes": -1}, ValueError, "shared_bytes"),
    ],
)
def test_a_launch_that_is_refused(scale, launch, error, message):
    with pytest.raises(error, match=message):
        scale(X, X.copy(), 4, 2.0, **launch)


def test_a_launch_without_a_card_says_why(scale, monkeypatch):
    monkeypatch.setattr(gpu, "why_no_gpu", lambda: "there is none")
    with pytest.raises(RuntimeError, match="needs a GPU, but there is none"):
        scale(X, X.copy(), 4, 2.0, threads=4)


def test_an_include_within_a_comment_is_none():
    line = '#include "common/element.cuh"\n'
    source = f"// a/*\n/* off\n{line}*/\n{line}__global__ void clear(Half* x) {{}}"
    assert repr(cf.Kernel(source, "clear")) == "<Kernel clear: x (Half*)>"
