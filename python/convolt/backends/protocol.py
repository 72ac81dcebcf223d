"""What a back end provides, in two tiers.

`Primitives` is all that the public functions need. `Extras` is what the layers need on top.

Arguments arrive checked. Arrays share one floating dtype (indices are int64), are aligned and in
native byte order, and may have any strides, negative and zero included. Images are 4-D
`(N, C, H, W)` and weights `(K, C / groups, kh, kw)`. Any size may be 0. The caller owns each `out`,
which is dense in some order, overlaps no input unless a method allows it, and is overwritten.
The native back end also reads a convolution's weight and the factors of `gemm` at unaligned addresses.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, Protocol

type Array = Any  # a NumPy array, or a device array for a back end that runs on one
type Algorithm = Literal["auto", "direct", "winograd"]
type Activation = Literal["identity", "relu", "sigmoid", "tanh"]


class Window(NamedTuple):
    """Tap `t` of output row `i` reads input row `i * stride_h + t * dilation_h - pad_top`.

    Columns go likewise. The padding at the far end follows from the output's size.
    """

    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    dilation_h: int
    dilation_w: int
    pad_top: int
    pad_left: int


class Primitives(Protocol):
    name: str

    def empty(self, shape: tuple[int, ...], like: Array, channels_last: bool, indices: bool, /) -> Array:
        """A new array of `like`'s kind and dtype (int64 for `indices`). Only 4-D is `channels_last`."""

    def conv(
        self, x: Array, weight: Array, bias: Array | None, out: Array,
        window: Window, groups: int, algorithm: Algorithm, /,
    ) -> None:  # fmt: skip
        """Cross-correlate `x`, padded with zeros. "winograd" raises ValueError where it does not apply."""

    def conv_input_grad(
        self, grad_out: Array, weight: Array, bias: Array | None, out: Array,
        window: Window, groups: int, algorithm: Algorithm, /,
    ) -> None:  # fmt: skip
        """The gradient of `conv`'s `x`, plus a bias: this is also the transposed convolution."""

    def conv_weight_grad(
        self, x: Array, grad_out: Array, out: Array, bias_out: Array | None,
        window: Window, groups: int, algorithm: Algorithm, /,
    ) -> None:  # fmt: skip
        """The gradient of `conv`'s weight, and of its bias where `bias_out` is given."""

    def channel_sum(self, x: Array, out: Array, /) -> None:
        """The sum over all axes but the channels: a bias gradient on its own."""

    def conv_plan(
        self, x: Array, weight: Array, out_shape: tuple[int, ...],
        window: Window, groups: int, algorithm: Algorithm, /,
    ) -> tuple[str, str, int]:  # fmt: skip
        """What `conv` would do: "direct" or "winograd", a line on the variant, and scratch bytes.

        Reads only the shape, strides and dtype of `x`.
        """

    def max_pool(self, x: Array, out: Array, indices: Array | None, window: Window, /) -> None:
        """The first maximum of each window, padding left out; a NaN beats everything before it.

        `indices` has `out`'s order and gets `row * W + column`. Every window holds a cell of `x`.
        """

    def max_pool_grad(self, grad_out: Array, indices: Array, out: Array, /) -> None:
        """Add each gradient at its index. An index out of range raises ValueError, and spoils `out`."""

    def avg_pool(self, x: Array, out: Array, rows: Array, columns: Array, /) -> None:
        """Sum each window and divide it by its row's divisor times its column's.

        `rows` and `columns` are C-ordered int64 NumPy tables with a `(start, stop, divisor)` for each
        output. Starts and stops lie within `x` and never decrease; no divisor is 0.
        """

    def avg_pool_grad(self, grad_out: Array, out: Array, rows: Array, columns: Array, /) -> None:
        """The gradient of `avg_pool`'s `x`, from the same tables."""

    def gemm(self, a: Array, b: Array, out: Array, alpha: float, beta: float, /) -> None:
        """`out = alpha * a @ b + beta * out` in 2-D. With a `beta` of 0, `out` is not read."""


