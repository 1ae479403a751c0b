"""Turns samples into tables, which are also Markdown."""

import math
import os
import platform
from collections.abc import Sequence
from importlib.metadata import version
from itertools import batched, chain
from pathlib import Path
from statistics import median
from typing import NamedTuple

from measure import Samples
from plan import (
    FAN_IN,
    FAN_IN_TARGETS,
    FLOORS,
    GROWTH_LIMIT,
    OVERVIEW,
    TARGETS,
    TRANSFER,
    Contender,
    Setup,
    Unit,
    Workload,
)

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
    if all(len(samples) == 1 for samples in rounds):
        return [duration(typical(rounds)), ""]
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
    compared = setup.ours if setup.peer else ()
    header += ["ratio"] if len(compared) == 1 else [f"ratio, {c.name}" for c in compared]

    rows = [header]
    for workload in workloads:
        row = [workload.title]
        for contender in setup.contenders:
            row += cells(results[contender, workload], workload.unit)
        for contender in compared:
            ours, peer = (typical(results[c, workload]) for c in (contender, setup.peer))
            row.append(three_digits(peer / ours) if workload.unit is Unit.SECONDS else "")
        rows.append(row)
    return table(rows)


def not_measured(setup: Setup, reason: str) -> str:
    return f"{setup.title}: not measured, because {reason}."


class Score(NamedTuple):
    """A cell of the targets' table."""

    title: str
    setup: Setup
    ours: float
    theirs: float
    target: float | None

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


def scores(measured: Sequence[tuple[Setup, Results]], wanted: dict = TARGETS) -> list[Score]:
    found = []
    for name, targets in wanted.items():
        for setup, results in measured:
            workload = next((workload for _, workload in results if workload.name == name), None)
            if workload is None or setup.peer is None or setup.name not in targets:
                continue
            ours, theirs = (typical(results[c, workload]) for c in setup.rivals)
            found.append(Score(workload.title, setup, ours, theirs, targets[setup.name]))
    return found


def verdict(value: float, target: float | None, is_bound: bool = False) -> str:
    if target is None:
        return ""
    is_met = value <= target if is_bound else value >= target
    return f"{target:g}, {'met' if is_met else 'MISSED'}"


class Race(NamedTuple):
    """A row of the overview: our time for some work, and that of each peer by its name."""

    title: str
    ours: float
    peers: dict[str, float]


def races(measured: Sequence[tuple[Setup, Results]]) -> list[Race]:
    found = []
    for setup, results in measured:
        for contender, workload in results:
            peers = {
                peer.name: typical(results[peer, workload])
                for peer in (setup.peer, *setup.references)
                if peer and (peer, workload) in results and peer.library not in FLOORS
            }
            if (
                contender == setup.ours[0]
                and peers
                and workload.name in OVERVIEW.get(setup.name, ())
            ):
                title = workload.title + (", encrypted TCP" if setup.name == "tcp" else "")
                found.append(Race(title, typical(results[contender, workload]), peers))
    return found


def overview(all_races: Sequence[Race]) -> str:
    rows = [["Work", "tensorcall", "The fastest peer", "Its time", "The winner"]]
    for title, ours, peers in all_races:
        name = min(peers, key=peers.__getitem__)
        ratio = peers[name] / ours
        winner = "tensorcall" if ratio >= 1 else "**the peer**"
        margin = f"{winner}, {three_digits(max(ratio, 1 / ratio))}x"
        rows.append([title, duration(ours), name, duration(peers[name]), margin])
    return table(rows)


def targets(all_scores: Sequence[Score]) -> str:
    setups = {score.setup.title: None for score in all_scores}
    header = ["Between two processes"]
    for title in setups:
        header += [title, "peer", "ratio", "target"]
    rows = {score.title: dict.fromkeys(setups, [""] * 4) for score in all_scores}
    for score in all_scores:
        rows[score.title][score.setup.title] = [
            duration(score.ours),
            duration(score.theirs),
            three_digits(score.ratio),
            verdict(score.ratio, score.target),
        ]
    return table([header, *([title, *chain(*row.values())] for title, row in rows.items())])


