"""Each native step of a network against its NumPy version, which runs in float64."""

from itertools import product

import numpy as np
import pytest
from checks import FORMATS, assert_accurate, laid_out, nans, normal

from convolt import backends
from convolt.ops.geometry import conv_geometry

SHAPES = [(2, channels, 3, 5) for channels in (1, 3, 8, 15, 16, 17, 33, 64, 130)] + [(5, 24, 60, 61)]
CONVOLUTIONS = [  # shape of x, shape of weight, stride, padding, dilation, groups; every output side is even
    ((1, 16, 303, 303), (16, 2, 3, 3), 100, 0, 1, 8),  # narrow groups, too sparse to stage
    ((2, 16, 10, 14), (33, 16, 3, 3), 1, 1, 1, 1),
    ((9, 32, 16, 16), (32, 32, 3, 3), 1, 1, 1, 1),
    ((1, 256, 6, 6), (260, 256, 3, 3), 1, 1, 1, 1),
    ((3, 6, 14, 14), (16, 6, 5, 5), 1, 0, 1, 1),
    ((2, 24, 12, 10), (24, 24, 5, 5), 1, 2, 1, 1),
    ((3, 1, 28, 28), (6, 1, 5, 5), 1, 2, 1, 1),
    ((2, 3, 24, 20), (32, 3, 7, 7), 2, 3, 1, 1),
    ((2, 3, 64, 64), (32, 3, 5, 5), 1, 2, 1, 1),  # rows in pairs
    ((2, 32, 12, 16), (40, 32, 3, 3), 2, 1, 1, 1),
    ((2, 32, 12, 10), (32, 32, 3, 3), 1, 2, 2, 1),
    ((2, 40, 6, 8), (70, 40, 1, 1), 1, 0, 1, 1),
    ((2, 20, 12, 8), (24, 20, 1, 1), 2, 0, 1, 1),
    ((2, 20, 8, 10), (20, 1, 3, 3), 1, 1, 1, 20),
    ((2, 16, 8, 10), (32, 4, 3, 3), 1, 1, 1, 4),
]
FLAGS = False, True


def compare(native, method, arguments, dtype, channels_last, scale=0.0):
    """Call `method` on both back ends with copies of `arguments`, and compare every array afterwards."""
    outcomes = []
    for backend, precision in (native, dtype), (backends.load("numba"), np.float64):
        arrays = {
            id(value): laid_out(value.astype(dtype), precision, channels_last)
            for value in arguments
            if isinstance(value, np.ndarray)
        }
        getattr(backend, method)(*(arrays.get(id(value), value) for value in arguments))
        outcomes.append(arrays.values())
    for position, (actual, expected) in enumerate(zip(*outcomes, strict=True)):
        label = f"{method} array {position} {actual.shape} {dtype.__name__} {channels_last=}"
        assert np.array_equal(np.isnan(actual), np.isnan(expected)), label
        assert_accurate(np.nan_to_num(actual), np.nan_to_num(expected), label, scale)


def values(shape, count):
    return [normal(*shape, seed=seed, dtype=float) for seed in range(count)]


def test_copy(native):
    for shape, (dtype, source_order), target_order in product(SHAPES, FORMATS, FLAGS):
        x = laid_out(normal(*shape), dtype, source_order)
        for source in x, x[::-1, :, ::2, ::-1], np.broadcast_to(x[:1, :1], shape):
            out = nans(source.shape, dtype, target_order)
            native.copy(source, out)
            assert np.array_equal(out, source)


