"""The array rules that all functions share: ranks, dtypes, strides, memory order and `out=`."""

import tracemalloc
from itertools import product

import numpy as np
import pytest
from checks import STORAGES, assert_accurate, is_dense, laid_out, normal

import convolt

X, WEIGHT, BIAS = normal(2, 8, 6, 8), normal(8, 8, 3, 3), normal(8)
POOLED = normal(2, 8, 3, 4)
INDICES = np.broadcast_to(2 * np.arange(3)[:, None] * 8 + 2 * np.arange(4), POOLED.shape).copy()
CALLS = {  # arrays, then the other arguments
    "conv2d": ((X, WEIGHT, BIAS), {"padding": 1}),
    "conv2d_backward": ((X + 1, X, WEIGHT), {"padding": 1}),
    "conv_transpose2d": ((X, WEIGHT, BIAS), {"stride": 2}),
    "conv_transpose2d_backward": ((X + 1, X, WEIGHT), {"padding": 1}),
    "max_pool2d": ((X,), {"kernel_size": 2, "return_indices": True}),
    "max_pool2d_backward": ((POOLED, X, INDICES), {"kernel_size": 2}),
    "avg_pool2d": ((X,), {"kernel_size": 2}),
    "avg_pool2d_backward": ((POOLED, X), {"kernel_size": 2}),
    "adaptive_avg_pool2d": ((X,), {"output_size": (3, 4)}),
    "adaptive_avg_pool2d_backward": ((POOLED, X), {}),
}
each_function = pytest.mark.parametrize("name", CALLS)


def call(name, transform=lambda array: array, out=None):
    """The function's results as a tuple, after `transform` of each of its arrays."""
    arrays, options = CALLS[name]
    out = out[0] if out is not None and len(out) == 1 else out
    results = getattr(convolt, name)(*map(transform, arrays), **options, out=out)
    return results if isinstance(results, tuple) else (results,)


def assert_same(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        assert actual.dtype == wanted.dtype
        assert_accurate(actual if actual.dtype.kind == "f" else actual.astype(float), wanted)


@each_function
@pytest.mark.parametrize("storage", STORAGES)
def test_any_storage_gives_the_same_result_and_is_not_written(backend, name, storage):
    stored = {id(array): STORAGES[storage](array.copy()) for array in CALLS[name][0]}
    assert_same(call(name, lambda array: stored[id(array)]), call(name))
    assert all(np.array_equal(stored[id(array)], array) for array in CALLS[name][0])


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("groups", [1, 32])
def test_flipped_channels_last_images(backend, axis, groups):
    x = np.flip(laid_out(normal(2, 32, 9, 11), np.float32, True), axis)
    weight, options = normal(32, 32 // groups, 3, 3), {"padding": 1, "groups": groups}
    flipped, copied = (
        (convolt.conv2d(a, weight, **options), *convolt.conv2d_backward(a, a, weight, **options))
        for a in (x, x.copy())
    )
    assert_same(flipped, copied)


@each_function
@pytest.mark.parametrize("axis", range(4))
def test_broadcast_inputs(backend, name, axis):
    def broadcast(array):
        return np.broadcast_to(array.take([0], axis % array.ndim), array.shape)

    assert_same(call(name, broadcast), call(name, lambda array: broadcast(array).copy()))


@each_function
@pytest.mark.parametrize("storage", STORAGES)
def test_results_follow_the_order_of_the_input(backend_name, name, storage):
    for result in call(name, STORAGES[storage]):
        assert result.ndim == 1 or is_dense(result, storage in ("channels_last", "cropped"))


def test_the_weight_decides_an_open_order(backend_name):
    for order in False, True:
        weight = laid_out(WEIGHT, np.float32, order)
        assert is_dense(convolt.conv2d(X[:, :, :1, :1], weight, padding=2), order)
        assert is_dense(convolt.conv_transpose2d(X[:, :, :1, :1], weight), order)
        assert is_dense(convolt.conv2d(X, weight), False)
        assert is_dense(convolt.conv2d(laid_out(X[:, :1], np.float32, order), weight[:, :1]), False)


def test_a_gradient_follows_its_own_array(backend_name):
    for orders in product((False, True), repeat=3):
        arrays = [laid_out(array, np.float32, o) for array, o in zip((X, X, WEIGHT), orders, strict=True)]
        grad_x, grad_weight, _ = grads = convolt.conv2d_backward(*arrays, padding=1)
        assert is_dense(grad_x, orders[1]) and is_dense(grad_weight, orders[2])
        assert_same(grads, convolt.conv2d_backward(X, X, WEIGHT, padding=1))


@each_function
def test_an_unbatched_image(backend_name, name):
    def one_image(array, index):
        return array if array is WEIGHT or array is BIAS else laid_out(array, array.dtype, True)[index]

    batched = call(name, lambda array: one_image(array, slice(1)))
    unbatched = call(name, lambda array: one_image(array, 0))
    assert_same(unbatched, [result[0] if len(result) == 1 else result for result in batched])
    assert unbatched[0].ndim == 3 and is_dense(unbatched[0], True)


@each_function
def test_a_plain_image(backend_name, name):
    batched = call(name, lambda array: array[:1, :1] if array.ndim == 4 else array[:1])
    plain = call(name, lambda array: array[0, 0] if array.ndim == 4 else array[:1])
    assert_same(plain, [result[0, 0] if result.ndim == 4 else result for result in batched])


def test_a_plain_image_takes_a_number_as_its_bias(backend_name):
    assert convolt.conv2d([[1, 2]], [[3]], 10).tolist() == [[13, 16]]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("float32", "float64", "float64"), ("float16", "float16", "float32"), ("int64", "float32", "float32"),
        ("uint8", "float64", "float64"), ("uint8", "int16", "float32"), ("bool", "uint8", "float32"),
        ("uint8", "int32", "float64"), ("int64", "float16", "float32"), (">f8", "float32", "float64"),
    ],
)  # fmt: skip
def test_working_dtype(backend_name, first, second, expected):
    a, b = np.ones((3, 3), first), np.ones((3, 3), second)
    assert convolt.conv2d(a, b).dtype == convolt.gemm(b, a).dtype == expected
    assert convolt.conv2d(a, b).item() == 9