def floors(measured: Sequence[tuple[Setup, Results]], workloads: Sequence[Workload]) -> str:
    rows = [["Round trip", *chain(*((w.title.partition(", ")[2], "p99") for w in workloads))]]
    for setup, results in measured:
        for contender in (*setup.references, *setup.rivals):
            row = chain(*(cells(results[contender, w], w.unit) for w in workloads))
            rows.append([f"{setup.title}: {contender.name}", *row])
    return table(rows)


def whole(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}"


def cartpole(setup: Setup, workloads: Sequence[Workload], results: Results) -> str:
    rows = [["Steps a second, 1 observer", *(contender.name for contender in setup.rivals)]]
    for workload in workloads:
        rates = (1 / typical(results[contender, workload]) for contender in setup.rivals)
        rows.append([workload.title, *map(whole, rates)])
    return table(rows)


def headline(rounds: list[Samples]) -> tuple[float, list[Samples]]:
    """Takes apart rounds that start with a figure of the whole round."""
    return median(samples[0] for samples in rounds), [samples[1:] for samples in rounds]


def transfer(measured: Sequence[tuple[Setup, Results]]) -> str:
    rows = [[TRANSFER.title, "the transfer", "calls made", "median", "p99", "slowest"]]
    for setup, results in measured:
        for contender in setup.rivals:
            seconds, rounds = headline(results[contender, TRANSFER])
            row = [f"{setup.title}: {contender.name}", duration(seconds)]
            row += [whole(median(map(len, rounds))), *cells(rounds, Unit.SECONDS)]
            rows.append([*row, duration(max(map(max, rounds)))])
    return table(rows)


def peaks(measured: Sequence[tuple[Setup, Results]], workloads: Sequence[Workload]) -> str:
    rows = [["Peak MiB, caller / server", *(workload.title for workload in workloads)]]
    for setup, results in measured:
        for contender in setup.rivals:
            row = [f"{setup.title}: {contender.name}"]
            for workload in workloads:
                sides = zip(*results[contender, workload], strict=True)
                row.append(" / ".join(f"{median(side) / 2**20:,.0f}" for side in sides))
            rows.append(row)
    return table(rows)


def fan_in(setup: Setup, workloads: Sequence[Workload], results: Results) -> str:
    header = [f"{setup.title}: calls a second"]
    for contender in setup.rivals:
        header += [contender.name, "median", "p99"]
    header += [f"share of {FAN_IN[0].title}'", "target"] if FAN_IN[0] in workloads else []
    header += ["ratio", "target"] if setup.peer else []

    rows = [header]
    for workload in workloads:
        row, rates = [workload.title], []
        for contender in setup.rivals:
            rate, rounds = headline(results[contender, workload])
            rates.append(rate)
            row += [whole(rate), *cells(rounds, Unit.SECONDS)]
        base = headline(results[setup.ours[0], FAN_IN[0]])[0] if FAN_IN[0] in workloads else None
        divisors = (base, rates[1] if setup.peer else None)
        for divisor, target in zip(divisors, FAN_IN_TARGETS, strict=True):
            if divisor is not None:
                value = rates[0] / divisor
                row += [
                    three_digits(value),
                    "" if workload == FAN_IN[0] else verdict(value, target),
                ]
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


def growth(pairs: Sequence[tuple[Workload, Workload]], results: Results) -> str:
    """Each round's samples are its seconds and its bytes."""
    rows = [["At ten times the load", "loads", "time", "ratio", "added peak memory", "ratio"]]
    rounds_of = {workload: rounds for (_, workload), rounds in results.items()}
    for small, large in pairs:
        row = [small.title, f"{small.size:,} / {large.size:,}"]
        for index, show in enumerate((duration, lambda size: f"{size / 2**20:.1f} MiB")):
            less, more = (median(r[index] for r in rounds_of[w]) for w in (small, large))
            missed = "" if more <= GROWTH_LIMIT * less else f", over {GROWTH_LIMIT}"
            row += [f"{show(less)} / {show(more)}", three_digits(more / less) + missed]
        rows.append(row)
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
