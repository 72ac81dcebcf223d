"""Tensors as NumPy views, and new tensors with the strides that PyTorch would give them."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from convolt.backends.protocol import Array, Backend
from convolt.ops.geometry import Shape

CACHE_ENTRIES = 1024  # of each cache of plans

_CPU = torch.device("cpu")
_FLOATS = torch.float32, torch.float64
_export = torch._C._to_dlpack_versioned


class _Exporter(tuple[Tensor]):
    """`Tensor.__dlpack__` without its checks, which refuse a tensor that requires a gradient."""

    def __dlpack__(self, **_: Any) -> Any:
        return _export(self[0])


def view(tensor: Tensor) -> Array:
    """The tensor's memory as an array. `Tensor.numpy()` would forbid resizing its storage ever after."""
    return np.from_dlpack(_Exporter((tensor,)))


def readable(tensor: Tensor) -> Array:
    """`view`, but of a copy if the elements are not aligned, as in some memory-mapped model files."""
    return view(tensor.clone() if tensor.data_ptr() % tensor.itemsize else tensor)


def factor(backend: Backend, tensor: Tensor) -> Array:
    """Filters or a matrix to multiply by, which the native back end reads at any address."""
    return view(tensor) if backend.name == "native" else readable(tensor)


def supported(first: Tensor, *others: Tensor | None) -> bool:
    """Whether all hold floats of one type that the kernels have, and none is empty."""
    dtype = first.dtype
    if dtype not in _FLOATS:
        return False
    for tensor in first, *others:
        # The address is 0 where a tensor is empty or its storage has been freed.
        if tensor is not None and (tensor.dtype is not dtype or not tensor.data_ptr()):
            return False
    return True


class Layout(NamedTuple):
    shape: Shape
    strides: Shape

    def empty(self, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=dtype, device=_CPU)


@lru_cache(CACHE_ENTRIES)
def dense(shape: Shape, channels_last: bool = False) -> Layout:
    """Only four axes can be `channels_last`."""
    strides, step = [0] * len(shape), 1
    for axis in (1, 3, 2, 0) if channels_last else reversed(range(len(shape))):
        strides[axis] = step
        step *= shape[axis]
    return Layout(tuple(shape), tuple(strides))


def suggests_channels_last(shape: Shape, strides: Shape) -> bool:
    """The rule of ATen's `suggest_memory_format`, which heeds the strides of axes of size 1 too."""
    if len(shape) != 4 or strides[1] == 0:
        return False
    extent = 0
    for axis in 1, 3, 2, 0:
        if strides[axis] < extent or (axis == 0 and extent == strides[1]):
            return False
        extent = strides[axis] * shape[axis]
    return True
