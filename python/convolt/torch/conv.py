"""The routes of convolution: 1-D and 2-D, plain and transposed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from convolt.backends.protocol import Array, Backend, Window
from convolt.ops.geometry import Shape, conv_geometry, conv_transpose_geometry
from convolt.torch.tensors import (
    CACHE_ENTRIES,
    Layout,
    dense,
    factor,
    readable,
    suggests_channels_last,
    supported,
    view,
)

FEWEST_ELEMENTS = 256  # of input and weight together; below it there is nothing to win


class _Plan(NamedTuple):
    window: Window
    out: Layout
    grad_x: Layout
    grad_weight: Layout
    bias: Layout


def forward(
    backend: Backend, x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int],
    dilation: list[int], transposed: bool, output_padding: list[int], groups: int, *_cudnn_options: bool,
) -> Tensor | None:  # fmt: skip
    if not supported(x, weight, bias):
        return None
    plan = _plan_for(x, weight, stride, padding, dilation, transposed, output_padding, groups)
    if plan is None or (bias is not None and bias.shape != plan.bias.shape):
        return None
    out = plan.out.empty(x.dtype)
    convolve = backend.conv_input_grad if transposed else backend.conv
    addend = None if bias is None else readable(bias)
    convolve(
        _images(readable(x)),
        _images(factor(backend, weight)),
        addend,
        _images(view(out)),
        plan.window,
        groups,
        "auto",
    )
    return out


def backward(
    backend: Backend, grad_out: Tensor, x: Tensor, weight: Tensor, _bias_shape: list[int] | None,
    stride: list[int], padding: list[int], dilation: list[int], transposed: bool, output_padding: list[int],
    groups: int, needs: list[bool],
) -> tuple[Tensor | None, ...] | None:  # fmt: skip
    if not supported(grad_out, x, weight):
        return None
    plan = _plan_for(x, weight, stride, padding, dilation, transposed, output_padding, groups)
    if plan is None or grad_out.shape != plan.out.shape:
        return None
    grad, dtype, window = _images(readable(grad_out)), x.dtype, plan.window
    grad_x = grad_weight = grad_bias = bias_out = None
    if needs[0]:
        grad_x = plan.grad_x.empty(dtype)
        convolve = backend.conv if transposed else backend.conv_input_grad
        convolve(grad, _images(factor(backend, weight)), None, _images(view(grad_x)), window, groups, "auto")
    if needs[2]:
        grad_bias = plan.bias.empty(dtype)
        bias_out = view(grad_bias)
        if transposed or not needs[1]:  # otherwise the weight's gradient yields it on the way
            backend.channel_sum(grad, bias_out)
            bias_out = None
    if needs[1]:
        grad_weight = plan.grad_weight.empty(dtype)
        images = _images(readable(x))
        source, target = (grad, images) if transposed else (images, grad)
        backend.conv_weight_grad(source, target, _images(view(grad_weight)), bias_out, window, groups, "auto")
    return grad_x, grad_weight, grad_bias


def _images(array: Array) -> Array:
    """A 1-D signal is an image of height 1."""
    return array if array.ndim == 4 else array[:, :, None]


def _plan_for(
    x: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int], transposed: bool,
    output_padding: list[int], groups: int,
) -> _Plan | None:  # fmt: skip
    if x.numel() + weight.numel() < FEWEST_ELEMENTS:
        return None
    return _plan(
        x.shape, x.stride(), weight.shape, weight.stride(), transposed, groups,
        tuple(stride), tuple(padding), tuple(output_padding), tuple(dilation),
    )  # fmt: skip


@lru_cache(CACHE_ENTRIES)
def _plan(
    x_shape: Shape, x_strides: Shape, weight_shape: Shape, weight_strides: Shape, transposed: bool,
    groups: int, stride: Shape, padding: Shape, output_padding: Shape, dilation: Shape,
) -> _Plan | None:  # fmt: skip
    if len(x_shape) == len(weight_shape) == 3:
        return _signal_plan(
            Layout(x_shape, x_strides), Layout(weight_shape, weight_strides), transposed, groups,
            (1, *stride), (0, *padding), (0, *output_padding), (1, *dilation),
        )  # fmt: skip
    if len(x_shape) != 4 or len(output_padding) not in (1, 2) or (any(output_padding) and not transposed):
        return None
    try:
        window, out_shape = (
            conv_transpose_geometry(x_shape, weight_shape, stride, padding, output_padding, dilation, groups)
            if transposed
            else conv_geometry(x_shape, weight_shape, stride, padding, dilation, groups)
        )
    except (ValueError, MemoryError):
        return None
    order = suggests_channels_last(x_shape, x_strides) or suggests_channels_last(weight_shape, weight_strides)
    out, grad_x, grad_weight = (dense(shape, order) for shape in (out_shape, x_shape, weight_shape))
    return _Plan(window, out, grad_x, grad_weight, dense(out_shape[1:2]))


def _signal_plan(
    x: Layout, weight: Layout, transposed: bool, groups: int, *pairs: Sequence[int]
) -> _Plan | None:
    """PyTorch makes a 1-D input contiguous, so only the weight can ask for channels-last."""
    if any(len(pair) != 2 for pair in pairs):
        return None
    plan = _plan(*_with_height(dense(x.shape)), *_with_height(weight), transposed, groups, *pairs)
    if plan is None:
        return None
    out, grad_x, grad_weight = map(_without_height, (plan.out, plan.grad_x, plan.grad_weight))
    return plan._replace(out=out, grad_x=grad_x, grad_weight=grad_weight)


def _with_height(layout: Layout) -> Layout:
    (count, channels, length), (*outer, step) = layout
    return Layout((count, channels, 1, length), (*outer, length * step, step))


def _without_height(layout: Layout) -> Layout:
    shape, strides = (values[:2] + values[3:] for values in layout)
    return Layout(shape, strides)
