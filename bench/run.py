"""Times tensorcall beside torch.distributed.rpc. docs/performance.md describes the method."""

import argparse
import math
import signal
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import chart
import data_parallel
import gpu
import pairings
import plan
import report
from measure import BenchmarkError, Samples, obstacle_to, run_cartpole, run_job, time_compilation
from page import Page, show_status
from plan import (
    DEFAULT_SETUPS,
    MEMORY,
    ON_HOST,
    SETUPS,
    WORKLOADS,
    Contender,
    Library,
    Setup,
    Workload,
)

COMPILE = "compile"
PEAK = "peak"
NAMES = [
    *(workload.name for workload in (*WORKLOADS, *plan.CARTPOLE, *plan.FAN_IN, plan.TRANSFER)),
    *(workload.name for workload in (*data_parallel.WORKLOADS, *gpu.WORKLOADS)),
    *(workload.name for workload in (*plan.GROWTH, *plan.PYTHON_WORKLOADS)),
    *(row.name for table in pairings.TABLES for row in table.rows),
    PEAK,
    MEMORY.name,
    COMPILE,
]
# A window of many callers, or a few episodes, needs more time than a small call does.
LONGER = 3


def selection(names: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        patterns = text.split(",")
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in names):
                raise argparse.ArgumentTypeError(f"{pattern!r} matches none of {', '.join(names)}")
        return [name for name in names if any(fnmatchcase(name, p) for p in patterns)]

    return parse


def positive[T: (int, float)](kind: type[T]) -> Callable[[str], T]:
    def number(text: str) -> T:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be a number above 0, not {text}")
        return value

    return number


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder with bench_worker")
    for flag, names, default in (
        ("--workloads", NAMES, "*"),
        ("--setups", [setup.name for setup in SETUPS], ",".join(DEFAULT_SETUPS)),
    ):
        parser.add_argument(
            flag,
            type=selection(names),
            default=default,
            metavar="A,B",
            help=f"names or patterns among {', '.join(names)} (default: {default})",
        )
    parser.add_argument(
        "--rounds", type=positive(int), default=3, help="runs of each library (default: 3)"
    )
    parser.add_argument(
        "--seconds", type=positive(float), default=0.3, help="per workload and run (default: 0.3)"
    )
    parser.add_argument("--ours", action="store_true", help="time tensorcall alone, for tuning")
    parser.add_argument(
        "--update-docs",
        action="store_true",
        help="measure nothing, and put the last comparison's tables and chart into docs/",
    )
    flags = parser.parse_args()
    flags.bin = flags.bin.resolve()
    if not (flags.bin / "bench_worker").is_file():
        parser.error(f"{flags.bin} has no bench_worker; build the target 'bench'")
    return flags


def chosen(workloads: Sequence[Workload], flags: argparse.Namespace) -> list[Workload]:
    return [workload for workload in workloads if workload.name in flags.workloads]


def can_run(what: str, library: Library, flags: argparse.Namespace) -> bool:
    if obstacle := obstacle_to(library, flags.bin):
        print(f"bench: leaving {what} out, since {obstacle}", file=sys.stderr)
    return not obstacle


def chosen_setups(flags: argparse.Namespace) -> list[Setup]:
    setups = [setup for setup in SETUPS if setup.name in flags.setups]
    if flags.ours:
        return [replace(setup, ours=setup.ours[:1], peer=None, references=()) for setup in setups]
    return [
        replace(s, references=tuple(c for c in s.references if can_run(c.name, c.library, flags)))
        for s in setups
    ]


def take_turns(
    what: str,
    contenders: Sequence[Contender],
    rounds: int,
    run: Callable[[Contender], dict[Workload, Samples]],
) -> report.Results:
    results: report.Results = defaultdict(list)
    for round_number in range(1, rounds + 1):
        # One library at a time: idle PyTorch workers spin, and would slow the other down.
        for contender in contenders:
            show_status(f"{what}: {contender.name}, round {round_number} of {rounds}")
            for workload, samples in run(contender).items():
                results[contender, workload].append(samples)
    return dict(results)


def time_pairs(setup: Setup, flags: argparse.Namespace) -> report.Results:
    def run(contender: Contender) -> dict[Workload, Samples]:
        workloads = chosen(
            plan.BYTE_WORKLOADS if contender in setup.references else WORKLOADS, flags
        )
        return run_job(contender, workloads, flags.bin, flags.seconds) if workloads else {}

    return take_turns(setup.title, (*setup.contenders, *setup.references), flags.rounds, run)