class Extras(Protocol):
    """Steps of a network. Arrays of one shape in a call are dense and share their order.

    The exceptions are `copy`, and the `x` and `weight` of a convolution. ReLU keeps NaN.
    """

    def copy(self, x: Array, out: Array, /) -> None:
        """Copy between 4-D arrays in any two orders."""

    def pack(
        self, x: Array, weight: Array, out_shape: tuple[int, ...], channels_last: bool,
        window: Window, groups: int, cached: bool, pool: bool, /,
    ) -> object:  # fmt: skip
        """Prepare `weight` for `conv_fused` on inputs of `x`'s shape and strides.

        `out_shape` is the result's shape before any `pool`, and `channels_last` its likely order.
        `cached` says that the whole model's packed weights stay in the processor's cache between calls; if
        not, a compact form may win. `weight` must not change afterwards. Many threads may use the result.
        """

    def conv_fused(
        self, x: Array, weight: Array, bias: Array | None, out: Array, window: Window, groups: int,
        packed: object | None, add: Array | None, relu: bool, pool: bool, /,
    ) -> None:  # fmt: skip
        """`conv`, then in this order: `add`, ReLU, and max pooling 2x2 at stride 2.

        `pool` needs a convolution with even output sides and no `add`; `out` has the pooled shape.
        """

    def conv_input_grad_fused(
        self, grad_out: Array, weight: Array, out: Array, window: Window, groups: int,
        add: Array | None, gate: Array | None, /,
    ) -> None:  # fmt: skip
        """`conv_input_grad`, plus `add`, then 0 wherever `gate <= 0`: the ReLU before the convolution."""

    def activate(self, kind: Activation, x: Array, add: Array | None, out: Array, /) -> None:
        """`out = kind(x + add)` at any rank. `out` may be `x` or `add`."""

    def activate_grad(self, kind: Activation, grad_out: Array, y: Array, out: Array, /) -> None:
        """The gradient of `activate`, from its result `y`. `out` may be `grad_out`."""

    def moments(self, x: Array, mean: Array, variance: Array, /) -> None:
        """Write each channel's mean and biased variance."""

    def normalize(
        self, x: Array, mean: Array, scale: Array, shift: Array, add: Array | None, relu: bool, out: Array, /
    ) -> None:
        """`(x - mean) * scale + shift` by channel, plus `add`, then ReLU. `out` may be `x`."""

    def normalize_sums(
        self, grad_out: Array, x: Array, mean: Array, scale: Array, shift: Array, relu: bool,
        total: Array, moment: Array, /,
    ) -> None:  # fmt: skip
        """Write each channel's sums of `g` and of `g * (x - mean)`.

        `g` is `grad_out`, but 0 where `relu` is set and `normalize` without `add` gives 0.
        """

    def normalize_grad(
        self, grad_out: Array, x: Array, mean: Array, scale: Array, shift: Array, relu: bool,
        slope: Array, offset: Array, out: Array, /,
    ) -> None:  # fmt: skip
        """`g * scale + (x - mean) * slope + offset`, with `g` as above. `out` may be `grad_out`."""

    def sgd_step(
        self, data: Array, grad: Array, velocity: Array | None,
        lr: float, momentum: float, weight_decay: float, /,
    ) -> None:  # fmt: skip
        """In place: `velocity = momentum * velocity + grad + weight_decay * data; data -= lr * velocity`."""

    def adam_step(
        self, data: Array, grad: Array, mean: Array, square: Array,
        lr: float, beta1: float, beta2: float, eps: float, weight_decay: float, step: int, /,
    ) -> None:  # fmt: skip
        """PyTorch's Adam update, in place. `step` counts from 1."""


class Backend(Primitives, Extras, Protocol):
    """A CPU back end has both tiers."""
