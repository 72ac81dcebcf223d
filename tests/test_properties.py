"""Seeded random calls: valid ones against PyTorch and finite differences, and hostile ones."""

import inspect
import random

import numpy as np
import pytest
import torch
from checks import STORAGES, assert_accurate, normal
from torch.nn import functional

import convolt
from convolt import reference

MODES = ["zeros", "zeros", "reflect", "replicate", "circular"]


def pair(rng, low, high):
    return rng.randint(low, high), rng.randint(low, high)


def random_convolution(rng):
    """The shapes of x and weight, and the other arguments."""
    groups = rng.choice([1, 1, 1, 2, 5])
    channels, filters = (rng.choice([1, 2, 3, 8, 11, 20]) for _ in range(2))
    kernel, stride, dilation = (
        pair(rng, 1, 5),
        pair(rng, 1, rng.randint(1, 4)),
        pair(rng, 1, rng.randint(1, 3)),
    )
    image = [max((k - 1) * d + 1, 4) + rng.randint(0, 9) for k, d in zip(kernel, dilation, strict=True)]
    options = {"stride": stride, "padding": (pair(rng, 0, 3), pair(rng, 0, 3)), "dilation": dilation}
    x_shape = rng.randint(1, 3), groups * channels, *image
    return x_shape, (groups * filters, channels, *kernel), options | {"groups": groups}


def torch_conv(x, weight, bias, padding, padding_mode="zeros", **options):
    mode = "constant" if padding_mode == "zeros" else padding_mode
    return functional.conv2d(functional.pad(x, (*padding[1], *padding[0]), mode), weight, bias, **options)


def compare(rng, forward, backward, oracle, shapes, options):
    arrays = [normal(*shape, seed=seed, dtype=float) for seed, shape in enumerate(shapes)]
    tensors = [torch.from_numpy(array).requires_grad_() for array in arrays]
    y = oracle(*tensors, **options)
    grad_out = normal(*y.shape, seed=9, dtype=float)
    expected = y.detach(), *torch.autograd.grad(y, tensors, torch.from_numpy(grad_out))

    dtype, storages = rng.choice([np.float32, np.float64]), rng.choices(list(STORAGES), k=4)
    x, weight, bias, grad_out = (
        STORAGES[storage](array.astype(dtype))
        for storage, array in zip(storages, (*arrays, grad_out), strict=True)
    )
    results = forward(x, weight, bias, **options), *backward(grad_out, x, weight, **options)
    sum_of_pixels = (grad_out.size / len(bias)) ** 0.5
    for name, actual, wanted in zip(("y", "x", "weight", "bias"), results, expected, strict=True):
        label = f"{name} {shapes} {options} {dtype.__name__} {storages}"
        assert_accurate(actual, wanted.numpy(), label, sum_of_pixels if name in ("weight", "bias") else 1)


@pytest.mark.parametrize("seed", range(4))
def test_conv2d_matches_pytorch(backend, seed):
    rng = random.Random(seed)
    for _ in range(40):
        x_shape, weight_shape, options = random_convolution(rng)
        options["padding_mode"] = rng.choice(MODES)
        shapes = x_shape, weight_shape, weight_shape[:1]
        compare(rng, convolt.conv2d, convolt.conv2d_backward, torch_conv, shapes, options)


@pytest.mark.parametrize("method", ["conv2d_naive", "conv2d_im2col"])
def test_references_match_pytorch(method):
    rng = random.Random(0)
    forward, backward = getattr(reference, method), getattr(reference, f"{method}_backward")
    for _ in range(40):
        x_shape, weight_shape, options = random_convolution(rng)
        compare(rng, forward, backward, torch_conv, (x_shape, weight_shape, weight_shape[:1]), options)


@pytest.mark.parametrize("seed", range(2))
def test_conv_transpose2d_matches_pytorch(backend, seed):
    rng = random.Random(seed)
    for _ in range(40):
        (batch, filters, *_), weight_shape, options = random_convolution(rng)
        steps = zip(options["stride"], options["dilation"], strict=True)
        options |= {"padding": pair(rng, 0, 2), "output_padding": [rng.randrange(max(s)) for s in steps]}
        shapes = (batch, weight_shape[0], *pair(rng, 5, 9)), weight_shape, (filters,)
        functions = convolt.conv_transpose2d, convolt.conv_transpose2d_backward, functional.conv_transpose2d
        compare(rng, *functions, shapes, options)


