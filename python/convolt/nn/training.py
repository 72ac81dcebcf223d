"""The training loop, and running a model over a whole data set."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from convolt import optim
from convolt.nn.containers import Sequential
from convolt.nn.frozen import Frozen
from convolt.nn.initial import generator, seeded
from convolt.nn.layers import BatchNorm2d, Softmax
from convolt.nn.losses import class_targets, cross_entropy
from convolt.nn.memory import Array
from convolt.nn.module import Module
from convolt.ops.arguments import integer

type Loss = Callable[[Array, Array], tuple[float, Array]]
type Record = dict[str, float]


class Examples(Protocol):
    """An array, or anything that reads a batch when it is indexed by an array of integers."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __len__(self) -> int: ...
    def __getitem__(self, indices: Any, /) -> Any: ...


def fit(
    model: Module,
    x: Examples,
    y: ArrayLike,
    *,
    epochs: int,
    batch_size: int = 64,
    optimizer: optim.Optimizer | None = None,
    loss: Loss = cross_entropy,
    validation: tuple[Examples, ArrayLike] | None = None,
    seed: int | None = None,
    progress: bool = True,
    on_epoch: Callable[[Record], object] | None = None,
) -> list[Record]:
    """Train on shuffled batches, by default with Adam at 1e-3, and leave the model in `eval`.

    Returns a record for each epoch, which `on_epoch` gets too: its number `epoch`, the running `loss` and
    `accuracy`, and with `validation` also `val_loss` and `val_accuracy`. Accuracy needs class labels.
    `seed` fixes shuffling and dropout. A loss that is not finite raises FloatingPointError.
    """
    epochs, batch_size = integer("epochs", epochs, 1), integer("batch_size", batch_size, 1)
    training = _Labelled(model, x, y, loss)
    held_out = None if validation is None else _Labelled(model, *_pair(validation), loss)
    history: list[Record] = []
    try:
        model.train()  # a frozen model refuses
        optimizer = _checked_optimizer(model, optimizer)
        cuts = _cuts(len(training.x), batch_size, model)
        with seeded(seed), _progress_bar(progress, epochs, len(cuts) + 1) as advance:
            for epoch in range(1, epochs + 1):
                batches = np.split(generator().permutation(len(training.x)), cuts)
                scores = training.train(optimizer, batches, epoch, advance)
                record: Record = {"epoch": epoch, **scores}
                if held_out:
                    record |= {f"val_{name}": value for name, value in held_out.evaluate(batch_size).items()}
                history.append(record)
                if on_epoch:
                    on_epoch(record)
    finally:
        model.eval()
    return history


def evaluate(
    model: Module, x: Examples, y: ArrayLike, *, batch_size: int = 64, loss: Loss = cross_entropy
) -> Record:
    """The mean `loss` and, given class labels, the `accuracy` from 0 to 1. It changes nothing."""
    return _Labelled(model, x, y, loss).evaluate(integer("batch_size", batch_size, 1))


def predict(model: Module, x: Examples, *, batch_size: int = 64) -> Array:
    """The model's outputs as in `eval`, computed a batch at a time. It changes nothing."""
    examples, infer = _examples(x), model._inference()
    batches = _in_order(len(examples), integer("batch_size", batch_size, 1))
    first = infer(examples[next(batches, np.arange(0))])
    outputs = np.empty_like(first, shape=(len(examples), *first.shape[1:]))
    outputs[: len(first)] = first
    for indices in batches:
        outputs[indices[0] : indices[-1] + 1] = infer(examples[indices])
    return outputs


