"""Memory orders. A dense array here is in C order or, if it is 4-D, channels-last."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt import backends
from convolt.backends.protocol import Backend
from convolt.ops import arrays

type Array = NDArray[Any]


def is_channels_last(x: Array) -> bool:
    """Whether `x` is 4-D, with its channels closest together. Where sizes of 1 leave it open, it is not."""
    return not x.flags.c_contiguous and x.ndim == 4 and arrays.is_channels_last(x)


def copied(x: Array, channels_last: bool, backend: Backend) -> Array:
    """A dense copy in the given order."""
    if x.ndim != 4:
        return x.copy()
    out: Array = backend.empty(x.shape, x, channels_last, False)
    backend.copy(x, out)
    return out


def arranged(x: Array, channels_last: bool, backend: Backend) -> Array:
    """`x` itself if it is dense in the given order, else a copy that is."""
    in_memory = x.transpose(0, 2, 3, 1) if channels_last and x.ndim == 4 else x
    return x if in_memory.flags.c_contiguous else copied(x, channels_last, backend)


def dense(x: Array, backend: Backend) -> Array:
    """`x` itself if it is dense, else a copy in the nearest order."""
    return x if x.flags.c_contiguous else arranged(x, is_channels_last(x), backend)


def empty_like(x: Array) -> Array:
    """A new array with the strides of `x`, whose elements lie without gaps in any order of the axes."""
    return np.ndarray(x.shape, x.dtype, backends.current().empty((x.size,), x, False, False), 0, x.strides)


def filled_like(x: Array, values: Any) -> Array:
    """`values` in a new array with the dtype and strides of `x`."""
    out = empty_like(x)
    out[...] = values
    return out


def real_array(name: str, values: Any) -> Array:
    """`values` as an array of booleans, integers or floats."""
    array: Array = arrays.as_array(name, values)
    return array


def working_dtype(x: Array) -> np.dtype[Any]:
    """float32, or float64 where that cannot hold the values of `x`."""
    return np.promote_types(x.dtype, np.float32)