def test_pooling_gradients_ignore_the_values_and_dtype_of_x(backend_name):
    assert_same(
        [convolt.avg_pool2d_backward(POOLED, np.full(X.shape, np.nan), 2)], call("avg_pool2d_backward")
    )


@each_function
@pytest.mark.parametrize("dtype", [np.complex64, np.longdouble, object, str])
def test_other_dtypes_are_refused(name, dtype):
    for spoiled in CALLS[name][0]:
        with pytest.raises(TypeError, match="must hold integers"):
            call(name, lambda array, spoiled=spoiled: array.astype(dtype) if array is spoiled else array)


@each_function
def test_out_is_overwritten_and_returned_in_either_order(backend, name):
    expected = call(name)
    for orders in product((False, True), repeat=len(expected)):
        out = [laid_out(np.full(e.shape, 77), e.dtype, o) for e, o in zip(expected, orders, strict=True)]
        results = call(name, out=out)
        assert all(result is given for result, given in zip(results, out, strict=True))
        assert_same(results, expected)


@each_function
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda out: out[1:], ValueError, "out must have shape"),
        (lambda out: out.astype(np.float64), ValueError, "out must have dtype"),
        (STORAGES["byte_swapped"], ValueError, "out must have dtype"),
        (STORAGES["read_only"], ValueError, "out must be writeable"),
        (STORAGES["unaligned"], ValueError, "out must be aligned"),
        (STORAGES["every_other"], ValueError, "out must be dense"),
        (np.ndarray.tolist, TypeError, "out must be a NumPy array"),
    ],
)
def test_a_bad_out_is_refused_before_anything_is_written(name, spoil, error, message):
    out = [np.full_like(result, 77) for result in call(name)]
    out[-1] = spoil(out[-1])
    with pytest.raises(error, match=message):
        call(name, out=out)
    assert all((np.asarray(array) == 77).all() for array in out)


def test_overlaps_are_refused_and_neighbours_are_not():
    images = normal(3, 8, 6, 8)
    with pytest.raises(ValueError, match="overlap"):
        convolt.conv2d(images[:2], WEIGHT, padding=1, out=images[1:])
    shared = np.empty_like(WEIGHT)
    with pytest.raises(ValueError, match="overlap"):
        convolt.conv2d_backward(X, X, WEIGHT, padding=1, out=(None, shared, shared.ravel()[:8]))
    convolt.conv2d(images[::2, :4], WEIGHT[:4, :4], padding=1, out=images[1].reshape(2, 4, 6, 8))


@pytest.mark.parametrize("name", ["conv2d_backward", "conv_transpose2d_backward"])
def test_needs(backend, name):
    arrays, options = CALLS[name]
    expected = call(name)
    for needs in product((False, True), repeat=3):
        grads = getattr(convolt, name)(*arrays, **options, needs=needs)
        assert tuple(grad is not None for grad in grads) == needs
        assert_same(
            [g for g in grads if g is not None], [e for e, n in zip(expected, needs, strict=True) if n]
        )


@pytest.mark.parametrize("channels_last", [False, True])
def test_inputs_are_not_copied(backend_name, channels_last):
    x = laid_out(normal(8, 8, 200, 200), np.float32, channels_last)
    out = convolt.conv2d(x, WEIGHT, padding=1)
    tracemalloc.start()
    convolt.conv2d(x, WEIGHT.astype(np.int8), padding=1, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 2


def test_memory_is_reused_only_once_nothing_refers_to_it():
    x = np.ones((4, 8, 64, 64), np.float32)
    corner = convolt.max_pool2d(x, 1)[0, 0, :2, :2]  # a view outlives its result
    others = [convolt.max_pool2d(2 * x, 1) for _ in range(3)]
    assert (corner == 1).all()
    assert len({other.ctypes.data for other in others}) == 3
    address = others.pop().ctypes.data
    assert convolt.max_pool2d(x, 1).ctypes.data == address
