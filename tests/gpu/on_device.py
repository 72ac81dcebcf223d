"""A pytest plug-in that runs the tests of the functions on a GPU, or on the stand-in in $CONVOLT_STANDIN.

Under it, a public function called from a test that takes the `backend` fixture moves its NumPy arguments to
the device, strides and all, and its results back. The other tests of the shared files are left out.
"""

import functools
import os
import re
from pathlib import Path

import mocks
import numpy as np
import pytest

import convolt
from convolt.backends.cuda import library_of

STANDIN = os.environ.get("CONVOLT_STANDIN")
FUNCTIONS = [name for name in convolt.__all__ if re.search("2d|gemm", name)]
NOT_FOR_A_GPU = (
    "test_nothing_is_touched_past_either_end_of_an_array",  # in a process of its own, on the CPU
    "test_scratch_is_bounded",  # by the CPU's caches
    "test_the_largest_strides_and_dilations_give_right_results",  # sides past 2^29 are refused
    "test_a_padded_image_may_have_more_cells_than_64_bits_count",
)

if STANDIN:
    mocks.load_extension(STANDIN)
    mocks.mock_cupy()


def pytest_addoption(parser):
    parser.addoption("--library", choices=["cupy", "torch"], default="cupy")
    parser.addoption("--one-in", type=int, default=1, help="of the shared tests, run only every n-th")
    parser.addoption("--most-work", type=float, default=np.inf, help="skip calls with more multiplications")


def pytest_collection_modifyitems(config, items):
    own = [item for item in items if item.path.parent == Path(__file__).parent]
    shared = [
        item
        for item in items
        if hasattr(item, "callspec")
        and item.callspec.params.get("backend") == "generic"  # any one instruction set
        and item.originalname not in NOT_FOR_A_GPU
    ]
    items[:] = own + shared[:: config.getoption("one_in")]


def _span(shape, strides):
    """The first element's place among all that the array spans, and their number."""
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * step for size, step in zip(shape, strides, strict=True)]
    return -sum(reach for reach in reaches if reach < 0), 1 + sum(map(abs, reaches))


def to_device(library, array):
    """A copy with the same strides, in memory that ends where the array does."""
    if library == "torch" and min(array.strides, default=0) < 0:
        array = array.copy()
    strides = [step // array.itemsize for step in array.strides]
    first, count = _span(array.shape, strides)
    flat = np.full(count, 99, array.dtype)
    np.ndarray(array.shape, array.dtype, flat, first * array.itemsize, array.strides)[...] = array
    if library == "torch":
        import torch

        return torch.from_numpy(flat).cuda().as_strided(array.shape, strides)
    import cupy

    memory = cupy.empty(count, array.dtype)
    memory.set(flat)
    return cupy.ndarray(array.shape, array.dtype, memory.data + first * array.itemsize, array.strides)


def to_host(array):
    return array.get() if hasattr(array, "get") else array.cpu().numpy()


def _map(function, value):
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_map(function, item) for item in value)
    return function(value)


def _suits_a_gpu(arrays):
    return all(
        array.dtype in (np.float32, np.int64) and array.dtype.isnative and array.flags.aligned
        for array in arrays
    )


def _work(name, arrays):
    """About as many multiplications as the stand-in would take the time of."""
    largest = max(array.size for array in arrays)
    if name == "gemm":
        return max(len(arrays[0]), 64) * max(arrays[1].shape[1], 64) * len(arrays[1])
    if "conv" not in name:
        return 100 * largest
    x, weight = arrays[1:3] if "backward" in name else arrays[:2]
    return 100 * largest + x.size // max((*x.shape[-3:-2], 1)) * weight.size


def _through_the_device(name, config):
    function, library = getattr(convolt, name), config.getoption("library")

    @functools.wraps(function)
    def call(*arguments, **options):
        arrays = []
        _map(lambda value: isinstance(value, np.ndarray) and arrays.append(value), (arguments, options))
        if not isinstance(arguments[0], np.ndarray) or not _suits_a_gpu(arrays):
            return function(*arguments, **options)
        if _work(name, arrays) > config.getoption("most_work"):
            pytest.skip("too much work for the stand-in")
        copies = {id(array): to_device(library, array) for array in arrays}
        originals = {id(copies[id(array)]): array for array in arrays}
        moved, moved_options = _map(lambda value: copies.get(id(value), value), (arguments, options))
        try:
            results = function(*moved, **moved_options)
        except ValueError as error:
            if "on a GPU, algorithm 'winograd'" not in str(error):
                raise
            results = None
        finally:
            for array in arrays:
                if not np.array_equal(now := to_host(copies[id(array)]), array, equal_nan=True):
                    array[...] = now
        if results is None:
            return function(*arguments, **options)  # the CPU has Winograd for more kernels

        def back(result):
            assert result is None or library_of(result)
            return originals.get(id(result), None if result is None else to_host(result))

        return _map(back, results)

    return call


@pytest.fixture(autouse=True)
def _functions_on_the_device(request, monkeypatch):
    if STANDIN and request.config.getoption("library") == "torch":
        mocks.mock_torch(monkeypatch)
    if "backend" in request.fixturenames:
        for name in FUNCTIONS:
            monkeypatch.setattr(convolt, name, _through_the_device(name, request.config))
