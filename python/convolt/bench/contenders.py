"""Who is timed. A contender turns a case and its arrays into a call for each step that it has.

The steps are "forward" and "backward". A call returns its results, so that they can be checked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import convolt
from convolt import reference
from convolt.bench.cases import Array, Case, Conv, Gemm, Pool

type Steps = dict[str, Callable[[], Sequence[Any]]]
type Function = Callable[..., Any]
type Contender = Callable[[Case, Sequence[Array]], Steps]


def disagreement(results: Sequence[Any], expected: Sequence[Any], least: float = 0) -> float:
    """The worst array's largest difference, over its largest expected value or `least`. NaN is infinite."""
    errors = [0.0]
    for result, truth in zip(results, expected, strict=True):
        if truth is None:  # a gradient that nobody asked for
            continue
        result, truth = np.asarray(result), np.asarray(truth)
        if result.shape != truth.shape:
            return float("inf")
        errors.append(float(np.abs(result - truth).max()) / (max(float(np.abs(truth).max()), least) or 1.0))
    return float("inf") if np.isnan(errors).any() else max(errors)


def _conv_steps(forward: Function, backward: Function, case: Conv, arrays: Sequence[Array]) -> Steps:
    x, weight, bias, grad = arrays
    window = {name: getattr(case, name) for name in ("stride", "padding", "dilation", "groups")}
    return {
        "forward": lambda: [forward(x, weight, bias, **window)],
        "backward": partial(backward, grad, x, weight, **window),
    }


def _pool_steps(case: Pool, arrays: Sequence[Array]) -> Steps:
    x, grad = arrays
    window = (case.kernel, case.stride, case.padding)
    if case.kind == "avg":
        return {
            "forward": lambda: [convolt.avg_pool2d(x, *window)],
            "backward": lambda: [convolt.avg_pool2d_backward(grad, x, *window)],
        }
    forward = partial(convolt.max_pool2d, x, *window, return_indices=True)
    _, indices = forward()
    return {"forward": forward, "backward": lambda: [convolt.max_pool2d_backward(grad, x, indices, *window)]}


def functions(case: Case, arrays: Sequence[Array]) -> Steps:
    """convolt's public functions, on the current back end."""
    if isinstance(case, Gemm):
        return {"forward": lambda: [convolt.gemm(*arrays)]}
    if isinstance(case, Pool):
        return _pool_steps(case, arrays)
    forward: Function = convolt.conv_transpose2d if case.transposed else convolt.conv2d
    backward: Function = convolt.conv_transpose2d_backward if case.transposed else convolt.conv2d_backward
    return _conv_steps(forward, partial(backward, needs=(case.needs_input_grad, True, True)), case, arrays)


def numba(case: Case, arrays: Sequence[Array]) -> Steps:
    """The same functions on the Numba back end."""

    def on_numba(call: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        with convolt.use_backend("numba"):
            return call()

    return {step: partial(on_numba, call) for step, call in functions(case, arrays).items()}


def _reference_steps(forward: Function, backward: Function, case: Case, arrays: Sequence[Array]) -> Steps:
    if not isinstance(case, Conv) or case.transposed:
        return {}
    steps = _conv_steps(forward, backward, case, arrays)
    if not case.needs_input_grad:  # a reference computes it regardless, which would flatter the others
        del steps["backward"]
    return steps


naive = partial(_reference_steps, reference.conv2d_naive, reference.conv2d_naive_backward)
im2col = partial(_reference_steps, reference.conv2d_im2col, reference.conv2d_im2col_backward)


def numpy(case: Case, arrays: Sequence[Array]) -> Steps:
    """NumPy's BLAS, which is OpenBLAS in most wheels."""
    return {"forward": lambda: [arrays[0] @ arrays[1]]} if isinstance(case, Gemm) else {}


def tensors(arrays: Sequence[Array]) -> list[Any]:
    """Copies with the same strides in PyTorch's own, aligned, memory."""
    import torch

    views = map(torch.as_tensor, arrays)
    return [view.new_empty_strided(view.shape, view.stride()).copy_(view) for view in views]


def pytorch_conv(
    case: Conv, arrays: Sequence[Array]
) -> tuple[Callable[[], Any], Callable[[Sequence[bool]], Any]]:
    """PyTorch's forward, and its backward as a function of the three gradients wanted."""
    import torch

    x, weight, bias, grad = tensors(arrays)
    window = (case.stride, case.padding, case.dilation, case.transposed, (0, 0), case.groups)
    backward = torch.ops.aten.convolution_backward.default
    return (
        partial(torch.convolution, x, weight, bias, *window),
        partial(backward, grad, x, weight, bias.shape, *window),
    )


def pytorch(case: Case, arrays: Sequence[Array]) -> Steps:
    """The operators that autograd would call, without its own overhead."""
    import torch

    torch.set_num_threads(convolt.get_num_threads())
    if isinstance(case, Conv):
        forward, backward = pytorch_conv(case, arrays)
        return {
            "forward": lambda: [forward()],
            "backward": partial(backward, (case.needs_input_grad, True, True)),
        }
    if isinstance(case, Gemm):
        a, b = tensors(arrays)
        return {"forward": lambda: [a @ b]}
    aten = torch.ops.aten
    x, grad = tensors(arrays)
    window = [(value, value) for value in (case.kernel, case.stride, case.padding)]
    if case.kind == "avg":
        return {
            "forward": lambda: [aten.avg_pool2d(x, *window)],
            "backward": lambda: [aten.avg_pool2d_backward(grad, x, *window, False, True, None)],
        }
    _, indices = aten.max_pool2d_with_indices(x, *window)
    return {
        "forward": lambda: aten.max_pool2d_with_indices(x, *window),
        "backward": lambda: [aten.max_pool2d_with_indices_backward(grad, x, *window, (1, 1), False, indices)],
    }
