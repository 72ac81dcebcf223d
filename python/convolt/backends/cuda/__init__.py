"""The CUDA back end: the primitives, on the device and the stream of the caller's arrays."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from convolt.backends.cuda.libraries import dtype_name, library_of
from convolt.backends.protocol import Algorithm, Array, Window

__all__ = ["CudaBackend", "extension", "library_of", "summary"]


@cache
def extension() -> Any:
    """Raises RuntimeError where convolt was built without CUDA, or no GPU can be reached."""
    try:
        module = importlib.import_module("convolt._cuda")
    except ModuleNotFoundError:
        raise RuntimeError(
            "convolt was built without CUDA. To add it, install the CUDA toolkit and run "
            "`pip install . -C cmake.define.CONVOLT_CUDA=ON` in a clone of convolt."
        ) from None
    try:
        module.devices()
    except RuntimeError as error:
        raise RuntimeError(
            f"convolt cannot reach a GPU: check that there is one, with a recent NVIDIA driver. {error}"
        ) from None
    return module


def summary() -> str | bool:
    """The GPUs' names, or False where there are none for convolt."""
    try:
        devices = extension().devices()
    except RuntimeError:
        return False
    return ", ".join(f"{name} (sm_{major}{minor})" for name, major, minor in devices) or False


class Outline(np.ndarray[Any, Any]):
    """A device array's address, shape and strides, for NumPy's checks. Its elements must never be read."""

    def __repr__(self) -> str:
        return f"Outline(shape={self.shape}, strides={self.strides})"

    __str__ = __repr__


class CudaBackend:
    """For the arrays of one call. All must share the library and the device of its first CUDA array."""

    name = "cuda"

    def __init__(self, names: Sequence[str], values: Sequence[Any]) -> None:
        for name, value in zip(names, values, strict=True):
            if library := library_of(value):
                self.first_name, self.first, self.library = name, value, library
                break
        self.device = self.library.device(self.first)
        self.kernels = extension()
        for name, value in zip(names, values, strict=True):
            if value is not None or name != "bias":
                self.check(name, value)

    def check(self, name: str, value: Any, dtype: str = "float32") -> None:
        library = self.library
        if type(library_of(value)) is not type(library):
            raise TypeError(
                f"{name} must be a {library.noun} on the GPU, as {self.first_name} is, got "
                f"{type(value).__module__}.{type(value).__name__}{'' if library_of(value) else ' on the CPU'}"
            )
        if (device := library.device(value)) != self.device:
            raise ValueError(
                f"{name} must be on GPU {self.device}, as {self.first_name} is, got GPU {device}"
            )
        if dtype_name(value.dtype) != dtype:
            raise TypeError(f"{name} must have dtype {dtype} on a GPU, got {dtype_name(value.dtype)}")
        library.check(name, value)

    def outline(self, array: Array) -> Array:
        if isinstance(array, Outline):
            return array
        address, shape, strides = self.library.layout(array)
        dtype = np.dtype(dtype_name(array.dtype))
        interface = {
            "version": 3,
            "data": (address or dtype.itemsize, False),  # an empty array may have none
            "typestr": dtype.str,
            "shape": tuple(shape),
            "strides": tuple(step * dtype.itemsize for step in strides),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(Outline)

    def _scratch(self, size: int) -> tuple[Array, int]:
        memory = self.library.empty((size,), "uint8", self.first, False)
        return memory, self.library.layout(memory)[0]

    def _run(
        self, kernel: Any, inputs: Sequence[Array | None], outputs: Sequence[Array | None], *settings: Any
    ) -> None:
        library = self.library
        layouts = [None if array is None else library.layout(array) for array in (*inputs, *outputs)]
        with library.on(self.device):
            kernel(self.device, library.stream(self.device), self._scratch, *layouts, *settings)
        for array in outputs:
            if array is not None:
                library.written(array)

    def empty(self, shape: tuple[int, ...], like: Array, channels_last: bool, indices: bool, /) -> Array:
        return self.library.empty(shape, "int64" if indices else "float32", self.first, channels_last)

    def conv(
        self, x: Array, weight: Array, bias: Array | None, out: Array,
        window: Window, groups: int, algorithm: Algorithm, /,
    ) -> None:  # fmt: skip
        self._run(self.kernels.conv, (x, weight, bias), (out,), window, groups, algorithm)

    def conv_input_grad(
        self, grad_out: Array, weight: Array, bias: Array | None, out: Array,
        window: Window, groups: int, algorithm: Algorithm, /,
    ) -> None:  # fmt: skip
        self._run(self.kernels.conv_input_grad, (grad_out, weight, bias), (out,), window, groups, algorithm)

    def conv_weight_grad(
        self, x: Array, grad_out: Array, out: Array, bias_out: Array | None,
        window: Window, groups: int, algorithm: Algorithm, /,
    ) -> None:  # fmt: skip
        self._run(self.kernels.conv_weight_grad, (x, grad_out), (out, bias_out), window, groups, algorithm)

    def channel_sum(self, x: Array, out: Array, /) -> None:
        self._run(self.kernels.channel_sum, (x,), (out,))

    def conv_plan(
        self, x: Array, weight: Array, out_shape: tuple[int, ...],
        window: Window, groups: int, algorithm: Algorithm, /,
    ) -> tuple[str, str, int]:  # fmt: skip
        layouts = map(self.library.layout, (x, weight))
        plan: tuple[str, str, int] = self.kernels.conv_plan(*layouts, out_shape, window, groups, algorithm)
        return plan

    def max_pool(self, x: Array, out: Array, indices: Array | None, window: Window, /) -> None:
        self._run(self.kernels.max_pool, (x,), (out, indices), window)

    def max_pool_grad(self, grad_out: Array, indices: Array, out: Array, /) -> None:
        self._run(self.kernels.max_pool_grad, (grad_out, indices), (out,))

    def avg_pool(self, x: Array, out: Array, rows: Array, columns: Array, /) -> None:
        self._run(self.kernels.avg_pool, (x,), (out,), rows, columns)

    def avg_pool_grad(self, grad_out: Array, out: Array, rows: Array, columns: Array, /) -> None:
        self._run(self.kernels.avg_pool_grad, (grad_out,), (out,), rows, columns)

    def gemm(self, a: Array, b: Array, out: Array, alpha: float, beta: float, /) -> None:
        self._run(self.kernels.gemm, (a, b), (out,), alpha, beta)
