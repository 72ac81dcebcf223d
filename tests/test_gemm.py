"""The matrix product, at sizes around every tile's edge and with each operand transposed or not."""

from itertools import product

import numpy as np
import pytest
from checks import STORAGES, assert_accurate, normal

import convolt

EDGES = [1, 2, 3, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17, 31, 32, 33, 47, 63, 64, 65]
LARGE = [
    (130, 257, 260), (517, 129, 70), (70, 600, 1100),
    (1, 1000, 513), (513, 1000, 1), (3, 2100, 300), (300, 2100, 3),  # matrix-vector, and nearly
    (1, 519, 4099), (4, 263, 1031),  # several pieces of columns, and a few rows left over
    (5000, 3, 4), (4, 3, 5000), (300, 1, 301),  # skinny
    (1, 200_000, 1), (7, 50_000, 18),  # deep
]  # fmt: skip


def check(rows, depth, columns, alpha=1.0, beta=0.0):
    a, b = normal(rows, depth, dtype=float), normal(depth, columns, seed=1, dtype=float)
    start = normal(rows, columns, seed=2, dtype=float) if beta else np.full((rows, columns), np.nan)
    expected = alpha * (a @ b) + (beta * start if beta else 0)
    for dtype, *orders in product([np.float32, np.float64], "CF", "CF", "CF"):
        left, right, out = (np.array(m, dtype, order=o) for m, o in zip((a, b, start), orders, strict=True))
        assert convolt.gemm(left, right, alpha=alpha, beta=beta, out=out) is out
        assert_accurate(out, expected, f"{rows}x{depth}x{columns} {dtype.__name__} {orders}", depth**0.5)


@pytest.mark.parametrize("rows", EDGES)
def test_tile_edges(backend, rows):
    for columns, depth in zip(EDGES, np.roll(EDGES, rows), strict=True):
        check(rows, depth, columns)


@pytest.mark.parametrize("sizes", LARGE, ids=str)
def test_large_skinny_and_deep(backend, sizes):
    check(*sizes)


@pytest.mark.parametrize(("alpha", "beta"), [(-2.5, 0), (1, 1), (0.5, -3), (0, 2)])
def test_alpha_and_beta(backend, alpha, beta):
    for sizes in (7, 5, 19), (1, 70, 33), (33, 70, 1), (20, 1500, 70), (4, 0, 5):
        check(*sizes, alpha, beta)


@pytest.mark.parametrize("storage", STORAGES)
def test_any_strides(backend, storage):
    for rows, depth, columns in (13, 20, 35), (1, 40, 35), (35, 40, 1):
        a, b = normal(rows, depth), normal(depth, columns)
        assert_accurate(convolt.gemm(STORAGES[storage](a), STORAGES[storage](b)), a.astype(float) @ b)


def test_broadcast_operands(backend):
    a, b = np.broadcast_to(normal(20), (9, 20)), np.broadcast_to(normal(20, 1), (20, 35))
    assert_accurate(convolt.gemm(a, b), a.astype(float) @ b, scale=20**0.5)


def test_long_sums_of_positive_terms_stay_accurate(backend):
    for rows, columns in (1, 1), (1, 17), (7, 17):
        a, b = np.abs(normal(rows, 500_000)), np.abs(normal(500_000, columns))
        assert_accurate(convolt.gemm(a, b), a.astype(float) @ b, f"{rows}x{columns}")


def test_a_nan_stays_in_its_row(backend):
    a = normal(13, 9)
    a[4, 8] = np.nan
    assert np.array_equal(np.isnan(convolt.gemm(a, normal(9, 21))), np.indices((13, 21))[0] == 4)
