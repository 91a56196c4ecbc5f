"""The way in for every filter. It does only what a call's signature cannot remember."""

import warnings
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from ..._problem.layout import COMPLEX_TYPES, ITEM_SIZES
from ..._runtime import is_array, library_of, overlap, view_of
from ...steps import Steps
from ..entry import Describe, Diversion, call
from . import separable
from .results import Output, promoted

_PLAIN = frozenset((int, float, complex, bool, str, type(None)))
_TYPE_NAMES = (type, str, np.dtype)


class UnknownTypeError(TypeError, ValueError, RuntimeError):
    """SciPy raises any of the three, depending on the filter and on the type."""


def filtered(
    describe: Describe,
    x: Any,
    weights: Any,
    settings: tuple[Any, ...],
    pre: Steps,
    post: Steps,
    output: Any = None,
    promotes: bool = False,
) -> Any:
    """`weights` come from `as_weights`. With `promotes`, a real `output` type may turn complex."""
    x = as_array(x)
    if not _PLAIN.issuperset(map(type, settings)):
        settings = _plain(settings)
    if output is None:
        return call(describe, (x, None, pre, post, None, weights, *settings))
    kind: type = type(output)
    if _is_type(kind):
        dtype = _asked_type(output, (x, weights) if promotes else ())
        return call(describe, (x, None, pre, post, (dtype, None), weights, *settings))

    output = as_array(output, "output")
    form: Output = type_of(output, "output"), shape_of(output, "output")
    arguments = pre, post, form, weights, *settings
    try:
        return call(describe, (x, output, *arguments))
    except overlap.OverlapError:
        result = call(describe, (x, None, *arguments))
    if library_of(type(result)) is not library_of(type(output)):  # type: ignore[arg-type]
        return call(separable.copy, (result, output, (), (), form, None))
    output[...] = result
    return output


def as_array(data: Any, name: str = "the input") -> Any:
    """Lists, numbers and whatever else only NumPy can read become its arrays."""
    kind: type = type(data)
    if kind is not np.ndarray and (
        is_array(kind) or isinstance(data, Diversion) or hasattr(kind, "__dask_graph__")
    ):
        return data
    array = np.asarray(data)
    if _name_of(array.dtype) not in ITEM_SIZES:
        raise UnknownTypeError(
            f"{name} must hold bools, integers, or real or complex numbers with parts of at most "
            f"64 bits; got a {kind.__name__} that makes an array of {array.dtype}"
        )
    return array


def as_weights(data: Any, name: str) -> Any:
    """An array without axes would be taken for a number, so it gets one, and a tuple around it."""
    weights = as_array(data, name)
    return (weights[None],) if getattr(weights, "shape", None) == () else weights


def type_of(array: Any, name: str) -> str:
    return _name_of(array.dtype) if hasattr(array, "dtype") else view_of(name, array).dtype


def shape_of(array: Any, name: str) -> tuple[int, ...]:
    return tuple(array.shape) if hasattr(array, "shape") else view_of(name, array).shape


def _plain(setting: Any) -> Any:
    """A signature knows an array only by its layout, so one that is a setting becomes a tuple."""
    if type(setting) in _PLAIN:
        return setting
    if isinstance(setting, (np.ndarray, np.generic)):
        setting = setting.tolist()
    if isinstance(setting, (str, bytes)) or getattr(setting, "shape", None) == ():
        return setting
    if type(setting) is tuple or isinstance(setting, Iterable):
        return tuple([each if type(each) in _PLAIN else _plain(each) for each in setting])
    return setting


def _is_type(kind: type) -> bool:
    """Whether an `output` of this class names a type. PyTorch's class is called dtype too."""
    return kind.__name__ == "dtype" or (not is_array(kind) and issubclass(kind, _TYPE_NAMES))


def _name_of(dtype: Any) -> str:
    """torch.compile follows this module, and would warn of any cache on a tensor's way."""
    is_pytorchs = type(dtype).__module__ == "torch"
    return str(dtype).removeprefix("torch.") if is_pytorchs else _numpy_name(dtype)


@lru_cache(maxsize=64)
def _numpy_name(dtype: Any) -> str:
    return np.dtype(dtype).name


def _asked_type(output: Any, factors: tuple[Any, ...]) -> str:
    dtype = _name_of(output)
    if isinstance(output, str):
        if not np.issubdtype(output, np.number):
            raise RuntimeError(f"output must name a type of numbers, got {output!r}")
    elif dtype not in COMPLEX_TYPES and any(map(_is_complex, factors)):
        dtype = promoted(dtype, "complex64")
        warnings.warn(f"promoting specified output dtype to complex: {dtype}", stacklevel=4)
    return dtype


def _is_complex(factor: Any) -> bool:
    if isinstance(factor, Diversion):
        return _is_complex(factor.x)
    array = factor[0] if type(factor) is tuple else factor
    return array is not None and type_of(array, "input") in COMPLEX_TYPES
