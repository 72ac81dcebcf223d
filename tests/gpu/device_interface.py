"""The public functions on device arrays: kinds, orders, `out`, devices, errors and the benchmark.

test_cuda.py runs this file under on_device.py.
"""

import json

import numpy as np
import pytest
from checks import assert_accurate, laid_out, nans, normal
from on_device import STANDIN, to_device, to_host

import convolt
from convolt.backends.cuda import library_of
from convolt.bench.cases import Gemm, Pool, square
from convolt.cli import bench, main

X, WEIGHT, BIAS = normal(2, 8, 6, 7), normal(8, 8, 3, 3), normal(8)


@pytest.fixture
def library(request):
    return request.config.getoption("library")


@pytest.fixture
def put(library):
    return lambda array: to_device(library, array)


@pytest.fixture
def torch(library):
    return pytest.importorskip("torch") if library == "torch" else pytest.skip("concerns only PyTorch")


@pytest.fixture
def cupy(library):
    return pytest.importorskip("cupy") if library == "cupy" else pytest.skip("concerns only CuPy")


@pytest.mark.parametrize("channels_last", [False, True])
def test_results_have_the_kind_and_the_order_of_the_input(put, channels_last):
    host = laid_out(X, np.float32, channels_last)
    x = put(host)
    for call in (
        lambda x, put: [convolt.conv2d(x, put(WEIGHT), put(BIAS))],
        lambda x, put: [convolt.conv2d(x[0], put(WEIGHT))],
        lambda x, put: [convolt.conv2d(x[0, 0], put(WEIGHT[0, 0]))],
        lambda x, put: convolt.conv2d_backward(x, x, put(WEIGHT), padding=1),
        lambda x, put: [convolt.conv_transpose2d(x, put(WEIGHT), put(np.repeat(BIAS, 2)[::2]), stride=4)],
        lambda x, put: convolt.max_pool2d(x, 2, return_indices=True),
        lambda x, put: [convolt.avg_pool2d_backward(x, x, 3, 1, 1)],
    ):
        for actual, wanted in zip(call(x, put), call(host, np.asarray), strict=True):
            assert type(actual) is type(x)
            assert library_of(x).layout(actual)[2] == tuple(s // wanted.itemsize for s in wanted.strides)
            assert_accurate(to_host(actual).astype(np.float32), wanted)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes(put, mode):
    options = {"padding": ((2, 0), (1, 3)), "padding_mode": mode}
    y = convolt.conv2d(X, WEIGHT, **options)
    assert_accurate(to_host(convolt.conv2d(put(X), put(WEIGHT), **options)), y)
    grads = convolt.conv2d_backward(put(y), put(X), put(WEIGHT), **options)
    for actual, wanted in zip(grads, convolt.conv2d_backward(y, X, WEIGHT, **options), strict=True):
        assert_accurate(to_host(actual), wanted)


def test_out_is_checked_as_on_the_cpu(put):
    a, out = put(normal(4, 4)), put(nans((4, 8), np.float32))
    for bad, error, message in [
        (a, ValueError, "overlap"),
        (out, ValueError, "shape"),
        (out[:, ::2], ValueError, "dense"),
        (put(nans((4, 4), float)), TypeError, "out must have dtype float32"),
        (nans((4, 4), np.float32), TypeError, "out must be a .* on the GPU"),
    ]:
        with pytest.raises(error, match=message):
            convolt.gemm(a, a, out=bad)
    assert np.isnan(to_host(out)).all()
    with pytest.raises(TypeError, match="out must be a NumPy array"):
        convolt.gemm(normal(4, 4), normal(4, 4), out=a)


def test_mixed_arrays_and_other_dtypes_are_refused(put):
    x = put(X)
    y, indices = convolt.max_pool2d(x, 2, return_indices=True)
    for call, message in [
        (
            lambda: convolt.conv2d(x, WEIGHT),
            "weight must be a .* on the GPU, as x is, got numpy.ndarray on the CPU",
        ),
        (lambda: convolt.conv2d(X, put(WEIGHT)), "x must be a .* on the GPU, as weight is"),
        (lambda: convolt.conv2d(x, None), "weight must be a"),
        (
            lambda: convolt.conv2d(x, put(WEIGHT.astype(float))),
            "weight must have dtype float32 on a GPU, got float64",
        ),
        (lambda: convolt.max_pool2d(put(X.astype(np.float16)), 2), "got float16"),
        (lambda: convolt.max_pool2d_backward(y, x, to_host(indices), 2), "indices must be a .* on the GPU"),
        (lambda: convolt.max_pool2d_backward(y, x, y, 2), "indices must have dtype int64"),
        (lambda: convolt.max_pool2d_backward(to_host(y), x, indices, 2), "x must be on the CPU"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


def test_limits_are_refused_by_name(put):
    with pytest.raises(ValueError, match=r"at most 2\^29"):
        convolt.conv2d(put(X), put(WEIGHT), None, 2**30, 2**30)
    with pytest.raises(ValueError, match="3x3 kernel at stride 1"):
        convolt.conv2d(put(X), put(WEIGHT), stride=2, algorithm="winograd")
    y = convolt.conv2d(put(X), put(WEIGHT), None, 2**27, 2**27)
    assert_accurate(to_host(y), convolt.conv2d(X, WEIGHT, None, 2**27, 2**27))


@pytest.mark.parametrize("stride", [2**31 - 1, 2**32 // 3 + 1])
def test_a_stride_far_past_the_image(put, stride):
    weight, options = WEIGHT[:, :1], {"stride": stride, "groups": 8}
    y = convolt.conv2d(X, weight, **options)
    assert_accurate(to_host(convolt.conv2d(put(X), put(weight), **options)), y)
    grads = convolt.conv2d_backward(put(y), put(X), put(weight), **options)
    for actual, wanted in zip(grads, convolt.conv2d_backward(y, X, weight, **options), strict=True):
        assert_accurate(to_host(actual), wanted)


def test_explain_and_info(put):
    def explain(x_shape, weight_shape, **options):
        x, weight = (put(np.broadcast_to(np.float32(0), shape)) for shape in (x_shape, weight_shape))
        return convolt.explain(x, weight, padding=1, **options)

    assert explain((64, 3, 32, 32), (64, 3, 3, 3)).variant == "implicit GEMM"
    assert explain((64, 64, 32, 32), (64, 1, 3, 3), groups=64).variant == "depthwise tiles"
    plan = explain((512, 256, 56, 56), (256, 256, 3, 3))
    assert plan.algorithm == "winograd" and 4 <= plan.scratch_bytes / (512 * 56 * 56) < 5
    assert "(sm_" in convolt.info()["cuda"]


def test_a_second_device(cupy, put):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    first = put(X)
    with cupy.cuda.Device(1):
        x, weight = put(X), put(WEIGHT)
        y = convolt.conv2d(x, weight)
        assert y.device.id == 1
        assert_accurate(to_host(y), convolt.conv2d(X, WEIGHT))
        with pytest.raises(ValueError, match="weight must be on GPU 1, as x is, got GPU 0"):
            convolt.conv2d(x, first)
    with pytest.raises(ValueError, match="current device is 0"):
        convolt.conv2d(x, weight)


@pytest.mark.skipif(not STANDIN, reason="only the stand-in survives a bad stream")
def test_a_failed_launch_raises(cupy, put, monkeypatch):
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: type("Stream", (), {"ptr": 0}))
    with pytest.raises(RuntimeError, match="CUDA error cudaErrorInvalidResourceHandle"):
        convolt.conv2d(put(X), put(WEIGHT))


@pytest.mark.skipif(bool(STANDIN), reason="needs a GPU; the stand-in refuses any stream but the current one")
def test_work_follows_the_current_stream(torch, put):
    x, weight = put(np.zeros_like(X)), put(WEIGHT)
    source = put(X)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        y = to_host(convolt.conv2d(x.copy_(source), weight))
    assert_accurate(y, convolt.conv2d(X, WEIGHT))


def test_a_failed_allocation_of_scratch_is_a_memory_error(torch, put, monkeypatch):
    def empty(*arguments, **options):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    x, weight, out = put(X), put(WEIGHT), put(X)
    monkeypatch.setattr(torch, "empty", empty)
    with pytest.raises(MemoryError, match="out of memory"):
        convolt.conv2d(x, weight, padding=1, algorithm="winograd", out=out)


def test_autograd_is_never_silently_bypassed(torch, put):
    a, weight = put(normal(4, 4)), put(normal(4, 4)).requires_grad_()
    with pytest.raises(ValueError, match=r"b\.detach\(\)"):
        convolt.gemm(a, weight)
    loss = (a * weight).sum()
    with torch.no_grad():
        convolt.gemm(weight, weight, out=a)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bench(torch, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(
        bench, "QUICK", {"tiny": [square(1, 4, 4, 6, 3), Pool("max", 1, 2, 6, 2, 2), Gemm(3, 4, 5)]}
    )
    monkeypatch.setattr(bench.cuda, "CALLS", 1)
    assert main(["bench", "--quick", "--device", "cuda", "--json", str(tmp_path / "times.json")]) == 0
    rows = json.loads((tmp_path / "times.json").read_text())["results"]
    assert len(rows) == 4 + 4 + 1 and all(
        set(row["seconds"]) == {"convolt", "float32", "tf32"} for row in rows
    )
    assert "TF32" in capsys.readouterr().out and not torch.backends.cudnn.benchmark
