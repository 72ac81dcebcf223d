"""Compiling kernels, and running them on threads.

Numba's own threading layers kill forked children or abort on concurrent callers, so kernels release
the GIL and run from an ordinary thread pool.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import lru_cache
from typing import Any, cast

import numba

from convolt.backends import threads

_SHARES_PER_THREAD = 4  # lets a free thread take work over from a busy one
_SMALLEST_SHARE = 200_000  # cells visited: enough to repay waking a thread

# Sums may be reordered and fused, which is fixed at compile time. NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc"}}


def compiled[F: Callable[..., Any]](function: F, *signature: Any, **options: Any) -> F:
    """`numba.njit`, cached beside the source or in the user's cache folder, if either can be written."""
    jit: Any = numba.njit
    try:
        return cast(F, jit(*signature, cache=True, **options)(function))
    except RuntimeError:
        return cast(F, jit(*signature, **options)(function))


def helper[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that kernels call. It must be in their file, or their cache misses its changes."""
    return cast(F, numba.njit(**_OPTIONS)(function))


@lru_cache(maxsize=1)
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, "convolt")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


class Kernel:
    """A function `(first, last, *arguments)` that does the independent tasks in `range(first, last)`.

    It is compiled once for each dtype of its first argument, for arrays of any strides. It may write
    only to arguments whose name starts with `out`.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.names = list(inspect.signature(function).parameters)
        self.function = function
        self.by_dtype: dict[Any, Callable[..., None]] = {}

    def __call__(self, tasks: int, work: int, *arguments: Any) -> None:
        """Do all `tasks`, which together visit about `work` cells."""
        if not tasks:
            return
        dtype = arguments[0].dtype
        if dtype not in self.by_dtype:
            self.by_dtype[dtype] = compiled(self.function, self._signature((0, 0, *arguments)), **_OPTIONS)
        function, workers = self.by_dtype[dtype], threads.count()
        shares = min(tasks, work // _SMALLEST_SHARE, workers * _SHARES_PER_THREAD)
        if workers == 1 or shares < 2:
            function(0, tasks, *arguments)
            return
        pool = _pool(workers)
        futures = [
            pool.submit(function, tasks * share // shares, tasks * (share + 1) // shares, *arguments)
            for share in range(shares)
        ]
        wait(futures)
        for future in futures:
            future.result()

    def _signature(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(
            kind.copy(layout="A", readonly=not name.startswith("out"))
            if isinstance(kind, numba.types.Array)
            else kind
            for name, kind in zip(self.names, map(numba.typeof, arguments), strict=True)
        )
