"""Checks a lazy call as any other, by the shapes and types of its Dask arrays."""

from collections.abc import Callable
from dataclasses import replace
from math import isnan
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import tokenize

from .._large.dask import Given, graph_of
from .._plan import H100
from .._plan.code import Code
from .._plan.norm import kernels
from .._problem.layout import dense_strides, in_bytes
from .._problem.operations import Expression
from .._problem.problem import Problem
from .._problem.values import Node
from .._runtime import Array, Prepared, modules, view_of
from .._runtime.gpu import cupy, using
from .._runtime.libraries import CUPY, numpy_type
from .checks import Checker
from .signature import Signature


def lazy_result(check: Callable[[Checker], Prepared], x: da.Array, out: object) -> da.Array:
    if out is not None:
        raise ValueError(
            "out= cannot be used with a Dask x, whose result is lazy; "
            "pass the result to dask.array.store"
        )
    signature = _LazySignature()
    prepared = check(Checker(signature, x, merges_views=False))
    problem = prepared.problem
    assert isinstance(problem, Problem) and prepared.result is not None
    if problem.updated_slots():
        raise ValueError(
            "a lazy call on a Dask x cannot update running_mean and running_var; pass None "
            "for both to use the batch's own statistics, or switch their updating off"
        )
    if cupy is not None:
        _compile([node for _, node in problem.nodes_of(Expression)], problem.real)
    arguments = [_for_graph(signature.names[i], signature.arrays[i]) for i in prepared.slots]
    return graph_of(problem, prepared.scalars, arguments, len(prepared.result.shape))


class _LazySignature(Signature):
    def __init__(self) -> None:
        super().__init__(())
        self.names: dict[int, str] = {}

    def index_of(self, name: str, source: object) -> int:
        is_lazy = isinstance(source, da.Array)
        index = self._add_lazy(name, source) if is_lazy else super().index_of(name, source)
        self.names.setdefault(index, name)
        return index

    def _add_lazy(self, name: str, source: Any) -> int:
        if any(map(isnan, source.shape)):
            raise ValueError(f"{name} has chunks of unknown size; call .compute_chunk_sizes()")
        chunk = view_of(f"each chunk of {name}", meta_from_array(source, ndim=1))
        strides = in_bytes(dense_strides(source.shape), chunk.dtype)
        whole = replace(chunk, source=source, shape=source.shape, strides=strides, writable=True)
        self.arrays.append(whole)
        return len(self.arrays) - 1


def _compile(expressions: list[Node], dtype: str) -> None:
    """Needs no card, and any card's compiler finds the same mistakes."""
    real = "double" if dtype == "float64" else "float"
    modules.check_expressions(kernels.Apply(steps=Code(tuple(expressions)), real=real), H100)


def _for_graph(name: str, array: Array) -> Given:
    """The graph outlives the call and may run on any stream, so it gets finished copies."""
    copy: Any
    if isinstance(array.source, da.Array):
        copy, values = array.source, (array.source.name, array.source.chunks)
    elif array.device is None:
        copy = array.as_numpy().copy()
        values = _bytes_of(copy)
        if array.dtype == "bfloat16":
            copy = copy.view(numpy_type(array.dtype))
    else:
        with using(array.device):
            cupy.cuda.runtime.deviceSynchronize()
            copy = (array.source if array.library is CUPY else cupy.from_dlpack(array.owner)).copy()
            values = _bytes_of(copy.get())
            cupy.cuda.runtime.deviceSynchronize()
    form = array.shape, array.dtype, array.swapped, array.device
    return Given(name, copy, tokenize(values, form))


def _bytes_of(array: np.ndarray) -> Any:
    """In the order of its indices. Dask's token would be the same for an array's transpose."""
    return array.ravel().view("uint8")
