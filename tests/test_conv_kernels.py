"""Each algorithm in all three passes, in both layouts and dtypes, at sizes around every tile's edge."""

from typing import NamedTuple

import numpy as np
import pytest
from checks import FORMATS, assert_accurate, laid_out, nans, normal

import convolt
from convolt.reference import conv2d_im2col, conv2d_im2col_backward


class Case(NamedTuple):
    batch: int
    channels: int
    filters: int
    image: tuple
    kernel: tuple = (3, 3)
    stride: tuple = (1, 1)
    padding: object = "same"
    dilation: tuple = (1, 1)
    groups: int = 1

    @property
    def options(self):
        return self.stride, self.padding, self.dilation, self.groups

    def __str__(self):
        return "-".join("x".join(map(str, np.ravel(field))) for field in self)


def around(*edges):
    return sorted({edge + offset for edge in edges for offset in (-1, 0, 1)})


LANES = around(4, 8, 16, 32, 64)  # vectors, and panels of channels
KERNELS = [(k, k) for k in range(1, 8)] + [(1, 3), (3, 1), (1, 7), (7, 1), (2, 3), (3, 5), (5, 4), (9, 9)]
STEPS = [((2, 2), (1, 1)), ((3, 3), (1, 1)), ((1, 2), (1, 1)), ((1, 1), (2, 2)), ((1, 1), (3, 2))]
STEPS += [((2, 1), (1, 2)), ((2, 2), (2, 2)), ((3, 2), (2, 3))]  # stride, dilation
PADDINGS = [0, 1, 2, 5, ((0, 1), (2, 0)), ((4, 0), (0, 7))]

