"""The kernels as differentiable JAX operations, in callbacks that read and write XLA's own buffers.

Each operation takes a checked problem and arrays. Its gradient is made of the same operations, so
reverse mode works to any order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from convolt import backends
from convolt.backends.protocol import Array, Backend, Window
from convolt.ops.geometry import Averages, Shape


class Conv(NamedTuple):
    window: Window
    groups: int
    x_shape: Shape
    weight_shape: Shape
    y_shape: Shape


class MaxPool(NamedTuple):
    window: Window
    x_shape: Shape
    y_shape: Shape


class AvgPool(NamedTuple):
    rows: Averages
    columns: Averages
    x_shape: Shape
    y_shape: Shape


def _launch(
    kernel: Callable[..., None], results: list[tuple[Shape, Any]], *operands: Array
) -> list[jax.Array]:
    """New arrays of the given shapes and dtypes, which `kernel(backend, *operands, *results)` writes."""

    def callback(_context: object, outputs: list[Any], *inputs: Any) -> None:
        arrays = [np.asarray(buffer) for buffer in (*inputs, *outputs)]
        # Each `vmap` adds a leading axis, of size 1 on an operand that it does not map.
        for index in np.ndindex(arrays[len(inputs)].shape[:-4]):
            slices = (
                array[tuple(i % n for i, n in zip(index, array.shape, strict=False))] for array in arrays
            )
            kernel(backends.current(), *slices)

    types = [jax.ShapeDtypeStruct(*result) for result in results]  # type: ignore[no-untyped-call]
    return list(buffer_callback(callback, types, vmap_method="expand_dims")(*operands))


def _operation[Result](function: Callable[..., Result]) -> jax.custom_vjp[Result]:
    """Under a `jit` of its own, or else each eager call would compile its new callback."""
    return jax.custom_vjp(jax.jit(function, static_argnums=0), nondiff_argnums=(0,))


def _define_gradient(operation: jax.custom_vjp[Any], gradients: Callable[..., tuple[Any, ...]]) -> None:
    """`gradients(problem, grad, *operands)` gives one for each operand. `jit` drops those not needed."""
    operation.defvjp(
        lambda problem, *operands: (operation(problem, *operands), operands),
        lambda problem, operands, grad: gradients(problem, grad, *operands),
    )


def _images(nhwc: Array) -> Array:
    return nhwc.transpose(0, 3, 1, 2)


def _filters(hwio: Array) -> Array:
    return hwio.transpose(3, 2, 0, 1)


@_operation
def conv(problem: Conv, x: Array, weight: Array) -> jax.Array:
    def kernel(backend: Backend, x: Array, weight: Array, y: Array) -> None:
        backend.conv(_images(x), _filters(weight), None, _images(y), problem.window, problem.groups, "auto")

    return _launch(kernel, [(problem.y_shape, x.dtype)], x, weight)[0]


@_operation
def _input_grad(problem: Conv, grad: Array, weight: Array) -> jax.Array:
    def kernel(backend: Backend, grad: Array, weight: Array, out: Array) -> None:
        arrays = _images(grad), _filters(weight), None, _images(out)
        backend.conv_input_grad(*arrays, problem.window, problem.groups, "auto")

    return _launch(kernel, [(problem.x_shape, grad.dtype)], grad, weight)[0]


@_operation
def _weight_grad(problem: Conv, x: Array, grad: Array) -> jax.Array:
    def kernel(backend: Backend, x: Array, grad: Array, out: Array) -> None:
        arrays = _images(x), _images(grad), _filters(out), None
        backend.conv_weight_grad(*arrays, problem.window, problem.groups, "auto")

    return _launch(kernel, [(problem.weight_shape, x.dtype)], x, grad)[0]


# The three passes are the derivatives of one form, sum(y * conv(x, w)), that is linear in each of x, w and y.
_define_gradient(conv, lambda p, y, x, w: (_input_grad(p, y, w), _weight_grad(p, x, y)))
_define_gradient(_input_grad, lambda p, x, y, w: (conv(p, x, w), _weight_grad(p, x, y)))
_define_gradient(_weight_grad, lambda p, w, x, y: (_input_grad(p, y, w), conv(p, x, w)))


@_operation
def avg_pool(problem: AvgPool, x: Array) -> jax.Array:
    def kernel(backend: Backend, x: Array, y: Array) -> None:
        backend.avg_pool(_images(x), _images(y), problem.rows.table(), problem.columns.table())

    return _launch(kernel, [(problem.y_shape, x.dtype)], x)[0]


@_operation
def _avg_pool_grad(problem: AvgPool, grad: Array) -> jax.Array:
    def kernel(backend: Backend, grad: Array, out: Array) -> None:
        backend.avg_pool_grad(_images(grad), _images(out), problem.rows.table(), problem.columns.table())

    return _launch(kernel, [(problem.x_shape, grad.dtype)], grad)[0]


_define_gradient(avg_pool, lambda p, y, _: (_avg_pool_grad(p, y),))
_define_gradient(_avg_pool_grad, lambda p, x, _: (avg_pool(p, x),))


@_operation
def max_pool(problem: MaxPool, x: Array) -> jax.Array:
    def kernel(backend: Backend, x: Array, y: Array) -> None:
        backend.max_pool(_images(x), _images(y), None, problem.window)

    return _launch(kernel, [(problem.y_shape, x.dtype)], x)[0]


def _indices(halves: Array) -> Array:
    """JAX has no int64 by default, so each index travels as two int32, the low one first."""
    return _images(halves.view(np.int64)[..., 0])


@_operation
def _max_pool_with_indices(problem: MaxPool, x: Array) -> tuple[jax.Array, jax.Array]:
    def kernel(backend: Backend, x: Array, y: Array, halves: Array) -> None:
        backend.max_pool(_images(x), _images(y), _indices(halves), problem.window)

    y, halves = _launch(kernel, [(problem.y_shape, x.dtype), ((*problem.y_shape, 2), np.int32)], x)
    return y, halves


@_operation
def _max_pool_grad(problem: MaxPool, grad: Array, halves: Array) -> jax.Array:
    def kernel(backend: Backend, grad: Array, halves: Array, out: Array) -> None:
        backend.max_pool_grad(_images(grad), _indices(halves), _images(out))

    return _launch(kernel, [(problem.x_shape, grad.dtype)], grad, halves)[0]


def _gather(problem: MaxPool, x: Array, halves: Array) -> Array:
    _, rows, columns, channels = problem.x_shape
    cells = x.reshape(len(x), rows * columns, 1, channels)
    return jnp.take_along_axis(cells, halves[..., 0], axis=1)


def _keeping_indices(problem: MaxPool, x: Array) -> Any:
    y, halves = _max_pool_with_indices(problem, x)
    return (y, halves), halves


max_pool.defvjp(_max_pool_with_indices, lambda p, halves, y: (_max_pool_grad(p, y, halves),))
_max_pool_with_indices.defvjp(_keeping_indices, lambda p, halves, y: (_max_pool_grad(p, y[0], halves),))
_define_gradient(_max_pool_grad, lambda p, x, _, halves: (_gather(p, x, halves), None))
