"""Runs a list of steps forward and backward.

An array's `writeable` flag says who owns it. The caller's arrays, and those that a step keeps for
later, are read-only. Any other array is dense and has no second reader, so a step may overwrite it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from convolt import backends
from convolt.nn.memory import Array, arranged, copied, dense, is_channels_last, real_array, working_dtype

if TYPE_CHECKING:
    from convolt.nn.module import Module

type Order = Literal["channels_last", "c", "caller"]


class LayerError(ValueError):
    """A ValueError that already names its layer."""


def lock(x: Array) -> Array:
    x.setflags(write=False)
    return x


class Run:
    """What the steps of one forward or backward pass share."""

    __slots__ = ("backend", "borrowed", "branches", "channels_last", "recording")

    def __init__(self, recording: bool) -> None:
        self.backend = backends.current()
        self.recording = recording  # a backward pass may follow; if not, every layer acts as in `eval`
        self.borrowed: Array | None = None  # the caller's array
        self.channels_last = False  # its order
        self.branches: list[Array] = []  # the other side of each residual block that is open

    def receive(self, x: Array, dtype: np.dtype[Any]) -> Array:
        """Take the caller's array, with no copy if the kernels can read it."""
        self.channels_last = is_channels_last(x)
        if x.dtype != dtype or not x.flags.aligned:
            return arranged(x.astype(dtype), self.channels_last, self.backend)
        self.borrowed = x
        return lock(x.view())

    def release(self, x: Array, channels_last: bool) -> Array:
        """An array in the given order that is the receiver's alone."""
        return (arranged if x.flags.writeable else copied)(x, channels_last, self.backend)

    def keep(self, x: Array) -> Array:
        """`x`, safe from later steps and from the caller until the backward pass."""
        if not x.flags.writeable and self.borrowed is not None and np.may_share_memory(x, self.borrowed):
            x = copied(x, is_channels_last(x), self.backend)
        return lock(x)

    def like(self, x: Array, other: Array) -> Array:
        """`x` in the order of the dense array `other`."""
        return arranged(x, not other.flags.c_contiguous, self.backend)

    def scratch(self, x: Array) -> Array:
        """Where a result computed element by element from the dense array `x` goes."""
        return x if x.flags.writeable else self.backend.empty(x.shape, x, not x.flags.c_contiguous, False)

    def pop_branch(self, y: Array) -> Array:
        """The other side of the innermost residual block, ready to be added to `y`."""
        other = self.branches.pop()
        if other.shape != y.shape:
            raise ValueError(
                f"a Residual's body and shortcut must give one shape, got {other.shape} and {y.shape}"
            )
        return self.like(other, y)


class Step:
    """One layer's work, with that of any neighbours fused into it. It holds no state of a pass."""

    # What a kind of step is able to take over.
    takes_relu = False
    takes_add = False
    takes_fork = False
    takes_gate = False
    passes_gate = False  # its input's ReLU mask can as well be read from its output
    reads: Order | None = None  # the order it reads best; None if it works in any and keeps it
    follows_caller = False  # at a model's end, working in the caller's order beats converting afterwards

    # What `fusion` gave it to do.
    relu = False  # ends in a ReLU
    adds = False  # adds the open residual branch, before that ReLU
    forks = False  # opens a residual branch at its input
    gates = False  # its input came from a ReLU, whose mask it applies to the gradient
    writes: Order = "channels_last"

    def __init__(self, layer: Module, name: str) -> None:
        self.layer: Any = layer
        self.name = name

    @property
    def leaves_gate(self) -> bool:
        """Whether a later step has to apply the mask of this one's ReLU."""
        return self.relu

    def forward(self, x: Array, run: Run) -> tuple[Array, Any]:
        """The output, and what `backward` will need if the run is recording."""
        raise NotImplementedError

    def backward(self, saved: Any, grad: Array, run: Run, need_input_grad: bool) -> Array | None:
        """Add to the parameters' gradients, and return the input's if it is needed."""
        raise NotImplementedError

    def has_parameters(self) -> bool:
        return False

    def blame(self, error: ValueError) -> ValueError:
        if type(error) is not ValueError:
            return error
        where = f"layer {self.name}, " if self.name else ""
        return LayerError(f"{where}{self.layer._label()}: {error}").with_traceback(error.__traceback__)


class Tape(NamedTuple):
    """What a forward pass leaves for one backward pass."""

    plan: Plan
    saved: list[Any]
    channels_last: bool
    out_shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Plan:
    """Steps in order. Inputs are cast to `dtype`, or if that is None to a floating type that holds them."""

    def __init__(self, steps: list[Step], dtype: np.dtype[Any] | None) -> None:
        self.steps = steps
        self.dtype = dtype

    def forward(self, x: Array, recording: bool) -> tuple[Array, Tape | None]:
        run = Run(recording)
        dtype = working_dtype(x) if self.dtype is None else self.dtype
        x = run.receive(x, dtype)
        saved = []
        for step in self.steps:
            try:
                x, kept = step.forward(x, run)
            except ValueError as error:
                raise step.blame(error) from None
            if recording:
                saved.append(kept)
            del kept
        tape = Tape(self, saved, run.channels_last, x.shape, dtype) if recording else None
        return run.release(x, run.channels_last), tape

    def backward(self, tape: Tape, grad_out: Array, need_input_grad: bool) -> Array | None:
        """Use up `tape`, freeing each step's arrays as soon as the step is done."""
        run = Run(True)
        grad: Any = dense(run.receive(grad_out, tape.dtype), run.backend)
        wanted = (i for i, step in enumerate(self.steps) if need_input_grad or step.has_parameters())
        first = next(wanted, len(self.steps))
        for i in range(len(self.steps) - 1, first - 1, -1):
            grad = self.steps[i].backward(tape.saved.pop(), grad, run, need_input_grad or i > first)
        return run.release(grad, tape.channels_last) if need_input_grad else None


def check_grad(tape: Tape, grad_out: Any) -> Array:
    grad = real_array("the gradient", grad_out)
    if grad.shape != tape.out_shape:
        raise ValueError(f"the gradient must have the output's shape {tape.out_shape}, got {grad.shape}")
    return grad


def check_images(x: Array) -> None:
    if x.ndim != 4:
        hint = "; x[None] is a batch of one, and x[:, None] a batch of grey images" if x.ndim == 3 else ""
        raise ValueError(f"expected a batch of images (N, C, H, W), got shape {x.shape}{hint}")


def check_dtype(x: Array, weight: Array) -> None:
    if x.dtype != weight.dtype:
        raise ValueError(f"its weights are {weight.dtype}, but the model's first weights are {x.dtype}")
