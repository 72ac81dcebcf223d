"""The errors of convolt and of PyTorch in float32, against PyTorch in float64.

python benchmarks/accuracy.py
"""

from collections.abc import Sequence

import numpy as np

import convolt
from convolt.bench.cases import Array, Conv, square
from convolt.bench.contenders import pytorch_conv

CASES = [
    square(8, 64, 64, 56, 3),
    square(8, 256, 256, 14, 3),
    square(8, 512, 512, 7, 3),
    square(8, 64, 192, 27, 5),
    square(2, 64, 64, 48, 7),
    square(8, 64, 128, 56, 3, stride=2),
    square(8, 256, 1024, 14, 1),
    square(8, 3, 64, 224, 7, stride=2),
    square(8, 144, 144, 56, 3, groups=144),
]
OUTLIERS = (10, 100, 1e4, 1e30)


def ours(case: Conv, arrays: Sequence[Array]) -> list[Array]:
    x, weight, bias, grad = arrays
    window = case.stride, case.padding, case.dilation, case.groups
    return [convolt.conv2d(x, weight, bias, *window), *convolt.conv2d_backward(grad, x, weight, *window)[:2]]


def theirs(case: Conv, arrays: Sequence[Array]) -> list[Array]:
    forward, backward = pytorch_conv(case, arrays)
    return [tensor.numpy() for tensor in (forward(), *backward((True, True, False))[:2])]


def widened(arrays: Sequence[Array]) -> list[Array]:
    return [array.astype(np.float64) for array in arrays]


def errors(results: Sequence[Array], exact: Sequence[Array]) -> list[float]:
    return [np.abs(got - want).max() / np.abs(want).max() for got, want in zip(results, exact, strict=True)]


def accuracy() -> None:
    print("Largest error over largest value, on post-ReLU inputs: convolt (PyTorch)\n")
    print("| layer | forward | input gradient | weight gradient | float64, worst of the three |")
    print("|---" * 5 + "|")
    for case in CASES:
        arrays = case.arrays()
        arrays[0] = np.maximum(arrays[0], 0)
        exact = theirs(case, widened(arrays))
        pairs = zip(errors(ours(case, arrays), exact), errors(theirs(case, arrays), exact), strict=True)
        cells = " | ".join(f"{mine:.1e} ({other:.1e})" for mine, other in pairs)
        print(f"| {case} | {cells} | {max(errors(ours(case, widened(arrays)), exact)):.1e} |")


def locality() -> None:
    print("\nWorst error over its own pixel's largest channel, with one pixel in fifty scaled up\n")
    print("| layer |", " | ".join(f"by {factor:g}" for factor in OUTLIERS), "|")
    print("|---" * (1 + len(OUTLIERS)) + "|")
    for case in CASES[:6]:
        x, *others = case.arrays()
        chosen = np.random.default_rng(1).random((len(x), 1, *x.shape[2:])) < 0.02
        cells = []
        for factor in OUTLIERS:
            arrays = [np.where(chosen, x * np.float32(factor), x), *others]
            exact = theirs(case, widened(arrays))[0]
            scale = np.abs(exact).max(axis=1, keepdims=True)
            mine, other = ((np.abs(run(case, arrays)[0] - exact) / scale).max() for run in (ours, theirs))
            cells.append(f"{mine:.1e} ({other:.1e})")
        print(f"| {case} |", " | ".join(cells), "|")


if __name__ == "__main__":
    accuracy()
    locality()
