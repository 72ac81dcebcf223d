"""Pooling and its gradients against PyTorch, at channel counts and widths around the vector lengths."""

import numpy as np
import pytest
import torch
from checks import FORMATS, assert_accurate, laid_out, nans, normal
from torch.nn import functional

import convolt

SHAPES = [(2, c, 8, 9) for c in (1, 3, 4, 7, 8, 9, 16, 17, 33, 70)]
SHAPES += [(1, 2, 7, width) for width in (7, 15, 16, 17, 31, 32, 33, 34, 64, 65, 131)]
SHAPES += [(1, 3, 200, 150), (3, 40, 30, 31)]
WINDOWS = [  # kernel, stride, padding, ceil_mode
    (2, 2, 0, False), (2, 2, 0, True), (3, 2, 1, False), (3, 2, 0, True), (3, 1, 1, False), (3, 3, 1, True),
    (1, 2, 0, False), (2, 1, 1, False), ((2, 5), (3, 1), (0, 2), False), (7, 4, 3, True),
]  # fmt: skip


def compare(shape, oracle, forward, backward):
    x = torch.from_numpy(normal(*shape, dtype=float)).requires_grad_()
    y = oracle(x)
    grad_out = normal(*y.shape, seed=1, dtype=float)
    y.backward(torch.from_numpy(grad_out))
    for dtype, channels_last in FORMATS:
        label = f"{shape} {dtype.__name__} {channels_last=}"
        image, grad = (laid_out(array, dtype, channels_last) for array in (x.detach().numpy(), grad_out))
        actual = forward(image, out=nans(y.shape, dtype, channels_last))
        assert_accurate(actual, y.detach().numpy(), f"y {label}", scale=0.1)
        actual = backward(grad, image, out=nans(shape, dtype, channels_last))
        assert_accurate(actual, x.grad.numpy(), f"grad_x {label}")


@pytest.mark.parametrize("dilation", [1, (1, 2)], ids=str)
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_max_pool(backend, window, dilation):
    options = *window[:3], dilation, window[3]
    for shape in SHAPES:
        if window[0] == 7 and dilation != 1 and shape[3] < 9:
            continue
        x = np.round(2 * normal(*shape))  # many ties
        tensor = torch.from_numpy(x).requires_grad_()
        y, indices = functional.max_pool2d(tensor, *options, return_indices=True)
        grad_out = np.round(9 * normal(*y.shape, seed=1))
        y.backward(torch.from_numpy(grad_out))
        for dtype, channels_last in FORMATS:
            label = f"{shape} {dtype.__name__} {channels_last=}"
            image, grad = laid_out(x, dtype, channels_last), laid_out(grad_out, dtype, channels_last)
            alone = convolt.max_pool2d(image, *options, out=nans(y.shape, dtype, channels_last))
            values, found = convolt.max_pool2d(image, *options, True, out=(alone + np.nan, None))
            assert np.array_equal(alone, y.detach()) and np.array_equal(values, alone), label
            assert found.dtype == np.int64 and np.array_equal(found, indices), label
            out = nans(shape, dtype, channels_last)
            convolt.max_pool2d_backward(grad, image, found, *options, out=out)
            assert np.array_equal(out, tensor.grad), label


@pytest.mark.parametrize("divisor", [(True, None), (False, None), (True, -5)], ids=str)
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_avg_pool(backend, window, divisor):
    options = *window, *divisor
    for shape in SHAPES:
        compare(
            shape,
            lambda x: functional.avg_pool2d(x, *options),
            lambda x, out: convolt.avg_pool2d(x, *options, out=out),
            lambda grad, x, out: convolt.avg_pool2d_backward(grad, x, *options, out=out),
        )


@pytest.mark.parametrize("size", [1, 2, (3, 5), (None, 4), (11, 40)], ids=str)
def test_adaptive_avg_pool(backend, size):
    for shape in SHAPES:
        compare(
            shape,
            lambda x: functional.adaptive_avg_pool2d(x, size),
            lambda x, out: convolt.adaptive_avg_pool2d(x, size, out=out),
            convolt.adaptive_avg_pool2d_backward,
        )


@pytest.mark.parametrize("shape", [(1, 2, 1500, 1500), (2, 150, 9, 70)], ids=str)
def test_global_average_of_a_large_image_stays_accurate(backend, shape):
    x = np.abs(normal(*shape))
    for channels_last in False, True:
        actual = convolt.adaptive_avg_pool2d(laid_out(x, np.float32, channels_last), 1)
        assert_accurate(actual, x.mean((2, 3), float, keepdims=True))


def test_same_and_uneven_padding(backend):
    x = [[-1, -2, -3, -4, -5, -6]]
    assert convolt.max_pool2d(x, (1, 3), 2, "same").tolist() == [[-1, -3, -5]]
    assert convolt.avg_pool2d(x, (1, 3), 2, "same").tolist() == [[-2, -4, -5.5]]
    assert convolt.max_pool2d(x, (1, 3), 2, (0, (2, 0))).tolist() == [[-1, -1, -3]]
    assert convolt.avg_pool2d(x, (1, 4), 4, (0, (2, 0))).tolist() == [[-0.75, -4.5]]


def test_a_window_far_larger_than_the_image_costs_only_its_cells(backend):
    x, kernel = normal(1, 3, 4, 5), 2**31 - 1
    assert np.array_equal(convolt.max_pool2d(x, kernel, padding=kernel // 2), x.max((2, 3), keepdims=True))
    average = convolt.avg_pool2d(x, kernel, padding=kernel // 2)
    assert_accurate(average, x.sum((2, 3), float, keepdims=True) / kernel**2)
