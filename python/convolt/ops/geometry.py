"""The shape rules of convolution and pooling.

Each `*_geometry` function takes a user's raw arguments and checks them. Only checked or plain
values reach a cache, so `1.0` or `True` never finds the entry of `1`. An image's shape has 2, 3 or 4 axes,
and the result's shape has as many.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from convolt.backends.protocol import Array, Window
from convolt.ops.arguments import MAX_INTEGER, Pair, Sides, both, flag, integer, pair, plain, sides

type Shape = tuple[int, ...]

_CACHE_ENTRIES = 512
_LONGEST_CACHED_TABLE = 1024  # keeps a full cache of tables near 12 MiB
MAX_ELEMENTS = 2**48  # past any address space, and far from overflowing a count of bytes


class Axis(NamedTuple):
    """A sliding window along the rows or the columns."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def padded(self, padding: Pair | None) -> Axis:
        """With the given padding, or for None, with that of "same"."""
        if padding is None:
            total = max((self.size - 1) // self.stride * self.stride + self.span - self.size, 0)
            padding = total // 2, total - total // 2
        return self._replace(before=integer("padding", padding[0], 0), after=padding[1])

    def outputs(self, ceil_mode: bool = False) -> int:
        room = self.before + self.size + self.after - self.span
        if not ceil_mode:
            return room // self.stride + 1
        count = -(-room // self.stride) + 1
        last_starts_in_padding = (count - 1) * self.stride >= self.before + self.size
        return count - last_starts_in_padding

    def has_empty_window(self, outputs: int) -> bool:
        starts = range(-self.before, outputs * self.stride - self.before, self.stride)
        if starts[0] + self.span <= 0 or starts[-1] >= self.size:
            return True
        # Taps further apart than the image is long can step over it.
        return self.dilation > self.size and any(start % self.dilation >= self.size for start in starts)


def check_size(shape: Shape) -> Shape:
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise MemoryError(f"an array of shape {shape} is too large to allocate")
    return shape


def _image(x_shape: Shape) -> Shape:
    """`x_shape` as `(N, C, H, W)`."""
    if not 2 <= len(x_shape) <= 4:
        raise ValueError(f"x must have shape (N, C, H, W), (C, H, W) or (H, W), got {x_shape}")
    if 0 in x_shape[-2:]:
        raise ValueError(f"x must have at least one row and one column, got shape {x_shape}")
    return (1, 1, *x_shape)[-4:]


def _result_shape(x_shape: Shape, channels: int, height: int, width: int) -> Shape:
    return check_size((x_shape[0], channels, height, width)[-len(x_shape) :])


def _transpose_hint(x_shape: Shape) -> str:
    if len(x_shape) == 2:
        return ""
    order, axes = ("(N, H, W, C)", "0, 3, 1, 2") if len(x_shape) == 4 else ("(H, W, C)", "2, 0, 1")
    return f"; if x is {order}, pass x.transpose({axes})"


def _axes(
    x_shape: Shape, kernel: Shape, stride: Pair, padding: Sides | Literal["same"], dilation: Pair
) -> tuple[Axis, Axis]:
    rows, columns = (
        Axis(x_shape[i - 2], kernel[i], stride[i], dilation[i], 0, 0).padded(
            None if isinstance(padding, str) else padding[i]
        )
        for i in (0, 1)
    )
    return rows, columns


def _window(rows: Axis, columns: Axis) -> Window:
    return Window(
        rows.kernel, columns.kernel, rows.stride, columns.stride,
        rows.dilation, columns.dilation, rows.before, columns.before,
    )  # fmt: skip


def _output_sides(x_shape: Shape, rows: Axis, columns: Axis, ceil_mode: bool = False) -> Pair:
    height, width = rows.outputs(ceil_mode), columns.outputs(ceil_mode)
    if height < 1 or width < 1:
        padded = "x".join(str(axis.before + axis.size + axis.after) for axis in (rows, columns))
        looks_channels_last = x_shape[-1] <= 4 < _image(x_shape)[1]
        raise ValueError(
            f"the kernel must fit the padded image, but it spans {rows.span}x{columns.span} and x, of "
            f"shape {x_shape}, is {padded} with its padding"
            + (_transpose_hint(x_shape) if looks_channels_last else "")
        )
    return height, width


def _filters(x_shape: Shape, weight_shape: Shape, groups: int, transposed: bool) -> int:
    """Check that `x` and `weight` go together, and count the result's channels."""
    channels = _image(x_shape)[1]
    if len(weight_shape) != (2 if len(x_shape) == 2 else 4):
        layout = "(C, K / groups, kh, kw)" if transposed else "(K, C / groups, kh, kw)"
        raise ValueError(
            f"weight must have shape {layout}, or (kh, kw) for an (H, W) image; "
            f"got {weight_shape} for x of shape {x_shape}"
        )
    if 0 in weight_shape[-2:]:
        raise ValueError(f"weight must have at least one row and one column, got shape {weight_shape}")
    whole, per_group = check_size((1, 1, *weight_shape)[-4:])[:2]
    if whole % groups:
        raise ValueError(
            f"groups must divide the first axis of weight, got groups={groups} for shape {weight_shape}"
        )
    expected, produced = (whole, per_group * groups) if transposed else (per_group * groups, whole)
    if channels != expected:
        raise ValueError(
            f"x must have {expected} channels for weight of shape {weight_shape} and groups={groups}, "
            f"got {channels} in shape {x_shape}"
            + (_transpose_hint(x_shape) if x_shape[-1] == expected else "")
        )
    return produced


def conv_geometry(
    x_shape: Shape, weight_shape: Shape, stride: Any, padding: Any, dilation: Any, groups: Any
) -> tuple[Window, Shape]:
    if not plain(stride, padding, dilation, groups):
        stride, padding, dilation, groups = _conv_arguments(stride, padding, dilation, groups)
    return _conv_geometry(x_shape, weight_shape, stride, padding, dilation, groups)


def _conv_arguments(
    stride: Any, padding: Any, dilation: Any, groups: Any
) -> tuple[Pair, Sides | Literal["same"], Pair, int]:
    return pair("stride", stride), sides(padding), pair("dilation", dilation), integer("groups", groups, 1)


@lru_cache(_CACHE_ENTRIES)
def _conv_geometry(x_shape: Shape, weight_shape: Shape, *arguments: Any) -> tuple[Window, Shape]:
    stride, padding, dilation, groups = _conv_arguments(*arguments)
    filters = _filters(x_shape, weight_shape, groups, transposed=False)
    axes = _axes(x_shape, weight_shape[-2:], stride, padding, dilation)
    return _window(*axes), _result_shape(x_shape, filters, *_output_sides(x_shape, *axes))


def padded_axes(x_shape: Shape, window: Window, padding: Any) -> tuple[Axis, Axis]:
    """Both axes of `window` over an image, with the padding at their far ends, which `Window` leaves out."""
    kernel = window.kernel_h, window.kernel_w
    stride = window.stride_h, window.stride_w
    return _axes(x_shape, kernel, stride, sides(padding), (window.dilation_h, window.dilation_w))


def conv_transpose_geometry(
    x_shape: Shape, weight_shape: Shape, stride: Any, padding: Any, output_padding: Any, dilation: Any,
    groups: Any,
) -> tuple[Window, Shape]:  # fmt: skip
    """The window is that of the convolution which takes the result's shape back to `x_shape`."""
    return _conv_transpose_geometry(
        x_shape, weight_shape, pair("stride", stride), sides(padding),
        pair("output_padding", output_padding, 0), pair("dilation", dilation), integer("groups", groups, 1),
    )  # fmt: skip


@lru_cache(_CACHE_ENTRIES)
def _conv_transpose_geometry(
    x_shape: Shape, weight_shape: Shape, stride: Pair, padding: Sides | Literal["same"],
    output_padding: Pair, dilation: Pair, groups: int,
) -> tuple[Window, Shape]:  # fmt: skip
    filters = _filters(x_shape, weight_shape, groups, transposed=True)
    if any(
        extra >= max(step, gap) for extra, step, gap in zip(output_padding, stride, dilation, strict=True)
    ):
        raise ValueError(
            f"output_padding must be less than the stride {stride} or the dilation {dilation}, "
            f"got {output_padding}"
        )
    same_sides = x_shape[-2] * stride[0], x_shape[-1] * stride[1]
    axes = _axes(same_sides, weight_shape[-2:], stride, padding, dilation)
    height, width = (
        axis.size + extra + (0 if padding == "same" else axis.span - axis.stride - axis.before - axis.after)
        for axis, extra in zip(axes, output_padding, strict=True)
    )
    if height < 1 or width < 1:
        raise ValueError(
            f"padding must leave at least one row and one column of the result, but {padding} "
            f"leaves {height}x{width} for x of shape {x_shape}"
        )
    return _window(*axes), _result_shape(x_shape, filters, height, width)


def _pool_stride(stride: Any, kernel: Pair) -> Pair:
    """PyTorch also spells the default as an empty sequence."""
    return (
        kernel if stride is None or (type(stride) in (tuple, list) and not stride) else pair("stride", stride)
    )


def max_pool_geometry(
    x_shape: Shape, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
) -> tuple[Window, Shape]:
    """Also the geometry of average pooling, at a dilation of 1."""
    kernel = pair("kernel_size", kernel_size)
    return _pool_geometry(
        x_shape, kernel, _pool_stride(stride, kernel), sides(padding),
        pair("dilation", dilation), flag("ceil_mode", ceil_mode),
    )  # fmt: skip


@lru_cache(_CACHE_ENTRIES)
def _pool_geometry(
    x_shape: Shape, kernel: Pair, stride: Pair, padding: Sides | Literal["same"], dilation: Pair,
    ceil_mode: bool,
) -> tuple[Window, Shape]:  # fmt: skip
    channels = _image(x_shape)[1]
    rows, columns = _axes(x_shape, kernel, stride, padding, dilation)
    if any(axis.before + axis.after > axis.span for axis in (rows, columns)):
        raise ValueError(
            f"padding must average at most half of the {rows.span}x{columns.span} window, got {padding}"
        )
    height, width = _output_sides(x_shape, rows, columns, ceil_mode)
    out_shape = _result_shape(x_shape, channels, height, width)
    if rows.has_empty_window(height) or columns.has_empty_window(width):
        raise ValueError(
            f"every window must hold a cell of x, but with kernel_size={kernel}, padding={padding} and "
            f"dilation={dilation} one holds only padding for x of shape {x_shape}"
        )
    return _window(rows, columns), out_shape


class Averages(NamedTuple):
    """The averaged ranges along one axis: sliding windows, or adaptive ones where `kernel` is 0."""

    size: int
    outputs: int
    kernel: int = 0
    stride: int = 0
    before: int = 0
    after: int = 0
    count_padding: bool = False
    divisor: int | None = None

    def table(self) -> Array:
        """A `(start, stop, divisor)` for each output, as the back ends take it."""
        return _cached_table(self) if self.outputs <= _LONGEST_CACHED_TABLE else _table(self)


def _table(axis: Averages) -> Array:
    index = np.arange(axis.outputs, dtype=np.int64)
    if axis.kernel:
        start = index * axis.stride - axis.before
        stop = np.minimum(start + axis.kernel, axis.size + axis.after)
    else:
        start = index * axis.size // axis.outputs
        stop = -(-(index + 1) * axis.size // axis.outputs)
    table = np.empty((axis.outputs, 3), np.int64)
    table[:, 0], table[:, 1] = np.maximum(start, 0), np.minimum(stop, axis.size)
    table[:, 2] = axis.divisor or (stop - start if axis.count_padding else table[:, 1] - table[:, 0])
    return table


_cached_table = lru_cache(_CACHE_ENTRIES)(_table)


def avg_pool_geometry(
    x_shape: Shape, kernel_size: Any, stride: Any, padding: Any, ceil_mode: Any, count_include_pad: Any,
    divisor_override: Any,
) -> tuple[Averages, Averages, Shape]:  # fmt: skip
    if divisor_override is not None:
        divisor_override = integer("divisor_override", divisor_override, -MAX_INTEGER)
        if divisor_override == 0:
            raise ValueError("divisor_override must be None or a non-zero integer, got 0")
    kernel = pair("kernel_size", kernel_size)
    return _avg_pool_geometry(
        x_shape, kernel, _pool_stride(stride, kernel), sides(padding),
        flag("ceil_mode", ceil_mode), flag("count_include_pad", count_include_pad), divisor_override,
    )  # fmt: skip


@lru_cache(_CACHE_ENTRIES)
def _avg_pool_geometry(
    x_shape: Shape, kernel: Pair, stride: Pair, padding: Sides | Literal["same"], ceil_mode: bool,
    count_include_pad: bool, divisor: int | None,
) -> tuple[Averages, Averages, Shape]:  # fmt: skip
    window, out_shape = _pool_geometry(x_shape, kernel, stride, padding, (1, 1), ceil_mode)
    count_padding = count_include_pad and padding != "same"
    divisors = (None, None) if divisor is None else (divisor, 1)
    rows, columns = (
        Averages(axis.size, outputs, axis.kernel, axis.stride, axis.before, axis.after, count_padding, share)
        for axis, outputs, share in zip(
            padded_axes(x_shape, window, padding), out_shape[-2:], divisors, strict=True
        )
    )
    return rows, columns, out_shape


def adaptive_pool_geometry(x_shape: Shape, output_size: Any) -> tuple[Averages, Averages, Shape]:
    """A side of None keeps that of `x`."""
    height, width = both("output_size", output_size)
    return _adaptive_pool_geometry(
        x_shape,
        None if height is None else integer("output_size", height, 0),
        None if width is None else integer("output_size", width, 0),
    )


@lru_cache(_CACHE_ENTRIES)
def _adaptive_pool_geometry(
    x_shape: Shape, height: int | None, width: int | None
) -> tuple[Averages, Averages, Shape]:
    _, channels, x_height, x_width = _image(x_shape)
    rows = Averages(x_height, x_height if height is None else height)
    columns = Averages(x_width, x_width if width is None else width)
    return rows, columns, _result_shape(x_shape, channels, rows.outputs, columns.outputs)
