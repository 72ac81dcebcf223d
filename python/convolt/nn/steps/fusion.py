"""Merges neighbouring steps, so that fewer passes go over memory. No rule changes a result."""

from __future__ import annotations

from collections.abc import Callable

from convolt.nn.steps.convolution import Convolution, Linear
from convolt.nn.steps.elementwise import Flatten, Fork, Gate, Join, Rectify
from convolt.nn.steps.normalization import Normalization
from convolt.nn.steps.packed import FlattenedLinear, PackedConvolution, PackedLinear
from convolt.nn.steps.plan import Order, Step
from convolt.nn.steps.pooling import MaxPool

type Rule = Callable[[Step, Step], Step | None]  # the one step that does the work of two neighbours, if any


def fuse(steps: list[Step]) -> list[Step]:
    """Steps for a model that may be trained."""
    return choose_orders(place_gates(merge(steps, fuse_epilogue)))


def fuse_frozen(steps: list[Step], cached: bool) -> list[Step]:
    """Steps for inference with weights that never change. `cached` is passed to the back end's `pack`."""
    packed: dict[type, type[PackedConvolution]] = {Convolution: PackedConvolution, Linear: PackedLinear}
    steps = [packed[type(s)](s.layer, s.name, cached) if type(s) in packed else s for s in steps]
    for rule in (fold_weights, fuse_epilogue, fuse_pooling):
        steps = merge(steps, rule)
    return choose_orders(steps)


def merge(steps: list[Step], rule: Rule) -> list[Step]:
    merged: list[Step] = []
    for step in steps:
        if merged and (both := rule(merged[-1], step)):
            merged[-1] = both
        else:
            merged.append(step)
    return merged


def fuse_epilogue(first: Step, second: Step) -> Step | None:
    if isinstance(second, Rectify) and first.takes_relu:
        first.relu = True
        return first
    if isinstance(second, Join) and first.takes_add and not (first.relu or first.adds):
        first.adds = True
        return first
    if isinstance(first, Fork) and second.takes_fork:
        second.forks = True
        return second
    return None


def fold_weights(first: Step, second: Step) -> Step | None:
    if type(first) is PackedConvolution and isinstance(second, Normalization):
        mean = second.layer.running_mean
        if mean is not None and (len(mean), mean.dtype) == (len(first.weight), first.weight.dtype):
            first.fold(mean, *second.coefficients(second.layer.running_var)[1:])
            return first
    if isinstance(first, Flatten) and isinstance(second, PackedLinear):
        whole = (first.layer.start_dim, first.layer.end_dim) == (1, -1)
        return FlattenedLinear(first, second) if whole else None
    return None


def fuse_pooling(first: Step, second: Step) -> Step | None:
    if type(first) is not PackedConvolution or first.adds or first.pool:
        return None
    if isinstance(second, MaxPool) and second.halves():
        first.pool = second
        return first
    return None


def place_gates(steps: list[Step]) -> list[Step]:
    """Hand each ReLU's mask on to the next convolution, which applies it as it stores the gradient.

    Where none comes in time, a `Gate` applies it, as late as it can: after pooling there is less to mask.
    """
    placed: list[Step] = []
    owed = False
    for step in steps:
        if owed and step.takes_gate:
            step.gates, owed = True, False
        elif owed and not step.passes_gate:
            placed.append(Gate(step.layer, step.name))
            owed = False
        placed.append(step)
        owed = owed or step.leaves_gate
    return [*placed, Gate(placed[-1].layer, placed[-1].name)] if owed else placed


def choose_orders(steps: list[Step]) -> list[Step]:
    """Have each convolution write the order that its next reader wants, or at the end the caller's."""
    wanted: Order = "caller"
    for step in reversed(steps):
        step.writes = wanted
        if step.reads and not (step.follows_caller and wanted == "caller"):
            wanted = step.reads
    return steps
