"""Results as records, and the records as tables and as a chart."""

from __future__ import annotations

import platform
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Column, Table
from threadpoolctl import threadpool_info

import convolt
from convolt.bench.cases import Case, Gemm
from convolt.bench.measure import ENGINES, TRAINERS, Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Record = dict[str, Any]  # a contender on a case, as in the JSON file
STEPS = ("forward", "backward")
COLOURS = {entrant.name: f"C{index}" for index, entrant in enumerate(TRAINERS + ENGINES)}


def machine() -> dict[str, Any]:
    """What the times were taken on."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):  # Linux on x86 has a better name for it
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    packages = {}
    for name in "numpy", "numba", "torch", "onnxruntime", "ncnn":
        with suppress(PackageNotFoundError):
            packages[name] = version(name)
    pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
    blas = [
        f"{pool['internal_api']} {pool['version']} {pool.get('architecture', '')}".strip() for pool in pools
    ]
    return {"processor": processor, **convolt.info(), "packages": packages, "blas": blas}


def records(family: str, case: Case, results: Sequence[Result]) -> list[Record]:
    """A "speedup" is convolt's over the contender; over an inference engine, a frozen layer's."""
    seconds_of = {result.entrant.name: result.seconds for result in results}

    def record(result: Result) -> Record:
        entrant, rival = result.entrant, seconds_of[result.entrant.rival]
        steps = {
            step: {
                "seconds": seconds,
                "gflops": case.flops(step) / seconds / 1e9 or None,
                "speedup": seconds / rival[step],
                "seconds_by_layout": {layout: times[step] for layout, times in result.by_layout.items()},
            }
            for step, seconds in result.seconds.items()
        }
        return {
            "family": family,
            "case": str(case),
            "contender": entrant.name,
            "layout": None if isinstance(case, Gemm) or len(entrant.layouts) == 1 else result.layout,
            "estimated": result.estimated,
            "rival": entrant.rival,
            "speedup": sum(result.seconds.values()) / sum(rival[step] for step in steps),
            **steps,
        }

    return [record(result) for result in results]


def mean_speedups(rows: Sequence[Record]) -> dict[str, dict[str, float]]:
    """By contender and family, the geometric mean of the speed-up on all steps together."""
    speedups: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in COLOURS}
    for row in rows:
        if row["contender"] != row["rival"]:
            speedups[row["contender"]][row["family"]].append(row["speedup"])
    return {
        contender: {family: statistics.geometric_mean(values) for family, values in families.items()}
        for contender, families in speedups.items()
        if families
    }


def _figure(value: float | None, unit: str = "", most_decimals: int = 2) -> str:
    """About three significant digits, with no exponent."""
    if value is None:
        return ""
    return (
        f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else most_decimals}f}{unit}"
    )


def _table(first: str, *others: str, **options: Any) -> Table:
    columns = (Column(header, justify="right") for header in others)
    return Table(first, *columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, **options)


def case_table(rows: Sequence[Record]) -> Table:
    headers = [header for step in STEPS for header in (f"{step}\nms", "GFLOP\n/s", "speed-\nup")]
    table = _table("", *headers, show_edge=False)
    for case, group in groupby(rows, key=lambda row: row["case"]):
        table.add_row(case, style="bold")
        for row in group:
            ours = row["contender"] == row["rival"]
            cells = [f"  {row['contender']} {row['layout'] or ''}"]
            for timing in (row[step] for step in STEPS if step in row):
                cells.append("~" * row["estimated"] + _figure(1e3 * timing["seconds"], most_decimals=3))
                cells += [_figure(timing["gflops"]), "" if ours else _figure(timing["speedup"], "x")]
            table.add_row(*cells, style="green" if ours else None)
    return table


def summary_table(rows: Sequence[Record]) -> Table:
    means = mean_speedups(rows)
    table = _table("convolt's\nspeed-up over", *(contender.replace(" ", "\n") for contender in means))
    for family in dict.fromkeys(row["family"] for row in rows):
        table.add_row(family, *(_figure(families.get(family), "x") for families in means.values()))
    return table


def chart(rows: Sequence[Record], title: str) -> Figure:
    """For each family, a bar for each contender: how many times as long as convolt it takes."""
    from matplotlib.figure import Figure

    means = mean_speedups(rows)
    families = list(dict.fromkeys(row["family"] for row in rows))
    figure = Figure(figsize=(9, 1.6 + 0.2 * sum(map(len, means.values()))), layout="constrained")
    axes = figure.subplots()
    bars: dict[str, Any] = {}  # one of each contender's, for the legend
    centres, position = [], 0.0
    for family in families:
        speedups = {contender: values[family] for contender, values in means.items() if family in values}
        centres.append(position + (len(speedups) - 1) / 2)
        for contender, speedup in speedups.items():
            # Bars start at 1, so that a loss points left.
            bars[contender] = axes.barh(
                position, speedup - 1, left=1, height=0.9, color=COLOURS[contender], label=contender
            )
            axes.bar_label(bars[contender], [_figure(speedup, "x")], padding=3, fontsize=8)
            position += 1
        position += 1
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.use_sticky_edges = False
    axes.margins(x=0.1, y=0.02)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(centres, families)
    axes.invert_yaxis()
    axes.set_xlabel("convolt's speed-up: forward and backward, or forward alone over an inference engine")
    axes.set_title(title, parse_math=False)
    figure.legend(handles=bars.values(), loc="outside lower center", ncols=len(bars), frameon=False)
    return figure
