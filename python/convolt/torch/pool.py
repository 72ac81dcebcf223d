"""The routes of max, average and adaptive average pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convolt.backends.protocol import Array, Backend
from convolt.ops.arguments import MAX_INTEGER
from convolt.ops.arrays import as_4d
from convolt.ops.geometry import Shape, adaptive_pool_geometry, avg_pool_geometry, max_pool_geometry
from convolt.torch.tensors import CACHE_ENTRIES, Layout, dense, readable, suggests_channels_last, supported

FEWEST_ELEMENTS = 2**13  # of the input; below it PyTorch is done before the arrays are set up

type Sizes = Sequence[int]
type Geometry = Callable[..., tuple[Any, ...]]


class _Plan(NamedTuple):
    windows: list[Any]  # what the geometry gives before the result's shape
    out: Layout
    grad_x: Layout


def maximum(
    backend: Backend, x: Tensor, kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,),
    dilation: Sizes = (1,), ceil_mode: bool = False,
) -> tuple[Tensor, Tensor] | None:  # fmt: skip
    plan = _sliding_plan(max_pool_geometry, x, None, kernel, stride, padding, tuple(dilation), ceil_mode)
    if plan is None:
        return None
    out, indices = plan.out.empty(x.dtype), plan.out.empty(torch.int64)
    backend.max_pool(_images(x), _images(out), _images(indices), *plan.windows)
    return out, indices


def maximum_backward(
    backend: Backend, grad_out: Tensor, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes,
    dilation: Sizes, ceil_mode: bool, indices: Tensor,
) -> Tensor | None:  # fmt: skip
    plan = _sliding_plan(max_pool_geometry, x, grad_out, kernel, stride, padding, tuple(dilation), ceil_mode)
    if plan is None or indices.dtype is not torch.int64 or indices.shape != grad_out.shape:
        return None
    grad_x = plan.grad_x.empty(x.dtype)
    try:
        backend.max_pool_grad(_images(grad_out), _images(indices), _images(grad_x))
    except ValueError:  # PyTorch skips an index of -1
        return None
    return grad_x


def average(
    backend: Backend, x: Tensor, kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,),
    ceil_mode: bool = False, count_include_pad: bool = True, divisor: int | None = None,
) -> Tensor | None:  # fmt: skip
    options = ceil_mode, count_include_pad, divisor
    plan = _sliding_plan(avg_pool_geometry, x, None, kernel, stride, padding, *options)
    return plan and _averaged(backend.avg_pool, x, plan.out, plan)


def average_backward(
    backend: Backend, grad_out: Tensor, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, *options: Any
) -> Tensor | None:
    plan = _sliding_plan(avg_pool_geometry, x, grad_out, kernel, stride, padding, *options)
    return plan and _averaged(backend.avg_pool_grad, grad_out, plan.grad_x, plan)


def adaptive(backend: Backend, x: Tensor, output_size: Sizes) -> Tensor | None:
    plan = _plan_for(adaptive_pool_geometry, x, None, tuple(output_size)) if len(output_size) == 2 else None
    return plan and _averaged(backend.avg_pool, x, plan.out, plan)


def adaptive_backward(backend: Backend, grad_out: Tensor, x: Tensor) -> Tensor | None:
    plan = _plan_for(adaptive_pool_geometry, x, grad_out, grad_out.shape[-2:])
    return plan and _averaged(backend.avg_pool_grad, grad_out, plan.grad_x, plan)


def _images(tensor: Tensor) -> Array:
    return as_4d(readable(tensor))


def _averaged(kernel: Callable[..., None], source: Tensor, layout: Layout, plan: _Plan) -> Tensor:
    out, (rows, columns) = layout.empty(source.dtype), plan.windows
    kernel(_images(source), _images(out), rows.table(), columns.table())
    return out


def _sliding_plan(
    geometry: Geometry, x: Tensor, grad_out: Tensor | None, kernel: Sizes, stride: Sizes, padding: Sizes,
    *options: Any,
) -> _Plan | None:  # fmt: skip
    # convolt allows padding up to half the dilated window, PyTorch only half the kernel.
    if not (kernel and padding) or 2 * padding[0] > kernel[0] or 2 * padding[-1] > kernel[-1]:
        return None
    return _plan_for(geometry, x, grad_out, tuple(kernel), tuple(stride) or None, tuple(padding), *options)


def _plan_for(geometry: Geometry, x: Tensor, grad_out: Tensor | None, *arguments: Any) -> _Plan | None:
    if x.numel() < FEWEST_ELEMENTS or not supported(x, grad_out):
        return None
    plan = _plan(geometry, x.shape, x.stride(), *arguments)
    return plan if plan and (grad_out is None or grad_out.shape == plan.out.shape) else None


@lru_cache(CACHE_ENTRIES)
def _plan(geometry: Geometry, shape: Shape, strides: Shape, *arguments: Any) -> _Plan | None:
    if len(shape) not in (3, 4) or shape[-2] * shape[-1] > MAX_INTEGER:  # the kernels count pixels in 32 bits
        return None
    try:
        *windows, out_shape = geometry(shape, *arguments)
    except (ValueError, MemoryError):
        return None
    order = suggests_channels_last(shape, strides)
    return None if 0 in out_shape else _Plan(windows, dense(out_shape, order), dense(shape, order))
