"""The routes of `mm` and `addmm`."""

from __future__ import annotations

from torch import Tensor

from convolt.backends.protocol import Backend
from convolt.torch.tensors import dense, factor, supported, view

FEWEST_PRODUCTS = 2**18  # below it PyTorch is done before the arrays are set up
SHORTEST_SUM = 8  # with fewer products for each result, memory traffic decides and PyTorch wins


def mm(backend: Backend, a: Tensor, b: Tensor) -> Tensor | None:
    out = _result(a, b, None)
    if out is not None:
        backend.gemm(factor(backend, a), factor(backend, b), view(out), 1.0, 0.0)
    return out


def addmm(
    backend: Backend, addend: Tensor, a: Tensor, b: Tensor, *, beta: complex = 1, alpha: complex = 1
) -> Tensor | None:
    # With an alpha of 0, BLAS does not read the factors, so a NaN in them is lost.
    if isinstance(alpha, complex) or isinstance(beta, complex) or not alpha:
        return None
    out = _result(a, b, addend)
    if out is not None:
        out.copy_(addend)
        backend.gemm(factor(backend, a), factor(backend, b), view(out), float(alpha), float(beta))
    return out


def _result(a: Tensor, b: Tensor, addend: Tensor | None) -> Tensor | None:
    """A tensor for the product, or None if the call is not for convolt."""
    if a.ndim != 2 or b.ndim != 2:
        return None
    (rows, depth), (b_depth, columns) = a.shape, b.shape
    if rows * depth * columns < FEWEST_PRODUCTS or depth < SHORTEST_SUM or depth != b_depth:
        return None
    broadcastable = (columns,), (rows, columns), (1, columns), (rows, 1), (1, 1), (1,), ()
    if not supported(a, b, addend) or (addend is not None and addend.shape not in broadcastable):
        return None
    return dense((rows, columns)).empty(a.dtype)