def time_cartpole(setup: Setup, flags: argparse.Namespace) -> report.Results:
    workloads = chosen(plan.CARTPOLE, flags)
    with tempfile.TemporaryDirectory(prefix="tensorcall-bench-") as folder:
        policy = Path(folder) / "policy.pt"

        def run(contender: Contender) -> dict[Workload, Samples]:
            if contender != setup.peer:
                return {w: run_cartpole(contender, w, flags.bin, policy) for w in workloads}
            # Learning would take it a minute. Our trained policy gives it the longest episodes, and
            # so the fewest updates.
            seconds = LONGER * flags.seconds
            return run_job(contender, workloads, flags.bin, seconds, ("--policy", str(policy)))

        return take_turns("CartPole", setup.rivals, flags.rounds, run)


def compare_pairs(
    setups: Sequence[Setup], flags: argparse.Namespace, page: Page
) -> list[report.Race]:
    measured = []
    for setup in setups:
        results = time_pairs(setup, flags)
        if workloads := chosen(WORKLOADS, flags):
            page.add(setup.name, report.comparison(setup, workloads, results))
        if setup.name == "host" and (workloads := chosen(plan.CARTPOLE, flags)):
            results |= time_cartpole(setup, flags)
            page.add("cartpole", report.cartpole(setup, workloads, results))
        measured.append((setup, results))
    with_floors = [(setup, results) for setup, results in measured if setup.references]
    if with_floors and (workloads := chosen(plan.BYTE_WORKLOADS, flags)):
        page.add("floors", report.floors(with_floors, workloads))
    if scores := report.scores(measured):
        page.add("targets", report.targets(scores))
        page.add_chart(chart.ratios(scores))
    return report.races(measured)


def compare_python(setups: Sequence[Setup], flags: argparse.Namespace, page: Page) -> None:
    workloads = chosen(plan.PYTHON_WORKLOADS, flags)

    def run(contender: Contender) -> dict[Workload, Samples]:
        return run_job(contender, workloads, flags.bin, flags.seconds)

    measured = [
        (setup, take_turns(f"{setup.title}, Python", setup.rivals, flags.rounds, run))
        for setup in map(plan.in_python, setups)
        if setup.name in DEFAULT_SETUPS
    ]
    if scores := report.scores(measured, plan.PYTHON_TARGETS):
        page.add("python", report.targets(scores))
    else:
        for setup, results in measured:
            page.add(f"python-{setup.name}", report.comparison(setup, workloads, results))


def time_pairing(row: pairings.Row, flags: argparse.Namespace) -> report.Results:
    def run(contender: Contender) -> dict[Workload, Samples]:
        workload = row.sides[contender]
        if contender.library is Library.CARTPOLE:
            return {workload: run_cartpole(contender, workload, flags.bin)}
        return run_job(contender, [workload], flags.bin, flags.seconds, world_size=row.world_size)

    sides = list(row.sides)[: 1 if flags.ours else 2]
    if not all(can_run(row.name, side.library, flags) for side in sides):
        return {}
    return take_turns(row.title, sides, flags.rounds, run)


def compare_pairings(
    table: pairings.Table, flags: argparse.Namespace, page: Page
) -> list[report.Race]:
    rows = (row for row in table.rows if row.name in flags.workloads)
    measured = [(row, results) for row in rows if (results := time_pairing(row, flags))]
    if measured:
        page.add(table.name, pairings.markdown(table, measured))
    races = []
    for row, results in measured:
        if row is pairings.BROADCAST and not flags.ours:
            ours, theirs = pairings.times_of(row, results)
            races.append(report.Race(row.title, ours, {list(row.sides)[1].name: theirs}))
    return races


def compare_fan_in(setup: Setup, flags: argparse.Namespace, page: Page) -> None:
    workloads = chosen(plan.FAN_IN, flags)

    def run(contender: Contender) -> dict[Workload, Samples]:
        seconds = LONGER * flags.seconds
        return {
            w: run_job(contender, [w], flags.bin, seconds, world_size=w.size + 1)[w]
            for w in workloads
        }

    results = take_turns(f"{setup.title}, many callers", setup.rivals, flags.rounds, run)
    page.add("fan-in", report.fan_in(setup, workloads, results))


