"""The five numerical promises: accurate, local, exact on small integers, repeatable, current."""

import numpy as np
import pytest
from checks import assert_accurate, laid_out, normal

import convolt
from convolt.reference import conv2d_im2col, conv2d_im2col_backward, conv2d_naive, conv2d_naive_backward

LAYERS = {  # shape of x, shape of weight, stride, padding, dilation, groups
    "3x3": ((3, 32, 22, 19), (32, 32, 3, 3), 1, 1, 1, 1),
    "deep": ((2, 256, 7, 7), (256, 256, 3, 3), 1, 1, 1, 1),
    "5x5": ((2, 16, 21, 18), (24, 16, 5, 5), 1, 2, 1, 1),
    "7x7": ((1, 16, 23, 20), (16, 16, 7, 7), 1, 3, 1, 1),
    "1x7": ((2, 16, 9, 25), (16, 16, 1, 7), 1, (0, 3), 1, 1),
    "strided": ((2, 32, 23, 20), (32, 32, 3, 3), 2, 1, 1, 1),
    "strided_4x4": ((2, 16, 24, 22), (32, 16, 4, 4), 2, 1, 1, 1),
    "dilated": ((2, 16, 21, 22), (16, 16, 3, 3), 1, 2, 2, 1),
    "pointwise": ((2, 40, 9, 11), (24, 40, 1, 1), 1, 0, 1, 1),
    "stem": ((2, 3, 31, 34), (16, 3, 7, 7), 2, 3, 1, 1),
    "first": ((3, 2, 19, 38), (12, 2, 5, 5), 1, 2, 1, 1),
    "colours_out": ((2, 16, 19, 22), (3, 16, 3, 3), 1, 1, 1, 1),
    "depthwise": ((2, 24, 15, 18), (24, 1, 3, 3), 1, 1, 1, 24),
    "narrow_groups": ((2, 32, 15, 18), (32, 4, 3, 3), 1, 1, 1, 8),
}


class Layer:
    """Seeded arrays for one of `LAYERS`."""

    def __init__(self, name, channels_last):
        x_shape, weight_shape, *self.options = LAYERS[name]
        self.x = laid_out(normal(*x_shape), np.float32, channels_last)
        self.weight, self.bias = normal(*weight_shape, seed=1), normal(weight_shape[0])
        shape = convolt.explain(self.x, self.weight, *self.options).output_shape
        self.grad_out = laid_out(normal(*shape, seed=2), np.float32, channels_last)
        suits_winograd = name not in ("pointwise", "colours_out", "depthwise")
        on_native = convolt.info()["backend"] == "native"
        self.algorithms = ["auto", "winograd"] if suits_winograd and on_native else ["auto"]

    def results(self, algorithm="auto"):
        x, weight, options = self.x, self.weight, self.options
        y = convolt.conv2d(x, weight, self.bias, *options, algorithm=algorithm)
        return y, *convolt.conv2d_backward(self.grad_out, x, weight, *options, algorithm=algorithm)

    def exact(self):
        x, weight = self.x.astype(float), self.weight.astype(float)
        with np.errstate(all="ignore"):
            y = conv2d_im2col(x, weight, self.bias, *self.options)
            return y, *conv2d_im2col_backward(self.grad_out, x, weight, *self.options)


@pytest.fixture(params=[False, True], ids=["c_order", "channels_last"])
def channels_last(request):
    return request.param


@pytest.fixture(params=LAYERS)
def layer(request, backend, channels_last):
    return Layer(request.param, channels_last)


def kinds(array):
    """0 for a finite value, and a code each for NaN and the two infinities."""
    return np.isnan(array) + 2 * np.isposinf(array) + 3 * np.isneginf(array)


def test_accurate_after_a_relu(layer):
    np.maximum(layer.x, 0, out=layer.x)
    np.maximum(layer.grad_out, 0, out=layer.grad_out)
    expected = layer.exact()
    for algorithm in layer.algorithms:
        for actual, wanted in zip(layer.results(algorithm), expected, strict=True):
            assert_accurate(actual, wanted, algorithm)


@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (8, 1), (8, 8)])
def test_accurate_over_a_million_pixels(backend, channels_last, channels, groups):
    x = laid_out(np.abs(normal(16, channels, 256, 256)), np.float32, channels_last)
    weight = normal(channels, channels // groups, 3, 3)
    _, grad_weight, grad_bias = convolt.conv2d_backward(x, x, weight, 1, 1, 1, groups, needs=(0, 1, 1))
    by_channel = x.astype(float).swapaxes(0, 1).reshape(channels, -1)
    products = by_channel @ by_channel.T
    assert_accurate(grad_weight[:, :, 1, 1], products if groups == 1 else products.diagonal()[:, None])
    assert_accurate(grad_bias, by_channel.sum(1))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30, -9999.0, 300.0])