CASES = [
    *(Case(2, c, k, (5, 7)) for c, k in zip(LANES, reversed(LANES), strict=True)),
    *(Case(1, c, c, (6, 5)) for c in [*LANES, 48, 96, 129]),
    *(Case(2, c, k, (3, 6), (1, 1)) for c, k in zip(LANES, reversed(LANES), strict=True)),
    # Register tiles of 6 and 8 rows, and Winograd tiles of 2 to 5.
    *(Case(1, 8, 17, (side, 18 - side)) for side in range(1, 18)),
    *(Case(1, 9, 8, (side, side + 1), (5, 5)) for side in range(1, 12)),
    *(Case(batch, 16, 16, (4, 4)) for batch in around(6, 8, 24, 48)),
    *(Case(1, 5, 18, (1, width), (1, 1)) for width in around(6, 8, 16, 48, 64)),
    *(Case(2, 9, 17, (11, 14), kernel, padding=padding) for kernel in KERNELS for padding in ("same", 0)),
    *(Case(2, 12, 10, (7, 9), padding=padding) for padding in PADDINGS),
    *(Case(2, 12, 10, (7, 9), (1, 1), padding=padding) for padding in PADDINGS[1:]),
    *(Case(2, 10, 19, (17, 20), (k, k), s, 1, d) for s, d in STEPS for k in (1, 2, 3, 4, 5)),
    Case(1, 16, 8, (23, 18), (7, 7), (2, 2), 3),
    Case(1, 8, 8, (20, 23), (15, 13)),
    Case(1, 8, 9, (12, 35), (2, 31)),
    Case(3, 32, 24, (5, 5), (5, 5), padding=0),
    Case(2, 3, 40, (32, 48), (16, 16), (16, 16), 0),
    Case(1, 16, 16, (9, 10), dilation=(12, 12)),
    # Few channels or few filters.
    *(Case(2, c, k, (9, 21), (5, 5)) for c in (1, 2, 3, 4) for k in (1, 2, 6, 16, 33)),
    *(Case(2, c, k, (9, 21)) for c in (16, 33) for k in (1, 2, 3, 4)),
    *(Case(1, 1, 1, (7, width)) for width in around(8, 16, 32, 64, 128)),
    *(Case(2, c, k, (19, 37), (3, 4), s, 2, d) for s, d in STEPS for c, k in ((1, 1), (3, 8))),
    Case(1, 1, 1, (40, 70), (31, 31)),
    Case(2, 3, 64, (45, 38), (7, 7), (2, 2), 3),
    Case(1, 3, 24, (47, 51), (11, 11), (4, 4), 2),
    # Rows in pairs: pieces of one to three taps, odd heights, and rows that end within a vector or a block.
    *(Case(2, 3, 7, (16 + k, 19), (k, 3), (s, s), 1) for s in (1, 2, 3) for k in range(s + 1, 3 * s + 4)),
    *(Case(3, 2, k, (5, width)) for k, width in zip(LANES, reversed(LANES), strict=True)),
    *(Case(1, 7, 16, (5, width), (3, 5)) for width in (1601, 1616)),
    # Depthwise, and narrow groups.
    *(Case(2, c, c, (7, 10), groups=c) for c in LANES),
    *(Case(2, 20, 20, (11, 19), kernel, groups=20) for kernel in KERNELS),
    *(Case(2, 18, 18, (13, 19), (3, 3), s, 1, d, 18) for s, d in STEPS),
    *(Case(2, 6 * c, 6 * k, (8, 9), groups=6) for c in (1, 2, 3, 4, 8) for k in (1, 2, 4, 8, 17)),
    *(Case(2, 5, 5 * k, (9, 11), stride=(s, s), groups=5) for k in (5, 9, 14, 16) for s in (1, 2)),
    Case(2, 70, 5, (9, 11), (1, 1), groups=5),
    Case(2, 128, 128, (9, 9), stride=(2, 2), groups=32),
    Case(2, 34, 66, (9, 9), (1, 1), groups=2),
    *(Case(1, 5, 5, (side, 40 - side), (k, k), groups=5) for side in around(8, 16, 32) for k in (3, 9)),
    *(Case(1, 12, 12, (35, 70), (k, k), (2, 2), groups=g) for k in (2, 5, 7) for g in (4, 12)),
    Case(1, 17, 17, (37, 41), (5, 5), dilation=(3, 4), groups=17),
    Case(1, 3, 3, (40, 45), (31, 31), groups=3),
    # Depthwise layers whose neighbouring outputs share few inputs, or lie a multiple of 1 KiB apart.
    *(Case(2, c, c, (9, 11), (k, 3), (2, 2), groups=c) for c in (64, 83, 127) for k in (1, 3)),
    *(Case(1, c, c, (7, 12), dilation=(d, d), groups=c) for c, d in ((256, 1), (128, 2), (1280, 9))),
    *(Case(2, 70, 70, (6, 5), kernel, padding=3, groups=70) for kernel in ((1, 1), (2, 2), (7, 1))),
    # So few outputs that the gradients write the windows out.
    *(Case(n, 19, 260, (side, 2), (k, k)) for n, side in ((1, 1), (3, 2), (4, 8)) for k in (1, 3, 6)),
    *(Case(1, 7, 200, (7, 8), (3, 2), s, p, d) for s, d in STEPS[1::3] for p in (0, 2)),
    # Windows that are mostly padding, or the whole image, with few channels on one side.
    *(Case(3, c, k, (6, 5), (13, 11)) for c, k in ((3, 70), (70, 3), (40, 1), (33, 35))),
    *(Case(5, c, k, (7, 9), (7, 9), padding=0) for c, k in ((3, 100), (40, 2), (20, 97))),
    *(Case(2, c, k, (12, 15), (5, 5), s, 9, (4, 3)) for c, k in ((2, 48), (48, 2)) for s in ((1, 1), (2, 3))),
    *(Case(2, 70, k, (33, 29), (4, 5), s) for k in (1, 3, 9) for s in ((1, 1), (2, 2), (6, 1))),
    *(Case(1, 80, 130, (side, side), (1, 1)) for side in (1, 2, 7, 14)),
    *(Case(7, c, 97, (side, side), (1, 1)) for c in (16, 70) for side in (3, 7, 10, 17)),
    *(Case(2, 70, 100, image, (1, 1), (2, 2)) for image in ((13, 14), (56, 55), (80, 24))),
    *(Case(2, c, k, (11, 70), (3, 3), (s, s)) for c, k in ((2, 3), (3, 20), (18, 4)) for s in range(3, 10)),
    *(Case(1, 70, k, (5, 6), (7, 7)) for k in (32, 48, 100)),
    *(Case(3, 20, k, (side, 16), (1, 1)) for k in (3, 70) for side in (5, 8, 70)),
    *(Case(n, 1500, 40, (3, 4), (3, 4), padding=0) for n in (1, 7)),
    *(Case(2, c, 2, (9, 75), (3, 5), (2, s)) for c in (3, 5, 8) for s in (1, 2, 4)),
    Case(2, 200, 20, (14, 15), (5, 5)),
    *(Case(20, 70, 8, (9, 8), k, (2, 2)) for k in ((1, 3), (3, 3), (7, 7))),
    # Windows that cover one axis, and packed taps or planes that lie a multiple of 2 KiB apart.
    *(Case(3, c, 20, (23, 12), k, padding=0) for c in (1, 3, 16) for k in ((4, 12), (23, 2), (23, 1))),
    *(Case(2, c, 9, (6, 40), (6, 3), (1, 2), (0, 2)) for c in (1, 10)),
    *(Case(2, 6, 72, (70, 11 + width), (12, 12), padding=0, groups=6) for width in (1, 3, 4)),
    *(Case(1, c, 70, (6, 6), (5, 5), padding=0) for c in (8, 16, 33)),
    Case(1, 16, 40, (32, 32)),
    # Dot products along the channels: every register tile, and runs of taps that merge, lie apart or are cut.
    *(Case(1, 100, k, (3, 2 * width), stride=(2, 2)) for k in (1, 2, 3, 4, 7) for width in (1, 2, 5, 8)),
    *(Case(2, 144, 6, (7, 9), stride=(2, 2), dilation=(d, d), groups=g) for d in (1, 2, 8) for g in (1, 3)),
    *(Case(2, c, 3, (5, 6), (5, 3), (2, 2)) for c in (700, 1500, 4200)),
    Case(2, 64, 2, (6, 7), (2, 2), (3, 3), padding=5),
    # One vector of filters, or half of one, which take the channels in pairs.
    *(Case(2, c, k, (21, 22), stride=(2, 2)) for c in (1, 2, 7, 10) for k in (5, 8, 9, 16)),
    # Cells beyond the last window, and bands of rows that no window reads.
    Case(1, 64, 1, (5, 5), stride=(4, 4), padding=0),
    Case(1, 64, 1, (7, 7), (3, 3), (2, 2), 1, (4, 4)),
    *(Case(2, 3, 20, (side, 16 - side), stride=(3, 4), padding=0) for side in range(3, 14)),
    # Many tiles with few channels, few tiles with many, and images that split into blocks.
    Case(70, 8, 16, (12, 12)),
    Case(40, 64, 20, (8, 8), (7, 7), padding=0),
    Case(1, 8, 8, (150, 131)),
    Case(1, 17, 33, (67, 70)),
    Case(1, 8, 9, (3, 3001)),
    Case(1, 9, 8, (3001, 3)),
    Case(1, 16, 16, (90, 101), stride=(2, 2)),
    Case(1, 1, 2, (401, 523)),
    Case(1, 24, 24, (101, 90), groups=24),
    Case(2, 40, 70, (50, 61), (1, 1)),
    Case(1, 256, 272, (7, 7)),
    Case(3, 300, 257, (4, 5)),
    Case(1, 513, 64, (2, 2)),
    Case(1, 260, 256, (7, 6), stride=(2, 2)),
    Case(2, 1100, 130, (3, 3), (1, 1)),
]


