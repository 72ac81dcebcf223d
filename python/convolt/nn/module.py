"""The base class of every layer and model."""

from __future__ import annotations

import functools
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from convolt.nn.memory import Array, real_array
from convolt.nn.parameter import Parameter
from convolt.nn.preparation import Image, Preparation
from convolt.nn.state import load_state
from convolt.nn.steps.custom import Custom, current_scope
from convolt.nn.steps.fusion import fuse
from convolt.nn.steps.plan import Plan, Step, Tape, check_grad
from convolt.nn.summary import summarize

if TYPE_CHECKING:
    from convolt.nn.frozen import Frozen


class Module:
    """A layer or a model.

    A layer of one's own defines `forward(x)` and `backward(grad)`, and keeps its `Parameter`s, its
    inner layers and whatever `backward` needs in attributes.
    """

    training = True
    classes: list[str] | None = None
    preparation: Preparation | None = None

    _built_in: ClassVar[bool] = True
    _has_own_code: ClassVar[bool] = False
    _frozen: ClassVar[bool] = False
    _revision: ClassVar[int] = 0  # counts edits to any model's structure, which may outdate any plan
    _planned: tuple[int, Plan] | None = None
    _tape: Tape | None = None
    _buffers: tuple[str, ...] = ()
    _written: frozenset[str] = frozenset()  # the attributes that a user's `forward` has assigned

    def __init_subclass__(cls) -> None:
        cls._built_in = cls.__module__.startswith(f"{__package__}.")
        cls._has_own_code = not cls._built_in and any(
            getattr(cls, method) is not getattr(Module, method)
            for method in ("__call__", "forward", "backward")
        )
        if cls._has_own_code:
            cls.forward = _managed_forward(cls.forward)  # type: ignore[method-assign]
            cls.backward = _managed_backward(cls.backward)  # type: ignore[method-assign]

    # Running

    def __call__(self, x: ArrayLike) -> Array:
        return self.forward(x)

    def forward(self, x: ArrayLike) -> Array:
        """The output for a batch. It has the input's memory order, and belongs to the caller."""
        if self._planned is None or self._planned[0] != Module._revision:
            self._planned = Module._revision, self._plan(fuse(self._steps("")))
        return self._record(self._planned[1], x)

    def backward(self, grad: ArrayLike, need_input_grad: bool = True) -> Array | None:
        """Add to each parameter's `.grad`, given the gradient of the latest output. Return the input's."""
        if self._has_own_code and type(self)._steps is Module._steps:
            raise NotImplementedError(f"{type(self).__name__} does not define backward")
        return self._replay(grad, need_input_grad)

    def prepare(self, image: Image) -> Array:
        """A path, a Pillow image or integer pixels as a batch of one, prepared as in training."""
        if self.preparation is None:
            raise ValueError("this model does not know how its images were prepared: set its .preparation")
        return self.preparation(image)

    def _record(self, plan: Plan, x: ArrayLike) -> Array:
        if (scope := current_scope.get()) is None:
            self._tape = None  # frees the previous pass before this one needs the memory
            y, self._tape = plan.forward(self._input(x), True)
        else:
            y, tape = plan.forward(self._input(x), scope.recording)
            if tape:
                scope.tapes.setdefault(id(self), []).append(tape)
        return y

    def _replay(self, grad: ArrayLike, need_input_grad: bool) -> Array | None:
        scope = current_scope.get()
        tapes = scope.tapes.get(id(self)) if scope else self._tape and [self._tape]
        if not tapes:
            raise RuntimeError(
                f"{type(self).__name__}.backward needs a forward call first: each one allows one backward"
            )
        checked = check_grad(tapes[-1], grad)
        tape = tapes.pop()
        if not scope:
            self._tape = None
        return tape.plan.backward(tape, checked, need_input_grad)

    def _inference(self) -> Callable[[ArrayLike], Array]:
        """A function that runs the model as in `eval`, and changes nothing."""
        plan = self._plan(fuse(self._unfold("")))
        return lambda x: plan.forward(self._input(x), False)[0]

    def _input(self, x: ArrayLike) -> Array:
        array = real_array("x", x)
        if array.dtype.kind != "f" and self._takes_prepared():
            raise TypeError(
                f"this classifier takes prepared images, got raw {array.dtype} pixels: "
                "call model(model.prepare(image))"
            )
        return array

    def _takes_prepared(self) -> bool:
        return self.preparation is not None

    def _steps(self, name: str) -> list[Step]:
        """What a built-in layer does, before fusion."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def _unfold(self, name: str) -> list[Step]:
        """The steps by which others run this module. A user's code is a step that nothing fuses."""
        return [Custom(self, name)] if self._has_own_code else self._steps(name)

    def _plan(self, steps: list[Step]) -> Plan:
        """Inputs take the dtype of the first weights, those of built-in layers before users' own."""
        modules = sorted(self.modules(), key=lambda module: not module._built_in)
        arrays = (np.asarray(tensor) for module in modules for _, tensor in module._own_tensors())
        return Plan(steps, next((array.dtype for array in arrays if array.dtype.kind == "f"), None))

    # Modes

    def train(self, mode: bool = True) -> Self:
        """Switch dropout and batch statistics on, or with False off."""
        self.training = mode
        for _, child in self._children():
            if not child._frozen:
                child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def freeze(self) -> Frozen:
        """An inference-only copy: norms folded, weights packed, steps fused."""
        from convolt.nn.frozen import Frozen  # a subclass of this class

        return Frozen(self)

    def summary(self, input_shape: Sequence[int]) -> str:
        """Print and return a table of the layers, for inputs of `(C, H, W)` or a whole batch's shape."""
        text = summarize(self, input_shape)
        print(text)
        return text

    # Weights

    def modules(self) -> Iterator[Module]:
        """This module and every one inside it, once for each place."""
        yield self
        for _, child in self._children():
            yield from child.modules()

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Each trainable parameter once, in PyTorch's order, with its key in the state dict."""
        unique: dict[int, tuple[str, Parameter]] = {}
        for key, tensor in self._tensors(""):
            if isinstance(tensor, Parameter):
                unique.setdefault(id(tensor), (key, tensor))
        return list(unique.values())

    def parameters(self) -> list[Parameter]:
        return [parameter for _, parameter in self.named_parameters()]

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def register_buffer(self, name: str, values: ArrayLike) -> None:
        """Add an attribute that is not trained, but belongs in the state dict."""
        setattr(self, name, real_array(name, values).copy())
        if name not in self._buffers:
            self._buffers = (*self._buffers, name)

    def state_dict(self) -> dict[str, Array]:
        """A copy of the weights and running statistics, with PyTorch's keys and shapes."""
        return {key: np.array(tensor, order="C") for key, tensor in self._tensors("")}

    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        """Write `state` into the model's own arrays: all of it or, after an error, none."""
        load_state({key: np.asarray(tensor) for key, tensor in self._tensors("")}, state)

    def _members(self, kind: type[Any]) -> Iterator[tuple[str, Any]]:
        """The attributes of a kind, and such items of those that are lists, tuples or dicts."""
        for name, value in vars(self).items():
            if isinstance(value, kind):
                yield name, value
            elif isinstance(value, list | tuple | dict):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                yield from ((f"{name}.{key}", item) for key, item in items if isinstance(item, kind))

    def _children(self) -> Iterator[tuple[str, Module]]:
        return self._members(Module)

    def _own_parameters(self) -> list[Parameter]:
        return [parameter for _, parameter in self._members(Parameter)]

    def _own_tensors(self) -> Iterator[tuple[str, Parameter | Array]]:
        yield from self._members(Parameter)
        yield from ((name, getattr(self, name)) for name in self._buffers)

    def _tensors(self, prefix: str) -> Iterator[tuple[str, Parameter | Array]]:
        for name, tensor in self._own_tensors():
            yield prefix + name, tensor
        for name, child in self._children():
            yield from child._tensors(f"{prefix}{name}.")

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles leave the plan and the pending pass behind."""
        return {name: value for name, value in vars(self).items() if name not in ("_planned", "_tape")}

    def _label(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        children = "\n".join(f"({name}): {child!r}" for name, child in self._children())
        return self._label() + (f"(\n{textwrap.indent(children, '  ')}\n)" if children else "")


# A call from outside to a user's method becomes a plan of one `Custom` step. That step calls the method
# again, now inside its scope, and then the user's code runs.


def _inside(module: Module) -> bool:
    return (scope := current_scope.get()) is not None and scope.layer is module


def _managed_forward(forward: Callable[..., Array]) -> Callable[..., Array]:
    @functools.wraps(forward)
    def managed(self: Module, x: ArrayLike) -> Array:
        if _inside(self):
            return forward(self, x)
        return self._record(self._plan([Custom(self, "", "forward")]), x)

    return managed


def _takes(function: Callable[..., Any], name: str) -> bool:
    """Without evaluating the annotations, which may name a class that is not defined yet, or not imported."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return name in inspect.signature(function, annotation_format=Format.STRING).parameters
    return name in inspect.signature(function).parameters


def _managed_backward(backward: Callable[..., Array | None]) -> Callable[..., Array | None]:
    takes_flag = _takes(backward, "need_input_grad")

    @functools.wraps(backward)
    def managed(self: Module, grad: ArrayLike, need_input_grad: bool = True) -> Array | None:
        if not _inside(self):
            return self._replay(grad, need_input_grad)
        return backward(self, grad, need_input_grad=need_input_grad) if takes_flag else backward(self, grad)

    return managed
