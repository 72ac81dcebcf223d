"""Bad arguments get an error that names the argument, what came and what was expected."""

import re

import numpy as np
import pytest

import convolt as cv

X, W, Y = np.ones((2, 4, 6, 7)), np.ones((8, 4, 3, 3)), np.ones((2, 8, 4, 5))
POOLED = np.ones((2, 4, 3, 3))
HUGE = 2**31 - 1

VALUE_ERRORS = [
    (lambda: cv.conv2d(X[None], W), "x must have shape (N, C, H, W), (C, H, W) or (H, W), got (1, 2,"),
    (lambda: cv.conv2d(X[:, :, :0], W, padding=2), "x must have at least one row"),
    (lambda: cv.conv2d([[1, 2], [3]], W), "x must be a rectangular array"),
    (lambda: cv.conv2d(X, W[0]), "weight must have shape (K, C / groups, kh, kw)"),
    (lambda: cv.conv2d(X, W[..., :0]), "weight must have at least one row"),
    (lambda: cv.conv2d(X[:, :3], W), "x must have 4 channels for weight of shape (8, 4, 3, 3) and groups=1"),
    (lambda: cv.conv2d(X.transpose(0, 2, 3, 1), W), "pass x.transpose(0, 3, 1, 2)"),
    (lambda: cv.conv2d(X[0].transpose(1, 2, 0), W), "pass x.transpose(2, 0, 1)"),
    (lambda: cv.max_pool2d(np.ones((2, 28, 28, 1)), 2), "pass x.transpose(0, 3, 1, 2)"),
    (lambda: cv.conv2d(X, W, np.ones(4)), "bias must have shape (8,), got (4,)"),
    (lambda: cv.conv2d(X, W, dilation=3), "it spans 7x7 and x, of shape (2, 4, 6, 7), is 6x7"),
    (lambda: cv.conv2d(X, W, groups=0), "groups must be between 1 and"),
    (lambda: cv.conv2d(X, W, groups=3), "groups must divide the first axis of weight"),
    (lambda: cv.conv2d(X, W, stride=(1, 0)), "stride must be between 1 and 2147483647, got 0"),
    (lambda: cv.conv2d(X, W, stride=2**31), "stride must be between 1 and 2147483647, got 2147483648"),
    (lambda: cv.conv2d(X, W, stride=(1, 1, 1)), "stride must be an integer or a pair, got (1, 1, 1)"),
    (lambda: cv.conv2d(X, W, padding=((0, 0), (0, -1))), "padding must be between 0 and"),
    (lambda: cv.conv2d(X, W, padding="full"), "padding must be one of 'valid', 'same', got 'full'"),
    (lambda: cv.conv2d(X, np.ones((1, 4, 5, 5)), None, 1, "same", HUGE), "padding must be between 0 and"),
    (lambda: cv.conv2d(X, W, padding_mode="wrap"), "padding_mode must be one of 'zeros', "),
    (lambda: cv.conv2d(X, W, padding=6, padding_mode="reflect"), "padding must be at most 5"),
    (lambda: cv.conv2d(X, W, padding=7, padding_mode="circular"), "padding must be at most 6"),
    (lambda: cv.conv2d(X, W, algorithm="fft"), "algorithm must be one of 'auto', 'direct', 'winograd'"),
    (lambda: cv.conv2d_backward(X, X, W), "grad_out must have shape (2, 8, 4, 5), got (2, 4, 6, 7)"),
    (lambda: cv.conv2d_backward(Y, X, W, needs=(True, True)), "needs must be three flags"),
    (lambda: cv.conv2d_backward(Y, X, W, out=(None, None)), "out must be a tuple of 3 arrays, got 2"),
    (lambda: cv.conv_transpose2d(X, W), "x must have 8 channels"),
    (lambda: cv.conv_transpose2d(Y, W, None, 2, 0, 2), "output_padding must be less than the stride (2, 2)"),
    (lambda: cv.conv_transpose2d(Y, W, padding=3), "padding must leave at least one row"),
    (lambda: cv.conv_transpose2d_backward(Y, Y, W), "grad_out must have shape (2, 4, 6, 7)"),
    (lambda: cv.max_pool2d(X, 0), "kernel_size must be between 1 and"),
    (lambda: cv.max_pool2d(X, 7), "the kernel must fit the padded image"),
    (
        lambda: cv.max_pool2d(X, 3, padding=2),
        "padding must average at most half of the 3x3 window, got ((2, 2),",
    ),
    (lambda: cv.max_pool2d([[1]], 2, 1, 1, 2), "every window must hold a cell of x"),
    (lambda: cv.avg_pool2d(X, 2, padding=((2, 0), 0)), "every window must hold a cell of x"),
    (lambda: cv.avg_pool2d(X, 2, divisor_override=0), "divisor_override must be None or a non-zero"),
    (lambda: cv.max_pool2d_backward(POOLED, X, [[0]], 2), "indices must have shape (2, 4, 3, 3)"),
    (lambda: cv.avg_pool2d_backward(Y, X, 2), "grad_out must have shape (2, 4, 3, 3)"),
    (lambda: cv.adaptive_avg_pool2d(X, -1), "output_size must be between 0 and"),
    (lambda: cv.adaptive_avg_pool2d_backward(Y, X), "grad_out must have shape (2, 4, 4, 5)"),
    (lambda: cv.adaptive_avg_pool2d_backward(POOLED[0], X), "grad_out must have as many axes as x"),
    (lambda: cv.gemm(X[0, 0], X[0, 0]), "(M, K) and (K, N), got (6, 7) and (6, 7)"),
    (lambda: cv.gemm([1], [[1]]), "(M, K) and (K, N), got (1,) and (1, 1)"),
    (lambda: cv.gemm([[1]], [[1]], beta=1), "beta must be 0 where no out is given"),
    (lambda: cv.gemm([[1]], [[1]], alpha=10**400), "alpha must fit a float"),
    (lambda: cv.set_num_threads(0), "n must be between 1 and 1024, got 0"),
    (lambda: cv.set_num_threads(10**6), "n must be between 1 and 1024"),
    (lambda: cv.use_backend("mkl").__enter__(), "name must be 'native' or 'numba', got 'mkl'"),
]
TYPE_ERRORS = [
    (
        lambda: cv.conv2d(X, None),
        "weight must hold integers, or real floats of at most 64 bits, got NoneType",
    ),
    (lambda: cv.gemm(X[0, 0], None), "b must hold integers"),
    (lambda: cv.conv2d(X, W, stride=1.0), "stride must be an integer, got 1.0"),
    (lambda: cv.conv2d(X, W, stride=(1, True)), "stride must be an integer, got True"),
    (lambda: cv.conv2d(X, W, padding=((0, 0.0), 0)), "padding must be an integer, got 0.0"),
    (lambda: cv.conv2d(X, W, groups=True), "groups must be an integer, got True"),
    (lambda: cv.conv2d(X, W, algorithm=None), "algorithm must be one of"),
    (lambda: cv.conv2d_backward(Y, X, W, out=X), "out must be a tuple of 3 arrays, got ndarray"),
    (lambda: cv.max_pool2d(X, 2, ceil_mode="no"), "ceil_mode must be True or False, got 'no'"),
    (lambda: cv.max_pool2d_backward(POOLED, X, POOLED, 2), "indices must hold integers, got dtype float64"),
    (lambda: cv.gemm([[1]], [[1]], alpha=1j), "alpha must be a real number, got 1j"),
    (lambda: cv.set_num_threads(2.0), "n must be an integer, got 2.0"),
]