@pytest.fixture(scope="module", params=dict.fromkeys(CASES), ids=str)
def problem(request):
    """A case, its float64 inputs, its results, and the size of the terms that each result sums."""
    case = request.param
    x = normal(case.batch, case.channels, *case.image, dtype=float)
    weight = normal(case.filters, case.channels // case.groups, *case.kernel, seed=1, dtype=float)
    bias = normal(case.filters, dtype=float)
    y = conv2d_im2col(x, weight, bias, *case.options)
    grad_out = normal(*y.shape, seed=2, dtype=float)
    results = y, *conv2d_im2col_backward(grad_out, x, weight, *case.options)
    pixels = y.size / case.filters
    return case, (x, weight, bias, grad_out), results, (0, 0, pixels**0.5, pixels**0.5)


def winograd_applies(case):
    channels, filters = case.channels // case.groups, case.filters // case.groups
    if channels < 8:
        return (
            4 <= filters <= 256
            and channels * np.prod(case.kernel) <= 512
            and case.kernel[0] > case.stride[0]
            and case.kernel[1] >= case.stride[1]
            and case.dilation == (1, 1)
        )
    return (
        filters >= 8
        and case.kernel != (1, 1)
        and all(1 in steps for steps in zip(case.stride, case.dilation, strict=True))
    )


def test_every_algorithm_matches_float64(problem, backend):
    case, inputs, expected, scales = problem
    algorithms = ["auto"]
    if backend.name == "native":
        algorithms += ["direct", "winograd"] if winograd_applies(case) else ["direct"]
    for dtype, channels_last in FORMATS:
        x, weight, bias, grad_out = (laid_out(array, dtype, channels_last) for array in inputs)
        for algorithm in algorithms:
            y, *grads = results = [nans(array.shape, dtype, channels_last) for array in expected]
            convolt.conv2d(x, weight, bias, *case.options, algorithm=algorithm, out=y)
            convolt.conv2d_backward(grad_out, x, weight, *case.options, algorithm=algorithm, out=grads)
            names = "y", "grad_x", "grad_weight", "grad_bias"
            for name, actual, wanted, scale in zip(names, results, expected, scales, strict=True):
                assert_accurate(
                    actual, wanted, f"{name} {algorithm} {dtype.__name__} {channels_last=}", scale
                )


@pytest.mark.parametrize(
    "case",
    [
        Case(24, 256, 256, (28, 28), groups=256),
        *(Case(16, c, c, (56, 56), stride=(2, 2), groups=c) for c in (96, 104, 107)),
        *(Case(16, 3, k, (side, side)) for k, side in ((64, 68), (80, 61), (72, 64))),
        Case(16, 96, 8, (56, 56), (1, 1)),
    ],
    ids=str,
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_results_too_large_for_the_caches_match_those_of_single_images(native, case, channels_last):
    x = laid_out(normal(case.batch, case.channels, *case.image), np.float32, channels_last)
    weight, bias = normal(case.filters, case.channels // case.groups, *case.kernel), normal(case.filters)

    def passes(images):
        y = convolt.conv2d(images, weight, bias, *case.options)
        return y, convolt.conv2d_backward(y, images, weight, *case.options, needs=(True, False, False))[0]

    singles = zip(*(passes(image[None]) for image in x), strict=True)
    for whole, parts in zip(passes(x), singles, strict=True):
        assert_accurate(whole, np.concatenate(parts))


@pytest.mark.parametrize(
    ("weight_shape", "options"),
    [
        ((3, 7, 3, 3), {}),
        ((8, 7, 3, 3), {"dilation": 2}),
        ((8, 7, 2, 2), {"stride": 2}),
        ((7, 8, 3, 3), {}),
        ((8, 8, 1, 1), {}),
        ((8, 8, 3, 3), {"stride": 2, "dilation": 2}),
    ],
)
def test_winograd_is_refused_where_it_does_not_apply(backend, weight_shape, options):
    with pytest.raises(ValueError, match=r"(?i)winograd"):
        convolt.conv2d(
            normal(1, weight_shape[1], 9, 9), normal(*weight_shape), algorithm="winograd", **options
        )


@pytest.mark.parametrize("channels", [3, 16])
def test_explain_reports_a_forced_algorithm(native, channels):
    for algorithm in "direct", "winograd":
        plan = convolt.explain(normal(2, channels, 9, 8), normal(24, channels, 3, 3), algorithm=algorithm)
        assert (plan.algorithm, plan.output_shape) == (algorithm, (2, 24, 7, 6))


@pytest.mark.parametrize(
    "case",
    [
        Case(256, 64, 64, (224, 224)),
        Case(1, 64, 64, (8000, 8000)),
        Case(1, 256, 256, (3, 1_000_000)),
        Case(4096, 512, 512, (7, 7)),
        Case(8, 2048, 8, (64, 64), (7, 7)),
        Case(1, 1, 1, (2000, 2000), (63, 63)),
        Case(1, 16, 16, (2000, 2000), (63, 63)),
        Case(64, 3, 64, (1024, 1024), (7, 7), (2, 2)),
        Case(1, 1, 256, (3, 1_000_000)),
        Case(9999, 1, 256, (2, 2), (2, 256)),
        Case(1, 512, 512, (2000, 2000), dilation=(300, 300)),
        Case(1, 64, 64, (9000, 9000), stride=(500, 500)),
        Case(64, 960, 960, (300, 300), (7, 7), groups=960),
        Case(64, 4096, 16, (100, 100), (1, 1)),
    ],
    ids=str,
)
def test_scratch_is_bounded(backend, set_threads, case):
    for threads in 1, 4:
        set_threads(threads)
        for dtype in np.float32, np.float64:
            x = np.broadcast_to(dtype(0), (case.batch, case.channels, *case.image))
            weight = np.zeros((case.filters, case.channels // case.groups, *case.kernel), dtype)
            plan = convolt.explain(x, weight, *case.options)
            assert 0 <= plan.scratch_bytes <= threads * 16 * 2**20 + 8 * weight.nbytes


@pytest.mark.parametrize("shape", [(16, 512, 28, 28), (16, 3, 300, 300), (64, 100_000, 1, 1)])
def test_scratch_is_bounded_when_the_window_covers_the_image(native, set_threads, shape):
    set_threads(1)
    x, weight = np.zeros(shape, np.float32), np.zeros((1, *shape[1:]), np.float32)
    assert convolt.explain(x, weight).scratch_bytes <= 16 * 2**20 + 8 * weight.nbytes


def test_few_filters_take_dot_products_without_a_copy(native):
    x, weight = (laid_out(normal(*shape), np.float32, True) for shape in [(4, 512, 33, 33), (2, 512, 3, 3)])
    plan = convolt.explain(x, weight, 2, 1)
    assert plan.variant == "vectors along the input channels"
    assert plan.scratch_bytes < 2**16 * convolt.get_num_threads()


@pytest.mark.parametrize(("channels", "filters"), [(65, 448), (160, 160), (224, 224)])
def test_winograd_takes_float64_weight_gradients_of_any_width(native, channels, filters):
    x, grad_out = normal(2, channels, 66, 66, dtype=float), normal(2, filters, 64, 64, dtype=float)
    weight, needs = np.zeros((filters, channels, 3, 3)), (False, True, False)
    direct, winograd = (
        convolt.conv2d_backward(grad_out, x, weight, needs=needs, algorithm=algorithm)[1]
        for algorithm in ("direct", "winograd")
    )
    assert_accurate(winograd, direct)


def test_winograd_refuses_strides_whose_tiles_could_not_be_held(native):
    with pytest.raises(ValueError, match="too much scratch"):
        convolt.conv2d(normal(1, 64, 8, 8), normal(8, 64, 3, 3), None, 2**29, 2**29, algorithm="winograd")


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (5, 1), (7, 1), (3, 2), (4, 2)])
def test_large_batches_keep_winograd(native, kernel, stride):
    """Blocks shrink to fit the scratch; the algorithm does not change."""
    for batch, channels, side in (32, 64, 32), (16, 192, 27), (256, 512, 56):
        x = np.broadcast_to(np.float32(0), (batch, channels, side, side))
        weight = np.ones((128, channels, kernel, kernel), np.float32)
        assert convolt.explain(x, weight, stride, kernel // 2).algorithm == "winograd"
