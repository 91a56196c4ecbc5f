"""Eight threads make a process's first calls at once, each on a stream of its own."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import wraps

import numpy as np
import torch
from gradient_oracle import check_gradients
from layers import affine, layer
from oracle import check
from paths import Path

import cupy_fused as cf
from cupy_fused._runtime.gpu import cupy

THREADS = 8


def on_arrays_of(library, function):
    """The oracle works with tensors."""

    @wraps(function)
    def call(*arguments, **options):
        given = (library.asarray(a.numpy()) if torch.is_tensor(a) else a for a in arguments)
        result = function(*given, **options)
        return torch.from_numpy(result if library is np else result.get())

    return call


def work(path, start, number):
    """Pairs of threads share their shapes, and all share their kernels."""
    with_tensors, on_card = number % 2 == 0, path.place == "gpu"
    stream = nullcontext()
    if on_card and with_tensors:
        stream = torch.cuda.stream(torch.cuda.Stream())
    elif on_card:
        stream = cupy.cuda.Stream(non_blocking=True)
    source = path if with_tensors else Path("numpy")

    def checked(function, *arguments, **options):
        own = function if with_tensors else on_arrays_of(cupy if on_card else np, function)
        check(own, *arguments, **options, out=None)

    start.wait()
    with stream:
        for _ in range(5):
            batch = 2 + number // 4
            convolution = layer(source, (batch, 32, 20, 24), 32, (3, 3))
            checked(*convolution, post=["gelu", cf.GroupNorm(4)], precision="tf32")
            checked(cf.layer_norm, source.random(batch, 40_000), 40_000, *affine(source, 40_000))
            if with_tensors:
                check_gradients(cf.group_norm, path.random(batch, 8, 100), 2, *affine(path, 8))


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.setswitchinterval(1e-4)
    barrier = threading.Barrier(THREADS)
    with ThreadPoolExecutor(THREADS) as pool:
        done = list(
            pool.map(lambda number: work(Path(sys.argv[1]), barrier, number), range(THREADS))
        )
    print(len(done), "threads were right")
