"""Hunt for slow shapes: seeded random convolutions, each pass timed beside PyTorch in the same layout.

    python benchmarks/sweep.py --seed 1 --count 300
    python benchmarks/sweep.py --algorithms      # also list where "auto" loses to a forced algorithm
    python benchmarks/sweep.py n=8 c=64 k=64 size=56x56 kernel=3x3 padding=1x1 layout=NHWC

The last form reruns one problem, as the lists print it. A wrong result makes the exit status 1.
"""

import argparse
import math
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np
import torch

import convolt
from convolt.bench.cases import LAYOUTS, Array, Conv, Layout, Pair, arrange, square
from convolt.bench.contenders import disagreement, pytorch_conv
from convolt.bench.timing import in_fair_process, median_seconds, pinned

MAX_WORK = 1e10  # operations in one pass, weighted as in `affordable`
MAX_ELEMENTS = 8e6  # in any one array
IMAGE_DRAWS = 20
ROUNDS, BUDGET = 3, 0.003  # turns for each call, and seconds for each turn
TOLERANCE = 1e-4  # PyTorch's float32 results have errors of their own
AUTO_SLACK = 1.15
GRADIENTS = {"grad_x": (True, False, False), "grad_weight": (False, True, True)}
PASSES = ("forward", *GRADIENTS)

type Calls = dict[str, Callable[[], Sequence[Any]]]  # by pass, or by contender


