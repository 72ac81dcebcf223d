"""ResNet-50 in PyTorch with and without the plug-in, and convolt.jax beside jax.lax.

python benchmarks/frameworks.py [resnet jax] [--tiny]
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import convolt
from convolt.bench.cases import normal_arrays
from convolt.bench.timing import compare, in_fair_process

# Name, NHWC shape, groups. Each has 3x3 filters and as many outputs as inputs.
JAX_CASES = [("3x3", (8, 56, 56, 64), 1), ("depthwise 3x3", (8, 56, 56, 144), 144)]


def header(title: str, rival: str) -> None:
    print(f"\n{title:40}{rival:>10}{'convolt':>10}{'speed-up':>10}{'difference':>12}")


def row(name: str, theirs: float, ours: float, difference: float) -> None:
    print(
        f"{name:40}{theirs * 1e3:10.1f}{ours * 1e3:10.1f}{theirs / ours:9.2f}x{difference:12.1e}", flush=True
    )


def resnet(tiny: bool) -> None:
    """The difference is the largest between two logits."""
    import torch
    import transformers

    import convolt.torch

    def infer(x: torch.Tensor, plugged: bool) -> torch.Tensor:
        # A program switches once. Here that falls into the call that warms each round up.
        (convolt.torch.enable if plugged else convolt.torch.disable)()
        with torch.inference_mode():
            return model(x).logits

    torch.set_num_threads(convolt.get_num_threads())
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    header("microsoft/resnet-50, inference, ms", "PyTorch")
    for order, memory_format in ("NCHW", torch.contiguous_format), ("NHWC", torch.channels_last):
        model.to(memory_format=memory_format)
        for shape in [(1, 3, 32, 32)] if tiny else [(1, 3, 224, 224), (8, 3, 224, 224)]:
            x = torch.from_numpy(*normal_arrays(shape)).contiguous(memory_format=memory_format)
            calls = {plugged: partial(infer, x, plugged) for plugged in (False, True)}
            difference = (calls[True]() - calls[False]()).abs().max().item()
            row(f"{shape} {order}", *compare(calls, rounds=12, budget=0.2).values(), difference)
    convolt.torch.disable()


def jax_convolutions(tiny: bool) -> None:
    """The difference is the largest error of a result over its largest value."""
    import jax

    import convolt.jax

    def lax_conv(x: Any, weight: Any, groups: int) -> Any:
        numbers = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", None, None, numbers, groups)

    def step(conv: Callable[..., Any], groups: int, *arrays: Any) -> Callable[[], Any]:
        @jax.jit
        def forward_and_backward(x: Any, weight: Any, grad: Any) -> Any:
            y, pull_back = jax.vjp(partial(conv, groups=groups), x, weight)
            return y, *pull_back(grad)

        return lambda: jax.block_until_ready(forward_and_backward(*arrays))

    header("JAX, jitted forward and backward, ms", "jax.lax")
    for name, shape, groups in JAX_CASES:
        shape = (1, 8, 8, shape[3]) if tiny else shape
        arrays = [
            jax.numpy.array(a) for a in normal_arrays(shape, (3, 3, shape[3] // groups, shape[3]), shape)
        ]
        calls = {conv: step(conv, groups, *arrays) for conv in (lax_conv, convolt.jax.conv2d)}
        pairs = zip(*(call() for call in calls.values()), strict=True)
        difference = max(np.abs(ours - theirs).max() / np.abs(theirs).max() for theirs, ours in pairs)
        row(f"{name} {shape}", *compare(calls, budget=0.2).values(), difference)


def main() -> int:
    sections = {"resnet": resnet, "jax": jax_convolutions}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help="default: all")
    parser.add_argument("--tiny", action="store_true", help="only see that it runs")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no such section: {', '.join(unknown)}")
    print(convolt.info())
    for name in options.sections or sections:
        sections[name](options.tiny)
    return 0


if __name__ == "__main__":
    sys.exit(in_fair_process(main, sys.argv))
