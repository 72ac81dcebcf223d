"""Fixtures that run a test on each back end and instruction set."""

import os
from contextlib import contextmanager

import pytest

import convolt
from convolt import backends

# The hub's HTTP client overflows on a timeout of over 24 days, which is how some machines say "never".
if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 3600))

try:
    ISAS = backends.load("native").available_isas()
except ImportError:
    ISAS = []


@contextmanager
def running_on(target):
    with convolt.use_backend("numba" if target == "numba" else "native"):
        current = backends.current()
        if target == "numba":
            yield current
            return
        previous = current.get_isa()
        current.set_isa(target)
        try:
            yield current
        finally:
            current.set_isa(previous)


@pytest.fixture(params=[*ISAS, "numba"])
def backend(request):
    """The current back end: native on each instruction set of this machine, then Numba."""
    with running_on(request.param) as current:
        yield current


@pytest.fixture(params=ISAS)
def native(request):
    """The native back end, on each instruction set of this machine."""
    with running_on(request.param) as current:
        yield current


@pytest.fixture(params=["native", "numba"] if ISAS else ["numba"])
def backend_name(request):
    """Each back end once, made current, for tests that do not depend on the instruction set."""
    with convolt.use_backend(request.param):
        yield request.param


@pytest.fixture
def set_threads():
    """`convolt.set_num_threads`, undone after the test."""
    previous = convolt.get_num_threads()
    yield convolt.set_num_threads
    convolt.set_num_threads(previous)
