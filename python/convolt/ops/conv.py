"""Convolution, its gradients, and the plan behind it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from convolt.backends.protocol import Algorithm, Array, Primitives
from convolt.ops.arguments import IntOrPair, Padding, choice, three_flags
from convolt.ops.arrays import as_4d, check_shape, is_channels_last, prepare, result, split_out
from convolt.ops.geometry import Shape, conv_geometry
from convolt.ops.padding import PADDING_MODES, Border

ALGORITHMS = ("auto", "direct", "winograd")

type Gradients = tuple[Array, Array, Array]  # of x, weight and bias; None where not needed


def conv2d(
    x: Array, weight: Array, bias: Array | None = None,
    stride: IntOrPair = 1, padding: Padding = 0, dilation: IntOrPair = 1, groups: int = 1, *,
    padding_mode: str = "zeros", algorithm: Algorithm = "auto", out: Array | None = None,
) -> Array:  # fmt: skip
    """Cross-correlate `x`, `(N, C, H, W)` or `(C, H, W)`, with `weight`, `(K, C / groups, kh, kw)`.

    Adds `bias`, `(K,)`, and returns `(N, K, OH, OW)` or `(K, OH, OW)` in the memory order of `x`.
    A plain `(H, W)` image takes a `(kh, kw)` filter.

    >>> conv2d([[1, 2, 4], [8, 16, 32]], [[-1, 1]])
    array([[ 1.,  2.],
           [ 8., 16.]])
    """
    backend, inputs = prepare(("x", "weight", "bias"), x, weight, bias)
    x, weight, bias = inputs
    window, shape = conv_geometry(x.shape, weight.shape, stride, padding, dilation, groups)
    choice("algorithm", algorithm, ALGORITHMS)
    choice("padding_mode", padding_mode, PADDING_MODES)
    bias = checked_bias(bias, shape)
    if len(shape) < 4:
        x, weight = as_4d(x), as_4d(weight)
    y = result(backend, out, shape, is_channels_last(x, weight), inputs)
    if padding_mode != "zeros":
        border = Border(x.shape, window, padding, padding_mode)
        x, window = border.pad(backend, x), border.window
    backend.conv(x, weight, bias, as_4d(y), window, int(groups), algorithm)
    return y


def conv2d_backward(
    grad_out: Array, x: Array, weight: Array,
    stride: IntOrPair = 1, padding: Padding = 0, dilation: IntOrPair = 1, groups: int = 1, *,
    padding_mode: str = "zeros", needs: Sequence[bool] = (True, True, True), algorithm: Algorithm = "auto",
    out: Sequence[Array | None] | None = None,
) -> Gradients:  # fmt: skip
    """The gradients of `conv2d`'s `x`, `weight` and `bias`, from `grad_out` of its result's shape.

    A gradient that `needs` leaves out is None, and is not computed.

    >>> conv2d_backward([[1, 1]], [[1, 2, 4]], [[-1, 1]])
    (array([[-1.,  0.,  1.]]), array([[3., 6.]]), array([2.]))
    """
    backend, inputs = prepare(("grad_out", "x", "weight"), grad_out, x, weight)
    grad_out, x, weight = inputs
    window, shape = conv_geometry(x.shape, weight.shape, stride, padding, dilation, groups)
    choice("algorithm", algorithm, ALGORITHMS)
    choice("padding_mode", padding_mode, PADDING_MODES)
    check_shape("grad_out", grad_out, shape)
    grad_x, grad_weight, grad_bias = gradients(backend, out, needs, inputs)
    grad_out, x, weight, groups = as_4d(grad_out), as_4d(x), as_4d(weight), int(groups)
    border = None if padding_mode == "zeros" else Border(x.shape, window, padding, padding_mode)
    window = border.window if border else window

    if grad_x is not None:
        target = border.empty(backend, x) if border else as_4d(grad_x)
        backend.conv_input_grad(grad_out, weight, None, target, window, groups, algorithm)
        if border:
            border.fold(target, as_4d(grad_x))
    if grad_weight is not None:
        source = border.pad(backend, x) if border else x
        backend.conv_weight_grad(source, grad_out, as_4d(grad_weight), grad_bias, window, groups, algorithm)
    elif grad_bias is not None:
        backend.channel_sum(grad_out, grad_bias)
    return grad_x, grad_weight, grad_bias


class Plan(NamedTuple):
    """What `conv2d` would do."""

    algorithm: str  # "direct" or "winograd"
    variant: str
    output_shape: Shape
    scratch_bytes: int


def explain(
    x: Array, weight: Array,
    stride: IntOrPair = 1, padding: Padding = 0, dilation: IntOrPair = 1, groups: int = 1, *,
    algorithm: Algorithm = "auto",
) -> Plan:  # fmt: skip
    """The plan of `conv2d` for these arguments, on the current back end and threads. Computes nothing.

    >>> plan = explain([[1, 2, 4], [8, 16, 32]], [[-1, 1]])
    >>> plan.algorithm, plan.output_shape
    ('direct', (2, 2))
    """
    backend, (x, weight) = prepare(("x", "weight"), x, weight)
    window, shape = conv_geometry(x.shape, weight.shape, stride, padding, dilation, groups)
    choice("algorithm", algorithm, ALGORITHMS)
    chosen, variant, scratch_bytes = backend.conv_plan(
        as_4d(x), as_4d(weight), (1, 1, *shape)[-4:], window, int(groups), algorithm
    )
    return Plan(chosen, variant, shape, scratch_bytes)


def _bias_shape(out_shape: Shape) -> Shape:
    return out_shape[-3:-2] or (1,)


def checked_bias(bias: Array | None, out_shape: Shape) -> Array | None:
    if bias is None or bias.shape == _bias_shape(out_shape):
        return bias
    if len(out_shape) == 2 and bias.ndim == 0:
        return bias[None]
    check_shape("bias", bias, _bias_shape(out_shape))
    return bias


def gradients(backend: Primitives, out: Any, needs: Any, inputs: Sequence[Array]) -> list[Array]:
    """The arrays for the gradients that `needs` asks for. `inputs` are `grad_out`, `x` and `weight`."""
    grad_out, x, weight = inputs
    shapes = x.shape, weight.shape, _bias_shape(grad_out.shape)
    orders = is_channels_last(as_4d(x), as_4d(weight)), is_channels_last(as_4d(weight)), False
    arrays: list[Array] = []
    for need, given, shape, order in zip(three_flags(needs), split_out(out, 3), shapes, orders, strict=True):
        arrays.append(result(backend, given, shape, order, (*inputs, *arrays)) if need else None)
    return arrays