def test_local(layer, value):
    usual = [array.std() for array in layer.results()[:2]]
    for array in layer.x, layer.grad_out:
        array[0, 1, array.shape[2] // 2, 3] = array[-1, -1, -1, -1] = value
    expected = layer.exact()
    for algorithm in layer.algorithms:
        for actual, wanted, size in zip(layer.results(algorithm), expected, usual, strict=False):
            assert np.array_equal(kinds(actual), kinds(wanted)), algorithm
            finite = np.isfinite(wanted)
            wanted = np.where(finite, wanted, 0)
            allowed = 1e-4 * np.maximum(size, np.abs(wanted).max(1, keepdims=True))
            assert (np.abs(np.where(finite, actual, 0) - wanted) <= allowed).all(), algorithm


def test_a_quiet_region_keeps_its_own_accuracy(layer):
    for array in layer.x, layer.grad_out:
        array[..., : array.shape[3] // 2 + 1] *= 1e-6
    layer.bias[:] = 0
    expected = layer.exact()
    for algorithm in layer.algorithms:
        for actual, wanted in zip(layer.results(algorithm)[:2], expected, strict=False):
            assert (np.abs(actual - wanted) <= 1e-4 * np.abs(wanted).max(1, keepdims=True)).all(), algorithm


def test_a_window_of_zeros_gives_exactly_the_bias(layer):
    for array in layer.x, layer.grad_out:
        array[..., : array.shape[3] // 2 + 1] = 0
    expected = layer.exact()
    untouched, unreached = expected[0] == layer.bias[:, None, None], expected[1] == 0
    assert untouched.any() and unreached.any()
    for algorithm in layer.algorithms:
        y, grad_x, _, _ = layer.results(algorithm)
        assert np.array_equal(y[untouched], expected[0][untouched]), algorithm
        assert not grad_x[unreached].any(), algorithm


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("spoiled", ["weight", "x", "grad_out"])
def test_non_finite_weights_and_weight_gradients_are_those_of_a_direct_convolution(layer, spoiled, value):
    layer.options[1] = 0  # whether an infinity times the padding is a NaN is not promised
    shape = convolt.explain(layer.x, layer.weight, *layer.options).output_shape
    layer.grad_out = layer.grad_out[:, :, : shape[2], : shape[3]]
    getattr(layer, spoiled)[0, 0, 0, 0] = value
    checked = 0 if spoiled == "weight" else 2
    expected = layer.exact()[checked]
    for algorithm in layer.algorithms:
        actual = layer.results(algorithm)[checked]
        assert np.array_equal(kinds(actual), kinds(expected)), algorithm
        assert_accurate(actual[np.isfinite(actual)], expected[np.isfinite(expected)], algorithm)


@pytest.mark.parametrize(("channels", "filters", "groups"), [(1, 1, 1), (3, 64, 1), (7, 32, 1), (28, 64, 4)])
def test_exact_on_small_integers(backend, channels_last, channels, filters, groups):
    for kernel in 3, 5:
        x = laid_out(np.round(9 * normal(2, channels, 20, 23)), np.float32, channels_last)
        weight = np.round(4 * normal(filters, channels // groups, kernel, kernel))
        y = convolt.conv2d(x, weight, groups=groups)
        assert np.array_equal(y, conv2d_naive(x, weight, groups=groups))
        grad_out = np.sign(y)
        expected = conv2d_naive_backward(grad_out, x, weight, groups=groups)
        assert all(map(np.array_equal, convolt.conv2d_backward(grad_out, x, weight, groups=groups), expected))


@pytest.mark.parametrize(("kernel", "stride"), [(2, 1), (3, 1), (5, 1), (7, 1), (3, 2), (7, 2), (11, 4)])
def test_rows_in_pairs_are_exact_on_bytes(native, channels_last, kernel, stride):
    x = laid_out(np.random.default_rng(0).integers(256, size=(2, 3, 37, 70)), np.float32, channels_last)
    weight = np.round(30 * normal(16, 3, kernel, kernel))
    weight[weight == 0] = 1
    y = convolt.conv2d(x, weight, None, stride, algorithm="winograd")
    assert np.array_equal(y, conv2d_im2col(x.astype(float), weight.astype(float), None, stride))


def test_a_zero_weight_of_a_first_layer_hides_its_input(native, channels_last):
    x, weight = laid_out(normal(4, 3, 64, 64), np.float32, channels_last), normal(37, 3, 7, 7)
    weight[-1, :, 4:] = 0
    for algorithm in "auto", "winograd":
        clean = convolt.conv2d(x, weight, algorithm=algorithm)
        for row in 30, 31:
            marked = x.copy(order="K")
            marked[:, :, row:] = 1e6
            y = convolt.conv2d(marked, weight, algorithm=algorithm)
            assert np.array_equal(y[:, -1, : row - 3], clean[:, -1, : row - 3])


def test_forcing_winograd_on_few_channels_is_exact_if_the_window_covers_an_axis(native, channels_last):
    x = laid_out(np.round(9 * normal(8, 1, 200, 64)), np.float32, channels_last)
    weight = laid_out(np.round(4 * normal(64, 1, 5, 64)), np.float32, channels_last)
    assert np.array_equal(convolt.conv2d(x, weight, algorithm="winograd"), conv2d_im2col(x, weight))


@pytest.mark.parametrize(("pixels", "weights"), [(3e38, 1e-3), (1e-3, 3e38), (1e19, 3e18)])
def test_rows_in_pairs_do_not_overflow_before_a_direct_sum(native, channels_last, pixels, weights):
    x = laid_out(pixels * np.sign(normal(2, 2, 12, 20)), np.float32, channels_last)
    weight = np.float32(weights) * np.sign(normal(16, 2, 3, 1))
    expected = conv2d_im2col(x.astype(float), weight.astype(float))
    assert_accurate(convolt.conv2d(x, weight, algorithm="winograd"), expected)


@pytest.mark.parametrize("channels", [1, 7])
def test_exact_on_small_integers_if_the_window_covers_an_axis(backend, channels_last, channels):
    """The cells of that axis become channels, of which there are then enough for Winograd."""
    for image, kernel in ((200, 64), (5, 64)), ((64, 200), (64, 5)):
        x = laid_out(np.round(9 * normal(8, channels, *image)), np.float32, channels_last)
        weight = laid_out(np.round(4 * normal(64, channels, *kernel)), np.float32, channels_last)
        y = convolt.conv2d(x, weight)
        assert np.array_equal(y, conv2d_im2col(x, weight))
        expected = conv2d_im2col_backward(np.sign(y), x, weight)
        assert all(map(np.array_equal, convolt.conv2d_backward(np.sign(y), x, weight), expected))


def test_exact_on_small_integers_if_a_transposed_window_covers_an_axis(backend, channels_last):
    x = laid_out(np.round(9 * normal(8, 1, 64, 200)), np.float32, channels_last)
    weight = laid_out(np.round(4 * normal(1, 64, 64, 5)), np.float32, channels_last)
    expected = conv2d_im2col(x, weight.swapaxes(0, 1)[..., ::-1, ::-1], padding=(0, 4))
    assert np.array_equal(convolt.conv_transpose2d(x, weight, padding=(63, 0)), expected)


def bits_at_each_thread_count(set_threads, compute):
    runs = set()
    for threads in 1, 2, 5, 2:
        set_threads(threads)
        runs.add(b"".join(array.tobytes() for array in compute()))
    return runs


def test_convolution_is_repeatable(layer, set_threads):
    layer.x, layer.grad_out = (np.concatenate([array] * 5) for array in (layer.x, layer.grad_out))
    for algorithm in layer.algorithms:
        assert len(bits_at_each_thread_count(set_threads, lambda a=algorithm: layer.results(a))) == 1, (
            algorithm
        )


def test_rows_in_pairs_are_repeatable_beside_a_nan(native, channels_last, set_threads):
    x, weight = laid_out(normal(3, 3, 50, 60), np.float32, channels_last), normal(96, 3, 5, 5)
    x[1, 0, 20, 20] = np.nan
    runs = bits_at_each_thread_count(set_threads, lambda: [convolt.conv2d(x, weight, algorithm="winograd")])
    assert len(runs) == 1


def test_products_and_pooling_are_repeatable(backend, channels_last, set_threads):
    a, x = normal(300, 3000), laid_out(normal(4, 20, 90, 90), np.float32, channels_last)
    weight = normal(20, 20, 1, 1)

    def compute():
        y, indices = convolt.max_pool2d(x, 3, 1, 1, return_indices=True)
        return [
            *(convolt.gemm(left, right) for left, right in [(a, a.T), (a[:1], a.T), (a.T, a[:, :1])]),
            convolt.max_pool2d_backward(y, x, indices, 3, 1, 1),
            convolt.avg_pool2d_backward(x, x, 3, 1, 1),
            convolt.adaptive_avg_pool2d(x, 1),
            convolt.conv2d_backward(x, x, weight, needs=(False, False, True))[2],
        ]

    assert len(bits_at_each_thread_count(set_threads, compute)) == 1


def test_current(layer):
    layer.results()
    layer.weight[1, 0, 0, 0] += 5
    layer.bias[2] -= 5
    layer.x[0, 0, 2, 2] += 5
    for actual, wanted in zip(layer.results(), layer.exact(), strict=True):
        assert_accurate(actual, wanted)


@pytest.mark.parametrize(("fill", "scale"), [(1e6, 1), (1e20, 1), (1e6, 1e-30)])
def test_masked_fill_stays_out_of_the_weight_gradient(native, fill, scale):
    x, grad_out, weight = normal(4, 32, 64, 64), normal(4, 32, 64, 64, seed=1), normal(32, 32, 3, 3)
    x[:, :, :42], grad_out[:, :, :43] = fill, 0
    x *= np.float32(scale)
    expected = conv2d_im2col_backward(*(a.astype(float) for a in (grad_out, x, weight)), padding=1)[1]
    assert_accurate(convolt.conv2d_backward(grad_out, x, weight, padding=1)[1], expected)


def test_infinite_weight_under_a_huge_stride(backend):
    one, x = np.ones((1, 1, 1, 1), np.float32), np.ones((1, 1, 1000, 1000), np.float32)
    grad_x = convolt.conv2d_backward(one, x, one * np.inf, stride=1000, needs=(True, False, False))[0]
    assert grad_x[0, 0, 0, 0] == np.inf
    assert np.count_nonzero(grad_x) == 1