@pytest.mark.parametrize(
    ("error", "call", "message"),
    [pytest.param(ValueError, *row, id=row[1]) for row in VALUE_ERRORS]
    + [pytest.param(TypeError, *row, id=row[1]) for row in TYPE_ERRORS],
)
def test_message(error, call, message):
    cv.conv2d(X, W)  # the cached geometry of 1 must not serve 1.0 or True
    with pytest.raises(error, match=re.escape(message)):
        call()


@pytest.mark.parametrize("side", [HUGE, 2**21], ids=["overflowing", "terabytes"])
def test_a_huge_result_is_a_memory_error(backend_name, side):
    column = np.broadcast_to(1.0, (4 * side, 1))
    for call in (
        lambda: cv.conv2d(X, W, padding=side // 2),
        lambda: cv.conv2d(X, W, None, side, side, padding_mode="replicate"),
        lambda: cv.conv_transpose2d(Y, W, stride=side // 2),
        lambda: cv.adaptive_avg_pool2d(X, side),
        lambda: cv.gemm(column, column.T),
    ):
        with pytest.raises(MemoryError):
            call()


def test_integers_of_any_kind_are_accepted():
    expected = cv.conv2d(X, W, None, 2, 1)
    for stride, padding in (np.int8(2), [1, 1]), ([2], np.ones((2, 2), int)), (np.array(2), (1, [1, 1])):
        assert np.array_equal(cv.conv2d(X, W, None, stride, padding, groups=np.int64(1)), expected)


@pytest.mark.parametrize("stride", [True, 1.0, (1, True), (1.0, 1)])
def test_a_remembered_integer_does_not_excuse_what_equals_it(stride):
    for good in 1, (1, 1):
        cv.conv2d(X, W, stride=good)
    with pytest.raises(TypeError, match="stride must be an integer"):
        cv.conv2d(X, W, stride=stride)