class _Labelled:
    """Examples and their targets, checked against the model and the loss before any work starts."""

    def __init__(self, model: Module, x: Examples, y: ArrayLike, loss: Loss) -> None:
        self.model, self.x, self.y, self.loss = model, _examples(x), np.asarray(y), loss
        if not len(self.x) or self.y.shape[:1] != (len(self.x),):
            raise ValueError(
                f"x and y must hold the same number of examples, at least one, "
                f"got shapes {tuple(self.x.shape)} and {self.y.shape}"
            )
        if loss is cross_entropy and isinstance(_last_layer(model), Softmax):
            raise ValueError(
                "cross_entropy takes raw logits, but the model ends in Softmax: "
                "remove that layer, or pass model[:-1], which shares the weights"
            )
        probe = np.arange(min(2, len(self.x)))
        output = model._inference()(self.x[probe])
        self.classes: Array | None = None
        try:
            targets = class_targets(self.y, (len(self.x), *output.shape[1:]))
        except (ValueError, TypeError):
            if loss is cross_entropy:
                raise
        else:  # with another loss, one output is a number to fit, even where the targets are all 0
            if loss is cross_entropy or output.shape[1] > 1:
                self.classes = targets if targets.ndim == 1 else targets.argmax(axis=1)
        loss(output, self.y[probe])

    def train(
        self,
        optimizer: optim.Optimizer,
        batches: list[Array],
        epoch: int,
        advance: Callable[[int, Record], None],
    ) -> Record:
        model, score = self.model.train(), _Score(self)
        statistics = [
            getattr(part, name) for part in model.modules() if part.training for name in part._buffers
        ]
        at_start = [array.copy() for array in statistics]
        for indices in batches:
            optimizer.zero_grad()
            value, grad = score.add(model(self.x[indices]), indices)
            if not math.isfinite(value):
                for array, before in zip(statistics, at_start, strict=True):  # or they would stay NaN
                    array[...] = before
                raise FloatingPointError(
                    f"the loss became {value} in epoch {epoch}: lower the learning rate, "
                    "scale the inputs, and check them for NaN"
                )
            model.backward(grad, need_input_grad=False)
            optimizer.step()
            advance(epoch, score.result())
        model.eval()
        return score.result()

    def evaluate(self, batch_size: int) -> Record:
        infer, score = self.model._inference(), _Score(self)
        for indices in _in_order(len(self.x), batch_size):
            score.add(infer(self.x[indices]), indices)
        return score.result()


class _Score:
    """Loss and accuracy over the batches so far."""

    def __init__(self, data: _Labelled) -> None:
        self.data = data
        self.examples = self.right = 0
        self.loss = 0.0

    def add(self, output: Array, indices: Array) -> tuple[float, Array]:
        if self.data.classes is not None:
            self.right += int((output.argmax(axis=1) == self.data.classes[indices]).sum())
        value, grad = self.data.loss(output, self.data.y[indices])
        self.examples += len(indices)
        self.loss += float(value) * len(indices)
        return value, grad

    def result(self) -> Record:
        accuracy = {} if self.data.classes is None else {"accuracy": self.right / self.examples}
        return {"loss": self.loss / self.examples, **accuracy}


def _examples(x: Any) -> Examples:
    examples: Examples = x if hasattr(x, "shape") else np.asarray(x)
    if len(examples.shape) < 2:
        raise ValueError(f"x must have one example along its first axis, got shape {tuple(examples.shape)}")
    return examples


def _pair(validation: Any) -> tuple[Examples, ArrayLike]:
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise TypeError(f"validation must be a pair (x, y), got {type(validation).__name__}")
    return validation[0], validation[1]


def _in_order(count: int, batch_size: int) -> Iterator[Array]:
    return (np.arange(start, min(start + batch_size, count)) for start in range(0, count, batch_size))


def _cuts(count: int, batch_size: int, model: Module) -> range:
    """Where batches start, after the first. A batch norm cannot train on a last example left alone."""
    normalizes = any(isinstance(module, BatchNorm2d) for module in model.modules())
    return range(batch_size, count - 1 if normalizes and batch_size > 1 else count, batch_size)


def _last_layer(model: Module) -> Module:
    if isinstance(model, Frozen):
        return _last_layer(model._model)
    return _last_layer(model[-1]) if isinstance(model, Sequential) and len(model) else model


def _checked_optimizer(model: Module, optimizer: optim.Optimizer | None) -> optim.Optimizer:
    if optimizer is None:
        return optim.Adam(model.parameters())
    if isinstance(optimizer, type):
        raise TypeError(
            f"optimizer must be an object, such as {optimizer.__name__}(model.parameters(), lr=0.01)"
        )
    if isinstance(optimizer, optim.Optimizer) and set(optimizer.parameters).isdisjoint(model.parameters()):
        raise ValueError("the optimizer holds none of this model's parameters: it was made for another model")
    return optimizer


@contextmanager
def _progress_bar(wanted: bool, epochs: int, batches: int) -> Iterator[Callable[[int, Record], None]]:
    """Yields the function to call after each batch. The bar shows only on a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    if not (wanted and console.is_terminal):
        yield lambda epoch, scores: None
        return
    # What is printed meanwhile goes above the bar, unless it is bound for a file.
    with Progress(console=console, transient=True, redirect_stdout=Console().is_terminal) as bar:
        task = bar.add_task("", total=epochs * batches)

        def advance(epoch: int, scores: Record) -> None:
            figures = "  ".join(f"{name} {value:.3f}" for name, value in scores.items())
            bar.update(task, advance=1, description=f"epoch {epoch}/{epochs}  {figures}")

        yield advance
