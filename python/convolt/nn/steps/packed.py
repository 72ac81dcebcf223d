"""Convolutions and linear layers of a frozen model, whose weights never change."""

from __future__ import annotations

from typing import Any

import numpy as np

from convolt.nn.memory import Array, arranged, filled_like, is_channels_last
from convolt.nn.steps.convolution import Convolution, Linear
from convolt.nn.steps.plan import Run, Step

# How many input shapes a layer keeps packed weights for: a full and a last batch, in either order.
CACHED_SHAPES = 4


def remember(cache: dict[Any, Any], key: Any, value: Any) -> dict[Any, Any]:
    """A new cache without the oldest entry. No cache is ever changed, so threads need no lock."""
    return dict([*list(cache.items())[1 - CACHED_SHAPES :], (key, value)])


class PackedConvolution(Convolution):
    pool: Step | None = None  # a 2x2 max pooling that follows

    def __init__(self, layer: Any, name: str, cached: bool) -> None:
        super().__init__(layer, name)
        self.weight: Array = self.filters(layer.weight.data)
        self.bias: Array | None = layer.bias and layer.bias.data
        self.cached = cached
        self.calls: dict[Any, Any] = {}

    def fold(self, mean: Array, scale: Array, shift: Array) -> None:
        """Take over a batch norm: `(conv + bias - mean) * scale + shift`."""
        self.weight = filled_like(self.weight, self.weight * scale[:, None, None, None])
        self.bias = ((0 if self.bias is None else self.bias) - mean) * scale + shift

    def forward(self, x: Array, run: Run) -> tuple[Array, Any]:
        key = (run.backend, x.shape, x.strides)
        if (call := self.calls.get(key)) is None:
            call = self.prepare(x, run)
            self.calls = remember(self.calls, key, call)
        window, groups, shape, packed, pooled = call
        y, add = self.output(shape, x, run)
        run.backend.conv_fused(x, self.weight, self.bias, y, window, groups, packed, add, self.relu, pooled)
        if self.pool and not pooled:
            try:
                return self.pool.forward(y, run)
            except ValueError as error:
                raise self.pool.blame(error) from None
        return y, None

    def prepare(self, x: Array, run: Run) -> tuple[Any, ...]:
        window, groups, shape = self.geometry(x, self.weight)
        batch, channels, height, width = shape
        pooled = self.pool is not None and height % 2 == width % 2 == 0
        packed = run.backend.pack(
            x, self.weight, shape, self.writes_channels_last(run), window, groups, self.cached, pooled
        )
        return window, groups, (batch, channels, height // 2, width // 2) if pooled else shape, packed, pooled


class PackedLinear(Linear, PackedConvolution):
    """`Linear` shapes the rows, and `PackedConvolution` multiplies them."""


class FlattenedLinear(Step):
    """Flatten, then Linear. Channels-last images stay as they lie, and meet permuted weights."""

    takes_relu = True
    reads = "channels_last"

    def __init__(self, flatten: Step, linear: PackedLinear) -> None:
        super().__init__(linear.layer, linear.name)
        self.flatten, self.linear = flatten, linear
        self.permuted: dict[Any, PackedLinear] = {}

    def forward(self, x: Array, run: Run) -> tuple[Array, Any]:
        weight = self.linear.weight
        if is_channels_last(x) and x.shape[1] * x.shape[2] * x.shape[3] == weight.shape[1]:
            if (linear := self.permuted.get(x.shape[1:])) is None:
                linear = PackedLinear(self.layer, self.name, self.linear.cached)
                columns = np.moveaxis(weight.reshape(-1, *x.shape[1:]), 1, 3).reshape(weight.shape)
                linear.weight = filled_like(weight, columns)
                self.permuted = remember(self.permuted, x.shape[1:], linear)
            rows = arranged(x, True, run.backend).transpose(0, 2, 3, 1).reshape(len(x), weight.shape[1])
        else:
            linear, rows = self.linear, self.flatten.forward(x, run)[0]
        linear.relu = self.relu
        return linear.forward(rows, run)