def compare_large(setups: Sequence[Setup], flags: argparse.Namespace, page: Page) -> None:
    tasks = plan.GROWING if PEAK in flags.workloads else [plan.TRANSFER]

    def run(contender: Contender) -> dict[Workload, Samples]:
        return run_job(contender, tasks, flags.bin, flags.seconds)

    measured = [(s, take_turns(f"{s.title}, 1 GiB", s.rivals, flags.rounds, run)) for s in setups]
    if plan.TRANSFER.name in flags.workloads:
        page.add("transfer", report.transfer(measured))
    if PEAK in flags.workloads:
        page.add(PEAK, report.peaks(measured, [task for task in tasks if task.name == PEAK]))


def measure_growth(flags: argparse.Namespace, page: Page) -> None:
    pairs = [(w, replace(w, size=10 * w.size)) for w in chosen(plan.GROWTH, flags)]

    def run(contender: Contender) -> dict[Workload, Samples]:
        # Each has a job of its own, since a peak never falls.
        return {
            w: run_job(contender, [w], flags.bin, flags.seconds, world_size=3)[w]
            for pair in pairs
            for w in pair
        }

    page.add("growth", report.growth(pairs, take_turns("Growth", ON_HOST, flags.rounds, run)))


def compare_training(flags: argparse.Namespace, page: Page) -> None:
    models = chosen(data_parallel.WORKLOADS, flags)
    setup = replace(data_parallel.SETUP, peer=None) if flags.ours else data_parallel.SETUP

    def run(contender: Contender) -> dict[Workload, Samples]:
        return run_job(contender, models, flags.bin, LONGER * flags.seconds)

    results = take_turns(setup.title, setup.contenders, flags.rounds, run)
    page.add(setup.name, report.comparison(setup, models, results))


def compare_on_gpu(flags: argparse.Namespace, page: Page) -> None:
    workloads = chosen(gpu.WORKLOADS, flags)
    setup = replace(gpu.SETUP, peer=None, references=()) if flags.ours else gpu.SETUP
    if obstacle := gpu.obstacle(flags.bin):
        page.add(setup.name, report.not_measured(setup, obstacle))
        return
    if setup.peer:
        if not (name := gpu.name(setup.peer)):
            page.add(setup.name, report.not_measured(setup, "PyTorch sees no GPU"))
            return
        setup = replace(setup, title=f"Two processes on one {name}")

    def run(contender: Contender) -> dict[Workload, Samples]:
        if contender == gpu.COPIES:
            return gpu.time_copies(workloads, flags.seconds)
        return run_job(contender, workloads, flags.bin, flags.seconds)

    results = take_turns(setup.title, (*setup.contenders, *setup.references), flags.rounds, run)
    page.add(setup.name, gpu.tables(setup, workloads, results))


def main() -> None:
    flags = parse_flags()
    folder = flags.bin.parent / "bench-report"
    if flags.update_docs:
        Page.update_docs(folder)
        return

    started = time.monotonic()
    setups = chosen_setups(flags)
    page = Page(None if flags.ours else folder)
    page.add("machine", report.machine())
    races = compare_pairs(setups, flags, page)
    for table in pairings.TABLES:
        races += compare_pairings(table, flags, page)
    if races:
        page.add("overview", report.overview(races))
    if chosen(plan.PYTHON_WORKLOADS, flags) and can_run("Python", Library.TENSORCALL_PYTHON, flags):
        compare_python(setups, flags, page)
    if chosen(plan.FAN_IN, flags):
        compare_fan_in(setups[0], flags, page)
    if {plan.TRANSFER.name, PEAK} & set(flags.workloads):
        compare_large(setups, flags, page)
    if chosen(data_parallel.WORKLOADS, flags):
        compare_training(flags, page)
    if chosen(gpu.WORKLOADS, flags):
        compare_on_gpu(flags, page)
    if chosen(plan.GROWTH, flags):
        measure_growth(flags, page)
    if MEMORY.name in flags.workloads:
        show_status("Opening contexts")
        job = run_job(ON_HOST[0], [MEMORY], flags.bin, flags.seconds)
        page.add(MEMORY.name, report.memory(MEMORY, job[MEMORY]))
    if COMPILE in flags.workloads:
        show_status("Compiling")
        times = [time_compilation(flags.bin.parent) for _ in range(flags.rounds)]
        page.add(COMPILE, report.compilation(times))

    if not flags.ours:
        print("Times are medians. A ratio is the peer's time over ours. PyTorch's includes Python.")
        print(report.FEW_SAMPLES_NOTE)
        print(f"The run took {time.monotonic() - started:.0f} s. Its report is in {folder}.")


if __name__ == "__main__":
    # Unwinding is what stops the workers.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        main()
    except BenchmarkError as error:
        show_status("")
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