def test_the_transposed_convolution_is_the_adjoint_under_any_padding(backend_name):
    rng = random.Random(0)
    for _ in range(40):
        x_shape, weight_shape, options = random_convolution(rng)
        sides = [side * stride for side, stride in zip(x_shape[2:], options["stride"], strict=True)]
        options["padding"] = rng.choice(["same", options["padding"]])
        x, weight = normal(*x_shape[:2], *sides, dtype=float), normal(*weight_shape, dtype=float)
        y = convolt.conv2d(x, weight, **options)
        spread = convolt.conv_transpose2d(y, weight, **options)
        assert options["padding"] != "same" or spread.shape == x.shape
        missing = np.subtract(sides, spread.shape[2:])
        spread = convolt.conv_transpose2d(y, weight, output_padding=missing, **options)
        assert np.isclose(np.vdot(spread, x), np.vdot(y, y), rtol=1e-10)


def test_pooling_agrees_with_pytorch_on_what_is_valid(backend):
    rng = random.Random(0)
    for _ in range(300):
        x = normal(2, rng.choice([1, 5, 18]), *pair(rng, 1, 12))
        kernel = pair(rng, 1, 5)
        options = kernel, pair(rng, 1, 4), tuple(rng.randint(0, k // 2) for k in kernel)
        name, more = rng.choice([("max_pool2d", (pair(rng, 1, 3),)), ("avg_pool2d", ())])
        options = *options, *more, rng.random() < 0.5
        try:
            expected = getattr(functional, name)(torch.from_numpy(x), *options).numpy()
        except RuntimeError:
            expected = np.array(-np.inf)
        if np.isinf(expected).any():  # refused, or a window of padding alone
            with pytest.raises(ValueError, match=r"must (fit|hold)"):
                getattr(convolt, name)(x, *options)
        else:
            actual = getattr(convolt, name)(STORAGES[rng.choice(list(STORAGES))](x), *options)
            assert_accurate(actual, expected, f"{name} {x.shape} {options}", 1)


def max_pool_backward(grad_out, x, **options):
    _, indices = convolt.max_pool2d(x, **options, return_indices=True)
    return convolt.max_pool2d_backward(grad_out, x, indices, **options)


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("conv2d", [(2, 8, 7, 6), (9, 8, 3, 3), (9,)], {"padding": "same"}),
        ("conv2d", [(2, 4, 7, 6), (6, 2, 2, 3), (6,)], {"stride": 2, "dilation": (2, 1), "groups": 2}),
        *(("conv2d", [(2, 4, 3), (3, 2, 3, 3), (3,)], {"padding": 2, "padding_mode": m}) for m in MODES[2:]),
        ("conv_transpose2d", [(2, 4, 3, 5), (4, 3, 4, 3), (3,)], {"stride": 2, "padding": "same"}),
        ("max_pool2d", [(2, 3, 7, 6)], {"kernel_size": 3, "stride": 2, "padding": "same"}),
        ("avg_pool2d", [(2, 3, 7, 6)], {"kernel_size": 3, "stride": 2, "padding": "same"}),
        ("avg_pool2d", [(2, 3, 7, 6)], {"kernel_size": 3, "padding": ((0, 2), (1, 0)), "ceil_mode": True}),
    ],
)
def test_gradients_match_finite_differences(backend, name, shapes, options):
    forward = getattr(convolt, name)
    backward = max_pool_backward if name == "max_pool2d" else getattr(convolt, f"{name}_backward")
    arrays = [normal(*shape, dtype=float) for shape in shapes]
    grad_out = normal(*forward(*arrays, **options).shape, seed=1, dtype=float)
    grads = backward(grad_out, *arrays[:2], **options)
    for position, grad in enumerate(grads if isinstance(grads, tuple) else [grads]):
        for seed in range(2, 5):
            step = 1e-6 * normal(*grad.shape, seed=seed, dtype=float)
            ahead, behind = (
                forward(*(a + sign * step if i == position else a for i, a in enumerate(arrays)), **options)
                for sign in (1, -1)
            )
            assert np.isclose(np.vdot(ahead - behind, grad_out) / 2, np.vdot(grad, step), 1e-6, 1e-12)


