"""Launches kernels of a user's own."""

import threading

import cupy
import numpy as np
import pytest
import torch

import cupy_fused as cf

pytestmark = pytest.mark.usefixtures("gpu_path")

SCALE = """
template <class T>
__global__ void scale(const T* x, T* y, int n, float by) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = float(x[i]) * by;
}
"""
LIBRARIES = {
    "cupy": cupy.asarray,
    "numpy": np.array,
    "big-endian": lambda a: a.astype(">f4"),
    "tensor": lambda a: torch.tensor(a, device="cuda"),
    "host tensor": torch.tensor,
}


def on_host(array):
    return array.cpu().numpy() if isinstance(array, torch.Tensor) else cupy.asnumpy(array)


def signed(*shape):
    return np.random.default_rng(0).integers(-50, 50, shape).astype("float32")


@pytest.fixture
def scale():
    return cf.Kernel(SCALE, "scale<float>")


@pytest.mark.parametrize("reader", LIBRARIES)
@pytest.mark.parametrize("writer", ["cupy", "numpy", "tensor"])
def test_any_array_and_any_view(scale, reader, writer):
    data = signed(30, 40)
    x = LIBRARIES[reader](data)
    for by in (5.0, 5, -2.0):
        y = LIBRARIES[writer](np.full((30, 40), np.nan, "float32"))
        scale(x, y, data.size, by, threads=data.size)
        np.testing.assert_array_equal(on_host(y), data * by)

    wanted = on_host(y).copy()
    wanted[1:21, ::4] = data[:10, ::2].T * 3
    scale(x[:10, ::2].T, y[1:21, ::4], 200, 3, threads=200)
    np.testing.assert_array_equal(on_host(y), wanted)


def test_a_reversed_view_in_place(scale):
    x = cupy.arange(10, dtype="float32")
    scale(x[::-2], x[::-2], 3, 2, threads=3)
    assert x.tolist() == [0, 1, 2, 3, 4, 10, 6, 14, 8, 18]


def test_jax_arrays_are_read_and_never_written(scale):
    x, y = pytest.importorskip("jax").numpy.asarray(signed(100)), cupy.empty(100, "float32")
    scale(x, y, 100, 2, threads=100)
    np.testing.assert_array_equal(y.get(), signed(100) * 2)
    with pytest.raises(ValueError, match="immutable"):
        scale(y, x, 100, 2, threads=100)


@pytest.mark.parametrize(
    ("name", "dtype"), [("half", torch.float16), ("__nv_bfloat16", torch.bfloat16)]
)
def test_half_types(name, dtype):
    headers = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n"
    x = torch.tensor(signed(1000), dtype=dtype, device="cuda")
    y = torch.full_like(x, torch.nan)
    cf.Kernel(headers + SCALE, f"scale<{name}>")(x, y, 1000, 0.5, threads=1000)
    assert torch.equal(y, x / 2)


def test_vectors_and_values_of_every_size():
    source = """#include <cuda_fp16.h>
    __global__ void f(char a, const float4* x, bool b, half c, float4* y, float4 d, double e,
                      int3 g, unsigned long long h) {
      const float4 v = x[threadIdx.x];
      y[threadIdx.x] = {v.x * a + b, v.y * float(c), v.z * d.w + g.z, v.w * float(e) + (h >> 62)};
    }"""
    kernel, data = cf.Kernel(source, "f"), signed(33)
    for start in (0, 0, 1):  # The last is not aligned.
        x, y = cupy.asarray(data)[start : start + 32], cupy.full(33, np.nan, "float32")
        settings = (0, 0, 0, 4), 0.25, (0, 0, 7), 2**64 - 1
        kernel(-3, x, True, 1.5, y[start : start + 32], *settings, grid=1, block=8)
        wanted = x.get().reshape(8, 4) * [-3, 1.5, 4, 0.25] + [1, 0, 7, 3]
        np.testing.assert_array_equal(y.get()[start : start + 32], wanted.ravel())


def test_three_axes_with_launch_bounds():
    source = """__global__ void __launch_bounds__(64) count(int* to, int3 n) {
      const int x = blockIdx.x * blockDim.x + threadIdx.x;
      const int y = blockIdx.y * blockDim.y + threadIdx.y;
      const int z = blockIdx.z * blockDim.z + threadIdx.z;
      if (x < n.x && y < n.y && z < n.z) atomicAdd(to + (z * n.y + y) * n.x + x, 1);
    }"""
    kernel = cf.Kernel(source, "count")
    for extent in ((70, 9, 5), (1, 3, 200), (3, 500, 1)):
        to = cupy.zeros(extent, "int32")
        kernel(to, extent, threads=extent)
        assert (to.get() == 1).all()


def test_shared_memory_and_the_modules_constants():
    source = """__constant__ float offset;
    extern "C" __global__ void mirror(float* x) {
      __shared__ float few[64];
      extern __shared__ float many[];
      few[threadIdx.x] = many[15000 + threadIdx.x] = x[threadIdx.x];
      __syncthreads();
      x[threadIdx.x] = few[63 - threadIdx.x] + many[15063 - threadIdx.x] + offset;
    }"""
    kernel, x = cf.Kernel(source, "mirror"), cupy.asarray(signed(64))
    cupy.ndarray(1, "float32", kernel.module.get_global("offset")).set(np.float32([3]))
    kernel(x, grid=1, block=64, shared_bytes=62_000)
    np.testing.assert_array_equal(x.get(), 2 * signed(64)[::-1] + 3)
    with pytest.raises(ValueError, match="shared_bytes may be"):
        kernel(x, grid=1, block=64, shared_bytes=1 << 20)


def test_a_kernel_without_parameters():
    kernel = cf.Kernel("__device__ int count; __global__ void f() { atomicAdd(&count, 1); }", "f")
    for _ in range(3):
        kernel(grid=2, block=5)
    assert cupy.ndarray(1, "int32", kernel.module.get_global("count")).get() == 30


def test_it_follows_the_tensors_stream_and_can_be_captured(scale):
    x, y = torch.ones(2, 1000, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in (2, 3):
            torch.cuda._sleep(20_000_000)
            scale(x.fill_(value), y, 1000, 2, threads=1000)
            assert (y == 2 * value).all()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        scale(x, y, 1000, 2, threads=1000)
    x.fill_(7)
    graph.replay()
    assert (y == 14).all()


def test_threads_share_a_kernel(scale):
    arrays = [cupy.ones(100, "float32") for _ in range(4)]

    def double(x, times):
        for _ in range(times):
            scale(x, x, 100, 2, threads=100)

    threads = [threading.Thread(target=double, args=(x, 20 + i)) for i, x in enumerate(arrays)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert [{*x.tolist()} for x in arrays] == [{2.0 ** (20 + i)} for i in range(4)]


def test_benchmark_lists_it(scale):
    def reference(x, y, n, by, threads):
        y[...] = x * by

    x, y = cupy.asarray(signed(1000)), cupy.zeros(1000, "float32")
    timing = cf.benchmark(scale, x, y, 1000, 2.0, threads=1000, reference=reference)
    assert timing.error == 0 and "scale<float>" in str(timing)
