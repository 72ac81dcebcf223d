"""What the shared tests cannot know to aim at: each variant of the GPU's kernels, and the edges of each.

test_cuda.py runs this file under on_device.py.
"""

import re

import numpy as np
import pytest
from builds import SOURCES
from checks import assert_accurate, laid_out, normal
from on_device import STANDIN, to_device, to_host

import convolt
from convolt.reference import conv2d_im2col, conv2d_im2col_backward

ORDERS = "rising", "falling", "shuffled"
standin_only = pytest.mark.skipif(not STANDIN, reason="needs the stand-in's control over threads")

LAYERS = {  # shape of x, shape of weight, stride, padding, dilation, groups, algorithm
    "vectors": ((2, 24, 6, 6), (20, 24, 1, 1), 1, 0, 1, 1, "direct"),
    "padded": ((2, 12, 9, 7), (70, 12, 3, 2), (2, 1), ((1, 0), (2, 1)), (1, 2), 1, "direct"),
    "grouped": ((1, 26, 7, 8), (22, 13, 3, 3), 1, 1, 1, 2, "direct"),
    "split": ((1, 64, 4, 3), (12, 64, 3, 3), 1, 1, 1, 1, "direct"),
    "unreached": ((1, 9, 11, 10), (10, 9, 2, 1), 3, 0, 1, 1, "direct"),
    "winograd": ((2, 9, 7, 10), (12, 9, 3, 3), 1, 1, 1, 1, "winograd"),
    "winograd_dilated": ((1, 16, 11, 9), (16, 8, 3, 3), 1, ((2, 0), (3, 4)), (2, 3), 2, "winograd"),
    "winograd_split": ((1, 72, 8, 8), (40, 72, 3, 3), 1, 1, 1, 1, "winograd"),
    "depthwise_dilated": ((1, 3, 13, 12), (3, 1, 3, 3), 1, (1, 3), (2, 3), 3, "auto"),
    "depthwise_odd": ((1, 4, 9, 13), (4, 2, 3, 3), 2, ((3, 0), (1, 2)), 1, 2, "auto"),
    "narrow": ((2, 6, 11, 6), (9, 2, 2, 4), (3, 1), 2, (2, 1), 3, "auto"),
    **{
        f"depthwise_{taps}x{width}_s{stride}_p{pad}": (
            (2, 5, 19, 8),
            (10, 1, taps, width),
            stride,
            pad,
            1,
            5,
            "auto",
        )
        for taps, stride in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]
        for width, pad in [(taps, taps // 2), (3, 2)]
    },
}


@pytest.fixture
def put(request):
    return lambda array: to_device(request.config.getoption("library"), array)


def passes(put, name, channels_last):
    """The layer's results on the device, and in float64."""
    x_shape, weight_shape, *options, algorithm = LAYERS[name]
    x, weight, bias = normal(*x_shape), normal(*weight_shape), normal(weight_shape[0])
    y = conv2d_im2col(x.astype(float), weight, bias, *options)
    grad_out = normal(*y.shape, seed=1)
    expected = y, *conv2d_im2col_backward(grad_out.astype(float), x, weight, *options)
    x, grad_out = (put(laid_out(array, np.float32, channels_last)) for array in (x, grad_out))
    y = convolt.conv2d(x, put(weight), put(bias), *options, algorithm=algorithm)
    grads = convolt.conv2d_backward(grad_out, x, put(weight), *options, algorithm=algorithm)
    return [to_host(array) for array in (y, *grads)], expected


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_every_order_of_threads_gives_the_same_right_bits(put, monkeypatch, name, channels_last):
    runs = set()
    for order in ORDERS:
        monkeypatch.setenv("STANDIN_ORDER", order)
        results, expected = passes(put, name, channels_last)
        for actual, wanted in zip(results, expected, strict=True):
            assert_accurate(actual, wanted, order)
        runs.add(b"".join(array.tobytes() for array in results))
    assert len(runs) == 1


@pytest.mark.parametrize("channels_last", [False, True])
def test_winograd_does_not_leave_its_work_to_the_guard(put, channels_last):
    """The guard would hide a kernel that made NaNs. Its direct sums of small integers are exact."""
    x, weight, grad_out = (np.round(9 * normal(*s)) for s in [(2, 16, 9, 9), (20, 16, 3, 3), (2, 20, 7, 7)])
    expected = conv2d_im2col(x, weight), *conv2d_im2col_backward(grad_out, x, weight)[:2]
    x, weight, grad_out = (put(laid_out(a, np.float32, channels_last)) for a in (x, weight, grad_out))
    y = convolt.conv2d(x, weight, algorithm="winograd")
    grads = convolt.conv2d_backward(grad_out, x, weight, algorithm="winograd")
    for actual, wanted in zip(map(to_host, (y, *grads[:2])), expected, strict=True):
        assert_accurate(actual, wanted)
        assert np.mean(actual != wanted) > 0.5


@pytest.mark.parametrize("sizes", [(128, 128), (128, 64), (64, 128), (64, 64), (128, 32), (32, 128)], ids=str)
def test_each_tile_with_each_way_of_loading(put, sizes):
    for less, depth in (0, 20), (3, 9):  # vectors, then single floats
        a, b = (
            normal(2 * sizes[0] - less if sizes[0] == 128 else sizes[0] - less, depth),
            normal(depth, sizes[1] - less),
        )
        for order in "CF":
            product = convolt.gemm(put(np.array(a, order=order)), put(np.array(b, order=order)))
            assert_accurate(to_host(product), a.astype(float) @ b)


def test_an_array_that_starts_between_vectors(put):
    a, b = normal(8, 16), normal(16, 16)
    assert_accurate(
        to_host(convolt.gemm(put(a)[:, 1:9], put(b)[:8, 3:7])), a[:, 1:9].astype(float) @ b[:8, 3:7]
    )


def test_a_depth_of_several_tables_and_rounds(put):
    """So many groups fill the GPU, so that the depth is not split but added up in two rounds."""
    x, weight = normal(1, 530 * 570, 3, 3), normal(530 * 5, 570, 3, 3)
    y = convolt.conv2d(put(x), put(weight), groups=530)
    assert_accurate(to_host(y), convolt.conv2d(x.astype(float), weight, groups=530))


@pytest.mark.parametrize(("channels", "side"), [(264, 4), (8, 68)], ids=["channels", "tiles"])
def test_a_winograd_block_adds_up_several_runs(put, channels, side):
    """So many groups fill the GPU, so that the depth is not split."""
    x, weight, bias = normal(1, 132 * channels, side, side), normal(132 * 8, channels, 3, 3), normal(132 * 8)
    options = {"padding": 1, "groups": 132}
    y = convolt.conv2d(x.astype(float), weight, bias, **options)
    if channels > 8:
        actual, expected = convolt.conv2d(*map(put, (x, weight, bias)), **options, algorithm="winograd"), y
    else:
        arrays = y.astype(np.float32), x, weight
        options["needs"] = False, True, False
        actual = convolt.conv2d_backward(*map(put, arrays), **options, algorithm="winograd")[1]
        expected = convolt.conv2d_backward(y, x, weight, **options)[1]
    assert_accurate(to_host(actual), expected)


def test_winograd_on_many_tiles(put):
    x, weight = normal(1, 8, 690, 690), normal(8, 8, 3, 3)
    y = convolt.conv2d(put(x), put(weight), padding=1, algorithm="winograd")
    assert_accurate(to_host(y), convolt.conv2d(x.astype(float), weight, padding=1))
    options = {"padding": 1, "needs": (0, 1, 0)}
    _, grad, _ = convolt.conv2d_backward(put(x), put(x), put(weight), **options, algorithm="winograd")
    assert_accurate(to_host(grad), convolt.conv2d_backward(x.astype(float), x, weight, **options)[1])


def test_sums_split_between_blocks(put):
    x = np.abs(normal(1, 2, 150, 170))
    for channels_last in False, True:
        image = put(laid_out(x, np.float32, channels_last))
        assert_accurate(to_host(convolt.adaptive_avg_pool2d(image, 1)), x.mean((2, 3), float, keepdims=True))
        weight = put(normal(2, 1, 3, 3))
        _, *grads = convolt.conv2d_backward(image, image, weight, padding=1, groups=2, needs=(0, 1, 1))
        _, *expected = conv2d_im2col_backward(x.astype(float), x, normal(2, 1, 3, 3), padding=1, groups=2)
        for actual, wanted in zip(grads, expected, strict=True):
            assert_accurate(to_host(actual), wanted)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30, -9999])
