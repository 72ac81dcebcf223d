"""Timing that is fair to libraries with thread pools of their own."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

type Call = Callable[[], object]

TICK = 0.01  # the kernel books a running thread's time at least this often
LONGEST_SPIN = 1.0  # a pool that spins longer has been told never to sleep


def fair_environment() -> dict[str, str]:
    """This process's environment, with the settings that libraries read once, when they load."""
    # glibc keeps freed memory, or else page faults on results would depend on who ran before.
    keep_memory = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**31))
    environment = keep_memory | dict(os.environ) | {"ORT_DISABLE_TELEMETRY": "1"}
    if "CONVOLT_ISA" not in environment:  # OpenBLAS may be held to older instructions only if convolt is
        environment.pop("OPENBLAS_CORETYPE", None)
    environment.pop("OPENBLAS_L2_SIZE", None)
    environment.pop("OMP_PROC_BIND", None)  # it ties the main thread, and so every other pool, to one core
    environment.pop("OMP_WAIT_POLICY", None)  # idle threads would never sleep, or sleep between two loops
    return environment


def in_fair_process(main: Callable[[], int], python_arguments: Sequence[str]) -> int:
    """Run `main`, here if the environment is fair, else by starting Python with these arguments."""
    environment = fair_environment()
    if environment == dict(os.environ):
        return main()
    command = [sys.executable, "-X", "faulthandler", *python_arguments]  # so that a crash says where it was
    return subprocess.run(command, env=environment).returncode


def median_seconds(call: Call, budget: float) -> float:
    """The median time of the calls that fit in `budget` seconds, and of one at least."""
    times: list[float] = []
    now = begin = time.perf_counter()
    while not times or now - begin < budget:
        start = time.perf_counter()
        call()
        now = time.perf_counter()
        times.append(now - start)
    return statistics.median(times)


def wait_until_idle() -> None:
    """Return when this process's threads sleep. A pool spins for a while after its last task."""
    for _ in range(round(LONGEST_SPIN / TICK)):
        used = time.process_time()
        time.sleep(TICK)
        if time.process_time() - used < TICK / 10:
            return


def _nanoseconds_by_thread() -> Counter[int]:
    """Empty on systems other than Linux."""
    used: Counter[int] = Counter()
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            used[int(path.parent.name)] = int(path.read_text().split()[0])
    return used


def _confine(thread: int, cores: set[int]) -> None:
    with suppress(ProcessLookupError):
        os.sched_setaffinity(thread, cores)


@contextmanager
def pinned(call: Call) -> Iterator[None]:
    """Warm `call` up, and keep each thread that worked for it on a core of its own.

    Left alone, the scheduler may put two spinning threads on one core, and a call then takes whole
    ticks. `OMP_PROC_BIND` would reach only the libraries that use OpenMP.
    """
    before = _nanoseconds_by_thread()
    median_seconds(call, TICK)
    working = [thread for thread, _ in (_nanoseconds_by_thread() - before).most_common()]
    cores = os.sched_getaffinity(0) if working else set()
    places = dict(zip(working, sorted(cores), strict=False))  # the busiest, if there are more than cores
    for thread, core in places.items():
        _confine(thread, {core})
    try:
        yield
    finally:
        for thread in places:
            _confine(thread, cores)


def compare[Key: Hashable](
    calls: Mapping[Key, Call], rounds: int = 3, budget: float = 0.03
) -> dict[Key, float]:
    """Each call's seconds in its best round. Calls take turns, so that a slow spell hits them alike."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for key, call in calls.items():
            wait_until_idle()
            with pinned(call):
                best[key] = min(best[key], median_seconds(call, budget))
    return best