@dataclass(frozen=True)
class Problem:
    conv: Conv
    layout: Layout
    data: (
        str  # "normal"; "masked": patches of the image are zero; "sparse": most of the gradient's pixels are
    )

    def __str__(self) -> str:
        conv = self.conv
        words = [f"n={conv.batch} c={conv.in_channels} k={conv.out_channels}"]
        usual = {"size": None, "kernel": None, "stride": (1, 1), "padding": (0, 0), "dilation": (1, 1)}
        for name, default in usual.items():
            if (pair := getattr(conv, name)) != default:
                words.append(f"{name}={pair[0]}x{pair[1]}")
        words += [f"groups={conv.groups}"] * (conv.groups > 1) + [f"layout={self.layout}"]
        return " ".join(words + [f"data={self.data}"] * (self.data != "normal"))

    @classmethod
    def parse(cls, text: str) -> Self:
        fields = dict(word.split("=") for word in text.split())
        layout, data = fields.pop("layout", "NCHW"), fields.pop("data", "normal")
        if layout not in LAYOUTS or data not in ("normal", "masked", "sparse"):
            raise ValueError("layout is NCHW or NHWC, and data is normal, masked or sparse")
        counts = [int(fields.pop(name)) for name in "nck"]
        groups = int(fields.pop("groups", 1))
        pairs = {name: tuple(map(int, value.split("x"))) for name, value in fields.items()}
        return cls(Conv(*counts, groups=groups, **pairs), layout, data)

    def arrays(self) -> list[Array]:
        x, weight, bias, grad = self.conv.arrays()
        generator = np.random.default_rng(1)
        if self.data == "masked":  # patches of 7 cut across tiles of any power of two
            rows, columns = (np.arange(side) // 7 for side in self.conv.size)
            patches = generator.random((len(x), 1, rows[-1] + 1, columns[-1] + 1)) < 0.6
            x *= patches[:, :, rows[:, None], columns]
        if self.data == "sparse":
            grad *= generator.random((len(grad), 1, *grad.shape[2:])) < 0.05
        return [arrange(array, self.layout) for array in (x, weight, bias, grad)]


def draw_conv(chance: random.Random) -> Conv | None:
    """A layer, then images that it can afford. Drawing both anew would leave mostly narrow layers."""

    def up_to(limit: int) -> int:
        """Evenly spread in the logarithm."""
        return int((limit + 1) ** chance.random())

    def channels() -> int:
        return (
            up_to(1024)
            if chance.random() < 0.5
            else chance.choice((1, 3, 16, 32, 48, 64, 128, 256, 512, 1024))
        )

    def pair(draw: Callable[[], int], equal: float) -> Pair:
        first = draw()
        return first, first if chance.random() < equal else draw()

    in_channels, out_channels = channels(), channels()
    groups = chance.choices((1, in_channels, up_to(32)), (75, 15, 10))[0]
    if groups == in_channels > 1:
        out_channels = groups * chance.choice((1, 1, 1, 2))
    in_channels, out_channels = (max(count // groups, 1) * groups for count in (in_channels, out_channels))
    kernel = pair(lambda: chance.choice((1, 1, 3, 3, 3, 3, 5, 7, up_to(31), chance.randint(1, 31))), 0.8)
    stride = pair(lambda: chance.choices((1, 2, 3, 4), (70, 24, 3, 3))[0], 0.9)
    dilation = pair(lambda: chance.choices((1, 2, up_to(12)), (86, 9, 5))[0], 0.9)
    padded = chance.random() < 0.75
    padding = ((kernel[0] - 1) * dilation[0] // 2 * padded, (kernel[1] - 1) * dilation[1] // 2 * padded)
    for _ in range(IMAGE_DRAWS):
        size = pair(lambda: up_to(1000), 0.6)
        conv = Conv(up_to(256), in_channels, out_channels, size, kernel, stride, padding, dilation, groups)
        if min(conv.out_shape) > 0 and affordable(conv):
            return conv
    return None


def affordable(conv: Conv) -> bool:
    """Narrow groups run far below the peak, and so does PyTorch's weight gradient for large kernels."""
    slowdown = max(16 * conv.groups / conv.out_channels, math.prod(conv.kernel) / 25, 1)
    elements = max(map(math.prod, (conv.in_shape, conv.weight_shape, conv.out_shape)))
    return conv.flops() * slowdown <= MAX_WORK and elements <= MAX_ELEMENTS


def crashes_pytorch(problem: Problem) -> bool:
    """PyTorch 2.13 corrupts the heap, or hangs, in the weight gradient of some of these."""
    conv = problem.conv
    if problem.layout == "NCHW":
        tall_kernel = conv.padding[0] >= max(conv.size[0] - 1, 4) and conv.kernel[1] <= 7
        return tall_kernel or (conv.in_channels < 4 and conv.padding[0] > conv.size[0])
    return conv.kernel == (1, 1) and conv.stride != (1, 1) and conv.in_channels < 16


def draw_problems(seed: int) -> Iterator[Problem]:
    chance = random.Random(seed)
    while True:
        if conv := draw_conv(chance):
            data = chance.choices(("normal", "masked", "sparse"), (8, 1, 1))[0]
            if not crashes_pytorch(problem := Problem(conv, chance.choice(LAYOUTS), data)):
                yield problem


def convolt_calls(conv: Conv, arrays: Sequence[Array], algorithm: str) -> Calls:
    x, weight, bias, grad = arrays
    window = (conv.stride, conv.padding, conv.dilation, conv.groups)
    backward = partial(convolt.conv2d_backward, grad, x, weight, *window, algorithm=algorithm)
    gradients = {name: partial(backward, needs=needs) for name, needs in GRADIENTS.items()}
    return {"forward": lambda: [convolt.conv2d(x, weight, bias, *window, algorithm=algorithm)], **gradients}


def pytorch_calls(conv: Conv, arrays: Sequence[Array]) -> Calls:
    forward, backward = pytorch_conv(conv, arrays)
    gradients = {name: partial(backward, needs) for name, needs in GRADIENTS.items()}
    return {"forward": lambda: [forward()], **gradients}


@dataclass(frozen=True)
class Outcome:
    problem: Problem
    step: str
    seconds: dict[str, float]  # for "pytorch", and for each algorithm
    errors: dict[str, float]  # for each algorithm

    @property
    def speedup(self) -> float:
        return self.seconds["pytorch"] / self.seconds["auto"]

    @property
    def regret(self) -> float:
        """The time of "auto" over that of the fastest algorithm."""
        return self.seconds["auto"] / min(self.seconds[algorithm] for algorithm in self.errors)

    def __str__(self) -> str:
        times = " ".join(f"{name} {1e3 * seconds:.3f}" for name, seconds in self.seconds.items())
        return f"{self.speedup:5.2f}x {self.step:11} {self.problem}  # ms: {times}"


def race(calls: Calls, rounds: int, budget: float) -> dict[str, float]:
    """Each contender's best turn. The order changes, since a call pays for what ran before it."""
    seconds = dict.fromkeys(calls, math.inf)
    for turn in range(rounds):
        for name in random.Random(turn).sample(list(calls), len(calls)):
            calls[name]()
            seconds[name] = min(seconds[name], median_seconds(calls[name], budget))
    return seconds


def measure(problem: Problem, algorithms: Sequence[str]) -> Iterator[Outcome]:
    conv, arrays = problem.conv, problem.arrays()
    theirs = pytorch_calls(conv, arrays)
    for step in PASSES:
        calls, errors, expected = {"pytorch": theirs[step]}, {}, theirs[step]()
        for algorithm in algorithms:
            call = convolt_calls(conv, arrays, algorithm)[step]
            try:
                results = call()
            except ValueError:
                if algorithm == "winograd":  # it does not apply
                    continue
                raise
            # PyTorch returns some gradients unasked, so ours say which to compare.
            error = disagreement(expected, results)
            if error > TOLERANCE:  # float64 tells whose error it is
                exact = pytorch_calls(conv, [array.astype(np.float64, order="C") for array in arrays])[step]()
                # A sum over all pixels may cancel to nothing. Its error is measured against its terms.
                terms = float(np.linalg.norm(arrays[3])) / math.sqrt(conv.out_channels)
                error = disagreement(exact, results, terms if step == "grad_weight" else 0)
            calls[algorithm], errors[algorithm] = call, error
        outcome = Outcome(problem, step, race(calls, ROUNDS, BUDGET), errors)
        if outcome.speedup < 1 or outcome.regret > AUTO_SLACK:  # a closer look, before it is listed
            outcome = Outcome(problem, step, race(calls, 3 * ROUNDS, 4 * BUDGET), errors)
        yield outcome


def kind(conv: Conv) -> str:
    if conv.groups > 1:
        return "depthwise" if conv.groups == conv.in_channels else "grouped"
    if min(conv.in_channels, conv.out_channels) <= 4:
        return "1 to 4 channels"
    if conv.kernel == (1, 1):
        return "1x1"
    if conv.stride != (1, 1):
        return "strided"
    return "3x3" if conv.kernel == (3, 3) else "other kernels"


def report(outcomes: Sequence[Outcome], worst: int, forced: bool) -> None:
    groups = defaultdict(list)
    for outcome in outcomes:
        problem = outcome.problem
        for key in enumerate(("all", outcome.step, problem.layout, problem.data, kind(problem.conv))):
            groups[key].append(outcome.speedup)
    print(f"{'speed-up over PyTorch':22} passes  geometric mean  median  lowest  under 0.9x")
    for (_, name), speedups in sorted(groups.items()):
        mean, median = statistics.geometric_mean(speedups), statistics.median(speedups)
        slow = sum(speedup < 0.9 for speedup in speedups)
        print(f"{name:22} {len(speedups):6} {mean:14.2f}x {median:6.2f}x {min(speedups):6.2f}x {slow:11}")
    print("\nThe worst passes:")
    for outcome in sorted(outcomes, key=lambda outcome: outcome.speedup)[:worst]:
        print(outcome)
    if forced:
        misses = [outcome for outcome in outcomes if outcome.regret > AUTO_SLACK]
        print(f'\n"auto" loses more than {AUTO_SLACK - 1:.0%} in {len(misses)} of {len(outcomes)} passes:')
        for outcome in sorted(misses, key=lambda outcome: -outcome.regret)[:worst]:
            print(f"{outcome.regret - 1:+5.0%} {outcome}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problem", nargs="*", help="one problem to rerun")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=300, help="problems to draw")
    parser.add_argument("--worst", type=int, default=25, help="passes to list")
    parser.add_argument("--algorithms", action="store_true", help='also time "direct" and "winograd"')
    options = parser.parse_args()
    problems = list(islice(draw_problems(options.seed), options.count))
    if options.problem:
        problems = [Problem.parse(" ".join(options.problem))]
    algorithms = ("auto", "direct", "winograd") if options.algorithms else ("auto",)

    # The two libraries share one OpenMP pool: it is pinned once, and neither spins against the other.
    torch.set_num_threads(convolt.get_num_threads())
    large = square(8, 64, 64, 56, 3)
    warm_ups = [pytorch_calls(large, large.arrays()), convolt_calls(large, large.arrays(), "auto")]
    outcomes: list[Outcome] = []
    with pinned(lambda: [calls["forward"]() for calls in warm_ups]):
        for number, problem in enumerate(problems, start=1):
            if sys.stderr.isatty():
                print(f"{number}/{len(problems)}", end="\r", file=sys.stderr)
            try:
                outcomes += measure(problem, algorithms)
            except Exception as error:
                error.add_note(f"in the problem {problem}")
                raise

    print(convolt.info())
    report(outcomes, options.worst, options.algorithms)
    wrong = [outcome for outcome in outcomes if max(outcome.errors.values()) > TOLERANCE]
    print(f"\n{len(wrong)} wrong results in {len(outcomes)} passes")
    for outcome in wrong:
        print(f"{outcome.step} {outcome.problem}  # errors: {outcome.errors}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(in_fair_process(main, sys.argv))