@pytest.mark.parametrize("channels", [8, 48], ids=["whole", "split"])
def test_the_guard_keeps_a_pixel_in_its_windows(put, value, channels):
    x, weight = normal(1, channels, 9, 10), normal(8, channels, 3, 3)
    x[..., 6:] = 0
    expected = conv2d_im2col(x.astype(float), weight)
    x[0, 0, 3, 3] = value
    y = to_host(convolt.conv2d(put(x), put(weight), algorithm="winograd"))
    reached = np.zeros(y.shape, bool)
    reached[..., 1:4, 1:4] = True
    assert np.abs(y - expected)[~reached].max() < 1e-4 and not y[..., 6:].any()
    assert np.allclose(y[reached], convolt.conv2d(x, weight)[reached], rtol=1e-3, equal_nan=True)


@pytest.mark.parametrize("value", [np.nan, 1e8])
def test_the_guard_has_a_weight_gradient_computed_again(put, value):
    x, weight, grad_out = normal(1, 8, 10, 10), normal(8, 8, 3, 3), normal(1, 8, 8, 8)
    x[0, 0, 4, 4], grad_out[..., 2:5, 2:5] = value, 0
    _, grad, _ = convolt.conv2d_backward(
        *map(put, (grad_out, x, weight)), needs=(0, 1, 0), algorithm="winograd"
    )
    _, expected, _ = conv2d_im2col_backward(grad_out.astype(float), x, weight)
    assert np.allclose(to_host(grad), expected, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_padding_times_a_weight_that_is_not_finite_is_nan(put, value):
    x, weight = np.abs(normal(1, 8, 6, 6)), normal(8, 8, 3, 3)
    weight[0, 0, 0, 0] = value
    y = convolt.conv2d(put(x), put(weight), padding=1, algorithm="winograd")
    assert np.allclose(to_host(y), convolt.conv2d(x, weight, padding=1), atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("axis", [1, 3], ids=["channels", "columns"])
def test_bits_do_not_depend_on_an_address(put, axis):
    wider = laid_out(normal(2, 20, 20, 20), np.float32, axis == 1)
    runs = set()
    for start in 0, 1:
        part = put(np.roll(wider, start, axis))[(slice(None),) * axis + (slice(start, start + 16),)]
        weight = put(normal(part.shape[1], part.shape[1], 3, 3))
        grads = convolt.conv2d_backward(part, part, weight, padding=1, algorithm="winograd")
        runs.add(b"".join(to_host(grad).tobytes() for grad in grads))
    assert len(runs) == 1


def test_indices_may_point_anywhere_in_their_plane(put):
    x, grad_out = normal(2, 3, 8, 10), np.round(9 * normal(2, 3, 4, 5))
    indices = np.random.default_rng(0).integers(0, 80, grad_out.shape)
    grad_x = convolt.max_pool2d_backward(put(grad_out), put(x), put(indices), 2)
    assert np.array_equal(to_host(grad_x), convolt.max_pool2d_backward(grad_out, x, indices, 2))


@standin_only
def test_offsets_past_32_bits(put):
    """Only the pages that the image touches are ever given memory."""
    import mmap

    import cupy
    from mocks import Pointer

    x, weight = normal(2, 8, 6, 6), normal(8, 8, 3, 3)
    apart = 4 * (2**32 + 4)
    no_reserve = 0x4000
    memory = np.frombuffer(mmap.mmap(-1, apart + x.nbytes, flags=mmap.MAP_PRIVATE | no_reserve), np.uint8)
    spread = cupy.ndarray(x.shape, x.dtype, Pointer(memory), (apart, *x.strides[1:]))
    spread.set(x)
    for function in (
        lambda x: convolt.conv2d(x, put(weight), algorithm="winograd"),
        lambda x: convolt.conv2d(x, put(weight[:, :1]), groups=8),
        lambda x: convolt.conv2d_backward(x, x, put(weight[:, :1]), padding=1, groups=8)[1],
        lambda x: convolt.conv2d(x, put(np.concatenate([weight] * 2))),
        lambda x: convolt.max_pool2d(x, 2),
        lambda x: convolt.avg_pool2d(x, 2),
    ):
        assert np.array_equal(to_host(function(spread)), to_host(function(put(x))))


def barriers():
    for path in sorted(SOURCES.glob("cuda/*.cu*")):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if re.match(r".*__syncthreads\(\);", line):
                yield f"{path.name}:{number}"


@standin_only
@pytest.mark.parametrize("barrier", [None, *barriers()])
def test_without_any_one_barrier_a_test_fails(put, monkeypatch, barrier):
    import multiprocessing

    monkeypatch.setenv("STANDIN_SKIP", barrier or "")

    def tests():
        test_every_order_of_threads_gives_the_same_right_bits(put, monkeypatch, "padded", False)
        test_winograd_does_not_leave_its_work_to_the_guard(put, False)

    child = multiprocessing.get_context("fork").Process(target=tests)  # the sanitizer may end it
    child.start()
    child.join()
    assert (child.exitcode != 0) == (barrier is not None)
