"""The `Extras` tier in NumPy, on top of the primitives. See the protocol for what each method means."""

from __future__ import annotations

import numpy as np

from convolt.backends.protocol import Activation, Array, Primitives, Window

_POOL_2X2 = Window(2, 2, 2, 2, 1, 1, 0, 0)
_ALL_BUT_CHANNELS = (0, 2, 3)


def _by_channel(vector: Array) -> Array:
    return vector[:, None, None]


def _normalized(x: Array, mean: Array, scale: Array, shift: Array) -> Array:
    return (x - _by_channel(mean)) * _by_channel(scale) + _by_channel(shift)


def _gated(grad_out: Array, x: Array, mean: Array, scale: Array, shift: Array, relu: bool) -> Array:
    return np.where(_normalized(x, mean, scale, shift) <= 0, 0, grad_out) if relu else grad_out


class NumpyExtras(Primitives):
    """A subclass supplies the primitives. Like a kernel, no method warns of a NaN or an overflow."""

    def copy(self, x: Array, out: Array, /) -> None:
        out[...] = x

    def pack(
        self, x: Array, weight: Array, out_shape: tuple[int, ...], channels_last: bool,
        window: Window, groups: int, cached: bool, pool: bool, /,
    ) -> object:  # fmt: skip
        """The primitives read weights as they lie, so there is nothing to prepare."""
        return None

    def conv_fused(
        self, x: Array, weight: Array, bias: Array | None, out: Array, window: Window, groups: int,
        packed: object | None, add: Array | None, relu: bool, pool: bool, /,
    ) -> None:  # fmt: skip
        if pool:
            batch, channels, height, width = out.shape
            unpooled = np.empty_like(out, shape=(batch, channels, 2 * height, 2 * width))
            self.conv(x, weight, bias, unpooled, window, groups, "auto")
            self.max_pool(unpooled, out, None, _POOL_2X2)
        else:
            self.conv(x, weight, bias, out, window, groups, "auto")
        self.activate("relu" if relu else "identity", out, add, out)

    def conv_input_grad_fused(
        self, grad_out: Array, weight: Array, out: Array, window: Window, groups: int,
        add: Array | None, gate: Array | None, /,
    ) -> None:  # fmt: skip
        self.conv_input_grad(grad_out, weight, None, out, window, groups, "auto")
        self.activate("identity", out, add, out)
        if gate is not None:
            self.activate_grad("relu", out, gate, out)

    def activate(self, kind: Activation, x: Array, add: Array | None, out: Array, /) -> None:
        with np.errstate(all="ignore"):
            if add is not None:
                x = np.add(x, add, out=out)
            if kind == "relu":
                np.maximum(x, 0, out=out)
            elif kind == "sigmoid":
                out[...] = 1 / (1 + np.exp(-x))
            elif kind == "tanh":
                np.tanh(x, out=out)
            elif x is not out:
                out[...] = x

    def activate_grad(self, kind: Activation, grad_out: Array, y: Array, out: Array, /) -> None:
        with np.errstate(all="ignore"):
            if kind == "relu":
                out[...] = np.where(y <= 0, 0, grad_out)
            elif kind == "sigmoid":
                np.multiply(grad_out, y * (1 - y), out=out)
            elif kind == "tanh":
                np.multiply(grad_out, 1 - y * y, out=out)
            else:
                out[...] = grad_out

    def moments(self, x: Array, mean: Array, variance: Array, /) -> None:
        count = x.shape[0] * x.shape[2] * x.shape[3]
        with np.errstate(all="ignore"):
            exact_mean = x.sum(_ALL_BUT_CHANNELS, np.float64) / count
            mean[...] = exact_mean
            squares = np.square(x - _by_channel(mean)).sum(_ALL_BUT_CHANNELS, np.float64)
            variance[...] = np.maximum(squares / count - np.square(exact_mean - mean), 0)

    def normalize(
        self, x: Array, mean: Array, scale: Array, shift: Array, add: Array | None, relu: bool, out: Array, /
    ) -> None:
        with np.errstate(all="ignore"):
            self.activate("relu" if relu else "identity", _normalized(x, mean, scale, shift), add, out)

    def normalize_sums(
        self, grad_out: Array, x: Array, mean: Array, scale: Array, shift: Array, relu: bool,
        total: Array, moment: Array, /,
    ) -> None:  # fmt: skip
        with np.errstate(all="ignore"):
            gated = _gated(grad_out, x, mean, scale, shift, relu)
            self.channel_sum(gated, total)
            self.channel_sum(gated * (x - _by_channel(mean)), moment)

    def normalize_grad(
        self, grad_out: Array, x: Array, mean: Array, scale: Array, shift: Array, relu: bool,
        slope: Array, offset: Array, out: Array, /,
    ) -> None:  # fmt: skip
        with np.errstate(all="ignore"):
            np.multiply(_gated(grad_out, x, mean, scale, shift, relu), _by_channel(scale), out=out)
            out += _normalized(x, mean, slope, offset)

    def sgd_step(
        self, data: Array, grad: Array, velocity: Array | None,
        lr: float, momentum: float, weight_decay: float, /,
    ) -> None:  # fmt: skip
        with np.errstate(all="ignore"):
            if weight_decay:
                grad = grad + weight_decay * data
            if velocity is not None:
                grad = np.add(momentum * velocity, grad, out=velocity)
            data -= lr * grad

    def adam_step(
        self, data: Array, grad: Array, mean: Array, square: Array,
        lr: float, beta1: float, beta2: float, eps: float, weight_decay: float, step: int, /,
    ) -> None:  # fmt: skip
        with np.errstate(all="ignore"):
            if weight_decay:
                grad = grad + weight_decay * data
            mean[...] = beta1 * mean + (1 - beta1) * grad
            square[...] = beta2 * square + (1 - beta2) * grad * grad
            data -= lr / (1 - beta1**step) * mean / (np.sqrt(square / (1 - beta2**step)) + eps)
