"""Run an unmodified PyTorch model's CPU convolutions, pooling, matrix products and batch norms on convolt.

Each route has the signature of an ATen operator, and returns None for a call that PyTorch's own kernel
should take. That includes every call with a bad argument, so the errors are PyTorch's too.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'convolt.torch needs PyTorch ({error}). Run `pip install ".[torch]"` in a clone of convolt.',
        name=error.name,
    ) from error

from convolt import backends
from convolt.backends import threads
from convolt.torch import conv, matrix, norm, pool

__all__ = ["accelerated", "disable", "enable", "is_enabled", "stats"]

type Route = Callable[..., Any]

_ROUTES: dict[str, Route] = {
    "_convolution": conv.forward,  # where both `convolution` and traced TorchScript models arrive
    "convolution_backward": conv.backward,
    "max_pool2d_with_indices": pool.maximum,
    "max_pool2d_with_indices_backward": pool.maximum_backward,
    "avg_pool2d": pool.average,
    "avg_pool2d_backward": pool.average_backward,
    "_adaptive_avg_pool2d": pool.adaptive,
    "_adaptive_avg_pool2d_backward": pool.adaptive_backward,
    "mm": matrix.mm,
    "addmm": matrix.addmm,
    "native_batch_norm": norm.forward,
}


_counts = {operator: {"routed": 0, "passed": 0} for operator in _ROUTES}
_library: Any = None  # holds our kernels while they are registered
_switch = threading.RLock()


def enable() -> None:
    """Route PyTorch's calls through convolt, in the whole process. Enabling twice changes nothing."""
    global _library
    with _switch, warnings.catch_warnings():
        if _library is not None:
            return
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        for operator, route in _ROUTES.items():
            library.impl(operator, _kernel(operator, route), "CPU", with_keyset=True)
        _library = library


def disable() -> None:
    """Give PyTorch its own kernels back."""
    global _library
    with _switch:
        if _library is not None:
            _library._destroy()
            _library = None


def is_enabled() -> bool:
    return _library is not None


@contextmanager
def accelerated() -> Iterator[None]:
    """`enable()` for a block or a decorated function. If the plug-in was on before, it stays on."""
    was_enabled = is_enabled()
    enable()
    try:
        yield
    finally:
        if not was_enabled:
            disable()


def stats(reset: bool = False) -> dict[str, dict[str, int]]:
    """For each operator, how many calls were "routed" to convolt and how many "passed" to PyTorch.

    Counts from the import, or from the last call with `reset`.
    """
    snapshot = {operator.removeprefix("_"): dict(counts) for operator, counts in _counts.items()}
    if reset:
        for counts in _counts.values():
            counts.update(routed=0, passed=0)
    return snapshot


def _kernel(operator: str, route: Route) -> Route:
    original, counts = _original(operator), _counts[operator]

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        ours, theirs = threads.count(), torch.get_num_threads()
        if ours == theirs:
            result = route(backends.current(), *args, **kwargs)
        else:
            threads.set_count(min(theirs, threads.MAX_THREADS))
            try:
                result = route(backends.current(), *args, **kwargs)
            finally:
                threads.set_count(ours)
        if result is None:
            counts["passed"] += 1
            return original(keyset, *args, **kwargs)
        counts["routed"] += 1
        return result

    _hide_from_compiler(kernel)
    return kernel


def _original(operator: str) -> Route:
    """PyTorch's own kernel.

    A saved kernel runs with the GIL held, which would stall other threads for the whole of a 3-D convolution
    or a bfloat16 product. Most operators also have a kernel for all devices, which releases it.
    """
    overload = getattr(torch.ops.aten, operator).default
    keys = (
        torch.DispatchKey.CompositeExplicitAutograd,
        torch.DispatchKey.CompositeExplicitAutogradNonFunctional,
    )
    key = next(filter(overload.has_kernel_for_dispatch_key, keys), None)
    if key is None:
        return torch.library.get_kernel(overload, "CPU").call_boxed

    def call(_keyset: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():  # subclasses and modes have seen this call already
            return overload._op_dk(key, *args, **kwargs)

    return call


def _hide_from_compiler(function: Route) -> None:
    """Keep `torch.compile` from tracing `function`, and what it calls, when eager code reaches it.

    `torch.compiler.disable` does the same, but imports the compiler and costs time on each call.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
