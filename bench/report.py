"""Turns samples into tables, which are also Markdown."""

import math
import os
import platform
from collections.abc import Sequence
from importlib.metadata import version
from itertools import batched
from pathlib import Path
from statistics import median

from measure import Samples
from plan import Contender, Setup, Unit, Workload

# The samples of each round.
Results = dict[tuple[Contender, Workload], list[Samples]]

FEW_SAMPLES_NOTE = "A * marks the slowest of fewer than 100 samples."


def three_digits(value: float) -> str:
    rounded = float(f"{value:.3g}")
    return f"{rounded:.{0 if rounded >= 100 else 1 if rounded >= 10 else 2}f}"


def duration(seconds: float) -> str:
    if seconds < 999.5e-6:
        return f"{three_digits(seconds * 1e6)} µs"
    if seconds < 999.5e-3:
        return f"{three_digits(seconds * 1e3)} ms"
    return f"{three_digits(seconds)} s"


def typical(rounds: list[Samples]) -> float:
    return median(median(samples) for samples in rounds)


def cells(rounds: list[Samples], unit: Unit) -> list[str]:
    """The median and the 99th percentile."""
    if unit is Unit.SHARE_OF_A_CORE:
        return [f"{three_digits(100 * typical(rounds))}%", ""]
    pooled = sorted(sample for samples in rounds for sample in samples)
    tail = pooled[math.ceil(len(pooled) * 99 / 100) - 1]
    return [duration(typical(rounds)), ("*" if len(pooled) < 100 else "") + duration(tail)]


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = []
    for first, *rest in (rows[0], rule, *rows[1:]):
        padded = [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
        lines.append(f"| {' | '.join(padded)} |")
    return "\n".join(lines)


def comparison(setup: Setup, workloads: Sequence[Workload], results: Results) -> str:
    header = [setup.title]
    for contender in setup.contenders:
        header += [contender.name, "p99"]
    header += ["ratio"] if len(setup.ours) == 1 else [f"ratio, {c.name}" for c in setup.ours]

    rows = [header]
    for workload in workloads:
        row = [workload.title]
        for contender in setup.contenders:
            row += cells(results[contender, workload], workload.unit)
        for contender in setup.ours:
            ours, peer = (typical(results[c, workload]) for c in (contender, setup.peer))
            row.append(three_digits(peer / ours) if workload.unit is Unit.SECONDS else "")
        rows.append(row)
    return table(rows)


def memory(workload: Workload, samples: Samples) -> str:
    """The samples are pairs of the caller's and the server's bytes, at even steps."""
    steps = list(batched(samples, 2))
    rows = [[workload.title, "caller", "server"]]
    for number, pair in enumerate(steps, start=1):
        contexts = workload.size * number // len(steps)
        rows.append([f"{contexts:,} contexts", *(f"{size / 2**20:.1f} MiB" for size in pair)])
    return table(rows)


def compilation(samples: Samples) -> str:
    return table([["Compile time", "tensorcall"], ["rpc.h and a call", duration(median(samples))]])


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return (
        f"{next(names, platform.machine())}, {len(os.sched_getaffinity(0))} cores, "
        f"PyTorch {version('torch')} on Python {platform.python_version()}"
    )
