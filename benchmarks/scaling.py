"""How convolt's times scale: with threads, work and precision, on tiny calls, and beside a busy process.

python benchmarks/scaling.py [threads work precision overhead import busy] [--tiny]
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import convolt
from convolt.bench import contenders
from convolt.bench.cases import LAYOUTS, Case, Conv, Gemm, Layout, arrange, square
from convolt.bench.timing import Call, compare, in_fair_process, median_seconds, pinned, wait_until_idle

LARGE = [
    square(32, 64, 64, 56, 3),
    square(1, 256, 256, 56, 3),
    square(16, 64, 192, 27, 5),
    square(16, 64, 128, 56, 3, stride=2),
    square(16, 256, 1024, 14, 1),
    square(16, 3, 64, 224, 7, stride=2, needs_input_grad=False),
    square(8, 96, 96, 56, 7, groups=96),
    Gemm(1536, 1536, 1536),
]
COMPUTE_BOUND = [square(8, 64, 64, 56, 3), square(8, 256, 256, 14, 3), square(8, 64, 192, 28, 5)]
SHORT_AND_LONG = [square(1, 64, 64, 28, 3), square(4, 64, 64, 56, 3), square(64, 128, 128, 56, 3)]
TINY = [square(2, 16, 16, 12, 3)]


def training(case: Case, layout: Layout, contender=contenders.functions, dtype=np.float32) -> Call:
    """Forward and backward in one call."""
    steps = contender(case, [arrange(array.astype(dtype), layout) for array in case.arrays()])
    return lambda: [call() for call in steps.values()]


def on_threads(count: int, call: Call) -> None:
    before = convolt.get_num_threads()
    convolt.set_num_threads(count)
    call()
    convolt.set_num_threads(before)


def print_ratios(cases: Sequence[Case], pair: Callable[[Case, Layout], Sequence[Call]]) -> None:
    for case in cases:
        for layout in LAYOUTS[: 1 if isinstance(case, Gemm) else None]:
            first, second = compare(dict(enumerate(pair(case, layout))), rounds=5).values()
            print(
                f"  {case!s:30} {layout} {1e3 * first:9.2f} ms {1e3 * second:9.2f} ms {first / second:6.2f}x"
            )


def threads(cases: Sequence[Case] = LARGE) -> None:
    print("Forward and backward on one thread and on two")

    def pair(case: Case, layout: Layout) -> list[Call]:
        return [partial(on_threads, count, training(case, layout)) for count in (1, 2)]

    print_ratios(cases, pair)


def precision(cases: Sequence[Case] = LARGE) -> None:
    print("Forward and backward in float64 and in float32")
    print_ratios(
        cases, lambda *problem: [training(*problem, dtype=dtype) for dtype in (np.float64, np.float32)]
    )


def scratch_mib(case: Conv, layout: Layout) -> float:
    x, weight = (arrange(np.zeros(shape, np.float32), layout) for shape in (case.in_shape, case.weight_shape))
    return (
        convolt.explain(x, weight, case.stride, case.padding, case.dilation, case.groups).scratch_bytes
        / 2**20
    )


def work(cases: Sequence[Conv] = COMPUTE_BOUND) -> None:
    print("Forward and backward on ten times the work, and the forward pass's scratch")
    for case in cases:
        height, width = case.size
        grown = {
            "batch": replace(case, batch=10 * case.batch),
            "pixels": replace(case, size=(5 * height, 2 * width)),
        }
        for layout in LAYOUTS:
            seconds = compare({each: training(each, layout) for each in (case, *grown.values())}, rounds=5)
            for name, large in grown.items():
                time_ratio = seconds[large] / seconds[case]
                scratch = f"{scratch_mib(case, layout):6.2f} to {scratch_mib(large, layout):6.2f} MiB"
                print(f"  {case!s:30} {layout} {name:6} {time_ratio:6.2f}x the time {scratch}")


def overhead() -> None:
    print("A tiny call in convolt and in PyTorch")
    x, weight, matrix = (np.ones(shape, np.float32) for shape in ((1, 1, 4, 4), (1, 1, 3, 3), (4, 4)))
    functional = torch.nn.functional
    operations = {
        "conv2d": (convolt.conv2d, functional.conv2d, (x, weight), ()),
        "max_pool2d": (convolt.max_pool2d, functional.max_pool2d, (x,), (2,)),
        "avg_pool2d": (convolt.avg_pool2d, functional.avg_pool2d, (x,), (2,)),
        "gemm": (convolt.gemm, torch.mm, (matrix, matrix), ()),
    }
    for name, (ours, theirs, arrays, window) in operations.items():
        calls = partial(ours, *arrays, *window), partial(theirs, *contenders.tensors(arrays), *window)
        first, second = compare(dict(enumerate(calls))).values()
        print(f"  {name:12} {1e6 * first:6.1f} us {1e6 * second:6.1f} us")


def import_time(runs: int = 9) -> None:
    script = (
        "import numpy, time; start = time.perf_counter(); import convolt; print(time.perf_counter() - start)"
    )
    seconds = statistics.median(
        float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(runs)
    )
    print(f"import convolt adds {1e3 * seconds:.1f} ms to NumPy's import")


@contextmanager
def busy_core() -> Iterator[None]:
    """Another process spins on the last core that this one may use, until the block or this process ends."""
    script = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))"
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        try:
            os.sched_setaffinity(process.pid, {max(os.sched_getaffinity(0))})
            yield
        finally:
            process.kill()


def mean_seconds(call: Call, budget: float) -> float:
    """A median would hide the calls that wait for a scheduler tick."""
    start, calls = time.perf_counter(), 0
    while calls == 0 or time.perf_counter() - start < budget:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls


def busy(cases: Sequence[Case] = SHORT_AND_LONG, budget: float = 1.0) -> None:
    print("Forward calls in a loop: pinned on an idle machine, and unpinned with one core busy")
    for case in cases:
        arrays = [arrange(array, "NHWC") for array in case.arrays()]
        for name, contender in ("convolt", contenders.functions), ("PyTorch", contenders.pytorch):
            call = contender(case, arrays)["forward"]
            wait_until_idle()
            with pinned(call):
                idle = median_seconds(call, budget / 4)
            with busy_core():
                loaded = mean_seconds(call, budget)
            print(f"  {case!s:30} {name} {1e3 * idle:9.2f} ms {1e3 * loaded:9.2f} ms {loaded / idle:6.2f}x")


def main() -> int:
    sections = {  # each with its arguments under --tiny
        "threads": (threads, [TINY]),
        "work": (work, [TINY]),
        "precision": (precision, [TINY]),
        "overhead": (overhead, []),
        "import": (import_time, [1]),
        "busy": (busy, [TINY, 0.05]),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help="default: all")
    parser.add_argument("--tiny", action="store_true", help="only see that it runs")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no such section: {', '.join(unknown)}")
    print(convolt.info())
    for name in options.sections or sections:
        section, tiny_arguments = sections[name]
        section(*tiny_arguments if options.tiny else ())
    return 0


if __name__ == "__main__":
    sys.exit(in_fair_process(main, sys.argv))