@pytest.mark.parametrize("spoiled", FLAGS, ids=["clean", "nan"])
@pytest.mark.parametrize("convolution", CONVOLUTIONS, ids=str)
def test_conv_fused(native, convolution, spoiled):
    x_shape, weight_shape, *_, groups = convolution
    window, shape = conv_geometry(*convolution)
    x, weight, bias, add = (normal(*s, dtype=float) for s in (x_shape, weight_shape, shape[1:2], shape))
    if spoiled:  # both trip the Winograd guard
        x[0, 0, 2, 2], x[-1, :, :, -4:] = np.nan, 0
    for relu, (addend, pool) in product(FLAGS, [(None, False), (add, False), (None, True)]):
        expected = nans((*shape[:2], *(side // (1 + pool) for side in shape[2:])), float)
        backends.load("numba").conv_fused(x, weight, bias, expected, window, groups, None, addend, relu, pool)
        for (dtype, order), out_order, cached in product(FORMATS, FLAGS, (None, False, True)):
            image, filters, offsets = (laid_out(array, dtype, order) for array in (x, weight, bias))
            extra = None if addend is None else laid_out(addend, dtype, out_order)
            packed = (
                None
                if cached is None
                else native.pack(image, filters, shape, order, window, groups, cached, False)
            )
            out = nans(expected.shape, dtype, out_order)
            native.conv_fused(image, filters, offsets, out, window, groups, packed, extra, relu, pool)
            label = (
                f"{relu=} {pool=} add={addend is not None} {dtype.__name__} {order=} {out_order=} {cached=}"
            )
            assert np.array_equal(np.isnan(out), np.isnan(expected)), label
            assert_accurate(np.nan_to_num(out), np.nan_to_num(expected), label)


@pytest.mark.parametrize("convolution", CONVOLUTIONS, ids=str)
def test_conv_input_grad_fused(native, convolution):
    x_shape, weight_shape, *_, groups = convolution
    window, shape = conv_geometry(*convolution)
    add, gate = values(x_shape, 2)
    gate = np.maximum(gate, 0)
    grad_out, weight = normal(*shape, dtype=float), normal(*weight_shape, dtype=float)
    grad_out[0, 0, 1, 1] = gate[-1, -1, 0, 0] = np.nan
    for form, addend, mask in product(FORMATS, (None, add), (None, gate)):
        arguments = grad_out, weight, nans(x_shape, float), window, groups, addend, mask
        compare(native, "conv_input_grad_fused", arguments, *form)


@pytest.mark.parametrize("kind", ["identity", "relu", "sigmoid", "tanh"])
def test_activations(native, kind):
    for shape, form in product([*SHAPES, (7,), (3, 37), (0, 4)], FORMATS):
        x, add, grad_out = values(shape, 3)
        x.flat[:5] = np.nan, 0, 200, -200, 1e-20
        for addend, out in (None, nans(shape, float)), (add, nans(shape, float)), (add, x), (add, add):
            compare(native, "activate", (kind, x, addend, out), *form)
        y = np.clip(x, 0, 1)
        for out in nans(shape, float), grad_out:
            compare(native, "activate_grad", (kind, grad_out, y, out), *form)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_batch_norm_steps(native, shape, dtype):
    x, add, grad_out = values(shape, 3)
    mean, scale, shift, slope, offset = values(shape[1:2], 5)
    first, second, out = nans(shape[1:2], float), nans(shape[1:2], float), nans(shape, float)
    for centre in 0, 1000:  # a large mean must not swamp the variance
        compare(native, "moments", (x + centre, first, second), dtype, True)
    for relu in FLAGS:
        for addend, target in (None, out), (add, out), (add, x):
            compare(native, "normalize", (x, mean, scale, shift, addend, relu, target), dtype, True)
        shared = grad_out, x, mean, scale, shift, relu
        compare(native, "normalize_sums", (*shared, first, second), dtype, True, (x.size / shape[1]) ** 0.5)
        for target in out, grad_out:
            compare(native, "normalize_grad", (*shared, slope, offset, target), dtype, True)


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_optimizer_steps(native, weight_decay):
    for shape, form in product([*SHAPES, (7,), (3, 37)], FORMATS):
        data, grad, mean, root = values(shape, 4)
        compare(native, "sgd_step", (data, grad, None, 0.3, 0.0, weight_decay), *form)
        compare(native, "sgd_step", (data, grad, mean, 0.3, 0.9, weight_decay), *form)
        for step in 1, 40:
            arguments = data, grad, mean, root**2 + 0.01, 0.3, 0.9, 0.999, 1e-8, weight_decay, step
            compare(native, "adam_step", arguments, *form)