HUGE = 2**31 - 1


@pytest.mark.parametrize("channels", [1, 16])
def test_the_largest_strides_and_dilations_give_right_results(backend, channels):
    x, weight = normal(2, channels, 5, 6), normal(channels, channels, 3, 3)
    for options in (HUGE, 0, 1), (HUGE, HUGE, 1), (1, HUGE, HUGE), (HUGE, HUGE, HUGE), (HUGE - 1, HUGE, 2):
        y = convolt.conv2d(x, weight, None, *options)
        assert_accurate(y, reference.conv2d_naive(x, weight, None, *options), str(options))
        expected = reference.conv2d_naive_backward(y, x, weight, *options)
        for actual, wanted in zip(convolt.conv2d_backward(y, x, weight, *options), expected, strict=True):
            assert_accurate(actual, wanted, str(options), 1)


@pytest.mark.parametrize("channels", [4, 2048])
def test_a_padded_image_may_have_more_cells_than_64_bits_count(backend, channels):
    x, weight = normal(1, channels, 3, 3), normal(channels, channels, 1, 1)
    y = convolt.conv2d(x, weight, stride=HUGE, padding=2**30)
    assert y.shape == (1, channels, 2, 2) and not y.any()


HOSTILE = [
    *(
        -1,
        0,
        1,
        2,
        3,
        7,
        2**31,
        2**62,
        -(2**62),
        2**64,
        10**30,
        np.int64(2**62),
        np.uint8(3),
        1.0,
        np.nan,
        True,
    ),
    *(
        (HUGE, HUGE),
        (1, 2**62),
        (0, 0),
        (),
        (1, 2, 3),
        ((1, 2), (3,)),
        [[[1]]],
        None,
        "same",
        "",
        b"1",
        {},
        1j,
    ),
    *(np.ones((2,) * rank) for rank in range(6)),
    *(np.ones((2, 4, 6, 6), dtype) for dtype in ("c8", "O", "u1", "?", "M8[s]", ">f4")),
    np.ones((0, 4, 6, 6)),
    np.ones((2, 4, 0, 6)),
    np.full((2, 4, 3, 3), 2**40),
]


def valid_calls():
    x, weight, pooled = normal(2, 4, 6, 6), normal(4, 4, 1, 1), normal(2, 4, 3, 3)
    arrays = {"x": x, "weight": weight, "a": x[0, 0], "b": x[0, 1], "indices": np.zeros(pooled.shape, int)}
    for name in convolt.__all__:
        if name not in ("Plan", "info", "get_num_threads", "set_num_threads", "use_backend"):
            function = getattr(convolt, name)
            known = arrays | {"grad_out": pooled if "pool" in name else x, "kernel_size": 2, "output_size": 3}
            parameters = inspect.signature(function).parameters.values()
            yield pytest.param(function, {p.name: known.get(p.name, p.default) for p in parameters}, id=name)


@pytest.mark.parametrize(("function", "arguments"), list(valid_calls()))
def test_hostile_arguments_give_a_result_or_a_clear_error(backend_name, function, arguments):
    rng = random.Random(0)
    changes = [{name: value} for name in arguments for value in HOSTILE]
    changes += [rng.choice(changes) | rng.choice(changes) for _ in range(500)]
    for change in changes:
        given = {
            name: value.copy() if isinstance(value, np.ndarray) else value for name, value in change.items()
        }
        try:
            function(**arguments | given)
        except (ValueError, TypeError) as error:
            assert " must " in str(error) or "indices" in change, (change, error)
        except MemoryError:
            assert any(value == (HUGE, HUGE) for value in change.values() if isinstance(value, tuple))
