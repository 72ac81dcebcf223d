"""What the CUDA back end needs from PyTorch and from CuPy. It imports neither: the caller has."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from typing import Any, Protocol

from convolt.backends.protocol import Array

Layout = tuple[int, tuple[int, ...], tuple[int, ...]]  # address, shape, and strides in elements

_NO_CHANGE = nullcontext()


@cache
def dtype_name(dtype: Any) -> str:
    """As NumPy spells it."""
    return str(dtype).removeprefix("torch.")


class Library(Protocol):
    noun: str

    def device(self, array: Array) -> int: ...

    def layout(self, array: Array) -> Layout: ...

    def check(self, name: str, array: Array) -> None:
        """Raise if the array's memory alone is not all that a kernel has to know."""

    def empty(self, shape: tuple[int, ...], dtype: str, like: Array, channels_last: bool) -> Array:
        """On the device of `like`, from the library's pool, which reuses memory in the stream's order."""

    def on(self, device: int) -> AbstractContextManager[Any]:
        """Makes `device` the current one."""

    def stream(self, device: int) -> int: ...

    def written(self, array: Array) -> None: ...

    def reversed(self, array: Array) -> Array:
        """Along the first axis. It may be a copy."""


class Torch:
    noun = "PyTorch tensor"

    def __init__(self, module: Any) -> None:
        self.torch = module

    def device(self, array: Array) -> int:
        return int(array.get_device())

    def layout(self, array: Array) -> Layout:
        return array.data_ptr(), array.shape, array.stride()

    def check(self, name: str, array: Array) -> None:
        if array.layout is not self.torch.strided or array.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not a sparse or a nested one")
        if array.is_neg():
            raise ValueError(f"{name} is negated lazily: pass {name}.resolve_neg()")
        if array.requires_grad and self.torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, and autograd does not see convolt's functions: "
                f"pass {name}.detach(), or call under torch.no_grad()"
            )

    def empty(self, shape: tuple[int, ...], dtype: str, like: Array, channels_last: bool) -> Array:
        torch = self.torch
        order = torch.channels_last if channels_last else None
        try:
            return torch.empty(shape, dtype=getattr(torch, dtype), device=like.device, memory_format=order)
        except torch.cuda.OutOfMemoryError as error:
            raise MemoryError(str(error)) from error

    def on(self, device: int) -> AbstractContextManager[Any]:
        cuda = self.torch.cuda
        return _NO_CHANGE if device == cuda.current_device() else cuda.device(device)

    def stream(self, device: int) -> int:
        """By the call that Triton's launches use: the public one builds a Stream object each time."""
        return int(self.torch._C._cuda_getCurrentRawStream(device))

    def written(self, array: Array) -> None:
        self.torch.autograd.graph.increment_version(array)  # autograd may have saved the old contents

    def reversed(self, array: Array) -> Array:
        return array.flip(0)


class CuPy:
    """CuPy works on the current device, so that is where its arrays must be."""

    noun = "CuPy array"

    def __init__(self, module: Any) -> None:
        self.cupy = module

    def device(self, array: Array) -> int:
        return int(array.device.id)

    def layout(self, array: Array) -> Layout:
        return array.data.ptr, array.shape, tuple([step // array.itemsize for step in array.strides])

    def check(self, name: str, array: Array) -> None:
        if array.size and any(number % array.itemsize for number in (array.data.ptr, *array.strides)):
            raise ValueError(f"{name} must be aligned, and is not: pass a copy")
        if array.device.id != (current := self.cupy.cuda.runtime.getDevice()):
            raise ValueError(
                f"{name} is on GPU {array.device.id}, but CuPy's current device is {current}: "
                f"call under `with {name}.device:`"
            )

    def empty(self, shape: tuple[int, ...], dtype: str, like: Array, channels_last: bool) -> Array:
        if not channels_last:
            return self.cupy.empty(shape, dtype)
        images, channels, height, width = shape
        return self.cupy.empty((images, height, width, channels), dtype).transpose(0, 3, 1, 2)

    def on(self, device: int) -> AbstractContextManager[Any]:
        return _NO_CHANGE

    def stream(self, device: int) -> int:
        return int(self.cupy.cuda.get_current_stream().ptr)

    def written(self, array: Array) -> None:
        """CuPy keeps no count of changes."""

    def reversed(self, array: Array) -> Array:
        return array[::-1]


@lru_cache
def _library_of_type(kind: type) -> Library | None:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and issubclass(kind, torch.Tensor):
        return Torch(torch)
    return CuPy(cupy) if cupy and issubclass(kind, cupy.ndarray) else None


def library_of(value: object) -> Library | None:
    """None for anything but a CUDA array."""
    kind: type = type(value)
    library = _library_of_type(kind)
    return library if library and getattr(value, "is_cuda", True) else None
